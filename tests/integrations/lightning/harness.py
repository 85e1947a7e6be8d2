"""Tiny LightningModules that know nothing of optimgr, and the means to run and compare them."""

import torch
from lightning.pytorch import Callback, LightningModule, Trainer
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import MixedPrecision
from torch import nn
from torch.optim import lr_scheduler as schedulers
from torch.utils.data import DataLoader

from tests.oracle import assert_same

BATCHES, EPOCHS = 4, 3

SCHEDULES = {
    "step": lambda optimizer: {
        "scheduler": schedulers.OneCycleLR(optimizer, 0.05, total_steps=40),
        "interval": "step",
    },
    "epoch": lambda optimizer: {"scheduler": schedulers.LambdaLR(optimizer, lambda e: 0.5**e)},
    "plateau": lambda optimizer: {
        # Nothing beats the first loss by this much, so the rate falls at each later epoch.
        "scheduler": schedulers.ReduceLROnPlateau(optimizer, factor=0.5, patience=0, threshold=0.9),
        "monitor": "val_loss",
    },
}


class Net(LightningModule):
    """Draws each batch from its epoch and index, so that a resumed run sees the same data."""

    def __init__(self, schedule: str | None = None, lr: float = 0.01):
        super().__init__()
        torch.manual_seed(0)
        self.backbone = nn.Sequential(nn.Linear(3, 5), nn.BatchNorm1d(5), nn.Tanh())
        self.neck = nn.Linear(5, 5)
        self.head = nn.Linear(5, 2)
        self.schedule, self.lr = schedule, lr

    def loss(self, seed):
        inputs = torch.randn(8, 3, generator=torch.Generator().manual_seed(seed))
        outputs = self.head(self.neck(self.backbone(inputs)))
        return (outputs.float() - inputs[:, :1]).square().mean()

    def training_step(self, batch, batch_idx):
        return self.loss(self.current_epoch * 100 + batch_idx)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(9999), batch_size=8)

    def train_dataloader(self):
        return DataLoader(range(BATCHES))

    def val_dataloader(self):
        return DataLoader(range(1))

    def make_optimizer(self):
        return torch.optim.AdamW([p for p in self.parameters() if p.requires_grad], lr=self.lr)

    def configure_optimizers(self):
        optimizer = self.make_optimizer()
        if self.schedule is None:
            return optimizer
        return {"optimizer": optimizer, "lr_scheduler": SCHEDULES[self.schedule](optimizer)}


class TwoOptimizers(Net):
    """Manual optimization, in which `global_step` rises twice a batch."""

    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer, scheduler in zip(self.optimizers(), self.lr_schedulers(), strict=True):
            with self.toggled_optimizer(optimizer):
                self.manual_backward(super().training_step(batch, batch_idx))
                self.clip_gradients(optimizer, 0.5, "norm")
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()

    def configure_optimizers(self):
        body = torch.optim.SGD([*self.backbone.parameters(), *self.neck.parameters()], 0.1, 0.9)
        head = torch.optim.Adam(self.head.parameters(), 0.01)
        return [body, head], [schedulers.StepLR(body, 3), schedulers.ExponentialLR(head, 0.9)]


class MemoryLogger(Logger):
    name, version = "memory", 0

    def __init__(self):
        super().__init__()
        self.series = {}

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        for name, value in metrics.items():
            self.series.setdefault(name, {})[step] = value


class SaveEverywhere(Callback):
    """Saves at each of `hooks`. With accumulation, only after batches that stepped."""

    def __init__(self, *hooks):
        self.paths = []
        for hook in hooks:
            setattr(self, hook, self._save)

    def _save(self, trainer, *_):
        if not trainer.sanity_checking and not trainer.fit_loop._should_accumulate():
            self.paths.append(f"{len(self.paths)}-at-step-{trainer.global_step}.ckpt")
            trainer.save_checkpoint(self.paths[-1])


def scaled():
    """Half precision with a scale so large that the first steps overflow."""
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**19, growth_interval=3)
    return {"plugins": [MixedPrecision("16-mixed", "cpu", scaler)]}


def make_trainer(*callbacks, **options):
    quiet = {
        "accelerator": "cpu",
        "max_epochs": EPOCHS,
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
        "num_sanity_val_steps": 0,
    }
    return Trainer(callbacks=list(callbacks), **quiet | options)


def fit(module, *callbacks, ckpt_path=None, **options):
    trainer = make_trainer(*callbacks, **options)
    trainer.fit(module, ckpt_path=ckpt_path)
    return trainer


def outcome(trainer):
    """Weights, statistics, modes, groups and optimizer state, by name."""
    module = trainer.lightning_module
    names = {tensor: name for name, tensor in module.named_parameters()}
    return {
        "weights": dict(module.state_dict()),
        "trainable": {name: tensor.requires_grad for tensor, name in names.items()},
        "modes": {name: layer.training for name, layer in module.named_modules()},
        "groups": [
            [(group["lr"], [names[p] for p in group["params"]]) for group in optimizer.param_groups]
            for optimizer in trainer.optimizers
        ],
        "state": [
            {names[tensor]: dict(entry) for tensor, entry in optimizer.state.items() if entry}
            for optimizer in trainer.optimizers
        ],
    }


def assert_same_outcome(actual, expected, *, exact=True):
    assert_same(outcome(actual), outcome(expected), exact=exact)
