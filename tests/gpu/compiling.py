"""Compile every kernel through its real launch code, for a GPU that need not be there.

`python -m tests.gpu.compiling sm_90` prints what came out, as JSON. It has a process of its own
because Triton cannot compile once it has been imported as an interpreter.
"""

import json
import os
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
from optimgr._kernels.gpu import launching
from optimgr._kernels.gpu.backend import TritonBackend
from optimgr._optimizers import known
from tests.gpu.cases import OPTIONS

# Rules compute in float32 whatever is stored, so one of them stands for all in the other dtypes.
VARIANTS = [(cls, torch.float32) for cls in (*OPTIONS, optim.SparseAdam) if cls is not optim.AdamW]
VARIANTS += [(optim.Adam, torch.float16), (optim.Adam, torch.bfloat16)]
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
INSTRUCTION = re.compile(
    r"\b(?:(?:ld\.global|st\.global|ld\.local|st\.shared|div|sqrt|fma)\.|(?:global|buffer|scratch)_(?:load|store))[\w.]+"
)


def variants_for(target):
    """Rules differ only in arithmetic, so a quick run gives most of them to one target."""
    is_thorough = target == "sm_90" or "OPTIMGR_EXAMPLES" in os.environ
    return [
        (cls, dtype) for cls, dtype in VARIANTS if is_thorough or cls in (optim.Adam, optim.ASGD)
    ]


def compile_instead_of_launching(target):
    """Returns the list that the kernel of each launch goes to."""
    kernels, run = [], triton.JITFunction.run
    driver = SimpleNamespace(
        get_current_device=lambda: 0,
        get_current_stream=lambda device: 0,
        get_current_target=lambda: TARGETS[target],
    )
    triton.runtime.driver.set_active(driver)
    launching._WARP = TARGETS[target].warp_size
    triton.JITFunction.run = lambda *args, warmup, **kwargs: kernels.append(
        run(*args, warmup=True, **kwargs)
    )
    return kernels


def describe(kernels):
    builds, code = len({kernel.hash for kernel in kernels}), kernels[0].asm
    found = INSTRUCTION.findall(code["ptx" if "ptx" in code else "amdgcn"])
    return {"builds": builds, "instructions": Counter(found)}


def main(target):
    kernels, found = compile_instead_of_launching(target), {}
    # Left to itself, Triton builds anew for 1, for multiples of 16 and for 64-bit integers.
    cases = ((1, 1, 0.1), (16, 32, 0.01), (7, 2**33 + 5, 1.0))
    for cls, dtype in variants_for(target):
        rule, lane = known.rule_for(cls), tables.Lane(torch.device("cpu"), dtype)
        backend, tensor = TritonBackend(rule), torch.zeros(4, dtype=dtype)
        region = 1, tables.Rows(torch.arange(3), 1), (), [tensor]
        touch = tables.Touch(tensor, *region, grids=[tensor.int()])
        for count, step, lr in cases:
            spans, options = np.ones((tables.FIELDS, count), np.int64), np.zeros(2, rule.record)
            spans[tables.STEP], options["lr"] = step, lr
            if rule.packs:
                backend.plan_spans(spans, options, lane)()
            backend.plan_regions([touch] * count, options, lane)()
        for name in {kernel.name for kernel in kernels}:
            found[f"{name} {rule.name} {dtype}"] = describe([k for k in kernels if k.name == name])
        kernels.clear()
    for count, *_ in cases:
        memory, offsets = torch.empty(64, dtype=torch.uint8), 2 * np.arange(count)
        ones = np.ones(count, np.int64)
        backend.copy(tables.Transfer(memory, offsets, [memory.clone()], 0 * ones, offsets, ones))
    return {**found, "copy_runs": describe(kernels)}


if __name__ == "__main__":
    print(json.dumps(main(sys.argv[1])))
