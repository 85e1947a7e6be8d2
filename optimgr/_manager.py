"""The public verbs: what each promises, and where it is carried out."""

import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler
from torch.utils.hooks import RemovableHandle

from optimgr._columns import collector_paused
from optimgr._distributed.ranks import engine_for
from optimgr._edit import Edit
from optimgr._errors import InvalidTypeError
from optimgr._formats import MANAGER
from optimgr._kernels.routing import Backends
from optimgr._native import optimizers
from optimgr._native.optimizers import STEPPED, OwnHook, hook_tables
from optimgr._regions import Index
from optimgr._results import (
    CompactionResult,
    LoadResult,
    PruneResult,
    Stats,
    SurgeryResult,
    SyncResult,
)
from optimgr._schedules import attach, layers
from optimgr._step import gradients
from optimgr._table import Group, groups, keyed
from optimgr._team import Team, Wrapped, optimizers_in, stepping, views
from optimgr._verbs import (
    freezing,
    membership,
    regions,
    replacing,
    reporting,
    resizing,
    snapshots,
    syncing,
    targets,
)
from optimgr._verbs.freezing import Freezing
from optimgr._verbs.placement import GroupRef
from optimgr._verbs.requests import OptimizerRef, Request, position_of
from optimgr._verbs.snapshots import Snapshot
from optimgr._verbs.spec import Effect, local, verb
from optimgr._verbs.targets import Target
from optimgr._wiring import is_managed

FrozenState = Literal["keep", "drop", "offload"]


def _shared(name: str) -> Any:
    """An attribute of what is wrapped. Another thread reads it between calls."""

    def read(manager: "OptimizerManager") -> Any:
        with nullcontext() if torch.compiler.is_compiling() else manager._guard.lock:
            return views.read(manager._team.tables, name)

    return property(read, lambda manager, value: views.write(manager._team.tables, name, value))


