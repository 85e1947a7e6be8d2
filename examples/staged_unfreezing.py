"""Unfreeze a pretrained distilbert in stages under OneCycleLR, kill the run, and resume it.

The LightningModule knows nothing of optimgr. A plan thaws the top layers one by one, each into a
group with a lower peak rate, which joins the cycle where it stands. The resumed run ends with the
same weights, bit for bit, as one that was left alone. Needs `lightning` and `transformers`.
"""

import contextlib
import logging
import tempfile
import warnings
from pathlib import Path

import lightning as L
import torch
import transformers
from lightning.pytorch.utilities.warnings import PossibleUserWarning
from torch.utils.data import DataLoader

from optimgr.lightning import OptimizerManagerCallback

NAME = "distilbert/distilbert-base-uncased"
PLAN = [
    {"epoch": 0, "freeze": "bert"},
    {"epoch": 1, "thaw": "bert.transformer.layer.5", "group": "top", "lr": 1e-4},
    {"epoch": 2, "thaw": "bert.transformer.layer.4", "group": "below", "lr": 5e-5},
]
REVIEWS = [
    (f"the {thing} was {verdict}", label)
    for thing in ("film", "meal", "hotel", "book")
    for verdict, label in (("wonderful", 1), ("awful", 0), ("great", 1), ("boring", 0))
]


class Classifier(L.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
        self.bert = transformers.AutoModel.from_pretrained(NAME).train()
        self.head = torch.nn.Linear(self.bert.config.dim, 2)

    def training_step(self, batch, batch_idx):
        torch.manual_seed(self.global_step)  # For dropout: Lightning saves no random state.
        texts, labels = batch
        tokens = self.tokenizer(list(texts), padding=True, return_tensors="pt")
        logits = self.head(self.bert(**tokens).last_hidden_state[:, 0])
        loss = torch.nn.functional.cross_entropy(logits, labels)
        self.log("loss", loss, on_step=False, on_epoch=True, batch_size=len(labels))
        return loss

    def on_train_epoch_end(self) -> None:
        trainable = sum(p.numel() for p in self.parameters() if p.requires_grad)
        loss = self.trainer.callback_metrics["loss"]
        print(f"  epoch {self.current_epoch}: loss {loss:.4f}, {trainable:,} weights train")

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        steps = self.trainer.estimated_stepping_batches
        cycle = torch.optim.lr_scheduler.OneCycleLR(optimizer, max_lr=3e-3, total_steps=steps)
        return [optimizer], [{"scheduler": cycle, "interval": "step"}]


class Killed(Exception):
    pass


class SaveThenKill(L.Callback):
    """Saves between the two thaws, and kills the run after the second."""

    def __init__(self, path: Path) -> None:
        self.path = path

    def on_train_batch_end(self, trainer, *_) -> None:
        if trainer.global_step == 8:
            trainer.save_checkpoint(self.path)
        if trainer.global_step == 10:
            raise Killed


def train(*callbacks: L.Callback, resume_from: Path | None = None) -> Classifier:
    model = Classifier()
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=4,
        callbacks=[OptimizerManagerCallback(PLAN), *callbacks],
        enable_checkpointing=False,
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(REVIEWS, batch_size=4), ckpt_path=resume_from)
    return model


def main() -> None:
    print("Left alone:")
    expected = train().state_dict()

    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Path(folder, "saved.ckpt")
        print("Killed in epoch 2:")
        with contextlib.suppress(Killed):
            train(SaveThenKill(checkpoint))
        print("Resumed:")
        resumed = train(resume_from=checkpoint).state_dict()

    assert all(torch.equal(resumed[name], weight) for name, weight in expected.items())
    print(f"All {len(expected)} tensors are equal, bit for bit.")


if __name__ == "__main__":
    logging.getLogger("lightning.pytorch").setLevel(logging.WARNING)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore", PossibleUserWarning)
    main()
