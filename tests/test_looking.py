"""Looking changes nothing and never shows a subset, from a thread, a hook or half-way by hand."""

from concurrent.futures import Future
from threading import Thread

import pytest
import torch
from torch import optim
from torch.optim.optimizer import register_optimizer_step_post_hook

from optimgr import OptimizerManager, part
from tests.moments import Other, run_with, spread
from tests.operations.support import Solos, managed_net
from tests.oracle import assert_same, give_gradients, make_params
from tests.verbs import CHANGES, Run

LOOKS = {
    "checkpoint": lambda run: run.picture(),
    "stats": lambda run: run.manager.stats().tensors,
    "groups": lambda run: [len(group.params) for group in run.manager.groups],
    "param_groups": lambda run: [len(group["params"]) for group in run.manager.param_groups],
    "state": lambda run: len(list(run.manager.state.values())),
}


@pytest.mark.parametrize(
    ("verb", "look"),
    [*((verb, "checkpoint") for verb in CHANGES if verb != "sync"), *(("step", k) for k in LOOKS)],
)
def test_a_thread_sees_before_or_after_and_changes_nothing(verb, look):
    before, control = LOOKS[look](Run(optim.Adam)), Run(optim.Adam)
    total = run_with(lambda: CHANGES[verb](control))
    after = LOOKS[look](control)
    control.step()
    for moment in spread(total, 6)[8:-6]:
        run = Run(optim.Adam)
        other = Other(lambda run=run: LOOKS[look](run))
        run_with(lambda run=run: CHANGES[verb](run), moment, other.cut_in)
        assert other.finish() in ([], [before], [after]), f"at moment {moment} of {total}"
        run.step()
        assert run.picture() == control.picture()


class Pausing(optim.NAdam):
    def step(self, closure=None):
        self.during()
        self.saw = len(self.param_groups[0]["params"])
        return super().step(closure)


def one_of_five(**options):
    optim.NAdam(make_params((1,)))  # From now on the parent's step fires hooks too.
    optimizer = Pausing(params := make_params(*[(2,)] * 5))
    optimizer.during = bool
    manager = OptimizerManager(optimizer, **options)
    give_gradients(params[2:3], seed=0)
    return optimizer, manager, params


@pytest.mark.parametrize("narrowed_by", ["track_grads", "only"])
def test_only_the_optimizers_own_code_sees_fewer_tensors(narrowed_by):
    optimizer, manager, params = one_of_five(track_grads=narrowed_by == "track_grads")
    seen = []

    def count(*_):
        members = optimizer.param_groups[0]["params"]
        seen.extend([len(members), len(list(members)), len(members[:])])

    def during():
        (other := Other(count)).cut_in(20)
        other.finish()
        seen.extend(
            [manager.stats().tensors, len(manager.state_dict()["param_groups"][0]["params"])]
        )

    optimizer.during = during
    optimizer.register_step_pre_hook(count)
    manager.register_step_post_hook(count)
    manager.step(count, only=params[2]) if narrowed_by == "only" else manager.step()
    assert (set(seen), optimizer.saw) == ({5}, 1)
    assert type(optimizer.param_groups[0]["params"]) is list


def test_the_optimizers_own_code_may_call_the_manager():
    optimizer, manager, params = one_of_five(track_grads=True)
    optimizer.during = lambda: (manager.clip_grad_norm_(0.5), manager.remove(params[0]))
    manager.step()
    assert params[2].grad.norm() <= 0.5
    assert (manager.stats().tensors, list(manager.state)) == (4, [params[2]])


def test_a_change_from_another_thread_waits_for_a_closure_and_a_look_does_not():
    _, manager = managed_net()
    change, look = Other(lambda: manager.remove("head")), Other(lambda: manager.stats().tensors)

    def closure():
        change.cut_in(0.1)
        look.cut_in(20)
        assert (look.finish(), change.is_alive()) == ([6], True)

    manager.step(closure)
    change.finish()
    assert manager.stats().tensors == 4


@pytest.mark.parametrize("look", ["stats", "state_dict", "summary", "snapshot"])
def test_a_look_between_two_casts_rounds_nothing(look):
    (model, manager), (_, control) = managed_net(), managed_net()
    values = [p.data for p in model.parameters()]
    model.bfloat16()
    getattr(manager, look)()
    for param, value in zip(model.parameters(), values, strict=True):
        param.data = value
    assert_same(manager.state_dict()["state"], control.state_dict()["state"], exact=True)


def test_a_checkpoint_taken_just_after_a_cast_resumes_in_the_new_dtype():
    (model, manager), (twin, resumed) = managed_net(), managed_net(steps=0)
    model.double(), twin.double()
    resumed.load_state_dict(manager.state_dict())
    assert resumed.state[twin.head.bias]["exp_avg"].dtype is torch.float64


