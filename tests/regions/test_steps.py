"""Every element trains as under a stock optimizer of its own, stepped when it is touched."""

import pytest
import torch
from torch import nn, optim

import optimgr
from optimgr import OptimizerManager, part
from tests.kernels.only import kernels_only
from tests.oracle import assert_same, make_params, twins_of
from tests.regions.elementwise import OPTIMIZERS, Elementwise

S = slice
ROUNDS = [  # The indices of the parts that are used in each step.
    [S(0, 2)],
    [[4, 1, 1, -1]],
    [S(1, 4), [0, 3]],
    [(S(0, 3), S(1, 3)), (S(2, 5), S(0, 2)), (S(1, 4), S(1, 2))],
    [(S(None), 2)],
    [S(2, 2), []],
    [(S(None, None, 2), S(1, None, 2)), (3, S(None), 1)],
    [...],
    [torch.tensor([True, False, False, True, False])],
    [([0, 4, 0], [1, 3, 1]), ...],
]
ROUTES = [(name, "torch") for name in OPTIMIZERS] + [(name, "auto") for name in OPTIMIZERS]


def build(name, backend="auto", shape=(5, 4, 2), dtype=torch.float64, **manager_options):
    cls, options = OPTIMIZERS[name]
    (p,) = make_params(shape, dtype=dtype)
    manager = OptimizerManager(cls([p], **options), backend=backend, **manager_options)
    return manager, p, Elementwise(p, cls, options)


def backward(p, indices, seed):
    """Run backward through parts. Returns the dense gradient that the same indexing would give."""
    generator = torch.Generator().manual_seed(seed)
    twin = p.detach().clone().requires_grad_()
    for index in indices:
        # Eighths add exactly, so the order in which overlaps are summed cannot matter.
        weights = torch.randint(-20, 20, twin[index].shape, generator=generator).to(p.dtype) / 8
        weights = weights * (1 - 0.5j) if p.is_complex() else weights
        part(p)[index].backward(weights)
        twin[index].backward(weights)
    return twin.grad


def step(manager, p, oracle, indices, seed=0, ignored=None, **overrides):
    gradient = backward(p, indices, seed)
    touched = torch.stack([oracle.mask(index) for index in indices]).any(0)
    if ignored is not None:
        touched &= ~oracle.mask(ignored)
    before = p.detach().clone()
    manager.param_groups[0].update(overrides)
    with kernels_only(manager._team.stores[0].backends.enabled and p.is_contiguous()):
        manager.step()
    manager.zero_grad()
    oracle.step(gradient, touched, **overrides)
    assert torch.equal(p[~touched], before[~touched])
    oracle.check(manager, p)


@pytest.mark.parametrize(("name", "backend"), ROUTES)
def test_parts_of_every_kind_under_a_changing_rate(name, backend):
    manager, p, oracle = build(name, backend)
    for number, indices in enumerate(ROUNDS * 2):
        step(manager, p, oracle, indices, number, lr=OPTIMIZERS[name][1]["lr"] * 0.9**number)


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_complex_parts(name, backend):
    manager, p, oracle = build(name, backend, dtype=torch.complex128)
    for number, indices in enumerate(ROUNDS):
        step(manager, p, oracle, indices, number)


@pytest.mark.parametrize(("name", "backend"), ROUTES)
def test_reset_of_a_region_starts_it_as_newly_built(name, backend):
    manager, p, oracle = build(name, backend)
    for number, index in enumerate([[1, 3], (S(None), 2), ..., (0, 0, 0)]):
        step(manager, p, oracle, [...], number)
        step(manager, p, oracle, [S(0, 4)], number)
        manager.reset_state(p, index=index)
        oracle.reset(oracle.mask(index))
        oracle.check(manager, p)
    step(manager, p, oracle, [...])


@pytest.mark.parametrize("frozen", [[0, 3], (S(1, 4), 1), (..., 0)])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_frozen_regions_stay_and_go_on_when_thawed(backend, frozen):
    manager, p, oracle = build("AdamW", backend)
    step(manager, p, oracle, [...])
    manager.freeze(p, index=frozen)
    assert not manager.is_frozen(p)
    for number, indices in enumerate(ROUNDS):
        step(manager, p, oracle, indices, number, ignored=frozen)
    manager.thaw(p, index=frozen)
    step(manager, p, oracle, [...])


def test_thawing_a_region_of_a_frozen_tensor_trains_that_region_alone():
    manager, p, oracle = build("AdamW")
    manager.freeze(p)
    manager.thaw(p, index=S(3, None))
    step(manager, p, oracle, [...], ignored=S(0, 3))
    manager.freeze_except(p, index=S(0, 1))
    step(manager, p, oracle, [...], ignored=S(1, None))
    manager.thaw()
    step(manager, p, oracle, [...])


