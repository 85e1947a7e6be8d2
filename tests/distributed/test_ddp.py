import copy
import gc
import pickle
import weakref
from functools import partial
from itertools import tee
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms import Join
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook
from torch.nn.parallel import DistributedDataParallel as DDP

from optimgr import OptimgrError, OptimizerManager, detached, part
from optimgr._native import reducer
from tests.distributed.pool import on_ranks
from tests.distributed.twins import Chain, Twins, adamw, assert_equal_on_all_ranks, linear, randn
from tests.oracle import assert_same, assert_trained_alike

WRAPPERS = {
    "plain": DDP,
    "find_unused": partial(DDP, find_unused_parameters=True),
    "bucket_views": partial(DDP, gradient_as_bucket_view=True),
    "static_graph": partial(DDP, static_graph=True),
    "compiled_outside": lambda module: torch.compile(DDP(module), backend="eager"),
    "compiled_inside": lambda module: DDP(torch.compile(module, backend="eager")),
}


def add_layer(manager, module, seed):
    module.d = linear(seed=10 + seed)
    manager.add(module.d.parameters(), lr=0.02)


def replace_before_the_edit(manager, module, seed):
    manager.replace(module.b, new := linear(seed=20 + seed))
    module.b = new


def swap_and_sync(manager, module, seed):
    module.a = linear(seed=30 + seed)
    manager.sync()


def grow(manager, module, seed):
    manager.grow("a.weight", randn(2, 4, seed=seed))
    manager.grow("a.bias", randn(2, seed=seed))
    manager.grow("b.weight", randn(4, 2, seed=seed + 5), dim=1)


def prune(manager, module, seed):
    manager.prune("a", [5, 0, 2])
    manager.prune("b.weight", [5, 0, 2], dim=1)


def reorder(manager, module, seed):
    manager.prune("a", [2, 1, 0])


def remove_layer(manager, module, seed):
    manager.remove("d")
    del module.d


def add_to_the_wrapped_optimizer(manager, module, seed):
    module.e = linear(seed=40 + seed)
    manager._team.tables[0].optimizer.add_param_group({"params": module.e.parameters()})


EDITS = (
    lambda manager, *_: manager.freeze("b"),
    lambda manager, *_: manager.thaw("b", group="late", lr=0.01),
    add_layer,
    replace_before_the_edit,
    swap_and_sync,
    grow,
    prune,
    reorder,
    lambda manager, *_: manager.reset_state("c"),
    lambda manager, *_: manager.freeze_except("c"),
    lambda manager, *_: manager.thaw(),
    remove_layer,
    add_to_the_wrapped_optimizer,
)


@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_ranks
def test_every_verb_equals_one_process_on_all_the_data(wrapper):
    torch.compiler.reset()
    twins = Twins(wrap=WRAPPERS[wrapper])
    twins.train()
    for edit in EDITS:
        twins.both(edit)
        twins.check()
        twins.train()


@pytest.mark.parametrize("wrapper", ["plain", "find_unused", "bucket_views"])
@pytest.mark.parametrize("accumulating", [False, True])
@on_ranks
def test_every_verb_works_while_gradients_are_pending(wrapper, accumulating):
    twins = Twins(wrap=WRAPPERS[wrapper], track_grads=True)
    for edit in EDITS:
        twins.backward(sync=not accumulating)
        twins.both(edit)
        if accumulating:
            twins.backward()
        twins.step()


@on_ranks
def test_freezing_and_thawing_between_forward_and_backward():
    twins = Twins()
    for verb in ("freeze", "thaw"):
        losses = [twins.wrapper(twins.rank, 0), (twins.twin(0, 0) + twins.twin(1, 0)) / 2]
        twins.call(verb, "b")
        torch.autograd.backward(losses)
        twins.step()
    twins.train()


