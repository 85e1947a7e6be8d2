"""The oracle for regions: one stock optimizer for each element, stepped when it is touched."""

import copy

import numpy as np
import torch
from torch import nn, optim

from tests.oracle import assert_same

# Options under which a wrong clock or a zero-filled "reset" changes the result.
OPTIMIZERS = {
    "SGD": (optim.SGD, {"lr": 0.05, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
    "Adam": (optim.Adam, {"lr": 0.05, "weight_decay": 0.1, "amsgrad": True}),
    "AdamW": (optim.AdamW, {"lr": 0.05, "weight_decay": 0.1}),
    "Adagrad": (optim.Adagrad, {"lr": 0.05, "lr_decay": 0.1, "initial_accumulator_value": 0.5}),
    "RMSprop": (optim.RMSprop, {"lr": 0.01, "momentum": 0.5, "centered": True}),
    "Adamax": (optim.Adamax, {"lr": 0.05}),
    "NAdam": (optim.NAdam, {"lr": 0.05}),
    "RAdam": (optim.RAdam, {"lr": 0.05}),
    "Adadelta": (optim.Adadelta, {"lr": 1.0}),
    "Rprop": (optim.Rprop, {"lr": 0.05}),
    "ASGD": (optim.ASGD, {"lr": 0.05, "lambd": 0.1, "t0": 1}),
}
SCALARS = ("step", "mu_product", "eta", "mu")


class Element:
    def __init__(self, value, cls, options):
        self.cls, self.options = cls, options
        self.param = nn.Parameter(value.detach().clone().reshape(1))
        self.optimizer = None

    @property
    def state(self):
        return self.optimizer.state.get(self.param, {}) if self.optimizer else {}

    def step(self, gradient, overrides):
        self.optimizer = self.optimizer or self.cls([self.param], **self.options)
        self.optimizer.param_groups[0].update(overrides)
        self.param.grad = gradient.reshape(1).clone()
        self.optimizer.step()

    def reset(self):
        self.optimizer = None


class Elementwise:
    """The twin of one parameter. `elements` is an object array of its shape."""

    def __init__(self, param, cls, options):
        self.cls, self.options, self.dtype = cls, options, param.dtype
        self.elements = self._elements_of(param)

    def _elements_of(self, values):
        elements = np.empty(values.numel(), object)
        elements[:] = [Element(value, self.cls, self.options) for value in values.cpu().flatten()]
        return elements.reshape(values.shape)

    def mask(self, index):
        mask = torch.zeros(self.elements.shape, dtype=torch.bool)
        mask[index] = True
        return mask

    def _picked(self, mask):
        return self.elements.reshape(-1)[mask.flatten().numpy()]

    @property
    def values(self):
        values = [element.param.detach() for element in self.elements.flat]
        return torch.cat([torch.zeros(0, dtype=self.dtype), *values]).view(self.elements.shape)

    def step(self, gradient, touched, **overrides):
        for element, value in zip(self._picked(touched), gradient[touched].flatten(), strict=True):
            element.step(value, overrides)

    def reset(self, mask):
        for element in self._picked(mask):
            element.reset()

    def grow(self, values, dim=0, state_from=None):
        new = self._elements_of(values)
        if state_from is not None:
            parents = self.elements.take(state_from, dim)
            for child, parent, value in zip(new.flat, parents.flat, values.flatten(), strict=True):
                vars(child).update(vars(copy.deepcopy(parent)))
                child.param.data.fill_(value)
        self.elements = np.concatenate([self.elements, new], dim)

    def prune(self, keep, dim=0):
        self.elements = self.elements.take([int(each) for each in keep], dim)

    def check(self, manager, param, *, exact=False):
        """Values, state where an element has any, and the step count that the manager shows."""
        assert_same(param.cpu(), self.values, exact=exact)
        state = manager.state.get(param, {})
        states = [element.state for element in self.elements.flat]
        started = torch.tensor([bool(each) for each in states], dtype=torch.bool)
        for key in {key for each in states for key in each} - set(SCALARS):
            expected = torch.cat([each[key] for each in states if each])
            assert_same(state[key].cpu().to_dense().flatten()[started], expected, exact=exact)
        counts = [int(each.get("step", bool(each))) for each in states]
        assert manager.step_counts(param).expand(param.shape).flatten().tolist() == counts
        steps = [float(each["step"]) for each in states if "step" in each]
        if states:
            assert float(state.get("step", 0)) == max(steps, default=0)
