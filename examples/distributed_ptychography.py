"""The ptychography example, with the scan split between ranks.

    torchrun --nproc-per-node 2 examples/distributed_ptychography.py

At each step every rank fits one pattern. They exchange the gradients of their windows, never one of
the object's size, and all take the step of a single process that saw all those patterns.
"""

import argparse
import itertools
import random

import torch
import torch.distributed as dist
from ptychography import Window, first_guess, make_optimizer, misfit, save_picture, simulate
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

import optimgr


class Experiment(nn.Module):
    def __init__(self, size: int) -> None:
        super().__init__()
        self.obj, self.probe = first_guess(size)

    def forward(self, window: Window, pattern: Tensor) -> Tensor:
        return misfit(optimgr.part(self.obj)[window], self.probe, pattern)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1024)
    parser.add_argument("--epochs", type=int, default=12)
    parser.add_argument("--picture", default="ptychography.png")
    args = parser.parse_args()
    rank, ranks = dist.get_rank(), dist.get_world_size()

    truth, windows, patterns = simulate(args.size)
    signal = sum(pattern.square().sum().item() for pattern in patterns)
    share = list(zip(windows, patterns, strict=True))[rank::ranks]
    steps = -(-len(windows) // ranks)  # The same on all: a rank with a short share repeats one.

    experiment = Experiment(args.size)
    model = DistributedDataParallel(experiment)
    manager = optimgr.OptimizerManager(make_optimizer(experiment.obj, experiment.probe), model)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(manager, args.epochs)
    manager.attach(scheduler)

    shuffler, errors = random.Random(rank), torch.zeros(args.epochs)
    for epoch, error in enumerate(errors):
        shuffler.shuffle(share)
        for window, pattern in itertools.islice(itertools.cycle(share), steps):
            loss = model(window, pattern)
            loss.backward()
            manager.step()
            manager.zero_grad()
            error += loss.item() / signal
        scheduler.step()
        dist.all_reduce(error)
        if rank == 0:
            print(f"epoch {epoch}: relative error {error:.4f}")

    first = experiment.obj.detach().clone()
    dist.broadcast(first, src=0)
    assert torch.equal(first, experiment.obj)
    assert errors[-1] < errors[0] / 10
    if rank == 0:
        save_picture(truth, experiment.obj, args.picture)
        print(f"saved {args.picture}")


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