def test_a_look_in_the_middle_of_an_edit_by_hand_loses_nothing():
    def run(look):
        a, b = params = make_params((4, 2), (3,))
        manager = OptimizerManager(optim.Adam([{"params": [a]}, {"params": [b]}]))
        part(a)[1].sum().backward()
        manager.step()
        manager.freeze(a, index=[0])
        manager.param_groups[0]["params"].pop()
        look(manager)
        manager.param_groups[1]["params"].append(a)
        give_gradients(params, seed=0)
        manager.step()
        return params, manager.state_dict()["optimgr"][1]["clocks"]

    assert_same(run(lambda manager: manager.state_dict()), run(bool), exact=True)


def test_a_look_before_sync_changes_nothing_of_what_sync_does():
    def run(look):
        model, manager = managed_net()
        manager.freeze("head.bias")
        model.head.bias = manager.param_groups[0]["params"][-1] = torch.nn.Parameter(torch.ones(2))
        look(manager)
        return manager.sync(keep_state=True), manager.is_frozen("head.bias"), len(manager.state)

    assert run(lambda manager: manager.state_dict()) == run(bool)
    assert run(bool)[1:] == (True, 6)


def test_a_parked_parameter_blocks_no_checkpoint_and_no_step_of_the_others():
    a, b = params = make_params((3,), (3,))
    optimizer = optim.Adam(params)
    manager, solos = OptimizerManager(optimizer), Solos(optim.Adam, params)
    solos.train(manager)
    values, b.data = b.data, torch.empty(0)
    give_gradients([a], [solos.twins[a]], seed=0)
    optimizer.step(), solos.optimizers[a].step()
    optimizer.zero_grad(), solos.optimizers[a].zero_grad()
    saved, b.data = manager.state_dict(), values
    resumed = OptimizerManager(optim.Adam(params))
    resumed.load_state_dict(saved)
    solos.train(resumed)


def on_a_thread(act):
    """Raises `TimeoutError` where it would wait for the caller."""
    done = Future()
    Thread(target=lambda: done.set_result(act()), daemon=True).start()
    return done.result(timeout=30)


def test_inside_own_code_a_thread_can_print_the_manager_and_add_up_its_lists():
    (optimizer, manager, params), seen = one_of_five(), []
    optimizer.during = lambda: seen.append(
        on_a_thread(lambda: (repr(manager), len([] + optimizer.param_groups[0]["params"])))
    )
    manager.step(only=params[2])
    assert seen == [(repr(manager), 5)]


@pytest.mark.parametrize("everywhere", [False, True])
def test_a_hook_that_a_subclass_fires_again_sees_all_and_holds_up_no_look(everywhere):
    (_, manager, params), seen = one_of_five(), []

    def hook(*_):
        seen.append(len(manager.param_groups[0]["params"]))
        seen.append(on_a_thread(manager.stats).tensors)

    with (register_optimizer_step_post_hook if everywhere else manager.register_step_post_hook)(
        hook
    ):
        manager.step(only=params[2])
    assert seen == [5] * 4


def test_a_closure_may_clear_gradients_on_a_worker_thread():
    _, manager, params = one_of_five()
    manager.step(lambda: on_a_thread(manager.zero_grad))
    assert params[2].grad is None


def test_a_look_while_an_entry_is_away_keeps_the_counts_by_row():
    looked_at, control = Run(optim.Adam), Run(optim.Adam)
    away = looked_at.manager.state.pop(looked_at.model.rows)
    looked_at.manager.stats(), looked_at.manager.state_dict(), looked_at.manager.snapshot()
    looked_at.manager.state[looked_at.model.rows] = away
    looked_at.step(), control.step()
    assert looked_at.picture() == control.picture()


def test_a_class_that_loads_by_itself_may_ask_for_stats_meanwhile():
    class Loading(optim.Adam):
        def load_state_dict(self, saved):
            super().load_state_dict(saved)
            seen.append((manager.stats().tensors, len(manager.groups)))

    manager, seen = OptimizerManager(Loading(make_params((2,), (3,)))), []
    manager.load_state_dict(manager.state_dict())
    assert seen == [(2, 1)]


def test_a_rate_can_be_read_in_a_whole_graph():
    manager = OptimizerManager(optim.SGD(make_params((2,)), lr=0.5))
    scale = torch.compile(
        lambda x: x * manager.param_groups[0]["lr"], fullgraph=True, backend="eager"
    )
    assert scale(torch.ones(())) == 0.5
