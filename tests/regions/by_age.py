"""The oracle for regions of large tensors: stock torch steps together the elements of one age."""

from contextlib import ExitStack, contextmanager

import torch
from torch import nn, optim

from optimgr import OptimizerManager, part
from tests.kernels.only import kernels_only
from tests.operations import support
from tests.oracle import assert_same, make_params
from tests.regions.elementwise import OPTIMIZERS, SCALARS

# Among many elements some gradient all but cancels its decay, and a tiny `eps` magnifies that.
_STEADY = {"Rprop": {"etas": (0.5, 1.25)}, "SGD": {}, "ASGD": {}}
RULES = {
    name: (cls, options | _STEADY.get(name, {"eps": 0.01}))
    for name, (cls, options) in {
        **OPTIMIZERS,
        "SparseAdam": (optim.SparseAdam, {"lr": 0.05}),
    }.items()
}


def bits(tensor):
    return tensor.detach().flatten().view(torch.uint8).view(*tensor.shape, tensor.itemsize)


class ByAge:
    """The twin of one parameter. Every item of its `state`, scalars too, has the full shape.

    bfloat16 is stepped in float32, and rounded once.
    """

    def __init__(self, param, cls, options):
        self.cls, self.options, self.state = cls, options, {}
        self.values = param.detach().clone()
        self.ages = torch.zeros(param.shape, dtype=torch.int64)

    def step(self, gradient, touched):
        if not touched.any():
            return
        cohorts = self._cohorts(touched.flatten().nonzero().flatten())
        params = [nn.Parameter(_wide(self.values.view(-1)[at])) for at in cohorts]
        stock = self.cls(params, **self.options)
        for param, at in zip(params, cohorts, strict=True):
            param.grad = _wide(gradient.reshape(-1)[at].to(self.values.dtype))
            if self.cls is optim.SparseAdam:
                param.grad = sparse(torch.arange(len(at))[None], param.grad, at.shape)
            for key, held in self.state.items() if self.ages.view(-1)[at[0]] else ():
                stock.state[param][key] = _wide(held.view(-1)[at[0] if key in SCALARS else at])
        stock.step()
        for param, at in zip(params, cohorts, strict=True):
            self.values.view(-1)[at] = param.detach().to(self.values.dtype)
            self.ages.view(-1)[at] += 1
            for key, value in stock.state[param].items():
                value = torch.as_tensor(value, dtype=torch.float64 if key == "step" else None)
                dtype = value.dtype if key in SCALARS else self.values.dtype
                if key not in self.state:
                    self.state[key] = torch.zeros(self.ages.shape, dtype=dtype)
                self.state[key].view(-1)[at] = value.to(dtype)

    def _cohorts(self, at):
        kinds = self.ages.view(-1)[at]
        for key in self.state.keys() & SCALARS:
            distinct, numbers = self.state[key].view(-1)[at].unique(return_inverse=True)
            kinds = kinds * len(distinct) + numbers
        ordered, order = kinds.sort()
        return at[order].split(ordered.unique_consecutive(return_counts=True)[1].tolist())

    def resize(self, change, values):
        """`change(held, new)` is done to all that is held, where `new` is like `values`."""
        self.values, self.ages = change(self.values, values), change(self.ages, values.long() * 0)
        self.state = {k: change(v, values.to(v.dtype)) for k, v in self.state.items()}

    def go_on_from(self, tensors):
        """A tie in bfloat16 may round either way, and a later cancellation would lay that bare."""
        for key, held in tensors.items():
            (self.values if key == "values" else self.state[key]).copy_(held.detach())

    def check(self, manager, param):
        """Values, planes where an element has any, and that the scalars are an oldest one's."""
        assert_same(param, self.values)
        state, started = manager.state.get(param, {}), self.ages > 0
        if not started.any():
            return
        assert state.keys() == self.state.keys()
        for key, held in self.state.items():
            if key not in SCALARS:
                assert_same(state[key][started], held[started])
                continue
            counts = self.state["step"] * started
            oldest = held[counts == counts.max()]
            nearest = oldest[(oldest - float(state[key])).abs().argmin()]
            assert_same(torch.as_tensor(state[key]).to(held.dtype), nearest)


def _wide(values):
    return values.to(torch.promote_types(values.dtype, torch.float32), copy=True)


def sparse(indices, values, shape):
    return torch.sparse_coo_tensor(indices, values, shape, check_invariants=False)