class OptimizerManager(Optimizer):
    """An optimizer whose parameters may change while it trains.

    It wraps any optimizer, fresh or mid-training, and is one itself. `param_groups`, `state` and
    `defaults` are the wrapped optimizer's. Every element trains as if it had a stock optimizer of
    its own that is stepped only when it is touched. A refused call raises an `OptimgrError` and
    changes nothing.

    A *target* is a tensor, a module, a `Group`, a string, or an iterable of these. A string is a
    parameter's name, a module's path, a glob or `"group:NAME"`. `None` means all that is managed.

    Args:
        optimizer: The optimizer to wrap, or several in a list or in a dict by name, which then act
            as one. Each can have one manager at a time.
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

    __module__ = "optimgr"

    def __init__(
        self,
        optimizer: Wrapped,
        model: nn.Module | None = None,
        *,
        schedulers: LRScheduler | Iterable[LRScheduler] = (),
        backend: Literal["auto", "torch", "numba", "triton"] = "auto",
        track_grads: bool = False,
        auto_compact: bool = True,
    ) -> None:
        if model is not None and not isinstance(model, nn.Module):
            raise InvalidTypeError(f"model must be an nn.Module, not {type(model).__name__}.")
        (team := Team(optimizer, model, track_grads=track_grads)).check_free()
        backends = [Backends(backend, table.rule) for table in team.tables]
        engine, among = engine_for(team.tables, model), [table.schedules for table in team.tables]
        for scheduler in list(schedulers) if isinstance(schedulers, Iterable) else [schedulers]:
            attach(scheduler, among, None)

        @collector_paused()
        def take_over() -> None:
            team.take_over(backends, auto_compact)
            self._lead(team, optimizer)
            for store in team.stores:
                store.pack(store.table.everything(), even_if_observed=True)
            team.ranks.run_on(engine)

        try:
            team.guard.run(True, take_over)
        except BaseException:
            team.give_up()
            raise

    # Membership

    @verb(Effect.ADMITS, ordered=True, in_plans=True)
    def add(
        self,
        target: Target,
        *,
        group: GroupRef | None = None,
        optimizer: OptimizerRef | None = None,
        warmup: int | None = None,
        **options: Any,
    ) -> Group | None:
        """Manage more parameters, with fresh state. Returns their group, or None for no parameters.

        `group` names one to join or create. Without it they join the group that started with the
        same options, else a new one. Options not given are the first group's starting ones. A new
        group joins attached schedulers at their present position, with its `lr` as its base.

        A mapping or `named_parameters()` also gives names. Values, gradients and `requires_grad`
        stay. Adding a managed parameter does nothing, unless that would move it, which raises.

        Among several optimizers, `optimizer` or a group that exists says which takes them. With
        `warmup=n`, each moves `k / n` as far as it otherwise would in the k-th of its next steps.
        """
        return self._team.edit(membership.add, target, Request(group, optimizer, options, warmup))

    @verb(Effect.ADMITS, ordered=True, in_plans=False)
    def add_param_group(
        self, param_group: dict[str, Any], *, optimizer: OptimizerRef | None = None
    ) -> None:
        """Add a new group as torch does, but check its options and join it to the schedulers."""
        self._team.edit(membership.add_param_group, param_group, optimizer)

    @verb(Effect.LIMITS, ordered=False, in_plans=True)
    def remove(self, target: Target) -> None:
        """Forget parameters, with their state, gradients and hooks. Nothing keeps them alive.

        Values and `requires_grad` stay: to stop training a layer that is still in use, freeze it.
        The order of the rest is kept, and a group left empty stays until `remove_group`.
        """
        self._team.edit(membership.remove, target)

    @verb(Effect.LIMITS, ordered=False, in_plans=False)
    def remove_group(self, group: GroupRef) -> None:
        """Remove a group and its members, even the last. The others keep their schedules."""
        self._team.edit(membership.remove_group, group)

    @verb(Effect.ADMITS, ordered=True, in_plans=False)
    def replace(
        self,
        old: Target,
        new: Target,
        *,
        keep_state: bool = False,
        survivors: Index = None,
        dim: int = 0,
        warmup: int | None = None,
    ) -> None:
        """Give `new` the group, schedule and frozen status of `old`, which is forgotten.

        Two modules are paired by relative name, anything else by position. Leftovers of `old` are
        removed, and those of `new` join the group of `old`'s first parameter. A weight that is
        tied to another part of the model stays managed. The model is never edited.

        State starts fresh unless `keep_state`, which needs equal shapes. `survivors` lists the
        slices of `old` along `dim` that lead `new`: they keep their state, and the rest are fresh.
        For `warmup`, see `add`.
        """
        how = replacing.Replacing(keep_state, survivors, dim, warmup)
        self._team.edit(replacing.replace, old, new, how)

    @verb(Effect.STATE, ordered=True, in_plans=True)
    def move(
        self,
        target: Target,
        *,
        group: GroupRef | None = None,
        optimizer: OptimizerRef | None = None,
        **options: Any,
    ) -> None:
        """Change the group or the options of the target alone. State and gradients stay.

        Joining an existing group takes its options. Otherwise options not given stay as they
        were, rate and schedule included, so a target that spans unlike groups gets a new group for
        each: `NAME`, `NAME.1`, ... What moves to another `optimizer` starts fresh.
        """
        self._team.edit(membership.move, target, Request(group, optimizer, options))

    @verb(Effect.SYNCS, ordered=False, in_plans=False)
    def sync(
        self, *, keep_state: bool = False, optimizer: OptimizerRef | None = None
    ) -> SyncResult:
        """Catch up after the model or `param_groups` was edited by hand, and say what changed.

        Parameters are matched by identity first. A new one under a vanished one's name replaces
        it, fresh unless `keep_state` and the shape is the same. A reshaped one starts fresh. Others
        that are new to the model are added to the first group, and those that left it are removed.
        Among several optimizers, new ones go to `optimizer`, or stay unmanaged with a warning.
        """
        return self._team.edit(syncing.sync, keep_state, optimizer)

    @local(Effect.LOCAL)
    def surgery(
        self, *, optimizer: OptimizerRef | None = None
    ) -> AbstractContextManager[SurgeryResult]:
        """A `with` block in which any code may rebuild, resize, copy or replace parameters.

        At its end, even by an exception, the manager does what `sync` does, and each element that
        was copied from a managed one has that one's state, step count and frozen status. Editing
        in place keeps state too. All else is fresh, and pending gradients do not follow. A tensor
        under a new name joins the group of its main source. Steps and changes are refused inside.
        """
        from optimgr._surgery import block

        if optimizer is not None:
            position_of(self._team.tables, optimizer)
        return block.following(self._team.stores, optimizer, self._end_surgery)

    @verb(Effect.SYNCS, ordered=False, in_plans=False, name="surgery")
    def _end_surgery(
        self, write: Callable[[Edit], SurgeryResult], picks: list[Any]
    ) -> SurgeryResult:
        """`picks` is only for the ranks to compare."""
        return self._team.edit(write)

    # Freezing

    @verb(Effect.LIMITS, ordered=False, in_plans=True)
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
            return self._team.edit(freezing.freeze, target, Freezing(state, hold_stats))
        return self._team.edit(regions.freeze, target, index, state)

    @verb(Effect.ADMITS, ordered=True, in_plans=True)
    def freeze_except(
        self,
        target: Target,
        *,
        index: Index = None,
        state: FrozenState = "keep",
        hold_stats: bool = True,
        group: GroupRef | None = None,
        optimizer: OptimizerRef | None = None,
        **options: Any,
    ) -> None:
        """`thaw` the target and `freeze` everything else, normalisation layers included.

        With `index`, the target's own tensors are frozen too, but for that region.
        """
        asked, how = Request(group, optimizer, options), Freezing(state, hold_stats)
        self._team.edit(freezing.freeze_except, target, index, asked, how)

    @verb(Effect.ADMITS, ordered=True, in_plans=True)
    def thaw(
        self,
        target: "Target | None" = None,
        *,
        index: Index = None,
        group: GroupRef | None = None,
        optimizer: OptimizerRef | None = None,
        warmup: int | None = None,
        **options: Any,
    ) -> None:
        """Set `requires_grad`, whoever cleared it, and go on from the state that was kept.

        With a group or options it also does `move`. A parameter that is not managed is added.
        With `index`, only that region thaws, and whatever else was not training stays frozen.
        For `optimizer` and `warmup`, see `add`.
        """
        self._team.edit(freezing.thaw, target, index, Request(group, optimizer, options, warmup))

    @verb(Effect.STATE, ordered=False, in_plans=True)
    def reset_state(
        self, target: "Target | None" = None, *, index: Index = None, warmup: int | None = None
    ) -> None:
        """Make state and step counts as newly built. Values, gradients and schedulers stay.

        For `warmup`, see `add`.
        """
        self._team.edit(freezing.reset_state, target, index, warmup)

    # Regions and sizes

    @local(Effect.REDIRECTS)
    def restrict(self, target: Target, index: Index) -> None:
        """Make the next step touch only this region of these parameters, whatever their gradient.

        It is for code that makes dense gradients; `optimgr.part` avoids them. Calls add up, and
        `step` and `zero_grad` end them.
        """
        if engine := self._team.ranks.engine:
            engine.note_restriction()
        self._team.edit(regions.restrict, target, index)

    @verb(Effect.RESIZES, ordered=True, in_plans=False)
    def grow(
        self,
        p: Tensor | str | Mapping[Any, Tensor],
        values: Tensor | None = None,
        *,
        dim: int = 0,
        state_from: Index = None,
        reserve: bool = False,
    ) -> None:
        """Append `values` to a parameter along `dim`, in place.

        Old slices keep their state, clocks, frozen status and pending gradient. New ones are fresh,
        or take the state of the slices `state_from`, and a pending step does not touch them. Size
        attributes and running statistics of the layer that owns it follow; a bias does not.

        A dict from tensors or names to values grows them all, or none. One that no manager has is a
        companion, which has no state. With `reserve`, growing dimension 0 costs only the new rows:
        values and state keep up to a quarter of spare rows, which nothing else sees.
        """
        how = resizing.Growing(dim, state_from, reserve)
        self._team.edit(resizing.grow, p, values, how)

    @verb(Effect.RESIZES, ordered=False, in_plans=False)
    def prune(
        self,
        target: Target,
        keep: Index,
        *,
        dim: int = 0,
        keep_order: bool = True,
        companions: Iterable[Tensor | str] = (),
    ) -> PruneResult | None:
        """Cut parameters down to the slices `keep` along `dim`, a mask or indices, in place.

        Survivors keep their state, clocks, frozen status and pending gradient. Size attributes and
        running statistics of the layers that own them follow; a bias does only when targeted.
        `companions` are buffers or plain tensors that are cut alike.

        Without `keep_order`, survivors from the end fill the holes, and the result says which. In
        dimension 0 that costs only the rows removed, and the end becomes spare.
        """
        how = resizing.Pruning(keep, dim, keep_order, companions)
        return self._team.edit(resizing.prune, target, how)

    # Snapshots

    @local(Effect.LOOKS)
    def snapshot(
        self,
        target: "Target | None" = None,
        *,
        include_state: bool = True,
        device: torch.device | str | None = None,
    ) -> Snapshot:
        """Copy values, state and the buffers of covered modules, to `device` if one is given."""
        return snapshots.take(self._team.stores, target, device, with_state=include_state)

    @verb(Effect.REWINDS, ordered=False, in_plans=False)
    def restore(self, snapshot: Snapshot) -> None:
        """Write a snapshot back in place, frozen or not, as often as you like.

        It clears the gradients of its parameters and, if it includes state, any state made since.
        Those no longer managed are skipped. Groups, freezing and schedulers stay as they are now.
        """
        self._team.edit(snapshots.restore, snapshot)

    # Training

    @local(Effect.LOCAL)
    def step(
        self, closure: Callable[[], Any] | None = None, *, only: "Target | None" = None
    ) -> Any:
        """Update what has a gradient and is not frozen. With `only`, look at nothing else."""
        if engine := (team := self._team).ranks.engine:
            closure = engine.begin_step(closure, self._guard)
        listed, overflow = gradients.listed(team.tables, only), vars(self).get(optimizers.FOUND_INF)
        if len(listed) > 1:
            return stepping.step(self, team, closure, listed, overflow)
        return team.steppers[0].step(closure, listed[0], overflow)

    @local(Effect.CLEARS)
    def zero_grad(self, set_to_none: bool = True, *, only: "Target | None" = None) -> None:
        """Clear gradients, as torch does. With `only`, look at nothing else."""
        tables = self._team.tables
        for i, listed in enumerate(gradients.listed(tables, only)):
            gradients.clear(tables[i], set_to_none, listed)

    @local(Effect.LOCAL)
    def clip_grad_norm_(self, max_norm: float, norm_type: float | str = 2.0) -> Tensor:
        """Scale gradients as torch does, by the norm of exactly what the next step would use.

        That leaves out frozen and restricted regions, and takes in parts and sparse gradients.
        Returns the norm.
        """
        if engine := self._team.ranks.engine:
            engine.before_reading_gradients()
        return gradients.clip_grad_norm(self._team.stores, max_norm, norm_type)

    @local(Effect.LOCAL)
    def attach(self, scheduler: LRScheduler) -> None:
        """Keep one more scheduler aligned. It may be built on the manager or on an optimizer."""
        attach(scheduler, [table.schedules for table in self._team.tables], self)
        self._keep_schedulers()

    @local(Effect.LOCAL)
    def compact(self, *, max_bytes: int | None = None, shrink: bool = False) -> CompactionResult:
        """Close the holes in state on its own device, moving at most `max_bytes`. No value changes.

        State that someone holds a view of stays where it is, with the rest of its chunk. `shrink`
        also gives spare rows back, which moves parameters as a resize does.
        """
        return reporting.compact(self._team.stores, max_bytes, shrink)

    # Looking

    @local(Effect.REPORTS)
    def group(self, name_or_position: GroupRef) -> Group:
        """The group with that name or position."""
        return groups.find(targets.records_of(self._team.tables), name_or_position).handle

    @property
    @local(Effect.REPORTS)
    def groups(self) -> tuple[Group, ...]:
        """All groups, in the order of `param_groups`."""
        return tuple(record.handle for record in targets.records_of(self._team.tables))

    @local(Effect.REPORTS)
    def __contains__(self, tensor: object) -> bool:
        """Whether this very tensor is managed, or all that a module or a string stands for."""
        return targets.names_only_managed(self._team.tables, tensor)

    @local(Effect.LOOKS)
    def is_frozen(self, target: Target) -> bool:
        """Whether `freeze` holds for the whole of a tensor, or of every managed one in a target."""
        return reporting.is_frozen(self._team.tables, target)

    @local(Effect.LOOKS)
    def step_counts(self, p: Tensor | str) -> Tensor:
        """How many steps each element has taken, as a copy that broadcasts to the shape of `p`.

        SGD counts none. There, 1 says that an element has momentum.
        """
        return reporting.step_counts(self._team.stores, p)

    @local(Effect.LOOKS)
    def frozen_mask(self, p: Tensor | str) -> Tensor:
        """Whether each element is frozen, as a copy that broadcasts to the shape of `p`."""
        return reporting.frozen_mask(self._team.stores, p)

    @local(Effect.REPORTS)
    def stats(self) -> Stats:
        """Counts, state memory, and which backend steps how many tensors and why."""
        return reporting.stats(self._team.stores)

    @local(Effect.LOOKS)
    def summary(self) -> str:
        """A table of groups and of the model's parts, which stays short however many there are."""
        return reporting.summary(self._team.stores)

    def __repr__(self) -> str:
        tables = self._team.tables
        held = f"{sum(map(len, tables)):,} tensors in {len(targets.records_of(tables)):,} groups"
        return f"<OptimizerManager of {' and '.join(table.rule.name for table in tables)}: {held}>"

    # Checkpoints

    @local(Effect.LOOKS)
    def state_dict(self) -> dict[str, Any]:
        """A copy of state and groups as plain data, with names, shapes, freezing and clocks.

        `torch.load(weights_only=True)` reads it, and a stock optimizer with these groups loads it.
        The copy is on the state's device if there is room, and else on the host.
        """
        from optimgr._checkpoint import saving  # Loaded on first use, like `loading`.

        return saving.save(self, self._team.stores)

    @verb(Effect.REWINDS, ordered=False, in_plans=False)
    def load_state_dict(  # type: ignore[override]
        self,
        saved: dict[str, Any] | None = None,
        *,
        strict: bool = True,
        by_position: bool = False,
        state_dict: dict[str, Any] | None = None,
    ) -> LoadResult:
        """Rebuild membership, groups, freezing and state from a checkpoint, or from a stock one.

        It matches by name, checks shapes, keeps dtypes and copies. Parameter values are not in it.
        Load the schedulers' own state afterwards. With `strict=False` it loads what fits and
        returns what did not. `by_position=True` vouches for the order where names are missing.
        `state_dict` is torch's name for `saved`. For several optimizers it may also be their
        separate checkpoints, in a list or by name.
        """
        from optimgr._checkpoint import fitting, loading

        how = fitting.Matching(strict, by_position)
        return self._team.edit(loading.load, self, state_dict if saved is None else saved, how)

    @local(Effect.REDIRECTS)
    def unwrap(self, *, force: bool = False) -> Any:
        """Give back what was wrapped, with ordinary state and none of the manager's hooks.

        Frozen parameters keep `requires_grad` off, but held normalisation layers are released and
        schedulers are no longer aligned. The manager refuses all further calls. Without `force` it
        refuses while step counts differ within a tensor, a region is frozen or a warm-up runs.
        """
        plain = self._team.edit(self._team.unwrap, force)
        given, members = self._kept[0] if self._kept else (plain, self._team.optimizers)
        is_as_it_was = (
            given is plain
            or [*(given.values() if isinstance(given, Mapping) else given)] == members
        )
        return given if is_as_it_was else plain

    # Being an Optimizer. Other attributes are not forwarded: GradScaler would take a fused
    # optimizer's private flags for the manager's, and apply gradients that are still scaled.

    @property
    def _step_supports_amp_scaling(self) -> bool:
        tables, is_own_step = self._team.tables, type(self).step is OptimizerManager.step
        is_fused = all(group.get("fused") for group in self.param_groups)
        is_fused &= all(table.rule.stock and table.rule.elementwise for table in tables)
        unpin = partial(keyed.note_skipped_step, tables) if any(map(keyed.among, tables)) else None
        return optimizers.meet_scaler(self, is_fused and is_own_step, unpin)

    @property
    def _opt_called(self) -> bool:
        """For a scheduler that was built on the manager, and may outlast it."""
        return self._team.is_closed or any(STEPPED in vars(each) for each in self._team.optimizers)

    @_opt_called.setter
    def _opt_called(self, _: bool) -> None:
        for optimizer in self._team.optimizers:
            vars(optimizer)[STEPPED] = True

    param_groups = _shared("param_groups")
    state = _shared("state")
    defaults = _shared("defaults")
    # If the wrapped optimizer has modes. Trainers look for them.
    train, eval = _shared("train"), _shared("eval")

    def register_step_pre_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Run `hook(manager, args, kwargs)` before each step, also a lone optimizer's own."""
        return self._hook("register_step_pre_hook", hook)

    def register_step_post_hook(self, hook: Callable[..., Any]) -> RemovableHandle:
        """Run `hook(manager, args, kwargs)` after each step, also a lone optimizer's own."""
        return self._hook("register_step_post_hook", hook)

    def __copy__(self) -> "OptimizerManager":
        # Not `step`: a scheduler leaves one there that is bound to this very object.
        twin = object.__new__(type(self))
        vars(twin).update({key: held for key, held in vars(self).items() if key != "step"})
        return twin

    def __getstate__(self) -> Any:
        team = self._team
        return MANAGER.pickle(team.settings() | ({} if team.is_closed else self._facts()))

    def __setstate__(self, state: Any) -> None:
        wrapped = (fields := MANAGER.unpickle(state))["optimizer"]
        first, *_ = members = list(optimizers_in(wrapped).values())
        if is_managed(first) and not fields["unwrapped"]:  # A shallow copy has come first.
            twin = first.add_param_group.act.args[0].args[0]  # type: ignore[attr-defined]
            vars(self).update(vars(twin), _kept=[(wrapped, members)])
            return
        self._lead(team := Team.unpickled(fields), wrapped)
        if not team.is_closed:
            team.ranks.run_on(engine_for(team.tables, team.model))
            self._kept[1:] = self._schedulers()  # Nothing else may have come along to hold them.

    # Its parts

    def _lead(self, team: Team, wrapped: Wrapped) -> None:
        """Trainers make proxies that copy these attributes, so none is ever assigned again."""
        # Optimizer.__init__ is left out: it would make global step hooks fire twice.
        vars(self).update(hook_tables("state_dict", "load_state_dict", "step"))
        self._team, self._guard = team, team.guard
        self._kept: list[Any] = [(wrapped, team.optimizers)]  # The team's references are weak.
        if not team.is_closed:
            self._keep_schedulers()
            team.connect(partial(OptimizerManager.add_param_group, self._without_kept()))

    def _schedulers(self) -> list[Any]:
        return [root for table in self._team.tables for root in table.schedules.roots]

    def _keep_schedulers(self) -> None:
        """But not one that is built on a manager. That cycle would keep the weights alive."""
        self._kept[1:] = [
            root
            for root in self._schedulers()
            if not any(isinstance(each, OptimizerManager) for each in layers(root, "optimizer"))
        ]

    def _without_kept(self) -> "OptimizerManager":
        """A twin that an optimizer can hold without a cycle."""
        twin = OptimizerManager.__copy__(self)
        twin._kept = []
        return twin

    @local(Effect.REPORTS)
    def _facts(self) -> dict[str, Any]:
        return self._team.facts()

    @local(Effect.LOCAL)
    def _hook(self, register: str, hook: Callable[..., Any]) -> RemovableHandle:
        if (team := self._team).is_several:
            return getattr(Optimizer, register)(self, hook)  # type: ignore[no-any-return]
        me, twin, handles = weakref.ref(self), self._without_kept(), team.wirings[0].handles
        own = OwnHook(lambda _, args, kwargs: hook(me() or twin, args, kwargs))
        handles.append(getattr(team.optimizers[0], register)(own))
        return handles[-1]
