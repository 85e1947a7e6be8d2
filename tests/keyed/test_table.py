"""What a keyed table reads, refuses and saves."""

import copy
import gc
import pickle
import weakref
from contextlib import nullcontext

import numpy as np
import pytest
import torch
from torch import nn, optim

import optimgr
from optimgr import KeyedEmbedding, OptimgrError, OptimizerManager
from tests.oracle import assert_same


def managed(cls=optim.Adam, dim=2, **options):
    table = KeyedEmbedding(dim, **options)
    return table, OptimizerManager(cls(table.parameters(), lr=0.1), table)


def iterate(table, manager, *batches):
    for ids in batches:
        table(torch.as_tensor(ids)).sin().sum().backward()
        manager.step()
        manager.zero_grad()


def picture(table, manager):
    return copy.deepcopy([dict(table.state_dict()), manager.state_dict()["state"]])


def test_first_values_are_standard_normal_and_depend_on_seed_and_id_alone():
    ids, random_state = torch.arange(4000) << 32, torch.get_rng_state()
    values = KeyedEmbedding(5)(ids).detach()
    assert torch.equal(values, KeyedEmbedding(5).eval()(ids.flip(0)).flip(0))
    assert torch.equal(torch.get_rng_state(), random_state)
    both = torch.cat([values, KeyedEmbedding(5, seed=1)(ids).detach(), values.roll(1, 0)], 1)
    assert (both.T.cov() - torch.eye(15)).abs().max() < 0.07
    assert abs(values.mean()) < 0.03
    assert abs(values.pow(4).mean() - 3) < 0.2


@pytest.mark.parametrize("shape", [(), (0,), (2, 0), (2, 3)], ids=str)
def test_ids_of_any_shape_give_one_more_dimension(shape):
    table, manager = managed()
    values = table(torch.full(shape, 5, dtype=torch.int32))
    assert values.shape == (*shape, 2)
    values.sum().backward()
    manager.step()


@pytest.mark.parametrize("how", ["eval", "no_grad", "inference", "frozen"])
def test_reading_changes_nothing(how):
    table, manager = managed(max_rows=2)
    iterate(table, manager, [1, 2])
    manager.freeze(table) if how == "frozen" else table.train(how != "eval")
    before = picture(table, manager)
    with {"no_grad": torch.no_grad, "inference": torch.inference_mode}.get(how, nullcontext)():
        values = table(torch.tensor([3, 2, 4, 3]))
    first = KeyedEmbedding(2)(torch.tensor([3, 4]))
    assert torch.equal(values, torch.stack([first[0], table.weight[1], first[1], first[0]]))
    assert_same(picture(table, manager), before, exact=True)
    if how == "eval":
        values.sum().backward()
        assert table.weight.grad.to_dense().tolist() == [[0, 0], [1, 1]]


@pytest.mark.parametrize(("mode", "weighted"), [("sum", False), ("sum", True), ("mean", False)])
@pytest.mark.parametrize("square", [False, True])
def test_bags_are_those_of_embedding_bag(mode, weighted, square):
    table, plain = KeyedEmbedding(3, mode=mode), nn.EmbeddingBag(4, 3, mode=mode)
    table.put(torch.arange(4) * -(2**40), plain.weight)
    rows = torch.tensor([1, 1, 3, 0, 2, 1]).view((2, 3) if square else 6)
    offsets, found = None if square else torch.tensor([0, 2, 2, 5]), []
    for module, ids in (table, rows * -(2**40)), (plain, rows):
        weights = (rows + 0.5).requires_grad_()
        bags = module(ids, offsets, per_sample_weights=weights if weighted else None)
        bags.square().sum().backward()
        found.append((bags, module.weight.grad.to_dense(), weights.grad))
    assert_same(*found)


