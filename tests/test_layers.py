"""Imports point down the layers, and heavy packages load only when they are used."""

import ast
import inspect
import re

from optimgr import OptimizerManager
from optimgr._verbs.spec import VERBS
from tests.operations.support import ROOT, run_python

LAYERS = [
    ("__init__", "__main__"),
    ("lightning", "transformers", "_bench", "_keyed"),
    ("_plans",),
    ("_manager", "_detached"),
    ("_team",),
    ("_surgery",),
    ("_wiring", "_distributed"),
    ("_checkpoint", "_step"),
    ("_verbs",),
    ("_edit",),
    ("_state",),
    ("_table",),
    ("_regions", "_schedules", "_arena"),
    ("_copying",),
    ("_kernels",),
    ("_optimizers", "_guard"),
    ("_native", "_formats"),
    ("_columns", "_errors", "_results"),
]
DEPTH = {name: depth for depth, layer in enumerate(LAYERS) for name in layer}


def imported_by(path):
    """The top-level parts of the package that a file imports, in a function body too."""
    package = path.relative_to(ROOT).parent.parts
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            names = [alias.name.split(".") for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = package[: len(package) + 1 - node.level] if node.level else ()
            module = node.module.split(".") if node.module else ()
            names = [[*base, *module, alias.name] for alias in node.names]
        else:
            continue
        for root, *rest in names:
            if root == "optimgr":
                # A public name stands for the manager, which is all that sits above it.
                yield rest[0] if rest and rest[0] in DEPTH else "_manager"


def test_imports_point_down():
    upward = []
    for path in (ROOT / "optimgr").rglob("*.py"):
        part = path.relative_to(ROOT / "optimgr").parts[0].removesuffix(".py")
        assert part in DEPTH, f"{part} belongs to no layer"
        upward += [f"{path}: {name}" for name in imported_by(path) if DEPTH[name] < DEPTH[part]]
    assert upward == []


def test_importing_loads_no_heavy_package():
    script = """
import sys, torch
before = set(sys.modules)
import optimgr
print(*{name.partition(".")[0] for name in sys.modules.keys() - before})
"""
    loaded = set(run_python("-c", script).split())
    assert "optimgr" in loaded
    assert not loaded & {"numba", "llvmlite", "triton", "lightning", "rich", "psutil", "matplotlib"}


def test_only_their_owners_write_a_parameters_facts():
    written = re.compile(r"(columns\.\w+|frozen_cells|restrictions)\[[^\]]*\][^=\n(:]* [|+]?= ")
    writers = {
        path.relative_to(ROOT / "optimgr").as_posix()
        for path in (ROOT / "optimgr").rglob("*.py")
        for line in path.read_text().splitlines()
        if (found := written.search(line)) and " = " not in line[: found.start()]
    }
    assert writers == {"_table/table.py", "_state/packing.py", "_regions/coverage.py"}


def test_every_public_method_declares_its_traits():
    methods = {name for name, held in vars(OptimizerManager).items() if inspect.isfunction(held)}
    undeclared = {name for name in methods - VERBS.keys() if not name.startswith("_")}
    assert undeclared == {"register_step_pre_hook", "register_step_post_hook"}  # They call one.
