"""Retrain two parameters several times, each time from the identical start.

A snapshot holds their values and their optimizer state. So every trial begins with the same
moments and step count, and trials differ only in what is being compared: here, the learning rate.
"""

import torch
from torch import nn
from torch.nn.functional import mse_loss

from optimgr import OptimizerManager


def main() -> None:
    torch.manual_seed(0)
    inputs = torch.randn(256, 8)
    targets = torch.sin(inputs @ torch.randn(8, 1) / 2)
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    manager = OptimizerManager(torch.optim.AdamW(model.parameters(), lr=1e-2), model)

    def train(steps: int) -> list[float]:
        losses = []
        for _ in range(steps):
            loss = mse_loss(model(inputs), targets)
            loss.backward()
            manager.step()
            manager.zero_grad()
            losses.append(loss.item())
        return losses

    pair = ["2.weight", "2.bias"]
    train(10)
    start = manager.snapshot(pair)
    train(100)
    manager.freeze_except(pair, group="trial")
    frozen = model[0].weight.clone()

    trials = []
    for rate in (1e-3, 1e-2, 3e-2, 1e-3):
        manager.restore(start)
        manager.group("trial").options["lr"] = rate
        trials.append(losses := train(50))
        print(f"lr {rate:<5}: loss {losses[0]:.4f} -> {losses[-1]:.4f}")

    assert len({losses[0] for losses in trials}) == 1
    assert trials[0] == trials[3] != trials[1]
    assert torch.equal(model[0].weight, frozen)
    assert manager.state[model[2].weight]["step"] == 10 + 50
    print("Every trial had the same start, and the repeated one matched bit for bit.")


if __name__ == "__main__":
    main()
