"""The released names and signatures. A line may be added to `names.txt`, and none taken away."""

import inspect
import re
from pathlib import Path

import attrs
import torch

import optimgr
from optimgr._bench.cli import main
from optimgr.lightning import OptimizerManagerCallback
from optimgr.transformers import OptimizerManagerCallback as TrainerCallback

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
    for name in "__init__", "manager":
        yield spelt(f"transformers.OptimizerManagerCallback.{name}", vars(TrainerCallback)[name])
    for name in ["__init__", "forward", "put", "remove", "ids", "rows", "__len__", "__contains__"]:
        yield spelt(f"KeyedEmbedding.{name}", getattr(optimgr.KeyedEmbedding, name))
    moved = manager.prune(manager.groups[0], [0], keep_order=False)
    loaded, stats = manager.load_state_dict(manager.state_dict()), manager.stats()
    with manager.surgery() as changes:
        pass
    for result in (
        changes,
        stats,
        stats.backends[0],
        loaded,
        manager.sync(),
        manager.compact(),
        moved,
    ):
        yield f"{type(result).__name__}: {', '.join(attrs.fields_dict(type(result)))}"


def extends(new, old):
    """Whether a signature has only gained keywords and defaults."""
    ours, theirs = (re.findall(r"[^(), ]+", line) for line in (new, old))
    if ours[-1] == theirs[-1] == "**options":
        ours, theirs = ours[:-1], theirs[:-1]
    pairs = zip(ours, theirs, strict=False)
    is_kept = all(a == b or ("=" not in b and a.startswith(f"{b}=")) for a, b in pairs)
    return (
        is_kept
        and len(ours) >= len(theirs)
        and all("=" in a or a == "*" for a in ours[len(theirs) :])
    )


def test_the_public_names_and_signatures_are_those_pinned():
    lines, pinned = set(offered()), set(PINNED.read_text().splitlines())
    assert lines - pinned == set()
    assert [old for old in pinned - lines if not any(extends(new, old) for new in lines)] == []


def test_the_command_keeps_its_flags(capsys):
    try:
        main(["bench", "--help"])
    except SystemExit:
        printed = capsys.readouterr().out
    flags = "tensors size active churn rows window steps optimizer backend device threads seed json"
    assert [flag for flag in [*flags.split(), "plot"] if f"[--{flag} " not in printed] == []
