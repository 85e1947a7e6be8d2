"""Which entries of a plan have run, and which are due."""

from collections import Counter
from collections.abc import Mapping, Sequence

from torch import Tensor

from optimgr._errors import warn
from optimgr._manager import OptimizerManager
from optimgr._plans.entries import Entry, read_entries

Now = Mapping[str, int]  # What each clock shows.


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

    def run_what_is_due(self, now: Now, managers: Sequence[OptimizerManager]) -> bool:
        """Says whether anything was."""
        due = [entry for entry in self.pending if entry.time <= now[entry.clock]]
        for entry in due:
            before = _managed(managers)
            entry.run(managers)
            self.pending.remove(entry)
            self.done.append(str(entry))
            # If nobody cleared the gradient of a newcomer, it is the sum of all batches so far.
            for tensor in _managed(managers) - before:
                tensor.grad = None
        return bool(due)


def _managed(managers: Sequence[OptimizerManager]) -> set[Tensor]:
    return {p for manager in managers for group in manager.groups for p in group.params}
