import runpy
from pathlib import Path

import pytest

EXAMPLE = Path(__file__).parents[2] / "examples" / "staged_unfreezing.py"


@pytest.mark.filterwarnings("ignore::lightning.pytorch.utilities.warnings.PossibleUserWarning")
def test_a_killed_run_of_distilbert_resumes_to_the_same_weights(capsys):
    runpy.run_path(str(EXAMPLE))["main"]()
    printed = capsys.readouterr().out
    assert printed.count("epoch 2:") == 3  # In the heading, and in the two runs that end it.
    assert "bit for bit" in printed
