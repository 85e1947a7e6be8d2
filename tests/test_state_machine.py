"""Random sequences of all verbs, against one stock optimizer for every element.

OPTIMGR_EXAMPLES sets how many sequences each optimizer gets, and draws new ones on every run.
"""

import copy
import io
import itertools
import os
from functools import partial

import attrs
import pytest
import torch
from hypothesis import HealthCheck, Phase, settings, strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)
from torch import nn

from optimgr import OptimgrError, OptimizerManager, part
from optimgr._arena import ledger
from tests.invariants import violations
from tests.kernels.only import kernels_only
from tests.moments import Other, interrupt, run_with
from tests.oracle import assert_same
from tests.regions.elementwise import OPTIMIZERS, Elementwise

DECAY = 0.875
SHAPES = [(3, 2), (4,), (2, 2, 2), (), (0, 2), (1, 3)]
FACTORS = st.sampled_from([1.0, 0.5, 0.25])
GROUPS = st.sampled_from([None, "a", "b"])
LOOKS = [
    OptimizerManager.stats,
    OptimizerManager.state_dict,
    OptimizerManager.snapshot,
    lambda manager: [dict(entry) for entry in list(manager.state.values())],
]


@attrs.define
class Twin:
    """What should hold for one parameter. The masks have its shape."""

    oracle: Elementwise
    base: float
    frozen_cells: torch.Tensor
    frozen: bool = False
    gradient: torch.Tensor | None = None
    touched: torch.Tensor | None = None
    allowed: torch.Tensor | None = None
    allowed_for_gradient: bool = False  # If not, for the next one.

    def forget_outdated_restriction(self):
        if self.gradient is None and self.allowed_for_gradient:
            self.allowed, self.allowed_for_gradient = None, False

    def resize(self, change):
        self.allowed_for_gradient |= self.gradient is not None
        for name in "frozen_cells", "gradient", "touched", "allowed":
            if (held := getattr(self, name)) is not None:
                setattr(self, name, change(held))


@st.composite
def indices(draw, shape):
    """Something that picks at least one element."""
    index = []
    for size in shape[: draw(st.integers(0, len(shape)))]:
        position = st.integers(-size, size - 1)
        window = st.builds(slice, st.integers(0, size - 1), st.none(), st.integers(1, 2))
        listed = not any(isinstance(item, list) for item in index)
        lists = st.lists(position, min_size=1, max_size=3) if listed else st.nothing()
        index.append(draw(st.one_of(window, lists, position, st.just(slice(None)))))
    return tuple(index)


has_params = precondition(lambda self: self.twins)


