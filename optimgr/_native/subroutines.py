"""Functions that only kernels call.

numba would optimise each and generate its machine code, and then do both again for every level of
callers. That is slow, and unsound: generating code for `base + offset`, LLVM may take the offset
for the pointer, and the next round would drop the branch in which that is null. So these are only
lowered, and LLVM sees a kernel once, as a whole.
"""

import functools
from collections.abc import Callable
from typing import Any

from numba import types
from numba.core import cgutils
from numba.core.codegen import JITCodeLibrary
from numba.core.compiler import Flags, compile_extra
from numba.core.registry import cpu_target
from numba.extending import intrinsic


class _Unbuilt(JITCodeLibrary):  # type: ignore[misc]
    def _optimize_final_module(self) -> None:
        pass

    def _finalize_final_module(self) -> None:
        self._finalized = True


@functools.cache
def lowered(function: Callable[..., Any], arguments: tuple[Any, ...], inline: bool = False) -> Any:
    """numba's result of compiling `function` for those types, to be linked into a kernel."""
    flags, typing, target = Flags(), cpu_target.typing_context, cpu_target.target_context
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.nrt = True
    flags.error_model, flags.forceinline = "numpy", inline
    library = _Unbuilt(target.codegen(), function.__qualname__)
    return compile_extra(typing, target, function, arguments, None, flags, {}, library)


def called(function: Callable[..., Any], *, inline: bool = False) -> Any:
    """It takes its arguments by position."""

    def typed(_: Any, *arguments: Any) -> Any:
        found = lowered(function, arguments := tuple(map(types.unliteral, arguments)), inline)

        def emit(context: Any, builder: Any, _: Any, given: Any) -> Any:
            context.add_linking_libs([found.library])
            values = cgutils.unpack_tuple(builder, given[0], len(arguments))
            return context.call_internal(builder, found.fndesc, found.signature, values)

        return found.signature.return_type(types.StarArgTuple.from_types(arguments)), emit

    return intrinsic(typed)


def inlined(function: Callable[..., Any]) -> Any:
    return called(function, inline=True)
