"""Which backend serves which lane, loaded on first use and given up on when it fails."""

import importlib
import os
import warnings
from typing import Any

import numpy as np
import torch

from optimgr._errors import InvalidValueError, suggest
from optimgr._kernels import reference
from optimgr._kernels.tables import Backend, Lane, Transfer

CHOICES = ("auto", "torch", "numba")
_MODULES = {"numba": "optimgr._kernels.cpu.backend"}
_IMPORTED_IN = os.getpid()


def in_forked_child() -> bool:
    """An OpenMP pool does not survive a fork: a child that uses it hangs or dies."""
    return os.getpid() != _IMPORTED_IN


class Backends:
    """One manager's view of the backends, for the update `rule` of its optimizer, if it has one."""

    def __init__(self, choice: str, rule: np.dtype[Any] | None) -> None:
        if choice not in CHOICES:
            hint = suggest(str(choice), CHOICES)
            raise InvalidValueError(f"backend must be one of {CHOICES}, not {choice!r}.{hint}")
        self.choice = choice
        self.rule = rule
        self.failures: dict[str, str] = {}
        self.loaded: dict[str, Any] = {}
        self._ready: dict[tuple[Lane, bool], Backend | None] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Backends, (self.choice, self.rule)

    @property
    def enabled(self) -> bool:
        return self.rule is not None and self.choice != "torch"

    def name_for(self, lane: Lane) -> str | None:
        """The backend that is meant for `lane`, without loading it."""
        if self.enabled and lane.device.type == "cpu":
            return "numba" if lane.dtype in (torch.float32, torch.float64) else None
        return None

    def get(self, lane: Lane, *, clocked: bool = False) -> Backend | None:
        """A backend that is ready to step `lane`, or None to use the optimizer's own code."""
        if (lane, clocked) not in self._ready:
            self._ready[lane, clocked] = self._prepare(lane, clocked)
        return self._ready[lane, clocked]

    def copy(self, transfer: Transfer) -> None:
        """Copy with a tuned kernel if one is in use on that device, else with torch operations."""
        for (lane, _), backend in self._ready.items():
            if backend is not None and lane.device == transfer.target.device:
                return backend.copy(transfer)
        return reference.copy(transfer)

    def _prepare(self, lane: Lane, clocked: bool) -> Backend | None:
        name = self.name_for(lane)
        if name is None or name in self.failures:
            return None
        try:
            module: Any = importlib.import_module(_MODULES[name])
            module.prepare(self.rule, lane, clocked=clocked)
        except Exception as error:  # A compiler can fail in any way, and training must go on.
            self.failures[name] = f"{type(error).__name__}: {str(error).strip()[:200]}"
            self.loaded.pop(name, None)
            self._ready.clear()
            warnings.warn(
                f"optimgr cannot use {name} ({self.failures[name]}). Training goes on through "
                "torch, which is slower. Pass backend='torch' to choose that yourself.",
                RuntimeWarning,
                stacklevel=2,
            )
            return None
        backend: Backend = module
        self.loaded[name] = backend
        return backend
