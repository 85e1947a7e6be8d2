"""Being an Optimizer: live attributes, hooks, copies, and giving the optimizer back."""

import copy
import io
import pickle
import weakref
from collections import Counter, defaultdict

import pytest
import torch
from torch import optim
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from optimgr import OptimgrError, OptimizerManager
from tests.operations.support import (
    Solos,
    assert_dead,
    every_optimizer,
    fingerprint,
    fit,
    ids,
    managed_net,
    packed_and_not,
    state_of,
    tracked_and_not,
)
from tests.oracle import assert_same, assert_trained_alike, make_params, train, twins_of


@every_optimizer
def test_wrapping_stepping_either_object_and_unwrapping_mid_training(make):
    params = make_params((3, 4), (5,))
    optimizer, solos = make(params), Solos(make, params)
    solos.train(optimizer)
    addresses = [p.data_ptr() for p in params]
    manager = OptimizerManager(optimizer)
    for seed, stepper in enumerate([manager, optimizer, manager, manager, optimizer, manager]):
        solos.train(stepper, 1, seed=seed)
    assert manager.unwrap() is optimizer
    solos.train(optimizer)
    assert [p.data_ptr() for p in params] == addresses


@packed_and_not
@pytest.mark.parametrize("loader", ["manager", "optimizer"])
def test_attributes_stay_live_and_training_goes_on_after_a_load(make, loader):
    params = make_params((3,), (4,))
    twins = twins_of(params)
    optimizer, stock = make(params), make(twins, lr=0.1)
    manager = OptimizerManager(optimizer, track_grads=True)
    group = manager.group(0)
    train([(manager, params)], 2)
    train([(stock, twins)], 5, seed=7)
    (manager if loader == "manager" else optimizer).load_state_dict(
        copy.deepcopy(stock.state_dict())
    )
    assert isinstance(manager, optim.Optimizer)
    for name in ("param_groups", "state", "defaults"):
        assert getattr(manager, name) is getattr(optimizer, name)
    assert group.options["lr"] == 0.1
    group.options["lr"] = stock.param_groups[0]["lr"] = 0.05
    for param, twin in zip(params, twins, strict=True):
        param.data.copy_(twin)
    train([(manager, params), (stock, twins)], 3)
    assert_trained_alike(manager, params, stock, twins)
    manager.remove(params[0])
    assert ids(group.params) == ids(optimizer.param_groups[0]["params"]) == ids(params[1:])


@packed_and_not
def test_the_optimizer_loads_its_own_live_state_dict(make):
    params = make_params((3,), (4,))
    optimizer, solos = make(params), Solos(make, params)
    manager = OptimizerManager(optimizer)
    for _ in range(3):
        solos.train(manager)
        optimizer.load_state_dict(optimizer.state_dict())
        manager.compact()
    solos.train(manager)


@packed_and_not
@pytest.mark.parametrize("stepper", ["manager", "optimizer"])
def test_every_step_hook_fires_once_per_step(make, stepper):
    params, calls = make_params((3,)) + make_params((3,), dtype=torch.float16), Counter()
    optimizer = make(params)
    optimizer.register_step_pre_hook(lambda *_: calls.update(["before wrapping"]))
    manager = OptimizerManager(optimizer)
    registrars = [
        *(o.register_step_pre_hook for o in (manager, optimizer)),
        *(o.register_step_post_hook for o in (manager, optimizer)),
        register_optimizer_step_pre_hook,
        register_optimizer_step_post_hook,
    ]
    handles = [add(lambda *_, i=i: calls.update([i])) for i, add in enumerate(registrars)]
    try:
        train([(manager if stepper == "manager" else optimizer, params)], 3)
    finally:
        for handle in handles:
            handle.remove()
    manager.step()
    assert calls == {"before wrapping": 4, **dict.fromkeys(range(6), 3)}


@packed_and_not
def test_hooks_see_the_step_from_either_side_and_may_supply_a_closure(make):
    (param,), seen = make_params((3,)), []
    manager = OptimizerManager(make([param]))

    def before(optimizer, args, kwargs):
        seen.append((optimizer is manager, len(optimizer.state)))
        return args, {"closure": lambda: param.sum().backward()}

    manager.register_step_pre_hook(before)
    manager.register_step_post_hook(lambda o, *_: seen.append(int(o.state[param]["step"])))
    manager.step()
    assert seen == [(True, 0), 1]


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


