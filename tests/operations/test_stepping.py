"""The step: finding gradients, closures, and parameters that change under the manager."""

import copy

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from optimgr import OptimizerManager
from tests.operations.support import (
    Net,
    Solos,
    batch,
    every_optimizer,
    fit,
    packed_and_not,
    state_of,
    tracked_and_not,
)
from tests.oracle import (
    assert_same,
    assert_trained_alike,
    give_gradients,
    make_params,
    train,
    twins_of,
)


@every_optimizer
@tracked_and_not
def test_only_what_is_touched_steps_and_ages(make, track):
    params = make_params(*[(2, 3)] * 5)
    manager, solos = OptimizerManager(make(params), track_grads=track), Solos(make, params)
    for step, picked in enumerate([[0, 1], [1, 4], [], [4, 3, 1], [0]]):
        idle = [p for i, p in enumerate(params) if i not in picked]
        before = state_of(manager, idle)
        solos.train(manager, 2, touching=[params[i] for i in picked], seed=step)
        assert_same(state_of(manager, idle), before, exact=True)


@every_optimizer
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_zero_size_and_zero_dimensional_parameters(make, backend):
    empty = [] if make.func is optim.Adafactor else [(0,), (3, 0)]  # Stock divides by the size.
    params = make_params((), (1,), *empty, (2, 2))
    manager, solos = OptimizerManager(make(params), backend=backend), Solos(make, params)
    solos.train(manager)
    manager.restore(manager.snapshot())
    manager.compact()
    solos.train(manager)
    manager.remove(params)
    assert manager.stats().live_bytes == 0


@packed_and_not
@tracked_and_not
def test_zeroed_gradients_go_on_stepping_as_in_torch(make, track):
    params = make_params((3,), (3,))
    twins = twins_of(params)
    manager, stock = OptimizerManager(make(params), track_grads=track), make(twins)
    give_gradients(params, twins, seed=0)
    for optimizer in (manager, stock):
        optimizer.step()
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        optimizer.step()
        optimizer.zero_grad()
        optimizer.step()
    assert all(p.grad is None for p in params)
    assert_trained_alike(manager, params, stock, twins)


@packed_and_not
@tracked_and_not
def test_only_looks_at_nothing_else(make, track):
    a, b = params = make_params((3,), (3,))
    manager, solos = OptimizerManager(make(params), track_grads=track), Solos(make, params)
    give_gradients(params, solos.twins.values(), seed=0)
    manager.step(only=[])
    manager.step(only=[a, a])
    manager.zero_grad(only=a)
    solos.optimizers[a].step()
    solos.check(manager)
    assert (a.grad is None, b.grad is None) == (True, False)
    manager.step()
    solos.optimizers[b].step()
    solos.check(manager)


@packed_and_not
def test_when_tracking_a_gradient_assigned_by_hand_needs_only(make):
    (param,) = params = make_params((3,))
    manager, solos = OptimizerManager(make(params), track_grads=True), Solos(make, params)
    param.grad, solos.twins[param].grad = torch.ones(3), torch.ones(3)
    manager.step()
    solos.check(manager)
    manager.step(only=param)
    solos.optimizers[param].step()
    solos.check(manager)


@packed_and_not
def test_tracking_sees_earlier_gradients_and_clearing_by_others(make):
    model, twin = Net(), Net()
    for net in (model, twin):
        net(batch()).square().sum().backward()
    manager = OptimizerManager(make(model.body.parameters()), track_grads=True, backend="torch")
    manager.add(model.head)
    stock = make(twin.parameters())
    for net, optimizer in ((model, manager), (twin, stock)):
        optimizer.step()
        net.zero_grad()
        optimizer.step()
        fit(net, optimizer)
    assert_trained_alike(manager, model.parameters(), stock, twin.parameters(), exact=True)


