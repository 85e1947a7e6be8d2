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

from optimgr import OptimgrError
from tests.checkpoints.runs import Run, assert_go_on_alike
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


@pytest.mark.parametrize(
    "history",
    [Run.train, lambda run: run.train().manager.add("head", lr=0.1), Run.upheave],
    ids=["state", "groups", "both"],
)
def test_loading_in_place_raises_where_the_manager_lacks_a_place(tmp_path, history):
    run, resumed = Run(), Run()
    history(run)
    dcp.save({"optimizer": run.manager}, checkpoint_id=tmp_path)
    before = resumed.facts()
    with pytest.raises(OptimgrError, match="dcp_to_torch_save"):
        dcp.load({"optimizer": resumed.manager}, checkpoint_id=tmp_path)
    assert_same(resumed.facts(), before, exact=True)


def test_loading_in_place_restores_everything_where_there_is_a_place(tmp_path):
    run, resumed = with_regions(Run().upheave()), Run().upheave()
    dcp.save({"optimizer": run.manager, "model": run.model}, checkpoint_id=tmp_path)
    dcp.load({"optimizer": resumed.manager, "model": resumed.model}, checkpoint_id=tmp_path)
    resumed.scheduler.load_state_dict(run.scheduler.state_dict())
    assert_go_on_alike(resumed, run)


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
    with pytest.raises((OptimgrError, dcp.CheckpointException), match=r"dcp_to_torch|Missing key"):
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
