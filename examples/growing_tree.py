"""A binary tree with one coefficient vector per node, which grows and is cut back as it trains.

A point in [0, 1) walks down the tree by its binary digits, and the prediction is the sum of the
vectors on its way. Only those nodes get a gradient, and with `track_grads` the others cost nothing.
"""

import argparse
import random

import torch
from torch import nn
from torch.nn.functional import mse_loss

from optimgr import OptimizerManager

WIDTH = 8
Tree = dict[int, nn.Parameter]  # The root is 1, and the children of n are 2n and 2n + 1.


def walk(tree: Tree, point: float) -> list[int]:
    path = [1]
    while (child := int((1 + point) * 2 ** len(path))) in tree:
        path.append(child)
    return path


def loss_on(tree: Tree, points: list[float]) -> torch.Tensor:
    sums = [torch.stack([tree[n] for n in walk(tree, point)]).sum(0) for point in points]
    wanted = torch.sin(torch.outer(torch.tensor(points), torch.arange(1.0, WIDTH + 1)))
    return mse_loss(torch.stack(sums), wanted)


def main(nodes: int = 100_000, steps: int = 200) -> None:
    draw = random.Random(0).random
    tree = {n: nn.Parameter(torch.zeros(WIDTH)) for n in range(1, nodes + 1)}
    manager = OptimizerManager(torch.optim.Adam(tree.values(), lr=0.01), track_grads=True)
    held_out = [draw() for _ in range(64)]
    first_loss, visits = loss_on(tree, held_out).item(), dict.fromkeys(tree, 0)

    for step in range(1, steps + 1):
        points = [draw() for _ in range(8)]
        loss_on(tree, points).backward()
        manager.step()
        manager.zero_grad()
        for n in {n for point in points for n in walk(tree, point)}:
            visits[n] += 1

        # Split the leaves that were reached, and cut about as many elsewhere, below the top.
        for leaf in {walk(tree, point)[-1] for point in points}:
            for child in {2 * leaf, 2 * leaf + 1} - tree.keys():
                tree[child], visits[child] = nn.Parameter(torch.zeros(WIDTH)), 0
                manager.add(tree[child])
        ends = {walk(tree, draw())[-1] for _ in range(16)} - set(range(64))
        manager.remove([tree.pop(n) for n in ends if 2 * n not in tree and 2 * n + 1 not in tree])

        if step % 50 == 0:
            loss, stats = loss_on(tree, held_out).item(), manager.stats()
            state = f"{stats.live_bytes:,} bytes of state"
            print(f"step {step:3}: loss {loss:.4f}, {stats.tensors:,} nodes, {state}")

    assert loss_on(tree, held_out) < first_loss / 10
    assert manager.stats().tensors == len(tree)
    for n, vector in tree.items():
        assert manager.state.get(vector, {}).get("step", 0) == visits[n]
        assert visits[n] or not vector.any()
    print(f"Each node stepped once per visit. {len(manager.state):,} of {len(tree):,} have state.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--nodes", type=int, default=100_000, help="how many to start with")
    main(parser.parse_args().nodes)