@packed_and_not
@tracked_and_not
def test_a_closure_runs_once_with_gradients_on_and_its_loss_is_returned(make, track):
    params = make_params((3,))
    twins, losses = twins_of(params), []
    manager, stock = OptimizerManager(make(params), track_grads=track), make(twins)
    for optimizer, (param,) in ((manager, params), (stock, twins)):

        def closure(optimizer=optimizer, param=param):
            optimizer.zero_grad()
            losses.append(param.square().sum())
            losses[-1].backward()
            return losses[-1]

        with torch.no_grad():
            assert optimizer.step(closure) is losses[-1]
            assert optimizer.step(closure=closure) is losses[-1]
        assert optimizer.step() is None
    assert len(losses) == 4
    assert_trained_alike(manager, params, stock, twins)


@packed_and_not
def test_a_closure_may_change_membership(make):
    a, b, c = make_params((3,), (3,), (3,))
    manager, solos = OptimizerManager(make([a, b])), Solos(make, [a, b, c])

    def closure():
        manager.add(c)
        give_gradients([a, b, c], solos.twins.values(), seed=0)
        manager.remove(a)

    manager.step(closure)
    solos.optimizers[b].step()
    solos.optimizers[c].step()
    solos.check(manager)


@packed_and_not
def test_a_step_invalidates_graphs_that_saved_the_old_value(make):
    (param,) = make_params((3,))
    manager, loss = OptimizerManager(make([param])), param.square().sum()
    loss.backward(retain_graph=True)
    manager.step()
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def repoint(model):
    for param in model.parameters():
        param.data = param.data * 2


def stride_out(model):
    model.weight.data = model.weight.data.repeat_interleave(2, dim=-1)[..., ::2]


CHANGES = {
    "data": repoint,
    "vector": lambda m: vector_to_parameters(
        parameters_to_vector(m.parameters()).detach(), m.parameters()
    ),
    "channels_last": lambda m: m.to(memory_format=torch.channels_last),
    "gaps": stride_out,
    "share_memory": lambda m: m.share_memory(),
    "double": lambda m: m.double(),
}


