import sys

import pytest


@pytest.fixture(autouse=True)
def _in_a_scratch_folder(tmp_path, monkeypatch):
    """Trainers write logs and checkpoints to the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture(autouse=True)
def _with_a_fresh_accelerator_state():
    """accelerate keeps its settings, such as the precision, in singletons."""
    yield
    if state := sys.modules.get("accelerate.state"):
        state.AcceleratorState._reset_state(reset_partial_state=True)
        state.GradientState._reset_state()
