"""Every workload runs, agrees with stock torch, and notices when the manager is wrong."""

import math
import subprocess
import sys
from functools import partial
from pathlib import Path

import attrs
import pytest
import torch

from optimgr import OptimizerManager
from optimgr._bench import optimizers
from optimgr._bench.agreement import Comparison, MismatchError, verify
from optimgr._bench.race import lined_up, race
from optimgr._bench.settings import Settings
from optimgr._bench.workload import Role
from optimgr._bench.workloads import WORKLOADS, dense, resize, rows, window
from tests.bench.tiny import TINY, flags

IN_PROCESS = [name for name in WORKLOADS if name != "memory"]


def run(name, **given):
    workload = WORKLOADS[name]
    return race(workload, workload.configure(TINY | given))


@pytest.mark.parametrize("name", IN_PROCESS)
def test_workload_agrees_with_stock(name):
    result = run(name)
    assert result.laps[0].role is Role.MANAGER
    assert [len(lap.seconds) for lap in result.laps] == [TINY["steps"]] * len(result.laps)
    assert all(math.isfinite(figure.value) for figure in result.figures)


@pytest.mark.parametrize("name", IN_PROCESS)
def test_workload_runs_at_the_smallest_sizes(name):
    run(name, **dict.fromkeys(TINY, 1))


@pytest.mark.parametrize("name", IN_PROCESS)
def test_workload_notices_a_learning_rate_that_is_off_by_one_percent(name, monkeypatch):
    real = OptimizerManager.__init__

    def hasty(self, optimizer, **options):
        optimizer.param_groups[0]["lr"] *= 1.01
        real(self, optimizer, **options)

    monkeypatch.setattr(OptimizerManager, "__init__", hasty)
    with pytest.raises(MismatchError):
        run(name)


@pytest.mark.parametrize(
    ("name", "verb"),
    [
        ("compact", "compact"),
        ("checkpoint", "load_state_dict"),
        ("checkpoint-table", "load_state_dict"),
        ("resize", "prune"),
    ],
)
def test_workload_notices_lost_state(name, verb, monkeypatch):
    real = getattr(OptimizerManager, verb)

    def forgetful(self, *args):
        real(self, *args)
        self.reset_state()

    monkeypatch.setattr(OptimizerManager, verb, forgetful)
    with pytest.raises(MismatchError):
        run(name)


@pytest.mark.parametrize(
    ("name", "verb"),
    [
        ("visible-points", "restrict"),
        ("visible-narrow", "restrict"),
        ("sparse-weights", "freeze"),
        ("frozen-column", "freeze"),
        ("revived-columns", "reset_state"),
        ("churn-iteration", "reset_state"),
    ],
)
def test_workload_notices_a_call_that_does_nothing(name, verb, monkeypatch):
    monkeypatch.setattr(OptimizerManager, verb, lambda *args, **options: None)
    with pytest.raises(MismatchError):
        run(name)


@pytest.mark.parametrize("name", ["recommender-sgd", "recommender-adagrad", "recommender-adam"])
def test_recommender_notices_one_table_that_does_not_train(name, monkeypatch):
    real = OptimizerManager.step

    def careless(self):
        self.param_groups[0]["params"][3].grad = None
        real(self)

    monkeypatch.setattr(OptimizerManager, "step", careless)
    with pytest.raises(MismatchError, match="sampled row"):
        run(name, active=40)


@pytest.mark.parametrize(("name", "peer"), [("skewed-adam", "SparseAdam"), ("hash-grid", "fused")])
def test_one_step_count_for_all_rows_does_not_pass_for_exact(name, peer):
    workload = WORKLOADS[name]
    settings = workload.configure(TINY)
    with lined_up(workload, settings) as field:
        field["manager"].optimizer.unwrap()
        field["manager"].look = field[peer].look
        field["manager"].optimizer = type(field[peer].optimizer)([field["manager"].param], lr=0.01)
        for _ in range(settings.rounds):
            field["manager"].prepare()
            field["manager"].run()
        with pytest.raises(MismatchError):
            verify(settings, workload.compare(field))


def test_views_by_hand_train_as_the_whole_does_when_the_window_is_all():
    settings = WORKLOADS["window"].configure(TINY)
    by_hand = window.HandSlicer(settings, 1)
    whole = window.Slicer(settings, partial(optimizers.stock, settings), 1)
    whole.object.grad = torch.zeros_like(whole.object)
    whole.optimizer.step()
    for contender in [by_hand, whole] * 3:
        contender.prepare()
        contender.run()
    assert torch.equal(by_hand.object, whole.object)


@pytest.mark.parametrize("name", ["many-small-bfloat16", "skewed-bfloat16"])
def test_bfloat16_agrees_with_stock_without_kernels(name):
    run(name, backend="torch", size=256)


@pytest.mark.parametrize("optimizer", optimizers.OPTIMIZERS)
@pytest.mark.parametrize("name", ["churn", "fragmentation", "window"])
@pytest.mark.soak
def test_every_optimizer_can_race(name, optimizer):
    run(name, optimizer=optimizer)


@pytest.mark.parametrize(
    ("optimizer", "peers"),
    [
        ("adamw", ["default", "foreach", "fused"]),
        ("rmsprop", ["default", "foreach"]),
        ("nadam", ["default", "foreach"]),
    ],
)
def test_peers_are_the_implementations_that_exist(optimizer, peers):
    laps = run("many-small", optimizer=optimizer).laps
    assert [lap.name for lap in laps if lap.role is Role.PEER] == peers


@pytest.mark.parametrize(
    ("name", "module", "constant", "peer"),
    [("resize", resize, "_GSPLAT", "gsplat"), ("rows-adagrad", rows, "_FBGEMM", "FBGEMM")],
)
def test_absent_optional_peer_is_reported(name, module, constant, peer, monkeypatch):
    monkeypatch.setattr(module, constant, "not_installed_anywhere.ops")
    result = run(name)
    assert result.absent == (f"{peer} (not installed)",)
    assert peer not in [lap.name for lap in result.laps]


@pytest.mark.soak
def test_memory_counts_what_stock_allocates_in_cpp():
    result = run("memory", tensors=5_000)
    *_, stock = result.figures
    assert stock.value > 3 * 150  # Three tensors of state, each with a TensorImpl.


@pytest.mark.parametrize(
    ("model", "tensors", "values"),
    [(dense.distilgpt2, 76, 81_912_576), (dense.resnet18, 62, 11_689_512)],
)
def test_shapes_are_those_of_the_real_models(model, tensors, values):
    sizes = [math.prod(shape) for shape in model()]
    assert (len(sizes), sum(sizes)) == (tensors, values)


def test_default_share_shrinks_with_the_whole():
    churn = WORKLOADS["churn"]
    expected = attrs.evolve(churn.defaults, tensors=10, active=10, churn=10)
    assert churn.configure({"tensors": 10}) == expected


@pytest.mark.parametrize("wrong", [[0.0, 1e-5], [0.0, math.nan], [0.0]])
def test_one_wrong_or_missing_element_is_a_mismatch(wrong):
    with pytest.raises(MismatchError):
        verify(Settings(steps=10), [Comparison("stock", torch.tensor(wrong), torch.zeros(2))])


@pytest.mark.soak
def test_workloads_run_under_pytest_benchmark():
    bench = " ".join(["churn", "compact", "--threads", "1", *flags("tensors", "steps")])
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "benchmarks", f"--bench={bench}", "-k", "not foreach"],
        cwd=Path(__file__).parents[2],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stdout
    assert "5 passed" in done.stdout
