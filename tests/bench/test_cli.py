"""The command: what it prints and writes, and what it refuses."""

import json
import subprocess
import sys

import pytest

from optimgr import OptimizerManager
from optimgr._bench import arguments, cli
from optimgr._bench.workloads import WORKLOADS
from tests.bench.tiny import flags

SMALL = flags("tensors", "steps")


def test_churn_is_the_default_and_fits_80_columns(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    assert cli.main(["bench", *SMALL]) == 0
    out, err = capsys.readouterr()
    assert err == ""
    for expected in ("churn:", "median", "p99", "fused", "< fastest peer", "values agree"):
        assert expected in out
    assert "\N{HORIZONTAL ELLIPSIS}" not in out


def test_all_plans_every_workload():
    plan = arguments.plan(["bench", "all", *flags()])
    assert {workload.name for workload, _ in plan.runs} == set(WORKLOADS)


def test_json_and_plot_are_written(tmp_path):
    data, picture = tmp_path / "run.json", tmp_path / "run.png"
    argv = ["bench", "churn", "tree-scaling", *SMALL, "--json", str(data), "--plot", str(picture)]
    assert cli.main(argv) == 0

    document = json.loads(data.read_text())
    assert document["machine"]["versions"]["torch"]
    churn, scaling = document["results"]
    manager, *peers = churn["laps"]
    assert churn["fastest_peer"] == min(peers, key=lambda lap: lap["median"])["name"]
    assert peers[0]["speedup"] == peers[0]["median"] / manager["median"]
    assert len(manager["memory"]) == len(manager["seconds"]) == churn["settings"]["steps"]
    assert scaling["fastest_peer"] is None
    assert picture.read_bytes().startswith(b"\x89PNG")


def test_wrong_values_fail_the_command_and_show_no_times(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(OptimizerManager, "step", lambda self: None)
    data = tmp_path / "run.json"
    assert cli.main(["bench", "many-small", *SMALL, "--json", str(data)]) == 1
    out, err = capsys.readouterr()
    assert "many-small FAILED: the manager's values differ from default" in err
    assert "median" not in out
    assert list(json.loads(data.read_text())["failures"]) == ["many-small"]


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        ("", "required: bench"),
        ("bench --tensor 5", "unrecognized arguments: --tensor"),
        ("bench --tensors many", "--tensors: expected a whole number"),
        ("bench --steps 0", "--steps: expected a whole number"),
        ("bench --seed -1", "--seed: expected a whole number"),
        ("bench --threads 100000", "--threads: expected a whole number from 1 to"),
        ("bench --optimizer lion", "invalid choice: 'lion'"),
        ("bench --backend c", "invalid choice: 'c'"),
        ("bench chrun", "did you mean 'churn'?"),
        ("bench zzz", "choose from many-small"),
        ("bench tree --churn 5", "--churn means nothing to tree"),
        ("bench --tensors 10 --active 11", "more than the 10 tensors"),
        ("bench rows --rows 10 --active 11", "more than the 10 rows"),
        ("bench --device abacus", "is not a device"),
        ("bench --device meta", "no such device"),
        ("bench --device cuda:99", "--device cuda:99"),
        ("bench --tensors 1,000,000,000,000", "churn needs about"),
        ("bench many-small --tensors 1,000,000,000,000", "many-small needs about"),
        ("bench window --window 10000000", "window needs about"),
        ("bench --json missing/run.json", "cannot write"),
        ("bench --json .", "cannot write"),
        ("bench --plot run.txt", "should end in .png"),
        ("bench --json run.png --plot run.png", "the same file"),
        ("bench memory --plot run.png", "memory"),
    ],
)
def test_refusal_is_one_line_before_any_work(command, expected, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert cli.main(command.split()) == 2
    out, err = capsys.readouterr()
    (line,) = err.splitlines()
    assert expected in line
    assert out == ""
    assert list(tmp_path.iterdir()) == []


def test_plot_without_matplotlib_names_the_extra(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(arguments, "why_missing", lambda module: "not installed")
    assert cli.main(["bench", "--plot", str(tmp_path / "run.png")]) == 2
    assert "optimgr[plot]" in capsys.readouterr().err


def test_help_lists_every_workload():
    command = [sys.executable, "-m", "optimgr", "bench", "--help"]
    out = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    assert all(f"  {name}:" in out for name in WORKLOADS)
