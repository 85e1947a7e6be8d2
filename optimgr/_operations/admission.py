"""Which tensors may be managed, and what every part of a manager does as one comes or goes."""

from collections.abc import Iterable

from torch import Tensor, nn

from optimgr._columns import Ints
from optimgr._errors import InvalidTypeError, InvalidValueError
from optimgr._operations.core import Core
from optimgr._regions import coverage


def can_train(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def check_initialised(core: Core, tensor: object) -> None:
    if not isinstance(tensor, Tensor):
        raise InvalidTypeError(f"A parameter must be a tensor, not {type(tensor).__name__}.")
    if nn.parameter.is_lazy(tensor):
        raise InvalidValueError(
            f"Cannot manage {core.registry.describe(tensor)}, which has no shape yet. "
            "Run one forward pass first."
        )


def check_trainable(core: Core, tensors: Iterable[Tensor]) -> None:
    only_matrices = core.schema.only_matrices
    for tensor in tensors:
        check_initialised(core, tensor)
        if not can_train(tensor):
            raise InvalidTypeError(
                f"Cannot train {core.registry.describe(tensor)}: its dtype is {tensor.dtype}, "
                "which has no gradient. Leave it out, or convert it to a floating-point dtype."
            )
        if not (tensor.is_leaf or core.optimizer.defaults.get("differentiable")):
            raise InvalidValueError(
                f"Cannot train {core.registry.describe(tensor)}: it is the result of an "
                "operation, not a leaf. Pass the parameter it came from, or wrap it in "
                "nn.Parameter."
            )
        if only_matrices and tensor.ndim != 2:
            raise InvalidValueError(
                f"{type(core.optimizer).__name__} trains only matrices, and "
                f"{core.registry.describe(tensor)} is none. Give it to another optimizer."
            )


def welcome(core: Core, slots: Ints) -> None:
    """For slots that have just got their tensor and their group."""
    core.store.begin(slots)
    if core.tracker is not None:
        core.tracker.watch(core.registry.tensors_at(slots))


def let_go(core: Core, slots: Ints) -> None:
    """For slots that are about to lose their tensor. State is the caller's to keep or drop."""
    if core.tracker is not None:
        core.tracker.unwatch(core.registry.tensors_at(slots))
    if core.holds:
        core.holds.release_owners(set(map(id, core.registry.tensors_at(slots))))
    forget_regions(core, slots)


def forget_regions(core: Core, slots: Ints) -> None:
    for slot in slots[core.registry.columns.regional[slots].nonzero()].tolist():
        core.frozen_cells.pop(slot, None)
        core.restrictions.pop(slot, None)
        coverage.forget(core.registry.tensors[slot])
        core.registry.columns.regional[slot] = False
