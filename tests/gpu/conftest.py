import importlib.util
import os

import pytest
import torch

collect_ignore_glob = [] if importlib.util.find_spec("triton") else ["test_*.py"]


@pytest.fixture(params=["cpu", pytest.param("cuda:0", marks=pytest.mark.cuda)])
def device(request):
    """Wherever the kernels can run: under the interpreter, or on a GPU."""
    if request.param == "cpu" and os.environ.get("TRITON_INTERPRET") != "1":
        pytest.skip("needs TRITON_INTERPRET=1")
    return torch.device(request.param)


@pytest.fixture
def launches(monkeypatch):
    """The name and number of blocks of each kernel that is launched."""
    from optimgr._kernels.gpu import backend

    seen, launch = [], backend.launch

    def record(kernel, blocks, *args):
        seen.append((kernel.fn.__name__, blocks))
        launch(kernel, blocks, *args)

    monkeypatch.setattr(backend, "launch", record)
    return seen
