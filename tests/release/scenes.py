"""The runs behind the files that a release saved. They use nothing but public names.

Gradients are products and roots are numpy's, so that they round alike on every processor. To pin a
release, check it out beside this folder and run `python -m tests.release.scenes FOLDER` with it.
What it saved is never rewritten: on a folder that exists, that records only `outcomes.pt`.
"""

import copy
import pickle
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from torch import nn, optim
from torch.optim import lr_scheduler

import optimgr
from optimgr import OptimizerManager, part

# The optimizer, the manager's options, and whether the scheduler is built on the manager.
KINDS = {
    "adamw": (optim.AdamW, {"track_grads": True}, False),
    "nadam": (optim.NAdam, {"backend": "torch", "auto_compact": False}, True),
}


def halving(step):
    return 0.5 ** (step // 2)


def network():
    model = nn.ModuleDict(
        {
            "table": nn.Embedding(6, 2, padding_idx=4),
            "body": nn.Linear(2, 3),
            "norm": nn.BatchNorm1d(3),
            "spare": nn.Linear(3, 1),
            "head": nn.Linear(3, 2),
        }
    )
    for number, tensor in enumerate(model.parameters()):
        tensor.data = (torch.arange(tensor.numel()).view_as(tensor) + number - 4.5) / 8
    return model


def push(tensors):
    for tensor in tensors:
        if tensor.requires_grad:
            tensor.backward(tensor.detach() * 0.5)


def exact_root(tensor):
    """The last bit of torch's own differs between AMD and Intel, as it comes from MKL."""
    return torch.as_tensor(np.sqrt(tensor.numpy()))


class Scene:
    """The optimizer starts without the head."""

    def __init__(self, kind):
        cls, options, on_manager = KINDS[kind]
        self.model = network()
        start = [p for name, p in self.model.named_parameters() if not name.startswith("head")]
        optimizer = cls(start, lr=0.125)
        self.manager = OptimizerManager(optimizer, self.model, **options)
        owner = self.manager if on_manager else optimizer
        warm_up = lr_scheduler.LinearLR(owner, 0.25, total_iters=2)
        decay = lr_scheduler.LambdaLR(owner, halving)
        self.scheduler = lr_scheduler.SequentialLR(owner, [warm_up, decay], [2])
        self.manager.attach(self.scheduler)

    @classmethod
    def of(cls, held):
        scene = cls.__new__(cls)
        vars(scene).update(held)
        return scene

    def train(self, tensors=None):
        push([p for g in self.manager.groups for p in g.params] if tensors is None else tensors)
        with mock.patch.object(torch.Tensor, "sqrt", exact_root):
            self.manager.step()
        self.manager.zero_grad()
        self.scheduler.step()

    def history(self):
        manager, model = self.manager, self.model
        self.train()
        manager.add("head", group="late", lr=0.25)
        manager.move("body.bias", lr=0.5)
        self.train()
        manager.freeze("norm")
        manager.freeze("head.bias", state="drop")
        manager.remove("spare")
        self.train([part(model.table.weight)[[1, 3]], part(model.body.weight)[1:, :1]])
        manager.freeze("table.weight", index=[2])
        manager.grow("table.weight", torch.ones(2, 2))
        manager.prune("table.weight", [1, 2, 3, 4, 6, 7])
        self.train()
        return self

    def checkpoint(self):
        return {
            name: getattr(self, name).state_dict() for name in ("model", "manager", "scheduler")
        }

    def resume(self, saved):
        optimgr.match_shapes(self.model, saved["model"])
        for name, state in saved.items():
            getattr(self, name).load_state_dict(state)
        return self

    def outcome(self):
        """What it goes on to, through calls that need each of the facts that were saved."""
        self.train()
        seen = [self.facts()]
        self.manager.add("spare.bias", lr=0.0625)
        self.manager.thaw(["norm", "head.bias"])
        self.train()
        return [*seen, self.facts(), list(self.manager.sync().added)]

    def facts(self):
        manager, named = self.manager, dict(self.model.train().named_parameters())
        names = {tensor: name for name, tensor in named.items()}
        groups = [
            (g.name, g.options["lr"], [names.get(p) for p in g.params]) for g in manager.groups
        ]
        facts = {
            "weights": dict(self.model.state_dict()),
            "state": {name: dict(manager.state.get(p, {})) for name, p in named.items()},
            "groups": groups,
            "frozen": [name for name, p in named.items() if p in manager and manager.is_frozen(p)],
            "training": [layer.training for layer in self.model.values()],
            "padding": self.model.table.padding_idx,
        }
        return copy.deepcopy(facts)


def with_keepsakes(scene):
    """Beside a manager, all else that a user could hold and pickle."""
    scene.manager.add({"extra": (extra := nn.Parameter(torch.ones(2)))})
    scene.train([extra])
    scene.late, scene.stats = scene.manager.group("late"), scene.manager.stats()
    scene.results = scene.manager.sync(), scene.manager.compact()
    scene.window = part(scene.model.body.weight)[:2]
    scene.detached = optimgr.detached(scene.model.head)
    scene.snapshot = scene.manager.snapshot()
    scene.train()
    return scene


def restored(scene):
    scene.manager.restore(scene.snapshot)
    scene.train([scene.window])
    scene.manager.freeze("extra")
    return scene


def write(folder):
    from tests.release import lightning_scene

    if not folder.exists():
        folder.mkdir()
        lightning_scene.write(folder)
        for kind in KINDS:
            torch.save(Scene(kind).history().checkpoint(), folder / f"{kind}.pt")
            scene = with_keepsakes(Scene(kind).history())
            (folder / f"{kind}.pickle").write_bytes(pickle.dumps(vars(scene)))
    outcomes = {"lightning": lightning_scene.outcome(lightning_scene.fit(4))}
    for kind in KINDS:
        saved, pickled = torch.load(folder / f"{kind}.pt"), (folder / f"{kind}.pickle").read_bytes()
        scenes = {
            kind: Scene(kind).history(),
            f"{kind} restored": restored(with_keepsakes(Scene(kind).history())),
            f"{kind}.pt": Scene(kind).resume(saved),
            f"{kind}.pickle": Scene.of(pickle.loads(pickled)),
            f"{kind}.pickle restored": restored(Scene.of(pickle.loads(pickled))),
        }
        outcomes |= {key: scene.outcome() for key, scene in scenes.items()}
    torch.save(outcomes, folder / "outcomes.pt")


if __name__ == "__main__":
    from tests.release.scenes import write as write_importably  # A pickle names `halving`.

    write_importably(Path(sys.argv[1]))
