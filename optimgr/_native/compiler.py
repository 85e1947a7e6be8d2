"""How kernels are compiled, and the few machine operations that numba has no name for."""

from typing import Any

import numba
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

# No fastmath: a value must round the same in a vector lane as in a loop's tail, or results would
# depend on where state lies and on the number of threads.
_COMMON = {"error_model": "numpy", "no_cfunc_wrapper": True}
SETTINGS = {**_COMMON, "no_cpython_wrapper": True}  # For what only kernels call.
called = numba.njit(**SETTINGS)
inlined = numba.njit(**SETTINGS, forceinline=True)
kernel = numba.njit(**_COMMON, cache=True)
# For one that starts threads. They may need the GIL to allocate, as they do under tracemalloc.
parallel_kernel = numba.njit(**_COMMON, cache=True, nogil=True)

BYTES = ir.IntType(8).as_pointer()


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
def size_of(_: Any, like: Any) -> Any:
    return types.int64(like), lambda *_: ir.IntType(64)(like.bitwidth // 8)


@intrinsic
def cast(_: Any, value: Any, like: Any) -> Any:
    """`value` in the type of `like`, which keeps float32 arithmetic from widening."""
    return like(value, like), lambda ctx, code, _, args: ctx.cast(code, args[0], value, like)


@intrinsic
def copy_bytes(_: Any, target: Any, source: Any, size: Any) -> Any:
    """The two may overlap."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        written, read = (builder.inttoptr(address, BYTES) for address in args[:2])
        cgutils.raw_memmove(builder, written, read, args[2], 1)

    return types.void(types.int64, types.int64, types.int64), emit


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


@intrinsic
def prefetch(_: Any, address: Any) -> Any:
    """Start loading a cache line. Any address is safe."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> None:
        flag = ir.IntType(32)
        signature = ir.FunctionType(ir.VoidType(), [BYTES, flag, flag, flag])
        function = cgutils.get_or_insert_function(builder.module, signature, "llvm.prefetch.p0")
        builder.call(function, [builder.inttoptr(args[0], BYTES), flag(0), flag(3), flag(1)])

    return types.void(types.int64), emit


@intrinsic
def call_c(_: Any, address: Any, first: Any, second: Any) -> Any:
    """Call `int f(void *, void *)`. An address, unlike a ctypes object, can be cached."""

    def emit(_: Any, builder: Any, __: Any, args: Any) -> Any:
        signature = ir.FunctionType(ir.IntType(32), [BYTES, BYTES])
        function = builder.inttoptr(args[0], signature.as_pointer())
        return builder.call(function, [builder.inttoptr(arg, BYTES) for arg in args[1:]])

    return types.int32(types.int64, types.int64, types.int64), emit
