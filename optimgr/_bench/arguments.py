"""From a command line to a plan. Whatever cannot work is refused here, before any work."""

import argparse
import difflib
import importlib
import os
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import attrs

from optimgr import OptimgrError
from optimgr._bench import machine
from optimgr._bench.machine import why_missing
from optimgr._bench.optimizers import OPTIMIZERS, managed, step_once
from optimgr._bench.settings import Settings, UsageError
from optimgr._bench.workload import Workload
from optimgr._bench.workloads import DEFAULT, WORKLOADS

_SIZES = {
    "tensors": "number of tensors",
    "size": "values in a tensor or row; the most, where sizes are mixed; the side of a square",
    "active": "tensors, rows or patches that get a gradient in each step",
    "churn": "tensors removed, and as many added, in each step",
    "rows": "rows of a table, or points",
    "window": "side of the window; the object's side is four times that",
    "steps": "timed steps, after warm-up",
}
_PER_WORKLOAD = (*_SIZES, "optimizer")


@attrs.frozen
class Plan:
    runs: tuple[tuple[Workload, Settings], ...]
    device: str
    threads: int | None
    json: Path | None
    plot: Path | None


def plan(argv: Sequence[str] | None) -> Plan:
    """Raises `UsageError` for a command that cannot run."""
    args = _parser().parse_args(argv)
    workloads = _choose(args.workloads or [DEFAULT])
    given = {flag: value for flag in _PER_WORKLOAD if (value := getattr(args, flag)) is not None}
    taken = dict.fromkeys(flag for workload in workloads for flag in workload.flags)
    for flag in (flag for flag in given if flag not in taken):
        names = " or ".join(workload.name for workload in workloads)
        raise UsageError(f"--{flag} means nothing to {names}; use --{', --'.join(taken)}")

    device = machine.find_device(args.device)
    given |= {"device": device, "backend": args.backend, "seed": args.seed}
    runs = tuple((workload, workload.configure(given)) for workload in workloads)
    for workload, settings in runs:
        machine.require_room(workload.name, *workload.footprint(settings), device)

    for flag in filter(vars(args).get, ("json", "plot")):
        _require_writable(f"--{flag}", getattr(args, flag))
    if args.plot:
        _require_plottable(args.plot, workloads)
    if args.json and args.plot and args.json.resolve() == args.plot.resolve():
        raise UsageError("--json and --plot name the same file")
    if args.backend != "auto":
        try:
            step_once(runs[0][1], partial(managed, runs[0][1]))
        except OptimgrError as error:
            raise UsageError(f"--backend {args.backend}: {error}") from None
    return Plan(runs, device, args.threads, args.json, args.plot)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(prog="optimgr", description="Tools that come with optimgr.")
    bench = parser.add_subparsers(required=True, metavar="bench").add_parser(
        "bench",
        help="race the manager against stock torch",
        description="Train the same data through the manager and through stock torch, check that\n"
        "the values agree, and compare time and memory. A speed-up is the contender's\n"
        "median time divided by the manager's.",
        epilog=_catalogue(),
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add = bench.add_argument
    add("workloads", nargs="*", metavar="WORKLOAD", help=f"see below (default: {DEFAULT})")
    for flag, meaning in _SIZES.items():
        add(f"--{flag}", type=_between(1, 10**15), metavar="N", help=meaning)
    names = ", ".join(OPTIMIZERS)
    add("--optimizer", type=str.lower, choices=OPTIMIZERS, metavar="NAME", help=names)
    add("--backend", choices=("auto", "torch", "numba", "triton"), default="auto")
    add("--device", default="cpu", help="cpu (the default), cuda, cuda:1, ...")
    add("--threads", type=_between(1, machine.cores()), metavar="N", help="CPU threads")
    add("--seed", type=_between(0, 2**63 - 1), default=0, metavar="N", help="seed of all data")
    add("--json", type=Path, metavar="FILE", help="write every measurement, with the hardware")
    add("--plot", type=Path, metavar="FILE", help="draw step time and memory over the run")
    return parser


def _catalogue() -> str:
    lines = ["workloads, with the flags that each takes and their defaults:"]
    for name, workload in WORKLOADS.items():
        flags = (f"--{flag} {getattr(workload.defaults, flag)}" for flag in workload.flags)
        lines += [f"  {name}: {workload.describe(workload.defaults)}", f"      {' '.join(flags)}"]
    return "\n".join([*lines, "  all: every one of these"])


def _between(low: int, high: int) -> Callable[[str], int]:
    def parse(text: str) -> int:
        with suppress(ValueError):
            if low <= (number := int(text.replace(",", ""))) <= high:
                return number
        limits = f"from {low} to {high}" if high < 10**6 else f"of at least {low}, within reason"
        raise argparse.ArgumentTypeError(f"expected a whole number {limits}; got {text!r}")

    return parse


def _choose(names: Sequence[str]) -> list[Workload]:
    known = [*WORKLOADS, "all"]
    for name in (name for name in names if name not in known):
        near = difflib.get_close_matches(name, known, n=1)
        hint = f"did you mean {near[0]!r}?" if near else f"choose from {', '.join(known)}"
        raise UsageError(f"there is no workload {name!r}; {hint}")
    return [WORKLOADS[name] for name in (WORKLOADS if "all" in names else dict.fromkeys(names))]


def _require_writable(flag: str, path: Path) -> None:
    existed = os.path.lexists(path)
    try:
        path.open("a").close()
    except OSError as error:
        raise UsageError(f"{flag}: cannot write {str(path)!r}: {error.strerror}") from None
    if not existed:
        path.unlink()


def _require_plottable(path: Path, workloads: Sequence[Workload]) -> None:
    if not any(workload.timed for workload in workloads):
        raise UsageError(f"--plot has nothing to draw: {workloads[0].name} times no steps")
    if reason := why_missing("matplotlib.figure"):
        raise UsageError(f"--plot needs matplotlib ({reason}): pip install 'optimgr[plot]'")
    if path.suffix[1:].lower() not in importlib.import_module("optimgr._bench.plot").FORMATS:
        raise UsageError(f"--plot: {str(path)!r} should end in .png, .svg or .pdf")
