from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.checkpoint import checkpoint

from optimgr import OptimgrError, OptimizerManager, part
from tests.distributed.pool import on_ranks
from tests.distributed.test_ddp import WRAPPERS
from tests.distributed.twins import Twins, adamw, assert_equal_on_all_ranks, linear, randn
from tests.oracle import assert_same

# By rank, for one step each. None touches nothing, and "all" is a dense use.
INDICES = [
    (None, (slice(0, 3), slice(1, 5)), None),
    ((slice(0, 4), slice(0, 4)), (slice(2, 6), slice(2, 6)), (slice(3, 5), slice(0, 6))),
    ([0, 5, 5], [5, 7], [5]),
    (None, None, None),
    (slice(1, 8, 3), torch.arange(48).view(8, 6) % 5 == 0, (2, 3)),
    (slice(0, 0), [], None),
    ([1], "all", None),
    ([2], None, [2, 3]),
]


class Field(nn.Module):
    def __init__(self, rows=8):
        super().__init__()
        self.field, self.head = nn.Parameter(randn(rows, 6, seed=0)), linear(seed=1)

    def forward(self, rank, step, index=None, gain=1.0):
        loss = self.head(randn(3, 4, seed=100 * rank + step)).square().mean()
        if index is None:
            return loss
        values = self.field if isinstance(index, str) else part(self.field)[index]
        return loss + gain * (values - randn(*values.shape, seed=7 * rank + step)).square().sum()


def picks(indices):
    return lambda rank: {"index": indices[rank]}


@pytest.mark.parametrize("wrapper", WRAPPERS)
@on_ranks
def test_ranks_touch_different_regions(wrapper):
    torch.compiler.reset()
    twins = Twins(Field(), wrap=WRAPPERS[wrapper], track_grads=wrapper == "find_unused")
    for indices in INDICES:
        twins.train(1, each=picks(indices))


@on_ranks(size=3)
def test_three_ranks_accumulate_and_clip():
    twins = Twins(Field())
    for position, indices in enumerate(INDICES):
        twins.backward(sync=position % 2 == 0, each=picks(INDICES[position - 2]))
        twins.backward(each=picks(indices))
        if position % 3:
            twins.call("clip_grad_norm_", 0.1)
        else:
            twins.both(lambda _, module, __: nn.utils.clip_grad_norm_(module.parameters(), 0.1))
        twins.step()


@on_ranks
def test_an_overflow_on_one_rank_makes_all_skip_the_step():
    model = DDP(Field())
    manager, scaler = (
        OptimizerManager(adamw(model.parameters()), model),
        torch.amp.GradScaler("cpu"),
    )
    index = None if dist.get_rank() else [1, 2]
    for gain in (1.0, float("inf"), 1.0):
        scaler.scale(model(dist.get_rank(), 0, index, gain)).backward()
        scaler.unscale_(manager)
        manager.clip_grad_norm_(1.0)
        scaler.step(manager)
        scaler.update()
        manager.zero_grad()
    assert [int(state["step"]) for state in manager.state.values()] == [2, 2, 2]
    assert_equal_on_all_ranks([scaler.get_scale(), dict(model.state_dict())])


@on_ranks
def test_verbs_on_a_parameter_with_parts():
    twins = Twins(Field())
    for edit in (
        lambda manager, *_: manager.freeze("field", index=[5]),
        lambda manager, _, seed: manager.grow("field", randn(2, 6, seed=seed)),
        lambda manager, *_: manager.reset_state("field", index=(slice(2), slice(3))),
        lambda manager, *_: manager.freeze("field"),
        lambda manager, *_: manager.thaw("field"),
        lambda manager, *_: manager.prune("field", [9, 8, 5, 4, 3, 2, 1, 0]),
        lambda manager, *_: manager.freeze("head"),
    ):
        twins.backward(each=picks(INDICES[2]))
        twins.both(edit)
        twins.step()
        twins.train(each=picks(INDICES[1]))


@pytest.mark.parametrize("closure", [False, True])
@on_ranks
def test_restrictions_add_up_across_ranks(closure):
    twins = Twins(Field())

    def prepare(indices):
        twins.backward(each=picks(["all", "all"]))
        twins.manager.restrict("field", indices[twins.rank])
        for index in indices:
            twins.alone.restrict("field", index)

    for indices in (INDICES[1][:2], INDICES[2][:2], ([3], [])):
        if closure:
            twins.manager.step(partial(prepare, indices))
            twins.manager.zero_grad()
        else:
            prepare(indices)
            twins.call("clip_grad_norm_", 0.1)
        twins.step()


