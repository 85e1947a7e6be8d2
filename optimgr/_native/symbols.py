"""Addresses in torch's libraries and objects, for compiled code. One that is not found is 0."""

import ctypes
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from optimgr._native.tensors import body_of


def dlpack_describer() -> int:
    """torch's C function that describes a tensor."""
    capsule = getattr(Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ != "PyCapsule" or ctypes.sizeof(ctypes.c_void_p) != 8:
        return 0
    signature = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    table = signature(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dlpack_exchange_api")
    if ctypes.c_uint32.from_address(table).value != 1:  # The major version fixes the offsets.
        return 0
    return ctypes.c_void_p.from_address(table + 40).value or 0


def storage_readers() -> dict[str, int]:
    """The functions of torch's stable C interface that tell what memory a tensor has."""
    library = next(Path(torch.__file__).with_name("lib").glob("*torch_cpu.[sd]*"), "")
    names = ("storage_size", "storage_offset", "layout")
    return {name: library and _function(str(library), f"aoti_torch_get_{name}") for name in names}  # type: ignore[misc]


def lists_are_readable() -> bool:
    """Whether a list is a header, a size and a pointer to its items, which the GIL keeps still."""
    if sys.byteorder != "little" or not getattr(sys, "_is_gil_enabled", lambda: True)():
        return False
    sample, header = [object(), object()], object.__basicsize__ // 8
    kind, size, items = _words(id(sample), header + 2)[-3:]
    return (kind, size) == (id(list), 2) and _words(items, 2) == list(map(id, sample))


def links() -> dict[str, int]:
    """How a tensor's objects point to each other, each as the index of a word, found by trial.

    `to_body` is where the handle lies that torch's C interface takes. The others serve only to
    prefetch, and stay because `optimgr bench many-small` needs them: without, its step takes 2.7
    times as long, and is 7.5 times as fast as torch's where it must be 10.
    """

    def index(among: list[Any], word: Any) -> int:
        return among.index(word) if among.count(word) == 1 else 0

    with torch.inference_mode(False):
        tensor, gradient = torch.empty(1, device="cpu"), torch.empty(1, device="cpu")
    found = dict.fromkeys(("to_body", "to_storage", "to_autograd", "to_grad"), 0)
    found["to_body"] = index(_words(id(tensor), Tensor.__basicsize__ // 8), body_of(tensor))
    if found["to_body"]:
        before, tensor.grad = _words(body_of(tensor)), gradient
        after = _words(body_of(tensor))
        appeared = [old == 0 and new > 1 << 16 for old, new in zip(before, after, strict=True)]
        found["to_storage"] = index(after, getattr(tensor.untyped_storage(), "_cdata", None))
        if data := index(appeared, True):
            found.update(to_autograd=data, to_grad=index(_words(after[data]), body_of(gradient)))
    return found


def _words(address: int, count: int = 8) -> list[int]:
    return list((ctypes.c_int64 * count).from_address(address))


def _function(library: str, name: str) -> int:
    function = getattr(ctypes.CDLL(library), name, None)
    return 0 if function is None else ctypes.cast(function, ctypes.c_void_p).value or 0


def openmp() -> tuple[int, int] | None:
    """The functions that start threads and that tell one its number, in torch's OpenMP runtime."""
    fork = _function(library := torch._C.__file__, "GOMP_parallel")
    return (fork, _function(library, "omp_get_thread_num")) if fork else None
