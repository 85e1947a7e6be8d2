"""Every kind of schedule, as a function of its groups' bases, and a run that drives one."""

import math
import warnings
from functools import partial

import pytest
import torch
from torch.optim import lr_scheduler as lrs
from torch.optim.swa_utils import SWALR

from optimgr import _schedules
from optimgr._schedules import SCHEDULER_KEYS, Schedules

STEPS = 14


def warm_up(step, *, length):
    return min(1.0, step / length)


class FlooredDecay(lrs.LRScheduler):
    """A third party's formula that is not affine in the base, with a list of its own."""

    def __init__(self, optimizer):
        self.start_lrs = [group["lr"] / 10 for group in optimizer.param_groups]
        self.milestones = [2, 4]
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch < self.milestones[0]:
            return list(self.start_lrs)
        return [max(0.02, base / math.sqrt(self.last_epoch)) for base in self.base_lrs]


class FlooredRecursion(lrs.LRScheduler):
    def get_lr(self):
        return [0.01 + 0.8 * (group["lr"] - 0.01) for group in self.optimizer.param_groups]


class WarmUpThen(lrs.LRScheduler):
    def __init__(self, optimizer, after):
        self.after = after
        super().__init__(optimizer)

    def get_lr(self):
        if self.last_epoch <= 3:
            return [base * self.last_epoch / 3 for base in self.base_lrs]
        self.after.last_epoch = self.last_epoch - 3
        return self.after._get_closed_form_lr()


class MyCosine(lrs.CosineAnnealingLR):
    pass


def cosine(optimizer, length=10):
    return lrs.CosineAnnealingLR(optimizer, length, eta_min=0.01)


def linear(optimizer):
    return lrs.LinearLR(optimizer, 0.1, total_iters=4)


def exponential(optimizer):
    return lrs.ExponentialLR(optimizer, 0.9)


def cyclic(optimizer, bases, **options):
    return lrs.CyclicLR(optimizer, [b / 8 for b in bases], list(bases), 3, **options)


def swa(optimizer, bases):
    return SWALR(optimizer, [b / 4 for b in bases], anneal_epochs=5)


def sequence(optimizer, *schedulers, at=(4,)):
    return lrs.SequentialLR(optimizer, list(schedulers), list(at))


def chain(*schedulers):
    return lrs.ChainedScheduler(schedulers)


CASES = {
    "lambda": lambda o, b: lrs.LambdaLR(o, partial(warm_up, length=5)),
    "multiplicative": lambda o, b: lrs.MultiplicativeLR(o, lambda step: 1 - 0.01 * step),
    "step": lambda o, b: lrs.StepLR(o, 3, 0.5),
    "multi_step": lambda o, b: lrs.MultiStepLR(o, [2, 7], 0.5),
    "constant": lambda o, b: lrs.ConstantLR(o, 0.5, 5),
    "linear": lambda o, b: linear(o),
    "exponential": lambda o, b: exponential(o),
    "polynomial": lambda o, b: lrs.PolynomialLR(o, 9, 2.0),
    "cosine": lambda o, b: lrs.CosineAnnealingLR(o, 7),
    "cosine_floor": lambda o, b: cosine(o, 7),
    "restarts": lambda o, b: lrs.CosineAnnealingWarmRestarts(o, 2, 2, eta_min=0.01),
    "cyclic": lambda o, b: cyclic(o, b, mode="triangular2"),
    "cyclic_plain": lambda o, b: cyclic(o, b, cycle_momentum=False),
    "one_cycle": lambda o, b: lrs.OneCycleLR(o, list(b), 20, div_factor=10),
    "three_phase": lambda o, b: lrs.OneCycleLR(o, list(b), 20, three_phase=True),
    "swa": swa,
    "warm_up_then_cosine": lambda o, b: sequence(o, linear(o), cosine(o)),
    "cosine_then_step": lambda o, b: sequence(o, cosine(o), lrs.StepLR(o, 2)),
    "cosine_then_multiplicative": lambda o, b: sequence(
        o, cosine(o), lrs.MultiplicativeLR(o, lambda step: 0.9)
    ),
    "cosine_then_swa": lambda o, b: sequence(o, cosine(o), swa(o, b)),
    "warm_up_then_restarts": lambda o, b: sequence(
        o, linear(o), lrs.CosineAnnealingWarmRestarts(o, 3, eta_min=0.01)
    ),
    "warm_up_then_cyclic": lambda o, b: sequence(o, linear(o), cyclic(o, b)),
    "chain": lambda o, b: chain(linear(o), exponential(o)),
    "chain_floor": lambda o, b: chain(linear(o), cosine(o), exponential(o)),
    "chain_restarts": lambda o, b: chain(
        lrs.CosineAnnealingWarmRestarts(o, 2, 2, eta_min=0.01), exponential(o)
    ),
    "sequence_in_chain": lambda o, b: chain(sequence(o, linear(o), cosine(o)), exponential(o)),
    "chain_in_sequence": lambda o, b: sequence(o, chain(cosine(o), exponential(o)), linear(o)),
    "sequence_in_sequence": lambda o, b: sequence(
        o, sequence(o, linear(o), cosine(o), at=[3]), exponential(o), at=[9]
    ),
    "several": lambda o, b: [exponential(o), lrs.MultiStepLR(o, [3, 6], 0.5)],
    "several_floor": lambda o, b: [cosine(o), exponential(o)],
    "subclass": lambda o, b: MyCosine(o, 10, eta_min=0.01),
    "third_party_formula": lambda o, b: FlooredDecay(o),
    "third_party_recursion": lambda o, b: FlooredRecursion(o),
    "third_party_nesting": lambda o, b: WarmUpThen(o, cosine(o)),
}