def test_the_directory_agrees_with_a_dict_through_many_comings_and_goings():
    table, rng, known = KeyedEmbedding(1, dtype=torch.float64), np.random.default_rng(0), set()
    for _ in range(60):
        coming, going = (np.unique(rng.integers(-400, 400, n)) << 32 for n in (90, 200))
        table.put(coming, torch.from_numpy(coming).double()[:, None])
        table.remove(going)
        known = (known | set(coming.tolist())) - set(going.tolist())
        assert set(table.ids().tolist()) == known
        assert torch.equal(
            table.weight[table.rows(list(known)), 0], torch.tensor(list(known)).double()
        )
        assert not any(key in table for key in going.tolist()[:20])


def wrong_init(ids):
    return torch.zeros(len(ids), 3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda t, m: t(torch.tensor([1.0])), "must be integers"),
        (lambda t, m: t(torch.tensor([True])), "must be integers"),
        (lambda t, m: t(torch.tensor([1], device="meta")), "are on meta"),
        (lambda t, m: t.remove(["a"]), "64-bit integers"),
        (lambda t, m: t.remove([2**70]), "64-bit integers"),
        (lambda t, m: t(torch.arange(5, 9)), "4 distinct ids"),
        (lambda t, m: t.put(range(4), torch.ones(4, 2)), "4 distinct ids"),
        (
            lambda t, m: setattr(t, "init", wrong_init) or t(torch.tensor([1, 8, 9])),
            r"shape \(2, 2\).*\(2, 3\)",
        ),
        (lambda t, m: setattr(t, "evict", None) or t(torch.tensor([8, 9])), "evict=None"),
        (lambda t, m: t.put([7, 7], torch.ones(2, 2)), "7 more than once"),
        (lambda t, m: t.put([7], torch.ones(2)), r"shape \(1, 2\)"),
        (lambda t, m: t.rows([1, 7]), "7 has no row"),
        (lambda t, m: t(torch.tensor([7]), torch.tensor([0])), "needs mode"),
        (
            lambda t, m: setattr(t, "mode", "sum") or t(torch.tensor([7]), torch.tensor([1])),
            "rise from 0",
        ),
        (lambda t, m: setattr(t, "mode", "sum") or t(torch.tensor([7])), "two dimensions"),
        (lambda t, m: m.grow(t.weight, torch.ones(1, 2)), r"put\(\) or remove"),
        (lambda t, m: m.prune(t, [0]), r"put\(\) or remove"),
        (lambda t, m: OptimizerManager(optim.SGD(t.parameters())), "already has a manager"),
        (
            lambda t, m: OptimizerManager(optim.SGD([nn.Parameter(torch.ones(1))])).add(t),
            "already has a",
        ),
    ],
)
def test_a_refusal_changes_nothing(call, cause):
    table, manager = managed(max_rows=3)
    iterate(table, manager, [1, 2])
    before = picture(table, manager)
    with pytest.raises(OptimgrError, match=cause):
        call(table, manager)
    assert_same(picture(table, manager), before, exact=True)


@pytest.mark.parametrize(
    "options",
    [
        {"max_rows": 0},
        {"max_rows": 1e6},
        {"evict": "LRU"},
        {"mode": "max"},
        {"init": 0},
        {"dtype": torch.int8},
    ],
    ids=str,
)
def test_bad_options_are_refused_by_name(options):
    with pytest.raises(OptimgrError, match=next(iter(options))):
        KeyedEmbedding(2, **options)


@pytest.mark.parametrize("cls", [optim.AdamW, optim.SGD, optim.SparseAdam, optim.Adagrad])
def test_a_plain_optimizer_is_refused_and_works_once_wrapped(cls):
    table, (twin, other) = KeyedEmbedding(2), managed(cls)
    optimizer = cls(table.parameters(), lr=0.1)
    for each in (table, twin):
        (each(torch.tensor([4, 5])).sum() + each(torch.tensor([6, 4])).sum()).backward()
    with pytest.raises(OptimgrError, match=r"OptimizerManager\(optimizer, model\)"):
        optimizer.step()
    manager = OptimizerManager(optimizer, table)
    manager.step()
    other.step()
    assert_same(picture(table, manager), picture(twin, other), exact=True)


