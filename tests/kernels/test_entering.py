"""What enters a kernel is checked first, so no option and no storage can end the process."""

import pytest
import torch
from torch import optim

from optimgr import OptimgrError, OptimizerManager, part
from optimgr._optimizers.known import rule_for
from tests.kernels.only import kernels_only
from tests.operations.support import OwnCode, refused
from tests.oracle import assert_trained_alike, give_gradients, make_params, train, twins_of
from tests.regions.elementwise import OPTIMIZERS

FLAGS = [
    (name, key)
    for name in OPTIMIZERS
    for key, (dtype, _) in rule_for(OPTIMIZERS[name][0]).record.fields.items()
    if dtype.kind == "b" and not key.startswith("is_")
]


def test_a_test_of_kernels_fails_on_the_fallback():
    params = make_params((3,))
    with kernels_only(), pytest.raises(AssertionError, match="no kernel ran"):
        train([(OptimizerManager(optim.Adam(params), backend="torch"), params)], 1)


@pytest.mark.usefixtures("_kernels_only")
@pytest.mark.parametrize("value", [None, 0, 2, "yes"])
@pytest.mark.parametrize(("name", "flag"), FLAGS)
def test_a_flag_counts_by_its_truth_as_in_torch(name, flag, value):
    (cls, options), params = OPTIMIZERS[name], make_params((4, 3), dtype=torch.float64)
    manager, stock = (
        OptimizerManager(cls(params, **options)),
        cls(twins := twins_of(params), **options),
    )
    manager.param_groups[0][flag] = stock.param_groups[0][flag] = value
    train([(manager, params), (stock, twins)], 3)
    assert_trained_alike(manager, params, stock, twins)


@pytest.mark.parametrize("index", [None, [1]], ids=["whole", "rows"])
@pytest.mark.parametrize("value", [None, "1e-3"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_rate_that_is_no_number_is_refused_by_name(name, value, index):
    (cls, options), (p,) = OPTIMIZERS[name], make_params((4, 3))
    manager = OptimizerManager(cls([p], **options))
    train([(manager, [p])], 2)
    manager.param_groups[0]["lr"] = value
    (p if index is None else part(p)[index]).sum().backward()
    with refused(manager, TypeError, "group0.* lr="):
        manager.step()


def test_an_option_that_torch_never_reads_may_be_anything():
    params = make_params((3,))
    manager, stock = OptimizerManager(optim.SGD(params)), optim.SGD(twins := twins_of(params))
    manager.param_groups[0]["dampening"] = None
    train([(manager, params), (stock, twins)], 2)
    assert_trained_alike(manager, params, stock, twins)


CAN_LEAVE_A_CHUNK = hasattr(torch.UntypedStorage, "_swap_data_ptr_")
USES = {
    "step": lambda manager, p, snapshot: manager.step(),
    "snapshot": lambda manager, p, snapshot: manager.snapshot(),
    "restore": lambda manager, p, snapshot: manager.restore(snapshot),
    "grow": lambda manager, p, snapshot: manager.grow(p, torch.ones(1, 8)),
    "prune": lambda manager, p, snapshot: manager.prune(p, [0]),
    "part": lambda manager, p, snapshot: part(p)[[499]],
}


@pytest.mark.parametrize("left", [0, 64], ids=["freed", "shrunk"])
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    ("use", "freed"),
    [
        *((use, "parameter") for use in USES),
        *((use, freed) for use in ("step", "grow") for freed in ("gradient", "state")),
        ("step", "parameter under a part"),
        ("step", "state under a part"),
        ("snapshot", "state"),
    ],
)
def test_freed_storage_is_refused_and_can_be_filled_again(use, freed, backend, left):
    if (use, freed, backend) == ("step", "state", "torch"):
        pytest.skip("torch's own code reads that state")
    if backend == "auto" and "state" in freed and not CAN_LEAVE_A_CHUNK:
        pytest.skip("on this torch a view of a chunk cannot be resized")
    p = torch.nn.Parameter(torch.ones(600, 8)[100:])  # So that a freed one's address is not 0.
    manager = OptimizerManager(optim.NAdam([p]), backend=backend)
    train([(manager, [p])], 3)
    snapshot = manager.snapshot()
    part(p)[[1, 400]].sum().backward() if "part" in freed else give_gradients([p], seed=0)
    victim = {"parameter": p, "gradient": p.grad, "state": manager.state[p]["exp_avg"]}[
        freed.split()[0]
    ]
    storage = victim.untyped_storage()
    away = storage.clone()
    storage.resize_(left)
    with pytest.raises(OptimgrError, match="freed"):
        USES[use](manager, p, snapshot)
    storage.resize_(away.nbytes())
    storage.copy_(away)
    USES[use](manager, p, snapshot)
    assert manager.state[p]["step"] == 3 + (use == "step")


@pytest.mark.skipif(not CAN_LEAVE_A_CHUNK, reason="on this torch its view cannot be resized")
@pytest.mark.parametrize("cls", [optim.Adam, optim.NAdam, OwnCode])
def test_state_that_shares_a_chunk_can_be_freed_and_filled_again(cls):
    params = make_params(*[(4,)] * 3)
    manager, stock = OptimizerManager(cls(params)), cls(twins := twins_of(params))
    train([(manager, params), (stock, twins)], 2)
    manager.compact()
    moment = manager.state[params[1]]["exp_avg"]
    away = moment.clone()
    moment.untyped_storage().resize_(0)
    manager.compact()
    moment.untyped_storage().resize_(16)
    moment.copy_(away)
    del moment
    train([(manager, params), (stock, twins)], 2)
    assert_trained_alike(manager, params, stock, twins)


@pytest.mark.parametrize(
    ("cls", "options"),
    [(optim.Adam, {"betas": (1.0, 0.9)}), (optim.Adagrad, {"lr_decay": -1.0})],
)
def test_a_value_on_which_torch_raises_is_not_stepped_into_nan(cls, options):
    manager = OptimizerManager(cls(params := make_params((3,))))
    train([(manager, params)], 1)
    manager.param_groups[0].update(options)
    with pytest.raises(ZeroDivisionError):
        train([(manager, params)], 1)
    assert params[0].isfinite().all()


def test_a_negative_momentum_is_off_for_rmsprop_as_in_torch():
    twins = twins_of(params := make_params((3,)))
    manager, stock = OptimizerManager(optim.RMSprop(params)), optim.RMSprop(twins)
    manager.param_groups[0]["momentum"] = stock.param_groups[0]["momentum"] = -0.5
    train([(manager, params), (stock, twins)], 3)
    assert torch.equal(params[0], twins[0])


@pytest.mark.parametrize("own", [{"lr_decay": "cosine"}, {"momentum": None}])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_key_of_the_users_own_may_hold_anything(own, backend):
    twins = twins_of(params := make_params((3,)))
    manager = OptimizerManager(optim.Adamax([{"params": params, **own}]), backend=backend)
    train([(manager, params), (stock := optim.Adamax(twins), twins)], 2)
    assert_trained_alike(manager, params, stock, twins, exact=backend == "torch")