@on_ranks
def test_parts_made_before_the_wrapper_train_without_its_forward_pass():
    module, twin, rank = Field(), Field(), dist.get_rank()
    windows = [slice(0, 3), slice(2, 6), slice(0, 0), slice(4, 8)]
    ours, theirs = ([part(m.field)[window] for window in windows] for m in (module, twin))
    manager = OptimizerManager(adamw(module.parameters()), DDP(module))
    alone = OptimizerManager(adamw(twin.parameters()))
    for first in (0, 2, 0):
        ours[first + rank].square().sum().backward()
        (sum(view.square().sum() for view in theirs[first : first + 2]) / 2).backward()
        for each in (manager, alone):
            each.step()
            each.zero_grad()
    assert_same(module.field, twin.field)
    assert_equal_on_all_ranks(module.field)


@on_ranks
def test_a_module_may_be_wrapped_again():
    twins = Twins(Field())
    twins.train(1, each=picks(INDICES[2]))
    twins.wrapper = DDP(twins.module)
    twins.manager = OptimizerManager(adamw(twins.module.parameters()), twins.wrapper)
    twins.alone.reset_state()
    twins.train(each=picks(INDICES[0]))


@on_ranks
def test_training_goes_on_alone_once_the_process_group_is_gone():
    twins = Twins(Field())
    twins.train(1, each=picks(INDICES[2]))
    dist.destroy_process_group()
    twins.manager.freeze("head")
    twins.module(0, 0, [1]).backward()
    twins.manager.step()


@on_ranks
def test_parts_inside_reentrant_checkpointing():
    class Checkpointed(Field):
        def forward(self, rank, step):
            loss = super().forward(rank, step)
            for index in ([rank], slice(rank, 4))[: 1 + rank]:
                loss = checkpoint(self.add, loss, index, use_reentrant=True)
            return loss

        def add(self, loss, index):
            return loss + part(self.field)[index].square().sum()

    Twins(Checkpointed()).train()


@pytest.mark.parametrize("name", ["SGD", "Adam"])
@on_ranks
def test_sparse_embeddings(name):
    class Lookup(nn.Module):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding.from_pretrained(
                randn(9, 4, seed=0), freeze=False, sparse=True
            )
            self.head = linear(seed=0)

        def forward(self, rank, step):
            return self.head(self.table(torch.tensor([rank, step, 5]))).square().mean()

    twins = Twins(Lookup(), make=partial(getattr(torch.optim, name), lr=0.1))
    twins.train()
    twins.call("freeze", "head")
    twins.train()


@on_ranks
def test_what_is_sent_does_not_depend_on_the_size_of_the_tensor():
    def sent(rows):
        model = DDP(Field(rows))
        manager = OptimizerManager(adamw(model.parameters()), model)
        with mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as all_gather:
            model(dist.get_rank(), 0, slice(dist.get_rank(), 4)).backward()
            manager.step()
        dense = model._get_ddp_logging_data()["total_parameter_size_bytes"]
        return dense, sum(call.args[1].nbytes for call in all_gather.call_args_list)

    assert sent(8) == sent(80_000)
    assert sent(8)[1] < 512


@on_ranks
def test_a_first_part_after_the_forward_pass_is_refused():
    twins = Twins(Field())
    loss = twins.wrapper(twins.rank, 0) + part(twins.module.field)[[1]].sum()
    with pytest.raises(OptimgrError, match=r"first part of 'field'.*before training"):
        loss.backward()


@on_ranks
def test_an_announced_part_may_come_after_the_forward_pass():
    twins = Twins(Field())
    part(twins.module.field)[...]
    (twins.wrapper(twins.rank, 0) + part(twins.module.field)[[twins.rank]].sum()).backward()
    for rank in range(2):
        ((twins.twin(rank, 0) + part(twins.twin.field)[[rank]].sum()) / 2).backward()
    twins.step()


@on_ranks
def test_a_step_on_parts_that_were_never_averaged_is_refused():
    twins = Twins(Field())
    twins.train(1, each=picks(INDICES[2]))
    twins.backward(sync=False, each=picks(INDICES[2]))
    with pytest.raises(OptimgrError, match=r"'field' has not been averaged.*no_sync"):
        twins.manager.step()
    twins.train(1, each=picks(INDICES[1]))


@on_ranks
def test_a_rank_that_leaves_out_a_backward_pass_is_found_out():
    twins = Twins(Field())
    twins.train(1, each=picks(INDICES[2]))
    if twins.rank:
        twins.manager.step()
    with pytest.raises(OptimgrError, match="different steps"):
        part(twins.module.field)[[0]].sum().backward()
