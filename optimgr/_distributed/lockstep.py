"""What every engine does with a call: check it, see that all ranks make it, and follow it up."""

from collections.abc import Callable, Iterator, Mapping
from inspect import BoundArguments
from numbers import Number
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.distributed as dist
from torch import Tensor

from optimgr._distributed.agreement import agree, checksum, digest
from optimgr._errors import OptimgrError
from optimgr._guard import Guard
from optimgr._step.stepper import Closure
from optimgr._table import METADATA_KEY, Group, Tables, model as tree
from optimgr._verbs import targets
from optimgr._verbs.snapshots import Snapshot
from optimgr._verbs.spec import Effect, VerbSpec

T = TypeVar("T")
_TARGETS = ("target", "old", "new", "p", "params")
_CHECKPOINTS = ("saved", "state_dict")


class Call(NamedTuple):
    effect: Effect
    arguments: Mapping[str, Any]
    tensors: list[Tensor]  # All that its targets name.
    modules: list[torch.nn.Module]
    facts: list[str]


def read(tables: Tables, spec: VerbSpec, arguments: dict[str, Any]) -> Call:
    """Iterators among the targets are replaced by lists, so that the verb can read them again."""
    names = {id(t.tensors[slot]): t.fallback_name(slot) for t in tables for slot in t.everything()}
    names |= {id(p): name for name, p in reversed(list(tree.parameters(tables[0].model)))}
    tensors, modules, facts = [], [], []
    for holder, key in _places(arguments):
        if key == "companions":  # What they hold is each rank's own affair.
            continue
        if key not in _TARGETS:
            facts += _facts(key, holder[key])
            continue
        holder[key] = targets.rereadable(holder[key])
        if key == "p" and isinstance(holder[key], Mapping) and arguments.get("values") is None:
            for tensor, values in holder[key].items():
                name = (
                    _name(names.get(id(tensor)), tensor) if isinstance(tensor, Tensor) else tensor
                )
                facts.append(f"{name} with {_facts('values', values)[0]}")
            continue
        try:
            selection = targets.select(tables, holder[key], naming=key in ("new", "params"))
        except OptimgrError as refusal:  # The verb will raise it, once all ranks are known to.
            facts.append(f"{key} refused ({refusal})")
            continue
        tensors += selection.tensors
        modules += [module for module, _ in selection.modules]
        found, given = selection.found.items(), selection.given
        named = [f"{key} {_name(names.get(i) or given.get(i), tensor)}" for i, tensor in found]
        facts += named if spec.ordered else sorted(named)
    return Call(spec.effect, arguments, tensors, modules, facts)


def _places(arguments: dict[str, Any]) -> Iterator[tuple[dict[str, Any], str]]:
    for key, value in list(arguments.items()):
        if key in ("options", "param_group") and isinstance(value, dict):
            yield from ((value, inner) for inner in sorted(value, key=str))
        elif key not in ("self", "snapshot"):
            yield arguments, key


def _name(name: str | None, tensor: Tensor) -> str:
    shape = "no shape" if torch.nn.parameter.is_lazy(tensor) else f"shape {tuple(tensor.shape)}"
    return f"{name!r} of {shape}" if name else f"a new tensor of {shape}"


def _facts(key: str, saved: Any) -> list[str]:
    if key == "values" and isinstance(saved, Tensor):  # Only those of rank 0 count.
        return [f"values of shape {tuple(saved.shape)}"]
    if key in _CHECKPOINTS and isinstance(saved, list | tuple):
        return [fact for each in saved for fact in _facts(key, each)]
    if not (key in _CHECKPOINTS and isinstance(saved, Mapping)):
        return [f"{key}={_spelled(saved)}"]
    # Groups and step counts tell checkpoints apart without a look at all their state.
    groups, state = saved.get("param_groups"), saved.get("state", {})
    if not (isinstance(groups, list | tuple) and isinstance(state, Mapping)):
        return ["a damaged checkpoint"]
    facts = [
        f"{key}={_spelled(value)} in group {position}"
        for position, group in enumerate(groups)
        if isinstance(group, Mapping)
        for key, value in group.items()
        if key != METADATA_KEY
    ]
    facts += [
        f"step={_spelled(entry.get('step'))} for parameter {key}"
        for key, entry in state.items()
        if isinstance(entry, Mapping) and not isinstance(key, Tensor)
    ]
    return sorted(facts)


def _spelled(value: Any) -> str:
    if isinstance(value, Group):
        return repr(value.name)
    if isinstance(value, np.ndarray):
        value = value.tolist()
    if isinstance(value, Tensor):
        if value.numel() <= 8:
            return repr(value.tolist())
        return f"<{value.numel():,} values, checksum {checksum(value)}>"
    if isinstance(value, list | tuple):
        text = f"[{', '.join(map(_spelled, value))}]"
        summary = f"<{len(value):,} items, checksum {digest(text.encode())}>"
        return text if len(text) <= 80 else summary
    if value is None or value is ... or isinstance(value, Number | str | slice | range):
        return repr(value)
    return getattr(value, "__qualname__", type(value).__name__)  # Its repr may hold an address.


class Lockstep:
    """An engine overrides the methods without a body, as far as it has anything to do there."""

    def __init__(self, tables: Tables, groups: "list[dist.ProcessGroup]") -> None:
        self._tables, self._groups = tables, groups
        self._steps = self._calls = 0
        self._taken: WeakKeyDictionary[Snapshot, str] = WeakKeyDictionary()

    def carry_out(self, spec: VerbSpec, method: Callable[..., T], bound: BoundArguments) -> T:
        """Run a verb that every rank calls."""
        if not dist.is_initialized():  # The run is over, and this process goes on alone.
            return method(*bound.args, **bound.kwargs)
        self._prepare()
        call = read(self._tables, spec, bound.arguments)
        facts = [*call.facts, *self._progress()]
        if isinstance(snapshot := bound.arguments.get("snapshot"), Snapshot):
            facts.append(f"{snapshot!r} ({self._taken.get(snapshot, 'by another manager')})")
        for group in self._groups:
            agree(group, f"called {spec.name}()", facts)
        self._check(call)
        result = method(*bound.args, **bound.kwargs)
        self._calls += 1
        if spec.effect >= Effect.REWINDS:
            self._adapt_to(call)
        return result

    def look(self, act: Callable[[], T]) -> T:
        result = act()
        if isinstance(result, Snapshot):
            self._taken[result] = " and ".join([f"{self._calls} calls made", *self._progress()])
        return result

    def begin_step(self, closure: Closure | None, guard: Guard) -> Closure | None:
        """Returns the closure to step with."""

        def checked_closure() -> Any:
            loss = None if closure is None else closure()
            guard.run(True, self.before_update)
            return loss

        self._steps += 1
        if closure is None:
            self.before_update()
        return closure and checked_closure

    def before_update(self) -> None:
        """Once a step has its gradients."""
        self.before_reading_gradients()

    def attach(self) -> None:
        """Once the manager has been built."""

    def note_restriction(self) -> None:
        """Before `restrict`."""

    def before_reading_gradients(self) -> None:
        """Before clipping, and before each update."""

    def _progress(self) -> list[str]:
        """Calls on either side of a step do not have the same effect."""
        return [f"{self._steps} steps taken"]

    def _prepare(self) -> None:
        """Make the model show the parameters that the optimizer has."""

    def _check(self, call: Call) -> None:
        """Refuse a call that cannot be right on this engine."""

    def _adapt_to(self, call: Call) -> None:
        """Bring the engine up to date with a call that may have changed the parameters."""
