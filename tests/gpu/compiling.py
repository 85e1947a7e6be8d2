"""Compile every kernel through its real launch code, for a GPU that need not be there.

`python -m tests.gpu.compiling 90` prints what came out, as JSON. It has a process of its own
because Triton cannot compile once it has been imported as an interpreter.
"""

import itertools
import json
import re
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from optimgr._kernels import tables
from optimgr._kernels.gpu.backend import TritonBackend
from optimgr._optimizers import known

RULES = {name: getattr(known, name).record for name in ("SGD", "ADAM", "ADAGRAD", "RMSPROP")}
DTYPES = ("float32", "float16", "bfloat16")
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
    instructions = Counter(INSTRUCTION.findall(kernels[0].asm["ptx"]))
    kernels.clear()
    return {"builds": builds, "instructions": instructions}


def main(capability):
    kernels, backend, found = compile_instead_of_launching(capability), TritonBackend(), {}
    # Left to itself, Triton builds anew for 1, for multiples of 16 and for 64-bit integers.
    cases = ((1, 1, 0.1), (16, 32, 0.01), (7, 2**33 + 5, 1.0))
    for rule, dtype, clocked in itertools.product(RULES, DTYPES, (False, True)):
        lane = tables.Lane(torch.device("cpu"), getattr(torch, dtype))
        for count, step, lr in cases:
            spans, options = np.ones((tables.FIELDS, count), np.int64), np.zeros(count, RULES[rule])
            spans[tables.STEP], options["lr"] = step, lr
            backend.step(spans, options, lane, clocked=clocked)
        found[f"{rule}-{dtype}-{'clocked' if clocked else 'plain'}"] = describe(kernels)
    for count, *_ in cases:
        memory, offsets = torch.empty(64, dtype=torch.uint8), 2 * np.arange(count)
        ones = np.ones(count, np.int64)
        backend.copy(tables.Transfer(memory, offsets, [memory.clone()], 0 * ones, offsets, ones))
    return {**found, "copy": describe(kernels)}


if __name__ == "__main__":
    print(json.dumps(main(int(sys.argv[1]))))
