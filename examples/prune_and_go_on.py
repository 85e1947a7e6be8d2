"""Prune a trained network with Torch-Pruning, and go on training with the optimizer's state.

Torch-Pruning makes new, smaller parameters and knows nothing of the optimizer. The usual answer is
a new one, whose first steps are as large as the rate allows in every direction at once.
Needs `torch-pruning`.
"""

import copy

import torch
import torch_pruning
from torch import nn

import optimgr


class Residual(nn.Sequential):
    def __init__(self, width: int) -> None:
        super().__init__(nn.Linear(width, 2 * width), nn.GELU(), nn.Linear(2 * width, width))

    def forward(self, features: torch.Tensor) -> torch.Tensor:
        return features + super().forward(features)


torch.manual_seed(0)
inputs = torch.randn(512, 8)
targets = (inputs @ torch.randn(8, 4) / 3).sin()


def train(model: nn.Module, optimizer: torch.optim.Optimizer, steps: int) -> list[float]:
    losses = []
    for _ in range(steps):
        loss = nn.functional.mse_loss(model(inputs), targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.AdamW(model.parameters(), lr=0.01)


model = nn.Sequential(nn.Linear(8, 64), Residual(64), Residual(64), nn.Linear(64, 4))
manager = optimgr.OptimizerManager(adam(model), model)
print(f"trained to a loss of {train(model, manager, 150)[-1]:.4f}")

pruner = torch_pruning.pruner.BasePruner(
    model,
    inputs,
    torch_pruning.importance.GroupMagnitudeImportance(),
    pruning_ratio=0.1,
    ignored_layers=[model[-1]],
)
with manager.surgery() as changes:
    pruner.step()
sizes = {name: model.get_parameter(name).numel() for name in changes.replaced}
assert changes.inherited == sizes
print(f"{len(sizes)} tensors were rebuilt, and all {sum(sizes.values()):,} values kept their state")

twin = copy.deepcopy(model)
kept, new = train(model, manager, 30), train(twin, adam(twin), 30)
print("step   kept state   new optimizer")
for step in 0, 1, 5, 15, 29:
    print(f"{step:>4}{kept[step]:>13.4f}{new[step]:>16.4f}")
assert sum(kept) < sum(new)
