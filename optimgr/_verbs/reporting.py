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
from optimgr._state import Clocks, StateStore, Stores, check_shape, joint, memory
from optimgr._table import GroupRecord, ParamTable, Tables, model as tree, options as opts
from optimgr._verbs import targets
from optimgr._verbs.targets import Target

_MOST_ROWS = 20


def compact(stores: Stores, max_bytes: int | None, shrink: bool) -> CompactionResult:
    if max_bytes is not None and not (isinstance(max_bytes, int) and max_bytes >= 0):
        raise InvalidValueError(f"max_bytes must be None or a whole number, not {max_bytes!r}.")
    before, moved = sum(map(memory.reserved_bytes, stores)), 0
    for store in stores if shrink else ():
        moved += memory.shrink(store, None if max_bytes is None else max_bytes - moved)
    for store in stores if moved else ():
        store.backends.outdate_graph("compact")
    for store in stores:
        moved += memory.compact(store, None if max_bytes is None else max_bytes - moved)
    return CompactionResult(moved, max(before - sum(map(memory.reserved_bytes, stores)), 0))


def is_frozen(tables: Tables, target: Target) -> bool:
    flags = np.concatenate(
        list(map(ParamTable.frozen_now, tables, targets.slots_named(tables, target)))
    )
    return len(flags) > 0 and bool(flags.all())


def step_counts(stores: Stores, p: Tensor | str) -> Tensor:
    store, tensor, slot = _one_managed(stores, p)
    entry = joint.counted(store.peek(slot))
    clocks = store.clocks(slot, looking=True) or Clocks.of(entry, tensor, store.table.rule)
    return padded(clocks.ticks, tensor.ndim).to(tensor.device, torch.int64, copy=True)


def frozen_mask(stores: Stores, p: Tensor | str) -> Tensor:
    store, tensor, slot = _one_managed(stores, p)
    table = store.table
    is_frozen, cells = bool(table.frozen_now(np.array([slot]))[0]), table.frozen_cells.get(slot)
    if is_frozen or cells is None:
        return torch.full([1] * tensor.ndim, is_frozen, device=tensor.device)
    return padded(cells, tensor.ndim).to(tensor.device, copy=True)


def _one_managed(stores: Stores, p: Tensor | str) -> tuple[StateStore, Tensor, int]:
    tables = [store.table for store in stores]
    parts = targets.managed(tables, selection := targets.select(tables, p))
    if len(selection.found) != 1:
        raise InvalidValueError(f"Name one parameter, not {len(selection.found)}.")
    store, slots = next(pair for pair in zip(stores, parts, strict=True) if len(pair[1]))
    check_shape(store.table, slot := int(slots[0]), values=False)
    return store, store.table.tensors[slot], slot


def stats(stores: Stores) -> Stats:
    shares: Counter[tuple[str, str]] = Counter()
    for store in stores:
        columns, slots = (table := store.table).columns, table.everything()
        kinds = columns.group[slots].astype(np.int64) << 32 | columns.layout[slots]
        for kind, picked in split_by(kinds << 1 | columns.regional[slots]):
            record, layout = table.record_of(slots[picked[0]]), table.layout_of(slots[picked[0]])
            shares[_route(store.backends, record, layout, bool(kind & 1))] += len(picked)
    return Stats(
        tensors=shares.total(),
        frozen=sum(int(s.table.frozen_now(s.table.everything()).sum()) for s in stores),
        live_bytes=sum(map(memory.live_bytes, stores)),
        reserved_bytes=sum(map(memory.reserved_bytes, stores)),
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


def summary(stores: Stores) -> str:
    lines, tables = [], [store.table for store in stores]
    for store in stores:
        own = stats([store])
        lines += [
            f"{store.table.title}: {own.tensors:,} tensors, {own.frozen:,} frozen; "
            f"state {_bytes(own.live_bytes)} in {_bytes(own.reserved_bytes)} reserved",
            *("", *_group_table(store.table), ""),
        ]
    lines += [] if tables[0].model is None else [*_module_table(tables, tables[0].model), ""]
    shares = own.backends if len(stores) == 1 else stats(stores).backends
    lines += [f"{s.backend} steps {s.tensors:,} tensors ({s.reason})" for s in shares]
    counts = {
        "tensors with a frozen region": sum(len(table.frozen_cells) for table in tables),
        "tensors that are warming up": sum(len(table.warmups.slots()) for table in tables),
        "normalisation layers held in eval mode": len(tables[0].holds.layers()),
    }
    lines += [f"{what}: {count:,}" for what, count in counts.items() if count]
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


def _module_table(tables: Tables, model: nn.Module) -> list[str]:
    counts: dict[str, list[int]] = {}
    for name, tensor in tree.parameters(model):
        column = 2 if targets.unmanaged(tables, [tensor]) else 0 if tensor.requires_grad else 1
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