class Trial:
    """One parameter under a manager, and its oracle. Each step compares them."""

    def __init__(self, name, shape, dtype=torch.float64, backend="numba", seed=0):
        cls, options = RULES[name]
        (self.p,), self.backend = make_params(shape, dtype=dtype, seed=seed), backend
        self.manager = OptimizerManager(cls([self.p], **options), backend=backend)
        self.oracle, self.threads = ByAge(self.p, cls, options), 1
        self.frozen, self.generator = self.mask([]), torch.Generator().manual_seed(seed)
        self.manager.reset_state(self.p, index=[])  # From here on, sparse steps count by row.
        self._clear()

    def _clear(self):
        self._gradient = torch.zeros(
            self.p.shape, dtype=torch.promote_types(self.p.dtype, torch.float64)
        )
        self._touched, self._allowed = self.mask([]), None

    def mask(self, index):
        mask = torch.zeros(self.p.shape, dtype=torch.bool)
        mask[index] = True
        return mask

    def some(self, depth, share):
        """A random mask over the first `depth` dimensions."""
        return torch.rand(self.p.shape[:depth], generator=self.generator) < share

    def rows(self, count, dim=0):
        return torch.randint(self.p.shape[dim], (count,), generator=self.generator)

    def _note(self, index):
        """Eighths add exactly, so the order in which overlaps are summed cannot matter."""
        at = torch.arange(self.p.numel()).view(self.p.shape)[index]
        values = torch.randint(-20, 20, at.shape, generator=self.generator).to(self.p.dtype) / 8
        values = values * (1 - 0.5j) if values.is_complex() else values
        self._gradient.view(-1).index_add_(0, at.flatten(), values.flatten().to(self._gradient))
        self._touched[index] = True
        return values

    def parts(self, *indices):
        for index in indices:
            part(self.p)[index].backward(self._note(index))
        return self

    def dense(self):
        if self.oracle.cls is optim.SparseAdam:  # It takes no dense gradient.
            return self.parts(...)
        self.p.backward(self._note(...))
        return self

    def sparse(self, *indices):
        self.p.grad = sparse(torch.stack(indices), self._note(indices), self.p.shape)
        return self

    def restrict(self, *indices):
        for index in indices:
            self.manager.restrict(self.p, index)
            self._allowed = self.mask(index) | (self._allowed is not None and self._allowed)
        return self

    def freeze(self, index):
        self.manager.freeze(self.p, index=index)
        self.frozen[index] = True

    def thaw(self, index):
        self.manager.thaw(self.p, index=index)
        self.frozen[index] = False

    def reset(self, index):
        self.manager.reset_state(self.p, index=index)
        self.oracle.ages[index] = 0

    def grow(self, count, dim=0):
        shape = [count if d == dim else size for d, size in enumerate(self.p.shape)]
        values = torch.randn(shape, dtype=self.p.dtype, generator=self.generator)
        self.manager.grow(self.p, values, dim=dim)
        self._resize(lambda held, new: torch.cat([held, new], dim), values)

    def prune(self, keep, dim=0):
        self.manager.prune(self.p, keep, dim=dim)
        self._resize(lambda held, _: held.index_select(dim, keep), torch.zeros(()))

    def _resize(self, change, values):
        self.oracle.resize(change, values)

        def follow(held):
            return (
                None if held is None else change(held, torch.zeros_like(values, dtype=held.dtype))
            )

        self.frozen, self._gradient = follow(self.frozen), follow(self._gradient)
        self._touched, self._allowed = follow(self._touched), follow(self._allowed)

    def tensors(self):
        state = self.manager.state.get(self.p, {})
        return {"values": self.p, **{key: state[key] for key in state.keys() - SCALARS}}

    def step(self, **overrides):
        self.manager.param_groups[0].update(overrides)
        self.oracle.options = self.oracle.options | overrides
        step_together([self])

    @contextmanager
    def comparing(self):
        """Around a step of the manager."""
        touched = self._touched & ~self.frozen & (self._allowed is None or self._allowed)
        before = {key: bits(held)[~touched] for key, held in self.tensors().items()}
        yield
        after = self.tensors()
        for key, old in before.items():
            assert torch.equal(bits(after[key])[~touched], old), f"untouched {key} changed"
        self.oracle.step(self._gradient, touched)
        self.oracle.check(self.manager, self.p)
        if self.p.dtype is torch.bfloat16:
            self.oracle.go_on_from(self.tensors())
        self._clear()


def step_together(trials):
    """For those that have one manager."""
    with ExitStack() as stack:
        for trial in trials:
            stack.enter_context(trial.comparing())
        with support.threads(trial.threads), kernels_only(trial.backend != "torch"):
            trial.manager.step()
        trial.manager.zero_grad()
