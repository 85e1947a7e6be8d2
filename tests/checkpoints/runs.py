"""A small training run that can be saved, built again and compared."""

import io
from functools import partial

import torch
from torch import nn, optim

from optimgr import OptimizerManager, match_shapes
from tests.oracle import assert_same

LAYERS = {
    "table": lambda: nn.Embedding(6, 4),
    "body": lambda: nn.Linear(4, 4),
    "norm": lambda: nn.BatchNorm1d(4),
    "neck": lambda: nn.Linear(4, 4),
    "head": lambda: nn.Linear(4, 2),
}


class Net(nn.Module):
    def __init__(self, order=tuple(LAYERS)):
        super().__init__()
        torch.manual_seed(0)
        layers = {name: build() for name, build in LAYERS.items()}
        for name in order:
            self.add_module(name, layers[name])

    def forward(self, ids):
        return self.head(self.neck(self.norm(self.body(self.table(ids)))).tanh())


def decaying(optimizer):
    return optim.lr_scheduler.LambdaLR(optimizer, lambda step: 1 / (1 + step))


class Run:
    """The optimizer starts without the head."""

    def __init__(self, build=optim.AdamW, *, model=None, schedule=decaying, **options):
        self.model = Net() if model is None else model
        start = [p for name, p in self.model.named_parameters() if not name.startswith("head")]
        self.optimizer = build(start, lr=0.05)
        self.scheduler = schedule(self.optimizer)
        self.manager = OptimizerManager(
            self.optimizer, self.model, schedulers=self.scheduler, **options
        )

    def train(self, steps=2, *, before_step=None):
        self.model.train()
        for step in range(steps):
            ids = (torch.arange(5) * (step + 1)) % len(self.model.table.weight)
            self.model.zero_grad()
            (self.model(ids) - 1).square().mean().backward()
            if before_step is not None:
                before_step(self.manager)
            self.manager.step()
            self.manager.zero_grad()
            self.scheduler.step()
        return self

    def upheave(self):
        """Every kind of change to whole tensors, with training in between."""
        self.train()
        self.manager.add("head", group="late", lr=0.01)
        self.manager.move("neck.weight", lr=0.02)
        self.train()
        self.manager.freeze("norm")
        self.manager.freeze("body.bias", state="drop")
        self.manager.remove("neck.bias")
        self.model.head.bias.requires_grad_(False)
        return self.train()

    def save(self):
        parts = {"model": self.model, "optimizer": self.manager, "scheduler": self.scheduler}
        return through_file({name: part.state_dict() for name, part in parts.items()})

    def load(self, saved):
        match_shapes(self.model, saved["model"])
        self.model.load_state_dict(saved["model"])
        self.manager.load_state_dict(saved["optimizer"])
        self.scheduler.load_state_dict(saved["scheduler"])
        return self

    def facts(self):
        """All that a user can see of the run, copied."""
        names = {p: name for name, p in self.model.named_parameters()}
        managed = [p for p in names if p in self.manager]
        return through_file(
            {
                "weights": dict(self.model.state_dict()),
                "state": {names[p]: dict(self.manager.state.get(p, {})) for p in managed},
                "groups": [
                    (group.name, [names[p] for p in group.params], dict(group.options))
                    for group in self.manager.groups
                ],
                "frozen": sorted(names[p] for p in managed if self.manager.is_frozen(p)),
                "requires_grad": {name: p.requires_grad for p, name in names.items()},
                "training": {name: module.training for name, module in self.model.named_modules()},
            }
        )


def through_file(saved):
    file = io.BytesIO()
    torch.save(saved, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def assert_go_on_alike(resumed, uninterrupted):
    """Bit for bit: now, after more training, and after thawing everything."""
    for advance in (lambda run: run, Run.train, _thaw_and_train):
        assert_same(advance(resumed).facts(), advance(uninterrupted).facts(), exact=True)


def _thaw_and_train(run):
    run.manager.thaw()
    return run.train()


ELEMENTWISE = {
    "sgd": partial(optim.SGD, momentum=0.9, dampening=0.5),
    "stateless_sgd": optim.SGD,
    "adamw": optim.AdamW,
    "amsgrad": partial(optim.Adam, amsgrad=True),
    "fused_adam": partial(optim.Adam, fused=True),
    "adagrad": partial(optim.Adagrad, initial_accumulator_value=0.1),
    "rmsprop": partial(optim.RMSprop, momentum=0.5, centered=True),
    "adamax": optim.Adamax,
    "nadam": optim.NAdam,
    "radam": optim.RAdam,
    "adadelta": optim.Adadelta,
    "rprop": optim.Rprop,
    "asgd": optim.ASGD,
}
