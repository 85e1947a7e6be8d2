from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy

from optimgr import OptimgrError, OptimizerManager, detached, part
from tests.distributed.pool import on_ranks
from tests.distributed.twins import (
    Chain,
    Twins,
    adamw,
    assert_equal_on_all_ranks,
    linear,
    randn,
    shard,
    whole,
)


def like(module, layer, **options):
    return shard(layer, **options) if hasattr(module, "reshard") else layer


def add_layer(manager, module, _):
    module.d = like(module, linear(seed=10))
    manager.add(module.d, lr=0.02)


def replace_layer(manager, module, _):
    manager.replace(module.b, new := like(module, linear(seed=20)), keep_state=True)
    module.b = new


def swap_and_sync(manager, module, _):
    module.c = like(module, linear(seed=30))
    manager.sync()


EDITS = (
    lambda manager, *_: manager.freeze("b"),
    lambda manager, *_: manager.thaw("b", group="late", lr=0.01),
    lambda manager, *_: manager.freeze("a.bias", state="drop"),
    lambda manager, *_: manager.reset_state("c"),
    lambda manager, *_: manager.move("c", lr=0.03),
    add_layer,
    replace_layer,
    swap_and_sync,
    lambda manager, *_: manager.freeze_except("c"),
    lambda manager, *_: manager.thaw(),
    lambda manager, *_: manager.remove("d"),
    lambda manager, *_: manager.remove_group("late"),
    lambda manager, *_: manager.compact(),
)


@pytest.mark.parametrize("when", ["after the step", "after backward", "after evaluating"])
@on_ranks
def test_every_verb_equals_one_process_on_all_the_data(when):
    twins = Twins(wrap=partial(shard, reshard_after_forward=False), track_grads="backward" in when)
    for edit in EDITS:
        twins.backward()
        twins.both(lambda manager, *_: manager.clip_grad_norm_(0.1))
        if when != "after backward":
            twins.step()
        if when == "after evaluating":
            with torch.no_grad():
                twins.wrapper(twins.rank, 0)
        twins.both(edit)
        twins.step()
    twins.train()


@on_ranks
def test_a_snapshot_sees_past_gathered_parameters():
    twins, snapshots = Twins(wrap=partial(shard, reshard_after_forward=False)), {}
    twins.train()
    twins.wrapper(twins.rank, 0)
    twins.both(lambda manager, *_: snapshots.update({manager: manager.snapshot(["a", "c"])}))
    twins.train()
    twins.wrapper(twins.rank, 0)
    twins.both(lambda manager, *_: manager.restore(snapshots[manager]))
    twins.train()


@on_ranks
def test_a_wholly_frozen_unit_thaws_under_mixed_precision():
    model = shard(Chain().float(), mp_policy=MixedPrecisionPolicy(param_dtype=torch.bfloat16))
    manager = OptimizerManager(adamw(model.parameters()), model)
    manager.freeze("b")
    for step in range(2):
        before = whole(model.b.weight).clone()
        model(dist.get_rank(), step).backward()
        manager.step()
        assert torch.equal(whole(model.b.weight), before) == (step == 0)
        manager.thaw("b")


@on_ranks
def test_replicas_of_a_new_shard_come_from_rank_0():
    mesh = init_device_mesh("cpu", (2, 1), mesh_dim_names=("replicate", "shard"))
    twins = Twins(wrap=partial(shard, mesh=mesh))

    def add(manager, module, seed):
        module.d = like(module, linear(seed=seed), mesh=mesh)
        manager.add("d")

    twins.both(add)
    twins.train()


@on_ranks
def test_what_cannot_be_right_is_refused_and_changes_nothing():
    twins = Twins(wrap=shard)
    manager, weight = twins.manager, twins.module.a.weight
    twins.train(1)
    for call, reason in (
        (lambda: manager.add(linear(seed=0)), "not sharded"),
        (lambda: manager.thaw(linear(seed=0)), "not sharded"),
        (lambda: manager.replace("a", linear(seed=0)), "not sharded"),
        (lambda: manager.add_param_group({"params": [nn.Parameter(torch.ones(1))]}), "not sharded"),
        (lambda: manager.grow(weight, randn(1, 4, seed=0)), "Cannot resize under fully_shard"),
        (lambda: manager.prune(weight, [0]), "Cannot resize under fully_shard"),
        (lambda: manager.replace("a", shard(linear(seed=0)), survivors=[0]), "Cannot resize"),
        (lambda: manager.freeze(weight, index=0), "whole tensors"),
        (lambda: manager.restrict(weight, 0), "whole tensors"),
        (lambda: part(weight), "fully_shard"),
        (lambda: detached(twins.module), "sharded by FSDP"),
    ):
        with pytest.raises(OptimgrError, match=reason):
            call()
    twins.module.d = linear(seed=0)
    with pytest.raises(OptimgrError, match=r"'d.weight'.*not sharded"):
        manager.sync()
    del twins.module.d
    twins.train(1)


@pytest.mark.parametrize("index", [slice(2), [0, 1]])
@on_ranks
def test_a_part_of_a_gathered_parameter_is_refused(index):
    twins = Twins(wrap=shard)
    twins.module.a.register_forward_pre_hook(lambda layer, _: [part(layer.weight)[index], None][1])
    with pytest.raises(OptimgrError, match="fully_shard"):
        twins.backward()


@pytest.mark.parametrize("shape", [(2,), (2, 1)])
@on_ranks
def test_an_added_module_starts_equal_on_all_ranks_buffers_included(shape):
    mesh = init_device_mesh("cpu", shape, mesh_dim_names=("copies", "shards")[-len(shape) :])
    twins = Twins(wrap=partial(shard, mesh=mesh))
    (layer := linear(seed=10 + twins.rank)).register_buffer("noise", randn(3, seed=twins.rank))
    twins.module.d = shard(layer, mesh=mesh)
    twins.manager.add(layer.weight)
    assert_equal_on_all_ranks(whole(dict(layer.state_dict())))
    assert layer.noise.equal(randn(3, seed=0))
