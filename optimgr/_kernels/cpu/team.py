"""Sharing a kernel's work among torch's own OpenMP threads.

numba's `prange` could, but it takes seconds to compile, changes torch's thread count, and costs a
tenth of a millisecond to set up for each launch.
"""

import ctypes
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import torch
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from optimgr._kernels.cpu.vectors import I32, I64, Code, Value
from optimgr._kernels.routing import IMPORTED_IN
from optimgr._native.compiler import BYTES
from optimgr._native.subroutines import inlined, lowered
from optimgr._native.symbols import openmp

GRAIN = 16_384  # Numbers to step per thread, below which waking it costs more than it saves.
_SHARES_PER_THREAD = 8  # So that a thread that starts late or runs slowly holds nobody up.
_NUMBERER = ir.FunctionType(I32, [])
_WORKER = ir.FunctionType(ir.VoidType(), [BYTES])
_FORK = ir.FunctionType(ir.VoidType(), [_WORKER.as_pointer(), BYTES, I32, I32])


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
def _fork_in_python(worker: int, job: int, threads: int, _: int) -> None:
    """Stands in for `GOMP_parallel` where torch has none, as on Windows."""
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(worker)  # A call gives up the GIL.
    with ThreadPoolExecutor(threads - 1) as helpers:
        with suppress(RuntimeError):  # Whatever threads there are take all the shares.
            for _ in range(threads - 1):
                helpers.submit(work, job)
        work(job)


_IN_PYTHON = ctypes.cast(_fork_in_python, ctypes.c_void_p).value or 0, 0
_runtime = openmp() or _IN_PYTHON


def crew() -> tuple[tuple[int, int], int]:
    """What a kernel needs to start threads: see `openmp`, and how many it may use."""
    # An OpenMP pool does not survive a fork: a child that uses it hangs or dies.
    return _runtime, torch.get_num_threads() if os.getpid() == IMPORTED_IN else 1


def shared(body: Callable[..., None]) -> Any:
    """Make `body(thread, low, high, *args)` callable as `(crew, total, grain, args)`.

    It runs on shares that cover `range(total)`, with a thread for each `grain` at most. Threads
    are numbered from 0. Its caller must be a `parallel_kernel`.
    """
    run = _outlined(body)

    def share_out(crew: Any, total: Any, grain: Any, args: Any) -> None:
        threads = max(min(crew[1], total // grain), 1)
        if not run(crew[0], threads, _SHARES_PER_THREAD if threads > 1 else 1, total, args):
            raise RuntimeError("A kernel failed.")

    return inlined(share_out)


def _outlined(body: Any) -> Any:
    @intrinsic
    def run(_: Any, runtime: Any, threads: Any, each: Any, total: Any, args: Any) -> Any:
        """Whether every share succeeded."""
        compiled = lowered(body, (*[types.int64] * 3, *args))

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            runtime, threads, each, total, args = values
            context.add_linking_libs([compiled.library])
            fork, numberer = cgutils.unpack_tuple(builder, runtime)
            taken = builder.alloca(I64, threads)  # Of each thread's shares.
            cgutils.memset(builder, taken, builder.mul(threads, I64(8)), 0)
            fields = [cgutils.true_bit, I64(0), numberer, threads, each, total, taken, args]
            job = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))
            worker, address = _worker(context, builder, compiled, job), builder.bitcast(job, BYTES)
            with builder.if_else(builder.icmp_signed(">", threads, I64(1))) as (many, one):
                with many:
                    start = builder.inttoptr(fork, _FORK.as_pointer())
                    builder.call(start, [worker, address, builder.trunc(threads, I32), I32(0)])
                with one:
                    builder.call(worker, [address])
            return builder.load(cgutils.gep_inbounds(builder, job, 0, 0))

        return types.boolean(runtime, *[types.int64] * 3, args), emit

    return run


def _worker(context: Any, caller: Any, compiled: Any, like: Any) -> Any:
    """A C function that takes its thread's own shares of a job, and then what is left of others'.

    So a thread mostly has the stretch that it had in the last step, which may be in its cache.
    """
    worker = ir.Function(caller.module, _WORKER, caller.module.get_unique_name("worker"))
    worker.linkage = "internal"
    code = Code(builder := ir.IRBuilder(worker.append_basic_block()))
    job, fields = builder.bitcast(worker.args[0], like.type), range(len(like.allocated_type))
    sound, started, *given = (cgutils.gep_inbounds(builder, job, 0, i) for i in fields)
    *numbers, taken, args = map(builder.load, given)
    numberer, threads, each, total = (Value(code, number) for number in numbers)

    def counted(counter: Any) -> Value:
        return Value(code, builder.atomic_rmw("add", counter, I64(1), "monotonic"))

    def in_pool() -> list[Value]:
        call = builder.call(builder.inttoptr(numberer.held, _NUMBERER.as_pointer()), [])
        return [Value(code, call).to(I64)]

    # `thread` goes by arrival, so it is unique whatever the runtime. `home` is the same each time.
    thread = counted(started)
    (home,) = code.either(numberer != 0, in_pool, lambda: [thread])
    for turn in code.range(threads):
        counter = builder.gep(taken, [(owner := (home + turn) % threads).held])
        # Looking first spares threads that are done from all writing to each other's counters.
        for _ in code.range(each - Value(code, builder.load_atomic(counter, "monotonic", 8))):
            share = owner * each + (number := counted(counter))
            low, high = (total * at // (threads * each) for at in (share, share + 1))
            with code.when((number < each) & (low < high)):
                bounds = [thread.held, low.held, high.held, *cgutils.unpack_tuple(builder, args)]
                call = context.call_internal_no_propagate
                status, _ = call(builder, compiled.fndesc, compiled.signature, bounds)
                with builder.if_then(status.is_error, likely=False):
                    builder.store(cgutils.false_bit, sound)
    builder.ret_void()
    return worker
