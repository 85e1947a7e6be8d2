"""A warm iteration never makes the host wait, and ends as it does under torch's code on a CPU."""

from contextlib import nullcontext

import pytest
import torch
from torch import optim

from optimgr import OptimizerManager, part
from tests.gpu.cases import OPTIONS, assert_alike_across_devices, managed, never_waiting, params_on
from tests.gpu.iterations import ITERATIONS
from tests.oracle import give_gradients, train

pytestmark = [pytest.mark.cuda, pytest.mark.usefixtures("_few_are_packed")]
only_real = pytest.mark.cuda(only_on="real")
FUSED = {"fused": True}
TOO_LARGE_TO_PACK = 300_001


def trained(device, cls, options, iteration, *, clip=False, overflows=None):
    """With `overflows`, the steps in which it does, it trains through a GradScaler."""
    params, is_cuda = params_on(device, (6, 4), (17, 4)), device == "cuda"
    manager = OptimizerManager(
        cls(params, lr=0.1, **options), backend="auto" if is_cuda else "torch"
    )
    scaler = torch.amp.GradScaler(device, init_scale=4.0, enabled=overflows is not None)
    forwards = [ITERATIONS[iteration](manager, param) for param in params]
    for step in range(4):
        with never_waiting() if is_cuda and step >= 2 else nullcontext():
            loss = sum(forward(step).sum() for forward in forwards)
            scaler.scale(loss * (torch.inf if step in (overflows or ()) else 1)).backward()
            if clip:
                scaler.unscale_(manager)
                manager.clip_grad_norm_(0.5)
            scaler.step(manager)
            scaler.update()
            manager.zero_grad()
    return manager, params


def check(*args, **options):
    assert_alike_across_devices(
        *trained("cuda", *args, **options), *trained("cpu", *args, **options)
    )


@pytest.mark.parametrize("fused", [False, True], ids=["default", "fused"])
@pytest.mark.parametrize("size", [70, pytest.param(TOO_LARGE_TO_PACK, marks=only_real)])
def test_a_dense_step_never_waits(fused, size):
    params = params_on("cuda", 8, 5, size, 8)
    manager = OptimizerManager(optim.AdamW(params, fused=fused))
    train([(manager, params[:3])], 1)
    give_gradients(params, seed=1)
    with never_waiting():
        for lr in (0.1, 0.2):
            manager.param_groups[0]["lr"] = lr
            manager.step()


@pytest.mark.parametrize("iteration", ITERATIONS)
def test_adam(iteration):
    check(optim.Adam, {}, iteration)


@pytest.mark.parametrize("iteration", ITERATIONS)
def test_fused_adam_with_clipping(iteration):
    check(optim.Adam, FUSED, iteration, clip=True)


@pytest.mark.parametrize("iteration", ["dense", "frozen_rows", "rows_by_part"])
@pytest.mark.parametrize("cls", [cls for cls in OPTIONS if cls is not optim.Adam])
def test_every_other_optimizer(cls, iteration):
    check(cls, OPTIONS[cls][1], iteration)


@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("cls", [optim.SGD, optim.Adagrad, optim.SparseAdam])
@pytest.mark.parametrize("iteration", ["sparse_gradient", "restrict_a_sparse_gradient"])
def test_optimizers_that_take_sparse_gradients(cls, iteration):
    check(cls, {}, iteration)


@pytest.mark.parametrize("overflows", [(), (0, 2)], ids=str)
@pytest.mark.parametrize(
    ("cls", "options", "iteration"),
    [
        *(
            (optim.AdamW, FUSED, name)
            for name in (
                "dense",
                "dense_after_grow",
                "frozen_rows",
                "rows_by_part",
                "sparse_gradient",
                "moving_window",
                "restrict_by_mask",
            )
        ),
        *(
            (optim.SGD, FUSED | more, name)
            for more in ({}, {"momentum": 0.9, "dampening": 0.5})
            for name in ("dense", "rows_by_part")
        ),
    ],
)
def test_a_fused_optimizer_under_grad_scaler(cls, options, iteration, overflows):
    check(cls, options, iteration, overflows=overflows)


@pytest.mark.parametrize(
    ("options", "dtype", "index"),
    [({}, torch.float32, [1]), (FUSED, torch.float64, [1]), (FUSED, torch.float32, ...)],
    ids=["not fused", "no kernel", "one count for all"],
)
def test_work_that_the_device_cannot_call_off_is_skipped_by_the_host(options, dtype, index):
    (param,), scaler = params_on("cuda", (3, 2), dtype=dtype), torch.amp.GradScaler("cuda")
    manager, before = OptimizerManager(optim.Adam([param], **options)), param.detach().clone()
    scaler.scale(part(param)[index].sum() * torch.inf).backward()
    scaler.step(manager)
    assert torch.equal(param, before)
    assert not manager.state.get(param)


def test_a_proxy_that_forwards_attributes_does_not_lose_an_overflow():
    class Proxy:
        def __getattr__(self, name):
            return getattr(manager, name)

    (param,), scaler = params_on("cuda", 3), torch.amp.GradScaler("cuda")
    manager, before = OptimizerManager(optim.Adam([param], fused=True)), param.detach().clone()
    scaler.scale(param.sum() * torch.inf).backward()
    scaler.step(Proxy())
    assert torch.equal(param, before)


def test_compaction_and_thawing():
    params = params_on("cuda", *[5] * 8, 70)
    manager = managed(optim.Adam(params), auto_compact=False)
    train([(manager, params)], 1)
    manager.freeze(params[-1], state="offload")
    with never_waiting():
        manager.remove(params[:4])
        assert manager.compact().moved_bytes
        manager.thaw(params[-1])


def test_the_check_for_waiting_can_fail():
    with pytest.raises(RuntimeError, match="synchronizing"), never_waiting():
        torch.ones(1, device="cuda").item()
