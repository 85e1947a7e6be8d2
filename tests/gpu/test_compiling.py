"""Every kernel compiles for real GPUs, which needs none."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest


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
    assert len(variants) == 4 * 3 * 2 + 1
    for name, variant in variants.items():
        used = variant["instructions"]
        assert variant["builds"] == 1, name
        vectors = used.get("ld.global.v4.b32"), used.get("st.global.v4.b32")
        assert vectors == ((2, 2) if name == "copy" else (5, 4)), name
        # The path for any address must not have taken on the other's alignment.
        word = "b8" if name == "copy" else "b32" if "float32" in name else "b16"
        assert used.get(f"st.global.{word}", 0) >= 4, name
        unwanted = ("div.full", "div.approx", "sqrt.approx", "fma", "ld.local", "st.shared")
        assert not [op for op in used if op.startswith(unwanted)], name
