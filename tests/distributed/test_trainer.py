import os
from contextlib import contextmanager
from unittest import mock

import pytest
import torch.distributed as dist

from tests.distributed.pool import on_ranks
from tests.distributed.twins import assert_equal_on_all_ranks
from tests.oracle import assert_same


@contextmanager
def launched():
    """accelerate reads the launcher's variables, and keeps what it finds in singletons."""
    from accelerate.state import AcceleratorState, GradientState

    rank, size = str(dist.get_rank()), str(dist.get_world_size())
    place = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": size, "LOCAL_WORLD_SIZE": size}
    meeting = {"MASTER_ADDR": "127.0.0.1", "OMP_NUM_THREADS": "1"}
    try:
        with mock.patch.dict(os.environ, place | meeting):
            yield
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
        GradientState._reset_state()


@pytest.mark.parametrize("checkpointing", [False, pytest.param(True, marks=pytest.mark.ecosystem)])
@on_ranks
def test_a_plan_keeps_ranks_equal_and_resumes(checkpointing, tmp_path):
    from optimgr import OptimgrError
    from tests.integrations.trainer import harness as h

    shared = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": 2}
    ours = {"activation_checkpointing": checkpointing, **shared}
    with launched():
        whole = h.planned(h.llama(h.LOW), h.PLAN, **h.saving(tmp_path), **ours)
        dist.barrier()
        resumed = h.planned(
            h.llama(h.LOW), h.PLAN, resume=tmp_path / "checkpoint-4", folder=tmp_path, **ours
        )
        # Stock DDP follows such changes only if all trains at first, and it looks for the unused.
        stock = h.by_hand(h.llama(), folder=tmp_path, ddp_find_unused_parameters=True, **shared)
        assert type(whole.model_wrapped).__name__ == "DistributedDataParallel"
        assert_equal_on_all_ranks(dict(whole.model.state_dict()))
        assert_same(h.outcome(resumed), h.outcome(whole), exact=True)
        assert_same(h.outcome(whole), h.outcome(stock), exact=True)

        resumed.optimizer.optimizer.thaw()
        resumed.train()
        assert_equal_on_all_ranks(dict(resumed.model.state_dict()))
        # On a CPU, DDP itself refuses a model in which nothing trains.
        with pytest.raises((OptimgrError, RuntimeError), match="DistributedDataParallel"):
            h.planned(h.llama("model"), (), folder=tmp_path)
