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

from optimgr._kernels.routing import IMPORTED_IN
from optimgr._native.compiler import BYTES
from optimgr._native.subroutines import inlined, lowered
from optimgr._native.symbols import openmp_fork

GRAIN = 16_384  # Numbers to step per thread, below which waking it costs more than it saves.
_SHARES_PER_THREAD = 8  # So that a thread that starts late or runs slowly holds nobody up.
_INT = ir.IntType(32)
_WORKER = ir.FunctionType(ir.VoidType(), [BYTES])
_FORK = ir.FunctionType(ir.VoidType(), [_WORKER.as_pointer(), BYTES, _INT, _INT])


@ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint)
def _fork_in_python(worker: int, job: int, threads: int, _: int) -> None:
    """Stands in for `GOMP_parallel` where torch has none, as on Windows."""
    work = ctypes.CFUNCTYPE(None, ctypes.c_void_p)(worker)  # A call gives up the GIL.
    with ThreadPoolExecutor(threads - 1) as helpers:
        with suppress(RuntimeError):  # Whatever threads there are take all the shares.
            for _ in range(threads - 1):
                helpers.submit(work, job)
        work(job)


_IN_PYTHON = ctypes.cast(_fork_in_python, ctypes.c_void_p).value or 0
_fork = openmp_fork() or _IN_PYTHON


def crew() -> tuple[int, int]:
    """What a kernel needs to start threads: a function's address, and how many it may use."""
    # An OpenMP pool does not survive a fork: a child that uses it hangs or dies.
    return _fork, torch.get_num_threads() if os.getpid() == IMPORTED_IN else 1


def shared(body: Callable[..., None]) -> Any:
    """Make `body(thread, low, high, *args)` callable as `(crew, total, grain, args)`.

    It runs on shares that cover `range(total)`, with a thread for each `grain` at most. Threads
    are numbered from 0. Its caller must be a `parallel_kernel`.
    """
    run = _outlined(body)

    def share_out(crew: Any, total: Any, grain: Any, args: Any) -> None:
        threads = max(min(crew[1], total // grain), 1)
        shares = threads * _SHARES_PER_THREAD if threads > 1 else 1
        if not run(crew[0], threads, total, total // shares + 1, args):
            raise RuntimeError("A kernel failed.")

    return inlined(share_out)


def _outlined(body: Any) -> Any:
    @intrinsic
    def run(_: Any, fork: Any, threads: Any, total: Any, size: Any, args: Any) -> Any:
        """Whether every share succeeded."""
        compiled = lowered(body, (*[types.int64] * 3, *args))

        def emit(context: Any, builder: Any, _: Any, values: Any) -> Any:
            fork, threads, total, size, args = values
            context.add_linking_libs([compiled.library])
            fields = [total.type(0), total, size, args, cgutils.true_bit, total.type(0)]
            job = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, fields))
            worker, address = _worker(context, builder, compiled, job), builder.bitcast(job, BYTES)
            with builder.if_else(builder.icmp_signed(">", threads, threads.type(1))) as (many, one):
                with many:
                    start = builder.inttoptr(fork, _FORK.as_pointer())
                    builder.call(start, [worker, address, builder.trunc(threads, _INT), _INT(0)])
                with one:
                    builder.call(worker, [address])
            return builder.load(cgutils.gep_inbounds(builder, job, 0, 4))

        return types.boolean(*[types.int64] * 4, args), emit

    return run


def _worker(context: Any, caller: Any, compiled: Any, like: Any) -> Any:
    """A C function that takes shares of a job until none is left."""
    worker = ir.Function(caller.module, _WORKER, caller.module.get_unique_name("worker"))
    worker.linkage = "internal"
    builder = ir.IRBuilder(worker.append_basic_block())
    take, work, done = (worker.append_basic_block() for _ in range(3))
    job = builder.bitcast(worker.args[0], like.type)
    taken, *constants, sound, started = (cgutils.gep_inbounds(builder, job, 0, i) for i in range(6))
    total, size, args = map(builder.load, constants)
    thread = builder.atomic_rmw("add", started, size.type(1), "monotonic")
    builder.branch(take)
    with builder.goto_block(take):
        low = builder.atomic_rmw("add", taken, size, "monotonic")
        builder.cbranch(builder.icmp_signed("<", low, total), work, done)
    with builder.goto_block(work):
        high = builder.add(low, size)
        high = builder.select(builder.icmp_signed("<", high, total), high, total)
        given = [thread, low, high, *cgutils.unpack_tuple(builder, args)]
        call = context.call_internal_no_propagate
        status, _ = call(builder, compiled.fndesc, compiled.signature, given)
        with builder.if_then(status.is_error, likely=False):
            builder.store(cgutils.false_bit, sound)
        builder.branch(take)
    with builder.goto_block(done):
        builder.ret_void()
    return worker
