"""Ptychography: recover a large complex object, and the probe, from simulated diffraction patterns.

Each pattern depends on one window of the object. A step costs what that window costs, and the rest
of the object keeps its values, moments and step counts. Needs matplotlib for the picture.
"""

import argparse
import itertools
import random

import torch
from torch import Tensor, nn

import optimgr

Window = tuple[slice, slice]


def diffract(patch: Tensor, probe: Tensor) -> Tensor:
    """The amplitudes at the detector. Real and imaginary parts are the last dimension."""
    wave = torch.view_as_complex(patch) * torch.view_as_complex(probe)
    return torch.fft.fft2(wave, norm="ortho").abs()


def misfit(patch: Tensor, probe: Tensor, measured: Tensor) -> Tensor:
    return (diffract(patch, probe) - measured).square().sum()


def make_probe(size: int, width: float) -> Tensor:
    """A Gaussian spot behind a fixed diffuser, which spreads each detail over the detector."""
    axis = torch.linspace(-1, 1, size)
    amplitude = 4 * torch.exp(-(axis[:, None] ** 2 + axis**2) / width**2)
    phase = torch.rand(size, size, generator=torch.Generator().manual_seed(1)) * 2 * torch.pi
    return torch.view_as_real(torch.polar(amplitude, phase))


def simulate(size: int) -> tuple[Tensor, list[Window], list[Tensor]]:
    """The true object, overlapping windows a quarter of its width, and the pattern of each."""
    generator, span = torch.Generator().manual_seed(0), size // 4
    coarse = torch.rand(1, 2, 12, 12, generator=generator)
    absorption, phase = nn.functional.interpolate(coarse, size=size, mode="bicubic")[0]
    truth = torch.view_as_real(torch.polar(1 - 0.4 * absorption, 2 * (phase - 0.5)))
    windows = []
    for corner in itertools.product([(size - span) * i // 9 for i in range(10)], repeat=2):
        # A regular grid would leave a periodic pattern undetermined.
        jitter = torch.randint(-span // 12, span // 12 + 1, (2,), generator=generator)
        top, left = (torch.tensor(corner) + jitter).clamp(0, size - span).tolist()
        windows.append((slice(top, top + span), slice(left, left + span)))
    probe = make_probe(span, width=0.8)
    return truth, windows, [diffract(truth[window], probe) for window in windows]


def first_guess(size: int) -> tuple[nn.Parameter, nn.Parameter]:
    """A clear object, and a probe of the wrong width."""
    clear = torch.view_as_real(torch.ones(size, size, dtype=torch.complex64))
    return nn.Parameter(clear), nn.Parameter(make_probe(size // 4, width=0.7))


def make_optimizer(obj: Tensor, probe: Tensor) -> torch.optim.Adam:
    groups = [{"params": [obj], "weight_decay": 0.04}, {"params": [probe], "weight_decay": 0.004}]
    return torch.optim.Adam(groups, lr=0.05)


def save_picture(truth: Tensor, estimate: Tensor, path: str) -> None:
    from matplotlib.figure import Figure

    stride = max(len(truth) // 512, 1)
    true, found = (torch.view_as_complex(x.detach())[::stride, ::stride] for x in (truth, estimate))
    found = found * (found.conj() * true).sum() / found.abs().square().sum()  # Not measurable.
    figure = Figure(figsize=(8, 8), layout="constrained")
    for row, view in zip(figure.subplots(2, 2), (torch.abs, torch.angle), strict=True):
        for axes, name, image in zip(row, ("truth", "reconstruction"), (true, found), strict=True):
            axes.imshow(view(image), vmin=view(true).min(), vmax=view(true).max())
            axes.set(title=f"{name}: {'amplitude' if view is torch.abs else 'phase'}")
            axes.set_axis_off()
    figure.savefig(path)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--picture", default="ptychography.png")
    args = parser.parse_args(argv)

    truth, windows, patterns = simulate(args.size)
    obj, probe = first_guess(args.size)
    manager = optimgr.OptimizerManager(make_optimizer(obj, probe))
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(manager, args.epochs)
    manager.attach(scheduler)
    # Parts made from slices are views, so they are made once.
    scan = [(optimgr.part(obj)[w], pattern) for w, pattern in zip(windows, patterns, strict=True)]
    signal = sum(pattern.square().sum().item() for pattern in patterns)

    shuffler, errors = random.Random(0), []
    for epoch in range(args.epochs):
        shuffler.shuffle(scan)
        errors.append(0.0)
        for patch, pattern in scan:
            loss = misfit(patch, probe, pattern)
            loss.backward()
            manager.step()
            manager.zero_grad()
            errors[-1] += loss.item() / signal
        scheduler.step()
        print(f"epoch {epoch}: relative error {errors[-1]:.4f}")

    assert errors[-1] < errors[0] / 10
    save_picture(truth, obj, args.picture)
    print(f"saved {args.picture}")


if __name__ == "__main__":
    main()
