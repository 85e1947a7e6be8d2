"""Run the CUDA tests and the benchmarks within ten minutes, and write one report.

Each part has a process of its own, because a fault on the device spoils the process that made it.
"""

import importlib.util
import os
import platform
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

DEADLINE = time.monotonic() + 570
TEST_SECONDS = 200
ROOT = Path(__file__).resolve().parent.parent
PACKAGES = ("torch", "triton", "numpy", "numba", "attrs", "rich", "pytest")
BENCH = "optimgr bench --device cuda"
# The workloads that matter most come first, so that they never go short of time.
FIRST = ("many-small", "few-large", "tree", "churn", "window", "compact")
MANY_TENSORS, FEW_STEPS = 100_000, 10  # Stock optimizers take long over each step of so many.


def missing() -> list[str]:
    absent = [name for name in PACKAGES if importlib.util.find_spec(name) is None]
    problems = [f"the package {name}" for name in absent]
    if "torch" not in absent:
        import torch

        if not torch.cuda.is_available():
            problems.append(f"a CUDA device (torch {torch.__version__} finds none)")
    if not (os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")):
        problems.append("a C compiler, with which Triton builds its launcher")
    return problems


def describe_machine() -> str:
    import torch
    import triton

    devices = ", ".join(map(torch.cuda.get_device_name, range(torch.cuda.device_count())))
    versions = f"torch {torch.__version__}, Triton {triton.__version__}"
    return f"{devices}; {versions}, Python {platform.python_version()}"


def benchmarks() -> dict[str, str]:
    from optimgr._bench.workloads import WORKLOADS

    commands = {"compact, 1 GiB live": f"{BENCH} compact --tensors 4096 --size 65536"}
    # There is time for one of each family, such as skewed-adam for all skewed-*.
    families = {name.split("-")[0]: name for name in reversed(WORKLOADS)}
    for name in dict.fromkeys([*FIRST, *(n for n in WORKLOADS if n in families.values())]):
        defaults = WORKLOADS[name].defaults
        slow = defaults.tensors >= MANY_TENSORS and defaults.steps > FEW_STEPS
        commands[name] = f"{BENCH} {name}" + (f" --steps {FEW_STEPS}" if slow else "")
    return commands


def run(command: str, seconds: float) -> tuple[str, str]:
    """The outcome and the output of `python -m COMMAND`."""
    if seconds <= 0:
        return "not run: no time was left", ""
    environment = {**os.environ, "PYTHONUNBUFFERED": "1", "COLUMNS": "100", "TRITON_INTERPRET": "0"}
    with subprocess.Popen(
        [sys.executable, "-m", *command.split()],
        cwd=ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        start_new_session=True,
    ) as process:
        try:
            output, _ = process.communicate(timeout=seconds)
        except (subprocess.TimeoutExpired, KeyboardInterrupt) as stop:
            os.killpg(process.pid, signal.SIGKILL)  # Some workloads have processes of their own.
            if isinstance(stop, KeyboardInterrupt):
                raise
            return f"stopped after {seconds:.0f} s", process.communicate()[0]
    if process.returncode:
        return f"failed with status {process.returncode}", output
    return "fell back to torch" if "optimgr cannot use" in output else "passed", output


def main(report: Path) -> int:
    if problems := missing():
        print(f"gpu-check cannot run with {sys.executable}. It lacks:", file=sys.stderr)
        print(*(f"  - {problem}" for problem in problems), sep="\n", file=sys.stderr)
        print("It installs nothing. PYTHON=... chooses another interpreter.", file=sys.stderr)
        return 2
    report.parent.mkdir(parents=True, exist_ok=True)
    parts = {"tests": "pytest tests/gpu -m cuda -q -ra --tb=short", **benchmarks()}
    head = ["# GPU check", "", describe_machine(), "", "| Part | Outcome |", "|---|---|"]
    outcomes, sections = dict.fromkeys(parts, "not run"), []
    for done, (name, command) in enumerate(parts.items()):
        left = DEADLINE - time.monotonic()
        # Most workloads need less than an even share, so each may take three.
        limit = TEST_SECONDS if name == "tests" else 3 * left / (len(parts) - done)
        outcomes[name], output = run(command, min(limit, left))
        print(f"{name}: {outcomes[name]}", flush=True)
        sections += ["", f"## {name}", "", "```", f"$ python -m {command}", output.rstrip(), "```"]
        table = [f"| {part} | {outcome} |" for part, outcome in outcomes.items()]
        report.write_text("\n".join([*head, *table, *sections, ""]), encoding="utf-8")
    print(f"The report is in {report}")
    return 0 if set(outcomes.values()) == {"passed"} else 1


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
