"""Gathering the small tensors of state that the wrapped optimizer's own code steps.

They stay ordinary tensors, but come to share a few chunks, so that the allocator can give back
the blocks that they were scattered over.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterable

import numpy as np
import torch
from torch import Tensor

from optimgr._arena import ledger
from optimgr._arena.chunks import new_chunk
from optimgr._kernels.layout import Layout
from optimgr._native.tensors import make_resizable
from optimgr._optimizers.rule import Entry
from optimgr._state.packing import may_move


class Gatherer:
    """A chunk lives as long as a tensor in it does, so both are watched and neither is held."""

    def __init__(self) -> None:
        self._chunks: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.homes: weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]
        self.homes = weakref.WeakKeyDictionary()

    @property
    def reserved_bytes(self) -> int:
        return sum(chunk.nbytes() for chunk in self._chunks)

    def gather(self, entries: Iterable[Entry], max_bytes: int | None) -> int:
        """Move what is scattered or in a chunk with holes. Returns the bytes moved."""
        homes: defaultdict[torch.UntypedStorage | None, list[tuple[Entry, str]]] = defaultdict(list)
        for entry in entries:
            for key, value in entry.items():
                if key != "step" and _is_small(value):
                    homes[self.homes.get(value.untyped_storage())].append((entry, key))
        kinds: defaultdict[tuple[torch.device, torch.dtype], list[tuple[Entry, str]]]
        kinds, moved = defaultdict(list), 0
        for home in list(homes):
            items = homes.pop(home)
            if home is None or home.nbytes() > sum(entry[key].nbytes for entry, key in items):
                for entry, key in items:
                    if max_bytes is None or moved + entry[key].nbytes <= max_bytes:
                        moved += entry[key].nbytes
                        kinds[entry[key].device, entry[key].dtype].append((entry, key))
        for items in kinds.values():
            ends = np.cumsum([entry[key].nbytes for entry, key in items])
            batch = (ends - 1) // (ledger.CHUNK_BYTES - ledger.LARGEST_BLOCK)
            for picked in np.split(np.arange(len(items)), np.flatnonzero(np.diff(batch)) + 1):
                self._fill_chunk([items[i] for i in picked.tolist()])
        return moved

    def _fill_chunk(self, items: list[tuple[Entry, str]]) -> None:
        values: list[Tensor] = [entry[key] for entry, key in items]
        chunk = new_chunk(sum(value.nbytes for value in values), values[0].device)
        flat = [value.as_strided((value.numel(),), (1,)) for value in values]
        torch.cat(flat, out=chunk.view(values[0].dtype))
        home, start = chunk.untyped_storage(), 0
        self._chunks.add(home)
        for (entry, key), value in zip(items, values, strict=True):
            # A storage of its own saves at its own size, unlike a view.
            storage = make_resizable(home[start : start + value.nbytes])
            with torch.inference_mode(False):
                entry[key] = Layout.of(value).over(storage)
            self.homes[storage] = home
            start += value.nbytes


def _is_small(value: object) -> bool:
    return (
        isinstance(value, Tensor)
        and Layout.of(value).lane is not None
        and value.nbytes <= ledger.LARGEST_BLOCK
        and not value.is_meta
        and may_move(value)
    )
