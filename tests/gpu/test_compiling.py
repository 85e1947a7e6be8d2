"""Every kernel compiles for real GPUs, which needs none."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.gpu.compiling import VARIANTS


@pytest.mark.parametrize("capability", [80, 90])
def test_every_variant_compiles_once_and_well(capability):
    done = subprocess.run(
        [sys.executable, "-m", "tests.gpu.compiling", str(capability)],
        cwd=Path(__file__).parents[2],
        env={**os.environ, "TRITON_INTERPRET": "0"},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    variants = json.loads(done.stdout)
    assert len(variants) == 3 * len(
        VARIANTS
    )  # SparseAdam has no dense kernel, and there is a copy.
    for name, variant in variants.items():
        used = variant["instructions"]
        assert variant["builds"] == 1, name
        unwanted = ("div.full", "div.approx", "sqrt.approx", "ld.local")
        assert not [op for op in used if op.startswith(unwanted)], name
        if name.startswith("tick_regions"):
            continue
        assert not [op for op in used if op.startswith("fma")], name
        if name.startswith("step_regions"):
            continue
        vectors = used.get("ld.global.v4.b32"), used.get("st.global.v4.b32")
        assert vectors == ((2, 2) if name == "copy_runs" else (5, 4)), name
        # The path for any address must not have taken on the other's alignment.
        word = "b8" if name == "copy_runs" else "b32" if "float32" in name else "b16"
        assert used.get(f"st.global.{word}", 0) >= 4, name
        assert not [op for op in used if op.startswith("st.shared")], name
