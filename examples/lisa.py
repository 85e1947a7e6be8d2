"""Fine-tune distilgpt2 a few layers at a time (LISA), beside fine-tuning all of it.

Every few steps a plan picks two of the six blocks at random, and freezes the others and drops their
optimizer state. The Trainer is a stock one, with its own optimizer and schedule. The published
method also trains the embeddings throughout. They stay frozen here, since in so small a model they
are half of all weights. The text is the language reference that ships with Python.
Needs `transformers` and `accelerate`.
"""

import random
import tempfile
import time
from pydoc_data.topics import topics
from typing import NamedTuple

import torch
import transformers

from optimgr.transformers import OptimizerManagerCallback

NAME = "distilbert/distilgpt2"
BLOCKS, ACTIVE, LENGTH, BATCH = 6, 2, 64, 4


class Outcome(NamedTuple):
    state_bytes: int  # The most after any step.
    seconds: float
    loss_before: float  # On text that is held out, as is the next.
    loss_after: float


def lisa_plan(steps: int, period: int) -> list[dict]:
    draw = random.Random(0)
    return [
        {
            "step": step,
            "freeze_except": [f"transformer.h.{i}" for i in draw.sample(range(BLOCKS), ACTIVE)],
            "state": "drop",
        }
        for step in range(0, steps, period)
    ]


def passages() -> list[dict]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(NAME)
    text = " ".join(" ".join(topics.values()).split())[:100_000]
    tokens = tokenizer(text, return_tensors="pt").input_ids[0]
    return [{"input_ids": row, "labels": row} for row in tokens.unfold(0, LENGTH, LENGTH)]


def fine_tune(plan: list[dict], data: list[dict], steps: int) -> Outcome:
    model = transformers.AutoModelForCausalLM.from_pretrained(NAME)
    with tempfile.TemporaryDirectory() as folder:
        arguments = transformers.TrainingArguments(
            folder,
            max_steps=steps,
            per_device_train_batch_size=BATCH,
            learning_rate=2e-4,
            logging_steps=1,
            save_strategy="no",
            report_to=[],
            disable_tqdm=True,
            use_cpu=not torch.cuda.is_available(),
        )
        trainer = transformers.Trainer(
            model, arguments, train_dataset=data[16:], eval_dataset=data[:16]
        )
        trainer.remove_callback(transformers.PrinterCallback)
        OptimizerManagerCallback(trainer, plan)

        before, start = trainer.evaluate()["eval_loss"], time.perf_counter()
        trainer.train()
        seconds = time.perf_counter() - start
        state = max(logs.get("optimgr/state_bytes", 0) for logs in trainer.state.log_history)
        return Outcome(state, seconds, before, trainer.evaluate()["eval_loss"])


def main(steps: int = 24, period: int = 4) -> dict[str, Outcome]:
    data, outcomes = passages(), {}
    fine_tune([], data, 1)  # So that neither run pays for compiling kernels.
    print(f"{'':<12}{'state':>10}{'time':>10}   held-out loss")
    for name, plan in ("all weights", []), ("LISA", lisa_plan(steps, period)):
        state, seconds, before, after = outcomes[name] = fine_tune(plan, data, steps)
        print(f"{name:<12}{state / 2**20:>6.0f} MiB{seconds:>8.1f} s   {before:.2f} to {after:.2f}")
    return outcomes


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    main()
