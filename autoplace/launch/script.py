"""Runs a script or a module as `python` would."""

import builtins
import importlib.machinery
import importlib.util
import io
import os
import runpy
import sys
import types
from collections.abc import Sequence

from autoplace.launch import shadows


def run(target: str, is_module: bool, arguments: Sequence[str]) -> None:
    sys.argv = [target, *arguments]
    is_file = not is_module and os.path.isfile(target) and not target.endswith((".zip", ".pyz", ".pyc"))
    if not sys.flags.safe_path:  # the first entry is the launcher's own
        sys.path[:1] = [os.getcwd()] if is_module else [os.path.dirname(os.path.realpath(target))] if is_file else []
        shadows.note_launchers_imports()
        shadows.give_way(sys.path[:1])
    if is_module:
        _run_module(target)
    elif is_file:
        _run_file(os.path.abspath(target))
    else:
        runpy.run_path(target, run_name="__main__")


def _run_file(path: str) -> None:
    """runpy would put the launcher back as `__main__` before the script's threads and exit handlers have run."""
    with io.open_code(path) as source:
        code = compile(source.read(), path, "exec", dont_inherit=True)
    exec(code, _new_main(__file__=path, __loader__=importlib.machinery.SourceFileLoader("__main__", path)))


def _run_module(name: str) -> None:
    spec = importlib.util.find_spec(name)
    if spec is not None and spec.submodule_search_locations is not None:
        spec = importlib.util.find_spec(name := f"{name}.__main__")
    if spec is None or spec.origin is None or not hasattr(spec.loader, "get_code"):
        raise SystemExit(f"autoplace run: there is no module {name!r} to run.")
    code, sys.argv[0] = spec.loader.get_code(spec.name), spec.origin  # type: ignore[union-attr]
    exec(code or "", _new_main(__file__=spec.origin, __loader__=spec.loader, __package__=spec.parent, __spec__=spec))


def _new_main(**attributes: object) -> dict[str, object]:
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    vars(main).update(attributes, __cached__=None, __builtins__=builtins)
    return vars(main)


def hide_launcher_from_traceback() -> None:
    """For the exception that is on its way out. The interpreter still chooses the exit code, or dies by Ctrl-C."""
    hook = sys.excepthook

    def show(kind: type[BaseException], error: BaseException, entry: types.TracebackType | None) -> None:
        entries = []
        while entry is not None:
            entries.append(entry)
            entry = entry.tb_next
        ours = [index for index, each in enumerate(entries) if each.tb_frame.f_globals is globals()]
        theirs = entries[ours[-1] + 1 :] if ours else entries
        first = next((each for each in theirs if each.tb_frame.f_globals.get("__name__") != "runpy"), None)
        hook(kind, error.with_traceback(first), first)

    sys.excepthook = show
