"""Under the callback a Trainer trains as a stock one does with the same changes made by hand."""

import sys

import pytest
import torch
from transformers import Trainer, TrainerCallback

from optimgr import OptimgrError, OptimizerManager, part
from optimgr.transformers import OptimizerManagerCallback
from tests.integrations.trainer.harness import (
    DECAY,
    HIGH,
    LOW,
    PLAN,
    RATE,
    TABLE,
    At,
    assert_same_outcome,
    by_hand,
    llama,
    make_trainer,
    outcome,
    planned,
    stock,
)
from tests.oracle import assert_same

SETTINGS = [
    {},
    {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2},
    {"bf16": True},
    {"max_grad_norm": 0},
]


@pytest.mark.parametrize("arguments", [*SETTINGS, {"optim": "adafactor"}], ids=str)
def test_without_a_plan_nothing_changes(arguments):
    assert_same_outcome(planned(llama(LOW), (), **arguments), stock(llama(LOW), **arguments))


@pytest.mark.parametrize("arguments", SETTINGS, ids=str)
def test_a_plan_equals_the_changes_made_by_hand(arguments):
    assert_same_outcome(planned(llama(LOW), PLAN, **arguments), by_hand(llama(), **arguments))


def test_kernels_agree_within_rounding():
    ours = planned(llama(LOW), PLAN, backend=None)
    assert_same_outcome(ours, by_hand(llama()), exact=False)
    assert [each.backend for each in ours.optimizer.optimizer.stats().backends] == ["numba"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointed_layers_train_above_frozen_embeddings(reentrant):
    plan, model = [{"step": 0, "freeze": TABLE}, *PLAN], llama(LOW)
    model.activation_checkpointing_enable({"use_reentrant": reentrant})
    assert_same_outcome(planned(model, plan), planned(llama(LOW), plan))


@pytest.mark.parametrize("kind", ["optimizer", "both", "manager"])
def test_what_the_trainer_was_given_is_managed(kind):
    def given(model, kind):
        optimizer = torch.optim.AdamW(model.parameters(), lr=RATE)
        if kind == "manager":
            optimizer = OptimizerManager(optimizer, model, backend="torch")
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)
        return {"optimizers": (optimizer, scheduler if kind == "both" else None)}

    model, twin, plan = llama(), llama(), [{"step": 0, "move": LOW, "lr": RATE / 2}]
    backend = None if kind == "manager" else "torch"
    ours = planned(model, plan, given=given(model, kind), backend=backend)
    low = list(twin.model.layers[0].parameters())
    rest = [p for p in twin.parameters() if p not in set(low)]
    optimizer = torch.optim.AdamW([{"params": rest}, {"params": low, "lr": RATE / 2}], lr=RATE)
    scheduler = None
    if kind == "both":
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.8**step)
    assert_same_outcome(ours, stock(twin, given={"optimizers": (optimizer, scheduler)}))


@pytest.mark.parametrize(
    ("call", "rate", "decays"),
    [
        (lambda manager, layer: manager.thaw(layer.parameters()), RATE, (DECAY, 0.0)),
        (lambda manager, layer: manager.freeze_except(layer, lr=0.5), 0.5, (DECAY, 0.0)),
        (lambda manager, layer: manager.add(layer, group="late", lr=0.5), 0.5, (DECAY, 0.0)),
        (lambda manager, layer: manager.add(layer, weight_decay=0.3), RATE, (0.3, 0.3)),
    ],
)
def test_a_newcomer_gets_the_trainers_decay_unless_the_call_gives_one(call, rate, decays):
    hook = At({0: lambda model, manager: call(manager, model.model.layers[0])})
    found = outcome(planned(llama(LOW), (), hook, max_steps=1))
    for name, decay in zip(["mlp.up_proj", "input_layernorm"], decays, strict=True):
        assert found[f"{LOW}.{name}.weight"]["options"] == [rate, decay]


def test_a_refused_thaw_takes_in_no_newcomer():
    trainer = planned(llama(LOW), (), max_steps=1)
    before = outcome(trainer)
    with pytest.raises(OptimgrError, match="lr"):
        trainer.optimizer.optimizer.thaw(LOW, lr=-1)
    assert_same(outcome(trainer), before, exact=True)


def test_clipping_leaves_a_frozen_region_out_of_the_norm():
    rows, model = torch.arange(10), llama()
    model.get_parameter(TABLE).register_hook(lambda gradient: gradient.index_fill(0, rows, 0))
    arguments = {"weight_decay": 0.0, "optim": "sgd", "learning_rate": 0.5}
    ours = planned(llama(), [{"step": 0, "freeze": TABLE, "index": rows.tolist()}], **arguments)
    assert_same_outcome(ours, stock(model, **arguments), exact=False)


