import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "lisa.py"
pytestmark = pytest.mark.ecosystem


def test_a_few_layers_at_a_time_learn_with_a_fraction_of_the_state(capsys):
    full, lisa = runpy.run_path(str(EXAMPLE))["main"](steps=6, period=2).values()
    assert lisa.state_bytes < full.state_bytes / 5
    assert lisa.loss_after < lisa.loss_before == full.loss_before
    assert capsys.readouterr().out.count(" MiB") == 2
