"""One parameter's state, apart from any optimizer."""

import attrs
import torch

from optimgr._kernels.layout import Layout
from optimgr._schemas import Schema
from optimgr._state import entries
from optimgr._state.cells import Clocks
from optimgr._state.packing import Entry


@attrs.frozen(eq=False)
class StateCopy:
    entry: Entry
    clocks: Clocks | None = None

    def copy(self, device: torch.device | str | None = None) -> "StateCopy":
        clocks = self.clocks and self.clocks.copy(device)
        return StateCopy(entries.cloned(self.entry, device), clocks)

    def moved(self, old: Layout, new: Layout, schema: Schema) -> "StateCopy":
        """The state for a parameter laid out as `new`. It shares what needs no conversion."""
        clocks = self.clocks
        if clocks is not None and clocks.ticks.device != new.device:
            clocks = clocks.copy(new.device)
        return StateCopy({**self.entry, **entries.followed(self.entry, old, new, schema)}, clocks)
