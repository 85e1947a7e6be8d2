"""Private torch and CPython are used in one folder, and training goes on where a name has moved."""

import ast

import pytest
import torch
from torch import optim

from optimgr import OptimgrError, OptimizerManager, part
from optimgr._native import tensors
from tests.operations.support import ROOT, Solos, run_python
from tests.oracle import make_params

SOURCES = {path: ast.parse(path.read_text()) for path in (ROOT / "optimgr").rglob("*.py")}
NAMED_TUPLES = {"_replace", "_asdict"}


def attributes(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Attribute)]


def test_no_private_name_of_anothers_is_used_outside_the_folder():
    ours = {
        node.attr
        for tree in SOURCES.values()
        for node in attributes(tree)
        if isinstance(node.ctx, ast.Store)
    }
    ours |= {
        n.name
        for tree in SOURCES.values()
        for n in ast.walk(tree)
        if isinstance(n, ast.FunctionDef)
    }
    foreign = [
        f"{path.name}: {node.attr}"
        for path, tree in SOURCES.items()
        if not {"_native", "lightning"} & set(path.parts) and path.name != "version_1.py"
        for node in attributes(tree)
        if node.attr.startswith("_") and not node.attr.endswith("__")
        if node.attr not in ours | NAMED_TUPLES
    ]
    assert foreign == []


def test_training_goes_on_without_torchs_private_functions():
    script = """
import sys, warnings, torch
from tests.oracle import assert_trained_alike, make_params, train, twins_of

params = make_params((4, 3), (200_000,))
twins = twins_of(params)
optimizer, stock = torch.optim.Adam(params), torch.optim.Adam(twins)
places = {
    torch._C: "_storage_Use_Count _len_torch_dispatch_stack _current_graph_task_id "
    "_are_functorch_transforms_active _increment_version",
    torch._C._dynamo.eval_frame: "set_code_exec_strategy",
    torch.autograd: "_profiler_enabled",
    torch.nn.modules.batchnorm: "_NormBase",
    sys.modules["torch.optim.optimizer"]: "_global_optimizer_pre_hooks",
}
moved = [(owner, n, vars(owner).pop(n)) for owner, names in places.items() for n in names.split()]
import optimgr
for owner, name, held in moved:  # torch itself would know where they went.
    if owner is not torch._C._dynamo.eval_frame:
        setattr(owner, name, held)

warnings.simplefilter("error")
manager = optimgr.OptimizerManager(optimizer, track_grads=True)
for _ in range(2):
    train([(manager, params), (stock, twins)], 2)
    assert_trained_alike(manager, params, stock, twins)
    manager.compact()
optimgr.part(params[0])[[1]].sum().backward()
manager.step()
print(manager.stats().backends[0].backend)
"""
    assert run_python("-c", script).strip() == "numba"


def test_gradients_are_tracked_through_public_hooks_where_the_table_has_moved(monkeypatch):
    monkeypatch.setattr(tensors, "_HAS_HOOK_TABLE", False)
    params = make_params((3,), (3,))
    params[1].requires_grad_(False)
    manager, solos = (
        OptimizerManager(optim.Adam(params), track_grads=True),
        Solos(optim.Adam, params),
    )
    solos.train(manager)
    manager.thaw()
    solos.train(manager)
    part(params[0])[:1].sum().backward()
    manager.zero_grad()
    assert params[0].grad is None


def test_a_feature_without_a_public_way_is_refused_by_name():
    from optimgr._native import require

    with pytest.raises(OptimgrError, match=r"parts on torch .* has moved _gone"):
        require("parts", torch, "Tensor.grad _gone")
