"""Each example checks its own claim, so running it is the test."""

import runpy
import sys

import pytest
import torch

from tests.operations.support import ROOT


@pytest.mark.parametrize(
    "command",
    [
        "autoencoder_detached.py",
        "growing_language_model.py",
        "prune_and_go_on.py",
        "relora.py",
        "growing_tree.py --nodes 5000",
        "growing_tree.py --nodes 320",
        "retrain_from_snapshot.py",
        "swap_lstm.py",
    ],
)
def test_an_example_makes_good_its_claim(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", command.split())
    with torch.random.fork_rng(devices=[]):
        runpy.run_path(str(ROOT / "examples" / sys.argv[0]), run_name="__main__")
    assert 1 < len(capsys.readouterr().out.splitlines()) < 10
