import pytest
import torch
from torch import optim

from optimgr import OptimgrError
from optimgr._arena import arena
from tests.checkpoints.runs import Run, assert_go_on_alike
from tests.oracle import assert_same


def with_version(version):
    return lambda saved: saved.update(optimgr=(version, saved["optimgr"][1]))


def with_fields(**fields):
    return lambda saved: saved["optimgr"][1].update(fields)


DAMAGE = {
    "newer": (with_version(2), "version 2.*Upgrade"),
    "version": (with_version("1"), "damaged"),
    "metadata": (lambda saved: saved.update(optimgr=None), "damaged"),
    "no_fields": (lambda saved: saved.update(optimgr=(1,)), "damaged"),
    "lost_field": (lambda saved: saved["optimgr"][1].pop("frozen"), "damaged.*frozen"),
    "field_type": (with_fields(names="abc"), "damaged.*names"),
    "item_type": (with_fields(frozen=[None]), "damaged.*frozen"),
    "position": (with_fields(frozen=[99]), "damaged.*range"),
    "count": (with_fields(kind_of=[0]), "damaged.*number"),
    "grid": (with_fields(frozen_cells={0: torch.ones(9, dtype=torch.bool)}), "damaged.*table"),
    "no_groups": (lambda saved: saved.pop("param_groups"), "damaged.*param_groups"),
    "lost_group": (lambda saved: saved["param_groups"].pop(), "3 groups were saved"),
    "lost_option": (lambda saved: saved["param_groups"][1].pop("lr"), r"lost \['lr'\]"),
    "lost_member": (lambda saved: saved["param_groups"][0]["params"].pop(), "members"),
    "twice": (lambda saved: saved["param_groups"][0]["params"].append(0), "once"),
    "no_state": (lambda saved: saved.pop("state"), "table.weight"),
    "lost_entry": (lambda saved: saved["state"].pop(0), "table.weight"),
    "lost_moment": (lambda saved: saved["state"][0].pop("exp_avg"), "table.weight"),
    "entry_type": (lambda saved: saved["state"].update({0: 3}), "not a dict"),
    "stray_entry": (lambda saved: saved["state"].update({99: {}}), "99"),
    "step": (lambda saved: saved["state"][0].update(step="x"), "step count"),
    "shape": (lambda saved: saved["state"][0].update(exp_avg=torch.ones(2)), r"shape \(2,\)"),
}


@pytest.mark.parametrize(("damage", "message"), DAMAGE.values(), ids=DAMAGE)
def test_a_damaged_dict_is_refused_before_anything_changes(damage, message):
    saved, run = Run().upheave().save()["optimizer"], Run().train()
    before = run.facts()
    damage(saved)
    with pytest.raises(OptimgrError, match=message):
        run.manager.load_state_dict(saved)
    assert_same(run.facts(), before, exact=True)


def test_what_is_no_optimizers_dict_is_refused():
    run = Run()
    with pytest.raises(TypeError, match="takes the dict"):
        run.manager.load_state_dict("checkpoint.pt")
    with pytest.raises(OptimgrError, match="param_groups"):
        run.manager.load_state_dict(run.save())


def test_another_optimizers_dict_is_refused():
    source, run = Run(optim.RMSprop).train(), Run()
    with pytest.raises(OptimgrError, match="from RMSprop"):
        run.manager.load_state_dict(source.manager.state_dict())
    with pytest.raises(OptimgrError, match="not from AdamW"):
        run.manager.load_state_dict(source.optimizer.state_dict(), strict=False)


def test_running_out_of_memory_changes_nothing(monkeypatch):
    def fail(*_):
        raise torch.OutOfMemoryError

    saved, run = Run().upheave().save(), Run().train()
    with monkeypatch.context() as patch:
        patch.setattr(arena.Arena, "write", fail)
        with pytest.raises(torch.OutOfMemoryError):
            run.manager.load_state_dict(saved["optimizer"])
    assert_go_on_alike(run, Run().train())
