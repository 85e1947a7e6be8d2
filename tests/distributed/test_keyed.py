"""Every rank holds the same keyed table, whatever ids each one sees."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn, optim
from torch.nn.parallel import DistributedDataParallel as DDP

from optimgr import KeyedEmbedding, OptimgrError, OptimizerManager
from tests.distributed.pool import on_ranks
from tests.distributed.twins import assert_equal_on_all_ranks, linear
from tests.oracle import assert_same


def build(wrap, *, head=True, **options):
    table = KeyedEmbedding(4, dtype=torch.float64, **options)
    model = wrap(nn.Sequential(table, *([linear(seed=0)] if head else [])))
    return table, model, OptimizerManager(optim.Adam(model.parameters(), lr=0.1), model)


@pytest.mark.parametrize(("evict", "head"), [("lru", True), ("lfu", True), ("lru", False)])
@on_ranks
def test_ranks_equal_one_process_that_sees_all_ids(evict, head):
    (table, model, manager), alone = (
        build(w, head=head, max_rows=14, evict=evict) for w in (DDP, lambda m: m)
    )
    batches = torch.from_numpy(np.random.default_rng(0).zipf(1.3, (8, 2, 2, 3)) % 50)
    for step, passes in enumerate(batches):
        for number, ids in enumerate(passes):
            with model.no_sync() if number == 0 else nullcontext():
                model(ids[dist.get_rank()]).sin().sum().backward()
        (alone[1](passes).sin().sum() / 2).backward()
        for each, _, optimizer in ((table, model, manager), alone):
            optimizer.clip_grad_norm_(1.0)
            optimizer.step()
            optimizer.zero_grad()
            if step == 4:
                each.remove([1, 2])
                each.put([77], torch.ones(1, 4))
        assert_same(dict(table.state_dict()), dict(alone[0].state_dict()))
    assert_equal_on_all_ranks(dict(table.state_dict()))


@on_ranks
def test_a_random_init_and_a_rank_without_ids():
    table, model, manager = build(DDP, init=lambda ids: torch.rand(len(ids), 4) + dist.get_rank())
    for ids in ([[1, 2], [2, 3]], [[], [9]]):
        model(torch.tensor(ids[dist.get_rank()], dtype=torch.int64)).sum().backward()
        manager.step()
        manager.zero_grad()
    assert table.ids().tolist() == [1, 2, 3, 9]
    assert_equal_on_all_ranks(dict(table.state_dict()))


@on_ranks
def test_an_overflow_is_refused_by_all_and_training_goes_on():
    table, model, manager = build(DDP, max_rows=3)
    loss = model(torch.arange(4) if dist.get_rank() else torch.tensor([0])).sum()
    with pytest.raises(OptimgrError, match="4 distinct ids"):
        loss.backward()
    assert len(table) == 0
    manager.zero_grad()
    model(torch.tensor([dist.get_rank()])).sum().backward()
    manager.step()
    assert manager.step_counts(table.weight).flatten().tolist()[0] == 1
    assert_equal_on_all_ranks(dict(model.state_dict()))


@on_ranks
def test_ranks_that_put_or_hold_other_ids_are_refused():
    table, *_alive = build(DDP)
    with pytest.raises(OptimgrError, match="ranks disagree"):
        table.put([dist.get_rank()], torch.ones(1, 4))

    def fill_and_wrap(model):
        model[0].put([dist.get_rank()], torch.ones(1, 4))
        return DDP(model)

    _, model, _manager = build(fill_and_wrap)
    with pytest.raises(OptimgrError, match="different ids"):
        model(torch.tensor([5])).sum().backward()


@on_ranks
def test_several_tensors_grow_and_shrink_with_companions():
    model = DDP(linear(seed=0))
    manager, visits = OptimizerManager(optim.Adam(model.parameters()), model), torch.rand(4)
    for _ in range(2):
        own = torch.rand(1, 4).double() + dist.get_rank()
        manager.grow({"weight": own, model.module.bias: own[:, 0], visits: own[:, 1]}, reserve=True)
        manager.prune(model, slice(1, None), keep_order=False, companions=[visits])
        model(own).sum().backward()
        manager.step()
        manager.zero_grad()
    assert_equal_on_all_ranks(dict(model.state_dict()))
