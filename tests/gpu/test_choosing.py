"""When Triton serves, when it is refused, and what happens when it fails."""

import copy

import pytest
import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_pre_hook

from optimgr import OptimgrError, OptimizerManager
from optimgr._kernels import routing
from optimgr._kernels.gpu import backend as gpu, constants, launching, transfer
from optimgr._kernels.routing import Backends
from optimgr._kernels.tables import Lane
from optimgr._native.symbols import dlpack_describer
from optimgr._optimizers import known
from optimgr._table import layouts
from tests.gpu.cases import OPTIONS, managed, pair, params_on
from tests.oracle import assert_trained_alike, make_params, train

CUDA = Lane(torch.device("cuda:0"), torch.float32)


@pytest.fixture
def _unchecked(monkeypatch):
    """As in a process whose kernels have not checked themselves yet."""
    monkeypatch.setattr(gpu, "_vouch", gpu._vouch.__wrapped__)


def no_compiler(monkeypatch):
    def launch(*args):
        raise RuntimeError("Failed to find C compiler")

    monkeypatch.setattr(launching, "launch", launch)


def slightly_wrong_rate(monkeypatch):
    def constants_of(*args):
        table = constants.constants_of(*args)
        table[:, constants.LR] *= 1.001
        return table

    monkeypatch.setattr(gpu, "constants_of", constants_of)


def wrong_first_state(monkeypatch):
    monkeypatch.setattr(
        constants, "_fresh", lambda *args, right=constants._fresh: right(*args) + 0.01
    )


def short_copies(monkeypatch):
    def tabulate(work, right=transfer.tabulate):
        table, blocks = right(work)
        table[transfer.SIZE] -= 1
        return table, blocks

    monkeypatch.setattr(transfer, "tabulate", tabulate)


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize(
    ("plant", "cause"),
    [
        (no_compiler, "C compiler"),
        (slightly_wrong_rate, "Adam step in torch.float32 disagrees"),
        (short_copies, "copy disagrees"),
    ],
)
def test_a_kernel_that_fails_its_check_gives_way_to_torch(device, monkeypatch, plant, cause):
    ours, theirs = pair(optim.Adam, params_on(device, 8, 5))
    plant(monkeypatch)
    with pytest.warns(RuntimeWarning, match=f"cannot use triton.*{cause}") as caught:
        train([ours, theirs], 3)
    assert len(caught) == 1
    assert_trained_alike(*ours, *theirs, exact=True)
    (share,) = ours[0].stats().backends
    assert share.backend == "torch"
    assert cause in share.reason


@pytest.mark.parametrize("regional", [False, True])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize(
    "cls", [*(cls for cls in OPTIONS if cls is not optim.AdamW), optim.SparseAdam]
)
def test_every_kernel_passes_its_check(device, cls, dtype, regional):
    assert Backends("triton", known.rule_for(cls)).get(Lane(device, dtype), regional=regional)


@pytest.mark.usefixtures("_unchecked")
def test_a_region_kernel_that_fails_its_check_is_given_up(device, monkeypatch):
    slightly_wrong_rate(monkeypatch)
    with pytest.warns(RuntimeWarning, match="Adam step in torch.float32 disagrees"):
        assert not Backends("triton", known.ADAM).get(Lane(device, torch.float32), regional=True)


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize("regional", [False, True])
@pytest.mark.parametrize("plant", [slightly_wrong_rate, wrong_first_state])
def test_the_check_sees_a_wrong_step_first_or_later(device, monkeypatch, plant, regional):
    plant(monkeypatch)
    with pytest.warns(RuntimeWarning, match="NAdam step in torch.float32 disagrees"):
        assert not Backends("triton", known.NADAM).get(
            Lane(device, torch.float32), regional=regional
        )


@pytest.mark.usefixtures("_unchecked")
@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("Triton Error [CUDA]: out of memory")]
)
def test_a_check_that_runs_out_of_memory_is_tried_again(device, monkeypatch, error):
    def launch(*args):
        raise error

    twins = copy.deepcopy(params := params_on(device, 4))
    manager, stock = OptimizerManager(optim.Adam(params), backend="triton"), optim.Adam(twins)
    with monkeypatch.context() as patch:
        patch.setattr(launching, "launch", launch)
        train([(manager, params), (stock, twins)], 1)
    train([(manager, params), (stock, twins)], 2)
    assert_trained_alike(manager, params, stock, twins)
    assert [share.backend for share in manager.stats().backends] == ["triton"]


