"""ReLoRA with PEFT: merge the adapter, start it afresh with a warm-up, and repeat.

One adapter of rank 2 can only ever make a change of rank 2. Merged four times, it makes one of
rank 8. The old moments would steer each new adapter back to the last one's directions, so they
are reset, and the warm-up softens a fresh Adam's first steps. Needs `peft`.
"""

import peft
import torch
from torch import nn

import optimgr

WIDTH, RANK, CYCLES, STEPS = 32, 2, 4, 60

torch.manual_seed(0)
inputs, start = torch.randn(256, WIDTH), torch.randn(WIDTH, WIDTH) / WIDTH**0.5
wanted = torch.randn(WIDTH, RANK * CYCLES) @ torch.randn(RANK * CYCLES, WIDTH) / WIDTH
targets = inputs @ (start + wanted).T


def fine_tune(*, merging: bool) -> float:
    net = nn.Sequential(nn.Linear(WIDTH, WIDTH, bias=False))
    net[0].weight.data.copy_(start)
    model = peft.get_peft_model(net, peft.LoraConfig(r=RANK, target_modules=["0"]))
    adapter = [p for p in model.parameters() if p.requires_grad]
    manager = optimgr.OptimizerManager(torch.optim.Adam(adapter, lr=0.02), model)
    for cycle in range(CYCLES):
        if cycle and merging:
            model.merge_adapter()
            net[0].merged_adapters.clear()  # It is part of the weight for good.
            net[0].reset_lora_parameters("default", True)
            manager.reset_state(adapter, warmup=10)
        for _ in range(STEPS):
            loss = nn.functional.mse_loss(model(inputs), targets)
            loss.backward()
            manager.step()
            manager.zero_grad()
    change = model.merge_and_unload()[0].weight - start
    rank = torch.linalg.matrix_rank(change, atol=1e-3)
    print(f"{'ReLoRA' if merging else 'LoRA':<7} loss {loss:.4f}, a change of rank {rank}")
    assert rank == RANK * (CYCLES if merging else 1)
    return loss.item()


assert fine_tune(merging=False) > 4 * fine_tune(merging=True)
