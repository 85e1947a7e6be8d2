"""One benchmark for each contender of each workload of `optimgr bench`."""

import shlex

import pytest
import torch

from optimgr._bench.arguments import plan
from optimgr._bench.settings import UsageError


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption(
        "--bench",
        default="all",
        metavar="ARGUMENTS",
        help="workloads and sizes as for `optimgr bench`, such as --bench='tree --tensors 1000'",
    )


def pytest_generate_tests(metafunc: pytest.Metafunc) -> None:
    try:
        chosen = plan(["bench", *shlex.split(metafunc.config.getoption("--bench", "all"))])
    except UsageError as error:
        pytest.exit(f"--bench: {error}", returncode=pytest.ExitCode.USAGE_ERROR)
    if chosen.json or chosen.plot:
        pytest.exit("--bench: use --benchmark-json here", returncode=pytest.ExitCode.USAGE_ERROR)
    if chosen.threads:
        torch.set_num_threads(chosen.threads)
    cases = [
        pytest.param(run, entry.name, id=f"{run[0].name}-{entry.name}")
        for run in chosen.runs
        for entry in run[0].entries(run[1])
    ]
    metafunc.parametrize(("field", "name"), cases, indirect=["field"], scope="module")
