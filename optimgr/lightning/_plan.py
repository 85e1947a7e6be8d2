"""Which entries of a plan have run, and which are due."""

from collections import Counter
from collections.abc import Mapping, Sequence

from lightning.pytorch import Trainer

from optimgr._errors import warn
from optimgr._manager import OptimizerManager
from optimgr.lightning._entries import Entry, read_entries


def clocks_of(trainer: Trainer) -> Mapping[str, int]:
    return {"epoch": trainer.current_epoch, "step": trainer.global_step}


class Plan:
    """Entries that have run are recorded by content, so a plan may be extended before a resume."""

    def __init__(self, written: object) -> None:
        self._entries = read_entries(written)
        self.pending: list[Entry] = list(self._entries)
        self.done: list[str] = []

    def continue_after(self, done: Sequence[str]) -> None:
        """Take `done` for all that has run so far."""
        self.done, self.pending, unmatched = list(done), [], Counter(done)
        for entry in self._entries:
            if unmatched[str(entry)]:
                unmatched[str(entry)] -= 1
            else:
                self.pending.append(entry)
        if vanished := list(unmatched.elements()):
            warn(
                f"The plan no longer has {', '.join(vanished)}, which ran before the checkpoint "
                "and stays in effect. An edited entry counts as a new one, and runs if it is due."
            )

    def due(self, trainer: Trainer) -> list[Entry]:
        now = clocks_of(trainer)
        return [entry for entry in self.pending if entry.time <= now[entry.clock]]

    def run(self, entry: Entry, managers: Sequence[OptimizerManager]) -> None:
        entry.run(managers)
        self.pending.remove(entry)
        self.done.append(str(entry))
