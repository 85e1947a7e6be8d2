"""Fit an image with 2-D Gaussians that are split and pruned as they train.

The parameters keep their identity through every resize. Survivors keep their moments and step
counts, and each new Gaussian starts as under a new Adam.
"""

import argparse
import math

import torch
from torch import Tensor, nn

import optimgr


class Gaussians(nn.Module):
    def __init__(self, count: int) -> None:
        super().__init__()
        self.centre = nn.Parameter(torch.rand(count, 2) * 2 - 1)
        self.log_width = nn.Parameter(torch.full((count, 2), -1.2))
        self.colour = nn.Parameter(torch.zeros(count, 3))

    def forward(self, pixels: Tensor) -> Tensor:
        offsets = (pixels[:, None] - self.centre) / self.log_width.exp()
        return torch.exp(-0.5 * offsets.square().sum(-1)) @ self.colour


def picture(pixels: Tensor) -> Tensor:
    """A ring, a square and a stripe."""
    x, y = pixels.unbind(1)
    shapes = (
        (pixels.norm(dim=1) - 0.6).abs() < 0.12,
        pixels.abs().amax(1) < 0.25,
        (x + y).abs() < 0.2,
    )
    return torch.stack(shapes, 1).float()


@torch.no_grad()
def split(model: Gaussians, manager: optimgr.OptimizerManager, parents: Tensor) -> None:
    """Replace each parent by two narrower Gaussians, one on either side of it."""
    shift = 0.5 * model.log_width[parents].exp() * torch.randn(len(parents), 2)
    model.log_width[parents] -= math.log(1.4)
    manager.grow(model.centre, model.centre[parents] + shift)
    manager.grow(model.log_width, model.log_width[parents])
    manager.grow(model.colour, model.colour[parents])
    model.centre[parents] -= shift
    manager.reset_state(model, index=parents)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=8)
    args = parser.parse_args(argv)

    torch.manual_seed(0)
    axis = torch.linspace(-1, 1, args.size)
    pixels = torch.cartesian_prod(axis, axis)
    image, model = picture(pixels), Gaussians(16)
    manager = optimgr.OptimizerManager(torch.optim.Adam(model.parameters(), lr=0.02), model)

    errors, pull = [], torch.zeros(0)
    for _ in range(args.rounds):
        if errors:
            split(model, manager, pull.topk(len(pull) // 2).indices)
            weight = model.colour.abs().sum(1) * model.log_width.sum(1).exp()
            manager.prune(model, weight >= weight.quantile(0.1))
        pull = torch.zeros(len(model.centre))
        for _ in range(60):
            loss = (model(pixels) - image).square().mean()
            loss.backward()
            pull += model.centre.grad.norm(dim=1)
            manager.step()
            manager.zero_grad()
        errors.append(loss.item())
        print(f"{len(model.centre):4} Gaussians: PSNR {-10 * math.log10(errors[-1]):.1f} dB")

    assert errors[-1] < errors[0] / 2


if __name__ == "__main__":
    main()
