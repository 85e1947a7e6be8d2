"""A change after a step was captured in a CUDA graph draws a warning, once for each capture."""

import warnings

import pytest
import torch
from torch import nn, optim

from optimgr import OptimgrError, OptimizerManager
from tests.oracle import make_params, train

CHANGES = {
    "add": lambda m, p: m.add(make_params(2)),
    "remove": lambda m, p: m.remove(p),
    "replace": lambda m, p: m.replace(p, make_params(2)[0]),
    "move": lambda m, p: m.move(p, lr=0.5),
    "freeze": lambda m, p: m.freeze(p),
    "reset_state": lambda m, p: m.reset_state(p),
    "restrict": lambda m, p: m.restrict(p, [0]),
    "grow": lambda m, p: m.grow(p, torch.ones(1)),
    "restore": lambda m, p: m.restore(m.snapshot()),
    "load_state_dict": lambda m, p: m.load_state_dict(m.state_dict()),
    "unwrap": lambda m, p: m.unwrap(),
}


@pytest.fixture
def captured(monkeypatch):
    """A manager, its model, and what captures its step, as far as it can tell."""
    model = nn.ParameterList(make_params(4, 3))
    manager = OptimizerManager(optim.SGD(model, momentum=0.9), model, backend="torch")

    def capture():
        with monkeypatch.context() as patch:
            patch.setattr(torch.cuda, "is_initialized", lambda: True)
            patch.setattr(torch.cuda, "is_current_stream_capturing", lambda: True)
            train([(manager, model)], 1)

    capture()
    return manager, model, capture


@pytest.mark.parametrize("verb", CHANGES)
def test_a_change_warns_by_its_name(captured, verb):
    manager, model, _ = captured
    with pytest.warns(UserWarning, match=rf"{verb}\(\).*CUDA graph.*capture a new one") as caught:
        CHANGES[verb](manager, model[0])
    assert [each.filename for each in caught] == [__file__]


def test_looks_and_refusals_do_not_warn_and_each_capture_does_once(captured):
    manager, model, capture = captured
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for call in (
            manager.compact,
            manager.stats,
            manager.snapshot,
            manager.state_dict,
            manager.step,
        ):
            call()
        with pytest.raises(OptimgrError):
            manager.freeze("nothing")
        assert not caught
        for _ in range(2):
            manager.freeze(model[0])
            manager.thaw(model[0])
            capture()
    assert len(caught) == 2


def test_giving_spare_rows_back_warns(captured):
    manager, model, capture = captured
    with pytest.warns(UserWarning, match="grow"):
        manager.grow(model[0], torch.ones(8), reserve=True)
    capture()
    with pytest.warns(UserWarning, match=r"compact\(\).*CUDA graph"):
        manager.compact(shrink=True)
