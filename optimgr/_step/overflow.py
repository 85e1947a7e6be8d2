"""GradScaler's verdict on a step, left on the device as it is for a fused optimizer."""

import attrs
import torch
from torch import Tensor


class Overflowed(Exception):
    """The step is to be skipped. It is raised while planning, so nothing has changed."""


@attrs.define
class Overflow:
    flag: Tensor  # A float32 that is not 0 if some gradient was not finite.
    _is_ruled_out: bool = False

    def flag_on(self, device: torch.device) -> Tensor | None:
        """For a kernel there to heed. One on another device cannot, so it is ruled out."""
        if device == self.flag.device:
            return self.flag
        self.rule_out()
        return None

    def rule_out(self) -> None:
        """For work that the device cannot call off by itself. The first call waits for it."""
        if not self._is_ruled_out and self.flag:
            raise Overflowed
        self._is_ruled_out = True
