import gc
import os

import pytest
import torch

from tests import simulated_cuda


def pytest_addoption(parser):
    parser.addoption("--simulate-cuda", action="store_true", help="give torch a simulated cuda:0")


def pytest_configure(config):
    # Through torch's own code, every comparison with torch would pass.
    config.addinivalue_line("filterwarnings", "error:optimgr cannot use")
    if config.getoption("simulate_cuda"):
        simulated_cuda.install()
    elif not torch.cuda.is_available():
        os.environ["TRITON_INTERPRET"] = "1"  # Triton reads it when it is imported.


def pytest_collection_modifyitems(items):
    """The longest go first, and only one uses all CPU kernels, which each worker would compile."""
    first = "gpu/test_simulated.py", "kernels/test_regions.py", "gpu/", "kernels/", "test_"
    items.sort(key=lambda item: [*(f"tests/{f}" in item.nodeid for f in first), True].index(True))


def pytest_collection_finish():
    """Many tests collect garbage, and would each walk over all that was imported."""
    gc.freeze()


def pytest_sessionfinish():
    gc.unfreeze()


def pytest_runtest_setup(item):
    is_simulated = item.config.getoption("simulate_cuda")
    for marker in item.iter_markers("cuda"):
        needed, only_on = marker.kwargs.get("devices", 1), marker.kwargs.get("only_on")
        if torch.cuda.device_count() < needed:
            pytest.skip("needs a CUDA device" if needed == 1 else f"needs {needed} CUDA devices")
        if only_on not in (None, "simulated" if is_simulated else "real"):
            pytest.skip(f"needs a {only_on} CUDA device")


@pytest.fixture(autouse=True)
def _on_one_thread():
    """On a busy machine, small operations spend their time waiting for the other threads."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)
