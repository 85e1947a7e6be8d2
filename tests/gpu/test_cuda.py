"""What is particular to a GPU: streams, the allocator, pinned memory and graphs."""

import gc

import pytest
import torch
from torch import nn, optim

from optimgr import OptimizerManager
from tests.gpu.cases import OPTIONS, grouped, managed, never_waiting, pair, params_on
from tests.oracle import assert_same, assert_trained_alike, give_gradients, train, twins_of

pytestmark = pytest.mark.cuda
only_real = pytest.mark.cuda(only_on="real")

LARGE = 300_001  # Too large for its state to be packed.


def keep_the_stream_busy():
    torch.cuda._sleep(500_000_000)  # Clock cycles.


def captured(optimizer):
    """A graph of one step, after the real step on a side stream that capturing asks for."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        optimizer.step()
    torch.cuda.current_stream().wait_stream(side)
    with torch.cuda.graph(graph):
        optimizer.step()
    return graph


@only_real  # The interpreter would take an hour.
@pytest.mark.parametrize("cls", OPTIONS)
def test_auto_trains_thousands_of_mixed_tensors_as_torch_does(cls):
    params = params_on("cuda", *range(1, 3000, 3), LARGE, 1 << 20)
    twins = twins_of(params)
    manager, stock = OptimizerManager(grouped(cls, params)), grouped(cls, twins)
    for optimizer in (manager, stock):
        for group in optimizer.param_groups:
            # Among millions of gradients some are so near zero that a small eps magnifies rounding.
            group.update({"eps": 1.0} if "eps" in group else {})
    train([(manager, params), (stock, twins)], 3)
    assert [share.backend for share in manager.stats().backends] == ["triton"]
    assert_trained_alike(manager, params, stock, twins)


@only_real
def test_a_tensor_of_more_than_2_to_the_31_numbers():
    if torch.cuda.mem_get_info()[0] < 12 << 30:
        pytest.skip("needs 12 GiB of free device memory")
    param = nn.Parameter(torch.ones(2**31 + 1001, dtype=torch.bfloat16, device="cuda"))
    param.grad = torch.ones_like(param)
    managed(optim.SGD([param], lr=0.25)).step()
    assert all(bool((piece == 0.75).all()) for piece in param.detach().split(1 << 28))


@only_real
def test_compaction_never_waits_and_hands_memory_back():
    params = params_on("cuda", *[4096] * 1000)
    manager = managed(optim.Adam(params), auto_compact=False)
    train([(manager, params)], 1)
    manager.remove(params[::2])
    gc.collect()
    before = torch.cuda.memory_allocated()
    with never_waiting():
        freed = manager.compact().freed_bytes
    assert freed >= 500 * 2 * 4096 * 4
    assert before - torch.cuda.memory_allocated() > 0.8 * freed  # The allocator rounds sizes up.


@pytest.mark.parametrize("side_stream", [False, True])
def test_steps_that_queue_up_each_keep_their_own_tables(side_stream):
    ours, theirs = pair(optim.Adam, params_on("cuda", 8, 5, 1500, 64))
    train([ours, theirs], 1)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream() if side_stream else None):
        for optimizer, params in (ours, theirs):
            keep_the_stream_busy()
            for step in range(1, 20):
                optimizer.param_groups[0]["lr"] = 0.01 * step
                for i, param in enumerate(params):
                    param.grad = torch.full_like(param, step) if (step + i) % 3 else None
                optimizer.step()
                if step == 10 and optimizer is ours[0]:
                    assert optimizer.compact().moved_bytes
    torch.cuda.synchronize()
    assert_trained_alike(*ours, *theirs)


@pytest.mark.parametrize(
    "other", ["cpu", pytest.param("cuda:1", marks=pytest.mark.cuda(devices=2))]
)
def test_one_manager_serves_several_devices(other):
    params = params_on("cuda:0", 8, 5, 9) + params_on(other, 8, 5, 9, seed=1)
    twins = twins_of(params)
    manager, stock = OptimizerManager(optim.Adam(params)), optim.Adam(twins)
    train([(manager, params), (stock, twins)], 2)
    manager.remove(params[::2])
    assert manager.compact().moved_bytes
    train([(manager, params[1::2]), (stock, twins[1::2])], 2, seed=2)
    assert_trained_alike(manager, params[1::2], stock, twins[1::2])
    assert torch.cuda.current_device() == 0


def test_state_follows_its_parameter_to_the_gpu_and_back():
    params = params_on("cpu", 8, 5)
    twins = twins_of(params)
    manager, stock = OptimizerManager(optim.Adam(params)), optim.Adam(twins)
    for seed, device in enumerate(("cpu", "cuda", "cpu")):
        nn.ParameterList(params).to(device)
        train([(manager, params), (stock, twins)], 1, seed=seed)
    assert_trained_alike(manager, params, stock, twins)


@only_real
def test_offloaded_state_waits_in_pinned_memory():
    (manager, params), (stock, twins) = pairs = pair(optim.Adam, params_on("cuda", 8, LARGE))
    train(pairs, 2)
    gc.collect()
    before = torch.cuda.memory_allocated()
    manager.freeze(params, state="offload")
    assert before - torch.cuda.memory_allocated() >= 2 * 4 * LARGE
    for param, twin in zip(params, twins, strict=True):
        assert manager.state[param]["exp_avg"].is_pinned()
        assert_same(manager.state[param]["exp_avg"], stock.state[twin]["exp_avg"].cpu())
    keep_the_stream_busy()
    manager.thaw(params)
    train(pairs, 2, seed=2)
    assert_trained_alike(manager, params, stock, twins)


@only_real
@pytest.mark.parametrize(
    ("cls", "options"), [(optim.Adam, {"capturable": True}), (optim.SGD, {"momentum": 0.9})]
)
def test_a_captured_step_replays_as_in_torch_also_after_compaction(cls, options):
    params = params_on("cuda", 8, 5, 64)
    twins = twins_of(params)
    manager, stock = OptimizerManager(cls(params, **options)), cls(twins, **options)
    give_gradients(params, twins, seed=0)
    graph = captured(manager)
    stock.step()
    for _ in range(3):
        graph.replay()
        stock.step()
        manager.compact()
    assert [share.backend for share in manager.stats().backends] == ["torch"]
    assert_trained_alike(manager, params, stock, twins)


@only_real
@pytest.mark.filterwarnings("ignore:The CUDA Graph is empty")
def test_capturing_adam_without_capturable_raises_as_in_torch():
    params = params_on("cuda", 8)
    manager = OptimizerManager(optim.Adam(params))
    give_gradients(params, seed=0)
    with pytest.raises(RuntimeError, match="capturable"):
        captured(manager)
