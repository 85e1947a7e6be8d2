"""Users change a parameter's address, dtype, device or strides at any time. This notices."""

from torch import Tensor

from optimgr._columns import Ints
from optimgr._errors import ConflictError
from optimgr._operations.core import Core


def check(core: Core, slots: Ints, tensors: list[Tensor]) -> Ints:
    """Make state follow its tensors, and return their addresses: 0 for one without raw memory."""
    registry = core.registry
    core.backends.notice_capture()  # Every step comes by here, the wrapped optimizer's own too.
    addresses = locate(core, slots, tensors)
    changed = (addresses < 0).nonzero()[0]
    for i in changed.tolist():
        if tensors[i].shape != (shape := registry.layout_of(slots[i]).shape):
            raise ConflictError(
                f"The shape of {registry.describe(tensors[i])} changed from {tuple(shape)} to "
                f"{tuple(tensors[i].shape)}, behind the manager's back. Call sync() to start it "
                "fresh, or resize it with grow() and prune(), which keep state."
            )
    for i in changed.tolist():
        follow(core, int(slots[i]))
    if len(changed):
        addresses[changed] = locate(core, slots[changed], [tensors[i] for i in changed.tolist()])
    return addresses


def follow(core: Core, slot: int) -> None:
    """Bring state and hooks up to date with a tensor whose layout has changed."""
    core.store.follow(slot)
    if core.tracker is not None:
        core.tracker.watch([core.registry.tensors[slot]])


def locate(core: Core, slots: Ints, tensors: list[Tensor]) -> Ints:
    """The address of each tensor that is laid out like its slot's parameter, else -1."""
    expected = core.registry.columns.layout[slots]
    return core.registry.layouts.locate(tensors, expected, core.store.probe)
