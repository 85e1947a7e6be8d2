"""What is saved from now on has a version, names only public classes, and can be migrated."""

import copy
import gc
import pickle
import pickletools
import sys

import attrs
import pytest
from torch import optim

from optimgr import OptimgrError, OptimizerManager, _formats
from optimgr._checkpoint import metadata, version_1
from tests.operations.support import ROOT, fit, managed_net
from tests.oracle import assert_same, make_params, train
from tests.release import scenes
from tests.release.test_files import assert_as_released, every_kind


@every_kind
def test_a_pickle_names_only_public_classes_and_trains_on(kind):
    scene = scenes.with_keepsakes(scenes.Scene(kind).history())
    data = pickle.dumps((scene.manager, scene.snapshot, scene.late), protocol=2)
    named = {arg for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    ours = {name for name in named if name.startswith("optimgr")}
    assert ours == {f"optimgr {name}" for name in ("OptimizerManager", "Snapshot", "Group")}
    copied = scenes.Scene.of(pickle.loads(pickle.dumps(vars(scene))))
    assert_as_released(scenes.restored(copied).outcome(), f"{kind} restored")


def test_a_model_that_holds_its_manager_can_be_pickled():
    model, manager = managed_net()
    model.manager = manager
    manager.freeze(model.body[2])
    twin = pickle.loads(pickle.dumps(model))
    fit(model, manager), fit(twin, twin.manager)
    assert_same(twin.state_dict(), model.state_dict(), exact=True)


class Hoarding(optim.Adam):
    def __getstate__(self):
        return vars(self)


def test_an_optimizer_that_pickles_all_its_attributes_comes_back_plain():
    manager = OptimizerManager(optimizer := Hoarding(params := make_params((3,))))
    train([(manager, params)], 1)
    plain = copy.deepcopy(optimizer)
    plain.add_param_group({"params": make_params((2,))})
    assert (len(plain.param_groups), len(manager.groups)) == (2, 1)
    OptimizerManager(plain).step()


@pytest.mark.parametrize("kind", ["manager", "snapshot"])
def test_a_pickle_from_a_later_version_asks_for_an_upgrade(kind):
    _, manager = managed_net()
    held = manager if kind == "manager" else manager.snapshot()
    version, fields = held.__getstate__()["optimgr"]
    with pytest.raises(OptimgrError, match="Upgrade"):
        object.__new__(type(held)).__setstate__({"optimgr": (version + 1, fields)})


def test_a_checkpoint_goes_through_each_migration_since_its_version(monkeypatch):
    (_, manager), (twin, resumed) = managed_net(), managed_net()
    saved = manager.state_dict()
    migrations = {1: lambda f: f | {"frozen": [5]}, 2: lambda f: f | {"no_grad": f["frozen"]}}
    later = attrs.evolve(_formats.CHECKPOINT, version=3, migrations=migrations)
    monkeypatch.setattr(metadata, "CHECKPOINT", later)
    resumed.load_state_dict(saved)
    assert resumed.is_frozen(twin.head.bias)


def test_no_module_has_a_name_that_old_pickles_need():
    for name in version_1._GONE:
        path = ROOT.joinpath("optimgr", *name.split("."))
        assert not path.with_suffix(".py").exists()
        assert not (path / "__init__.py").exists()
        assert f"optimgr.{name}" in sys.modules


@pytest.mark.parametrize("name", ["_registry.groups _Options", "lightning._shapes _match_shapes"])
def test_what_a_groups_options_and_a_module_under_a_trainer_named_is_still_found(name):
    found = pickle.loads("coptimgr.{}\n{}\n.".format(*name.split()).encode())
    assert pickle.loads(pickle.dumps(found)) is found


def test_a_manager_and_its_shallow_copy_come_back_as_one():
    model, manager = managed_net()
    twin, first, second = copy.deepcopy((model, manager, copy.copy(manager)))
    fit(model, manager), fit(twin, first), fit(model, manager), fit(twin, second)
    assert_same(twin.state_dict(), model.state_dict(), exact=True)


def test_an_unwrapped_manager_leaves_its_successor_alone_on_the_way_back():
    model, old = managed_net()
    manager = OptimizerManager(old.unwrap(), model)
    fit(model, manager)
    twin, copied, _ = copy.deepcopy((model, manager, old))
    fit(model, manager), fit(twin, copied)
    assert_same(twin.state_dict(), model.state_dict(), exact=True)


def test_a_copy_keeps_a_scheduler_that_only_the_manager_refers_to():
    manager = OptimizerManager(optim.SGD(make_params((2,)), lr=1.0))
    manager.attach(scheduler := optim.lr_scheduler.StepLR(manager, 1, 0.5))
    manager.step(), scheduler.step()
    copied = copy.deepcopy(manager)
    gc.collect()
    assert copied.add(make_params((2,)), lr=0.5).options["lr"] == 0.25


class Tagged(OptimizerManager):
    def __getstate__(self):
        return {**super().__getstate__(), "tag": self.tag}

    def __setstate__(self, state):
        super().__setstate__(state)
        self.tag = state["tag"]


def test_a_subclass_can_add_to_what_is_pickled():
    (manager := Tagged(optim.SGD(make_params((2,))))).tag = 3
    assert pickle.loads(pickle.dumps(manager)).tag == 3
