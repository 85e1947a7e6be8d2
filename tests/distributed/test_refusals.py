import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

from optimgr import OptimgrError, OptimizerManager
from optimgr._distributed import agreement
from tests.distributed.pool import on_ranks
from tests.distributed.twins import Chain, Twins, adamw, linear, randn, shard

DISAGREEMENTS = {
    r"Rank 0 called freeze\(\) with target 'a.bias'.*rank 1 .* with target 'b.bias'": (
        lambda manager, rank: manager.freeze("ab"[rank])
    ),
    r"Rank 0 called freeze\(\).*rank 1 called remove\(\)": (
        lambda manager, rank: (manager.freeze, manager.remove)[rank]("a")
    ),
    r"with lr=0.1, .* with lr=0.2\.": lambda manager, rank: manager.move("a", lr=0.1 * (1 + rank)),
    r"with keep=\[0\], .* with keep=\[1\]": (
        lambda manager, rank: manager.prune("a", torch.tensor([rank]))
    ),
    r"shape \(1,\), .* shape \(2,\)": (
        lambda manager, rank: manager.grow("a.bias", randn(1 + rank, seed=0))
    ),
    r"rank 1 called thaw\(\) with target refused .*'nothing'": (
        lambda manager, rank: manager.thaw(("a", "nothing")[rank])
    ),
}


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
@on_ranks
def test_different_calls_are_named_and_change_nothing(engine):
    twins = Twins(wrap=DDP if engine == "ddp" else shard)
    twins.train(1)
    for message, call in DISAGREEMENTS.items():
        with pytest.raises(OptimgrError, match=message):
            call(twins.manager, twins.rank)
    twins.train(1)


@on_ranks
def test_the_same_call_may_be_spelled_differently():
    twins = Twins()
    twins.manager.freeze([twins.module.b, "a"] if twins.rank else iter(["a.*", "b"]))
    assert twins.manager.is_frozen(["a", "b"])


@on_ranks
def test_snapshots_and_checkpoints_from_different_steps_are_told_apart():
    twins, snapshots, checkpoints = Twins(), [], []
    for _ in range(2):
        twins.train(1)
        snapshots.append(twins.manager.snapshot())
        checkpoints.append(twins.manager.state_dict())
    with pytest.raises(OptimgrError, match=r"1 steps taken.*2 steps taken"):
        twins.manager.restore(snapshots[twins.rank])
    with pytest.raises(OptimgrError, match=r"step=1 for.*step=2 for"):
        twins.manager.load_state_dict(checkpoints[twins.rank])


@on_ranks
def test_calls_on_either_side_of_a_step_are_told_apart():
    twins = Twins()
    twins.backward()
    if twins.rank:
        twins.manager.step()
    with pytest.raises(OptimgrError, match=r"0 steps taken.*1 steps taken"):
        twins.manager.freeze("a")


@on_ranks
def test_different_surgery_is_named():
    twins = Twins()
    twins.module.d = linear(4, 4 + twins.rank, seed=0)
    with pytest.raises(OptimgrError, match=r"'d.weight' \(\(4, 4\).*'d.weight' \(\(5, 4\)"):
        twins.manager.sync()


@on_ranks
def test_a_call_on_one_rank_alone_warns_then_raises_and_changes_nothing():
    twins = Twins()
    twins.train(1)
    if twins.rank == 0:
        with (
            mock.patch.multiple(agreement, _WARN_AFTER_SECONDS=0, _SHARE_OF_TIMEOUT=0.005),
            pytest.warns(RuntimeWarning, match="will wait"),
            pytest.raises(OptimgrError, match=r"Rank 0 called freeze\(\).*ranks \[1\] have not"),
        ):
            twins.manager.freeze("a")
    twins.train(1)
    twins.call("freeze", "b")


@on_ranks
def test_one_rank_may_look_alone():
    twins = Twins()
    if twins.rank == 0:
        for look in ("snapshot", "state_dict", "summary", "stats", "compact"):
            getattr(twins.manager, look)()
        with torch.no_grad():
            twins.wrapper(0, 0)
    twins.train(1)


@on_ranks
def test_a_manager_without_the_wrapper_warns_once():
    model = DDP(Chain())
    manager = OptimizerManager(adamw(model.parameters()), model.module)
    manager.move("a", lr=0.1)
    with warnings.catch_warnings(record=True, action="always") as caught:
        manager.freeze("a")
        manager.thaw("a")
    assert ["drift apart" in str(warning.message) for warning in caught] == [True]
    assert caught[0].filename == __file__


@on_ranks
def test_a_parameter_that_ddp_never_had_is_pointed_out():
    model = DDP(Chain())
    with pytest.warns(UserWarning, match="outside DistributedDataParallel"):
        OptimizerManager(adamw([*model.parameters(), nn.Parameter(torch.ones(1))]), model)


@on_ranks
def test_engines_that_cannot_be_served_are_refused_by_name():
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = DDP(Chain())
    with pytest.raises(OptimgrError, match="ZeroRedundancyOptimizer"):
        OptimizerManager(ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam), model)
    flat = FullyShardedDataParallel(Chain(), device_id=torch.device("cpu"))
    for given in (flat, None):
        with pytest.raises(OptimgrError, match="FSDP1"):
            OptimizerManager(adamw(flat.parameters()), given)
    module = Chain()
    delayed = DDP(
        module,
        delay_all_reduce_named_params=[("a.bias", module.a.bias)],
        param_to_hook_all_reduce=module.b.bias,
    )
    with pytest.raises(OptimgrError, match="delay_all_reduce_named_params"):
        OptimizerManager(adamw(module.parameters()), delayed)


@on_ranks(size=3)
def test_a_wrapper_on_some_ranks_needs_only_those():
    group = dist.new_group([1, 2])
    if dist.get_rank():
        model = DDP(Chain(), process_group=group)
        manager = OptimizerManager(adamw(model.parameters()), model)
        model.module.d = linear(seed=dist.get_rank())
        manager.add("d")
        model(dist.get_rank(), 0).backward()
        assert torch.equal(model.module.d.bias, linear(seed=1).bias)
