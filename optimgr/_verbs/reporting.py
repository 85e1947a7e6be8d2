"""What a manager holds, as numbers and as a table."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from optimgr._columns import split_by
from optimgr._errors import InvalidValueError
from optimgr._kernels.layout import Layout
from optimgr._kernels.routing import Backends
from optimgr._optimizers.rule import obstacle
from optimgr._regions import padded
from optimgr._results import BackendShare, CompactionResult, Stats
from optimgr._state import Clocks, StateStore, check_shape, memory
from optimgr._table import GroupRecord, ParamTable, model as tree, options as opts
from optimgr._verbs import targets

_MOST_ROWS = 20


def compact(store: StateStore, max_bytes: int | None, shrink: bool) -> CompactionResult:
    if max_bytes is not None and not (isinstance(max_bytes, int) and max_bytes >= 0):
        raise InvalidValueError(f"max_bytes must be None or a whole number, not {max_bytes!r}.")
    before, moved = memory.reserved_bytes(store), memory.shrink(store, max_bytes) if shrink else 0
    if moved:
        store.backends.outdate_graph("compact")
    moved += memory.compact(store, None if max_bytes is None else max_bytes - moved)
    return CompactionResult(moved, max(before - memory.reserved_bytes(store), 0))


def step_counts(table: ParamTable, store: StateStore, p: Tensor | str) -> Tensor:
    tensor, slot = _one_managed(table, p)
    clocks = store.clocks(slot, looking=True) or Clocks.of(store.peek(slot), tensor, table.rule)
    return padded(clocks.ticks, tensor.ndim).to(tensor.device, torch.int64, copy=True)


def frozen_mask(table: ParamTable, p: Tensor | str) -> Tensor:
    tensor, slot = _one_managed(table, p)
    is_frozen, cells = bool(table.frozen_now(np.array([slot]))[0]), table.frozen_cells.get(slot)
    if is_frozen or cells is None:
        return torch.full([1] * tensor.ndim, is_frozen, device=tensor.device)
    return padded(cells, tensor.ndim).to(tensor.device, copy=True)


def _one_managed(table: ParamTable, p: Tensor | str) -> tuple[Tensor, int]:
    slots = targets.managed(table, selection := targets.select(table, p))
    if len(selection.found) != 1:
        raise InvalidValueError(f"Name one parameter, not {len(selection.found)}.")
    check_shape(table, slot := int(slots[0]), values=False)
    return table.tensors[slot], slot


def stats(table: ParamTable, store: StateStore) -> Stats:
    columns, slots = table.columns, table.everything()
    kinds = columns.group[slots].astype(np.int64) << 32 | columns.layout[slots]
    shares: Counter[tuple[str, str]] = Counter()
    for kind, picked in split_by(kinds << 1 | columns.regional[slots]):
        record, layout = table.record_of(slots[picked[0]]), table.layout_of(slots[picked[0]])
        shares[_route(store.backends, record, layout, bool(kind & 1))] += len(picked)
    return Stats(
        tensors=len(slots),
        frozen=int(table.frozen_now(slots).sum()),
        live_bytes=memory.live_bytes(store),
        reserved_bytes=memory.reserved_bytes(store),
        backends=tuple(BackendShare(name, n, why) for (name, why), n in shares.most_common()),
    )


def _route(
    backends: Backends, record: GroupRecord, layout: Layout, regional: bool
) -> tuple[str, str]:
    name, why = None, obstacle(record.options)
    if backends.choice == "torch":
        why = "backend='torch' was asked for"
    elif backends.rule.kernel is None:
        why = f"no kernel for {backends.rule.name}"
    elif why is None and layout.lane is None:
        why = "not a plain, dense, non-empty floating-point tensor"
    elif why is None and regional and not layout.is_contiguous:
        why = "not contiguous"
    elif why is None and layout.lane is not None:
        name, why = backends.route(layout.lane)
    slow = ", so regions take the slow route, a step for each age" if regional and not name else ""
    return name or "torch", f"{why}{slow}"


def summary(table: ParamTable, total: Stats) -> str:
    lines = [
        f"{table.rule.name}: {total.tensors:,} tensors, {total.frozen:,} frozen; "
        f"state {_bytes(total.live_bytes)} in {_bytes(total.reserved_bytes)} reserved",
        *("", *_group_table(table), ""),
    ]
    lines += [] if table.model is None else [*_module_table(table, table.model), ""]
    lines += [f"{s.backend} steps {s.tensors:,} tensors ({s.reason})" for s in total.backends]
    if table.frozen_cells:
        lines.append(f"tensors with a frozen region: {len(table.frozen_cells):,}")
    if held := len(table.holds.layers()):
        lines.append(f"normalisation layers held in eval mode: {held:,}")
    return "\n".join(lines).rstrip()


def _group_table(table: ParamTable) -> list[str]:
    slots, rows, defaults = table.everything(), list[Any](), table.optimizer.defaults
    members = dict(table.by_group(slots))
    for record in table.groups.records:
        held = members.get(record, slots[:0])
        unusual = [
            f"{key}={_short(value)}"
            for key, value in opts.own_options(defaults, record.options).items()
            if key == "lr" or not opts.same(value, defaults.get(key))
        ]
        kinds, each = np.unique(table.columns.layout[held], return_counts=True)
        values = np.dot([table.layouts[kind].shape.numel() for kind in kinds], each)
        counts = len(held), int(table.frozen_now(held).sum()), int(values)
        rows.append((record.name, *counts, " ".join(unusual)))
    return _table(("group", "tensors", "frozen", "values", "options"), rows)


def _module_table(table: ParamTable, model: nn.Module) -> list[str]:
    counts: dict[str, list[int]] = {}
    for name, tensor in tree.parameters(model):
        column = 2 if not table.slot_of(tensor) else 0 if tensor.requires_grad else 1
        counts.setdefault(name.partition(".")[0], [0, 0, 0])[column] += 1
    header = "in the model", "training", "frozen", "unmanaged"
    return _table(header, [(name, *row) for name, row in counts.items()])


def _table(header: Sequence[str], rows: Sequence[Sequence[str | int]]) -> list[str]:
    """Numbers align right. Rows beyond `_MOST_ROWS` are added up in one."""
    if len(rows) > _MOST_ROWS:
        rows, rest = rows[: _MOST_ROWS - 1], rows[_MOST_ROWS - 1 :]
        sums = ["" if isinstance(c[0], str) else sum(c) for c in zip(*rest, strict=True)]
        rows = [*rows, (f"({len(rest):,} more)", *sums[1:])]
    sides = ["<" if isinstance(cell, str) else ">" for cell in (rows[0] if rows else header)]
    cells = [header, *([c if isinstance(c, str) else f"{c:,}" for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    template = "  ".join(f"{{:{side}{width}}}" for side, width in zip(sides, widths, strict=True))
    return [template.format(*row).rstrip() for row in cells]


def _short(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_short, value))})"
    if opts.is_number(value) and not isinstance(value, bool):
        return f"{float(value):.3g}"
    return f"{value!s:.20}"


def _bytes(count: int) -> str:
    power = min(max(count.bit_length() - 1, 0) // 10, 3)
    return f"{count / 1024**power:.1f} {' KMG'[power]}iB" if power else f"{count} B"
