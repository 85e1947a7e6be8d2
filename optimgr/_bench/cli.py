"""The `optimgr` command."""

import sys
from collections.abc import Sequence
from functools import partial

import torch
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn

from optimgr import OptimgrError
from optimgr._bench import arguments, machine, report
from optimgr._bench.agreement import MismatchError
from optimgr._bench.race import Result, race
from optimgr._bench.settings import Settings, UsageError
from optimgr._bench.workload import Workload


def main(argv: Sequence[str] | None = None) -> int:
    """Returns 0, or 1 if a workload failed, 2 for a refused command, 130 if interrupted."""
    try:
        return _bench(arguments.plan(argv))
    except (UsageError, OSError) as error:
        _complain(str(error))
        return 2 if isinstance(error, UsageError) else 1
    except KeyboardInterrupt:
        _complain("interrupted")
        return 130


def _bench(plan: arguments.Plan) -> int:
    if plan.threads:
        torch.set_num_threads(plan.threads)
    here = machine.describe(plan.device)
    console = Console(highlight=False, markup=False)
    console.print(report.heading(here))

    results, failures = list[Result](), dict[str, str]()
    for number, (workload, settings) in enumerate(plan.runs, start=1):
        count = f" ({number}/{len(plan.runs)})" if len(plan.runs) > 1 else ""
        try:
            results.append(_race_with_progress(workload, settings, workload.name + count))
        except (MismatchError, OptimgrError, MemoryError, torch.OutOfMemoryError) as error:
            failures[workload.name] = str(error) or "out of memory"
            _complain(f"{workload.name} FAILED: {failures[workload.name]}")
        else:
            console.print(report.render(results[-1]))
        if plan.json:  # After each workload, so that a long run that is cut short leaves something.
            report.write_json(plan.json, here, results, failures)

    if plan.plot and (timed := [result for result in results if result.timed]):
        from optimgr._bench.plot import write_plot  # matplotlib is optional.

        write_plot(plan.plot, timed)
    return 1 if failures else 0


def _race_with_progress(workload: Workload, settings: Settings, label: str) -> Result:
    console = Console(stderr=True)
    columns = TextColumn(label), BarColumn(24), TimeElapsedColumn(), "{task.description}"
    quiet = not console.is_terminal
    # A refreshing thread would take the GIL in the middle of timed steps.
    bar = Progress(*columns, console=console, auto_refresh=False, transient=True, disable=quiet)
    with bar:
        task = bar.add_task("", total=1.0)
        show = partial(bar.update, task, refresh=True)
        return race(workload, settings, lambda stage, done: show(description=stage, completed=done))


def _complain(message: str) -> None:
    print("optimgr:", *message.split(), file=sys.stderr)
