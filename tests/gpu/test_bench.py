"""The command on a CUDA device."""

import pytest

from optimgr._bench import cli, machine
from optimgr._bench.workloads import WORKLOADS
from tests.bench.tiny import TINY, flags


@pytest.mark.cuda
@pytest.mark.parametrize("workload", ["churn", "compact", "rows", "window", "visible-points"])
def test_a_workload_agrees_with_torch(workload, monkeypatch):
    """`make gpu-check` runs one of every family."""
    monkeypatch.setattr(machine, "require_room", lambda *args: None)
    small = flags(*(name for name in WORKLOADS[workload].flags if name in TINY))
    assert cli.main(["bench", workload, "--device", "cuda", *small]) == 0


@pytest.mark.cuda(only_on="real")
def test_all_runs_on_a_gpu():
    assert cli.main(["bench", "all", "--device", "cuda", *flags()]) == 0
