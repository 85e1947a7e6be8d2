"""A warm-up in the Triton kernels, against the optimizer's own code on the host."""

import pytest
from torch import optim

from optimgr import OptimizerManager
from tests.gpu.cases import assert_alike_across_devices, params_on
from tests.oracle import give_gradients


@pytest.mark.cuda
@pytest.mark.parametrize("cls", [optim.AdamW, optim.ASGD, optim.Rprop])
def test_whole_tensors_and_regions_take_their_share(cls):
    sides = []
    for device, backend in ("cuda", "triton"), ("cpu", "torch"):
        params = params_on(device, (4, 3), (4, 3), (4, 3))
        manager = OptimizerManager(cls(params, lr=0.1), backend=backend)
        manager.reset_state(params[:2], warmup=3)
        for seed in range(4):
            give_gradients(params, seed=seed)
            manager.restrict(params[1], slice(seed, None))
            manager.step()
            manager.zero_grad()
        sides += manager, params
    assert_alike_across_devices(*sides)
