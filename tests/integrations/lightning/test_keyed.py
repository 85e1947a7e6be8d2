"""A keyed table under the callback."""

import lightning.pytorch as pl
import torch
from torch import nn, optim

from optimgr import KeyedEmbedding
from optimgr.lightning import OptimizerManagerCallback
from tests.oracle import assert_same

QUIET = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")


class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.table, self.head = KeyedEmbedding(3, max_rows=8), nn.Linear(3, 1)

    def training_step(self, batch):
        return self.head(self.table(batch + self.current_epoch)).sin().sum()

    def validation_step(self, batch):
        self.table(-1 - batch)

    def configure_optimizers(self):
        return optim.Adagrad(self.parameters(), lr=0.1)


def fit(epochs, ckpt_path=None):
    plan = [{"epoch": 1, "freeze": "table"}, {"epoch": 2, "thaw": "table"}]
    options = {
        "accumulate_grad_batches": 2,
        "gradient_clip_val": 0.5,
        **dict.fromkeys(QUIET, False),
    }
    trainer = pl.Trainer(
        accelerator="cpu", max_epochs=epochs, callbacks=[OptimizerManagerCallback(plan)], **options
    )
    data = torch.utils.data.DataLoader(torch.arange(24) ** 2 % 13, batch_size=3)
    trainer.fit(module := Module(), data, data, ckpt_path=ckpt_path)
    return module, trainer


def test_a_resumed_fit_is_bit_equal(tmp_path):
    whole, _ = fit(4)
    fit(3)[1].save_checkpoint(tmp_path / "part.ckpt")
    resumed, _ = fit(4, tmp_path / "part.ckpt")
    assert_same(dict(resumed.state_dict()), dict(whole.state_dict()), exact=True)
    assert len(whole.table) == 8
    assert whole.table.ids().min() >= 0
