"""The callback under Lightning's other name."""

import sys
from importlib import import_module

import pytest
import pytorch_lightning as pl

from optimgr import OptimgrError
from tests.integrations.lightning.harness import EPOCHS, Net, assert_same_outcome, fit

PLAN = [{"epoch": 0, "freeze": "backbone"}, {"step": 5, "thaw": "backbone", "lr": 0.001}]
pytestmark = pytest.mark.filterwarnings("ignore:.*(num_workers|in eval mode)")


class Other(pl.LightningModule):
    def __init__(self):
        super().__init__()
        net = Net("step")
        self.backbone, self.neck, self.head = net.children()
        self.schedule, self.lr = net.schedule, net.lr

    loss, make_optimizer = Net.loss, Net.make_optimizer
    training_step, train_dataloader = Net.training_step, Net.train_dataloader
    configure_optimizers = Net.configure_optimizers


def make_trainer(callback, **options):
    quiet = ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"]
    return pl.Trainer(
        accelerator="cpu", callbacks=[callback], **dict.fromkeys(quiet, False), **options
    )


@pytest.fixture(params=["beside lightning", "alone"])
def make_callback(request, monkeypatch):
    import optimgr.lightning

    if request.param == "beside lightning":
        yield optimgr.lightning.OptimizerManagerCallback
        return
    ours = [name for name in sys.modules if name.startswith("optimgr.lightning")]
    with monkeypatch.context() as patch:
        patch.setattr(optimgr, "lightning", optimgr.lightning)
        for name in ours:
            patch.delitem(sys.modules, name)
        patch.setitem(sys.modules, "lightning.pytorch", None)
        callback = import_module("optimgr.lightning").OptimizerManagerCallback
    assert not issubclass(callback, import_module("lightning.pytorch").Callback)
    yield callback


def test_a_plan_runs_and_resumes(make_callback):
    from optimgr.lightning import OptimizerManagerCallback

    first = make_trainer(make_callback(PLAN), max_epochs=1)
    first.fit(Other())
    first.save_checkpoint("first.ckpt")
    resumed = make_trainer(make_callback(PLAN), max_epochs=EPOCHS)
    resumed.fit(Other(), ckpt_path="first.ckpt")
    assert_same_outcome(resumed, fit(Net("step"), OptimizerManagerCallback(PLAN)))


def test_a_strategy_is_refused_by_name(make_callback):
    strategy = pl.strategies.ModelParallelStrategy()
    trainer = make_trainer(callback := make_callback(), strategy=strategy, devices=1)
    with pytest.raises(OptimgrError, match="cannot serve ModelParallelStrategy"):
        callback.setup(trainer, Other(), "fit")
