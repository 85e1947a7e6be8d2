import copy
from functools import partial

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.format_utils import dcp_to_torch_save
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    get_model_state_dict,
    get_optimizer_state_dict,
    set_model_state_dict,
)
from torch.nn.parallel import DistributedDataParallel

from optimgr import match_shapes
from tests.distributed.pool import on_ranks
from tests.distributed.test_regions import INDICES, Field, picks
from tests.distributed.twins import Twins, randn, shard

WRAPPERS = {"ddp": DistributedDataParallel, "fsdp": shard}


def save(engine, route, folder):
    twins = Twins(wrap=WRAPPERS[engine])
    twins.train()
    twins.call("freeze", "a")
    twins.call("move", "c", group="head", lr=0.01)
    twins.call("reset_state", "b.bias")
    twins.train()
    model, manager = twins.wrapper, twins.manager
    optimizer = manager if route == "manager" else get_optimizer_state_dict(model, manager)
    dcp.save({"model": get_model_state_dict(model), "optimizer": optimizer}, checkpoint_id=folder)
    if twins.rank == 0:
        dcp_to_torch_save(folder, folder / "whole.pt")
        torch.save([twins.twin.state_dict(), twins.alone.state_dict()], folder / "alone.pt")


def resume(engine, folder, converted):
    twins = Twins(wrap=WRAPPERS[engine])
    if converted:
        saved = torch.load(folder / "whole.pt", weights_only=True, mmap=True)
        weights = copy.copy(saved["model"])
        set_model_state_dict(twins.wrapper, weights, options=StateDictOptions(full_state_dict=True))
        twins.manager.load_state_dict(saved["optimizer"])
    else:
        weights = get_model_state_dict(twins.wrapper)
        dcp.load({"model": weights, "optimizer": twins.manager}, checkpoint_id=folder)
        set_model_state_dict(twins.wrapper, weights)
    for holder, state in zip(
        (twins.twin, twins.alone), torch.load(folder / "alone.pt"), strict=True
    ):
        holder.load_state_dict(state)
    twins.check()
    assert twins.manager.is_frozen("a")
    assert twins.manager.group("head").options["lr"] == 0.01
    twins.train()
    twins.call("thaw", "a")
    twins.train()


@pytest.mark.parametrize(
    ("saver", "route", "loader"),
    [
        ("ddp", "manager", "ddp"),
        ("fsdp", "manager", "fsdp"),
        ("fsdp", "torch", "fsdp"),
        ("fsdp", "manager", "ddp"),
        ("ddp", "manager", "fsdp"),
    ],
)
def test_saved_on_two_ranks_and_resumed_on_one_or_three(pool, tmp_path, saver, route, loader):
    pool.run(save, 2, engine=saver, route=route, folder=tmp_path)
    for size, converted in (1, False), (3, False), (3, True):
        pool.run(resume, size, engine=loader, folder=tmp_path, converted=converted)


def save_regions(folder):
    twins = Twins(Field())
    twins.train(each=picks(INDICES[1]))
    twins.call("grow", "field", randn(2, 6, seed=0))
    twins.call("freeze", "field", index=[5])
    dcp.save({"model": twins.module, "optimizer": twins.manager}, checkpoint_id=folder)
    if twins.rank == 0:
        dcp_to_torch_save(folder, folder / "whole.pt")
        torch.save(twins.alone.state_dict(), folder / "alone.pt")


def resume_regions(folder):
    saved, module = torch.load(folder / "whole.pt", weights_only=True), Field()
    match_shapes(module, saved["model"])
    module.load_state_dict(saved["model"])
    twins = Twins(module)
    twins.manager.load_state_dict(saved["optimizer"])
    twins.alone.load_state_dict(torch.load(folder / "alone.pt"))
    twins.train(each=picks(([0, 9], [5, 7], slice(2, 4))))


def test_clocks_and_frozen_regions_resume_on_three_ranks(pool, tmp_path):
    pool.run(save_regions, 2, folder=tmp_path)
    pool.run(resume_regions, 3, folder=tmp_path)


@pytest.mark.parametrize("name", ["SGD", "NAdam"])
@on_ranks
def test_whole_state_is_dealt_out_to_shards(name):
    options = {"lr": 0.05, "momentum": 0.9} if name == "SGD" else {}
    twins = Twins(wrap=shard, make=partial(getattr(torch.optim, name), **options))
    twins.train()
    twins.manager.load_state_dict(twins.alone.state_dict())
    twins.train()