@pytest.mark.usefixtures("_unchecked")
def test_the_check_leaves_no_trace(device):
    calls, random_state = [], torch.get_rng_state()
    with register_optimizer_step_pre_hook(lambda *args: calls.append(args)):
        assert Backends("triton", known.ADAM).get(Lane(device, torch.float32))
    assert not calls
    assert torch.equal(torch.get_rng_state(), random_state)


def test_float64_goes_to_the_optimizers_own_code(device):
    params = params_on(device, 4) + params_on(device, 4, dtype=torch.float64)
    twins = copy.deepcopy(params)
    manager, stock = OptimizerManager(optim.Adam(params), backend="triton"), optim.Adam(twins)
    train([(manager, params), (stock, twins)], 2)
    assert_trained_alike(manager, params, stock, twins)
    assert {share.backend for share in manager.stats().backends} == {"triton", "torch"}


def test_a_copied_manager_trains_on(device):
    ours, theirs = pair(optim.Adam, params_on(device, 8, 5))
    train([ours, theirs], 1)
    ours = copy.deepcopy(ours)
    train([ours, theirs], 1, seed=1)
    assert_trained_alike(*ours, *theirs)


@pytest.mark.skipif(not dlpack_describer(), reason="torch lacks DLPack's C interface")
def test_tensors_are_located_without_python(device, monkeypatch):
    params = params_on(device, 8, (2, 3))
    manager = managed(optim.Adam(params))
    train([(manager, params)], 2)
    monkeypatch.setattr(layouts, "_address", lambda *args: pytest.fail("Python was asked"))
    train([(manager, params)], 1)


@pytest.mark.parametrize(
    ("choice", "lane", "name"),
    [
        ("auto", CUDA, "triton"),
        ("auto", Lane(CUDA.device, torch.bfloat16), "triton"),
        ("auto", Lane(CUDA.device, torch.float64), None),
        ("auto", Lane(torch.device("cpu"), torch.float32), "numba"),
        ("auto", Lane(torch.device("mps"), torch.float32), None),
        ("numba", CUDA, None),
        ("torch", CUDA, None),
    ],
)
def test_which_backend_is_meant_for_a_lane(choice, lane, name):
    assert Backends(choice, known.ADAM).route(lane)[0] == name


def test_without_triton_auto_uses_torch_and_triton_is_refused(monkeypatch):
    monkeypatch.setattr(routing, "_has_triton", lambda: False)
    assert Backends("auto", known.ADAM).route(CUDA) == (None, "Triton is not installed")
    with pytest.raises(OptimgrError, match="not installed"):
        OptimizerManager(optim.Adam(make_params(4)), backend="triton")


def test_without_a_gpu_or_the_interpreter_triton_is_refused(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    optimizer = optim.Adam(make_params(4))
    with pytest.raises(OptimgrError, match="TRITON_INTERPRET=1"):
        OptimizerManager(optimizer, backend="triton")
    OptimizerManager(optimizer)


def test_addresses_are_never_followed_on_the_wrong_side(device):
    other = Lane(torch.device("cpu"), torch.float32)
    with pytest.raises(RuntimeError, match="TRITON_INTERPRET=1"):
        gpu.TritonBackend(known.ADAM).prepare(other, regional=False)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_after_a_graph_capture_no_kernel_serves_and_no_state_moves(monkeypatch, backend):
    params = make_params(8, 5)
    optimizer = optim.SGD(params, momentum=0.9)
    manager = OptimizerManager(optimizer, backend=backend)
    with monkeypatch.context() as patch:
        patch.setattr(torch.cuda, "is_initialized", lambda: True)
        patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
        train([(optimizer, params)], 1)
    assert manager._team.stores[0].backends.get(CUDA) is None
    if backend == "torch":  # Under "auto", numba would still pack this CPU state.
        assert manager.compact().moved_bytes == 0
