"""A binary tree with one coefficient vector per node, of which only the useful ones are kept.

A point in [0, 1) walks down the tree by its binary digits, and the prediction is the sum of the
vectors on its way. The tree has a trillion leaves. A node gets its vector and its optimizer state
when it is first reached, and gives them up when others are reached more often.
"""

import argparse
from collections import Counter

import torch
from torch.nn.functional import mse_loss

from optimgr import KeyedEmbedding, OptimizerManager

WIDTH, DEPTH, BATCH = 8, 40, 8


def paths(points: torch.Tensor) -> torch.Tensor:
    """The root is 1, and the children of n are 2n and 2n + 1."""
    return ((1 + points[:, None].double()) * 2 ** torch.arange(DEPTH)).long()


def loss_on(tree: KeyedEmbedding, points: torch.Tensor) -> torch.Tensor:
    wanted = torch.sin(torch.outer(points, torch.arange(1.0, WIDTH + 1)))
    return mse_loss(tree(paths(points)), wanted)


def main(nodes: int = 20_000, steps: int = 200) -> None:
    torch.manual_seed(0)
    tree = KeyedEmbedding(
        WIDTH,
        max_rows=nodes,
        evict="lfu",
        mode="sum",
        init=lambda ids: torch.zeros(len(ids), WIDTH),
    )
    manager = OptimizerManager(torch.optim.Adam(tree.parameters(), lr=0.01), tree)
    held_out, visits = torch.rand(64), Counter[int]()
    evaluate = torch.no_grad()(lambda: loss_on(tree, held_out).item())  # It admits no node.
    first_loss = evaluate()

    for step in range(1, steps + 1):
        points = torch.rand(BATCH)
        for node in paths(points).unique().tolist():
            visits[node] = 1 + (visits[node] if node in tree else 0)
        loss_on(tree, points).backward()
        manager.step()
        manager.zero_grad()
        if step % 50 == 0:
            state = f"{manager.stats().live_bytes:,} bytes of state"
            print(f"step {step:3}: loss {evaluate():.4f}, {len(tree):,} nodes, {state}")

    assert evaluate() < first_loss / 10
    counts = manager.step_counts(tree.weight).flatten().tolist()
    assert counts == [visits[node] for node in tree.ids().tolist()]
    print(f"Each node stepped once per visit since it came. {len(visits):,} were reached in all.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=20_000, help=f"at least {DEPTH * BATCH}")
    main(parser.parse_args().nodes)
