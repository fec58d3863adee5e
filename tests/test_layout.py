"""Imports point one way."""

import ast
import collections
import graphlib
import itertools
from pathlib import Path

import autoplace

ROOT = Path(autoplace.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imported_by(path):
    """Imports inside functions and those for types count too."""
    nodes = [node for node in ast.walk(ast.parse(path.read_text("utf-8"))) if isinstance(node, ast.ImportFrom)]
    names = [(node.module, f"{node.module}.{alias.name}") for node in nodes for alias in node.names]
    return {inner if inner in FILES else outer for outer, inner in names if outer in FILES}


IMPORTS = {name: imported_by(path) for name, path in FILES.items()}


def test_no_files_import_each_other_in_a_circle():
    assert set(graphlib.TopologicalSorter(IMPORTS).static_order()) == set(FILES)


def test_the_layers_keep_apart():
    edges = {(a.split(".")[1], b.split(".")[1]) for a, bs in IMPORTS.items() for b in bs if "." in a and "." in b}
    assert ("runtime", "interop") in edges
    assert not edges & set(itertools.permutations(["planning", "runtime", "paging"], 2))
    assert not edges & set(itertools.permutations(["planning", "streaming", "paging"], 2))
    assert not edges & {("interop", "runtime"), ("structure", "interop"), ("streaming", "runtime")}
    assert {source for source, target in edges if target == "auto"} <= {"auto", "cli", "_api"}
    assert {target for source, target in edges if source == "launch"} <= {"launch", "text"}
    assert {source for source, target in edges if target == "testing"} == {"testing"}


def imported_from(package, by_others_than):
    importers = (names for name, names in IMPORTS.items() if not name.startswith(by_others_than))
    return {name for names in importers for name in names if name.startswith(package)}


def test_offloading_is_used_through_its_interfaces():
    assert imported_from("autoplace.streaming", "autoplace.streaming") == {"autoplace.streaming"}
    public = {"autoplace.paging.pager", "autoplace.paging.report.observer"}
    assert imported_from("autoplace.paging", ("autoplace.paging", "autoplace.cli.check")) == public
    report = {name for importer, names in IMPORTS.items() if ".paging.report" in importer for name in names}
    assert not report & {"autoplace.paging.ledger", "autoplace.paging.card"}


def test_only_a_page_changes_its_state():
    own = {"state", "copy", "role", "arrival", "departure", "shell"}
    writers = {
        name
        for name, path in FILES.items()
        if name.startswith(("autoplace.paging", "autoplace.auto"))
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store) and node.attr in own
    }
    assert writers == {"autoplace.paging.page"}


def test_a_class_name_has_one_meaning():
    trees = [ast.parse(path.read_text("utf-8")) for name, path in FILES.items() if ".testing" not in name]
    names = [node.name for tree in trees for node in tree.body if isinstance(node, ast.ClassDef)]
    assert [name for name, count in collections.Counter(names).items() if count > 1 and name[0] != "_"] == []