every_case = pytest.mark.parametrize("build", CASES.values(), ids=CASES.keys())


class Run:
    """A stock optimizer and its schedulers. Groups change as the manager would change them."""

    def __init__(self, build, bases, *, kind=torch.optim.SGD, rate=float, attach=True):
        self.rate = rate
        groups = [{"params": [torch.zeros(1)], "lr": rate(base)} for base in bases]
        self.optimizer = kind(groups)
        with warnings.catch_warnings():
            # SequentialLR steps a nested scheduler from its constructor.
            warnings.filterwarnings("ignore", "Detected call of `lr_scheduler.step")
            built = build(self.optimizer, bases)
        self.schedulers = built if isinstance(built, list) else [built]
        self.schedules = Schedules(self.optimizer)
        for scheduler in self.schedulers if attach else ():
            _schedules.attach(scheduler, [self.schedules], None)
        self.optimizer.step()

    def __getstate__(self):
        return vars(self) | {"schedules": self.schedules.to_plain()}

    def __setstate__(self, state):
        vars(self).update(state, schedules=Schedules(state["optimizer"]))
        self.schedules.take_plain(state["schedules"])

    @property
    def groups(self):
        return self.optimizer.param_groups

    def new_group(self, base, **options):
        return {
            **self.optimizer.defaults,
            "params": [torch.zeros(1)],
            "lr": self.rate(base),
            **options,
        }

    def add(self, base, *, like=None, keep_rate=False, **options):
        group = self.new_group(base, **options)
        share = self.schedules.share_for(group, like=like, keep_rate=keep_rate)
        self.groups.append(group)
        self.schedules.admit([share])
        return group

    def remove(self, position):
        self.schedules.retire(position)
        del self.groups[position]

    def step(self, times=1):
        for _ in range(times):
            for scheduler in self.schedulers:
                plateau = isinstance(scheduler, lrs.ReduceLROnPlateau)
                scheduler.step(*[1.0] * plateau)

    def trace(self, steps, positions=None):
        """Rates, momenta and reported rates, now and after each of `steps` more steps."""
        seen = []
        for step in range(steps + 1):
            self.step(min(step, 1))
            reported = self.schedulers[-1].get_last_lr()
            assert len(reported) == len(self.groups)
            for position in range(len(self.groups)) if positions is None else positions:
                group = self.groups[position]
                momenta = group["betas"] if "betas" in group else [group["momentum"]]
                seen += map(float, [group["lr"], reported[position], *momenta])
        return seen


def marks(group):
    return {key: group[key] for key in SCHEDULER_KEYS & group.keys()}


def close(expected, rel=1e-9):
    return pytest.approx(expected, rel=rel, abs=1e-15)
