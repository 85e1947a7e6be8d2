"""Churn tensors of mixed sizes, and fail unless process memory levels off. Needs Linux."""

import argparse
import random
import statistics

import numpy as np
import psutil
import torch

from optimgr import OptimizerManager


def resident_megabytes() -> float:
    return psutil.Process().memory_info().rss / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    steps, chance = parser.parse_args().steps, random.Random(0)

    def node() -> torch.nn.Parameter:
        return torch.nn.Parameter(torch.randn(chance.randint(1, 1024)))

    nodes = [node() for _ in range(10_000)]
    manager = OptimizerManager(torch.optim.AdamW(nodes), track_grads=True)
    samples = np.full(steps, np.nan)  # Filled now, or the readings would count as growth.
    for step in range(1, steps + 1):
        places = chance.sample(range(len(nodes)), 16)
        manager.remove([nodes[place] for place in places])
        for place in places:
            nodes[place] = node()
        new = [nodes[place] for place in places]
        manager.add(new)
        torch.cat(new + chance.sample(nodes, 16)).sum().backward()
        manager.step()
        manager.zero_grad()
        samples[step - 1] = resident_megabytes()
        if step % (tenth := steps // 10) == 0:
            stats, recent = manager.stats(), samples[step - tenth : step]
            print(
                f"step {step:>7,}: {statistics.median(recent):.0f} MB resident, at most "
                f"{max(recent):.0f}; reserved {stats.reserved_bytes / stats.live_bytes:.2f}x live"
            )

    # Single readings swing by a few chunks, as compaction takes new ones and frees old ones.
    _, second, _, last = (statistics.median(quarter) for quarter in np.array_split(samples, 4))
    growth = last / second
    print(f"the last quarter takes {growth:.3f}x the memory of the second")
    if growth > 1.015:
        raise SystemExit("Process memory is still growing.")


if __name__ == "__main__":
    main()
