"""Set contenders up, time them in turns, and check their values."""

import gc
import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from time import perf_counter

import attrs
import torch

from optimgr._bench.agreement import Agreement, verify
from optimgr._bench.settings import Settings
from optimgr._bench.workload import Contender, Figure, Lap, Memory, Role, Workload

# Told what begins now, and what share of the workload is done. Never called while timing.
Announce = Callable[[str, float], object]
_SET_UP_SHARE = 0.25


@attrs.frozen
class Result:
    workload: str
    about: str
    timed: str | None
    settings: Settings
    laps: tuple[Lap, ...]
    figures: tuple[Figure, ...]
    agreement: Agreement
    absent: tuple[str, ...]

    @property
    def fastest_peer(self) -> Lap | None:
        peers = (lap for lap in self.laps if lap.role is Role.PEER)
        return min(peers, key=lambda lap: lap.median, default=None)

    def speedup(self, lap: Lap) -> float | None:
        """How many times faster than `lap` the manager is, by medians."""
        return None if lap.role is Role.MANAGER else lap.median / self.laps[0].median


def synchronize(settings: Settings) -> None:
    if settings.device != "cpu":
        torch.accelerator.synchronize(settings.device)


@contextmanager
def lined_up(
    workload: Workload, settings: Settings, announce: Announce = lambda *_: None
) -> Iterator[dict[str, Contender]]:
    """Every contender, ready for its first round."""
    entries, contenders = workload.entries(settings), dict[str, Contender]()
    with ExitStack() as stack:
        stack.callback(gc.collect)
        stack.callback(contenders.clear)
        stack.callback(gc.unfreeze)
        # Off is the default, but torch warns unless it is asked for.
        stack.enter_context(torch.sparse.check_sparse_tensor_invariants(False))
        for i, entry in enumerate(entries):
            announce(f"setting up {entry.name}", _SET_UP_SHARE * i / len(entries))
            contenders[entry.name] = entry.build()
            stack.callback(contenders[entry.name].close)
            # Otherwise whoever triggers a full collection pays for everyone's objects.
            gc.collect()
            gc.freeze()
        yield contenders


def race(workload: Workload, settings: Settings, announce: Announce = lambda *_: None) -> Result:
    """Run a workload. Raises `MismatchError` if the manager's values are wrong."""
    with lined_up(workload, settings, announce) as contenders:
        laps = _take_turns(workload, settings, contenders, announce)
        announce("checking values", 1.0)
        figures = tuple(workload.figures(list(laps), list(contenders.values())))
        agreement = verify(settings, workload.compare(contenders))
    title = workload.name, workload.describe(settings), workload.timed
    return Result(*title, settings, laps, figures, agreement, tuple(workload.absent(settings)))


def _take_turns(
    workload: Workload, settings: Settings, contenders: dict[str, Contender], announce: Announce
) -> tuple[Lap, ...]:
    roles = {entry.name: entry.role for entry in workload.entries(settings)}
    seconds: dict[str, list[float]] = {name: [] for name in roles}
    memory: dict[str, list[Memory]] = {name: [] for name in roles}
    shuffler = random.Random(settings.seed)
    for round_ in range(settings.rounds):
        warm, last = round_ >= settings.warmup, round_ == settings.rounds - 1
        done = _SET_UP_SHARE + (1 - _SET_UP_SHARE) * round_ / settings.rounds
        announce("measuring" if warm else "warming up", done)
        # A new order each round, so that nobody always inherits the same neighbour's caches.
        for name in shuffler.sample(list(roles), len(roles)):
            contenders[name].prepare()
            synchronize(settings)
            start = perf_counter()
            contenders[name].run()
            synchronize(settings)
            seconds[name] += [perf_counter() - start] * warm
            if warm and (last or (workload.watch_memory and roles[name] is Role.MANAGER)):
                memory[name].append(contenders[name].memory())
    return tuple(
        Lap(name, role, tuple(seconds[name]), tuple(memory[name]), contenders[name].backends())
        for name, role in roles.items()
    )
