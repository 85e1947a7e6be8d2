"""Results as tables for a person and as JSON for a program."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import attrs
from rich import box
from rich.console import Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from optimgr._bench.machine import Machine
from optimgr._bench.race import Result
from optimgr._bench.workload import Role


def heading(machine: Machine) -> Text:
    device = machine.processor if machine.device == "cpu" else machine.device
    threads = f"{machine.threads} thread{'s' * (machine.threads != 1)}"
    text = Text(f"{device}, {threads}, torch {machine.versions['torch']}", style="dim")
    if machine.load > machine.cores - machine.threads + 1:
        warning = f"\nLoad average is {machine.load:.1f}: other work may distort these times."
        text.append(warning, style="yellow not dim")
    return text


def render(result: Result) -> RenderableType:
    title = Text.assemble("\n", (result.workload, "bold cyan"), f": {result.about}")
    method = f"{result.settings.optimizer} on {result.settings.device}"
    if result.settings.dtype != "float32":
        method += f" in {result.settings.dtype}"
    if result.timed:
        method += f"; {result.settings.steps:,} times: {result.timed}"
    return Group(title, Text(method, style="dim"), _table(result), *_findings(result))


def _table(result: Result) -> Table:
    table = Table(box=box.SIMPLE_HEAD, show_edge=False)
    table.add_column("contender")
    numbers = ("median", "p99", "state", "speed-up") if result.timed else ("memory",)
    for header in numbers:
        table.add_column(header, justify="right", no_wrap=True)
    table.add_column()

    for lap in result.laps:
        cells = [decimal(lap.memory[-1].reserved_bytes)]
        if result.timed:
            speedup = result.speedup(lap)
            ratio = "" if speedup is None else _digits(speedup) + "x"
            cells = [_seconds(lap.median), _seconds(lap.p99), *cells, ratio]
        style = "bold" if lap.role is Role.MANAGER else None
        words = ["yardstick"] if lap.role is Role.YARDSTICK else lap.backends
        remark = Text(", ".join(words), style="dim not bold")
        if result.timed and lap is result.fastest_peer:
            remark = Text("< fastest peer", style="yellow")
        table.add_row(lap.name, *cells, remark, style=style)
    return table


def _findings(result: Result) -> Iterator[Text]:
    for figure in result.figures:
        value = _digits(figure.value) + "x" if figure.unit == "x" else decimal(round(figure.value))
        yield Text.assemble(f" {figure.label}: ", (value, "bold"))
    for absent in result.absent:
        yield Text(f" not measured: {absent}", style="yellow")
    against, difference, limit = attrs.astuple(result.agreement)
    detail = f" with {', '.join(against)}: off by {difference:.1e}, limit {limit:.1e}"
    yield Text.assemble((" values agree", "green"), detail)


def _seconds(seconds: float) -> str:
    unit, scale = ("s", 1) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("us", 1e6)
    return f"{_digits(seconds * scale)} {unit}"


def _digits(number: float) -> str:
    return f"{number:,.{2 if abs(number) < 10 else 1 if abs(number) < 100 else 0}f}"


def write_json(path: Path, machine: Machine, results: list[Result], failures: object) -> None:
    document = {"machine": attrs.asdict(machine), "results": list(map(_as_data, results))}
    path.write_text(json.dumps(document | {"failures": failures}, indent=2) + "\n")


def _as_data(result: Result) -> dict[str, Any]:
    data = attrs.asdict(result)
    if result.timed:
        data["fastest_peer"] = result.fastest_peer.name if result.fastest_peer else None
        for lap, entry in zip(result.laps, data["laps"], strict=True):
            entry.update(median=lap.median, mean=lap.mean, p99=lap.p99, speedup=result.speedup(lap))
    return data
