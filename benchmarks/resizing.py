"""Tables that change size: spare rows, and `KeyedEmbedding`. Run `python -m benchmarks.resizing`.

Ratios are of mean times, so that the rare moves to more room count. The splats need gsplat.
"""

import argparse
import ctypes
import random
import re
from collections.abc import Callable, Iterator
from itertools import count
from pathlib import Path
from time import perf_counter

import psutil
import torch
from torch import Tensor, nn, optim
from torch.nn.functional import embedding

from optimgr import KeyedEmbedding, OptimizerManager, part
from optimgr._bench.workloads.memory import bytes_in_use

WIDTH, BATCH, NEW = 32, 4096, 64
SPLATS = {"means": [3], "scales": [3], "quats": [4], "opacities": [], "colors": [16, 3]}
_M_MMAP_THRESHOLD = -3
Call = Callable[[Tensor], object]


def means(
    calls: dict[str, Call], draw: Callable[[], Tensor], rounds: int, warm: int = 10
) -> list[float]:
    """Seconds for each call on the same inputs, taken in turns in a new order each round."""
    shuffler, seconds = random.Random(0), dict.fromkeys(calls, 0.0)
    for number in range(-warm, rounds):
        given = draw()
        for name, call in shuffler.sample(list(calls.items()), len(calls)):
            start = perf_counter()
            call(given)
            seconds[name] += (perf_counter() - start) * (number >= 0)
    return [each / rounds for each in seconds.values()]


def skewed(rows: int) -> Tensor:
    """A row's frequency falls as 1/rank, with the ranks scattered by a prime."""
    return (rows ** torch.rand(BATCH, dtype=torch.float64)).long() * 7919 % rows


def iteration(look_up: Callable[[Tensor], Tensor], optimizer: optim.Optimizer) -> Call:
    def iterate(rows: Tensor) -> None:
        look_up(rows).square().sum().backward()
        optimizer.step()
        optimizer.zero_grad()

    return iterate


def sparse_adam(rows: int) -> Call:
    weight = nn.Parameter(torch.randn(2 * rows, WIDTH))
    return iteration(lambda at: embedding(at, weight, sparse=True), optim.SparseAdam([weight]))


def scattered(numbers: Tensor) -> Tensor:
    return numbers * -0x61C8864680B583EB  # Odd, so no two meet.


def keyed(
    rows: int, ids_of: Callable[[Tensor], Tensor] = scattered, **options: int
) -> tuple[Call, KeyedEmbedding]:
    table = KeyedEmbedding(WIDTH, **options)
    for numbers in torch.arange(rows).split(1 << 18):
        table.put(ids_of(numbers), torch.randn(len(numbers), WIDTH))
    manager = OptimizerManager(optim.Adam(table.parameters()))
    return iteration(lambda numbers: table(ids_of(numbers)), manager), table


def arriving(rows: int) -> Callable[[], Tensor]:
    firsts = count(rows, NEW)
    return lambda: torch.cat([skewed(rows)[NEW:], next(firsts) + torch.arange(NEW)])


def rounds_to_move(rows: int) -> int:
    """Enough to use up the spare rows once."""
    return rows // 4 // NEW + 20


def growing_table(rows: int) -> Iterator[str]:
    weight, values = nn.Parameter(torch.randn(rows, WIDTH)), torch.randn(NEW, WIDTH)
    train = iteration(
        lambda at: part(weight)[at], manager := OptimizerManager(optim.Adam([weight]))
    )
    calls = {"ours": lambda at: (manager.grow(weight, values, reserve=True), train(at))}
    ours, peer = means(
        calls | {"peer": sparse_adam(rows)}, lambda: skewed(rows), rounds_to_move(rows)
    )
    yield f"growing table: {ours * 1e3:.2f} ms, {peer / ours:.2f}x SparseAdam"


def keyed_table(rows: int) -> Iterator[str]:
    cases = ("growing", {}, rounds_to_move(rows)), ("evicting", {"max_rows": rows}, 1000)
    for name, options, rounds in cases:
        call, table = keyed(rows, **options)
        ours, peer = means({"ours": call, "peer": sparse_adam(rows)}, arriving(rows), rounds)
        size = f"{table.directory.nbytes / len(table):.0f} bytes for each id"
        yield f"keyed, {name}: {ours * 1e3:.2f} ms, {peer / ours:.2f}x SparseAdam, {size}"


