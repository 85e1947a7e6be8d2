"""The examples on regions and resizing, at small sizes. Each checks its own claim."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[2] / "examples"


@pytest.mark.parametrize(
    ("name", "arguments", "last_words"),
    [
        ("batches_of_rows", "--rows 32 --width 64", "restrict: differs by at most"),
        ("ptychography", "--size 128", "saved ptychography.png"),
        ("new_tokens", "--steps 4", "bit for bit"),
        ("gaussian_image", "--size 24 --rounds 5", "PSNR"),
        ("word_vectors", "--words 12000 --rows 600 --rates 0.03", "held-out loss"),
    ],
)
def test_example(name, arguments, last_words, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    runpy.run_path(str(EXAMPLES / f"{name}.py"))["main"](arguments.split())
    assert last_words in capsys.readouterr().out.splitlines()[-1]
    assert (name == "ptychography") == (tmp_path / "ptychography.png").exists()
