import os

import pytest
import torch

# Triton reads this when it is imported, so it has to be set before any test module is.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


def pytest_configure(config):
    # Through torch's own code, every comparison with torch would pass.
    config.addinivalue_line("filterwarnings", "error:optimgr cannot use")


def pytest_collection_modifyitems(items):
    """Two workers would compile each kernel twice if both began with files that use them all."""
    first = ("tests/kernels/test_regions.py", "tests/gpu/", "tests/kernels/", "tests/test_")
    items.sort(key=lambda item: [*map(item.nodeid.startswith, first), True].index(True))


def pytest_runtest_setup(item):
    for marker in item.iter_markers("cuda"):
        if torch.cuda.device_count() < (needed := marker.kwargs.get("devices", 1)):
            pytest.skip("needs a CUDA device" if needed == 1 else f"needs {needed} CUDA devices")


@pytest.fixture(autouse=True)
def _on_one_thread():
    """On a busy machine, small operations spend their time waiting for the other threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
