"""A call happens whole or not at all, whenever a signal comes."""

import _thread
import faulthandler
import os
import signal
import sys
import warnings
from functools import partial

import pytest
import torch
from torch import nn, optim

from optimgr import OptimgrError, OptimizerManager, part
from tests.invariants import violations
from tests.moments import handling, interrupt, run_with, spread
from tests.operations.support import fingerprint, fit, managed_net, refused, run_python
from tests.oracle import assert_same, assert_trained_alike, make_params, train, twins_of
from tests.verbs import CHANGES, Run


@pytest.mark.parametrize("verb", CHANGES)
@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_ctrl_c_arrives_and_leaves_all_as_before_or_all_as_after(backend, verb):
    start = partial(Run, optim.NAdam, backend)  # Its scalars are one more thing to keep in step.
    before, control = start().picture(), start()
    total = run_with(lambda: CHANGES[verb](control))
    outcomes = [before, control.picture()]
    if verb == "sync":  # The model is edited before the call.
        edited = start()
        edited.model["a"] = edited.new
        outcomes.append(edited.picture())
    for moment in spread(total, 5):
        run = start()
        interrupt(lambda run=run: CHANGES[verb](run), moment)
        assert run.picture() in outcomes, f"at moment {moment} of {total}"
        assert not violations(run.manager)
        assert torch.is_grad_enabled()
        run.step()


def test_a_checkpoint_from_a_signal_handler_is_that_of_before_or_after_the_step():
    def saved_at(moment):
        run, saved = Run(optim.Adam), []
        with handling(signal.SIGTERM, lambda *_: saved.append(run.picture())):
            total = run_with(run.manager.step, moment, lambda: signal.raise_signal(signal.SIGTERM))
        return saved, total, run.picture()

    _, total, after = saved_at(0)
    before = Run(optim.Adam).picture()
    for moment in spread(total, 10):
        saved, _, end = saved_at(moment)
        assert end == after
        assert saved in ([before], [after]) or moment > total - 30


def test_an_interrupted_wrapping_gives_the_optimizer_back():
    def build():
        params = make_params((3,), (2,))
        train([(optimizer := optim.Adam(params), params)], 1)
        return optimizer, params

    OptimizerManager(build()[0])
    first = build()[0]
    for moment in spread(run_with(lambda: OptimizerManager(first, track_grads=True)) - 2, 20):
        (optimizer, params), (stock, twins) = build(), build()
        made = []
        interrupt(
            lambda o=optimizer, m=made: m.append(OptimizerManager(o, track_grads=True)), moment
        )
        manager = made[0] if made else OptimizerManager(optimizer)
        train([(manager, params), (stock, twins)], 1)
        assert_trained_alike(manager, params, stock, twins)


@pytest.mark.parametrize("cls", [optim.Adam, optim.LBFGS])
def test_ctrl_c_does_not_wait_for_a_closure(cls):
    params, went_on = make_params((3,)), []
    manager, before = OptimizerManager(cls(params)), twins_of(params)

    def closure():
        signal.raise_signal(signal.SIGINT)
        went_on.append(True)

    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        manager.step(closure)
    assert not went_on
    assert_same(params, before, exact=True)
    manager.step(lambda: params[0].sum().backward() or 1.0)


def test_handlers_are_left_as_they_were_or_as_a_closure_set_them():
    _, manager = managed_net()
    with handling(signal.SIGTERM, print), handling(signal.SIGINT, signal.default_int_handler):
        manager.step(lambda: signal.signal(signal.SIGTERM, repr))
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
        assert signal.getsignal(signal.SIGTERM) is repr


@pytest.mark.skipif(os.name != "posix", reason="needs sigaction")
def test_a_handler_of_a_c_library_stays_in_front():
    script = """
import faulthandler, signal, sys, torch, optimgr
signal.signal(signal.SIGUSR1, lambda *_: print("python", flush=True))
faulthandler.register(signal.SIGUSR1, sys.stdout, chain=True)
manager = optimgr.OptimizerManager(torch.optim.SGD([torch.ones(1, requires_grad=True)]))
manager.stats()
signal.raise_signal(signal.SIGUSR1)
"""
    printed = run_python("-c", script)
    assert "most recent call first" in printed
    assert "python" in printed.splitlines()


def test_a_warning_that_is_an_error_comes_after_the_whole_call():
    model, manager = managed_net()
    optim.lr_scheduler.StepLR(manager, 1)
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match="attach"):
        manager.move("head", lr=0.5)
    assert [len(group.params) for group in manager.groups] == [4, 2]
    assert not violations(manager)
    fit(model, manager)