def test_freezing_a_region_can_drop_its_state():
    manager, p, oracle = build("Adam")
    step(manager, p, oracle, [...])
    manager.freeze(p, index=[2], state="drop")
    oracle.reset(oracle.mask([2]))
    manager.thaw(p)
    step(manager, p, oracle, [...])


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_restrictions_add_up_and_last_one_step(backend):
    manager, p, oracle = build("AdamW", backend)
    for indices in [*ROUNDS, None]:
        p.square().sum().backward()
        gradient = p.grad.clone()
        for index in indices or ():
            manager.restrict(p, index)
        manager.step()
        p.grad = None
        oracle.step(gradient, torch.stack([oracle.mask(i) for i in indices or [...]]).any(0))
        oracle.check(manager, p)


@pytest.mark.parametrize("verb", ["restrict", "freeze"])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_one_mask_serves_many_tensors_whatever_becomes_of_it_or_of_them(backend, verb):
    cls, options = OPTIMIZERS["AdamW"]
    params = make_params((5, 4, 2), (5,), (5, 3), dtype=torch.float64)
    manager = OptimizerManager(cls(params, **options), backend=backend)
    oracles = [Elementwise(p, cls, options) for p in params]
    mask = torch.tensor([True, False, True, True, False])
    touched = [oracle.mask(mask if verb == "restrict" else ~mask) for oracle in oracles]
    getattr(manager, verb)(params, index=mask)
    mask.fill_(False)
    getattr(manager, "restrict" if verb == "restrict" else "thaw")(params[1], index=[1, 2])
    touched[1][1:3] = True
    manager.prune(params[2], keep := torch.tensor([4, 0, 1]))
    oracles[2].prune(keep)
    touched[2] = touched[2][keep]
    sum(p.square().sum() for p in params).backward()
    manager.step()
    for p, oracle, expected in zip(params, oracles, touched, strict=True):
        oracle.step(p.grad, expected)
        oracle.check(manager, p)


def test_one_mask_is_checked_against_each_tensor():
    params = make_params((5, 2), (4, 2))
    manager = OptimizerManager(optim.SGD(params, lr=1))
    with pytest.raises(IndexError, match=r"mask has shape \(5,\).*\(4,\)"):
        manager.restrict(params, torch.ones(5, dtype=torch.bool))


def test_zero_grad_ends_a_restriction_and_one_narrows_a_part():
    manager, p, oracle = build("Adam")
    manager.restrict(p, 0)
    manager.zero_grad()
    step(manager, p, oracle, [S(1, 3)])
    manager.restrict(p, S(2, None))
    step(manager, p, oracle, [[1, 2, 4]], ignored=S(0, 2))


def sparse_step(optimizer, table, rows):
    nn.functional.embedding(torch.tensor(rows), table, sparse=True).sin().sum().backward()
    gradient = table.grad.to_dense()
    optimizer.step()
    optimizer.zero_grad()
    return gradient


LOOKUPS = [[0, 2, 2], [1], [2, 4, 0], [3, 3], [0, 1, 2, 3, 4]]


@pytest.mark.parametrize("name", ["Adam", "AdamW", "RMSprop", "NAdam", "Rprop"])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_sparse_gradient_is_a_step_on_its_rows(name, backend):
    manager, p, oracle = build(name, backend, shape=(5, 3))
    for rows in LOOKUPS:
        oracle.step(sparse_step(manager, p, rows), oracle.mask(rows))
        oracle.check(manager, p)


@pytest.mark.parametrize(
    ("cls", "options"),
    [(optim.SGD, {"momentum": 0.9}), (optim.Adagrad, {"lr_decay": 0.1}), (optim.SparseAdam, {})],
)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_sparse_gradients_are_stock_until_a_region_call(cls, options, backend):
    (p,) = params = make_params((5, 3), dtype=torch.float64)
    (twin,) = twins = twins_of(params)
    manager = OptimizerManager(cls(params, **options), backend=backend)
    stock = cls(twins, **options)
    for rows in LOOKUPS[:3]:
        sparse_step(manager, p, rows), sparse_step(stock, twin, rows)
        assert_same(p, twin, exact=backend == "torch")
    manager.reset_state(p, index=S(None))
    # SparseAdam takes no dense gradient, so each row's own optimizer gets a sparse one.
    rows = [nn.Parameter(row[None].clone()) for row in p.detach()]
    own = [cls([row], **options) for row in rows]
    for looked_up in LOOKUPS:
        sparse_step(manager, p, looked_up)
        for row in set(looked_up):
            sparse_step(own[row], rows[row], [0] * looked_up.count(row))
        assert_same(p, torch.cat(rows))


