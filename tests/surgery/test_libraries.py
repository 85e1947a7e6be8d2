"""Real libraries' surgery, against state that is rearranged by hand."""

import contextlib
import copy

import peft
import pytest
import torch
import torch_pruning
import transformers
from torch import nn, optim

from optimgr import OptimizerManager
from tests.invariants import violations
from tests.oracle import assert_same, train

PLANES = "exp_avg", "exp_avg_sq"


def trained(model, steps=2):
    manager = OptimizerManager(optim.AdamW(model.parameters(), lr=0.01), model)
    train([(manager, list(model.parameters()))], steps)
    return manager


def states(manager, model):
    return {name: copy.deepcopy(manager.state.get(p, {})) for name, p in model.named_parameters()}


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.head = nn.Conv2d(3, 8, 1), nn.Linear(8, 5)
        self.block = nn.Sequential(
            nn.Conv2d(8, 6, 3, padding=1), nn.BatchNorm2d(6), nn.ReLU(), nn.Conv2d(6, 8, 1)
        )

    def forward(self, images):
        features = self.stem(images)
        return self.head((features + self.block(features)).mean((2, 3)))


def test_torch_pruning_on_a_residual_network():
    torch.manual_seed(0)
    manager, images = trained(model := Residual()), torch.randn(2, 3, 4, 4)
    manager.freeze("block.1")
    manager.freeze("stem.bias", index=slice(0, None, 2))
    before, frozen = states(manager, model), manager.frozen_mask("stem.bias")
    importance = torch_pruning.importance.GroupMagnitudeImportance()
    pruner = torch_pruning.pruner.BasePruner(
        model, images, importance, pruning_ratio=0.5, ignored_layers=[model.head]
    )
    kept = {}
    with manager.surgery() as changes:
        for group in pruner.step(interactive=True):
            width = (first := group[0]).dep.target.module.out_channels
            kept[width] = [i for i in range(width) if i not in first.idxs]
            group.prune()
    assert [len(kept[8]), len(kept[6])] == [4, 3]
    for name, p in model.named_parameters():
        for key in PLANES:
            expected = before[name][key]
            for dim, size in enumerate(expected.shape):
                if size in kept:
                    expected = expected.index_select(dim, torch.tensor(kept[size]))
            assert manager.state[p][key].equal(expected)
        assert manager.step_counts(p) == 2
        assert changes.inherited.get(name, p.numel()) == p.numel()
    assert manager.frozen_mask("stem.bias").equal(frozen[kept[8]])
    assert manager.is_frozen("block.1")
    assert not model.train().block[1].training
    model(images).sum().backward()
    manager.step()
    assert violations(manager) == []


def gpt2(**more):
    torch.manual_seed(0)
    sizes = {"vocab_size": 10, "n_positions": 4, "n_embd": 8, "n_layer": 1, "n_head": 2}
    config = transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, **more)
    return transformers.GPT2LMHeadModel(config)


@pytest.mark.parametrize("size", [7, 13])
@pytest.mark.parametrize("tied", [True, False])
def test_resizing_token_embeddings_while_the_last_loss_is_alive(tied, size):
    manager, tokens = trained(model := gpt2(tie_word_embeddings=tied)), torch.tensor([[1, 6, 3]])
    loss = model(tokens, labels=tokens).loss
    loss.backward()
    manager.step()
    before, kept = states(manager, model), min(size, 10)
    with manager.surgery() as changes:
        model.resize_token_embeddings(size)
    names = ["transformer.wte.weight", "lm_head.weight"][: 2 - tied]
    assert changes.inherited == dict.fromkeys(names, kept * 8)
    assert (model.lm_head.weight is model.transformer.wte.weight) == tied
    for name in names:
        for key in PLANES:
            expected = torch.cat([before[name][key][:kept], torch.zeros(size - kept, 8)])
            assert manager.state[model.get_parameter(name)][key].equal(expected)
    model(tokens, labels=tokens).loss.backward()
    manager.step()
    counts = manager.step_counts(names[-1]).expand(size, 8)[:, 0]
    assert counts.tolist() == [4] * kept + [1] * (size - kept)


