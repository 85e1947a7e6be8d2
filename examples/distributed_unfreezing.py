"""Unfreeze a network in stages under DistributedDataParallel, with different data on each rank.

    torchrun --nproc-per-node 2 examples/distributed_unfreezing.py

Stock DDP never averages a layer that was frozen when it was wrapped, so thawing one lets the ranks
drift apart in silence. Here they stay equal bit for bit, also as a new head takes over.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

import optimgr

WIDTH, STEPS_PER_STAGE = 32, 40


def block() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.GELU())


def train(model: nn.Module, manager: optimgr.OptimizerManager, stage: str) -> None:
    for _ in range(STEPS_PER_STAGE):
        x = torch.randn(64, WIDTH)
        loss = nn.functional.mse_loss(model(x), x[:, :4].sin())
        loss.backward()
        manager.step()
        manager.zero_grad()

    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    everyone = [torch.empty_like(weights) for _ in range(dist.get_world_size())]
    dist.all_gather(everyone, weights)
    assert all(torch.equal(theirs, weights) for theirs in everyone)
    if dist.get_rank() == 0:
        trainable = sum(p.numel() for p in model.parameters() if p.requires_grad)
        print(f"{stage}: loss {loss.item():.3f}, {trainable:,} weights train, all ranks equal")


def main() -> None:
    torch.manual_seed(dist.get_rank())
    net = nn.Sequential()
    net.backbone = nn.Sequential(block(), block(), block()).requires_grad_(False)
    net.head = nn.Linear(WIDTH, 4)
    model = DistributedDataParallel(net)
    manager = optimgr.OptimizerManager(torch.optim.AdamW(net.head.parameters(), lr=1e-2), model)
    train(model, manager, "head")

    for depth in (2, 1, 0):
        manager.thaw(f"backbone.{depth}", group=f"block{depth}", lr=2e-3 * (1 + depth))
        train(model, manager, f"block {depth}")

    new_head = nn.Linear(WIDTH, 4)  # Each rank draws its own, and gets that of rank 0.
    manager.replace(net.head, new_head)
    net.head = new_head
    train(model, manager, "new head")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
