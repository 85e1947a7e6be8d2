"""Bad input raises an OptimgrError that is also a builtin, and changes nothing."""

import pytest
import torch
from torch import nn, optim

from optimgr import OptimgrError, OptimizerManager
from tests.operations.support import Solos, batch, managed_net, refused
from tests.oracle import make_params


def new():
    return nn.Parameter(torch.ones(2))


def integers():
    return torch.ones(2, dtype=torch.int64)


def group(**options):
    return {"params": [new()], **options}


CALLS = {
    "non-leaf": (lambda m: m.add([new(), new() * 2], lr=0.5), ValueError, "leaf"),
    "integer": (lambda m: m.add([new(), integers()], group="x"), TypeError, "int64"),
    "lazy": (lambda m: m.add(nn.LazyLinear(2)), ValueError, "forward"),
    "no target": (lambda m: m.add([new(), 3]), TypeError, "int"),
    "group as a dict": (lambda m: m.add(group()), TypeError, "add_param_group"),
    "unknown name": (lambda m: m.freeze(["head", "haed"]), KeyError, "Did you mean 'head'"),
    "empty name": (lambda m: m.freeze(""), ValueError, None),
    "unmatched glob": (lambda m: m.remove("tail.*"), KeyError, "tail"),
    "unknown group": (lambda m: m.freeze("group:lat"), KeyError, "'late'"),
    "bare group name": (lambda m: m.freeze("late"), KeyError, "group:late"),
    "unmanaged": (lambda m: m.remove(new()), ValueError, "not managed"),
    "misspelt option": (lambda m: m.add(new(), weight_decy=0), TypeError, "'weight_decay'"),
    "negative rate": (lambda m: m.add(new(), lr=-1), ValueError, "lr"),
    "NaN rate": (lambda m: m.add(new(), lr=float("nan")), ValueError, "lr"),
    "text rate": (lambda m: m.add(new(), lr="1e-3"), ValueError, "lr"),
    "one beta": (lambda m: m.add(new(), betas=0.9), ValueError, "betas"),
    "large beta": (lambda m: m.add(new(), betas=(0.9, 1.5)), ValueError, "beta"),
    "conflict": (lambda m: m.add(new(), group="late", lr=0.3), ValueError, "late"),
    "position": (lambda m: m.add(new(), group=7), IndexError, "7"),
    "move misspelt": (lambda m: m.move("head", lrr=0.1), TypeError, "'lr'"),
    "move invalid": (lambda m: m.move("*", group="x", eps=-1), ValueError, "eps"),
    "move conflict": (lambda m: m.move("head", group="late", lr=0.3), ValueError, "late"),
    "thaw misspelt": (lambda m: m.thaw("body", lrr=0.1), TypeError, "'lr'"),
    "thaw invalid": (lambda m: m.thaw("body", lr=-1), ValueError, "lr"),
    "thaw integer": (lambda m: m.thaw(["body.2.bias", integers()]), TypeError, "int64"),
    "thaw integer and module": (lambda m: m.thaw(["body", integers()]), TypeError, "int64"),
    "thaw non-leaf": (lambda m: m.thaw(["body", new() * 2]), ValueError, "leaf"),
    "freeze state": (lambda m: m.freeze("head", state="kep"), ValueError, "'keep'"),
    "except state": (lambda m: m.freeze_except("body", state="kep"), ValueError, "'keep'"),
    "except option": (lambda m: m.freeze_except("body", lr=-1), ValueError, "lr"),
    "replace lazy": (lambda m: m.replace("head", nn.LazyLinear(2)), ValueError, "forward"),
    "replace unmanaged": (lambda m: m.replace(new(), new()), ValueError, "not managed"),
    "reset unknown": (lambda m: m.reset_state(["head", "nope"]), KeyError, "nope"),
    "remove_group name": (lambda m: m.remove_group("lat"), KeyError, "'late'"),
    "remove_group position": (lambda m: m.remove_group(2), IndexError, "2"),
    "remove_group type": (lambda m: m.remove_group(1.0), TypeError, "1.0"),
    "foreign group": (lambda m: m.remove_group(managed_net()[1].group(0)), ValueError, "another"),
    "group rate": (lambda m: m.add_param_group(group(lr=-1)), ValueError, "lr"),
    "group misspelt": (lambda m: m.add_param_group(group(weight_decy=1)), TypeError, "decay"),
    "group managed": (lambda m: m.add_param_group(group(params="head")), ValueError, "move"),
    "group set": (lambda m: m.add_param_group(group(params={new()})), TypeError, "set"),
    "group no dict": (lambda m: m.add_param_group([new()]), TypeError, "dict"),
    "step only": (lambda m: m.step(only="haed"), KeyError, "head"),
    "zero_grad only": (lambda m: m.zero_grad(only=["head", "nope"]), KeyError, "nope"),
    "snapshot device": (lambda m: m.snapshot(device="gpu"), ValueError, "gpu"),
    "restore type": (lambda m: m.restore({}), TypeError, "snapshot"),
    "compact negative": (lambda m: m.compact(max_bytes=-1), ValueError, "max_bytes"),
    "attach type": (lambda m: m.attach(3), TypeError, None),
    "manager twice": (lambda m: OptimizerManager(m), RuntimeError, "already"),
}


@pytest.mark.parametrize(("call", "builtin", "match"), CALLS.values(), ids=CALLS)
def test_a_refused_call_changes_nothing(call, builtin, match):
    model, manager = managed_net()
    manager.move("body.0", group="late", lr=0.5)
    manager.freeze("body")
    model(batch()).sum().backward()
    with refused(manager, builtin, match, model):
        call(manager)
    assert manager.add(new(), lr=0.7).name == "group2"


def test_a_name_that_two_groups_share_is_refused():
    manager = OptimizerManager(optim.AdamW([group(name="twice"), group(name="twice")]))
    with refused(manager, ValueError, "twice"):
        manager.freeze("group:twice")
    manager.remove_group(0)
    manager.freeze("group:twice")


def test_a_second_manager_is_refused_until_the_first_unwraps():
    params = make_params((3,))
    optimizer, solos = optim.AdamW(params), Solos(optim.AdamW, params)
    manager = OptimizerManager(optimizer)
    solos.train(manager)
    with refused(manager, RuntimeError, "unwrap"):
        OptimizerManager(optimizer)
    solos.train(OptimizerManager(manager.unwrap()))


@pytest.mark.parametrize(
    "arguments",
    [{"backend": "numpy"}, {"model": "net"}, {"schedulers": [3]}, {"optimizer": optim.AdamW}],
    ids=lambda arguments: next(iter(arguments)),
)
def test_a_refused_wrapping_leaves_the_optimizer_as_it_was(arguments):
    optimizer = optim.AdamW(make_params((3,)))
    before, state = set(vars(optimizer)), optimizer.state
    with pytest.raises(OptimgrError):
        OptimizerManager(**{"optimizer": optimizer, **arguments})
    assert (set(vars(optimizer)), optimizer.state is state) == (before, True)
    OptimizerManager(optimizer)


@pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")
def test_an_optimizer_that_cannot_be_right_is_not_wrapped():
    optimizer = optim.AdamW([new()] * 2)
    state = optimizer.state
    with pytest.raises(OptimgrError, match="twice"):
        OptimizerManager(optimizer)
    assert optimizer.state is state


def test_muon_takes_only_matrices():
    manager = OptimizerManager(optim.Muon(make_params((2, 2))))
    with refused(manager, ValueError, "matrices"):
        manager.add(nn.Linear(2, 2))
