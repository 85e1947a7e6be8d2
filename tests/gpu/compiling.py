"""Compile every kernel through its real launch code, for a GPU that need not be there.

`python -m tests.gpu.compiling 90` prints what came out, as JSON. It has a process of its own
because Triton cannot compile once it has been imported as an interpreter.
"""

import json
import re
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import torch
import triton
from torch import optim
from triton.backends.compiler import GPUTarget

from optimgr._kernels import tables
from optimgr._kernels.gpu.backend import TritonBackend
from optimgr._optimizers import known
from tests.gpu.cases import OPTIONS

# Rules compute in float32 whatever is stored, so one of them stands for all in the other dtypes.
VARIANTS = [(cls, torch.float32) for cls in (*OPTIONS, optim.SparseAdam) if cls is not optim.AdamW]
VARIANTS += [(optim.Adam, torch.float16), (optim.Adam, torch.bfloat16)]
INSTRUCTION = re.compile(r"\b(?:ld\.global|st\.global|ld\.local|st\.shared|div|sqrt|fma)\.[\w.]+")


def compile_instead_of_launching(capability):
    """Returns the list that the kernel of each launch goes to."""
    kernels, run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    triton.runtime.driver.set_active(driver)
    triton.JITFunction.run = lambda *args, warmup, **kwargs: kernels.append(
        run(*args, warmup=True, **kwargs)
    )
    return kernels


def describe(kernels):
    builds = len({kernel.hash for kernel in kernels})
    return {"builds": builds, "instructions": Counter(INSTRUCTION.findall(kernels[0].asm["ptx"]))}


def main(capability):
    kernels, found = compile_instead_of_launching(capability), {}
    # Left to itself, Triton builds anew for 1, for multiples of 16 and for 64-bit integers.
    cases = ((1, 1, 0.1), (16, 32, 0.01), (7, 2**33 + 5, 1.0))
    for cls, dtype in VARIANTS:
        rule, lane = known.rule_for(cls), tables.Lane(torch.device("cpu"), dtype)
        backend, tensor = TritonBackend(rule), torch.zeros(4, dtype=dtype)
        region = 1, None, [(range(2),)], [], tensor, None, None
        touch = tables.Touch(tensor, 0, [], *region, [tensor.int()], tables.Clock())
        for count, step, lr in cases:
            spans, options = np.ones((tables.FIELDS, count), np.int64), np.zeros(2, rule.record)
            spans[tables.STEP], options["lr"] = step, lr
            if rule.packs:
                backend.step(spans, options, lane)
            backend.plan([touch] * count, options, lane)()
        for name in {kernel.name for kernel in kernels}:
            found[f"{name} {rule.name} {dtype}"] = describe([k for k in kernels if k.name == name])
        kernels.clear()
    for count, *_ in cases:
        memory, offsets = torch.empty(64, dtype=torch.uint8), 2 * np.arange(count)
        ones = np.ones(count, np.int64)
        backend.copy(tables.Transfer(memory, offsets, [memory.clone()], 0 * ones, offsets, ones))
    return {**found, "copy_runs": describe(kernels)}


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]))))
