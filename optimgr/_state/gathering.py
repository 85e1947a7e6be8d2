"""Loose state, gathered into a few chunks."""

import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from optimgr._arena import ledger
from optimgr._arena.chunks import new_chunk
from optimgr._kernels.devices import ADDRESSABLE
from optimgr._kernels.layout import Layout
from optimgr._native.tensors import make_resizable
from optimgr._optimizers.rule import Entry
from optimgr._state.entries import is_small
from optimgr._state.packing import may_move

_Places = defaultdict[Any, list[tuple[Entry, str]]]


class Gatherer:
    """Small tensors that own code steps come to share chunks, so the allocator can give back more.

    A chunk lives as long as a tensor in it does, so both are watched and neither is held.
    """

    def __init__(self) -> None:
        self._chunks: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.homes = weakref.WeakKeyDictionary[torch.UntypedStorage, torch.UntypedStorage]()

    @property
    def reserved_bytes(self) -> int:
        return sum(chunk.nbytes() for chunk in self._chunks)

    def gather(self, entries: Iterable[Entry], max_bytes: int | None) -> int:
        """Move what is scattered or in a chunk with holes. Returns the bytes moved."""
        homes, kinds, moved = _Places(list), _Places(list), 0
        for entry in entries:
            for key, value in entry.items():
                if key != "step" and _can_be_gathered(value):
                    homes[self.homes.get(value.untyped_storage())].append((entry, key))
        for home in list(homes):
            items = homes.pop(home)
            if home is None or home.nbytes() > sum(_room_for(e[key]) for e, key in items):
                for entry, key in items:
                    if max_bytes is None or moved + entry[key].nbytes <= max_bytes:
                        moved += entry[key].nbytes
                        kinds[entry[key].device, entry[key].dtype].append((entry, key))
        for items in kinds.values():
            ends = np.cumsum([_room_for(entry[key]) for entry, key in items])
            batch = (ends - 1) // (ledger.CHUNK_BYTES - ledger.LARGEST_BLOCK)
            for picked in np.split(np.arange(len(items)), np.flatnonzero(np.diff(batch)) + 1):
                self._fill_chunk([items[i] for i in picked.tolist()])
        return moved

    def _fill_chunk(self, items: list[tuple[Entry, str]]) -> None:
        values: list[Tensor] = [entry[key] for entry, key in items]
        chunk = new_chunk(sum(map(_room_for, values)), values[0].device)
        flat, padding = [], values[0].new_zeros(ledger.aligned(1))
        for value in values:
            flat.append(value.as_strided((value.numel(),), (1,)))
            if spare := _room_for(value) - value.nbytes:
                flat.append(padding[: spare // value.itemsize])
        torch.cat(flat, out=chunk.view(values[0].dtype))
        home, start = chunk.untyped_storage(), 0
        self._chunks.add(home)
        for (entry, key), value in zip(items, values, strict=True):
            # A storage of its own saves at its own size, unlike a view.
            storage = make_resizable(home[start : start + value.nbytes])
            with torch.inference_mode(False):
                entry[key] = Layout.of(value).over(storage)
            self.homes[storage] = home
            start += _room_for(value)


def _can_be_gathered(value: Any) -> bool:
    """On other devices, state stays in the allocations that it has."""
    return is_small(value) and value.device.type in ADDRESSABLE and may_move(value)


def _room_for(value: Tensor) -> int:
    return ledger.pitch_of(value.nbytes, value.device)
