"""Each route through torch.distributed.checkpoint restores everything, or raises."""

from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import optim
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_optimizer_state_dict,
    set_optimizer_state_dict,
)

from optimgr import OptimgrError, OptimizerManager, match_shapes
from tests.checkpoints.runs import Run, assert_go_on_alike
from tests.operations.test_several import Both, assert_alike
from tests.oracle import assert_same, train

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def with_regions(run):
    run.manager.freeze("neck.weight", index=0)
    return run.train(before_step=lambda manager: manager.restrict("table", [1, 3]))


def converted(saved, folder):
    dcp.save({"optimizer": saved}, checkpoint_id=folder / "shards")
    dcp_to_torch_save(folder / "shards", folder / "whole.pt")
    return torch.load(folder / "whole.pt", weights_only=True)["optimizer"]


def by_fqn(run, **options):
    return get_optimizer_state_dict(run.model, run.manager, options=StateDictOptions(**options))


@pytest.mark.parametrize("saver", [lambda run: run.manager, by_fqn], ids=["plain", "by_fqn"])
@pytest.mark.parametrize("cls", [optim.AdamW, optim.NAdam])
def test_a_converted_checkpoint_restores_everything(tmp_path, cls, saver):
    run = with_regions(Run(cls).upheave())
    saved = run.save() | {"optimizer": converted(saver(run), tmp_path)}
    assert_go_on_alike(Run(cls).load(saved), run)


def test_a_converted_checkpoint_needs_no_state_or_group(tmp_path):
    run, resumed = Run(), Run()
    run.manager.remove_group(0)
    resumed.manager.load_state_dict(converted(run.manager, tmp_path))
    assert resumed.manager.groups == ()


class Whole:
    """What torch's tutorials call the application's state."""

    def __init__(self, run):
        self.run = run

    def state_dict(self):
        return {"model": self.run.model.state_dict(), "optimizer": self.run.manager.state_dict()}

    def load_state_dict(self, saved):
        self.run.model.load_state_dict(saved["model"])
        self.run.manager.load_state_dict(saved["optimizer"])


ROUTES = {
    "itself": lambda run: {"model": run.model, "optimizer": run.manager},
    "inside": lambda run: {"app": Whole(run)},
}


def fewer_groups(run):
    run.train().manager.move(run.model.body, group="only")
    run.manager.remove_group(0)
    return run


@pytest.mark.parametrize("route", ["itself", "inside", "by name"])
@pytest.mark.parametrize("history", [Run.train, fewer_groups, lambda r: with_regions(r.upheave())])
def test_loading_in_place_restores_everything_into_a_new_manager(tmp_path, history, route):
    run, resumed = history(Run()), Run()
    saved = {"model": run.model, "optimizer": by_fqn(run)} if route == "by name" else None
    holders = ROUTES.get(route, ROUTES["itself"])
    dcp.save(saved or holders(run), checkpoint_id=tmp_path)
    match_shapes(resumed.model, run.model.state_dict())
    dcp.load(holders(resumed), checkpoint_id=tmp_path)
    resumed.scheduler.load_state_dict(run.scheduler.state_dict())
    assert_go_on_alike(resumed, run)


def test_loading_in_place_takes_several_optimizers_and_a_stock_one(tmp_path):
    run, resumed, stock = Both().train(), Both(), Both(False).train()
    run.manager.move("2.weight", optimizer=1, lr=0.5)
    saved = {"model": run.model, "all": run.train().manager, "stock": stock.adamw}
    dcp.save(saved, checkpoint_id=tmp_path)
    dcp.load({"model": resumed.model, "all": resumed.manager}, checkpoint_id=tmp_path)
    assert_alike(resumed, run)
    dcp.load({"stock": (lone := OptimizerManager(Both(False).adamw))}, checkpoint_id=tmp_path)
    assert lone.step_counts(lone.groups[0].params[0]) == 2


def test_a_template_that_was_made_beforehand_raises_where_it_lacks_a_place(tmp_path):
    dcp.save({"optimizer": Run().upheave().manager}, checkpoint_id=tmp_path)
    before, template = (resumed := Run()).facts(), {"optimizer": resumed.manager.state_dict()}
    dcp.load(template, checkpoint_id=tmp_path)
    with pytest.raises(OptimgrError, match="the manager itself"):
        resumed.manager.load_state_dict(template["optimizer"])
    assert_same(resumed.facts(), before, exact=True)


def resume_by_fqn(run, folder, **options):
    dcp.save({"optimizer": by_fqn(run, **options)}, checkpoint_id=folder)
    resumed = Run()
    template = {"optimizer": by_fqn(resumed, **options)}
    dcp.load(template, checkpoint_id=folder)
    options = StateDictOptions(**options)
    set_optimizer_state_dict(resumed.model, resumed.manager, template["optimizer"], options=options)
    resumed.model.load_state_dict(run.model.state_dict())
    resumed.scheduler.load_state_dict(run.scheduler.state_dict())
    return resumed


def test_set_optimizer_state_dict_restores_freezing_and_regions(tmp_path):
    run = with_regions(Run().train())
    run.manager.freeze("norm")
    assert_go_on_alike(resume_by_fqn(run, tmp_path), run)


@pytest.mark.parametrize("flatten", [False, True])
@pytest.mark.parametrize(
    "change", [lambda m: m.add("head"), lambda m: m.move("neck", lr=0.1)], ids=["add", "move"]
)
def test_set_optimizer_state_dict_raises_after_groups_changed(tmp_path, change, flatten):
    run = Run().train()
    change(run.manager)
    with pytest.raises(
        (OptimgrError, dcp.CheckpointException), match=r"manager itself|Missing key"
    ):
        resume_by_fqn(run.train(), tmp_path, flatten_optimizer_state_dict=flatten)


@pytest.mark.parametrize(
    ("build", "message"),
    [(optim.AdamW, "older than its state"), (partial(optim.SGD, momentum=0.9), "up to date")],
)
def test_metadata_that_a_stock_optimizer_carried_along_is_refused(build, message):
    source, carrier = Run(build).train(), Run(build)
    source.manager.freeze("norm")
    stock = carrier.manager.unwrap()
    stock.load_state_dict(source.manager.state_dict())
    train([(stock, stock.param_groups[0]["params"])], 1)
    saved, run = get_optimizer_state_dict(carrier.model, stock), Run(build)
    with pytest.raises(OptimgrError, match=message):
        run.manager.load_state_dict(saved)
    del saved["param_groups"][0]["optimgr"]
    run.manager.load_state_dict(saved, strict=False)
    assert not run.manager.is_frozen("norm")
    assert_same(run.manager.state[run.model.body.bias], stock.state[carrier.model.body.bias])
