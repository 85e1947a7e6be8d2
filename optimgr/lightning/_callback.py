"""The callback: what happens at which of Lightning's hooks."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import attrs
from torch.nn.parallel import DistributedDataParallel
from torch.utils.hooks import RemovableHandle

from optimgr._distributed.ddp.replica import Replica
from optimgr._errors import ConflictError
from optimgr._manager import OptimizerManager
from optimgr._plans.plan import Plan
from optimgr._plans.rehearsal import rehearse
from optimgr.lightning import _clocks, _metrics, _modes, _schedulers, _takeover
from optimgr.lightning._packages import Callback, LightningModule, Trainer, callbacks
from optimgr.lightning._plateaus import Plateaus
from optimgr.lightning._takeover import Takeover


class OptimizerManagerCallback(Callback):
    """Wraps what `configure_optimizers` returned in managers, and runs a plan on them.

    An entry of the plan has `"epoch"` or `"step"`, one verb (`add`, `remove`, `move`, `freeze`,
    `freeze_except`, `thaw`, `reset_state`) with its target, the verb's keywords, and `"optimizer"`
    where there are several::

        [{"epoch": 0, "freeze": "backbone"},
         {"epoch": 2, "thaw": "backbone", "group": "late", "lr": 1e-4}]

    It runs once, across resumes and in list order, before the first batch at which `current_epoch`
    or `global_step` has reached its value. The whole plan is checked before the first batch.

    Schedulers are attached. A checkpoint restores groups, freezing, state and resized shapes. A
    further `fit` gets new optimizers from Lightning, so without a checkpoint the plan starts over.

    `backend`, `track_grads` and `auto_compact` are passed to each `OptimizerManager`, if given.
    """

    def __init__(
        self,
        plan: Sequence[Mapping[str, Any]] = (),
        *,
        backend: Literal["auto", "torch", "numba", "triton"] | None = None,
        track_grads: bool | None = None,
        auto_compact: bool | None = None,
    ) -> None:
        options = {"backend": backend, "track_grads": track_grads, "auto_compact": auto_compact}
        self._options = {key: value for key, value in options.items() if value is not None}
        self._plan, self._plateaus = Plan(plan), Plateaus()
        self._takeover: Takeover | None = None
        self._shape_hook: RemovableHandle | None = None
        self._held_before_validation: _modes.Held | None = None
        self._changed_since_log = False

    @property
    def managers(self) -> tuple[OptimizerManager, ...]:
        """One for each optimizer, from `on_fit_start` until the next fit."""
        if self._takeover is None:
            raise ConflictError(
                "There is no manager before the optimizers are configured. Use it in on_fit_start "
                "or a later hook, and pass this callback to the Trainer."
            )
        return self._takeover.managers

    @property
    def manager(self) -> OptimizerManager:
        """The manager of the only optimizer."""
        if len(self.managers) != 1:
            raise ConflictError(
                f"configure_optimizers returned {len(self.managers)} optimizers, not one. "
                "Use callback.managers."
            )
        return self.managers[0]

    # Starting and ending

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if stage == "fit":
            _takeover.check_served(trainer.strategy)
            if self._takeover is not None and self._takeover.module is pl_module:
                self._takeover.undo()
            self._takeover, self._held_before_validation = None, None
            self._plan.continue_after([])
            self._plateaus = Plateaus()
            # First, so that every other callback finds the managers in place and the plan current.
            trainer.callbacks = [self, *(c for c in trainer.callbacks if c is not self)]  # type: ignore[attr-defined]
        self._shape_hook = pl_module.register_load_state_dict_pre_hook(_takeover.expect_resized)

    def on_fit_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._remove_shape_hook()
        self._takeover = Takeover.begin(trainer, pl_module, self._options)
        # The finder trains within this hook, with all other callbacks switched off.
        if callbacks(trainer, "LearningRateFinder") and trainer.ckpt_path is None:
            self._rehearse(trainer)
            self._run_what_is_due(trainer)

    def on_train_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._mend_modes()
        _schedulers.keep_averaging_rates(trainer)
        self._rehearse(trainer)
        self._changed_since_log = True

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._end(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: Any) -> None:
        self._end(trainer)

    # Training

    def on_train_epoch_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        # A new group must join the scheduler that the uninterrupted run had by now.
        if not _schedulers.awaiting_theirs(trainer):
            self._run_what_is_due(trainer)

    def on_train_batch_start(
        self, trainer: Trainer, pl_module: LightningModule, batch: Any, batch_idx: int
    ) -> None:
        self._mend_modes()
        # Epochs too: after a resume from an epoch's last batch, the next starts without its hook.
        self._run_what_is_due(trainer)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: Any) -> None:
        wrapper = trainer.strategy.model
        if isinstance(wrapper, DistributedDataParallel) and not pl_module.automatic_optimization:
            Replica.of(wrapper).before_own_backward(loss)

    def on_train_batch_end(
        self, trainer: Trainer, pl_module: LightningModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        if _metrics.is_due(trainer, changed=self._changed_since_log):
            _metrics.log(trainer, self.managers)
            self._changed_since_log = False

    def on_train_epoch_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._mend_modes()
        self._plateaus.note_end_of_epoch(trainer)

    def on_train_end(self, trainer: Trainer, pl_module: LightningModule) -> None:
        self._plateaus.catch_up(trainer)

    def on_validation_start(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if trainer.state.fn == "fit":
            self._held_before_validation = _modes.held_layers(self.managers)

    # Checkpoints

    @property
    def state_key(self) -> str:
        return "OptimizerManagerCallback"  # Not the class's name, which a subclass would change.

    def state_dict(self) -> dict[str, Any]:
        if self._takeover is not None:
            self._plateaus.note_metrics(self._takeover.module.trainer)
        return {"done": list(self._plan.done), "plateaus": attrs.asdict(self._plateaus)}

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._plan.continue_after(state_dict["done"])
        self._plateaus = Plateaus(**state_dict["plateaus"])

    # Shared by several hooks

    def _rehearse(self, trainer: Trainer) -> None:
        now, length = _clocks.now(trainer), _clocks.steps_per_epoch(trainer)
        rehearse(self._plan.pending, self.managers, now, length)

    def _run_what_is_due(self, trainer: Trainer) -> None:
        self._plateaus.catch_up(trainer)  # First: it belongs to the epoch before.
        if self._takeover is not None:
            self._takeover.follow_schedulers(trainer)
        self._changed_since_log |= self._plan.run_what_is_due(_clocks.now(trainer), self.managers)

    def _mend_modes(self) -> None:
        if self._held_before_validation is not None:
            _modes.mend(self._held_before_validation, _modes.held_layers(self.managers))
            self._held_before_validation = None

    def _remove_shape_hook(self) -> None:
        if self._shape_hook is not None:
            self._shape_hook.remove()
            self._shape_hook = None

    def _end(self, trainer: Trainer) -> None:
        self._remove_shape_hook()
        if self._takeover is not None and trainer.state.fn == "fit":
            self._takeover.finish(trainer)
