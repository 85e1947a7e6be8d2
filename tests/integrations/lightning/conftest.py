import warnings

import pytest
from lightning.pytorch.utilities.warnings import PossibleUserWarning


@pytest.fixture(autouse=True)
def _without_lightnings_advice():
    warnings.filterwarnings("ignore", category=PossibleUserWarning)
    warnings.filterwarnings("ignore", message=".*LeafSpec")
