"""The oracle is a stock deep copy with `requires_grad` off."""

import copy
import gc
import warnings
import weakref
from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parametrizations, parametrize
from torch.utils.checkpoint import checkpoint

from optimgr._detached import detached
from optimgr._errors import OptimgrError


def mlp():
    return nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout(0.2), nn.Linear(4, 4))


def tied():
    module = mlp()
    module[3].weight = module[0].weight
    return module.append(module[0])


def old_weight_norm():
    with warnings.catch_warnings(action="ignore"):
        return nn.utils.weight_norm(nn.Linear(4, 4))


class Checkpointed(nn.Module):
    def __init__(self, reentrant):
        super().__init__()
        self.block, self.reentrant = mlp(), reentrant

    def forward(self, x):
        return checkpoint(self.block, x, use_reentrant=self.reentrant)


class Recurrent(nn.Module):
    def __init__(self, kind, wrap=lambda layer: layer):
        super().__init__()
        self.layer = wrap(kind(4, 4, num_layers=2, bidirectional=True))

    def forward(self, x):
        return self.layer(x)[0]


class Roundabout(nn.Module):
    """Reaches its weight in every way but the usual one."""

    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(4, 4))
        self.weight.gain = 0.5
        self.transposed = self.weight.t()
        self.held = {"weights": [self.weight]}
        self.steps = [
            self.project,
            lambda x: x @ self.weight,
            lambda x, weight=self.weight: x @ weight,
            partial(nn.functional.linear, weight=self.weight),
        ]
        self.register_forward_pre_hook(self.before)

    def before(self, module, args):
        return args[0] + self.weight[0]

    def project(self, x):
        return x @ self.held["weights"][0] @ self.transposed * self.weight.gain

    def forward(self, x):
        return sum(step(x) for step in self.steps)


MODULES = {
    "mlp": mlp,
    "tied": tied,
    "reentrant": partial(Checkpointed, True),
    "non_reentrant": partial(Checkpointed, False),
    "lstm": partial(Recurrent, nn.LSTM),
    "gru": partial(Recurrent, nn.GRU),
    "normed_lstm": partial(
        Recurrent, nn.LSTM, partial(parametrizations.weight_norm, name="weight_hh_l0")
    ),
    "attention": lambda: nn.TransformerEncoderLayer(4, 2, 8),
    "weight_norm": lambda: parametrizations.weight_norm(nn.Linear(4, 4)),
    "spectral_norm": lambda: parametrizations.spectral_norm(nn.Linear(4, 4)),
    "orthogonal": lambda: parametrizations.orthogonal(nn.Linear(4, 4)),
    "old_weight_norm": old_weight_norm,
    "old_spectral_norm": lambda: nn.utils.spectral_norm(nn.Linear(4, 4)),
    "traced_by_fx": lambda: torch.fx.symbolic_trace(mlp()),
    "roundabout": Roundabout,
}


def run(function, dtype=torch.float32):
    torch.manual_seed(1)
    x = torch.randn(5, 4, dtype=dtype, requires_grad=True)
    y = function(x)
    y.sin().sum().backward()
    return y.detach(), x.grad


def assert_detached(function, module, oracle=None, dtype=torch.float32):
    oracle = copy.deepcopy(module) if oracle is None else oracle
    before = copy.deepcopy(module.state_dict())
    exactly = partial(torch.testing.assert_close, rtol=0, atol=0)
    exactly(run(function, dtype), run(oracle.requires_grad_(False), dtype))
    exactly(module.state_dict(), before)
    assert all(p.grad is None and p.requires_grad for p in module.parameters())


@pytest.mark.parametrize("build", MODULES.values(), ids=MODULES.keys())
@pytest.mark.parametrize("training", [True, False])
def test_equals_a_frozen_copy(build, training):
    torch.manual_seed(0)
    module = build().train(training)
    torch.manual_seed(0)
    oracle = build().train(training)
    assert_detached(detached(module), module, oracle)


