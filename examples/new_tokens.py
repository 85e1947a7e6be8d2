"""Add tokens to pretrained distilgpt2 mid-training, and train only their rows.

The embedding is tied to the output head, so its gradient is dense, and AdamW's decay and momentum
would move every old row even if that gradient were masked. Needs transformers.
"""

import argparse

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import optimgr

NAME = "distilbert/distilgpt2"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=20)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    tokenizer, model = (
        AutoTokenizer.from_pretrained(NAME),
        AutoModelForCausalLM.from_pretrained(NAME),
    )
    manager = optimgr.OptimizerManager(torch.optim.AdamW(model.parameters(), lr=1e-5), model)

    def train(text: str) -> float:
        ids = tokenizer(text, return_tensors="pt").input_ids
        loss = torch.nn.functional.cross_entropy(model(ids).logits[0, :-1], ids[0, 1:])
        loss.backward()
        manager.step()
        manager.zero_grad()
        return loss.item()

    train("Every parameter trains for a while, and gathers momentum.")

    table = model.get_input_embeddings().weight
    old_rows = table.detach().clone()
    added = tokenizer.add_tokens(["<ask>", "<answer>"])
    manager.grow(table, old_rows.mean(0) + 0.01 * torch.randn(added, table.size(1)))
    model.config.vocab_size = len(table)
    manager.freeze_except(table, index=slice(len(old_rows), None), lr=0.02)

    text = "Quiz.<ask> What is two and two?<answer> Four.<ask> And one more?<answer> Five."
    losses = [train(text) for _ in range(args.steps)]

    assert model.get_output_embeddings().weight is table
    assert torch.equal(table[: len(old_rows)], old_rows)
    assert losses[-1] < losses[0]
    print(f"{added} new rows took the loss from {losses[0]:.2f} to {losses[-1]:.2f}")
    print(f"the {len(old_rows):,} old rows are bit for bit as they were")


if __name__ == "__main__":
    main()
