"""The script behind `make gpu-check`."""

import importlib.util
from pathlib import Path

import pytest
import torch

from optimgr._bench import arguments, machine
from optimgr._bench.workloads import WORKLOADS


@pytest.fixture
def script():
    path = Path(__file__).parents[2] / ".ci" / "gpu_check.py"
    spec = importlib.util.spec_from_file_location("gpu_check", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def test_it_says_what_is_missing(script, monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(script, "PACKAGES", ("torch", "no_such_package"))
    assert script.main(tmp_path / "report.md") == 2
    said = capsys.readouterr().err
    assert "the package no_such_package" in said
    assert "a CUDA device" in said


def test_the_bench_command_accepts_its_line_for_every_family_of_workloads(script, monkeypatch):
    monkeypatch.setattr(machine, "find_device", lambda name: "cpu")
    monkeypatch.setattr(machine, "require_room", lambda *args: None)
    plans = [arguments.plan(command.split()[1:]) for command in script.benchmarks().values()]
    families = {workload.name.split("-")[0] for plan in plans for workload, _ in plan.runs}
    assert families == {name.split("-")[0] for name in WORKLOADS}


def test_a_part_that_fails_or_overruns_does_not_stop_the_rest(script, monkeypatch, tmp_path):
    run = script.run
    parts = {"bad": "no_such_module", "slow": "timeit -n1 __import__('time').sleep(60)"}
    monkeypatch.setattr(script, "missing", list)
    monkeypatch.setattr(script, "describe_machine", lambda: "A machine")
    monkeypatch.setattr(script, "benchmarks", lambda: parts)
    monkeypatch.setattr(
        script,
        "run",
        lambda command, seconds: run(
            "platform" if command.startswith("pytest") else command,
            1 if command == parts["slow"] else seconds,
        ),
    )
    assert script.main(tmp_path / "new" / "report.md") == 1
    report = (tmp_path / "new" / "report.md").read_text()
    for line in ("tests | passed", "bad | failed", "slow | stopped after 1 s", "No module named"):
        assert line in report
