"""What a manager costs under DistributedDataParallel, on CPUs with gloo.

    torchrun --nproc-per-node 2 benchmarks/distributed.py

It times whole iterations against stock DDP with fused AdamW, in alternating order, and counts the
bytes that a rank hands to collectives for one step on a window of a small and of a large object.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook
from torch.nn.parallel import DistributedDataParallel

import optimgr

MODELS = ((8, 512), (100, 32))  # Layers and their width: few large tensors, and many small ones.
BATCH, WARM_UP = 32, 10
WINDOW, OBJECT_SIZES = 64, (256, 4096)


def iteration(layers: int, width: int, *, managed: bool) -> Callable[[], None]:
    torch.manual_seed(0)
    # The norms keep gradients from vanishing into denormals, which are slow to compute with.
    blocks = (nn.Sequential(nn.Linear(width, width), nn.LayerNorm(width)) for _ in range(layers))
    model = DistributedDataParallel(nn.Sequential(*blocks))
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), lr=1e-5, fused=True)
    if managed:
        optimizer = optimgr.OptimizerManager(torch.optim.AdamW(model.parameters(), lr=1e-5), model)
    torch.manual_seed(dist.get_rank())
    x, y = torch.randn(2, BATCH, width)

    def run() -> None:
        nn.functional.mse_loss(model(x), y).backward()
        optimizer.step()
        optimizer.zero_grad()

    return run


def median_seconds(runs: list[Callable[[], None]], rounds: int) -> list[float]:
    """For each, the median over the rounds of its time on the slowest rank."""
    seconds = torch.zeros(len(runs), WARM_UP + rounds, dtype=torch.float64)
    for turn in range(WARM_UP + rounds):
        for which in sorted(range(len(runs)), reverse=turn % 2 == 1):
            dist.barrier()
            start = time.perf_counter()
            runs[which]()
            seconds[which, turn] = time.perf_counter() - start
    dist.all_reduce(seconds, dist.ReduceOp.MAX)
    return [statistics.median(row[WARM_UP:]) for row in seconds.tolist()]


class Object(nn.Module):
    def __init__(self, size: int, *, parts: bool) -> None:
        super().__init__()
        self.values, self.parts = nn.Parameter(torch.ones(size, size)), parts

    def forward(self, corner: int) -> Tensor:
        window = (slice(corner, corner + WINDOW),) * 2
        return (optimgr.part(self.values) if self.parts else self.values)[window].square().sum()


def bytes_sent(size: int, *, managed: bool) -> int:
    model = DistributedDataParallel(Object(size, parts=managed))
    model.register_comm_hook(None, allreduce_hook)  # So that the reducer's calls are seen too.
    optimizer: torch.optim.Optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    if managed:
        optimizer = optimgr.OptimizerManager(optimizer, model)
    for _ in range(3):
        with (
            mock.patch.object(dist, "all_gather", wraps=dist.all_gather) as gathers,
            mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reductions,
        ):
            model(dist.get_rank() * WINDOW // 2).backward()
            optimizer.step()
            optimizer.zero_grad()
    gathered = sum(call.args[1].nbytes for call in gathers.call_args_list)
    return int(gathered + sum(call.args[0].nbytes for call in reductions.call_args_list))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=200)
    rounds = parser.parse_args().rounds

    def report(line: str) -> None:
        if dist.get_rank() == 0:
            print(line)

    report(f"{dist.get_world_size()} ranks, threads for each: {torch.get_num_threads()}")
    for layers, width in MODELS:
        runs = [iteration(layers, width, managed=managed) for managed in (False, True)]
        stock, ours = median_seconds(runs, rounds)
        report(
            f"iteration, {layers} layers of width {width}: stock {stock * 1e3:.2f} ms, "
            f"optimgr {ours * 1e3:.2f} ms, ratio {ours / stock:.3f}"
        )
    for size in OBJECT_SIZES:
        dense, regional = (bytes_sent(size, managed=managed) for managed in (False, True))
        report(
            f"window of {WINDOW} x {WINDOW} in {size} x {size}: a rank sends {dense:,} bytes "
            f"under stock DDP, {regional:,} under optimgr"
        )


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
