"""The public verbs: what each promises, and where it is carried out."""

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from optimgr._distributed import engine_for, looking, on_every_rank
from optimgr._native import scaling
from optimgr._native.optimizers import hook_tables
from optimgr._native.tracing import never_compiled
from optimgr._operations import (
    freezing,
    membership,
    regions,
    replacing,
    reporting,
    snapshots,
    surgery,
    syncing,
    targets,
    wrapping,
)
from optimgr._operations.core import Core
from optimgr._operations.placement import GroupRef
from optimgr._operations.reporting import CompactionResult, Stats
from optimgr._operations.resizing import verbs as resizing
from optimgr._operations.snapshots import Snapshot
from optimgr._operations.stepping import clipping, gradients, step
from optimgr._operations.syncing import SyncResult
from optimgr._operations.targets import Target
from optimgr._regions.indexing import Index
from optimgr._registry.groups import Group

if TYPE_CHECKING:  # Checkpoint code loads on first use, which keeps `import optimgr` light.
    from optimgr._operations.checkpoints.fitting import LoadResult

FrozenState = Literal["keep", "drop", "offload"]


class OptimizerManager(Optimizer):
    """An optimizer whose parameters may change while it trains.

    It wraps any optimizer, fresh or mid-training, and is one itself. `param_groups`, `state` and
    `defaults` are the wrapped optimizer's. Every element trains as if it had a stock optimizer of
    its own that is stepped only when it is touched. A refused call raises an `OptimgrError` and
    changes nothing.

    A *target* is a tensor, a module, a `Group`, a string, or an iterable of these. A string is a
    parameter's name, a module's path, a glob or `"group:NAME"`. `None` means all that is managed.

    Args:
        optimizer: The optimizer to wrap. It can have one manager at a time.
        model: Gives parameters their names, and lets the manager find normalisation layers. In
            distributed training it is the DDP or `fully_shard` model, and every rank makes the same
            lifecycle calls.
        schedulers: Schedulers to keep aligned as groups come and go. See `attach`.
        backend: `"auto"` uses tuned kernels where there are any, which agree with torch within
            rounding. `"torch"` always uses the optimizer's own code, and agrees bit for bit.
        track_grads: Learn from autograd hooks which tensors got a gradient, so that `step` and
            `zero_grad` cost nothing for the rest. One assigned by hand then needs `only=`.
        auto_compact: Close holes in packed state in small portions, as lifecycle calls leave them.
    """

    def __init__(
        self,
        optimizer: Optimizer,
        model: nn.Module | None = None,
        *,
        schedulers: LRScheduler | Iterable[LRScheduler] = (),
        backend: Literal["auto", "torch", "numba", "triton"] = "auto",
        track_grads: bool = False,
        auto_compact: bool = True,
    ) -> None:
        # Optimizer.__init__ is left out: it would make global step hooks fire twice.
        vars(self).update(hook_tables("state_dict", "load_state_dict"))
        engine = engine_for(optimizer, model)
        self._core = wrapping.wrap(
            optimizer,
            model,
            schedulers=list(schedulers) if isinstance(schedulers, Iterable) else [schedulers],
            backend=backend,
            track_grads=track_grads,
            auto_compact=auto_compact,
        )
        self._core.run_on(engine)

    @property
    def _current(self) -> Core:
        return surgery.catch_up(self._core)

    # Membership

    @on_every_rank(structural=True)
    def add(self, target: Target, *, group: GroupRef | None = None, **options: Any) -> Group | None:
        """Manage more parameters, with fresh state. Returns their group, or None for no parameters.

        `group` names one to join or create. Without it they join the group that started with the
        same options, else a new one. Options not given are the first group's starting ones. A new
        group joins attached schedulers at their present position, with its `lr` as its base.

        A mapping or `named_parameters()` also gives names. Values, gradients and `requires_grad`
        stay. Adding a managed parameter does nothing, unless that would move it, which raises.
        """
        return membership.add(self._current, target, group, options)

    @on_every_rank(structural=True)
    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """Add a new group as torch does, but check its options and join it to the schedulers."""
        membership.add_param_group(self._current, param_group)

    @on_every_rank(structural=True)
    def remove(self, target: Target) -> None:
        """Forget parameters, with their state, gradients and hooks. Nothing keeps them alive.

        Values and `requires_grad` stay: to stop training a layer that is still in use, freeze it.
        The order of the rest is kept, and a group left empty stays until `remove_group`.
        """
        membership.remove(self._current, target)

    @on_every_rank(structural=True)
    def remove_group(self, group: GroupRef) -> None:
        """Remove a group and its members, even the last. The others keep their schedules."""
        membership.remove_group(self._current, group)

    @on_every_rank(structural=True)
    def replace(
        self,
        old: Target,
        new: Target,
        *,
        keep_state: bool = False,
        survivors: Index = None,
        dim: int = 0,
    ) -> None:
        """Give `new` the group, schedule and frozen status of `old`, which is forgotten.

        Two modules are paired by relative name, anything else by position. Leftovers of `old` are
        removed, and those of `new` join the group of `old`'s first parameter. A weight that is
        tied to another part of the model stays managed. The model is never edited.

        State starts fresh unless `keep_state`, which needs equal shapes. `survivors` lists the
        slices of `old` along `dim` that lead `new`: they keep their state, and the rest are fresh.
        """
        replacing.replace(self._current, old, new, keep_state, survivors, dim)

    @on_every_rank(structural=False)
    def move(self, target: Target, *, group: GroupRef | None = None, **options: Any) -> None:
        """Change the group or the options of the target alone. State and gradients stay.

        Joining an existing group takes its options. Otherwise options not given stay as they
        were, rate and schedule included, so a target that spans unlike groups gets a new group for
        each: `NAME`, `NAME.1`, ...
        """
        membership.move(self._current, target, group, options)

    @on_every_rank(structural=True)
    def sync(self, *, keep_state: bool = False) -> SyncResult:
        """Catch up after the model or `param_groups` was edited by hand, and say what changed.

        Parameters are matched by identity first. A new one under a vanished one's name replaces
        it, fresh unless `keep_state` and the shape is the same. A reshaped one starts fresh. Others
        that are new to the model are added to the first group, and those that left it are removed.
        """
        return syncing.sync(surgery.catch_up(self._core, groups=False), keep_state)

    # Freezing

    @on_every_rank(structural=True)
    def freeze(
        self,
        target: Target,
        *,
        index: Index = None,
        state: FrozenState = "keep",
        hold_stats: bool = True,
    ) -> None:
        """Stop training the target: clear `requires_grad` and any gradient. Groups stay.

        `state` says whether optimizer state is kept, dropped or moved to host memory. With
        `hold_stats`, normalisation layers act as in eval mode until thawed or removed, even after
        `model.train()`. That applies inside a module that the target names, or whose parameters it
        all names by string.

        With `index`, only that region of each tensor stops: its gradient is ignored.
        """
        if index is None:
            freezing.freeze(self._current, target, state, hold_stats)
        else:
            regions.freeze(self._current, target, index, state)

    @on_every_rank(structural=True)
    def freeze_except(
        self,
        target: Target,
        *,
        index: Index = None,
        state: FrozenState = "keep",
        hold_stats: bool = True,
        group: GroupRef | None = None,
        **options: Any,
    ) -> None:
        """`thaw` the target and `freeze` everything else, normalisation layers included.

        With `index`, the target's own tensors are frozen too, but for that region.
        """
        core = self._current
        selection = freezing.thawable(core, target)
        with regions.only_training(core, selection, index):
            freezing.freeze_except(core, selection, state, hold_stats, group, options)

    @on_every_rank(structural=True)
    def thaw(
        self,
        target: "Target | None" = None,
        *,
        index: Index = None,
        group: GroupRef | None = None,
        **options: Any,
    ) -> None:
        """Set `requires_grad`, whoever cleared it, and go on from the state that was kept.

        With a group or options it also does `move`. A parameter that is not managed is added.
        With `index`, only that region thaws, and whatever else was not training stays frozen.
        """
        core = self._current
        if index is None:
            freezing.thaw(core, freezing.thawable(core, target), group, options)
        else:
            regions.thaw(core, freezing.thawable(core, target), index, group, options)

    @on_every_rank(structural=False)
    def reset_state(self, target: "Target | None" = None, *, index: Index = None) -> None:
        """Make state and step counts as newly built. Values, gradients and schedulers stay."""
        if index is None:
            freezing.reset_state(self._current, target)
        else:
            regions.reset_state(self._current, target, index)

    # Regions and sizes

    @never_compiled
    def restrict(self, target: Target, index: Index) -> None:
        """Make the next step touch only this region of these parameters, whatever their gradient.

        It is for code that makes dense gradients; `optimgr.part` avoids them. Calls add up, and
        `step` and `zero_grad` end them.
        """
        core = self._current
        if core.engine is not None:
            core.engine.note_restriction(core)
        regions.restrict(core, target, index)

    @on_every_rank(structural=True)
    def grow(
        self, p: Tensor | str, values: Tensor, *, dim: int = 0, state_from: Index = None
    ) -> None:
        """Append `values` to a parameter along `dim`, in place.

        Old slices keep their state, clocks, frozen status and pending gradient. New ones are fresh,
        or take the state of the slices `state_from`, and a pending step does not touch them. Size
        attributes and running statistics of the layer that owns it follow; a bias does not.
        """
        resizing.grow(self._current, p, values, dim, state_from)

    @on_every_rank(structural=True)
    def prune(self, target: Target, keep: Index, *, dim: int = 0) -> None:
        """Cut parameters down to the slices `keep` along `dim`, a mask or indices, in place.

        Survivors keep their state, clocks, frozen status and pending gradient. Size attributes and
        running statistics of the layers that own them follow; a bias does only when targeted.
        """
        resizing.prune(self._current, target, keep, dim)

    # Snapshots

    @looking
    def snapshot(
        self,
        target: "Target | None" = None,
        *,
        include_state: bool = True,
        device: torch.device | str | None = None,
    ) -> Snapshot:
        """Copy values, state and the buffers of covered modules, to `device` if one is given."""
        return snapshots.take(self._current, target, include_state, device)

    @on_every_rank(structural=False)
    def restore(self, snapshot: Snapshot) -> None:
        """Write a snapshot back in place, frozen or not, as often as you like.

        It clears the gradients of its parameters and, if it includes state, any state made since.
        Those no longer managed are skipped. Groups, freezing and schedulers stay as they are now.
        """
        snapshots.restore(self._current, snapshot)

    # Training

    @never_compiled
    def step(
        self, closure: Callable[[], Any] | None = None, *, only: "Target | None" = None
    ) -> Any:
        """Update what has a gradient and is not frozen. With `only`, look at nothing else."""
        core = self._current
        if core.engine is not None:
            closure = core.engine.begin_step(core, closure)
        return step.step(core, closure, gradients.listed(core, only))

    @never_compiled
    def zero_grad(self, set_to_none: bool = True, *, only: "Target | None" = None) -> None:
        """Clear gradients, as torch does. With `only`, look at nothing else."""
        core = self._current
        gradients.clear(core, set_to_none, gradients.listed(core, only))

    @never_compiled
    def clip_grad_norm_(self, max_norm: float, norm_type: float | str = 2.0) -> Tensor:
        """Scale gradients as torch does, by the norm of exactly what the next step would use.

        That leaves out frozen and restricted regions, and takes in parts and sparse gradients.
        Returns the norm.
        """
        core = self._current
        if core.engine is not None:
            core.engine.before_reading_gradients(core)
        return clipping.clip_grad_norm(core, max_norm, norm_type)

    def attach(self, scheduler: LRScheduler) -> None:
        """Keep one more scheduler aligned. It may be built on the manager or on the optimizer."""
        core = self._current
        core.schedules.attach(scheduler, owners=(core.optimizer, self))

    @never_compiled
    def compact(self, *, max_bytes: int | None = None) -> CompactionResult:
        """Close the holes in state on its own device, moving at most `max_bytes`. No value changes.

        State that someone holds a view of stays where it is, with the rest of its chunk.
        """
        return reporting.compact(self._current, max_bytes)

    # Looking

    def group(self, name_or_position: GroupRef) -> Group:
        """The group with that name or position."""
        return self._current.registry.groups.find(name_or_position).handle

    @property
    def groups(self) -> tuple[Group, ...]:
        """All groups, in the order of `param_groups`."""
        return tuple(record.handle for record in self._current.registry.groups.records)

    def __contains__(self, tensor: object) -> bool:
        """Whether this very tensor is managed, or all that a module or a string stands for."""
        return targets.is_managed(self._current, tensor)

    @looking
    def is_frozen(self, target: Target) -> bool:
        """Whether `freeze` holds for the whole of a tensor, or of every managed one in a target."""
        core = self._current
        slots = targets.managed(core, targets.select(core, target))
        return len(slots) > 0 and bool(np.all(core.registry.frozen_now(slots)))

    @never_compiled
    def stats(self) -> Stats:
        """Counts, state memory, and which backend steps how many tensors and why."""
        return reporting.stats(self._current)

    @looking
    def summary(self) -> str:
        """A table of groups and of the model's parts, which stays short however many there are."""
        return reporting.summary(self._current)

    def __repr__(self) -> str:
        core = self._core
        held = f"{len(core.registry):,} tensors in {len(self.param_groups):,} groups"
        return f"<OptimizerManager of {type(core.optimizer).__name__}: {held}>"

    # Checkpoints

    @looking
    def state_dict(self) -> dict[str, Any]:
        """A copy of state and groups as plain data, with names, shapes, freezing and clocks.

        `torch.load(weights_only=True)` reads it, and a stock optimizer with these groups loads it.
        """
        from optimgr._operations.checkpoints import saving

        return saving.save(self._current, self)

    @on_every_rank(structural=False)
    def load_state_dict(  # type: ignore[override]
        self,
        saved: dict[str, Any] | None = None,
        *,
        strict: bool = True,
        by_position: bool = False,
        state_dict: dict[str, Any] | None = None,
    ) -> "LoadResult":
        """Rebuild membership, groups, freezing and state from a checkpoint, or from a stock one.

        It matches by name, checks shapes, keeps dtypes and copies. Parameter values are not in it.
        Load the schedulers' own state afterwards. With `strict=False` it loads what fits and
        returns what did not. `by_position=True` vouches for the order where names are missing.
        `state_dict` is torch's name for `saved`.
        """
        from optimgr._operations.checkpoints import loading

        saved = state_dict if saved is None else saved
        return loading.load(self._current, self, saved, strict=strict, by_position=by_position)

    @never_compiled
    def unwrap(self, *, force: bool = False) -> Optimizer:
        """Give back the plain optimizer, with ordinary state and none of the manager's hooks.

        Frozen parameters keep `requires_grad` off, but held normalisation layers are released and
        schedulers are no longer aligned. The manager refuses all further calls. Without `force` it
        refuses while step counts differ within a tensor or a region is frozen.
        """
        return wrapping.unwrap(self._current, force)

    # Being an Optimizer. Other attributes are not forwarded: GradScaler would take a fused
    # optimizer's private flags for the manager's, and apply gradients that are still scaled.

    _step_supports_amp_scaling = property(scaling.unscales_by_itself)

    @property
    def param_groups(self) -> list[dict[str, Any]]:
        return self._core.optimizer.param_groups

    @param_groups.setter
    def param_groups(self, groups: list[dict[str, Any]]) -> None:
        self._core.optimizer.param_groups = groups

    @property
    def state(self) -> Any:
        return self._core.optimizer.state

    @state.setter
    def state(self, state: Any) -> None:
        self._core.optimizer.state = state

    @property
    def defaults(self) -> dict[str, Any]:
        return self._core.optimizer.defaults

    @defaults.setter
    def defaults(self, defaults: dict[str, Any]) -> None:
        self._core.optimizer.defaults = defaults

    @property
    def train(self) -> Any:
        """The wrapped optimizer's, if it has modes. Trainers look for this and for `eval`."""
        return self._core.optimizer.train  # type: ignore[attr-defined]

    @property
    def eval(self) -> Any:
        """See `train`."""
        return self._core.optimizer.eval  # type: ignore[attr-defined]

    def register_step_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Run `hook(manager, args, kwargs)` before each step, of the manager or the optimizer."""
        return self._hook(self._current.optimizer.register_step_pre_hook, hook)

    def register_step_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Run `hook(manager, args, kwargs)` after each step, of the manager or the optimizer."""
        return self._hook(self._current.optimizer.register_step_post_hook, hook)

    def _hook(
        self, register: Callable[..., RemovableHandle], hook: Callable[..., Any]
    ) -> RemovableHandle:
        handle = register(lambda _, args, kwargs: hook(self, args, kwargs))
        self._core.handles.append(handle)
        return handle

    def __getstate__(self) -> dict[str, Any]:
        # Not vars(self): a scheduler leaves a `step` there that is bound to this very object.
        return {"_core": self._core}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(hook_tables("state_dict", "load_state_dict"), _core=state["_core"])
        if not self._core.unwrapped and not wrapping.is_managed(self._core.optimizer):
            wrapping.connect(self._core)
            self._core.run_on(engine_for(self._core.optimizer, self._core.model))