class Lion(optim.Optimizer):
    def __init__(self, params, lr=0.01):
        super().__init__(params, {"lr": lr})

    @torch.no_grad()
    def step(self, closure=None):
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                state = self.state[p]
                state.setdefault("trend", torch.ones_like(p))
                state["warmth"] = state.get("warmth", 0.0) * 0.5 + 0.5
                p -= group["lr"] * state["warmth"] * (state["trend"] + p.grad).sign()
                state["trend"].lerp_(p.grad, 0.3)


def test_a_registered_optimizer_takes_regions():
    (p,) = make_params((5, 4, 2), dtype=torch.float64)
    manager, oracle = OptimizerManager(Lion([p])), Elementwise(p, Lion, {})
    with pytest.raises(optimgr.OptimgrError, match="register_optimizer"):
        manager.restrict(p, 0)
    optimgr.register_optimizer(Lion, elementwise=True)
    for number, indices in enumerate(ROUNDS):
        touched = torch.stack([oracle.mask(index) for index in indices]).any(0)
        oracle.step(backward(p, indices, number), touched)
        manager.step()
        manager.zero_grad()
        assert_same(p, oracle.values)


@pytest.mark.parametrize("name", OPTIMIZERS)
def test_large_windows_and_rows_on_threads_agree_with_the_optimizers_own_code(name):
    torch.set_num_threads(2)
    cls, options = OPTIMIZERS[name]
    (p,) = params = make_params((400, 300, 2), dtype=torch.float64)
    (twin,) = twins = twins_of(params)
    tuned = OptimizerManager(cls(params, **options))
    plain = OptimizerManager(cls(twins, **options), backend="torch")
    rows = torch.arange(0, 400, 3)
    for number, index in enumerate([rows, (S(7, 390), S(11, 280)), (S(0, 333), S(5, 301)), ...]):
        for manager, param in (tuned, p), (plain, twin):
            backward(param, [index], number)
            manager.step()
            manager.zero_grad()
    assert_same((p, tuned.state[p]), (twin, plain.state[twin]))


def test_regions_of_a_channels_last_tensor():
    cls, options = OPTIMIZERS["AdamW"]
    p = nn.Parameter(make_params((5, 4, 2, 2))[0].detach().to(memory_format=torch.channels_last))
    manager, oracle = OptimizerManager(cls([p], **options)), Elementwise(p, cls, options)
    for number, indices in enumerate(ROUNDS):
        step(manager, p, oracle, indices, number)


@pytest.mark.parametrize(
    ("index", "nbytes"), [([1, 2], 4 * 50), ((S(1, 9), S(2, 7)), 4 * 50 * 40), (..., 0)]
)
def test_clocks_are_as_coarse_as_the_regions_allow(index, nbytes):
    (p,) = make_params((50, 40, 2))
    manager = OptimizerManager(optim.Adam([p]))
    backward(p, [index], 0)
    manager.step()
    assert manager.stats().live_bytes == 2 * p.nbytes + nbytes


@pytest.mark.parametrize("in_place", [False, True])
def test_assigning_the_step_count_sets_every_clock(in_place):
    manager, p, oracle = build("Adam", shape=(3, 2))
    for index in [...], [[0]], [[0]]:
        step(manager, p, oracle, index)
    if in_place:
        manager.state[p]["step"].fill_(7)
    else:
        manager.state[p]["step"] = torch.tensor(7.0)
    for element in oracle.elements.flat:
        element.state["step"].fill_(7)
    step(manager, p, oracle, [...])


def test_deleting_state_forgets_the_clocks():
    manager, p, oracle = build("Adam")
    step(manager, p, oracle, [[0, 1]])
    del manager.state[p]
    oracle.reset(oracle.mask(...))
    step(manager, p, oracle, [[1, 2]])


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_snapshots_carry_clocks(backend):
    manager, p, oracle = build("NAdam", backend)
    step(manager, p, oracle, [[0, 1]])
    snapshot = manager.snapshot()
    for _ in range(2):
        backward(p, [(S(1, 3), 0)], 0)
        manager.step()
        manager.restore(snapshot)
    step(manager, p, oracle, [...])


