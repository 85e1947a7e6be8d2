"""The command on a CUDA device."""

import pytest

from optimgr._bench import cli, machine
from optimgr._bench.workloads import WORKLOADS
from tests.bench.tiny import TINY, flags

FAMILIES = {name.split("-")[0]: name for name in WORKLOADS}
NEEDS_AN_ALLOCATOR = pytest.param(FAMILIES.pop("memory"), marks=pytest.mark.cuda(only_on="real"))


@pytest.mark.cuda
@pytest.mark.parametrize("workload", [*FAMILIES.values(), NEEDS_AN_ALLOCATOR])
def test_a_workload_of_each_family_agrees_with_torch(workload, monkeypatch):
    monkeypatch.setattr(machine, "require_room", lambda *args: None)
    small = flags(*(name for name in WORKLOADS[workload].flags if name in TINY))
    assert cli.main(["bench", workload, "--device", "cuda", *small]) == 0
