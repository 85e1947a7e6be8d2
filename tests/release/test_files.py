"""What a release saved opens whole, and trains on bit for bit as it did in that release."""

import pickle
from pathlib import Path

import pytest
import torch

from tests.oracle import assert_same
from tests.release import scenes
from tests.release.scenes import KINDS, Scene

FOLDER = Path(__file__).with_name("8f1ec99")
every_kind = pytest.mark.parametrize("kind", KINDS)


def assert_as_released(outcome, key):
    assert_same(outcome, torch.load(FOLDER / "outcomes.pt", weights_only=True)[key], exact=True)


def unpickled(name):
    return pickle.loads((FOLDER / name).read_bytes())


@every_kind
def test_a_checkpoint_resumes(kind):
    saved = torch.load(FOLDER / f"{kind}.pt", weights_only=True)
    assert_as_released(Scene(kind).resume(saved).outcome(), f"{kind}.pt")


@every_kind
def test_the_same_calls_still_give_the_same_run(kind):
    assert_as_released(Scene(kind).history().outcome(), kind)


@every_kind
def test_a_pickled_manager_trains_on(kind):
    assert_as_released(Scene.of(unpickled(f"{kind}.pickle")).outcome(), f"{kind}.pickle")


@every_kind
def test_a_pickled_snapshot_restores_and_a_pickled_part_trains(kind):
    scene = scenes.restored(Scene.of(unpickled(f"{kind}.pickle")))
    assert_as_released(scene.outcome(), f"{kind}.pickle restored")


@every_kind
def test_what_was_pickled_beside_a_manager_is_whole(kind):
    scene, inputs = Scene.of(unpickled(f"{kind}.pickle")), torch.ones(3)
    assert scene.manager.group(scene.late).name == "late"
    assert scene.late.params[0] is scene.model.head.weight
    assert (scene.stats.tensors, scene.stats.frozen) == (8, 3)
    assert type(scene.stats) is type(scene.manager.stats())
    assert scene.results[0] == scene.manager.sync()
    assert torch.equal(scene.detached(inputs), scene.model.head(inputs))


@pytest.mark.filterwarnings("ignore::lightning.fabric.utilities.warnings.PossibleUserWarning")
@pytest.mark.parametrize("pickled", [False, True], ids=["new callback", "pickled callback"])
def test_a_lightning_run_resumes_its_plan(pickled):
    from tests.release import lightning_scene

    callback = unpickled("callback.pickle") if pickled else None
    trainer = lightning_scene.fit(4, callback, FOLDER / "lightning.ckpt")
    assert_as_released(lightning_scene.outcome(trainer), "lightning")
