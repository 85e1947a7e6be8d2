"""The oracle is the same run, not interrupted."""

from functools import partial

import pytest
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

from optimgr import OptimizerManager, part
from tests.checkpoints.runs import ELEMENTWISE, LAYERS, Net, Run, assert_go_on_alike, through_file
from tests.oracle import assert_same, assert_trained_alike, make_params, train, twins_of

EVERY_CLASS = {**ELEMENTWISE, "adafactor": optim.Adafactor}
SCHEDULES = {
    "one_cycle": lambda o: lr_scheduler.OneCycleLR(o, 0.1, 30),
    "cyclic": lambda o: lr_scheduler.CyclicLR(o, 0.01, 0.1, 3),
    "sequence": lambda o: lr_scheduler.SequentialLR(
        o, [lr_scheduler.LinearLR(o), lr_scheduler.CosineAnnealingLR(o, 20, eta_min=1e-3)], [3]
    ),
}


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("build", EVERY_CLASS.values(), ids=EVERY_CLASS)
def test_a_run_resumes_after_every_kind_of_change(build, backend):
    run = Run(build, backend=backend).upheave()
    assert_go_on_alike(Run(build, backend=backend).load(run.save()), run)


@pytest.mark.parametrize("build", ELEMENTWISE.values(), ids=ELEMENTWISE)
def test_clocks_and_frozen_regions_resume(build):
    def some_regions(manager):
        manager.restrict("table.weight", [1, 3])
        manager.restrict("body.weight", (slice(1, 3), slice(2)))

    run = Run(build, backend="torch").train(before_step=some_regions).train(1)
    run.manager.freeze("neck.weight", index=(0, slice(2)))
    run.manager.reset_state("table.weight", index=1)
    assert_go_on_alike(Run(build, backend="torch").load(run.save()), run)


def test_sparse_rows_resume():
    def build():
        (table,) = make_params((5, 3))
        return table, OptimizerManager(optim.SparseAdam([table]))

    def touch(table, manager, rows):
        part(table)[torch.tensor(rows)].square().sum().backward()
        manager.step()
        manager.zero_grad()

    first, second = build(), build()
    touch(*first, [0, 1])
    touch(*first, [1, 2])
    second[0].data.copy_(first[0])
    second[1].load_state_dict(through_file(first[1].state_dict()))
    for table, manager in (first, second):
        touch(table, manager, [0, 1, 4])
    assert_trained_alike(second[1], [second[0]], first[1], [first[0]], exact=True)


def test_a_run_resumes_after_growing_and_pruning():
    def build():
        model = Net()
        model.table.padding_idx = 4
        return Run(model=model)

    run = build().train()
    run.manager.prune("table.weight", [0, 2, 4, 5])
    run.manager.grow("table.weight", torch.ones(3, 4))
    run.manager.prune(["body", "norm"], [0, 1, 3])
    run.manager.prune("neck.weight", [0, 1, 3], dim=1)
    resumed = build().train().load(run.train().save())
    assert repr(resumed.model) == repr(run.model)
    assert_go_on_alike(resumed, run)


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_schedulers_resume_and_take_more_groups(schedule):
    run = Run(schedule=schedule).upheave()
    resumed = Run(schedule=schedule).load(run.save())
    for each in (run, resumed):
        each.manager.add("neck.bias", lr=0.003)
    assert_go_on_alike(resumed, run)


def test_each_group_gets_its_own_function_back():
    def build():
        def two_groups(params, lr):
            return optim.AdamW([{"params": params[:2]}, {"params": params[2:]}], lr=lr)

        lambdas = [lambda step: 0.5**step, lambda step: 1 + step]
        return Run(two_groups, schedule=lambda o: lr_scheduler.LambdaLR(o, lambdas))

    run = build().train()
    run.manager.move("neck", weight_decay=0.5)
    run.manager.remove_group(0)
    assert_go_on_alike(build().load(run.save()), run)


@pytest.mark.parametrize("schedule", SCHEDULES.values(), ids=SCHEDULES)
def test_a_run_with_no_group_left_resumes(schedule):
    run = Run(schedule=schedule).train()
    run.manager.add("head", lr=0.3, eps=1e-3)
    run.train().manager.remove_group(0)
    run.manager.remove_group(0)
    resumed = Run(schedule=schedule).load(run.save())
    assert resumed.manager.param_groups == []
    for each in (run, resumed):
        each.manager.add("body")
    assert_go_on_alike(resumed, run)


