"""Wrapping alone changes no result, over torch's own list of optimizer configurations."""

import json

import pytest

from tests.operations.support import run_python


@pytest.fixture(scope="module")
def report():
    return json.loads(run_python("-m", "tests.kernels.stock_configurations").splitlines()[-1])


@pytest.mark.parametrize("backend", ["torch", "auto"], ids=["bit for bit", "within rounding"])
def test_wrapping_alone_changes_no_result(report, backend):
    assert report["ran"] >= 2 * 85
    assert not report[backend], "\n".join(report[backend])
