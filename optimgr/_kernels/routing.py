"""Which backend serves which lane, loaded on first use and given up on when it fails."""

import importlib.util
import os
import pkgutil
from typing import Any, cast

import torch

from optimgr._columns import collector_paused
from optimgr._errors import ConflictError, check_choice, warn
from optimgr._kernels import reference
from optimgr._kernels.devices import is_out_of_memory, unless_out_of_memory
from optimgr._kernels.tables import Backend, Lane, Transfer
from optimgr._optimizers.rule import Rule

CHOICES = ("auto", "torch", "numba", "triton")
_CLASSES = {
    "numba": "optimgr._kernels.cpu.backend:NumbaBackend",
    "triton": "optimgr._kernels.gpu.backend:TritonBackend",
}
_DTYPES = {
    "numba": (torch.float32, torch.float64, torch.bfloat16),
    "triton": (torch.float32, torch.float16, torch.bfloat16),
}
IMPORTED_IN = os.getpid()  # Noted now, as a backend may first load in a forked child.


class Backends:
    """One manager's view of the backends, for the `rule` of its optimizer."""

    def __init__(self, choice: str, rule: Rule) -> None:
        check_choice("backend", choice, CHOICES)
        if choice == "triton" and not _has_triton():
            raise ConflictError("Triton is not installed. Install it, or use backend='auto'.")
        if choice == "triton" and not (_interprets() or torch.cuda.is_available()):
            raise ConflictError(
                "backend='triton' needs a CUDA device, and torch finds none. Use backend='auto', "
                "or set TRITON_INTERPRET=1 to run the kernels on CPU tensors, slowly."
            )
        self.choice, self.rule = choice, rule
        self.enabled = rule.kernel is not None and choice != "torch"
        self.packs = self.enabled and rule.packs
        self.failures: dict[str, str] = {}
        self.loaded: dict[str, Any] = {}
        self.captured = False  # Whether a CUDA graph has the addresses of the state built in.
        self._graph_is_current = False
        self._ready: dict[tuple[Lane, bool], Backend | None] = {}

    def notice_capture(self) -> None:
        """Give up the CUDA kernels if a graph is being captured.

        A replay would repeat one table's step counts. Without a kernel nothing is packed either,
        so the state that the graph uses stays where it is.
        """
        if is_capturing():
            self.captured = self._graph_is_current = True

    def outdate_graph(self, verb: str) -> None:
        """Warn, once for each capture. Nobody here can see a replay."""
        if self._graph_is_current:
            self._graph_is_current = False
            warn(
                f"{verb}() came after a step was captured in a CUDA graph. That graph would ignore "
                "the change, and may write to freed memory. Do not replay it; capture a new one."
            )

    def route(self, lane: Lane) -> tuple[str | None, str]:
        """The backend that is meant for `lane`, without loading it, and why."""
        kind, what = lane.device.type, f"{lane.dtype} on {lane.device.type}"
        name = {"cpu": "numba", "cuda": "triton"}.get(kind)
        if kind == "cpu" and self.choice == "triton":
            if not _interprets():
                return None, "Triton takes CPU tensors only with TRITON_INTERPRET=1"
            name = "triton"
        if not self.enabled or name is None or lane.dtype not in _DTYPES[name]:
            return None, f"no kernel for {what}"
        if self.choice not in ("auto", name):
            return None, f"{self.choice} has no kernel for {what}"
        if name == "triton" and not _has_triton():
            return None, "Triton is not installed"
        if name in self.failures:
            return None, f"{name} failed: {self.failures[name]}"
        if kind == "cuda" and self.captured:
            return None, "a step was captured in a CUDA graph"
        return name, what

    def get(self, lane: Lane, *, regional: bool = False) -> Backend | None:
        """A backend that is ready to step `lane`, or None to use the optimizer's own code."""
        if self.captured and lane.device.type == "cuda":
            return None
        if (lane, regional) not in self._ready:
            with unless_out_of_memory():  # That may pass, so the next call tries again.
                self._ready[lane, regional] = self._prepare(lane, regional)
        return self._ready.get((lane, regional))

    def copy(self, transfer: Transfer) -> None:
        """Copy with a tuned kernel if one is in use on that device, else with torch operations."""
        for (lane, regional), backend in self._ready.items():
            if backend is not None and not regional and lane.device == transfer.target.device:
                return backend.copy(transfer)
        return reference.copy(transfer)

    @collector_paused()
    def _prepare(self, lane: Lane, regional: bool) -> Backend | None:
        if (name := self.route(lane)[0]) is None:
            return None
        try:
            backend = self.loaded.get(name) or pkgutil.resolve_name(_CLASSES[name])(self.rule)
            backend.prepare(lane, regional=regional)
        except Exception as error:  # A compiler can fail in any way, and training must go on.
            if is_out_of_memory(error):
                raise
            self.failures[name] = f"{type(error).__name__}: {str(error).strip()[:200]}"
            self.loaded.pop(name, None)
            self._ready.clear()
            warn(
                f"optimgr cannot use {name} ({self.failures[name]}). Training goes on through "
                "torch, which is slower. Pass backend='torch' to choose that yourself.",
                RuntimeWarning,
            )
            return None
        self.loaded[name] = backend
        return cast(Backend, backend)


def is_capturing() -> bool:
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def _has_triton() -> bool:
    return importlib.util.find_spec("triton") is not None


def _interprets() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"