def test_pruning_an_attention_head():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_attention_heads": 4, "intermediate_size": 8}
    model = transformers.BertModel(
        transformers.BertConfig(vocab_size=20, num_hidden_layers=1, **sizes)
    )
    manager, kept = trained(model), torch.tensor([0, 1, 4, 5, 6, 7])
    before, attention = states(manager, model), model.encoder.layer[0].attention
    cut = transformers.pytorch_utils.prune_linear_layer
    with manager.surgery() as changes:
        for name in "query", "key", "value":
            setattr(attention.self, name, cut(getattr(attention.self, name), kept))
        attention.output.dense = cut(attention.output.dense, kept, dim=1)
    assert len(changes.replaced) == 8
    for name in changes.replaced:
        for key in PLANES:
            old = before[name][key]
            expected = old[kept] if ".self." in name else old[:, kept] if old.ndim == 2 else old
            assert manager.state[model.get_parameter(name)][key].equal(expected)


@pytest.mark.parametrize("safe_merge", [False, True])
def test_peft_adds_merges_and_deletes_adapters(safe_merge):
    manager = trained(model := gpt2())
    base, config = model.transformer.h[0].attn.c_attn, peft.LoraConfig(r=2, fan_in_fan_out=True)
    before = copy.deepcopy(manager.state[base.weight])
    with manager.surgery() as added:
        wrapped = peft.get_peft_model(model, config)
        wrapped.add_adapter("second", config)
    assert (len(added.added), added.removed, set(added.inherited.values())) == (4, (), {0})
    train([(manager, list(model.parameters()))], 1)
    with manager.surgery() as deleted:
        wrapped.delete_adapter("second")
    assert deleted.removed == tuple(name for name in added.added if "second" in name)
    layer = model.transformer.h[0].attn.c_attn
    assert manager.step_counts(layer.lora_A["default"].weight) == 1
    with manager.surgery() as merged:
        wrapped.merge_and_unload(safe_merge=safe_merge)
    assert (len(merged.removed), merged.added, merged.replaced) == (2, (), ())
    assert_same(manager.state[base.weight], before, exact=True)
    assert violations(manager) == []


@pytest.mark.ecosystem
@pytest.mark.filterwarnings("error::UserWarning")
@pytest.mark.parametrize("as_one", [True, False])
@pytest.mark.parametrize("verb", ["duplicate", "split", "remove"])
def test_gsplat_edits_the_optimizers_itself(verb, as_one):
    from gsplat.strategy import ops

    torch.manual_seed(0)
    shapes = {"means": (5, 3), "scales": (5, 3), "quats": (5, 4), "opacities": (5,)}
    points = nn.ParameterDict({name: torch.randn(shape) for name, shape in shapes.items()})
    optimizers = {name: optim.Adam([p]) for name, p in points.items()}
    if as_one:
        owners = dict.fromkeys(shapes, OptimizerManager(optimizers, points))
    else:
        owners = optimizers = {name: OptimizerManager(each) for name, each in optimizers.items()}
    for name, manager in owners.items():
        train([(manager, [points[name]])], 2)
        manager.freeze(points[name], index=[1])
        train([(manager, [points[name]])], 1)
    before = {name: states(manager, points)[name] for name, manager in owners.items()}
    with contextlib.ExitStack() as blocks:
        for manager in set(owners.values()):
            blocks.enter_context(manager.surgery())
        getattr(ops, verb)(points, optimizers, {}, torch.tensor([False, True, False, True, False]))
    for name, manager in owners.items():
        computed = verb == "split" and name in ("means", "scales")
        halves = [5] * 4 if computed else [1, 3, 1, 3]  # Row 5 stands for a fresh one.
        rows = {
            "duplicate": [0, 1, 2, 3, 4, 1, 3],
            "split": [0, 2, 4, *halves],
            "remove": [0, 2, 4],
        }[verb]
        p = points[name]
        for key in PLANES:
            padded = torch.cat([before[name][key], torch.zeros_like(p[:1])])
            assert manager.state[p][key].equal(padded[rows])
        counts, frozen = (f(p).expand(p.shape) for f in (manager.step_counts, manager.frozen_mask))
        assert counts.reshape(len(p), -1)[:, 0].tolist() == [
            [3, 2, 3, 3, 3, 0][row] for row in rows
        ]
        assert frozen.reshape(len(p), -1)[:, 0].tolist() == [row == 1 for row in rows]
        train([(manager, [p])], 1)
