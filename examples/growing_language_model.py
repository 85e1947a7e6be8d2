"""Grow a language model's vocabulary and depth in mid-training, under Muon with AdamW.

Muon has the blocks' matrices, and AdamW the rest. Each copy goes to the optimizer of its original,
with its momentum. The model is a tiny Llama that learns to count. Needs `transformers`.
"""

import copy

import torch
import transformers

import optimgr

torch.manual_seed(0)
transformers.logging.set_verbosity_error()
sizes = {"hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 2}
config = transformers.LlamaConfig(
    vocab_size=16, num_hidden_layers=1, tie_word_embeddings=True, use_cache=False, **sizes
)
model = transformers.LlamaForCausalLM(config)
blocks = model.model.layers

matrices = [p for p in blocks.parameters() if p.ndim == 2]
rest = [p for p in model.parameters() if p not in set(matrices)]
muon, adamw = torch.optim.Muon(matrices, lr=0.01), torch.optim.AdamW(rest, lr=0.01)
manager = optimgr.OptimizerManager({"muon": muon, "adamw": adamw}, model)


def train(steps: int) -> list[float]:
    losses = []
    for _ in range(steps):
        tokens = (torch.randint(1000, (16, 1)) + torch.arange(8)) % model.config.vocab_size
        loss = model(tokens, labels=tokens).loss
        loss.backward()
        manager.clip_grad_norm_(1.0)
        manager.step()
        manager.zero_grad()
        losses.append(loss.item())
    return losses


first = train(30)
print(f"16 tokens, 1 block: loss {first[0]:.2f} to {first[-1]:.2f}")

with manager.surgery() as changes:
    model.resize_token_embeddings(24)
    blocks.append(block := copy.deepcopy(blocks[-1]))
    model.config.num_hidden_layers = len(blocks)
    for output in block.self_attn.o_proj, block.mlp.down_proj:  # It starts as the identity.
        torch.nn.init.zeros_(output.weight)
manager.thaw(block, warmup=10)

assert changes.inherited["model.embed_tokens.weight"] == 16 * 32
assert muon.state[block.mlp.up_proj.weight]["momentum_buffer"].any()
print(f"{len(changes.added)} new tensors; {sum(changes.inherited.values()):,} values kept state")

second = train(30)
print(f"24 tokens, 2 blocks: loss {second[0]:.2f} to {second[-1]:.2f}")
ages = manager.step_counts(model.lm_head.weight).flatten()
print(f"the old tokens have taken {ages[0]} steps, and the new ones {ages[-1]}")
assert second[-1] < second[0] / 2
assert (ages[0], ages[-1]) == (60, 30)