def test_labels_and_starting_options_resume():
    run = Run().upheave()
    run.manager.group(0).options["weight_decay"] = 0.3
    run.manager.remove_group("late")
    resumed = Run().load(run.save())
    for each in (run, resumed):
        each.manager.add("head.weight", eps=1e-4)
    assert resumed.manager.groups[-1].options["weight_decay"] == 0.01
    assert_go_on_alike(resumed, run)


def test_loading_rolls_a_run_back():
    run, expected = Run().train(), Run().train()
    saved, first = run.save(), run.manager.group(0)
    run.upheave().manager.freeze("neck.weight", index=0)
    run.model.head.requires_grad_(True)
    assert_go_on_alike(run.load(saved), expected)
    assert run.manager.group(first) is first


def test_a_resumed_run_can_be_saved_and_resumed_again():
    run = Run().upheave()
    assert_go_on_alike(Run().load(Run().load(run.save()).save()), run)


def test_layers_declared_in_another_order_get_their_own_state():
    run = Run().upheave()
    assert_go_on_alike(Run(model=Net(reversed(LAYERS))).load(run.save()), run)


def test_a_tied_weight_matches_under_any_of_its_names():
    def build(order):
        model = Net(order)
        model.neck.weight = model.body.weight
        return Run(model=model)

    run = build(LAYERS).train()
    resumed = build(reversed(LAYERS)).load(run.save())
    assert_same(resumed.train().model.state_dict(), run.train().model.state_dict(), exact=True)


def test_tracked_gradients_are_found_after_a_load():
    run = Run(track_grads=True).upheave()
    assert_go_on_alike(Run(track_grads=True).load(run.save()), run)


def test_a_parameter_removed_while_frozen_stays_without_gradient():
    run = Run().train()
    run.manager.freeze("body")
    run.manager.remove("body")
    assert_go_on_alike(Run().load(run.save()), run)


def test_a_load_in_inference_mode_can_be_trained_on():
    run, resumed = Run(optim.NAdam).upheave(), Run(optim.NAdam)
    saved = run.save()
    with torch.inference_mode():
        resumed.load(saved)
    assert_go_on_alike(resumed, run)


def test_tensor_rates_resume():
    def build(params, lr):
        return optim.AdamW(params, lr=torch.tensor(lr))

    run = Run(build).upheave()
    assert_go_on_alike(Run(build).load(run.save()), run)


@pytest.mark.parametrize("cls", [optim.AdamW, optim.NAdam])
def test_bfloat16_weights_keep_their_clocks_and_state_dtypes(cls):
    params, twins = (make_params((4, 3), dtype=torch.bfloat16) for _ in range(2))
    manager, resumed = OptimizerManager(cls(params)), OptimizerManager(cls(twins))
    train([(manager, params)], 1)
    manager.state[params[0]]["step"].fill_(1001)
    manager.reset_state(params[0], index=0)
    train([(manager, params)], 1)
    twins[0].data.copy_(params[0])
    resumed.load_state_dict(through_file(manager.state_dict()))
    assert_same(resumed.state_dict(), manager.state_dict(), exact=True)
    assert resumed.state[twins[0]]["step"] == 1002
    train([(manager, params), (resumed, twins)], 2)
    assert_trained_alike(resumed, twins, manager, params, exact=True)


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_state_takes_the_dtype_and_strides_that_its_parameter_has_now(backend):
    model, twin = nn.Conv2d(2, 3, 2), nn.Conv2d(2, 3, 2)
    manager, resumed = (
        OptimizerManager(optim.Adam(each.parameters()), each, backend=backend)
        for each in (model, twin)
    )
    train([(manager, list(model.parameters()))], 2)
    twin.to(torch.float64, memory_format=torch.channels_last)
    resumed.load_state_dict(manager.state_dict())
    moment = resumed.state[twin.weight]["exp_avg"]
    assert moment.stride() == twin.weight.stride()
    assert_same(moment, manager.state[model.weight]["exp_avg"].double(), exact=True)


@pytest.mark.parametrize(
    ("build", "shapes", "dtype"),
    [
        (optim.Muon, [(3, 4), (4, 2)], torch.float32),
        (optim.Adam, [(3,), ()], torch.complex64),
        (optim.Adam, [(), (0, 3), (600, 600)], torch.float32),
        (partial(optim.SGD, momentum=0.9), [(), (2,)], torch.float64),
    ],
)
def test_unusual_tensors_resume(build, shapes, dtype):
    params = make_params(*shapes, dtype=dtype)
    manager = OptimizerManager(build(params))
    train([(manager, params)], 2)
    twins = twins_of(params)
    resumed = OptimizerManager(build(twins))
    resumed.load_state_dict(through_file(manager.state_dict()))
    train([(manager, params), (resumed, twins)], 2)
    assert_trained_alike(resumed, twins, manager, params, exact=True)
