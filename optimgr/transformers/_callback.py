"""The callback: what happens at which point of a Trainer's run."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

from transformers import Trainer, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.trainer_utils import has_length

from optimgr._errors import ConflictError, InvalidTypeError, UnknownOptionError, suggest
from optimgr._manager import OptimizerManager
from optimgr._plans.metrics import measure
from optimgr._plans.plan import Plan
from optimgr._plans.rehearsal import rehearse
from optimgr.transformers import _serving, _weights
from optimgr.transformers._takeover import Takeover


class OptimizerManagerCallback(TrainerCallback):
    """Adds itself to `trainer`, puts a manager around its optimizer, and runs a plan on that.

    An entry of the plan has `"epoch"` or `"step"`, one verb (`add`, `remove`, `move`, `freeze`,
    `freeze_except`, `thaw`, `reset_state`) with its target, and the verb's keywords::

        OptimizerManagerCallback(trainer, [
            {"step": 0, "freeze": "model.layers"},
            {"step": 500, "thaw": "model.layers", "group": "late", "lr": 1e-5},
        ])

    It runs once, across resumes and in list order, before the first batch at which so many epochs
    or optimizer steps are complete. The whole plan is checked before the first batch.

    The scheduler is attached, and a parameter that was frozen at the start joins with the weight
    decay that the Trainer would have given it. `resume_from_checkpoint` restores groups, freezing,
    state and resized shapes. A further `train()` without a checkpoint keeps the optimizer as it is
    and counts from 0 again, so the plan starts over.

    `manager_options`, such as `backend`, are passed to the `OptimizerManager`.
    """

    def __init__(
        self, trainer: Trainer, plan: Sequence[Mapping[str, Any]] = (), **manager_options: Any
    ) -> None:
        if not isinstance(trainer, Trainer):
            raise InvalidTypeError(
                f"The first argument is a transformers.Trainer, not {type(trainer).__name__}. "
                "Build the Trainer, and then call OptimizerManagerCallback(trainer, plan)."
            )
        callbacks = trainer.callback_handler.callbacks
        if any(isinstance(each, OptimizerManagerCallback) for each in callbacks):
            raise ConflictError(
                "This Trainer already has an OptimizerManagerCallback. Join the plans in one list."
            )
        _check_options(manager_options)
        _serving.check_served(trainer)
        self._trainer, self._plan, self._options = trainer, Plan(plan), manager_options
        self._takeover: Takeover | None = None
        self._epoch, self._changed_since_log = 0, False
        # First, so that every other callback finds the manager in place and the plan current.
        callbacks.insert(0, self)
        # No event comes before a checkpoint is loaded, or before gradients are clipped.
        self._intercept(trainer, "create_optimizer", self._create_optimizer)
        self._intercept(trainer, "_load_from_checkpoint", self._load_weights)
        self._intercept(trainer, "_load_optimizer_and_scheduler", self._load_optimizer)
        self._is_resumed, self._accelerator = False, None

    @property
    def manager(self) -> OptimizerManager:
        """It exists from `on_train_begin`, and stays after training."""
        return self._current.manager

    # Events

    def on_train_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if not self._is_resumed:
            self._take_over()
        self._is_resumed, self._epoch = False, int(state.epoch or 0)
        batches, length = kwargs.get("train_dataloader"), None
        if batches is not None and has_length(batches):
            length = max(math.ceil(len(batches) / args.gradient_accumulation_steps), 1)
        rehearse(self._plan.pending, [self.manager], self._now(state), length, self._current.build)

    def on_epoch_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._run_what_is_due(state)

    def on_step_begin(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._run_what_is_due(state)

    def on_pre_optimizer_step(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._current.base_weights.note_gradients()

    def on_step_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        control.should_log |= self._changed_since_log and args.logging_strategy != "no"
        self._changed_since_log = False

    def on_epoch_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._epoch += 1  # `state.epoch` falls behind where the data have no length.

    def on_log(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        if self._takeover is not None and "loss" in (logs := kwargs["logs"]):
            logs.update(metrics := measure([self.manager]))
            for recorded in state.log_history[-1:]:  # A copy, made before this event.
                recorded.update(metrics)

    def on_train_end(
        self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **kwargs: Any
    ) -> None:
        self._current.finish()

    # In the place of methods

    def _intercept(self, owner: object, name: str, method: Callable[..., Any]) -> None:
        setattr(owner, name, partial(self._unless_removed, method, getattr(owner, name)))

    def _unless_removed(
        self, method: Callable[..., Any], original: Callable[..., Any], /, *args: Any, **kwargs: Any
    ) -> Any:
        is_present = self in self._trainer.callback_handler.callbacks
        return method(original, *args, **kwargs) if is_present else original(*args, **kwargs)

    def _create_optimizer(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        _serving.check_served(self._trainer)
        self._is_resumed = False
        self._retire_if_replaced()
        return original(*args, **kwargs)

    def _load_weights(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with _weights.taking_saved_shapes(_serving.model_of(self._trainer)):
            return original(*args, **kwargs)

    def _load_optimizer(self, original: Callable[..., Any], /, checkpoint: str | None) -> None:
        self._take_over()
        original(checkpoint)
        self._is_resumed = True

    def _clip(self, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self._takeover is None:
            return original(*args, **kwargs)
        return self._takeover.clip(original, *args, **kwargs)

    # Shared by several of those

    @property
    def _current(self) -> Takeover:
        if self._takeover is None:
            raise ConflictError(
                "There is no manager before the Trainer has prepared its optimizer. Use it in "
                "on_train_begin or a later event, or after train()."
            )
        return self._takeover

    def _take_over(self) -> None:
        trainer = self._trainer
        _serving.check_served(trainer)
        _serving.check_wrapped(trainer)
        self._retire_if_replaced()
        if self._takeover is None:
            self._takeover = Takeover(trainer, self._plan, self._options)
        self._takeover.follow(trainer)
        self._plan.continue_after([])
        if self._accelerator is not trainer.accelerator:  # Each trial of a search has its own.
            self._intercept(trainer.accelerator, "clip_grad_norm_", self._clip)
            self._accelerator = trainer.accelerator

    def _retire_if_replaced(self) -> None:
        if self._takeover is not None and not self._takeover.serves(self._trainer):
            self._takeover.retire(_serving.model_of(self._trainer))
            self._takeover = None

    def _now(self, state: TrainerState) -> dict[str, int]:
        return {"epoch": self._epoch, "step": state.global_step}

    def _run_what_is_due(self, state: TrainerState) -> None:
        self._current.follow(self._trainer)
        self._changed_since_log |= self._plan.run_what_is_due(self._now(state), [self.manager])


def _check_options(options: Mapping[str, Any]) -> None:
    parameters = inspect.signature(OptimizerManager.__init__).parameters.values()
    known = [each.name for each in parameters if each.kind is each.KEYWORD_ONLY]
    for key in (key for key in options if key not in known):
        hint = suggest(key, known) or f" It has {', '.join(known)}."
        raise UnknownOptionError(f"OptimizerManager has no option {key!r}.{hint}")
