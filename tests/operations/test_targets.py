"""What a target means, and where names come from."""

import pytest
import torch
from torch import nn, optim

from optimgr import OptimizerManager
from tests.operations.support import Net, Solos, fingerprint, ids, managed_net, members, refused
from tests.oracle import assert_same, make_params

HEAD, FIRST = ["head.weight", "head.bias"], ["body.0.weight", "body.0.bias"]
TARGETS = {
    "tensor": (lambda net, m: net.head.bias, ["head.bias"]),
    "module": (lambda net, m: net.head, HEAD),
    "Group": (lambda net, m: m.group("late"), FIRST),
    "name": (lambda net, m: "head.bias", ["head.bias"]),
    "path": (lambda net, m: "body.0", FIRST),
    "glob": (lambda net, m: "*.bias", ["body.0.bias", "body.2.bias", "head.bias"]),
    "glob of modules": (lambda net, m: "body.[01]", FIRST),
    "group name": (lambda net, m: "group:late", FIRST),
    "generator": (lambda net, m: net.head.parameters(), HEAD),
    "pairs": (lambda net, m: net.head.named_parameters(), HEAD),
    "set": (lambda net, m: {net.head.bias}, ["head.bias"]),
    "tuple": (lambda net, m: ("body.0", net.head.bias), [*FIRST, "head.bias"]),
    "nest": (lambda net, m: [["head"], net.head.bias, [m.group(1)]], FIRST + HEAD),
    "module without parameters": (lambda net, m: "body.1", []),
}


def frozen_names(model):
    return [name for name, param in model.named_parameters() if not param.requires_grad]


@pytest.mark.parametrize(("target", "names"), TARGETS.values(), ids=TARGETS)
def test_what_each_kind_of_target_picks(target, names):
    model, manager = managed_net(steps=0)
    manager.move("body.0", group="late")
    manager.freeze(target(model, manager))
    assert frozen_names(model) == names


def test_a_path_is_no_prefix_of_its_siblings():
    model = nn.Sequential(*(nn.Linear(1, 1, bias=False) for _ in range(12)))
    OptimizerManager(optim.SGD(model.parameters()), model).freeze("1")
    assert frozen_names(model) == ["1.weight"]


@pytest.mark.parametrize(
    ("verb", "options"),
    [
        *[(verb, {}) for verb in ("add", "remove", "freeze", "thaw", "reset_state", "snapshot")],
        *[(verb, {"group": "new", "lr": 0.5}) for verb in ("add", "move", "thaw")],
    ],
)
def test_an_empty_iterable_does_nothing(verb, options):
    model, manager = managed_net()
    manager.freeze("body")
    before = fingerprint(manager, model)
    getattr(manager, verb)([], **options)
    assert_same(fingerprint(manager, model), before, exact=True)


@pytest.mark.parametrize("verb", ["remove", "freeze", "reset_state", "snapshot", "move"])
def test_unmanaged_matches_are_skipped_unless_they_are_all(verb):
    model = Net()
    manager = OptimizerManager(optim.AdamW(model.head.parameters()), model)
    call, options = getattr(manager, verb), {"lr": 0.5} if verb == "move" else {}
    with refused(manager, ValueError, r"body\.0\.weight", model):
        call("body", **options)
    call("*.bias", **options)
    assert not any(p in manager or not p.requires_grad for p in model.body.parameters())


def test_names_are_the_models_current_ones():
    model, manager = managed_net()
    model.tail = model.head
    del model.head
    manager.freeze("tail.bias")
    assert frozen_names(model) == ["tail.bias"]
    with refused(manager, KeyError):
        manager.freeze("head.weight")


@pytest.mark.parametrize("wrapped", ["whole", "child", "DataParallel"])
def test_names_lack_the_prefixes_of_wrappers(wrapped):
    net = model = Net()
    head = net.head
    if wrapped == "child":
        net.head = torch.compile(head, backend="eager")
    else:
        model = torch.compile(net, backend="eager") if wrapped == "whole" else nn.DataParallel(net)
    manager = OptimizerManager(optim.AdamW(model.parameters()), model)
    manager.freeze(["head.bias", "head.w*"])
    assert manager.stats().frozen == 2
    assert all(map(manager.is_frozen, head.parameters()))


def test_without_a_model_names_come_from_torch_or_from_add():
    a, b, c = make_params((1,), (1,), (1,))
    manager = OptimizerManager(optim.AdamW([("net.a", a)]))
    manager.add({"node.b": b})
    manager.add([("node.c", c)])
    manager.freeze("net")
    assert [p.requires_grad for p in (a, b, c)] == [False, True, True]
    manager.remove("node.b")
    manager.freeze("node.*")
    assert [p.requires_grad for p in (a, b, c)] == [False, True, False]
    with refused(manager, KeyError):
        manager.freeze("node.b")


def test_a_tied_weight_is_one_parameter_with_several_names():
    model = nn.ModuleDict({"embed": nn.Embedding(5, 3), "out": nn.Linear(3, 5)})
    model.out.weight = model.embed.weight
    manager = OptimizerManager(optim.AdamW([model.out.bias]), model)
    manager.add(["embed", "out.weight"])
    assert members(manager) == [ids([model.out.bias, model.embed.weight])]
    Solos(optim.AdamW, model.parameters()).train(manager)
    manager.freeze("out.weight")
    assert manager.is_frozen(model.embed.weight)
    manager.thaw("embed.weight")
    manager.remove(["embed.weight", "out.weight"])
    assert manager.stats().tensors == 1