def test_wrapping_again_keeps_state_unless_ids_changed_in_between():
    table, optimizer = KeyedEmbedding(2), optim.Adam([nn.Parameter(torch.ones(1))])
    table.put([1], torch.ones(1, 2))
    (manager := OptimizerManager(optimizer)).add(table)
    iterate(table, manager, [1])
    manager = OptimizerManager(manager.unwrap())
    assert manager.step_counts(table.weight).item() == 1
    manager.unwrap()
    table.remove([1])
    table.put([2], torch.ones(1, 2))
    assert OptimizerManager(optimizer).step_counts(table.weight).item() == 0


def test_a_hook_sees_the_gradients_of_look_ups_from_before_growth_too():
    table, _manager = managed()
    table.weight.register_hook(lambda gradient: gradient * 2)
    (table(torch.tensor([1])).sum() + table(torch.tensor([2, 1])).sum()).backward()
    assert table.weight.grad.to_dense().tolist() == [[4, 4], [2, 2]]


def test_what_autograd_cannot_follow_across_growth_is_not_lost_in_silence():
    table, _manager = managed()
    loss = table(torch.tensor([1])).sum() + table(torch.tensor([2])).sum()
    with pytest.warns(UserWarning, match="leave that look-up out"):
        loss.backward(inputs=[table.weight])
    loss = table.weight.sum() + table(torch.tensor([3])).sum()
    with pytest.raises(OptimgrError, match="look-up of new ids"):
        loss.backward()


def test_a_state_dict_that_is_held_keeps_each_vector_with_its_id():
    table, manager = managed(max_rows=2)
    iterate(table, manager, [1, 2])
    before = copy.deepcopy(dict(saved := table.state_dict()))
    iterate(table, manager, [8])
    assert_same(dict(saved), before, exact=True)


def test_no_id_leaves_a_table_that_is_frozen_whole():
    table, manager = managed(max_rows=2)
    iterate(table, manager, [1, 2])
    manager.freeze(table)
    with pytest.raises(OptimgrError, match="frozen"):
        table.put([7], torch.ones(1, 2))


def test_a_step_that_the_scaler_skips_unpins():
    (table, manager), scaler = managed(max_rows=2), torch.amp.GradScaler("cpu")
    for ids in torch.arange(6).split(2):
        scaler.scale(table(ids).sum() * torch.inf).backward()
        scaler.step(manager)
        scaler.update()
        manager.zero_grad()
    assert sorted(table.ids().tolist()) == [4, 5]
    assert not manager.step_counts(table.weight).any()


def test_it_does_not_keep_its_manager_alive_and_takes_the_next():
    table, manager = managed()
    iterate(table, manager, [1])
    held = weakref.ref(manager._team.tables[0].optimizer)
    del manager
    gc.collect()
    assert held() is None
    manager = OptimizerManager(optim.Adam(table.parameters()))
    iterate(table, manager, [1, 2])
    assert manager.step_counts(table.weight).unique().tolist() == [1]


@pytest.mark.parametrize("evict", ["lru", "lfu"])
@pytest.mark.parametrize("way", ["checkpoint", "pickle", "deepcopy"])
def test_a_resumed_run_is_bit_equal_evictions_included(way, evict):
    batches = np.random.default_rng(0).zipf(1.2, (40, 12)) % 200
    whole = managed(max_rows=30, evict=evict)
    iterate(*whole, *batches[:20])
    if way == "checkpoint":
        table, manager = resumed = managed(max_rows=30, evict=evict)
        iterate(table, manager, [5, 6])
        optimgr.match_shapes(table, whole[0].state_dict())
        table.load_state_dict(whole[0].state_dict())
        manager.load_state_dict(whole[1].state_dict())
    else:
        resumed = copy.deepcopy(whole) if way == "deepcopy" else pickle.loads(pickle.dumps(whole))
    for run in (whole, resumed):
        iterate(*run, *batches[20:])
    assert_same(picture(*resumed), picture(*whole), exact=True)


