"""A tiny language model under a stock Trainer, and the same changes made by hand."""

import torch
import transformers
from transformers import Trainer, TrainerCallback, TrainingArguments

from optimgr.transformers import OptimizerManagerCallback
from tests.oracle import assert_same

RATE, DECAY, STEPS = 0.01, 0.1, 6  # Three steps make an epoch.
LOW, HIGH, TABLE = "model.layers.0", "model.layers.1", "model.embed_tokens.weight"
PLAN = [
    {"epoch": 0, "freeze": HIGH},
    {"step": 2, "thaw": LOW, "group": "late", "lr": 0.004},
    {"epoch": 1, "thaw": HIGH},
    {"step": 4, "reset_state": "model.norm"},
    {"step": 5, "freeze": "model.norm"},
]


def llama(*frozen, **config):
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_attention_heads": 2}
    config = {"vocab_size": 20, "num_hidden_layers": 2, "attention_dropout": 0.1} | config
    model = transformers.LlamaForCausalLM(
        transformers.LlamaConfig(tie_word_embeddings=True, **sizes, **config)
    )
    for path in frozen:
        model.get_submodule(path).requires_grad_(False)
    return model


def make_trainer(model, *callbacks, folder="run", cls=Trainer, given=None, **arguments):
    tokens = torch.randint(20, (12, 5), generator=torch.Generator().manual_seed(0))
    usual = {
        "max_steps": STEPS,
        "per_device_train_batch_size": 4,
        "learning_rate": RATE,
        "weight_decay": DECAY,
        "warmup_steps": 1,
        "max_grad_norm": 0.1,
        "save_strategy": "no",
        "use_cpu": True,
        "report_to": [],
        "disable_tqdm": True,
    }
    settings = TrainingArguments(str(folder), **usual | arguments)
    data = {"train_dataset": [{"input_ids": row, "labels": row} for row in tokens]}
    trainer = cls(model, settings, callbacks=list(callbacks), **data | (given or {}))
    trainer.remove_callback(transformers.PrinterCallback)
    return trainer


def stock(model, *callbacks, **arguments):
    trainer = make_trainer(model, *callbacks, **arguments)
    trainer.train()
    return trainer


def planned(model, plan, *callbacks, resume=None, backend="torch", **arguments):
    trainer = make_trainer(model, *callbacks, **arguments)
    OptimizerManagerCallback(trainer, plan, **({"backend": backend} if backend else {}))
    trainer.train(resume_from_checkpoint=resume and str(resume))
    return trainer


def saving(folder="first"):
    return {"folder": folder, "save_strategy": "steps", "save_steps": 1}


class At(TrainerCallback):
    """Before each of these steps, calls a function with the model and the optimizer or manager."""

    def __init__(self, actions):
        self.actions = actions

    def on_step_begin(self, args, state, control, model, optimizer, **_):
        if action := self.actions.get(state.global_step):
            action(model, optimizer.optimizer)


def by_hand(model, *callbacks, **arguments):
    """`PLAN` for a stock optimizer, which has had the late groups from the start."""
    groups = {(rate, decay): [] for rate in (RATE, 0.004) for decay in (DECAY, 0.0)}
    for name, tensor in model.named_parameters():
        groups[0.004 if LOW in name else RATE, 0.0 if "norm" in name else DECAY].append(tensor)
    listed = [{"params": v, "lr": lr, "weight_decay": decay} for (lr, decay), v in groups.items()]
    low, high = model.model.layers
    changes = {
        0: lambda *_: [layer.requires_grad_(False) for layer in (low, high)],
        2: lambda *_: low.requires_grad_(True),
        3: lambda *_: high.requires_grad_(True),
        4: lambda _, optimizer: optimizer.state.pop(model.model.norm.weight),
        5: lambda *_: model.model.norm.requires_grad_(False),
    }
    given = {"optimizers": (torch.optim.AdamW(listed, fused=True), None)}
    return stock(model, At(changes), *callbacks, given=given, **arguments)


def outcome(trainer):
    """Weights, flags, state, rates and decays, by name."""
    optimizer, named = trainer.optimizer, dict(trainer.model.named_parameters())
    groups = {p: group for group in optimizer.param_groups for p in group["params"]}
    return {
        name: {
            "values": p,
            "trains": p.requires_grad,
            "state": dict(optimizer.state.get(p, {})),
            "options": p in groups and [groups[p][key] for key in ("initial_lr", "weight_decay")],
        }
        for name, p in named.items()
    }


def assert_same_outcome(actual, expected, *, exact=True):
    assert_same(outcome(actual), outcome(expected), exact=exact)
