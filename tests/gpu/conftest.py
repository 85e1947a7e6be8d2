import importlib.util

import pytest
import torch

from optimgr._arena import ledger

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(params=[pytest.param("cuda:0", marks=pytest.mark.cuda)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def _few_are_packed(monkeypatch):
    """A tensor of 64 numbers counts as large. The interpreter would take long on a real one."""
    monkeypatch.setattr(ledger, "LARGEST_BLOCK", 255)


@pytest.fixture
def launches(monkeypatch):
    """The name and number of blocks of each kernel that is launched."""
    from optimgr._kernels.gpu import launching

    seen, launch = [], launching.launch

    def record(kernel, blocks, *args):
        seen.append((kernel.fn.__name__, blocks))
        launch(kernel, blocks, *args)

    monkeypatch.setattr(launching, "launch", record)
    return seen
