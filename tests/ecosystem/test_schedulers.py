"""The schedulers of timm, pytorch_optimizer and transformers, against stock twins."""

import pytest

from tests.schedules.cases import close
from tests.schedules.twins import Pair, come_and_go

pytestmark = [
    pytest.mark.ecosystem,
    pytest.mark.filterwarnings("error::UserWarning"),
    pytest.mark.filterwarnings("ignore:PlateauLRScheduler is deprecated"),
]
moments = pytest.mark.parametrize("at", [0, 1, 3, 4, 6, 9, 13])
interludes = pytest.mark.parametrize("interlude", [None, Pair.resume, Pair.repickle])
WARM = {"warmup_t": 4, "warmup_lr_init": 0.003}
SCALES = {"0": {"lr_scale": 0.5}, "1": {"lr_scale": 0.25}, "2": {"lr_scale": 1.0}}
TIMM = {
    "cosine": ("CosineLRScheduler", {"t_initial": 12, "lr_min": 0.001, **WARM}),
    "plain": ("CosineLRScheduler", {"t_initial": 12}),
    "cycles": (
        "CosineLRScheduler",
        {"t_initial": 5, "lr_min": 0.001, "cycle_limit": 3, "cycle_decay": 0.7, **WARM},
    ),
    "noise": (
        "CosineLRScheduler",
        {"t_initial": 12, "lr_min": 1e-3, "noise_range_t": [2, 9], **WARM},
    ),
    "step": ("StepLRScheduler", {"decay_t": 3, "decay_rate": 0.5, **WARM}),
    "multi_step": ("MultiStepLRScheduler", {"decay_t": [3], "decay_rate": 0.5, **WARM}),
    "poly": ("PolyLRScheduler", {"t_initial": 12, "lr_min": 0.001, **WARM}),
    "tanh": ("TanhLRScheduler", {"t_initial": 12, "lr_min": 0.001, **WARM}),
}


def timm_builder(name, options):
    cls = getattr(pytest.importorskip("timm.scheduler"), name)
    return lambda optimizer: cls(optimizer, **options)


def both(scheduler, t):
    """As timm's training script does. The scheduler heeds one of them."""
    scheduler.step_update(1013 * t)
    scheduler.step(t)


@moments
@interludes
@pytest.mark.parametrize("kind", TIMM)
def test_timm_by_epoch(kind, at, interlude):
    come_and_go(Pair(timm_builder(*TIMM[kind]), both), at, interlude)


@moments
def test_timm_by_update_with_layer_decay(at):
    options = {"t_initial": 12_000, "lr_min": 0.001, "t_in_epochs": False, **WARM, "warmup_t": 4000}
    come_and_go(Pair(timm_builder("CosineLRScheduler", options), both, SCALES), at)


@moments
@pytest.mark.parametrize("noise", [None, 6])
@pytest.mark.parametrize("scales", [None, SCALES])
def test_timm_plateau(at, noise, scales):
    options = {"decay_rate": 0.5, "patience_t": 1, "noise_range_t": noise, **WARM}
    pair = Pair(timm_builder("PlateauLRScheduler", options), lambda s, t: s.step(t, 1.0), scales)
    come_and_go(pair, at, Pair.repickle)


def test_endless_noise_does_not_make_the_search_for_the_position_endless(monkeypatch):
    build = timm_builder("PlateauLRScheduler", WARM | {"noise_range_t": 6})
    pair = Pair(build, lambda s, t: s.step(t, 1.0))
    pair.step(3)
    cls, tried = type(pair.scheduler), []
    noise = cls._calculate_noise
    monkeypatch.setattr(cls, "_calculate_noise", lambda s, t: tried.append(t) or noise(s, t))
    pair.add("1")
    assert 0 < len(tried) < 20_000


def test_timm_plateau_resumes_in_its_warm_up_though_it_saves_no_list():
    build = timm_builder("PlateauLRScheduler", WARM | {"warmup_t": 9})
    come_and_go(Pair(build, lambda s, t: s.step(t, 1.0)), 1, Pair.resume)


LINEAR = {"t_max": 30, "max_lr": 0.05, "min_lr": 0.001, "init_lr": 0.002, "warmup_steps": 4}
PYTORCH_OPTIMIZER = {
    "LinearScheduler": LINEAR,
    "CosineScheduler": LINEAR | {"min_lr": 0.0, "init_lr": 0.0},
    "PolyScheduler": LINEAR,
    "REXScheduler": {"total_steps": 15, "max_lr": 0.05, "min_lr": 0.001},
    "CosineAnnealingWarmupRestarts": {"first_cycle_steps": 6, "max_lr": 0.05, "warmup_steps": 2},
    "get_chebyshev_schedule": {"num_epochs": 30},
    "get_wsd_schedule": {"num_warmup_steps": 4, "num_stable_steps": 3, "num_decay_steps": 20},
}


@moments
@pytest.mark.parametrize("interlude", [None, Pair.repickle])
@pytest.mark.parametrize("name", PYTORCH_OPTIMIZER)
def test_pytorch_optimizer(name, at, interlude):
    build = getattr(pytest.importorskip("pytorch_optimizer"), name)
    pair = Pair(lambda o: build(o, **PYTORCH_OPTIMIZER[name]), lambda s, _: s.step())
    come_and_go(pair, at, interlude)


@moments
@interludes
@pytest.mark.parametrize("name", ["cosine", "polynomial", "inverse_sqrt"])
def test_transformers(name, at, interlude):
    library = pytest.importorskip("transformers.optimization")
    pair = Pair(lambda o: library.get_scheduler(name, o, 4, 20), lambda s, _: s.step())
    come_and_go(pair, at, interlude)


def greedy(min_lr):
    """Its metric worsens, so every second step from the third cuts the rates by a fifth."""
    cls = pytest.importorskip("transformers.optimization").GreedyLR
    options = {"patience": 1, "factor": 0.8, "min_lr": min_lr, "smooth": True, "window_size": 2}
    return Pair(lambda o: cls(o, **options), lambda s, t: s.step(float(t)))


@moments
@interludes
def test_greedy(at, interlude):
    come_and_go(greedy(min_lr=0.004), at, interlude)


@moments
def test_greedy_holds_a_newcomer_to_its_floor(at):
    pair = greedy(min_lr=0.015)
    pair.step(at)
    pair.add("1")
    pair.step(9)


def test_greedy_shows_no_cuts_below_the_floor():
    pair = greedy(min_lr=0.075)
    pair.step(9)
    pair.manager.add("2", group="2", lr=0.3)
    assert [group["lr"] for group in pair.manager.param_groups] == close([0.075, 0.225])
