"""Copies of values, state and buffers that can be written back any number of times."""

import attrs
import torch
from torch import Tensor, nn

from optimgr._errors import ConflictError, InvalidTypeError, InvalidValueError
from optimgr._kernels.layout import Layout
from optimgr._operations import targets
from optimgr._operations.core import Core
from optimgr._operations.stepping import layouts
from optimgr._operations.targets import Target
from optimgr._state.copies import StateCopy
from optimgr._state.entries import cloned


@attrs.frozen(eq=False)
class _Saved:
    tensor: Tensor
    layout: Layout
    values: Tensor
    state: StateCopy | None
    devices: dict[str, torch.device]  # Where the tensors of the state were.


@attrs.frozen(eq=False, repr=False)
class Snapshot:
    """What `snapshot` copied. Its only use is to be passed to `restore`."""

    _parameters: tuple[_Saved, ...]
    _buffers: tuple[tuple[nn.Module, str, Tensor], ...]

    def __repr__(self) -> str:
        return f"<Snapshot of {len(self._parameters)} parameters, {len(self._buffers)} buffers>"


def take(
    core: Core, target: "Target | None", include_state: bool, device: torch.device | str | None
) -> Snapshot:
    try:
        torch.empty(0, device=device)
    except (RuntimeError, TypeError, AssertionError) as error:
        raise InvalidValueError(f"Cannot keep a snapshot on {device!r}: {error}") from error
    selection = targets.select(core, target)
    slots = targets.managed(core, selection)
    if include_state and 0 < len(slots) < len(core.registry):
        core.refuse_if_coupled("save the state of only some")
    tensors = core.registry.tensors_at(slots)
    layouts.check(core, slots, tensors)
    saved = []
    for slot, tensor in zip(slots.tolist(), tensors, strict=True):
        live = StateCopy(core.store.peek(slot), core.store.clocks(slot)) if include_state else None
        items = live.entry.items() if live else ()
        devices = {key: value.device for key, value in items if isinstance(value, Tensor)}
        state = live and live.copy(device)
        saved.append(_Saved(tensor, Layout.of(tensor), cloned(tensor, device), state, devices))
    buffers = [
        (module, name, cloned(buffer, device))
        for module in targets.covered_modules(core, selection)
        for name, buffer in module.named_buffers(recurse=False)
    ]
    return Snapshot(tuple(saved), tuple(buffers))


@torch.no_grad()
def restore(core: Core, snapshot: Snapshot) -> None:
    if not isinstance(snapshot, Snapshot):
        raise InvalidTypeError(
            f"restore takes what snapshot() returned, not {type(snapshot).__name__}. "
            "For a checkpoint, call load_state_dict()."
        )
    registry = core.registry
    everything = targets.Selection({id(item.tensor): item.tensor for item in snapshot._parameters})
    slots = targets.managed(core, everything)
    saved = [item for item in snapshot._parameters if registry.slot_of(item.tensor)]
    for item in saved:
        if item.tensor.shape != item.layout.shape:
            raise _no_longer_fits(registry.describe(item.tensor), item.values, item.tensor)
    for module, name, values in snapshot._buffers:
        buffer = getattr(module, name, None)
        if not isinstance(buffer, Tensor) or buffer.shape != values.shape:
            raise _no_longer_fits(
                f"the buffer {name!r} of a {type(module).__name__}", values, buffer
            )
    layouts.check(core, slots, [item.tensor for item in saved])
    states = [_state_to_install(core, item) for item in saved]

    for slot, item, state in zip(slots.tolist(), saved, states, strict=True):
        item.tensor.copy_(item.values)
        item.tensor.grad = None
        if state is not None:
            core.store.install(slot, state)
    for module, name, values in snapshot._buffers:
        getattr(module, name).copy_(values)
    core.tidy()


def _state_to_install(core: Core, item: _Saved) -> StateCopy | None:
    if item.state is None:
        return None
    now = Layout.of(item.tensor)
    entry = {
        key: cloned(value, item.devices.get(key, item.layout.device))
        for key, value in item.state.entry.items()
    }
    if now.device == item.layout.device:  # State that was offloaded at the time comes back too.
        entry |= {k: entry[k].to(now.device) for k in item.devices if entry[k].ndim}
    clocks = item.state.clocks and item.state.clocks.copy(now.device)
    return StateCopy(entry, clocks).moved(item.layout, now, core.schema)


def _no_longer_fits(what: str, saved: Tensor, present: object) -> ConflictError:
    now = f"has shape {tuple(present.shape)}" if isinstance(present, Tensor) else "is gone"
    return ConflictError(
        f"The snapshot has shape {tuple(saved.shape)} for {what}, which now {now}. "
        "Take a new snapshot after resizing."
    )
