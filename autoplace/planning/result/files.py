"""Reading JSON and YAML as people save them, and writing a file in one step."""

import contextlib
import json
import os
import re
import shutil
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import yaml

from autoplace.errors import PlacementError

MOST_BYTES = 16 << 20
MOST_DEPTH = 32
_TOO_DEEP = f"it is nested more than {MOST_DEPTH} levels deep. A device map is one flat list of names and devices."


class UnwritableError(PlacementError):
    pass


def read_document(path: str | os.PathLike[str]) -> object:
    """The content decides the format, not the file's name. YAML's scalars come back as text."""
    try:
        with open(path, "rb") as file:
            data = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise PlacementError(f"cannot read it: {error.strerror}. Give the path of a plan or a device map.") from error
    if len(data) > MOST_BYTES:
        raise PlacementError(f"it is larger than {MOST_BYTES >> 20} MiB. Give a plan or a device map, not weights.")
    text = _decode(data)
    try:
        document = json.loads(text, object_pairs_hook=_without_duplicates)
    except RecursionError:
        raise PlacementError(_TOO_DEEP) from None
    except ValueError as not_json:
        try:
            return _read_yaml(text)
        except yaml.YAMLError as not_yaml:
            kind, problem = ("JSON", not_json) if text.lstrip().startswith(("{", "[")) else ("YAML", not_yaml)
            cause = " ".join(str(problem).replace('in "<unicode string>",', "at").split())
            raise PlacementError(f"it is not valid {kind}: {cause}. Correct it there.") from None
    _check_depth(document)
    return document


def check_writable(path: str | os.PathLike[str]) -> None:
    if os.path.isdir(os.path.realpath(path)):
        raise _unwritable(path, "it is a folder")
    if not os.path.isdir(os.path.dirname(os.path.realpath(path))):
        raise _unwritable(path, "its folder does not exist")


def write_atomically(path: str | os.PathLike[str], text: str) -> None:
    check_writable(path)
    target = Path(os.path.realpath(path))  # through a link, not over it
    draft = target.with_name(f".autoplace-{uuid.uuid4().hex}.tmp")
    try:
        if os.path.exists(path) and not os.path.isfile(path):  # a pipe or a terminal must not be replaced
            Path(path).write_text(text, encoding="utf-8")
            return
        with open(draft, "x", encoding="utf-8", newline="\n") as file:
            file.write(text)
            file.flush()
            os.fsync(file.fileno())
        if target.exists():
            shutil.copymode(target, draft)
        os.replace(draft, target)
    except OSError as error:
        raise _unwritable(path, error.strerror) from error
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def _unwritable(path: str | os.PathLike[str], cause: str | None) -> UnwritableError:
    return UnwritableError(f"Cannot write {os.fspath(path)}: {cause}. Choose another path.")


def _decode(data: bytes) -> str:
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise PlacementError(f"it is not UTF-8 text (at byte {error.start}). Save it as UTF-8.") from None


def _without_duplicates(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    mapping: dict[str, Any] = {}
    for key, value in pairs:
        if key in mapping:
            raise PlacementError(f"the key {key!r} is a duplicate. Keep one of its entries.")
        mapping[key] = value
    return mapping


def _check_depth(document: object) -> None:
    level = [document]
    for _ in range(MOST_DEPTH + 1):
        containers = (x.values() if isinstance(x, dict) else x for x in level if isinstance(x, (dict, list)))
        level = [item for container in containers for item in container]
    if level:
        raise PlacementError(_TOO_DEEP)


class _Loader(yaml.BaseLoader):
    """Builds only text, lists and dicts, so `1.10` and `on` stay the module names that they are."""

    depth = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self.depth += 1
        if self.depth > MOST_DEPTH + 1:
            raise PlacementError(_TOO_DEEP)
        node = super().compose_node(parent, index)
        self.depth -= 1
        return node

    def construct_mapping(self, node: Any, deep: bool = False) -> dict[Any, Any]:
        pairs = self.construct_pairs(node, deep)
        if not all(isinstance(key, str) for key, _ in pairs):
            raise PlacementError(f"a key near line {node.start_mark.line + 1} is not a name. Write `name: device`.")
        return _without_duplicates(pairs)


def _read_yaml(text: str) -> object:
    """Also takes what comes along when a map is pasted: tabs, no-break spaces, `//` comments and code fences."""
    text = re.sub("[\t\N{NO-BREAK SPACE}]", " ", text)
    return yaml.load(re.sub("(?m)^ *(//|```).*", "", text), _Loader)
