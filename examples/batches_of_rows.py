"""Optimise a large input of a fixed network in batches of rows.

Stock Adam would keep moving the rows outside the batch by their momentum, and would count every
batch as a step for all of them. Through the manager, each row trains as if it were alone.
"""

import argparse

import torch
from torch import nn

import optimgr


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=512)
    parser.add_argument("--width", type=int, default=4096)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(args.width, 64), nn.Tanh(), nn.Linear(64, 8))
    network.double().requires_grad_(False)
    start = torch.randn(args.rows, args.width, dtype=torch.float64)
    goal = torch.randn(args.rows, 8, dtype=torch.float64)
    size, epochs = max(args.rows // 8, 1), 20
    batches = [slice(first, first + size) for first in range(0, args.rows, size)]

    def loss(inputs: torch.Tensor, rows: slice) -> torch.Tensor:
        return (network(inputs) - goal[rows]).square().sum()

    def stock(rows: slice) -> torch.Tensor:
        inputs = nn.Parameter(start[rows].clone())
        optimizer = torch.optim.Adam([inputs], lr=0.01)
        for _ in range(epochs):
            loss(inputs, rows).backward()
            optimizer.step()
            optimizer.zero_grad()
        return inputs

    def managed(through: str) -> torch.Tensor:
        inputs = nn.Parameter(start.clone())
        manager = optimgr.OptimizerManager(torch.optim.Adam([inputs], lr=0.01))
        for rows in batches * epochs:
            if through == "part":  # The gradient has the size of the batch.
                loss(optimgr.part(inputs)[rows], rows).backward()
            else:  # For code that cannot be changed, and makes a gradient of the whole size.
                loss(inputs[rows], rows).backward()
                manager.restrict(inputs, rows)
            manager.step()
            manager.zero_grad()
        return inputs

    everything = slice(None)
    at_once = stock(everything)
    print(f"loss {loss(start, everything):.1f} -> {loss(at_once, everything):.1f} all at once")
    for name, result in {
        "one optimizer per batch": torch.cat([stock(rows) for rows in batches]),
        "part": managed("part"),
        "restrict": managed("restrict"),
    }.items():
        torch.testing.assert_close(result, at_once)
        print(f"{name}: differs by at most {(result - at_once).abs().max():.1e}")


if __name__ == "__main__":
    main()