def test_a_layer_whose_train_raises_leaves_the_call_whole():
    class Touchy(nn.BatchNorm1d):
        def train(self, mode=True):
            raise ZeroDivisionError

    model = nn.Sequential(Touchy(2), nn.Linear(2, 2))
    manager = OptimizerManager(optim.Adam(model.parameters()), model)
    with pytest.raises(ZeroDivisionError):
        manager.freeze(model)
    assert manager.stats().frozen == 4


def test_a_subclass_that_fails_to_set_up_a_group_changes_nothing():
    class Choosy(optim.SGD):
        def add_param_group(self, param_group):
            super().add_param_group(param_group)
            assert len(self.param_groups) == 1

    manager = OptimizerManager(Choosy(make_params((1,))))
    before = fingerprint(manager)
    with pytest.raises(AssertionError):
        manager.add(make_params((1,)), lr=0.5)
    assert_same(fingerprint(manager), before, exact=True)


@pytest.mark.parametrize("verb", ["thaw", "grow", "restore"])
def test_a_tensor_that_torch_would_refuse_to_change_is_refused_first(verb):
    with torch.inference_mode():
        odd = torch.ones(2)
    manager = OptimizerManager(optim.SGD(params := [*make_params((2,)), odd]))
    snapshot = manager.snapshot()
    manager.freeze(params[0])
    params[0].data += 1
    arguments = {"thaw": [params], "grow": [odd, torch.ones(1)], "restore": [snapshot]}
    with refused(manager, match="inference mode"):
        getattr(manager, verb)(*arguments[verb])


def test_a_call_from_the_middle_of_an_edit_is_refused():
    _, manager = managed_net()
    outcomes = set()

    def watch(frame, event, _):
        if event == "call" and frame.f_code.co_name == "evict":
            with pytest.raises(OptimgrError, match="middle"):
                manager.stats()
            outcomes.add("refused")

    sys.setprofile(watch)
    try:
        manager.remove("head")
    finally:
        sys.setprofile(None)
    assert (outcomes, manager.stats().tensors) == ({"refused"}, 4)


@pytest.mark.parametrize("through", ["track_grads", "a view part"])
def test_ctrl_c_in_backward_leaves_no_gradient_behind_for_the_next_step(through):
    params = make_params((3,), (3,))
    manager = OptimizerManager(optim.SGD(params), track_grads=through == "track_grads")
    used = params if through == "track_grads" else [part(p)[:] for p in params]
    # No Python runs in it, so the first hook of ours is where the interrupt is raised.
    interrupt = partial(next, map(_thread.interrupt_main, [signal.SIGINT]))
    (loss := sum(tensor.sum() for tensor in used)).register_hook(interrupt)
    with handling(signal.SIGINT, signal.default_int_handler), pytest.raises(KeyboardInterrupt):
        loss.backward()
    manager.zero_grad()
    sum(tensor.sum() for tensor in used).backward()
    assert [p.grad.to_dense().tolist() for p in params] == [[1.0] * 3] * 2


def test_any_signals_handler_waits_and_keeps_what_was_put_before_it_later(tmp_path):
    manager, seen = OptimizerManager(optim.SGD(make_params((2,)))), []
    before = signal.signal(signal.SIGWINCH, lambda *_: seen.append("handled"))

    def targets():
        signal.raise_signal(signal.SIGWINCH)
        yield from manager.groups
        seen.append("read")

    try:
        manager.stats(), manager.stats()
        with (tmp_path / "dump").open("w") as dump:
            faulthandler.register(signal.SIGWINCH, dump, chain=True)
            manager.freeze(targets())
            signal.raise_signal(signal.SIGWINCH)
            faulthandler.unregister(signal.SIGWINCH)
    finally:
        signal.signal(signal.SIGWINCH, before)
    assert seen == ["read", "handled", "handled"]
    assert (tmp_path / "dump").stat().st_size


class Stacked(nn.Linear):
    def __init__(self):
        super().__init__(4, 4)
        self.weight = nn.Parameter(torch.ones(4, 4, 4))


@pytest.mark.parametrize(
    ("make", "keep"), [(Stacked, [1, 2]), (partial(nn.Conv1d, 4, 4, 3, groups=4), [])]
)
def test_a_layer_with_odd_sizes_is_pruned_whole(make, keep):
    model = nn.Sequential(make(), nn.BatchNorm1d(4))
    OptimizerManager(optim.SGD(model.parameters()), model).prune(model, keep)
    assert len(model[0].weight) == len(model[1].running_mean) == model[1].num_features == len(keep)
