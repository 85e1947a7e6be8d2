import gc

import pytest
import torch


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    """Threads and full collections matter only to timings, and would take most of the time here."""
    monkeypatch.setattr(gc, "collect", lambda: 0)
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)