def test_state_never_goes_to_other_ids():
    (table, manager), other = managed(), managed()
    iterate(table, manager, [1, 2])
    iterate(*other, [1, 3], [1])
    with pytest.raises(OptimgrError, match="beside other ids"):
        manager.load_state_dict(other[1].state_dict())
    table.load_state_dict(table.state_dict())
    assert manager.step_counts(table.weight).all()
    table.load_state_dict(other[0].state_dict())
    assert not manager.step_counts(table.weight).any()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda saved: saved.pop("usage"), 'Missing key.*"usage"'),
        (lambda saved: saved.update(ids=saved["ids"].float()), "must be int64"),
        (lambda saved: saved["ids"].fill_(1), "an id twice"),
        (lambda saved: saved.update(weight=torch.ones(2, 3)), r"shape \(2, 2\)"),
        (
            lambda saved: saved.update(
                ids=torch.arange(3), usage=torch.arange(3), weight=torch.ones(3, 2)
            ),
            "max_rows is 2",
        ),
    ],
)
def test_a_damaged_state_dict_changes_nothing(damage, cause):
    (table, manager), source = managed(max_rows=2), KeyedEmbedding(2)
    iterate(table, manager, [9])
    source(torch.tensor([1, 2]))
    before = picture(table, manager)
    damage(saved := source.state_dict())
    with pytest.raises(RuntimeError, match=cause):
        table.load_state_dict(saved)
    assert_same(picture(table, manager), before, exact=True)


def test_a_snapshot_without_state_restores_ids_and_starts_them_fresh():
    table, manager = managed()
    iterate(table, manager, [1, 2])
    snapshot, before = manager.snapshot(include_state=False), table.weight.detach().clone()
    iterate(table, manager, [3])
    manager.restore(snapshot)
    assert table.ids().tolist() == [1, 2]
    assert torch.equal(table.weight, before)
    assert not manager.step_counts(table.weight).any()


def test_no_room_is_kept_beyond_max_rows():
    table, manager = managed(max_rows=100)
    iterate(table, manager, *torch.arange(200).split(7))
    assert manager.stats().reserved_bytes == manager.stats().live_bytes == 100 * (2 * 8 + 4)


def test_shrinking_gives_back_the_memory_of_removed_ids():
    table, manager = managed(dim=8)
    iterate(table, manager, torch.arange(10_000))
    table.remove(torch.arange(10, 10_000))
    manager.compact(shrink=True)
    assert manager.stats().reserved_bytes + table.directory.nbytes < 2000


@pytest.mark.parametrize("track_grads", [False, True])
def test_it_trains_beside_dense_layers_under_clipping_scaling_and_compile(track_grads):
    sides, ids = [], torch.tensor([[0, 2], [2, 1]])
    for keyed in (True, False):
        torch.manual_seed(0)
        plain = nn.Embedding(3, 2)
        table = (
            KeyedEmbedding(2, init=lambda ids, plain=plain: plain.weight[ids]) if keyed else plain
        )
        model = nn.Sequential(table, nn.Linear(2, 1))
        manager = OptimizerManager(optim.AdamW(model.parameters()), model, track_grads=track_grads)
        scaler, call = torch.amp.GradScaler("cpu"), torch.compile(model, backend="eager")
        for _ in range(2):
            scaler.scale(sum(call(row).square().sum() for row in ids)).backward()
            scaler.unscale_(manager)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(manager)
            scaler.update()
            manager.zero_grad()
        sides.append(model.eval()(ids))
    assert_same(*sides)