def scaling(rows: int) -> Iterator[str]:
    small, large = keyed(rows)[0], keyed(10 * rows)[0]
    patterned = keyed(rows, lambda numbers: numbers << 32)[0]
    draws = arriving(rows), arriving(10 * rows)
    calls = {
        "small": lambda x: small(x[0]),
        "patterned": lambda x: patterned(x[0]),
        "large": lambda x: large(x[1]),
    }
    usual, *others = means(calls, lambda: torch.stack([draw() for draw in draws]), 300)
    for case, seconds in zip(("multiples of 2^32", "ten times the rows"), others, strict=True):
        yield f"keyed, {case}: {seconds / usual:.2f}x the time"


def evictions(rows: int) -> Iterator[str]:
    (call, _), sizes = keyed(rows, max_rows=rows), []
    for quarter in torch.arange(rows, 3 * rows).chunk(4):
        for numbers in quarter.split(min(BATCH, rows)):
            call(numbers)
        sizes.append(f"{psutil.Process().memory_info().rss / 1e6:,.0f}")
    yield f"process memory after each {rows // 2:,} evictions: {', '.join(sizes)} MB"


def scene(
    rows: int,
) -> tuple[
    dict[str, nn.Parameter], dict[str, optim.Optimizer], OptimizerManager, list[nn.Parameter]
]:
    """gsplat's parameters and optimizers, and a manager with its parameters, all after a step."""
    theirs, ours = (
        {k: nn.Parameter(torch.rand(rows, *s)) for k, s in SPLATS.items()} for _ in "ab"
    )
    optimizers: dict[str, optim.Optimizer] = {k: optim.Adam([p]) for k, p in theirs.items()}
    manager = OptimizerManager(optim.Adam(ours.values()))
    sum(param.sum() for param in (*theirs.values(), *ours.values())).backward()
    for optimizer in (manager, *optimizers.values()):
        optimizer.step()
        optimizer.zero_grad()
    return theirs, optimizers, manager, list(ours.values())


def splats(rows: int) -> Iterator[str]:
    from gsplat.strategy import ops

    theirs, optimizers, manager, ours = scene(rows)

    def duplicate(mask: Tensor) -> None:
        at = mask.nonzero().flatten()
        manager.grow({p: p.detach().index_select(0, at) for p in ours}, reserve=True)

    def remove(mask: Tensor) -> None:
        manager.prune(ours, ~mask, keep_order=False)

    for own, peer in (duplicate, ops.duplicate), (remove, ops.remove):
        calls = {"ours": own, "peer": lambda mask, peer=peer: peer(theirs, optimizers, {}, mask)}
        fast, slow = means(calls, lambda: torch.rand(len(ours[0])) < 0.01, 50, warm=0)
        yield f"{peer.__name__} 1% of splats: {fast * 1e3:.1f} ms, {slow / fast:.1f}x gsplat"


def peaks(rows: int) -> Iterator[str]:
    """Linux keeps the highest resident size, and lets a process start it afresh."""
    ctypes.CDLL(None).mallopt(_M_MMAP_THRESHOLD, 1 << 20)  # Or malloc would keep freed tensors.
    for cheap in (False, True):
        *_, manager, ours = scene(rows)
        values, keep = {p: p.detach()[: rows // 100].clone() for p in ours}, slice(0, None, 2)
        for name in ("grow", "prune"):
            before = bytes_in_use("cpu")
            Path("/proc/self/clear_refs").write_text("5")
            if name == "grow":
                manager.grow(values, reserve=cheap)
            else:
                manager.prune(ours, keep, keep_order=not cheap)
            peak = 1024 * int(
                re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]
            )
            over = (peak - max(before, bytes_in_use("cpu"))) / (4 * rows * 48)
            way = "in place" if cheap else "copying"
            yield f"peak of {name} above the result, {way}: {over:.2f} of the largest tensor"


def main(arguments: list[str] | None = None) -> None:
    parts = {f.__name__: f for f in (growing_table, keyed_table, scaling, evictions, splats, peaks)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    given = parser.parse_args(arguments)
    torch.manual_seed(0)
    for name in given.only:
        for line in parts[name](given.rows):
            print(line, flush=True)


if __name__ == "__main__":
    main()
