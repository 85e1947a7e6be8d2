"""The tests that need CUDA, on the simulated device. That changes torch for good."""

import os
import subprocess
import sys

import pytest

from tests import simulated_cuda
from tests.operations.support import ROOT


def require_the_device():
    try:
        simulated_cuda.built()
    except simulated_cuda.UnavailableError as error:
        (pytest.fail if os.environ.get("OPTIMGR_REQUIRE_SIMULATION") else pytest.skip)(str(error))


def test_all_that_needs_cuda_passes_on_the_simulated_device():
    require_the_device()
    command = [sys.executable, "-m", "pytest", "tests/gpu", "-m", "cuda", "--simulate-cuda", "-qra"]
    done = subprocess.run([*command, "--tb=short"], cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-5000:]
    skipped = [line for line in done.stdout.splitlines() if line.startswith("SKIPPED")]
    assert [line for line in skipped if "a real CUDA" not in line and "2 CUDA" not in line] == []


@pytest.mark.parametrize(("required", "outcome"), [("", pytest.skip), ("1", pytest.fail)])
def test_without_a_compiler_they_skip_unless_required(monkeypatch, required, outcome):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setenv("OPTIMGR_REQUIRE_SIMULATION", required)
    with pytest.raises(outcome.Exception, match="the simulated device needs"):
        require_the_device()