class Training(RuleBasedStateMachine):
    def __init__(self, name, backend, device="cpu"):
        super().__init__()
        self.cls, self.options = OPTIMIZERS[name]
        self.backend, self.generator = backend, torch.Generator().manual_seed(0)
        self.dtype = torch.float64 if device == "cpu" else torch.float32
        self.device = device  # Of the model. The oracle stays on the CPU.
        self.model, self.twins, self.names = nn.ParameterDict(), {}, itertools.count()
        self.epoch, self.saved, self.views, self.disturbance = 0, None, [], None

    def random(self, shape):
        """Eighths, which add exactly in any order."""
        return torch.randint(1, 17, shape, generator=self.generator).to(self.dtype) / 8 - 1.0625

    def twin_of(self, param, base):
        oracle = Elementwise(param, self.cls, self.options)
        return Twin(oracle, base, torch.zeros(param.shape, dtype=torch.bool))

    def create(self, shape, base):
        name = f"p{next(self.names)}"
        self.model[name] = nn.Parameter(self.random(shape).to(self.device))
        self.twins[name] = self.twin_of(self.model[name], base)
        return name

    def wrap(self, params):
        optimizer = self.cls(params, **self.options)
        self.scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, DECAY)
        self.manager = OptimizerManager(
            optimizer, self.model, schedulers=[self.scheduler], backend=self.backend, **self.flags
        )

    def one(self, data, *, with_elements=False):
        """A name, its parameter, its twin, and an index into it or None."""
        name = data.draw(st.sampled_from(sorted(self.twins)))
        param = self.model[name]
        indexed = param.numel() and (with_elements or data.draw(st.booleans()))
        return name, param, self.twins[name], data.draw(indices(param.shape)) if indexed else None

    def some(self, data):
        return data.draw(st.lists(st.sampled_from(sorted(self.twins)), unique=True, min_size=1))

    def group_of(self, name):
        param = self.model[name]
        (group,) = (g for g in self.manager.groups if any(p is param for p in g.params))
        return group

    def destination(self, group, factor):
        """Keywords for a verb, and the base rate that they lead to."""
        if group in [each.name for each in self.manager.groups]:
            return {"group": group}, self.manager.group(group).options["initial_lr"]
        return {"group": group, "lr": factor * self.options["lr"]}, factor * self.options["lr"]

    def set_frozen(self, name, frozen):
        twin = self.twins[name]
        twin.frozen = frozen
        if frozen:
            twin.gradient = twin.touched = None
        else:
            twin.frozen_cells = torch.zeros_like(twin.frozen_cells)

    @initialize(track_grads=st.booleans(), auto_compact=st.booleans())
    def start(self, **flags):
        self.flags = flags
        for shape in SHAPES[:3]:
            self.create(shape, self.options["lr"])
        self.wrap(self.model.parameters())

    # Membership

    @rule(shape=st.sampled_from(SHAPES), group=GROUPS, factor=FACTORS)
    def add(self, shape, group, factor):
        keywords, base = self.destination(group, factor)
        self.disturbed("add", self.create(shape, base), **keywords)

    @has_params
    @rule(data=st.data(), how=st.sampled_from(["remove", "remove", "sync", "remove_group"]))
    def remove(self, data, how):
        name, *_ = self.one(data)
        group = self.group_of(name)
        leaving = [n for n in self.twins if self.group_of(n) is group]
        if how != "sync":
            self.disturbed(how, name if how == "remove" else group)
        for each in leaving if how == "remove_group" else [name]:
            del self.model[each], self.twins[each]
        assert self.manager.sync().removed == ((name,) if how == "sync" else ())

    @has_params
    @rule(data=st.data(), group=GROUPS, factor=FACTORS)
    def move(self, data, group, factor):
        names, (keywords, base) = self.some(data), self.destination(group, factor)
        self.disturbed("move", names, **keywords)
        for name in names:
            self.twins[name].base = base

    @has_params
    @rule(data=st.data(), keep_state=st.booleans(), by_hand=st.booleans())
    def replace(self, data, keep_state, by_hand):
        name, old, twin, _ = self.one(data)
        self.model[name] = new = nn.Parameter(old.detach().clone())
        if by_hand:
            assert self.manager.sync(keep_state=keep_state).replaced == (name,)
        else:
            self.disturbed("replace", old, new, keep_state=keep_state)
        twin.gradient = twin.touched = twin.allowed = None
        if not keep_state:
            twin.oracle.reset(twin.oracle.mask(...))

    # Freezing

    @has_params
    @rule(data=st.data(), state=st.sampled_from(["keep", "drop", "offload"]))
    def freeze(self, data, state):
        name, _, twin, index = self.one(data)
        index = None if state == "offload" else index
        self.disturbed("freeze", name, index=index, state=state)
        mask = twin.oracle.mask(... if index is None else index)
        if state == "drop":
            twin.oracle.reset(mask)
        if index is None:
            self.set_frozen(name, True)
        else:
            twin.frozen_cells = twin.frozen_cells | mask

    @has_params
    @rule(data=st.data())
    def freeze_except(self, data):
        names = self.some(data)
        self.disturbed("freeze_except", names)
        for name in self.twins:
            self.set_frozen(name, name not in names)

    @has_params
    @rule(data=st.data())
    def thaw(self, data):
        name, _, twin, index = self.one(data)
        self.disturbed("thaw", name, index=index)
        before = twin.frozen_cells | twin.frozen
        self.set_frozen(name, False)
        if index is not None:
            twin.frozen_cells = before & ~twin.oracle.mask(index)

    @has_params
    @rule(data=st.data())
    def reset_state(self, data):
        name, _, twin, index = self.one(data)
        self.disturbed("reset_state", name, index=index)
        twin.oracle.reset(twin.oracle.mask(... if index is None else index))

    # Resizing

    @has_params
    @rule(
        data=st.data(),
        how=st.sampled_from(["grow", "inherit", "prune", "survivors"]),
        cheap=st.booleans(),
    )
    def resize(self, data, how, cheap):
        name, param, twin, _ = self.one(data)
        if not param.ndim:
            return
        dim = data.draw(st.integers(0, param.ndim - 1))
        size = param.size(dim)
        picks = (
            data.draw(st.lists(st.integers(0, size - 1), max_size=2, unique=True)) if size else []
        )
        parents, keep = picks if how == "inherit" else None, picks
        if cheap and how == "prune":  # Survivors from the end fill the holes.
            tail = iter(sorted(each for each in keep if each >= len(keep)))
            picks = [place if place in keep else next(tail) for place in range(len(keep))]
        new = self.random((*param.shape[:dim], len(parents or "a"), *param.shape[dim + 1 :]))
        if how in ("prune", "survivors"):
            twin.oracle.prune(picks, dim)
            twin.resize(lambda held: held.index_select(dim, torch.tensor(picks, dtype=torch.long)))
        if how != "prune":
            twin.oracle.grow(new, dim, parents or None)
            twin.resize(
                lambda held: torch.cat([held, torch.zeros_like(new, dtype=held.dtype)], dim)
            )
        if how == "prune":
            self.disturbed("prune", name, keep, dim=dim, keep_order=not cheap)
        elif how == "survivors":
            self.model[name] = nn.Parameter(twin.oracle.values.to(self.device))
            self.disturbed("replace", param, self.model[name], survivors=picks, dim=dim)
            twin.gradient = twin.touched = twin.allowed = None
        else:
            self.disturbed(
                "grow",
                name,
                new.to(self.device),
                dim=dim,
                state_from=parents or None,
                reserve=cheap,
            )

    # Training

    @has_params
    @rule(data=st.data())
    def backward(self, data):
        _, param, twin, index = self.one(data)
        self.accumulate(param, twin, index)

    def accumulate(self, param, twin, index):
        if twin.frozen:
            return
        stand_in, picked = (
            param.detach().to("cpu", copy=True).requires_grad_(),
            ... if index is None else index,
        )
        weights = self.random(stand_in[picked].shape)
        stand_in[picked].backward(weights)
        (param if index is None else part(param)[index]).backward(
            weights.to(self.device, copy=True)
        )
        twin.forget_outdated_restriction()
        touched = twin.oracle.mask(... if type(param.grad) is torch.Tensor else picked)
        twin.gradient = stand_in.grad + (0 if twin.gradient is None else twin.gradient)
        twin.touched = touched if twin.touched is None else twin.touched | touched

    @has_params
    @rule(data=st.data())
    def restrict(self, data):
        name, _, twin, index = self.one(data, with_elements=True)
        if index is not None:
            self.disturbed("restrict", name, index)
            twin.forget_outdated_restriction()
            twin.allowed_for_gradient = twin.gradient is not None
            twin.allowed = twin.oracle.mask(index) | (
                False if twin.allowed is None else twin.allowed
            )

    @has_params
    @rule(data=st.data(), partial=st.booleans())
    def step(self, data, partial):
        self.apply(self.some(data) if partial else None)

    def apply(self, only):
        before = {name: param.detach().clone() for name, param in self.model.items()}
        with kernels_only(self.backend != "torch"):
            self.disturbed("step", only=only)
        for name, twin in self.twins.items():
            touched = torch.zeros_like(twin.frozen_cells)
            if only is None or name in only:
                if twin.gradient is not None:
                    touched = twin.touched & ~twin.frozen_cells
                    touched &= True if twin.allowed is None else twin.allowed
                    twin.oracle.step(twin.gradient, touched, lr=self.group_of(name).options["lr"])
                twin.allowed = None
            assert torch.equal(self.model[name][~touched], before[name][~touched])

    @rule()
    def zero_grad(self):
        self.manager.zero_grad()
        for twin in self.twins.values():
            twin.gradient = twin.touched = twin.allowed = None

    @rule(data=st.data(), in_parts=st.booleans())
    def iterate(self, data, in_parts):
        for name, twin in self.twins.items():
            param = self.model[name]
            index = data.draw(indices(param.shape)) if in_parts and param.numel() else None
            self.accumulate(param, twin, index)
        self.apply(None)
        self.zero_grad()
        self.scheduler.step()
        self.epoch += 1

    # Copies and memory

    @has_params
    @rule(data=st.data())
    def snapshot(self, data):
        names = self.some(data)
        oracles = {n: (self.model[n], copy.deepcopy(self.twins[n].oracle)) for n in names}
        self.saved = self.manager.snapshot(names), oracles

    @precondition(lambda self: self.saved)
    @rule()
    def restore(self):
        snapshot, oracles = self.saved
        kept = {n: oracle for n, (p, oracle) in oracles.items() if self.model.get(n) is p}
        if not kept or any(self.model[n].shape != o.elements.shape for n, o in kept.items()):
            with pytest.raises(OptimgrError):
                self.manager.restore(snapshot)
            return
        self.disturbed("restore", snapshot)
        for name, oracle in kept.items():
            twin = self.twins[name]
            twin.oracle, twin.gradient, twin.touched = copy.deepcopy(oracle), None, None

    @has_params
    @rule()
    def save_build_afresh_and_load(self):
        self.zero_grad()
        torch.save((self.manager.state_dict(), self.scheduler.state_dict()), file := io.BytesIO())
        manager_state, scheduler_state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        fresh = [(name, nn.Parameter(p.detach().clone())) for name, p in self.model.items()]
        self.model, self.saved = nn.ParameterDict(fresh[::-1]), None
        self.wrap([fresh[0][1]])
        self.disturbed("load_state_dict", manager_state)
        self.scheduler.load_state_dict(scheduler_state)

    @rule(max_bytes=st.sampled_from([None, None, 100]), shrink=st.booleans())
    def compact(self, max_bytes, shrink):
        moved = self.manager.compact(max_bytes=max_bytes, shrink=shrink).moved_bytes
        assert max_bytes is None or moved <= max_bytes

    @has_params
    @rule(data=st.data(), hold=st.booleans())
    def look(self, data, hold):
        _, param, twin, _ = self.one(data)
        twin.oracle.check(self.manager, param)
        frozen = self.manager.frozen_mask(param).cpu().expand(param.shape)
        assert torch.equal(frozen, twin.frozen_cells | twin.frozen)
        self.views = [*self.views, *self.manager.state.get(param, {}).values()] if hold else []

    # Disturbances, which strike inside the next call of a verb

    @rule(moment=st.integers(40, 250))
    def press_ctrl_c(self, moment):
        """A call that has begun is whole, so the oracle goes on as if nothing had happened."""
        self.disturbance = lambda call: interrupt(call, moment)

    @rule(moment=st.integers(1, 250), look=st.sampled_from(LOOKS))
    def read_from_a_thread(self, moment, look):
        def disturb(call):
            other = Other(lambda: look(self.manager))
            run_with(call, moment, other.cut_in)
            other.finish()

        self.disturbance = disturb

    def disturbed(self, verb, *args, **kwargs):
        disturb, self.disturbance = self.disturbance, None
        call = partial(getattr(self.manager, verb), *args, **kwargs)
        disturb(call) if disturb else call()

    @invariant()
    def the_table_is_sound(self):
        assert not violations(self.manager)

    @invariant()
    def values_freezing_and_rates_agree(self):
        assert sum(len(group.params) for group in self.manager.groups) == len(self.twins)
        for name, twin in self.twins.items():
            assert_same(self.model[name].cpu(), twin.oracle.values)
            assert self.manager.is_frozen(name) == twin.frozen != self.model[name].requires_grad
            expected = twin.base * DECAY**self.epoch
            assert self.group_of(name).options["lr"] == pytest.approx(expected, rel=1e-12)

    def teardown(self):
        for name, twin in self.twins.items():
            twin.oracle.check(self.manager, self.model[name])


def run(machine, monkeypatch, *, share=1):
    # Tiny chunks, so that holes, sweeps, compaction and large tensors all occur.
    monkeypatch.setattr(ledger, "CHUNK_BYTES", 512)
    monkeypatch.setattr(ledger, "LARGEST_BLOCK", 160)
    monkeypatch.setattr(ledger, "_TOLERATED_BYTES", 0)
    examples = os.environ.get("OPTIMGR_EXAMPLES")
    run_state_machine_as_test(
        machine,
        settings=settings(
            max_examples=int(int(examples or 12) * share),
            stateful_step_count=40,
            derandomize=examples is None,
            database=None,
            phases=list(Phase) if examples else [Phase.generate],  # Shrinking takes minutes.
            deadline=None,
            suppress_health_check=list(HealthCheck),
        ),
    )


@pytest.mark.parametrize("backend", ["torch", "numba"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_any_sequence_of_verbs(name, backend, monkeypatch):
    run(lambda: Training(name, backend), monkeypatch)
