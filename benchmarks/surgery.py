"""What `with manager.surgery():` costs. Run `python -m benchmarks.surgery`.

Each round starts from a copy of one trained model, with no freed memory at hand, and the contenders
take turns. A *copy* of the state is into new memory, and a *refill* into memory that is there. The
models have the shapes of pretrained ones, and random weights. Needs transformers and Torch-Pruning.
"""

import argparse
import copy
import ctypes
import gc
import random
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from statistics import median
from time import perf_counter

import torch
import torch_pruning
import transformers
from torch import Tensor, nn, optim

from optimgr import OptimizerManager

_M_MMAP_THRESHOLD = -3
Surgery = Callable[[nn.Module], Callable[[], object]]  # It prepares, and returns what is measured.


def resnet(depths: list[int], widths: list[int], layer_type: str) -> nn.Module:
    config = transformers.ResNetConfig(
        depths=depths, hidden_sizes=widths, layer_type=layer_type, num_labels=1000
    )
    return transformers.ResNetForImageClassification(config)


MODELS = {
    "distilgpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(n_layer=6)),
    "resnet18": lambda: resnet([2, 2, 2, 2], [64, 128, 256, 512], "basic"),
    "resnet50": lambda: resnet([3, 4, 6, 3], [256, 512, 1024, 2048], "bottleneck"),
}


def thinned(values: Tensor, dims: list[int]) -> Tensor:
    """Without every fourth slice."""
    for dim in dims:
        values = values.index_select(dim, (torch.arange(values.size(dim)) % 4).nonzero()[:, 0])
    return values


def middle_layer(model: nn.Module) -> nn.Module:
    layers = [m for m in model.modules() if getattr(getattr(m, "weight", None), "ndim", 0) > 1]
    return layers[len(layers) // 2]


def one_layer(model: nn.Module) -> Callable[[], object]:
    layer = middle_layer(model)
    return lambda: setattr(layer, "weight", nn.Parameter(thinned(layer.weight.data, [0])))


def every_layer(model: nn.Module) -> Callable[[], object]:
    """A quarter of all channels: by Torch-Pruning in a ResNet, and else by indexing."""
    if isinstance(model, transformers.ResNetForImageClassification):
        pruner = torch_pruning.pruner.BasePruner(
            model,
            torch.randn(2, 3, 64, 64),
            torch_pruning.importance.GroupMagnitudeImportance(),
            pruning_ratio=0.25,
            ignored_layers=[model.classifier],
            output_transform=lambda output: output.logits,
        )
        return pruner.step

    def narrow() -> None:
        for p in model.parameters():
            p.data = thinned(p.data, [dim for dim, size in enumerate(p.shape) if size % 768 == 0])

    return narrow


def trained(name: str) -> tuple[nn.Module, OptimizerManager]:
    manager = OptimizerManager(optim.AdamW((model := MODELS[name]()).parameters()), model)
    for p in model.parameters():
        p.grad = torch.randn_like(p)
    manager.step()
    manager.zero_grad()
    return model, manager


def contenders(surgery: Surgery) -> dict[str, Callable[..., Callable[[], object]]]:
    def block(model: nn.Module, manager: OptimizerManager) -> Callable[[], object]:
        def run() -> None:
            with manager.surgery() as changes:
                operate()
            sizes = {name: model.get_parameter(name).numel() for name in changes.replaced}
            assert changes.inherited == sizes != {}

        operate = surgery(model)
        return run

    def state_of(manager: OptimizerManager, tensors: Iterator[Tensor]) -> list[Tensor]:
        return [held for p in tensors for held in manager.state[p].values() if held.ndim]

    def copying(model: nn.Module, manager: OptimizerManager) -> Callable[[], object]:
        state = state_of(manager, model.parameters())
        return lambda: [each.clone() for each in state]

    def refilling(model: nn.Module, manager: OptimizerManager) -> Callable[[], object]:
        state = state_of(manager, model.parameters())
        return partial(torch._foreach_copy_, [each.clone() for each in state], state)

    def by_hand(model: nn.Module, manager: OptimizerManager) -> Callable[[], object]:
        state, operate = state_of(manager, [middle_layer(model).weight]), surgery(model)
        return lambda: ([thinned(each, [0]) for each in state], operate())

    own = by_hand if surgery is one_layer else lambda model, _: surgery(model)
    return {"block": block, "own work": own, "copy": copying, "refill": refilling}


def seconds(call: Callable[[], object]) -> float:
    start, _kept = perf_counter(), call()
    return perf_counter() - start


def peak_bytes(call: Callable[[], object]) -> float:
    """Linux keeps the highest resident size, and lets a process start it afresh."""

    def highest() -> int:
        return 1024 * int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    Path("/proc/self/clear_refs").write_text("5")
    before, _kept = highest(), call()
    return highest() - before


def medians(
    pair: tuple[nn.Module, OptimizerManager], surgery: Surgery, measure: Callable, rounds: int
) -> list[float]:
    calls, shuffler = contenders(surgery), random.Random(0)
    found: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(rounds + 1):
        for name in shuffler.sample(list(calls), len(calls)):
            call = calls[name](*(twins := copy.deepcopy(pair)))
            gc.collect()
            ctypes.CDLL(None).malloc_trim(0)
            found[name].append(measure(call))
            del call, twins
    return [median(each[1:]) for each in found.values()]


def ratio(surgery: Surgery, block: float, own: float, whole: float) -> float:
    """For one layer, the excess in copies. For all, the cost against the pruning and a copy."""
    return (block - own) / whole if surgery is one_layer else block / (own + whole)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--rounds", type=int, default=7)
    given = parser.parse_args(arguments)
    torch.manual_seed(0)
    pairs = {name: trained(name) for name in given.models}
    gc.freeze()
    for name, pair in pairs.items():
        for surgery in one_layer, every_layer:
            block, own, *wholes = found = medians(pair, surgery, seconds, given.rounds)
            times = ", ".join(
                f"{k} {t * 1e3:.1f} ms" for k, t in zip(contenders(surgery), found, strict=True)
            )
            ratios = [f"{ratio(surgery, block, own, whole):.3f}" for whole in wholes]
            print(f"{name}, {surgery.__name__}: {times}; ratios {' and '.join(ratios)}", flush=True)
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 16)  # Or malloc would keep freed tensors.
    for name, pair in pairs.items():
        for surgery in one_layer, every_layer:
            block, own, whole, _ = medians(pair, surgery, peak_bytes, 1)
            print(
                f"{name}, {surgery.__name__}: peak memory {ratio(surgery, block, own, whole):.3f}"
            )
    gc.unfreeze()


if __name__ == "__main__":
    main()
