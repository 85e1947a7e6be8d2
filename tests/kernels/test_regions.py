"""The CPU kernel for regions against stock torch: every rule, form of region, width and size."""

import os
import random

import pytest
import torch
from torch import nn, optim

from optimgr import OptimizerManager, part
from optimgr._kernels.cpu.jobs import SLAB
from tests.kernels.only import kernels_only
from tests.operations.support import threads
from tests.oracle import assert_same, make_params
from tests.regions.by_age import RULES, Trial, bits, sparse, step_together

S = slice
F32, F64, BF16 = torch.float32, torch.float64, torch.bfloat16
# Each kernel takes seconds to compile, and a dtype only changes how numbers are read and written.
KERNELS = [
    *((name, F64) for name in RULES),
    *((name, F32) for name in ("SGD", "Adam", "SparseAdam", "ASGD")),
    *((name, BF16) for name in ("SGD", "Adam", "NAdam", "Rprop")),
    ("Adam", torch.complex64),
    ("Rprop", torch.complex128),
]
WIDTHS = [1, 2, 3, 5, 16, 48]


@pytest.mark.parametrize(("name", "dtype"), KERNELS, ids=str)
@pytest.mark.parametrize("width", [3, 19])
def test_every_rule_takes_every_form_under_a_changing_rate(name, dtype, width):
    trial, rate = Trial(name, (203, width), dtype), RULES[name][1]["lr"]
    by_rows = [
        lambda: trial.parts(trial.rows(9)),
        lambda: trial.sparse(trial.rows(300)),
        lambda: trial.dense().restrict(trial.some(1, 0.5)),
        lambda: trial.parts(S(5, 190)),
        lambda: trial.parts(S(0, 50), S(30, 99, 3), trial.rows(20)),
        lambda: trial.dense(),
    ]
    by_elements = [
        lambda: trial.parts((S(3, 90), S(1, 3)), (S(50, None, 2), S(0, 2))),
        lambda: trial.dense().restrict(trial.some(2, 0.3)),
        lambda: trial.sparse(trial.rows(40), trial.rows(40, 1)),
    ]
    rounds = by_rows * 2 if name == "SparseAdam" else by_rows + by_elements + by_rows
    for number, touch in enumerate(rounds):
        touch().step(lr=rate * 0.95**number)


