"""With no plan, the callback changes nothing about training."""

import subprocess
import sys

import pytest
import torch
from lightning.pytorch import strategies
from lightning.pytorch.callbacks import LambdaCallback, StochasticWeightAveraging

from optimgr import OptimgrError, OptimizerManager
from optimgr.lightning import OptimizerManagerCallback
from tests.integrations.lightning.harness import (
    BATCHES,
    EPOCHS,
    SCHEDULES,
    Net,
    TwoOptimizers,
    assert_same_outcome,
    fit,
    make_trainer,
    scaled,
)

SETTINGS = {
    "accumulation": lambda: {"accumulate_grad_batches": 3},
    "norm clipping": lambda: {"gradient_clip_val": 0.1},
    "value clipping": lambda: {"gradient_clip_val": 0.01, "gradient_clip_algorithm": "value"},
    "bf16-mixed": lambda: {"precision": "bf16-mixed"},
    "16-mixed": lambda: {**scaled(), "gradient_clip_val": 0.1, "accumulate_grad_batches": 2},
}


@pytest.mark.parametrize("schedule", [None, *SCHEDULES])
def test_schedulers_run_as_without_the_callback(schedule):
    callback = OptimizerManagerCallback(backend="torch")
    assert_same_outcome(fit(Net(schedule), callback), fit(Net(schedule)))


@pytest.mark.parametrize("track_grads", [False, True])
@pytest.mark.parametrize("setting", SETTINGS)
def test_trainer_settings_act_as_without_the_callback(setting, track_grads):
    callback = OptimizerManagerCallback(backend="torch", track_grads=track_grads)
    ours, stock = fit(Net(), callback, **SETTINGS[setting]()), fit(Net(), **SETTINGS[setting]())
    assert len(stock.optimizers[0].state) > 0
    assert_same_outcome(ours, stock)


def test_manual_optimization_with_several_optimizers():
    callback = OptimizerManagerCallback(backend="torch")
    assert_same_outcome(fit(TwoOptimizers(), callback), fit(TwoOptimizers()))
    assert len(callback.managers) == 2
    with pytest.raises(OptimgrError, match=r"callback\.managers"):
        _ = callback.manager


def test_lightning_steps_the_manager_and_not_the_optimizer_inside(monkeypatch):
    steps, step = [], OptimizerManager.step
    monkeypatch.setattr(OptimizerManager, "step", lambda *a, **k: steps.append(step(*a, **k)))
    fit(Net(), OptimizerManagerCallback())
    assert len(steps) == EPOCHS * BATCHES


def test_lbfgs_gets_its_closure():
    class Quasi(Net):
        def make_optimizer(self):
            return torch.optim.LBFGS(self.parameters(), lr=0.1, max_iter=2)

    assert_same_outcome(fit(Quasi(), OptimizerManagerCallback()), fit(Quasi()))


def test_weight_averaging_acts_as_without_the_callback():
    def swa():
        return StochasticWeightAveraging(0.01, swa_epoch_start=1)

    assert_same_outcome(
        fit(Net(), swa(), OptimizerManagerCallback(backend="torch")), fit(Net(), swa())
    )


def test_the_module_still_reaches_methods_of_its_own_optimizer():
    class Moody(torch.optim.SGD):
        def eval(self):
            self.mode = "eval"

    class Switching(Net):
        def make_optimizer(self):
            return Moody(self.parameters(), lr=0.1)

        def on_validation_start(self):
            self.optimizers().eval()

    assert fit(Switching(), OptimizerManagerCallback()).optimizers[0].mode == "eval"


def test_a_manager_from_configure_optimizers_is_used_as_it_is():
    class Managing(Net):
        def make_optimizer(self):
            self.made = OptimizerManager(super().make_optimizer(), self)
            return self.made

    plan = [{"epoch": 1, "move": "head", "lr": 0.02}]
    module, callback = Managing("step"), OptimizerManagerCallback(plan)
    assert_same_outcome(fit(module, callback), fit(Net("step"), OptimizerManagerCallback(plan)))
    assert callback.manager is module.made
    with pytest.raises(OptimgrError, match="cannot set"):
        fit(Managing(), OptimizerManagerCallback(backend="torch"))


@pytest.mark.filterwarnings("ignore:.*no optimizer")
def test_a_module_without_an_optimizer_has_no_manager():
    class Idle(Net):
        def configure_optimizers(self):
            return None

    callback = OptimizerManagerCallback()
    fit(Idle(), callback)
    assert callback.managers == ()


def test_callbacks_listed_earlier_find_the_manager_at_fit_start():
    callback, seen = OptimizerManagerCallback(), []
    with pytest.raises(OptimgrError, match="on_fit_start"):
        _ = callback.manager
    fit(Net(), LambdaCallback(on_fit_start=lambda *_: seen.append(callback.manager)), callback)
    assert seen == [callback.manager]


@pytest.mark.parametrize(
    "kind",
    [
        strategies.DeepSpeedStrategy,
        strategies.FSDPStrategy,
        strategies.ModelParallelStrategy,
        strategies.XLAStrategy,
        strategies.SingleDeviceXLAStrategy,
    ],
)
def test_strategies_that_cannot_be_served_are_refused_by_name(kind, monkeypatch):
    trainer = make_trainer()
    # Unbuilt, as most of them need a package or a device to be constructed.
    monkeypatch.setattr(trainer._accelerator_connector, "strategy", kind.__new__(kind))
    with pytest.raises(OptimgrError, match=f"cannot serve {kind.__name__}"):
        OptimizerManagerCallback().setup(trainer, Net(), "fit")


def test_lightning_is_imported_only_on_request_and_its_absence_names_the_extra():
    script = (
        "import sys, optimgr; assert 'lightning' not in sys.modules;"
        "sys.modules.update(lightning=None, pytorch_lightning=None); import optimgr.lightning"
    )
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "pip install 'optimgr[lightning]'" in result.stderr
