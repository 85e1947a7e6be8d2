"""Step time and memory over a run, one row of panels for each workload."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, LogLocator, MaxNLocator, NullFormatter

from optimgr._bench.race import Result
from optimgr._bench.workload import Role

FORMATS = frozenset(FigureCanvasBase.get_supported_filetypes()) - {"pgf"}  # pgf needs TeX.


def write_plot(path: Path, results: Sequence[Result]) -> None:
    figure = Figure(figsize=(12, 3.6 * len(results)), layout="constrained")
    rows = figure.subplots(len(results), 2, squeeze=False)
    for result, (times, memory) in zip(results, rows, strict=True):
        _draw_times(times, result)
        _draw_memory(memory, result)
        for axes in (times, memory):
            axes.set_xlabel("step")
            axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))
            axes.spines[["top", "right"]].set_visible(False)
            axes.grid(alpha=0.25)
            axes.legend(loc="upper left", bbox_to_anchor=(1, 1), frameon=False)
    figure.savefig(path, dpi=130)


def _draw_times(axes: Axes, result: Result) -> None:
    steps = range(1, result.settings.steps + 1)
    for lap in result.laps:
        width = 2 if lap.role is Role.MANAGER else 1
        axes.plot(steps, lap.seconds, ".-", label=lap.name, linewidth=width, markersize=3)
    axes.set_yscale("log")
    low, high = axes.get_ylim()
    axes.set_ylim(low / 1.6, high * 1.6)  # Wide enough to hold a labelled tick.
    axes.yaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.yaxis.set_major_formatter(EngFormatter(unit="s"))
    axes.yaxis.set_minor_formatter(NullFormatter())
    axes.set_title(f"{result.workload}: {result.timed}", loc="left")


def _draw_memory(axes: Axes, result: Result) -> None:
    lap = [lap for lap in result.laps if lap.role is Role.MANAGER][-1]
    steps = range(1, result.settings.steps + 1)
    # Memory is read only once where a workload does not change it.
    readings = lap.memory * (len(steps) // len(lap.memory))
    live = [reading.live_bytes for reading in readings]
    reserved = [reading.reserved_bytes for reading in readings]
    axes.plot(steps, reserved, ".-", color="0.25", markersize=3, label="reserved")
    axes.fill_between(steps, live, alpha=0.35, label="live")
    axes.set_ylim(0, 1.1 * max(*reserved, *live, 1))
    axes.yaxis.set_major_formatter(EngFormatter(unit="B"))
    axes.set_title(f"optimizer state: {lap.name}", loc="left")
