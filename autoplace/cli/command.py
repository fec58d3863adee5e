"""Runs `autoplace plan`, and turns its failures into messages and exit codes."""

import argparse
import contextlib
import json
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Iterator, Sequence

from autoplace.cli import check, configs
from autoplace.cli.arguments import Exit, parser
from autoplace.cli.example_inputs import Sizes, examples_for
from autoplace.errors import DoesNotFitError, PlacementError
from autoplace.interop import checkpoint_switch
from autoplace.planning import Plan
from autoplace.planning.budgets import lack_of_margin, own_devices
from autoplace.planning.inventory import denoisers
from autoplace.planning.result import files
from autoplace.planning.result.html_view import as_page
from autoplace.planning.result.schema import to_json
from autoplace.planning.settings import checked_settings
from autoplace.planning.solve.problem import Problem
from autoplace.planning.solve.solver import best_plan

_CODES = (
    (DoesNotFitError, Exit.DOES_NOT_FIT),
    (configs.UnreadableModelError, Exit.UNREADABLE_MODEL),
    (files.UnwritableError, Exit.UNWRITABLE_OUTPUT),
    (PlacementError, Exit.BAD_ARGUMENTS),
)


def main(argv: Sequence[str] | None = None) -> int:
    options = parser().parse_args(argv)
    if options.command == "check":
        return (Exit.DONE if check.run() else Exit.FAULTY_MACHINE).value
    try:
        _check(options)
        # Only the result may reach stdout, whatever the libraries print.
        with contextlib.redirect_stdout(sys.stderr), contextlib.nullcontext() if options.debug else _quiet():
            plan = _plan(options)
        _write(plan, options)
    except KeyboardInterrupt:
        return Exit.INTERRUPTED.value
    except BrokenPipeError:  # the reader, such as `head`, has all that it wants
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except Exception as error:
        return _report(error, options).value
    return Exit.DONE.value


def _check(options: argparse.Namespace) -> None:
    for flag in ("checkpointing", "optimizer", "lora_rank", "accumulation", "ddp"):
        if getattr(options, flag) not in (None, False) and not options.train:
            raise PlacementError(f"--{flag.replace('_', '-')} is for training. Add --train, or leave it out.")
    if options.memory is None and not own_devices():
        raise PlacementError("This machine has no accelerator to measure. Give budgets, as in --memory 22GiB,22GiB.")
    outputs = [os.path.realpath(path) for path in (options.output, options.html) if path is not None]
    if len(set(outputs)) < len(outputs):
        raise PlacementError("--output and --html name the same file. Give each its own.")
    for path in (options.output, options.html):
        if path is not None:
            files.check_writable(path)


def _plan(options: argparse.Namespace) -> Plan:
    optimizer = "adamw" if options.optimizer is None else options.optimizer
    speeds = options.speeds if options.disk_speed is None else (options.speeds or {}) | {"disk": options.disk_speed}
    settings = checked_settings(
        options.train,
        options.lora_rank,
        optimizer,
        options.assume_dtype,
        options.stream,
        speeds,
        options.accumulation,
        options.ddp,
        options.alternate,
    )
    source = configs.Source(options.model, options.revision, options.trust_remote_code, options.dtype)
    components, notes, cast = configs.build(source)
    trained = denoisers(components) or list(components)
    for name, model in components.items():
        if name not in trained:
            model.requires_grad_(False)
        elif options.checkpointing:
            if checkpoint_switch.switch_name(model) is None:
                raise PlacementError(f"{type(model).__name__} has no gradient checkpointing. Drop --checkpointing.")
            checkpoint_switch.turn_on(model)
    sizes = Sizes(options.batch_size, options.sequence_length, *options.resolution)
    examples, about = examples_for(components, sizes, options.train)
    fixed = {name.strip(): "cpu" for names in options.cpu for name in names.split(",")}
    lone = "" in components
    example = examples.get("") if lone else examples or None
    problem = Problem(components[""] if lone else components, options.memory, example, options.no_split, fixed, cast)
    warning = lack_of_margin(problem.budgets)
    return best_plan(problem, settings, shell=True, notes=notes + about + ([warning] if warning else []))


def _write(plan: Plan, options: argparse.Namespace) -> None:
    if options.output is not None:
        plan.save(options.output)
    if options.html is not None:
        files.write_atomically(options.html, as_page(plan._map, plan._details))
    print(to_json(plan._map, plan._details).rstrip() if options.json else plan, flush=True)


def _report(error: Exception, options: argparse.Namespace) -> Exit:
    code = next((code for kind, code in _CODES if isinstance(error, kind)), Exit.UNEXPECTED)
    message = str(error)
    if code is Exit.DOES_NOT_FIT:
        message += "\nOr use `autoplace run`, which needs no plan, and pages gradients, state and activations too."
    if code is Exit.UNEXPECTED:
        message = f"{type(error).__name__}: {error}\nRun it again with --debug to see where."
    if options.debug:
        traceback.print_exception(error)
    else:
        print(f"autoplace: {'does not fit' if code is Exit.DOES_NOT_FIT else 'error'}: {message}", file=sys.stderr)
    if options.json:
        print(json.dumps({"error": code.name.lower(), "message": message}, indent=2))
    return code


@contextlib.contextmanager
def _quiet() -> Iterator[None]:
    before = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)