@pytest.mark.parametrize("reentrant", [True, False])
def test_beside_a_live_pass_and_inside_a_checkpoint(reentrant):
    module = Checkpointed(reentrant)
    twin, frozen = copy.deepcopy(module), copy.deepcopy(module).requires_grad_(False)
    run(lambda x: checkpoint(detached(module), module(x), use_reentrant=reentrant))
    run(lambda x: frozen(twin(x)))
    for ours, theirs in zip(module.parameters(), twin.parameters(), strict=True):
        assert torch.equal(ours.grad, theirs.grad)
    torch.testing.assert_close(module.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_made_once_it_follows_the_module():
    module = mlp()
    function = detached(module)
    run(module)
    torch.optim.SGD(module.parameters(), lr=0.1).step()
    module.zero_grad()
    assert_detached(function, module)
    module.eval()
    assert_detached(function, module)
    module[3] = nn.Linear(4, 2)
    assert_detached(function, module)
    module.double()
    assert_detached(function, module, dtype=torch.float64)


def test_hooks_fire_and_see_the_very_memory_of_the_weights():
    module, seen = nn.LSTM(4, 4), []
    function = detached(module)
    module.register_forward_hook(
        lambda layer, args, output: seen.extend(w.data_ptr() for w in layer._flat_weights)
    )
    function(input=torch.ones(2, 4))
    assert seen == [p.data_ptr() for p in module.parameters()]


def test_stepping_before_backward_is_noticed_as_in_torch():
    module = nn.Linear(4, 4)
    loss = detached(module)(torch.ones(1, 4, requires_grad=True)).sum()
    with torch.no_grad():
        module.weight.add_(1)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_cached_parametrizations_are_not_shared():
    module = parametrizations.weight_norm(nn.Linear(4, 4))
    with parametrize.cached():
        assert not detached(module)(torch.ones(4)).requires_grad
        assert module.weight.requires_grad
        assert not detached(module)(torch.ones(4)).requires_grad


def test_buffers_that_forward_assigns_stay_as_they_are():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", None)

        def forward(self, x):
            self.last = x

    module = Counting()
    detached(module)(torch.ones(1))
    assert module.last is None


def test_keeps_no_removed_layer_alive():
    module = mlp()
    function = detached(module)
    run(function)
    weight = weakref.ref(module.pop(3).weight)
    gc.collect()
    assert weight() is None


def compile_whole(module):
    return torch.compile(module, backend="eager")


def compile_in_place(module):
    module.compile(backend="eager")
    return module


def compile_forward(module):
    module.forward = torch.compile(module.forward, backend="eager")
    return module


@pytest.mark.parametrize("wrap", [compile_whole, compile_in_place, compile_forward])
def test_compiled_modules(wrap):
    module = mlp()
    oracle = copy.deepcopy(module)
    assert_detached(detached(nn.Sequential(wrap(module))), module, oracle)


def test_called_from_compiled_code():
    module = mlp()
    function = detached(module)
    assert_detached(torch.compile(lambda x: function(x + 0), backend="eager"), module)


@pytest.fixture
def process_group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("process_group")
def test_ddp_is_not_told_of_the_pass():
    module = mlp()
    wrapped = nn.parallel.DistributedDataParallel(module)
    assert_detached(detached(wrapped), module)
    for _ in range(2):
        run(lambda x: detached(wrapped)(wrapped(x)))


@pytest.mark.usefixtures("process_group")
def test_refuses_fsdp_even_if_applied_later():
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    module = mlp()
    function = detached(module)
    fully_shard(module[0], mesh=init_device_mesh("cpu", (1,)))
    with pytest.raises(OptimgrError, match=r"'0'.*FSDP"):
        detached(module)
    with pytest.raises(OptimgrError, match="FSDP"):
        run(function)


@pytest.mark.parametrize("wrong", [torch.ones(1), mlp().forward, None])
def test_refuses_what_is_no_module(wrong):
    with pytest.raises(TypeError, match=r"takes a torch\.nn\.Module"):
        detached(wrong)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no TorchScript")
def test_refuses_torchscript():
    with pytest.raises(OptimgrError, match="TorchScript"):
        detached(torch.jit.script(nn.Linear(4, 4)))


def test_a_lazy_module_works_once_it_has_run():
    module = nn.LazyLinear(3)
    function = detached(module)
    with pytest.raises(OptimgrError, match="Call the module once"):
        run(function)
    module(torch.ones(4))
    assert_detached(function, module)