def test_parts_are_clipped_and_cleared():
    def run(read, train):
        class WithRows(Trainer):
            def compute_loss(self, model, inputs, **options):
                rows = read(model.rows)[inputs["input_ids"][0]]
                return super().compute_loss(model, inputs, **options) + rows.square().sum()

        model = llama()
        model.rows = torch.nn.Parameter(torch.randn(20, 2))
        return train(model, cls=WithRows, weight_decay=0.0, optim="sgd", learning_rate=0.5)

    ours = run(part, lambda model, **arguments: planned(model, (), **arguments))
    assert_same_outcome(ours, run(lambda rows: rows, stock), exact=False)


def test_steps_that_overflow_under_a_scaler_are_skipped():
    def run(plan):
        trainer = make_trainer(llama(), optim="adamw_torch")
        accelerator = trainer.accelerator
        accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**127, backoff_factor=1e-30)
        accelerator.unscale_gradients = lambda: accelerator.scaler.unscale_(
            trainer.optimizer.optimizer
        )
        if plan is not None:
            OptimizerManagerCallback(trainer, plan, backend="torch")
        trainer.train()
        assert accelerator.scaler.get_scale() < 2.0**127
        return trainer

    assert_same_outcome(run(()), run(None))


def test_counts_are_logged_at_the_interval_and_after_each_change():
    class Reporter(TrainerCallback):
        def on_log(self, args, state, control, logs, **_):
            if "loss" in logs:
                seen[state.global_step] = logs["optimgr/frozen_params"]

    seen, model = {}, llama()
    layer, total = model.model.layers[0], model.num_parameters()
    size = sum(p.numel() for p in layer.parameters())
    plan = [{"step": 0, "freeze": LOW}, {"step": 1, "thaw": LOW}]
    history = planned(model, plan, Reporter(), logging_steps=5).state.log_history[:-1]
    assert seen == {1: size, 2: 0, 5: 0}
    assert [each["optimgr/trainable_params"] for each in history] == [total - size, total, total]
    assert [each["optimgr/state_bytes"] for each in history] == [
        8 * (total - size),
        *[8 * total] * 2,
    ]


def test_epochs_are_counted_where_the_data_have_no_length():
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            return iter(make_trainer(llama()).train_dataset)

    def run(entry):
        return planned(llama(), [entry], given={"train_dataset": Stream()})

    assert_same_outcome(run({"epoch": 1, "freeze": LOW}), run({"step": 3, "freeze": LOW}))


def test_a_further_train_keeps_the_optimizer_and_starts_the_plan_over():
    plan = [
        {"step": 0, "freeze": LOW},
        *(entry | {"group": None} if "group" in entry else entry for entry in PLAN),
    ]
    ours, theirs = planned(llama(), plan), by_hand(llama())
    theirs.model.model.norm.requires_grad_(True)
    ours.optimizer.optimizer.thaw("model.norm")
    for trainer in ours, theirs:
        torch.manual_seed(1)
        trainer.train()
    assert_same_outcome(ours, theirs)


def test_a_new_group_follows_only_the_scheduler_of_the_present_train():
    trainer = planned(llama(LOW), ())
    first = trainer.lr_scheduler  # It has run down to zero, and stays alive.
    trainer.add_callback(At({2: lambda _, manager: manager.thaw(LOW, lr=RATE / 2)}))
    trainer.args.lr_scheduler_type, trainer.args.max_steps = "constant", 3
    trainer.train()
    assert [group["lr"] for group in trainer.optimizer.param_groups][::2] == [RATE, RATE / 2]
    assert len(first.base_lrs) == 2


@pytest.mark.parametrize("model_init", [False, True])
def test_another_optimizer_finds_the_model_frozen_as_it_came(model_init):
    given = {"model_init": lambda: llama(LOW)} if model_init else None
    trainer = planned(None if model_init else llama(LOW), PLAN, given=given)
    trainer.optimizer, seen = None, []
    trainer.add_callback(At({0: lambda _, manager: seen.extend([LOW in manager, HIGH in manager])}))
    trainer.train()
    assert seen == [False, True]
    assert trainer.optimizer.optimizer.is_frozen("model.norm")


def test_a_callback_that_was_removed_does_nothing():
    trainer = make_trainer(llama())
    trainer.remove_callback(OptimizerManagerCallback(trainer, PLAN))
    trainer.train()
    assert_same_outcome(trainer, stock(llama()))


def test_importing_without_transformers_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.delitem(sys.modules, "optimgr.transformers")
    with pytest.raises(ModuleNotFoundError, match=r"optimgr\[transformers\]"):
        import optimgr.transformers  # noqa: F401
