"""A keyed table on a device."""

import pytest
import torch
from torch import optim

from optimgr import KeyedEmbedding, OptimgrError, OptimizerManager
from tests import simulated_cuda
from tests.gpu.cases import assert_alike_across_devices

pytestmark = pytest.mark.cuda


@pytest.mark.cuda(only_on="simulated")
@pytest.mark.parametrize("mode", [None, "mean"])
@pytest.mark.parametrize(
    ("cls", "options"), [(optim.Adam, {}), (optim.Adam, {"fused": True}), (optim.ASGD, {})]
)
def test_a_look_up_waits_once_and_the_rest_never(cls, options, mode):
    sides = []
    for device in ("cuda", "cpu"):
        table = KeyedEmbedding(4, max_rows=9, mode=mode, device=device)
        manager = OptimizerManager(cls(table.parameters(), lr=0.1, **options), table)
        for step, ids in enumerate(
            torch.arange(24, device=device).view(6, 2, 2) // 3 * 2 + torch.arange(2, device=device)
        ):
            with simulated_cuda.watch() as seen:
                loss = table(ids).sin().sum() + table(ids + 1).sum()
                manager.zero_grad()
                loss.backward()
                manager.step()
            assert step < 2 or len(seen.waits) == 2 * (device == "cuda"), seen.waits
        assert len(table) == 9
        sides += manager, [table.weight]
    assert_alike_across_devices(*sides)


def test_it_follows_the_model_to_the_device_and_refuses_ids_that_did_not():
    table = KeyedEmbedding(2)
    manager = OptimizerManager(optim.Adam(table.parameters()), table)
    for device in ("cpu", "cuda"):
        table.to(device)(torch.tensor([1, len(device)], device=device)).sum().backward()
        manager.step()
        manager.zero_grad()
    assert manager.step_counts(table.weight).flatten().tolist() == [2, 1, 1]
    with pytest.raises(OptimgrError, match="ids are on cpu"):
        table(torch.tensor([1]))