@on_ranks
def test_a_gradient_made_after_a_thaw_and_before_the_next_forward_is_averaged():
    twins = Twins()
    twins.call("freeze", "b")
    losses = [twins.wrapper(twins.rank, 0), (twins.twin(0, 0) + twins.twin(1, 0)) / 2]
    twins.call("thaw", "b")
    (losses[0] + twins.rank * twins.module.b.bias.sum()).backward()
    (losses[1] + twins.twin.b.bias.sum() / 2).backward()
    twins.step()


@on_ranks
def test_gradients_may_be_cleared_between_forward_and_backward():
    twins = Twins(wrap=WRAPPERS["find_unused"])
    twins.wrapper(twins.rank, 0).backward()
    twins.manager.step()
    twins.manager.freeze("c")
    loss = twins.wrapper(twins.rank, 1, skip="b")
    twins.manager.zero_grad()
    loss.backward()
    assert twins.module.b.bias.grad is None


@on_ranks
def test_wrapping_alone_equals_stock_ddp_bit_for_bit():
    ours, theirs = DDP(Chain()), DDP(Chain())
    manager = OptimizerManager(adamw(ours.parameters()), ours, backend="torch")
    stock, first = adamw(theirs.parameters()), ours.reducer
    for step in range(4):
        for model, optimizer in ((ours, manager), (theirs, stock)):
            model(dist.get_rank(), step).backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_trained_alike(manager, ours.parameters(), stock, theirs.parameters(), exact=True)
    assert ours.reducer is first


@pytest.mark.parametrize("by_hand", ["never", "before the manager", "later"])
@on_ranks
def test_what_was_frozen_at_the_wrap_can_start_to_train(by_hand):
    def wrap(module):
        module.a.requires_grad_(False)
        wrapper = DDP(module)
        module.a.requires_grad_(by_hand == "before the manager")
        return wrapper

    twins = Twins(wrap=wrap)
    if by_hand == "never":
        twins.call("thaw", "a")
    twins.module.a.requires_grad_(True)
    twins.train()


@on_ranks
def test_restoring_a_snapshot_and_loading_a_checkpoint():
    twins, saved = Twins(), {}
    twins.train()
    twins.call("freeze", "a")
    twins.both(
        lambda manager, *_: saved.update({manager: (manager.snapshot(), manager.state_dict())})
    )
    twins.call("thaw", "a", lr=0.01)
    twins.train()
    twins.both(lambda manager, *_: manager.restore(saved[manager][0]))
    twins.train()
    twins.both(lambda manager, *_: manager.load_state_dict(saved[manager][1]))
    twins.train()


@on_ranks
def test_a_parameter_added_outside_the_module_is_averaged_too():
    twins, gains = Twins(), {}

    def add(manager, module, seed):
        gains[module] = gain = nn.Parameter(randn(seed=seed))
        module.register_forward_hook(lambda _, __, loss: loss * gain)
        manager.add({"gain": gain})

    twins.both(add)
    twins.train()
    assert gains[twins.module] != randn(seed=0)


@on_ranks
def test_a_layer_that_is_added_with_gradients_of_its_own_gets_their_mean():
    twins = Twins()
    twins.train()
    twins.module.d, twins.twin.d = linear(seed=9), linear(seed=9)
    twins.backward()
    twins.call("add", "d")
    twins.step()


@on_ranks
def test_track_grads_sees_gradients_that_only_another_rank_made():
    twins = Twins(wrap=WRAPPERS["find_unused"], track_grads=True)
    twins.train(each=lambda rank: {"skip": "b" if rank else ""})
    twins.backward(sync=False)
    twins.call("freeze", "c")
    twins.train(each=lambda rank: {"skip": "b"})


@on_ranks
def test_toggling_by_hand_does_not_rebuild_where_unused_parameters_are_allowed():
    twins = Twins(wrap=WRAPPERS["find_unused"])
    twins.call("freeze", "c")
    with mock.patch.object(reducer, "rebuild", wraps=reducer.rebuild) as rebuild:
        for step in range(4):
            twins.both(lambda _, module, __, on=step % 2: module.a.requires_grad_(bool(on)))
            twins.train(1)
    assert rebuild.call_count == 1