@pytest.mark.parametrize("track_grads", [False, True])
def test_a_slice_part_is_reused_across_steps_compaction_and_freezing(track_grads):
    manager, p, oracle = build("Adam", track_grads=track_grads)
    others = make_params(*[(7,)] * 20)
    manager.add(others)
    manager.freeze(p)
    window = part(p)[1:3, :2]
    window.sum().backward()
    assert p.grad is None
    manager.thaw(p)
    for other in others[::4]:
        sum(each.sum() for each in (window.square(), *others)).backward()
        oracle.step(2 * oracle.values, oracle.mask((S(1, 3), S(0, 2))))
        manager.step()
        manager.zero_grad()
        manager.remove(other)
        manager.compact()
        oracle.check(manager, p)
        assert torch.equal(window, p[1:3, :2])


@pytest.mark.parametrize("discard", ["by hand", "restore", "freeze"])
def test_a_restriction_ends_with_its_gradient(discard):
    manager, p, oracle = build("AdamW")
    snapshot = manager.snapshot()
    p.sum().backward()
    manager.restrict(p, 0)
    if discard == "restore":
        manager.restore(snapshot)
    elif discard == "freeze":
        manager.freeze(p), manager.thaw(p)
    p.grad = None
    p.sum().backward()
    manager.restrict(p, 1)
    p.sum().backward()
    p.grad = p.grad / 2
    manager.step()
    oracle.step(torch.ones_like(p), oracle.mask(1))
    oracle.check(manager, p)


@pytest.mark.parametrize("between", ["restrict", "prune"])
def test_nothing_revives_the_restriction_of_a_discarded_gradient(between):
    manager, p, oracle = build("AdamW")
    p.sum().backward()
    manager.restrict(p, 0)
    p.grad = None
    if between == "restrict":
        manager.restrict(p, 1)
    else:
        manager.prune(p, [0, 2]), oracle.prune([0, 2], 0)
    p.sum().backward()
    manager.step()
    oracle.step(torch.ones_like(p), oracle.mask(1 if between == "restrict" else ...))
    oracle.check(manager, p)


@pytest.mark.parametrize("route", ["own", "keyword", "patched"])
def test_the_optimizers_own_step_refuses_regions_that_its_closure_makes(route):
    first, p = params = make_params((2,), (4,))
    optimizer, before = optim.AdamW(params), twins_of(params)
    manager, own_step = OptimizerManager(optimizer), optimizer.step
    optimizer.step = lambda closure: own_step(closure)

    def closure():
        (first.sum() + p.sum()).backward()
        manager.restrict(p, 0)

    steps = {"own": own_step, "keyword": lambda c: own_step(closure=c), "patched": manager.step}
    with pytest.raises(optimgr.OptimgrError, match="only a region"):
        steps[route](closure)
    assert_same(params, before, exact=True)


def test_a_class_that_counts_in_its_groups_is_refused_even_if_registered():
    class Counting(Lion):
        def step(self, closure=None):
            self.param_groups[0]["count"] = self.param_groups[0].get("count", 0) + 1
            super().step()

    optimgr.register_optimizer(Counting, elementwise=True)
    (p,) = params = make_params((4,))
    manager, before = OptimizerManager(Counting(params)), twins_of(params)
    part(p)[:2].sum().backward()
    with pytest.raises(optimgr.OptimgrError, match="state in its groups"):
        manager.step()
    assert "count" not in manager.param_groups[0]
    assert_same(params, before, exact=True)


def test_clocks_survive_a_new_dict_of_the_same_tensors_and_their_loss_is_told():
    manager, p, oracle = build("Adam")
    optimizer = manager._team.tables[0].optimizer
    step(manager, p, oracle, [[0]])
    manager.state[p] = {key: value.to("cpu") for key, value in manager.state[p].items()}
    step(manager, p, oracle, [[0, 1]])
    optimizer.load_state_dict(optimizer.state_dict())
    step(manager, p, oracle, [...])
    manager.state[p] = {key: value.clone() for key, value in manager.state[p].items()}
    backward(p, [...], 0)
    with pytest.warns(UserWarning, match="now share one"):
        manager.step()


@pytest.mark.parametrize("name", ["Adam", "NAdam"])
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_verbs_in_inference_mode_leave_state_that_trains(name, backend):
    manager, p, oracle = build(name, backend)
    p.sum().backward()
    manager.step(), manager.zero_grad()
    oracle.step(torch.ones_like(p), oracle.mask(...))
    with torch.inference_mode():
        manager.reset_state(p, index=0)
        manager.restore(manager.snapshot())
        manager.freeze(p, index=1)
    oracle.reset(oracle.mask(0))
    step(manager, p, oracle, [...], ignored=1)
