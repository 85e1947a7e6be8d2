"""The manager as the optimizer of a Hugging Face `Trainer`."""

import pytest
import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

from optimgr import OptimizerManager
from tests.oracle import assert_same, assert_trained_alike

STEPS = 8
CHANGES = {
    0: lambda manager: manager.freeze("distilbert"),
    2: lambda manager: manager.thaw("*.layer.1", group="top", lr=1e-3),
    3: lambda manager: manager.reset_state("classifier"),
    5: lambda manager: manager.thaw("*.layer.0", group="bottom", lr=1e-4),
    6: lambda manager: manager.remove_group("top"),
}


class Changes(TrainerCallback):
    def __init__(self, manager, changes):
        self.manager, self.changes = manager, changes

    def on_step_begin(self, args, state, control, **_):
        if change := self.changes.get(state.global_step):
            change(self.manager)


def train(folder, changes=None, *, backend="auto", own_scheduler=True, resume=None, **arguments):
    """Returns the model and its optimizer, which is a manager unless `changes` is None."""
    torch.manual_seed(0)
    config = transformers.DistilBertConfig(
        vocab_size=20, dim=8, hidden_dim=16, n_layers=2, n_heads=2, max_position_embeddings=6
    )
    model = transformers.DistilBertForSequenceClassification(config)
    data = [{"input_ids": torch.randint(1, 20, (6,)), "labels": i % 2} for i in range(12)]
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    if changes is not None:
        optimizer = OptimizerManager(optimizer, model, backend=backend)
    scheduler = None
    if own_scheduler:
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 2, STEPS)
        if changes is not None:
            optimizer.attach(scheduler)
    settings = TrainingArguments(
        folder,
        max_steps=STEPS,
        per_device_train_batch_size=2,
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        **{"save_strategy": "no"} | arguments,
    )
    callbacks = [Changes(optimizer, changes or {})]
    Trainer(
        model, settings, train_dataset=data, optimizers=(optimizer, scheduler), callbacks=callbacks
    ).train(resume_from_checkpoint=resume)
    return model, optimizer


def assert_ended_alike(run, other):
    (model, manager), (twin, stock) = run, other
    assert_trained_alike(manager, model.parameters(), stock, twin.parameters(), exact=True)
    assert_same(*([g["lr"] for g in each.param_groups] for each in (manager, stock)))


@pytest.mark.parametrize(
    "arguments", [{}, {"own_scheduler": False}, {"gradient_accumulation_steps": 2}], ids=str
)
def test_trains_as_the_optimizer_inside(arguments):
    assert_ended_alike(train("ours", {}, backend="torch", **arguments), train("stock", **arguments))


def test_resumes_bit_for_bit_around_each_change():
    uninterrupted = train("first", CHANGES, save_strategy="steps", save_steps=1)
    for step in range(1, STEPS):
        assert_ended_alike(
            train("again", CHANGES, resume=f"first/checkpoint-{step}"), uninterrupted
        )