@on_ranks
def test_hooks_survive_and_frozen_parameters_are_not_sent():
    twins, sent = Twins(), []

    def counting(state, bucket):
        sent.append(bucket.buffer().numel())
        return default_hooks.allreduce_hook(state, bucket)

    twins.wrapper.register_comm_hook(None, counting)
    for verb, expected in (("freeze", 20), ("thaw", 60), ("freeze", 20)):
        twins.call(verb, ["a", "b"])
        sent.clear()
        twins.train(1)
        assert sum(sent) == expected


@pytest.mark.parametrize("hook", ["builtin", "powerSGD"])
@on_ranks
def test_compressing_hooks_survive(hook):
    model = DDP(nn.Sequential(*(nn.Linear(16, 16) for _ in range(3))))
    state = powerSGD_hook.PowerSGDState(None, start_powerSGD_iter=2)
    if hook == "builtin":
        model._register_builtin_comm_hook(dist.BuiltinCommHookType.FP16_COMPRESS)
    else:
        model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    manager = OptimizerManager(adamw(model.parameters()), model)
    for step in range(8):
        if step == 4:
            manager.freeze("0")
        manager.zero_grad()
        model(torch.randn(2, 16)).square().sum().backward()
        manager.step()
    grad = model.module[2].weight.grad
    assert torch.equal(grad, grad.half().float()) if hook == "builtin" else state.error_dict
    assert_equal_on_all_ranks(dict(model.state_dict()))


@on_ranks
def test_several_verbs_pay_for_one_rebuild_and_a_quiet_step_for_nothing():
    twins = Twins()
    with mock.patch.object(reducer, "rebuild", wraps=reducer.rebuild) as rebuild:
        for edit in EDITS[:6]:
            twins.both(edit)
        twins.train()
        twins.call("move", "a", lr=0.01)
        twins.call("freeze", "a")
        twins.call("thaw", "a")
        twins.train()
    assert rebuild.call_count == 1

    def collectives(model, optimizer):
        before = dist.group.WORLD._get_sequence_number_for_group()
        model(twins.rank, 0).backward()
        optimizer.step()
        return dist.group.WORLD._get_sequence_number_for_group() - before

    stock = DDP(Chain())
    expected = [collectives(stock, adamw(stock.parameters())) for _ in range(3)][-1]
    with mock.patch("optimgr._distributed.agreement._gather", side_effect=AssertionError):
        assert collectives(twins.wrapper, twins.manager) == expected == 1


@on_ranks
def test_everything_can_be_frozen():
    twins = Twins()
    twins.train()
    twins.call("freeze", "*")
    for _ in range(3):
        assert not twins.wrapper(twins.rank, 0).requires_grad
    twins.call("thaw")
    twins.train()


@on_ranks
def test_held_and_new_statistics_are_those_of_rank_0():
    module = nn.Sequential(nn.Linear(3, 3), nn.BatchNorm1d(3), nn.Linear(3, 3))
    model = DDP(module)
    manager = OptimizerManager(adamw(model.parameters()), model)
    with model.no_sync():
        model(torch.randn(5, 3)).sum().backward()
    manager.freeze("1")
    module.append(nn.BatchNorm1d(3))[3].running_mean.normal_()
    manager.add("3")
    assert_equal_on_all_ranks(dict(module.state_dict()))
    held = copy.deepcopy(module[1].state_dict())
    for _ in range(2):
        model.train()(torch.randn(5, 3)).square().sum().backward()
        manager.step()
    assert_same(module[1].state_dict(), held, exact=True)
    assert_equal_on_all_ranks(list(module.parameters()))


