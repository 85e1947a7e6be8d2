"""A Lightning run that is saved halfway through its plan."""

import pickle

import torch
from lightning.pytorch import LightningModule, Trainer
from torch.utils.data import DataLoader

from optimgr.lightning import OptimizerManagerCallback
from tests.release.scenes import halving, network

PLAN = [
    {"epoch": 0, "freeze": ["net.body", "net.norm"]},
    {"step": 3, "thaw": "net.body", "group": "late", "lr": 0.25},
    {"epoch": 1, "freeze": "net.table.weight", "index": [0, 2]},
    {"epoch": 2, "reset_state": "net.head"},
    {"epoch": 3, "thaw": "net.norm", "lr": 0.5},
]


class Module(LightningModule):
    def __init__(self):
        super().__init__()
        self.net = network()

    def training_step(self, batch, batch_idx):
        return sum((p * p.detach()).sum() for p in self.parameters())

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters(), lr=0.125)
        return [optimizer], [torch.optim.lr_scheduler.LambdaLR(optimizer, halving)]


def fit(epochs, callback=None, path=None):
    trainer = Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[callback or OptimizerManagerCallback(PLAN)],
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Module(), DataLoader(range(2)), ckpt_path=path)
    return trainer


def outcome(trainer):
    module, (manager,) = trainer.lightning_module, trainer.optimizers
    return {
        "weights": dict(module.state_dict()),
        "state": {name: dict(manager.state.get(p, {})) for name, p in module.named_parameters()},
        "groups": [(group.name, group.options["lr"]) for group in manager.groups],
    }


def write(folder):
    fit(2).save_checkpoint(folder / "lightning.ckpt")
    (folder / "callback.pickle").write_bytes(pickle.dumps(OptimizerManagerCallback(PLAN)))
