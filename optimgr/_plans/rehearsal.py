"""Checking a whole plan by running it on blank managers, with the verbs' own refusals.

Those have the same names, shapes, groups and options, but no values or state. They share nothing
that a verb writes to, and run none of the user's code: a model or an optimizer of the user's own
may be too large to copy, or reach back to the original.
"""

from collections.abc import Callable, Sequence
from functools import cache

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer

from optimgr._errors import OptimgrError
from optimgr._manager import OptimizerManager
from optimgr._native.modules import bare_module, children, own_parameters, peel
from optimgr._optimizers.known import register_optimizer
from optimgr._plans import insides
from optimgr._plans.entries import CLOCKS, Entry
from optimgr._plans.plan import Now
from optimgr._table import ParamTable, options as opts


def rehearse(
    entries: list[Entry],
    managers: Sequence[OptimizerManager],
    now: Now,
    steps_per_epoch: int | None,
    build: Callable[..., OptimizerManager] = OptimizerManager,
) -> None:
    """Raise what `entries` would raise when they fall due. Nothing real changes.

    `build` makes the blank managers, where the real ones have verbs of their own.
    """
    if not entries:
        return
    copies = list(map(_Copier(build).manager, managers))
    queues = _queues(entries, now, steps_per_epoch)
    while queues := sorted(filter(None, queues), key=lambda queue: queue[0].position):
        _advance_one(queues, copies)


def _advance_one(queues: list[list[Entry]], managers: Sequence[OptimizerManager]) -> None:
    """Run the first head that can run. A refused one changes nothing, so it can wait its turn."""
    refusals = []
    for queue in queues:
        try:
            queue[0].run(managers)
        except OptimgrError as refusal:
            refusals.append(refusal)
        else:
            del queue[0]
            return
    raise refusals[0]


def _queues(entries: Sequence[Entry], now: Now, length: int | None) -> list[list[Entry]]:
    """Entries in running order: one queue, or one per clock if the clocks cannot be compared."""
    # A run that is resumed with another batch size has had epochs of another length.
    if length is None or not 0 <= now["step"] - now["epoch"] * length <= length:
        ordered = sorted(entries, key=lambda entry: max(entry.time, now[entry.clock]))
        return [[entry for entry in ordered if entry.clock == clock] for clock in CLOCKS]
    steps = {"epoch": length, "step": 1}
    return [sorted(entries, key=lambda entry: max(entry.time * steps[entry.clock], now["step"]))]


class _Copier:
    """Copies each tensor and module once, so that what is shared stays shared."""

    def __init__(self, build: Callable[..., OptimizerManager]) -> None:
        self._build = build
        self._tensors: dict[Tensor, nn.Parameter] = {}
        self._modules: dict[nn.Module, nn.Module] = {}

    def manager(self, source: OptimizerManager) -> OptimizerManager:
        source.stats()  # Which catches up with edits by hand.
        team = source._team
        model = None if team.model is None else self._module(team.model)
        blanks = {table.key: self._optimizer(table) for table in team.tables}
        wrapped = blanks if isinstance(team.tables[0].key, str) else list(blanks.values())
        manager = self._build(blanks.get(None, wrapped), model, backend="torch")
        insides.go_alone(manager)  # It never trains.
        for table, copy in zip(team.tables, manager._team.tables, strict=True):
            self._name_alike(table, copy)
        return manager

    def _name_alike(self, table: ParamTable, copy: ParamTable) -> None:
        copy.groups.labels_issued = table.groups.labels_issued
        for record, twin in zip(table.groups.records, copy.groups.records, strict=True):
            twin.label, twin.start = record.name, dict(opts.starting_options(table, record))
        for slot, name in table.names.given.items():
            if slot == table.slot_of(tensor := table.tensors[slot]):
                copy.rename(copy.slot_of(self._tensors[tensor]), name)

    def _optimizer(self, table: ParamTable) -> Optimizer:
        cls, rule, defaults = type(table.optimizer), table.rule, table.optimizer.defaults
        if not rule.stock:
            cls = _namesake(cls.__name__, rule.elementwise, rule.couples_tensors)
        optimizer = cls.__new__(cls)
        Optimizer.__init__(optimizer, [{"params": []}], dict(defaults))
        optimizer.param_groups = [
            opts.own_options(defaults, group) | {"params": list(map(self._tensor, group["params"]))}
            for group in table.optimizer.param_groups
        ]
        return optimizer

    def _module(self, module: nn.Module) -> nn.Module:
        if (module := peel(module)) not in self._modules:
            tensors: dict[str, nn.Parameter | None] = {}
            inside: dict[str, nn.Module | None] = {}
            self._modules[module] = bare_module(tensors, inside)
            computed = (name for name, held in vars(module).items() if isinstance(held, Tensor))
            vars(self._modules[module]).update(dict.fromkeys(computed))  # They show a rewriting.
            for name, tensor in own_parameters(module).items():
                tensors[name] = None if tensor is None else self._tensor(tensor)
            for name, child in children(module).items():
                inside[name] = None if child is None else self._module(child)
        return self._modules[module]

    def _tensor(self, tensor: Tensor) -> nn.Parameter:
        if tensor not in self._tensors:
            shape = (1, 1) if nn.parameter.is_lazy(tensor) else tensor.shape
            one_value = torch.empty((), dtype=tensor.dtype, device="cpu")
            self._tensors[tensor] = nn.Parameter(one_value.expand(shape), tensor.requires_grad)
        return self._tensors[tensor]


@cache
def _namesake(name: str, elementwise: bool, couples_tensors: bool) -> type[Optimizer]:
    """A class with the name and the restrictions of a third party's, and none of its code."""
    namesake = type(name, (LBFGS if couples_tensors else Optimizer,), {})
    if elementwise:
        register_optimizer(namesake, elementwise=True)
    return namesake
