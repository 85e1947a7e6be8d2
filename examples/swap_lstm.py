"""Swap an LSTM for a new one in the middle of training, under a scheduler.

The new LSTM takes the old one's group and place in the schedule, with fresh optimizer state. The
head trains on undisturbed, and the old LSTM's weights and state are freed.
"""

import weakref

import torch
from torch import nn
from torch.nn.functional import mse_loss

from optimgr import OptimizerManager


class Forecaster(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.lstm = nn.LSTM(1, 32, num_layers=3, batch_first=True)
        self.head = nn.Linear(32, 1)

    def forward(self, series: torch.Tensor) -> torch.Tensor:
        return self.head(self.lstm(series)[0][:, -1])


def main() -> None:
    torch.manual_seed(0)
    waves = torch.sin(6.3 * torch.rand(32, 1, 1) + 0.5 * torch.arange(9).view(9, 1))
    model = Forecaster()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, T_max=120)
    manager = OptimizerManager(optimizer, model, schedulers=[scheduler])

    def train(title: str, steps: int) -> float:
        for _ in range(steps):
            loss = mse_loss(model(waves[:, :-1]), waves[:, -1])
            loss.backward()
            manager.step()
            manager.zero_grad()
            scheduler.step()
        rate, state = scheduler.get_last_lr()[0], manager.stats().reserved_bytes
        print(f"{title}: loss {loss:.5f}, lr {rate:.5f}, {state:,} bytes of optimizer state")
        return loss.item()

    train("three layers", 40)
    old_weight, rate = weakref.ref(model.lstm.weight_hh_l0), manager.group(0).options["lr"]
    old_bytes = manager.stats().reserved_bytes

    new = nn.LSTM(1, 32, batch_first=True)
    manager.replace(model.lstm, new)
    model.lstm = new

    assert old_weight() is None, "nothing may keep the old LSTM alive"
    assert manager.group(0).options["lr"] == rate
    assert train("one layer", 80) < 0.01
    assert manager.stats().reserved_bytes < old_bytes / 2
    assert manager.state[model.head.weight]["step"] == 120
    assert manager.state[new.weight_hh_l0]["step"] == 80
    print("The old LSTM is freed. The head has taken 120 steps and the new LSTM 80.")


if __name__ == "__main__":
    main()
