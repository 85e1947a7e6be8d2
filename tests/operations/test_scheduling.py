"""Schedulers, as the manager's verbs keep them."""

import warnings

import pytest
from torch import optim
from torch.optim import lr_scheduler as lrs

from optimgr import OptimizerManager
from tests.operations.support import refused
from tests.oracle import assert_trained_alike, make_params, train, twins_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "error::RuntimeWarning")

# Each takes the optimizer and the base rate of its only group.
SCHEDULERS = {
    "Step": lambda o, lr: lrs.StepLR(o, 2, 0.5),
    "Lambda": lambda o, lr: lrs.LambdaLR(o, lambda t: t / 10),
    "Linear": lambda o, lr: lrs.LinearLR(o, 0.2, total_iters=6),
    "Cosine": lambda o, lr: lrs.CosineAnnealingLR(o, 12, eta_min=1e-3),
    "OneCycle": lambda o, lr: lrs.OneCycleLR(o, lr, total_steps=20),
    "Cyclic": lambda o, lr: lrs.CyclicLR(o, lr / 10, lr, step_size_up=4),
    "Sequential": lambda o, lr: lrs.SequentialLR(
        o, [lrs.ConstantLR(o, 0.5, 5), lrs.ExponentialLR(o, 0.8)], [5]
    ),
}
every_scheduler = pytest.mark.parametrize("schedule", SCHEDULERS.values(), ids=SCHEDULERS)


class Run:
    """Checks each parameter's rate against a stock run that had its base from the start."""

    def __init__(self, schedule, on="optimizer"):
        self.schedule, self.position = schedule, 0
        self.a, self.b, self.c = make_params((1,), (1,), (1,))
        self.optimizer = optim.SGD([self.a, self.b], lr=0.1, momentum=0.9)
        if on == "optimizer":
            self.scheduler = schedule(self.optimizer, 0.1)
            self.manager = OptimizerManager(self.optimizer, schedulers=[self.scheduler])
        else:
            self.manager = OptimizerManager(self.optimizer)
            self.scheduler = schedule(self.manager, 0.1)
            self.manager.attach(self.scheduler)
        self.expect({self.a: 0.1, self.b: 0.1})

    def expect(self, bases):
        for _ in range(3):
            groups = {p: g for g in self.manager.param_groups for p in g["params"]}
            for param, base in bases.items():
                found = groups[param]["lr"], groups[param]["momentum"]
                assert found == pytest.approx(self.stock(base), rel=1e-9)
            assert self.scheduler.get_last_lr() == [g["lr"] for g in self.manager.param_groups]
            self.manager.step()
            self.scheduler.step()
            self.position += 1

    def stock(self, base):
        optimizer = optim.SGD(make_params((1,)), lr=base, momentum=0.9)
        scheduler = self.schedule(optimizer, base)
        for _ in range(self.position):
            optimizer.step()
            scheduler.step()
        return optimizer.param_groups[0]["lr"], optimizer.param_groups[0]["momentum"]


JOINS = {
    "add": lambda run: run.manager.add(run.c, lr=0.4),
    "thaw": lambda run: run.manager.thaw(run.c, group="late", lr=0.4),
    "move": lambda run: (run.manager.add(run.c), run.manager.move(run.c, lr=0.4)),
    "manager's group": lambda run: run.manager.add_param_group({"params": run.c, "lr": 0.4}),
    "optimizer's group": lambda run: run.optimizer.add_param_group({"params": run.c, "lr": 0.4}),
}


@every_scheduler
@pytest.mark.parametrize("on", ["optimizer", "manager"])
@pytest.mark.parametrize("join", JOINS.values(), ids=JOINS)
def test_a_new_group_joins_as_if_it_had_always_been_there(schedule, on, join):
    run = Run(schedule, on)
    join(run)
    run.expect({run.a: 0.1, run.c: 0.4})
    run.manager.remove_group(0)
    run.expect({run.c: 0.4})


@every_scheduler
def test_without_a_rate_the_schedule_is_kept(schedule):
    run = Run(schedule)
    run.manager.move(run.b, weight_decay=0.1)
    run.manager.add(run.c, weight_decay=0.2)
    run.expect({run.a: 0.1, run.b: 0.1, run.c: 0.1})


@every_scheduler
def test_a_base_rate_finds_its_group_again_and_a_successor_inherits_it(schedule):
    run, (d, e) = Run(schedule), make_params((1,), (1,))
    run.manager.add(run.c, lr=0.4)
    run.expect({run.c: 0.4})
    run.manager.add(d, lr=0.4)
    run.manager.replace(run.c, e)
    assert len(run.manager.groups) == 2
    run.expect({d: 0.4, e: 0.4})


@every_scheduler
def test_the_last_group_removed_is_the_template(schedule):
    run = Run(schedule)
    run.manager.remove_group(0)
    run.manager.add(run.c)
    run.manager.add(run.a, lr=0.4)
    run.expect({run.c: 0.1, run.a: 0.4})


@every_scheduler
@pytest.mark.parametrize("surgery", ["delete", "reverse", "reload"])
def test_schedules_follow_their_groups_through_outside_surgery(schedule, surgery):
    run = Run(schedule)
    run.manager.add(run.c, lr=0.4)
    if surgery == "reload":
        run.optimizer.load_state_dict(run.optimizer.state_dict())
    else:
        run.optimizer.param_groups.pop(0) if surgery == "delete" else None
        run.optimizer.param_groups.reverse()
    run.manager.sync()
    run.expect({run.c: 0.4} if surgery == "delete" else {run.a: 0.1, run.c: 0.4})


@every_scheduler
def test_a_refused_call_leaves_the_schedule_alone(schedule):
    run = Run(schedule)
    with refused(run.manager, ValueError):
        run.manager.add([run.c, run.c * 2], lr=0.4)
    run.expect({run.a: 0.1})


def test_under_plateau_a_new_group_starts_at_its_own_rate():
    a, b = make_params((1,), (1,))
    manager = OptimizerManager(optim.SGD([a], lr=0.1))
    scheduler = lrs.ReduceLROnPlateau(manager, factor=0.5, patience=0)
    manager.attach(scheduler)
    scheduler.step(1.0)
    scheduler.step(1.0)
    manager.add(b, lr=0.4)
    scheduler.step(1.0)
    assert [group["lr"] for group in manager.param_groups] == [0.025, 0.2]


@every_scheduler
def test_the_kernels_train_with_the_scheduled_options(schedule):
    params = make_params((5,))
    twins = twins_of(params)
    manager, stock = OptimizerManager(optim.AdamW(params, lr=0.1)), optim.AdamW(twins, lr=0.1)
    schedulers = [schedule(manager, 0.1), schedule(stock, 0.1)]
    for seed in range(8):
        train([(manager, params), (stock, twins)], 1, seed=seed)
        for scheduler in schedulers:
            scheduler.step()
    assert_trained_alike(manager, params, stock, twins)


def test_a_scheduler_that_was_never_attached_is_warned_of_once():
    a, b, c, d = make_params(*[(1,)] * 4)
    manager = OptimizerManager(optim.SGD([a], lr=0.1))
    lrs.StepLR(manager, 2)
    manager.add(b)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        manager.add(c, lr=0.4)
        manager.add(d, lr=0.5)
        manager.remove_group(1)
    assert ["attach" in str(warning.message) for warning in caught] == [True]


def test_a_scheduler_of_another_optimizer_is_refused():
    manager = OptimizerManager(optim.SGD(make_params((1,))))
    with refused(manager, ValueError):
        manager.attach(lrs.StepLR(optim.SGD(make_params((1,))), 2))