@on_ranks
def test_two_managers_share_one_wrapper():
    model = DDP(module := Chain())
    first = OptimizerManager(adamw(module.a.parameters()), model)
    second = OptimizerManager(adamw([*module.b.parameters(), *module.c.parameters()]), model)
    first.freeze("a")
    add_layer(second, module, dist.get_rank())
    for step in range(4):
        model(dist.get_rank(), step).backward()
        for manager in (first, second):
            manager.step()
            manager.zero_grad()
        first.thaw()
    assert_equal_on_all_ranks(dict(module.state_dict()))


@on_ranks
def test_verbs_work_after_uneven_inputs():
    twins = Twins()
    with Join([twins.wrapper]):
        for step in range(2 + twins.rank):
            twins.wrapper(twins.rank, step).backward()
            twins.manager.step()
    twins.manager.freeze("a")
    twins.wrapper(twins.rank, 0).backward()


@pytest.mark.parametrize("how", ["deepcopy", "pickle"])
@on_ranks
def test_a_copy_follows_its_own_wrapper(how):
    twins = Twins()
    twins.call("freeze", "a")
    twins.train()
    held = twins.wrapper, twins.manager
    copies = copy.deepcopy(held) if how == "deepcopy" else pickle.loads(pickle.dumps(held))
    twins.wrapper, twins.manager, twins.module = *copies, copies[0].module
    twins.call("thaw", "a")
    twins.train()


@on_ranks
def test_a_removed_layer_is_let_go():
    twins = Twins()
    twins.both(add_layer)
    twins.train()
    weight = weakref.ref(twins.module.d.weight)
    twins.both(remove_layer)
    twins.train()
    gc.collect()
    assert weight() is None


@on_ranks
def test_a_detached_pass_through_the_wrapped_module():
    class Cycle(Chain):
        def forward(self, rank, step):
            return super().forward(rank, step) + detached(self.a)(self.b.weight).square().mean()

    twins = Twins(Cycle())
    twins.train()
    assert not detached(twins.wrapper)(twins.rank, 0).requires_grad
    twins.train()


@pytest.mark.parametrize("how", ["part", "restrict"])
@on_ranks
def test_regions_are_refused_under_join_and_work_after_it(how):
    twins = Twins()

    def one_step():
        loss = twins.wrapper(twins.rank, 0, skip="c" * (how == "part"))
        if how == "part":
            loss = loss + part(twins.module.c.weight)[0].sum() + part(twins.module.c.bias)[0]
        loss.backward()
        if how == "restrict":
            twins.manager.restrict("a.weight", [0])
        twins.manager.step()
        twins.manager.zero_grad()

    for p in twins.module.c.parameters() if how == "part" else ():
        part(p)[...]
    with Join([twins.wrapper]):
        pass
    one_step()
    with pytest.raises(OptimgrError, match="Under Join"), Join([twins.wrapper]):
        one_step()


def muon_and_adamw(parameters):
    matrices, rest = (
        [p for p in ps if p.ndim == n] for ps, n in zip(tee(parameters), (2, 1), strict=True)
    )
    return [torch.optim.Muon(matrices), adamw(rest)]


@on_ranks
def test_several_optimizers_and_surgery_keep_the_ranks_equal():
    def deepen(manager, module, seed):
        with manager.surgery():
            module.d = copy.deepcopy(module.c)
            module.a.weight = nn.Parameter(
                torch.cat([module.a.weight.data[1:], randn(1, 4, seed=seed)])
            )

    twins = Twins(make=muon_and_adamw)
    twins.train()
    twins.call("freeze", "b")
    twins.both(deepen)
    twins.train()
    twins.call("thaw", "b", warmup=3)
    twins.train()
    assert twins.manager.step_counts("d.bias") == 6


@on_ranks
def test_a_surgery_that_keeps_other_rows_on_each_rank_is_refused():
    twins = Twins()
    with pytest.raises(OptimgrError, match="ranks disagree"), twins.manager.surgery():
        twins.module.a.bias = nn.Parameter(twins.module.a.bias.data[[twins.rank, 2, 2, 3]])
