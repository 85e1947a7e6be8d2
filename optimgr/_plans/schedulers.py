"""Keeping attached exactly the schedulers that a trainer steps, as it swaps one for another."""

from collections.abc import Iterable
from typing import Any

import attrs
from torch.optim.swa_utils import SWALR

from optimgr._errors import InvalidTypeError, OptimgrError, warn
from optimgr._manager import OptimizerManager
from optimgr._plans import insides


@attrs.define(eq=False)
class Schedulers:
    manager: OptimizerManager
    _known: list[Any] = attrs.Factory(list)
    _earlier: list[Any] = attrs.Factory(list)

    def follow(self, stepped: Iterable[Any]) -> None:
        """One that cannot be attached goes on as it would without a manager."""
        before, self._known = self._known, list(stepped)
        gone = [old for old in (*before, *self._earlier) if not any(old is s for s in self._known)]
        # Weight averaging anneals from where they left each rate, which a new group has to know.
        self._earlier = gone if any(isinstance(each, SWALR) for each in self._known) else []
        for scheduler in () if self._earlier else gone:
            insides.detach(self.manager, scheduler)
        for scheduler in self._known:
            if not any(scheduler is each for each in before):
                self._attach(scheduler)

    def _attach(self, scheduler: Any) -> None:
        try:
            self.manager.attach(scheduler)
        except InvalidTypeError:
            pass  # It shows nothing that could be kept aligned.
        except OptimgrError as refusal:
            warn(f"{type(scheduler).__name__} will not follow groups that come and go. {refusal}")
