"""The released names and signatures. A line may be added to `names.txt`, and none taken away."""

import inspect
from pathlib import Path

import attrs
import torch

import optimgr
from optimgr._bench.cli import main
from optimgr.lightning import OptimizerManagerCallback

PINNED = Path(__file__).with_name("names.txt")


def spelt(name, member):
    if not callable(member):
        return name
    bare = [p.replace(annotation=p.empty) for p in inspect.signature(member).parameters.values()]
    return f"{name}{inspect.Signature(bare)}"


def offered():
    manager = optimgr.OptimizerManager(torch.optim.SGD([torch.ones(1, requires_grad=True)]))
    yield from (f"optimgr.{name}" for name in optimgr.__all__)
    for function in filter(inspect.isfunction, map(vars(optimgr).get, optimgr.__all__)):
        yield spelt(function.__name__, function)
    for cls in optimgr.OptimizerManager, optimgr.Group, OptimizerManagerCallback:
        dunders = () if cls is optimgr.Group else ("__init__", "__contains__")
        for name, member in vars(cls).items():
            if name in dunders or not name.startswith("_"):
                yield spelt(f"{cls.__name__}.{name}", member)
    loaded, stats = manager.load_state_dict(manager.state_dict()), manager.stats()
    for result in stats, stats.backends[0], loaded, manager.sync(), manager.compact():
        yield f"{type(result).__name__}: {', '.join(attrs.fields_dict(type(result)))}"


def test_the_public_names_and_signatures_are_those_pinned():
    assert sorted(offered()) == PINNED.read_text().splitlines()


def test_the_command_keeps_its_flags(capsys):
    try:
        main(["bench", "--help"])
    except SystemExit:
        printed = capsys.readouterr().out
    flags = "tensors size active churn rows window steps optimizer backend device threads seed json"
    assert [flag for flag in [*flags.split(), "plot"] if f"[--{flag} " not in printed] == []
