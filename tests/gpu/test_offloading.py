"""State that waits on the host, through changes and resumes."""

import pytest
import torch
from torch import nn, optim

from optimgr import OptimizerManager
from tests.gpu.cases import assert_alike_across_devices, params_on
from tests.oracle import train

pytestmark = pytest.mark.cuda


def grow(manager, model):
    manager.grow(model[0], model[0].new_ones(2, 3))


def prune(manager, model):
    manager.prune(model[0], [0, 1, 4])


def replace(manager, model):
    old, model[0] = model[0], nn.Parameter(model[0].detach().clone())
    manager.replace(old, model[0], keep_state=True)


def sync(manager, model):
    model[0] = nn.Parameter(model[0].detach().clone())
    manager.sync(keep_state=True)


def surgery(manager, model):
    with manager.surgery():
        values = model[0].data
        model[0] = nn.Parameter(torch.cat([values.cpu()[[4, 0]].to(values.device), values + 1]))


def restore(manager, model):
    manager.restore(manager.snapshot())


def load(manager, model):
    manager.load_state_dict(manager.state_dict())


@pytest.mark.parametrize("change", [grow, prune, replace, sync, surgery, restore, load])
@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("cls", [optim.NAdam, optim.ASGD])
def test_it_stays_on_the_host_through_a_change_and_returns_with_thaw(cls, backend, change):
    sides = []
    for device in ("cuda", "cpu"):
        model = nn.ParameterList(params_on(device, (6, 3)))
        choice = backend if device == "cuda" else "torch"
        manager = OptimizerManager(cls(model, lr=0.1), model, backend=choice)
        train([(manager, model)], 2)
        manager.freeze(model[0], state="offload")
        change(manager, model)
        assert {v.device.type for v in manager.state[model[0]].values() if v.ndim} == {"cpu"}
        manager.thaw(model[0])
        assert {v.device.type for v in manager.state[model[0]].values() if v.ndim} == {device}
        train([(manager, model)], 2)
        sides += manager, model
    assert_alike_across_devices(*sides)


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
def test_a_lightning_resume_leaves_it_on_the_host(tmp_path):
    pl = pytest.importorskip("lightning.pytorch")
    from optimgr.lightning import OptimizerManagerCallback

    class Module(pl.LightningModule):
        def __init__(self):
            super().__init__()
            self.early, self.late = params_on("cpu", 4, 4)
            self.places = []

        def training_step(self, batch):
            state = self.trainer.optimizers[0].state.get(self.early)
            self.places.append(state and state["exp_avg"].device.type)
            return (self.early * self.late * batch).sin().sum()

        def configure_optimizers(self):
            return optim.Adam(self.parameters(), lr=0.1)

    def fit(epochs, ckpt_path=None):
        plan = [{"epoch": 1, "freeze": "early", "state": "offload"}, {"epoch": 3, "thaw": "early"}]
        quiet = dict.fromkeys(
            ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
        )
        callbacks = [OptimizerManagerCallback(plan)]
        trainer = pl.Trainer(
            accelerator="cuda", devices=1, max_epochs=epochs, callbacks=callbacks, **quiet
        )
        trainer.fit(
            module := Module(), torch.utils.data.DataLoader(torch.ones(1, 4)), ckpt_path=ckpt_path
        )
        return module, trainer

    whole, _ = fit(4)
    fit(2)[1].save_checkpoint(tmp_path / "half.ckpt")
    resumed, _ = fit(4, tmp_path / "half.ckpt")
    assert resumed.places == whole.places[2:] == ["cpu", "cuda"]
    assert torch.equal(resumed.early, whole.early)
