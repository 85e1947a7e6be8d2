"""Every kernel compiles for real GPUs, which needs none."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import triton
from torch import optim

from tests.gpu.compiling import variants_for

# Triton 3.6 reads a region's gradient twice, and any reduction stores to shared memory twice.
REREADS, SHARED_STORES = (1, 4) if triton.__version__.startswith("3.6.") else (0, 2)


def compiled_for(target):
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compiling", target],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    variants = json.loads(done.stdout)
    dense = [cls for cls, _ in variants_for(target) if cls is not optim.SparseAdam]
    assert len(variants) == 4 * len(variants_for(target)) + len(dense) + 1  # The last is the copy.
    assert [name for name, variant in variants.items() if variant["builds"] != 1] == []
    return {name: Counter(variant["instructions"]) for name, variant in variants.items()}


@pytest.mark.parametrize("target", ["sm_80", "sm_90"])
def test_every_variant_compiles_once_and_well_for_nvidia(target):
    for name, used in compiled_for(target).items():
        unwanted = ("div.full", "div.approx", "sqrt.approx", "ld.local")
        assert not [op for op in used if op.startswith(unwanted)], name
        if (kernel := name.split()[0]) not in ("step_spans", "step_regions", "copy_runs"):
            continue
        assert not [op for op in used if op.startswith("fma")], name
        # Regions have several kinds of gradient, and sums in float32. Asking whether any thread
        # still has a repeat to add goes through shared memory.
        loads, stores, shared = {
            "copy_runs": (2, 2, 0),
            "step_spans": (5, 4, 0),
            "step_regions": ((7 if "float32" in name else 8) + REREADS, 4, SHARED_STORES),
        }[kernel]
        assert (used["ld.global.v4.b32"], used["st.global.v4.b32"]) == (loads, stores), name
        assert sum(n for op, n in used.items() if op.startswith("st.shared")) == shared, name
        # The path for any address must not have taken on the other's alignment.
        word = "b8" if name == "copy_runs" else "b32" if "float32" in name else "b16"
        assert used[f"st.global.{word}"] >= 4, name


def test_every_variant_compiles_once_and_with_vectors_for_amd():
    for name, used in compiled_for("gfx942").items():
        assert not [op for op in used if op.startswith("scratch")], name
        if name.startswith(("step_", "copy_")):
            assert used["global_store_dwordx4"] + used["buffer_store_dwordx4"] >= 2, name