@pytest.mark.parametrize("count", [1, 2], ids=["one thread", "two threads"])
@pytest.mark.parametrize("width", WIDTHS)
def test_rows_of_each_width_over_several_slabs_from_few_to_crowded(width, count):
    rows = 5 * SLAB // 2 // width + 3
    trial = Trial("Adam", (rows, width), F32)
    trial.threads = count
    trial.parts([0, rows - 1]).step()
    trial.sparse(trial.rows(rows // 30)).step()
    trial.parts(trial.rows(2 * rows)).step()
    trial.dense().restrict(trial.some(1, 0.02)).step()
    trial.dense().restrict(trial.some(1, 0.9)).step()
    trial.dense().restrict(trial.rows(rows // 8)).step()
    trial.freeze(trial.some(1, 0.3))
    trial.parts(trial.rows(rows // 9), S(7, rows - 2, 5)).step()
    trial.parts(S(1, rows - 1)).step()


@pytest.mark.parametrize(
    ("name", "dtype"), [("Adam", BF16), ("ASGD", F32), ("NAdam", F64)], ids=str
)
@pytest.mark.parametrize("width", [1, 3, 16])
def test_rows_reach_clocks_and_masks_that_are_deeper_than_they(width, name, dtype):
    trial = Trial(name, (5 * SLAB // 2 // (7 * width), 7, width), dtype)
    trial.threads = 2
    trial.dense().restrict(trial.some(2, 0.5)).step()
    trial.sparse(trial.rows(30)).step()
    trial.parts(trial.rows(3000)).restrict(trial.some(2, 0.7)).step()
    trial.freeze(trial.some(1, 0.3))
    trial.parts(trial.rows(30)).step()
    trial.dense().restrict(trial.some(2, 0.5)).step()
    trial.dense().restrict(trial.some(1, 0.5)).step()


@pytest.mark.parametrize("name", ["SGD", "ASGD"])
@pytest.mark.parametrize(
    "shape", [(3, 2 * SLAB + 5), (3, 2, SLAB + 9), (3, SLAB // 4 + 1, 5)], ids=str
)
def test_rows_and_cells_wider_than_a_slab(shape, name):
    trial = Trial(name, shape, F32)
    trial.threads = 2
    trial.parts(...).step()
    trial.parts([2, 0, 2]).step()
    trial.parts(S(1, 3)).step()
    trial.parts(S(0, 2), S(1, 3)).step()
    trial.dense().restrict(torch.tensor([True, False, True])).step()
    trial.parts((S(0, 2), S(1, None))).step()
    trial.sparse(torch.tensor([1, 2, 1])).step()
    trial.freeze((S(None), 0))
    trial.dense().restrict([0, 1]).step()


def window(chance, shape, depth):
    def along(size):
        start = chance.randrange(size)
        length = chance.choice([1, 4, 9, size, size])
        return chance.choice([S(None), S(start, start + length, chance.choice([1, 1, 2, 3]))])

    return tuple(map(along, shape[:depth]))


@pytest.mark.parametrize("count", [1, 2, 7, 90])
@pytest.mark.parametrize("shape", [(290, 280), (170, 160, 3), (9, 31, 17, 16)], ids=str)
def test_windows_that_overlap_and_stride(shape, count):
    trial, chance = Trial("Adam", shape, F32), random.Random(count)
    trial.threads = 2
    for depth in range(2, len(shape) + 1):
        trial.parts(*(window(chance, shape, depth) for _ in range(count))).step()
        trial.dense().restrict(*(window(chance, shape, depth) for _ in range(count))).step()
        corners = zip(trial.rows(count).tolist(), trial.rows(count, 1).tolist(), strict=True)
        trial.parts(*((S(y, y + 6), S(x, x + 6)) for y, x in corners)).step()


def any_index(trial, chance, deepest):
    shape, depth = trial.p.shape, chance.randint(1, deepest)
    share = chance.choice([0, 0.01, 0.1, 0.5, 1])
    count = round(share * min(shape[:depth].numel(), 5000)) + 1
    cells = tuple(trial.rows(count, dim) for dim in range(depth))
    return chance.choice([trial.some(depth, share), cells, window(chance, shape, depth)])


@pytest.mark.parametrize("seed", range(int(os.environ.get("OPTIMGR_EXAMPLES", 40))))
@pytest.mark.parametrize("backend", ["numba", "torch"])
def test_any_sequence_of_regions(backend, seed):
    chance = random.Random(seed)
    name, dtype = chance.choice([k for k in KERNELS if backend == "numba" or k[1] is not BF16])
    cell = [chance.choice([*WIDTHS, 7]) for _ in range(chance.randrange(3))]
    size = chance.choice([10, 300, 4000, 3 * SLAB if backend == "numba" else 50])
    shape = (chance.randint(size // 2, size) // torch.Size(cell).numel() + 1, *cell)
    trial, deepest = Trial(name, shape, dtype, backend, seed), 1
    trial.threads = chance.choice([1, 2])
    for _ in range(8):
        if name != "SparseAdam" and chance.random() < 0.3:
            deepest = min(deepest + 1, len(shape))
        first, *others = (any_index(trial, chance, deepest) for _ in range(6))
        chance.choice([trial.freeze, trial.thaw, trial.reset, id, id, id])(first)
        form, rows = chance.randrange(4), trial.rows(chance.choice([1, 20, shape[0]]))
        if form == 0:
            trial.parts(*others[: chance.randint(1, 3)])
        else:
            trial.sparse(rows) if form == 1 else trial.dense()
        trial.restrict(*others[3 : 3 + chance.choice([0, 0, 1, 2])])
        trial.step(lr=RULES[name][1]["lr"] * chance.choice([1, 0.5]))


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("depth", [1, 2])
def test_a_mask_that_picks_nothing_steps_nothing(depth, backend):
    trial = Trial("Adam", (5, 3), backend=backend)
    trial.dense().restrict(trial.some(depth, 0)).step()
    assert not trial.manager.state.get(trial.p)
    trial.dense().step()
    trial.dense().restrict(trial.some(depth, 0)).step()
    trial.parts([1, 2]).restrict(trial.some(depth, 0)).step()
    trial.dense().step()


@pytest.mark.parametrize("name", ["Adam", "Adagrad", "RAdam", "NAdam", "ASGD", "SparseAdam"])
@pytest.mark.parametrize(("width", "lead"), [(1, 4096), (16, 4096), (3, 70_001)])
def test_ages_that_differ_by_thousands(name, width, lead):
    """Factors are kept in a table by age, where those that differ by 4096 meet."""
    trial = Trial(name, (200, width))
    trial.dense().step()
    trial.manager.state[trial.p]["step"] += lead - 1
    trial.oracle.state["step"] += lead - 1
    trial.reset(trial.some(1, 0.5))
    for share in 1, 1, *[0.6] * 8:
        trial.dense().restrict(trial.some(1, share)).step()
        trial.reset(trial.some(1, 0.05))


@pytest.mark.parametrize("name", ["NAdam", "ASGD", "Rprop"])
@pytest.mark.parametrize("width", [5, 70])
def test_columns_that_are_reset_start_under_the_rate_of_their_next_step(name, width):
    trial = Trial(name, (37, width))
    for number in range(6):
        trial.dense().step(lr=0.05 * 0.7**number)
        trial.reset((S(None), trial.rows(2, 1)))
    trial.parts(trial.rows(9)).step(lr=0.1)
    trial.dense().step(lr=0.2)


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("form", ["rows", "sparse"])
@pytest.mark.parametrize("width", [1, 19])
def test_a_repeated_row_is_summed_in_float32_and_rounded_once(width, form, backend):
    """In bfloat16, 256 + 1 is 256."""
    p = nn.Parameter(torch.zeros(4, width, dtype=BF16))
    manager = OptimizerManager(optim.SGD([p], lr=1, momentum=0.5), backend=backend)
    manager.reset_state(p, index=[])
    rows, values = torch.tensor([2] * 12), torch.tensor([256.0] + [1] * 11, dtype=BF16)
    values = values[:, None].expand(-1, width)
    if form == "rows":
        part(p)[rows].backward(values)
    else:
        p.grad = sparse(rows[None], values, p.shape)
    with kernels_only(backend == "numba"):
        manager.step()
    assert p.tolist() == [[value] * width for value in (0, 0, -268, 0)]


@pytest.mark.parametrize("width", [3, 16])
def test_the_number_of_threads_changes_no_bit(width):
    results = []
    for count in (1, 2, 5):
        (p,), generator = make_params((4 * SLAB // width, width)), torch.Generator().manual_seed(0)
        manager = OptimizerManager(optim.ASGD([p]))
        for rows in torch.randint(len(p), (3, 2 * len(p)), generator=generator):
            part(p)[rows].backward(torch.randn(len(rows), width, generator=generator))
            with threads(count), kernels_only():
                manager.step()
            manager.zero_grad()
        results.append([p, dict(manager.state[p])])
    assert_same(results[1:], results[:1] * 2, exact=True)


@pytest.mark.parametrize(("name", "dtype"), [("Adam", F32), ("NAdam", BF16)], ids=str)
@pytest.mark.parametrize("width", [1, 3, 16])
def test_what_is_masked_out_keeps_odd_bits_and_ignores_its_gradient(width, name, dtype):
    memory = torch.full((101 * width + 2,), -0.0, dtype=dtype)
    p, seen = nn.Parameter(memory[1:-1].view(101, width)), torch.arange(101) % 3 == 0
    p.data[1::3] = -torch.nan
    manager, before = OptimizerManager(RULES[name][0]([p], weight_decay=0.1)), bits(memory).clone()
    p.grad = torch.where(seen[:, None], torch.ones_like(p), torch.nan)
    manager.restrict(p, seen)
    with kernels_only():
        manager.step()
    stepped = nn.functional.pad(seen.repeat_interleave(width), (1, 1))
    assert torch.equal((bits(memory) != before).any(1), stepped)
    assert p[seen].isfinite().all()
    assert not bits(manager.state[p]["exp_avg"][~seen]).any()


def test_a_mask_is_read_when_it_is_given():
    trial = Trial("Adam", (40, 3))
    trial.dense().restrict(mask := trial.some(2, 0.5).t().contiguous().t())
    mask.logical_not_()
    trial.step()


def test_tensors_of_unlike_groups_forms_and_dtypes_share_a_step():
    shapes = [(50, 3), (SLAB // 8, 17), (9,), (30, 4, 2), (7, 2), (40, 16)]
    dtypes, rates = [F32, F32, F32, F64, F32, F32], [0.05, 0.02, 0.1, 0.03, 0.2, 0.07]
    trials = [
        Trial("Adam", *each, seed=i) for i, each in enumerate(zip(shapes, dtypes, strict=True))
    ]
    for trial, rate in zip(trials, rates, strict=True):
        trial.manager.unwrap()
        trial.oracle.options = trial.oracle.options | {"lr": rate}
    manager = OptimizerManager(optim.Adam([{"params": t.p, **t.oracle.options} for t in trials]))
    forms = [
        lambda trial: trial.parts(trial.rows(20)),
        lambda trial: trial.parts(S(1, 4), S(3, None, 2)),
        lambda trial: trial.dense().restrict(trial.some(1, 0.5)),
        lambda trial: trial.sparse(trial.rows(5)),
        lambda trial: trial.dense(),
    ]
    for turn in range(len(forms)):
        for number, trial in enumerate(trials):
            trial.manager, trial.threads = manager, 2
            forms[(number + turn) % len(forms)](trial)
        step_together(trials)


def test_regions_of_parameters_that_share_memory_both_step():
    memory = torch.zeros(8 * SLAB)
    params = [nn.Parameter(memory[start:][: 7 * SLAB].view(-1, 16)) for start in (0, SLAB)]
    manager = OptimizerManager(optim.SGD(params, lr=1))
    for p in params:
        part(p)[torch.arange(len(p))].sum().backward()
    with threads(2), kernels_only():
        manager.step()
    assert torch.equal(memory, torch.tensor([-1.0, *[-2] * 6, -1]).repeat_interleave(SLAB))


@pytest.mark.parametrize(
    "index", [torch.arange(6) < 3, [5], S(4, 6)], ids=["mask", "rows", "slice"]
)
def test_a_restriction_does_not_outlive_the_shape_that_it_was_for(index):
    model = nn.ParameterList(make_params((6, 2)))
    manager = OptimizerManager(optim.SGD(model.parameters(), lr=1), model)
    manager.restrict(p := model[0], index)
    p.data = torch.zeros(3, 5)
    manager.sync()
    p.sum().backward()
    manager.step()
    assert torch.equal(p, torch.full((3, 5), -1.0))


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("share", [0, 0.5, 1])
@pytest.mark.parametrize("depth", [1, 2])
@pytest.mark.parametrize("dim", [0, 1])
def test_a_mask_that_waits_for_the_step_follows_a_resize(dim, depth, share, backend):
    trial = Trial("Adam", (9, 4), backend=backend)
    trial.dense().step()
    trial.dense().restrict(trial.some(depth, share)).grow(2, dim)
    trial.step()
    trial.dense().restrict(trial.some(depth, share)).prune(torch.tensor([3, 0, 2]), dim)
    trial.step()


def test_a_mask_that_waits_does_not_reach_the_shape_that_a_checkpoint_brings_back():
    trial = Trial("Adam", (900, 4))
    trial.dense().step()
    manager, p, values = trial.manager, trial.p, trial.p.detach().clone()
    saved = manager.state_dict()
    manager.prune(p, [0, 1])
    manager.restrict(p, torch.tensor([True, False]))
    p.data = values
    manager.load_state_dict(saved)
    trial.dense().step()