copiers = pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value)), saved_and_loaded],
    ids=["deepcopy", "pickle", "torch.save"],
)


@pytest.mark.filterwarnings("ignore:Seems like")  # A copied scheduler says so in stock too.
@copiers
@packed_and_not
@tracked_and_not
@pytest.mark.parametrize("first", ["model", "manager", "scheduler"])
def test_a_copy_trains_like_the_original_and_apart_from_it(duplicate, make, track, first):
    model, manager = managed_net(make, track_grads=track)
    scheduler = optim.lr_scheduler.ExponentialLR(manager, 0.5)
    manager.attach(scheduler)
    manager.move("head.bias", group="late", lr=0.1)
    manager.freeze("body.2")
    original = {"model": model, "manager": manager, "scheduler": scheduler}
    copied = duplicate({first: original[first], **original})

    def go_on(model, manager, scheduler):
        fit(model.train(), manager, 2)
        scheduler.step()
        manager.thaw("body", group="body", lr=0.2)
        manager.remove("head.weight")
        fit(model, manager, 2)
        scheduler.step()
        rates = [group["lr"] for group in manager.param_groups]
        return [state_of(manager, model.parameters()), model.state_dict(), rates]

    before = fingerprint(manager, model)
    result = go_on(**copied)
    assert_same(fingerprint(manager, model), before, exact=True)
    assert_same(result, go_on(**original), exact=True)


@copiers
@packed_and_not
def test_a_copy_of_the_optimizer_alone_is_a_plain_optimizer(duplicate, make):
    params = make_params((3,), (4,))
    optimizer = make(params)
    manager = OptimizerManager(optimizer)
    train([(manager, params)], 2)
    plain = duplicate(optimizer)
    assert type(plain.state) is defaultdict
    twins = plain.param_groups[0]["params"]
    train([(manager, params), (plain, twins)], 2)
    assert_trained_alike(manager, params, plain, twins)
    OptimizerManager(plain)


@packed_and_not
@tracked_and_not
def test_unwrap_leaves_ordinary_state_and_nothing_of_the_manager(make, track):
    params = make_params((3,), (4,), (5,))
    optimizer = make(params)
    attributes = set(vars(optimizer))
    manager, calls = OptimizerManager(optimizer, track_grads=track), []
    manager.register_step_post_hook(lambda *_: calls.append(1))
    train([(manager, params)], 2)
    manager.compact()
    manager.unwrap()
    assert type(optimizer.state) is defaultdict
    for entry in optimizer.state.values():
        assert type(entry) is dict
        assert all(t.untyped_storage().resizable() for t in entry.values())
    assert set(vars(optimizer)) - {"_opt_called"} == attributes
    assert not optimizer._optimizer_step_pre_hooks
    assert not any(p._post_accumulate_grad_hooks for p in params)
    train([(optimizer, params)], 1)
    assert len(calls) == 2
    with pytest.raises(OptimgrError, match="unwrap"):
        manager.step()
    watched = [weakref.ref(manager), weakref.ref(manager._team.tables[0])]
    del manager
    assert_dead(watched)


@tracked_and_not
def test_a_model_does_not_keep_its_manager_alive(track):
    model, manager = managed_net(track_grads=track)
    manager.freeze("body")
    watched = [weakref.ref(manager._team.tables[0]), weakref.ref(manager._team.tables[0].optimizer)]
    del manager
    assert_dead(watched)
    copy.deepcopy(model)


def test_private_flags_of_a_fused_optimizer_are_not_forwarded():
    optimizer = optim.AdamW(make_params((3,)), fused=True)
    assert optimizer._step_supports_amp_scaling
    assert not getattr(OptimizerManager(optimizer), "_step_supports_amp_scaling", False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("unwrapped", [False, True])
def test_a_scheduler_on_the_manager_is_quiet_when_the_optimizer_steps(unwrapped):
    optimizer = optim.SGD(params := make_params((3,)), lr=0.1)
    scheduler = optim.lr_scheduler.StepLR(manager := OptimizerManager(optimizer), 1, gamma=0.5)
    train([(manager.unwrap() if unwrapped else optimizer, params)], 1)
    scheduler.step()
    assert optimizer.param_groups[0]["lr"] == 0.05
