import gc

import pytest


@pytest.fixture(autouse=True)
def _untimed(monkeypatch):
    """Full collections matter only to timings, and would take most of the time here."""
    monkeypatch.setattr(gc, "collect", lambda: 0)
