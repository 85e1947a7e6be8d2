"""Functions on one parameter's loose state."""

from typing import Any

import torch
from torch import Tensor

from optimgr._arena import ledger
from optimgr._copying import cloned, mapped, tensors_in
from optimgr._kernels.layout import Layout, has_memory, require_memory
from optimgr._native.pages import on_huge_pages
from optimgr._native.tensors import encoding_of
from optimgr._optimizers.rule import Entry, Group, Rule
from optimgr._state.numbers import remember


def missing(
    entry: Entry, tensor: Tensor, group: Group, rule: Rule, needed: int | None = None
) -> Entry:
    """Fresh values for the step count, scalars and `needed` planes, where `entry` lacks them."""
    fresh, needed = Entry(), rule.needed(group) if needed is None else needed
    if rule.counts_steps and "step" not in entry:
        with torch.inference_mode(False):
            fresh["step"] = remember(rule.new_count(0, group, tensor.device), 0)
    for key in (key for key in rule.scalar_keys if key not in entry):
        with torch.inference_mode(False):
            value = rule.fresh_value(key, group, torch.float64)
            fresh[key] = remember(rule.new_count(value, group, tensor.device), value.real)
    for bit, plane in enumerate(rule.planes):
        if entry.get(plane.key) is None and needed >> bit & 1:
            with torch.inference_mode(False):
                value = rule.fresh_value(plane.key, group, tensor.dtype)
                fresh[plane.key] = on_huge_pages(torch.empty_like(tensor)).fill_(value)
    return fresh


def suited(entry: Entry, tensor: Tensor, group: Group, rule: Rule) -> Entry:
    """What torch's own code would need added to existing state, or replaced, under `group`."""
    if not (entry and rule.stock and rule.counts_steps):
        return {}
    items = missing(entry, tensor, group, rule)
    if group.get("fused") or group.get("capturable"):
        # `to` keeps a tensor that is right already, which a captured graph may write to.
        step = torch.as_tensor(entry.get("step", 0)).to(rule.new_count(0, group, tensor.device))
        items |= {
            "step": step,
            **{key: (entry | items)[key].to(tensor.device) for key in rule.scalar_keys},
        }
    return items


def on_host(entry: Entry) -> Entry:
    """Copies of the items that are worth offloading."""

    def is_worth_it(value: Any) -> bool:
        is_whole = type(value) is Tensor or bool(encoding_of(value))
        return is_whole and value.ndim > 0 and not (value.is_cpu or value.is_sparse)

    def copy(_: Any, value: Any) -> Any:
        if not is_worth_it(value):
            return value
        if type(value) is not Tensor:
            return cloned(value, "cpu")
        return torch.empty_like(value, device="cpu", pin_memory=value.is_cuda).copy_(value)

    with torch.inference_mode(False):
        away = (key for key, item in entry.items() if any(map(is_worth_it, tensors_in(item))))
        return {key: mapped(copy, entry[key]) for key in away}


def on_device(entry: Entry, device: torch.device) -> Entry:
    """What `on_host` made, back where it was."""

    def copy(_: Any, value: Any) -> Any:
        if not (isinstance(value, Tensor) and value.ndim):
            return value
        if type(value) is not Tensor:
            return cloned(value, device)
        return value.to(device, non_blocking=device.type == "cuda")

    with torch.inference_mode(False):
        return {key: mapped(copy, item) for key, item in entry.items()}


def is_opaque(entry: Entry, shape: torch.Size, rule: Rule) -> bool:
    """Whether only its optimizer can tell how to convert it, as with quantised state."""
    return not rule.stock and (
        rule.picks_precision
        or any(
            encoding_of(item)
            or (item.itemsize == 1 and item.dtype != torch.bool and item.shape == shape)
            for item in tensors_in(entry)
        )
    )


def conforming(value: Tensor, layout: Layout) -> Tensor:
    """`value`, or a copy if that is needed for it to lie as `layout` says."""
    return value if layout.holds(value) else relaid(value, layout)


def is_small(value: Any) -> bool:
    """Whether it is a dense floating-point tensor that is worth moving together with others."""
    dense = isinstance(value, Tensor) and Layout.of(value).lane is not None and not value.is_meta
    return dense and value.nbytes <= ledger.LARGEST_BLOCK and has_memory(value)


def relaid(value: Tensor, layout: Layout) -> Tensor:
    """A copy of `value` that lies in memory as `layout` says."""
    require_memory(value)
    with torch.inference_mode(False):
        return on_huge_pages(layout.empty()).copy_(value.detach().to_dense())


def converted(entry: Entry, old: Layout, new: Layout, rule: Rule) -> Entry:
    """State for a parameter that went from `old` to `new`. It shares what does not change.

    An item whose dtype was not the parameter's, such as a float32 master copy, keeps its own.
    """
    is_fixed = is_opaque(entry, old.shape, rule)

    def convert(key: str, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        if rule.is_scalar(key, value, old.shape):
            # On the CPU a count may be there by choice, not because its parameter was.
            stays = value.device != old.device or value.is_cpu
            return value if stays else value.to(new.device)
        dtype = new.dtype if value.dtype == old.dtype else value.dtype
        device = new.device if value.device == old.device else value.device
        if is_fixed:
            return value if device == value.device else cloned(value, device)
        if new.lane is not None and value.shape == new.shape and not value.is_sparse:
            wanted = new._replace(dtype=dtype, device=device)
            return value if wanted.fits(value) else relaid(value, wanted)
        require_memory(value)
        return value.to(device, dtype)

    with torch.inference_mode(False):
        return {key: mapped(convert, value, key) for key, value in entry.items()}
