"""What is written for torchrun. Each script checks its own claim."""

import re
import runpy
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

import pytest

from tests.distributed.pool import on_ranks

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "command",
    [
        "examples/distributed_unfreezing.py",
        "examples/distributed_ptychography.py --size 128",
        "benchmarks/distributed.py --rounds 1",
    ],
)
@on_ranks
def test_script(command, tmp_path):
    argv = command.split()
    path = [str((ROOT / argv[0]).parent), *sys.path]
    with mock.patch.multiple(sys, argv=argv, path=path), chdir(tmp_path):
        runpy.run_path(str(ROOT / argv[0]))["main"]()


@on_ranks
def test_the_manual(tmp_path):
    page = (ROOT / "docs" / "distributed.md").read_text()
    blocks = re.findall(r"```python\n(# torchrun\n.*?)```", page, re.DOTALL)
    assert blocks
    with mock.patch("torch.distributed.init_process_group"), chdir(tmp_path):
        exec("\n".join(blocks), {"__name__": "manual"})