@pytest.mark.parametrize(("make", "backend"), [(optim.AdamW, "auto"), (optim.Adamax, "torch")])
@pytest.mark.parametrize("stepper", ["manager", "tracked", "optimizer"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_state_follows_a_parameter_that_moves(make, backend, stepper, change):
    model = nn.Conv2d(3, 4, 2)
    twin = copy.deepcopy(model)
    params, twins = list(model.parameters()), list(twin.parameters())
    optimizer, stock = make(params), make(twins)
    manager = OptimizerManager(optimizer, model, track_grads=stepper == "tracked", backend=backend)
    train([(manager, params), (stock, twins)], 3)
    twin.load_state_dict(model.state_dict())
    stock.load_state_dict(copy.deepcopy(optimizer.state_dict()))
    abandoned = params[0].data
    change(model)
    change(twin)
    stock.load_state_dict(stock.state_dict())  # This is how stock state takes a new dtype.
    left, moved = abandoned.clone(), abandoned.data_ptr() != params[0].data_ptr()
    train([(optimizer if stepper == "optimizer" else manager, params), (stock, twins)], 3)
    assert_trained_alike(manager, params, stock, twins)
    assert torch.equal(abandoned, left) == moved


@packed_and_not
def test_a_dtype_without_a_kernel_is_stepped_by_torch_beside_the_others(make):
    params = [*make_params((5,), dtype=torch.float16), *make_params((5,))]
    twins = twins_of(params)
    manager, stock = OptimizerManager(make(params, eps=1e-3)), make(twins, eps=1e-3)
    train([(manager, params), (stock, twins)], 4)
    assert_trained_alike(manager, params[:1], stock, twins[:1], exact=True)
    assert_trained_alike(manager, params, stock, twins)


@pytest.mark.parametrize("size", [6, 100_000])
@pytest.mark.parametrize("overlap", ["all", "half", "none"])
def test_parameters_that_share_memory_both_step(size, overlap):
    def build():
        memory = torch.linspace(-1, 1, 2 * size)
        start = {"all": 0, "half": size // 2, "none": size}[overlap]
        return [nn.Parameter(memory[:size]), nn.Parameter(memory[start : start + size])]

    params, twins = build(), build()
    manager, stock = OptimizerManager(optim.AdamW(params, lr=0.1)), optim.AdamW(twins, lr=0.1)
    train([(manager, params), (stock, twins)], 3)
    assert_trained_alike(manager, params, stock, twins)


GRADIENTS = {
    "transposed": lambda: torch.arange(12.0).view(4, 3).t(),
    "expanded": lambda: torch.arange(4.0).expand(3, 4),
    "offset": lambda: torch.arange(13.0)[1:].view(3, 4),
    "negated": lambda: (torch.arange(12.0).view(3, 4) * 1j).conj().imag,
    "not finite": lambda: torch.tensor([float("inf"), float("nan"), 0.0, 1.0]).repeat(3, 1),
}


@pytest.mark.parametrize("gradient", GRADIENTS.values(), ids=GRADIENTS)
def test_an_unusual_gradient_is_read_rightly_and_left_as_it_was(gradient):
    (param,), (twin,) = make_params((3, 4)), make_params((3, 4))
    manager, stock = OptimizerManager(optim.AdamW([param])), optim.AdamW([twin])
    param.grad = given = gradient()
    twin.grad = gradient()
    for optimizer in (manager, stock, manager, stock):
        optimizer.step()
    assert param.grad is given
    ours = [param, given, *manager.state[param].values()]
    theirs = [twin, gradient(), *stock.state[twin].values()]
    assert_same(*([t.nan_to_num(7.0) for t in each] for each in (ours, theirs)))


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("make", [optim.SGD, optim.Adagrad, optim.SparseAdam])
@tracked_and_not
def test_sparse_gradients_give_the_stock_result(make, track):
    table = nn.Embedding(6, 3, sparse=True)
    twin = copy.deepcopy(table)
    manager = OptimizerManager(make(table.parameters(), lr=0.1), track_grads=track)
    stock = make(twin.parameters(), lr=0.1)
    for rows in ([0, 1, 1], [1, 5], [0]):
        for model, optimizer in ((table, manager), (twin, stock)):
            model(torch.tensor(rows)).square().sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    assert_trained_alike(manager, [table.weight], stock, [twin.weight])


@packed_and_not
def test_a_tensor_subclass_is_stepped_through_its_own_operations(make):
    seen = set()

    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, func, types, args=(), kwargs=None):
            seen.add(func.__name__)
            return super().__torch_function__(func, types, args, kwargs)

    params = [torch.ones(3).as_subclass(Watched).requires_grad_(), *make_params((3,))]
    twins = [nn.Parameter(torch.ones(3)), *make_params((3,))]
    manager, stock = OptimizerManager(make(params)), make(twins)
    train([(manager, params), (stock, twins)], 2)
    assert "addcdiv_" in seen
    assert_trained_alike(manager, params, stock, twins)


@packed_and_not
def test_options_are_read_at_every_step(make):
    params = make_params((3,), (3,))
    twins = twins_of(params)
    manager = OptimizerManager(make(params, lr=torch.tensor(0.01)))
    stock = make(twins, lr=torch.tensor(0.01))
    for rate in (0.1, 0.0, 0.02):
        for optimizer in (manager, stock):
            optimizer.param_groups[0]["lr"].fill_(rate)
            optimizer.param_groups[0].update(betas=(0.5 + rate, 0.9), weight_decay=rate)
        train([(manager, params), (stock, twins)], 2)
    assert_trained_alike(manager, params, stock, twins)


def test_state_made_in_inference_mode_can_be_used_outside_it():
    params = make_params((3,), (200_000,))
    optimizer, solos = optim.AdamW(params), Solos(optim.AdamW, params)
    manager = OptimizerManager(optimizer)
    give_gradients(params, solos.twins.values(), seed=0)
    with torch.inference_mode():
        manager.step()
        manager.compact()
        manager.state[params[0]]
    for each in solos.optimizers.values():
        each.step()
        each.zero_grad()
    manager.zero_grad()
    solos.train(optimizer)


@tracked_and_not
def test_a_compiled_model_trains_freezes_and_thaws_like_a_plain_one(track):
    nets, optimizers = (Net(), Net()), []
    for net, model in zip(
        nets, (torch.compile(nets[0], backend="aot_eager"), nets[1]), strict=True
    ):
        optimizer = optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        if model is not net:
            optimizer = OptimizerManager(optimizer, model, track_grads=track)
        for frozen in (False, True, False):
            if model is net:
                net.body.requires_grad_(not frozen).train(not frozen)
            else:
                optimizer.freeze("body") if frozen else optimizer.thaw()
                model.train()
            fit(model, optimizer, 2)
        optimizers.append(optimizer)
    torch.compiler.reset()
    assert_same(nets[0].state_dict(), nets[1].state_dict())
    assert_trained_alike(optimizers[0], nets[0].parameters(), optimizers[1], nets[1].parameters())


def test_a_step_inside_a_compiled_function_is_left_out_of_the_graph():
    params = make_params((6, 3), (2,))
    twins, graphs = twins_of(params), []
    manager, stock = OptimizerManager(optim.Adam(params)), optim.Adam(twins)

    def iterate(optimizer, params):
        sum(param.sin().sum() for param in params).backward()
        optimizer.step()
        optimizer.zero_grad()

    compiled = torch.compile(iterate, backend=lambda graph, _: graphs.append(graph) or graph)
    for _ in range(3):
        compiled(manager, params)
        iterate(stock, twins)
    torch.compiler.reset()
    assert len(graphs) == 1
    assert_trained_alike(manager, params, stock, twins)


def test_tracking_goes_on_after_a_swap_of_all_tensors():
    params = make_params((3,), (2,))
    twins = twins_of(params)
    manager, stock = OptimizerManager(optim.Adam(params), track_grads=True), optim.Adam(twins)
    for _ in range(3):
        train([(manager, params), (stock, twins)], 2)
        for param in params:
            torch.utils.swap_tensors(param, torch.nn.Parameter(param.detach().clone()))
    assert_trained_alike(manager, params, stock, twins)


def test_a_tracked_slot_that_is_used_again_before_the_step_steps_once():
    params = make_params((3,), (3,), (3,))
    manager = OptimizerManager(optim.AdamW(params), track_grads=True)
    solos = Solos(optim.AdamW, params)
    solos.train(manager, 1)
    for _ in range(3):
        give_gradients(params, seed=0)
        solos.forget(params[:1])
        manager.remove(params.pop(0))
        params += make_params((3,))
        manager.add(params[-1])
        solos.start(params[-1:])
    for param in params:
        param.grad = None
    solos.train(manager, 2)


def test_a_gradient_that_arrives_while_others_are_cleared_is_still_tracked(monkeypatch):
    params = make_params((3,), (3,))
    manager = OptimizerManager(optim.AdamW(params), track_grads=True)
    solos, pending = Solos(optim.AdamW, params), manager._team.tables[0].tracker._pending

    def interrupted(read=pending.slots):
        slots = read()
        give_gradients(params[1:], seed=0)  # As another thread might.
        return slots

    with monkeypatch.context() as patch:
        patch.setattr(pending, "slots", interrupted)
        manager.zero_grad()
    params[1].grad = None
    solos.train(manager)


@tracked_and_not
def test_a_step_with_no_group_left_does_nothing(track):
    params = make_params((3,))
    manager = OptimizerManager(optim.AdamW(params), track_grads=track)
    train([(manager, params)], 2)
    manager.remove_group(0)
    before = state_of(manager, params)
    train([(manager, params)], 1)
    assert_same(state_of(manager, params), before, exact=True)


def test_gradients_are_cleared_even_while_a_list_is_half_edited():
    params = make_params((3,), (3,))
    manager = OptimizerManager(optim.AdamW(params))
    train([(manager, params)], 1)
    give_gradients(params, seed=0)
    manager.param_groups[0]["params"][1] = params[0]
    manager.zero_grad()
    assert params[0].grad is None


def test_a_step_from_an_older_gradient_hook_sees_the_gradient():
    def run(wrap):
        (p,) = make_params((3,))
        p.register_post_accumulate_grad_hook(lambda _: (optimizer.step(), optimizer.zero_grad())[0])
        optimizer = wrap(optim.Adam([p]))
        for _ in range(3):
            p.square().sum().backward()
        return p

    assert_same(
        run(lambda stock: OptimizerManager(stock, track_grads=True)), run(lambda stock: stock)
    )
