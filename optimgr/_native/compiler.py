"""How kernels are compiled, and the few machine operations that numba has no name for."""

import functools
import hashlib
import secrets
import zlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.bytecode import FunctionIdentity
from numba.core.caching import FunctionCache, IndexDataCacheFile
from numba.extending import intrinsic

BYTES = ir.IntType(8).as_pointer()

# numba tells symbols apart by serial numbers, which start over in each process. Kernels that two
# processes compiled for different optimizers would have one name, and a third would mix them up.
FunctionIdentity._unique_ids = iter(functools.partial(secrets.randbits, 62), None)


def kernel(function: Callable[..., Any], *, nogil: bool = False) -> Any:
    """An entry point. What it compiles is kept on disk, where that can be written."""
    dispatcher = numba.njit(error_model="numpy", no_cfunc_wrapper=True, nogil=nogil)(function)
    with suppress(RuntimeError, OSError):
        dispatcher._cache = _Cache(function)
    return dispatcher


def parallel_kernel(function: Callable[..., Any]) -> Any:
    """One that starts threads. They may need the GIL to allocate, as they do under tracemalloc."""
    return kernel(function, nogil=True)


def compiled_for(entry_point: Any, *arguments: Any) -> Any:
    """A kernel for arguments of exactly these types, which it does not check again."""
    return entry_point.compile(tuple(map(numba.typeof, arguments)))


class _Cache(FunctionCache):  # type: ignore[misc]
    """numba's raises on a full disk, and on a file that is cut short."""

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file = _Files(self.cache_path, self._impl.filename_base, None)

    def save_overload(self, *args: Any) -> None:
        with suppress(OSError):
            super().save_overload(*args)

    def load_overload(self, *args: Any) -> Any:
        with suppress(OSError, EOFError, UnpicklingError):
            return super().load_overload(*args)
        return None


class _Files(IndexDataCacheFile):  # type: ignore[misc]
    """A file for each compiled kernel, named for all that went into it.

    numba notices changes only in the file of the entry point. It also numbers its files in an
    index, so two processes that compile at once can claim the same one.
    """

    def save(self, key: Any, data: Any) -> None:
        self._save_data(self._name(key), data)

    def load(self, key: Any) -> Any:
        return self._load_data(self._name(key))

    def _name(self, key: Any) -> str:
        inputs = repr((self._index_name, key, self._version, _sources()))
        return f"{hashlib.sha256(inputs.encode()).hexdigest()[:32]}.nbc"


@functools.cache
def _sources() -> int:
    """A checksum of all the code that goes into kernels."""
    package, folders = Path(__file__).parents[1], ("_kernels", "_native", "_optimizers")
    paths = sorted(path for folder in folders for path in (package / folder).rglob("*.py"))
    return zlib.crc32(b"".join(map(Path.read_bytes, paths)))


@intrinsic
def pointer(_: Any, address: Any, like: Any) -> Any:
    """A pointer to numbers of the type of `like`."""
    signature = (to := types.CPointer(like))(types.int64, like)
    return signature, lambda context, code, _, a: code.inttoptr(a[0], context.get_value_type(to))


@intrinsic(prefer_literal=True)
def scratch(_: Any, words: Any) -> Any:
    """The address of a constant number of words on the stack."""

    def emit(_: Any, builder: Any, *__: Any) -> Any:
        word = ir.IntType(64)
        return builder.ptrtoint(cgutils.alloca_once(builder, word, words.literal_value), word)

    return types.int64(words), emit


@intrinsic
def on_stack(_: Any, record: Any) -> Any:
    """A copy that no write to an address can change, so that a loop need not read it again."""

    def emit(context: Any, builder: Any, _: Any, args: Any) -> Any:
        copy = cgutils.alloca_once(builder, context.get_data_type(record))
        cgutils.raw_memcpy(builder, copy, args[0], ir.IntType(64)(record.size), 1)
        return copy

    return record(record), emit


@intrinsic
def size_of(_: Any, like: Any) -> Any:
    return types.int64(like), lambda *_: ir.IntType(64)(like.bitwidth // 8)


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    """The two may overlap."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        written, read = (builder.inttoptr(address, BYTES) for address in args[:2])
        cgutils.raw_memmove(builder, written, read, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


@intrinsic
def fill_bytes(_: Any, target: Any, byte: Any, size: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        cgutils.memset(builder, builder.inttoptr(args[0], BYTES), args[2], args[1])

    return types.void(types.int64, types.uint8, types.int64), emit


@intrinsic
def stream_16_bytes(_: Any, target: Any, source: Any) -> Any:
    """Copy to an aligned target without first reading it into the cache. `fence` must follow."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        vector = ir.VectorType(ir.IntType(64), 2).as_pointer()
        written, read = (builder.inttoptr(address, vector) for address in args)
        store = builder.store(builder.load(read, align=1), written, align=16)
        store.set_metadata("nontemporal", builder.module.add_metadata([ir.IntType(32)(1)]))

    return types.void(types.int64, types.int64), emit


@intrinsic
def fence(_: Any) -> Any:
    def emit(_: Any, builder: Any, *__: Any) -> None:
        builder.fence("seq_cst")

    return types.void(), emit


def _prefetching(locality: int) -> Any:
    @intrinsic
    def prefetch(_: Any, address: Any) -> Any:
        """Start loading a cache line. Any address is safe."""

        def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
            flag = ir.IntType(32)
            signature = ir.FunctionType(ir.VoidType(), [BYTES, flag, flag, flag])
            function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
            line = builder.inttoptr(args[0], BYTES)
            builder.call(function, [line, flag(0), flag(locality), flag(1)])

        return types.void(types.int64), emit

    return prefetch


prefetch, prefetch_far = _prefetching(3), _prefetching(2)  # To the first level; to the second.


@intrinsic
def call_c(_: Any, address: Any, first: Any, second: Any) -> Any:
    """Call `int f(void *, void *)`. An address, unlike a ctypes object, can be cached."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        signature = ir.FunctionType(ir.IntType(32), [BYTES, BYTES])
        function = builder.inttoptr(args[0], signature.as_pointer())
        return builder.call(function, [builder.inttoptr(arg, BYTES) for arg in args[1:]])

    return types.int32(types.int64, types.int64, types.int64), emit
