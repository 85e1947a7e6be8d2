"""What a manager holds, as numbers and as a table."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import attrs
import numpy as np

from optimgr._columns import Ints, split_by
from optimgr._errors import InvalidValueError
from optimgr._kernels.layout import Layout
from optimgr._operations import options as opts
from optimgr._operations.core import Core
from optimgr._operations.stepping import dense
from optimgr._registry import model as tree
from optimgr._registry.groups import GroupRecord
from optimgr._state import upkeep

_MOST_ROWS = 20


@attrs.frozen
class BackendShare:
    """How many tensors a backend steps. `"torch"` is the wrapped optimizer's own code."""

    backend: str
    tensors: int
    reason: str


@attrs.frozen
class Stats:
    """`live_bytes` is the size of the state, and `reserved_bytes` the memory that it occupies."""

    tensors: int
    frozen: int
    live_bytes: int
    reserved_bytes: int
    backends: tuple[BackendShare, ...]


@attrs.frozen
class CompactionResult:
    """`freed_bytes` is by how much `reserved_bytes` fell."""

    moved_bytes: int
    freed_bytes: int


def compact(core: Core, max_bytes: int | None) -> CompactionResult:
    if max_bytes is not None and not (isinstance(max_bytes, int) and max_bytes >= 0):
        raise InvalidValueError(f"max_bytes must be None or a whole number, not {max_bytes!r}.")
    before = upkeep.reserved_bytes(core.store)
    moved = upkeep.compact(core.store, max_bytes)
    return CompactionResult(moved, max(before - upkeep.reserved_bytes(core.store), 0))


def stats(core: Core) -> Stats:
    registry, slots = core.registry, core.registry.everything()
    kinds = registry.columns.group[slots].astype(np.int64) << 32 | registry.columns.layout[slots]
    shares: Counter[tuple[str, str]] = Counter()
    for kind, count in zip(*np.unique(kinds, return_counts=True), strict=True):
        record, layout = (
            registry.groups.by_key[int(kind >> 32)],
            registry.layouts[kind & 0xFFFFFFFF],
        )
        shares[_route(core, record, layout)] += int(count)
    return Stats(
        tensors=len(slots),
        frozen=int(registry.frozen_now(slots).sum()),
        live_bytes=upkeep.live_bytes(core.store),
        reserved_bytes=upkeep.reserved_bytes(core.store),
        backends=tuple(BackendShare(name, n, why) for (name, why), n in shares.most_common()),
    )


def _route(core: Core, record: GroupRecord, layout: Layout) -> tuple[str, str]:
    backends, lane = core.backends, layout.lane
    if backends.choice == "torch":
        return "torch", "backend='torch' was asked for"
    if backends.rule is None:
        return "torch", f"no kernel for {type(core.optimizer).__name__}"
    if why := dense.obstacle(record.options):
        return "torch", why
    if lane is None:
        return "torch", "not a plain, dense, non-empty floating-point tensor"
    name, why = backends.route(lane)
    return name or "torch", why


def summary(core: Core) -> str:
    total = stats(core)
    lines = [
        f"{type(core.optimizer).__name__}: {total.tensors:,} tensors, {total.frozen:,} frozen; "
        f"state {_bytes(total.live_bytes)} in {_bytes(total.reserved_bytes)} reserved",
        "",
        *_group_table(core),
    ]
    if core.model is not None:
        lines += ["", *_module_table(core)]
    lines.append("")
    lines += [f"{s.backend} steps {s.tensors:,} tensors ({s.reason})" for s in total.backends]
    if core.frozen_cells:
        lines.append(f"tensors with a frozen region: {len(core.frozen_cells):,}")
    if len(core.holds):
        lines.append(f"normalisation layers held in eval mode: {len(core.holds):,}")
    return "\n".join(lines).rstrip()


def _group_table(core: Core) -> list[str]:
    registry, slots = core.registry, core.registry.everything()
    rows: list[tuple[str | int, ...]] = []
    members = {key: slots[picked] for key, picked in split_by(registry.columns.group[slots])}
    for record in registry.groups.records:
        held = members.get(record.key, slots[:0])
        options = opts.own_options(core, record.options)
        unusual = [
            f"{key}={_short(value)}"
            for key, value in options.items()
            if key == "lr" or not opts.same(value, core.optimizer.defaults.get(key))
        ]
        counts = len(held), int(registry.frozen_now(held).sum()), _values(core, held)
        rows.append((record.name, *counts, " ".join(unusual)))
    return _table(("group", "tensors", "frozen", "values", "options"), rows)


def _module_table(core: Core) -> list[str]:
    assert core.model is not None
    counts: dict[str, list[int]] = {}
    for name, tensor in tree.parameters(core.model):
        column = 2 if not core.registry.slot_of(tensor) else 0 if tensor.requires_grad else 1
        counts.setdefault(name.partition(".")[0], [0, 0, 0])[column] += 1
    rows: list[tuple[str | int, ...]] = [(name, *row) for name, row in counts.items()]
    return _table(("in the model", "training", "frozen", "unmanaged"), rows)


def _values(core: Core, slots: Ints) -> int:
    kinds, counts = np.unique(core.registry.columns.layout[slots], return_counts=True)
    sizes = [core.registry.layouts[kind].shape.numel() for kind in kinds]
    return int(np.dot(sizes, counts))


def _table(header: Sequence[str], rows: Sequence[Sequence[str | int]]) -> list[str]:
    """Numbers align right. Rows beyond `_MOST_ROWS` are added up in one."""
    if len(rows) > _MOST_ROWS:
        rows, rest = rows[: _MOST_ROWS - 1], rows[_MOST_ROWS - 1 :]
        sums = ["" if isinstance(c[0], str) else sum(c) for c in zip(*rest, strict=True)]
        rows = [*rows, (f"({len(rest):,} more)", *sums[1:])]
    numeric = [not isinstance(cell, str) for cell in (rows[0] if rows else header)]
    cells = [header, *([c if isinstance(c, str) else f"{c:,}" for c in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if right else cell.ljust(width)
            for cell, width, right in zip(row, widths, numeric, strict=True)
        ).rstrip()
        for row in cells
    ]


def _short(value: Any) -> str:
    if isinstance(value, tuple | list):
        return f"({', '.join(map(_short, value))})"
    if opts.is_number(value) and not isinstance(value, bool):
        return f"{float(value):.3g}"
    return f"{value!s:.20}"


def _bytes(count: float) -> str:
    for unit in ("B", "KiB", "MiB"):
        if count < 1024:
            return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"
        count /= 1024
    return f"{count:.1f} GiB"
