"""What this machine is and has, and whether a run fits on it."""

import functools
import importlib.util
import os
import platform
import re
from contextlib import suppress
from importlib import metadata
from pathlib import Path

import attrs
import psutil
import torch
from rich.filesize import decimal

from optimgr._bench.settings import UsageError

_PACKAGES = "optimgr torch numba numpy triton gsplat fbgemm-gpu fbgemm-gpu-cpu"
# A Python object, a TensorImpl, a StorageImpl, malloc's padding, and a share of dicts and hooks.
_BYTES_PER_TENSOR = 500


@attrs.frozen
class Machine:
    system: str
    processor: str
    cores: int
    threads: int
    load: float  # At the start. On busy cores, fused optimizers slow down hundredfold.
    device: str
    versions: dict[str, str]


def describe(device: str) -> Machine:
    versions = {"python": platform.python_version()}
    for package in _PACKAGES.split():
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    name = getattr(torch.get_device_module(device), "get_device_name", str)(device)
    processor = platform.machine()
    with suppress(OSError, IndexError):
        processor = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())[0]
    threads, load = torch.get_num_threads(), psutil.getloadavg()[0]
    return Machine(platform.platform(), processor, cores(), threads, load, name, versions)


@functools.cache
def why_missing(module: str) -> str | None:
    """Why `module` cannot be used, or None if it can."""
    if importlib.util.find_spec(module.partition(".")[0]) is None:
        return "not installed"
    try:
        importlib.import_module(module)
    except Exception as error:  # An extension built for another torch fails in many ways.
        return f"installed, but importing it raises {type(error).__name__}"
    return None


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def find_device(name: str) -> str:
    """The usual spelling of a device that is present."""
    try:
        device = torch.device(name)
    except RuntimeError:
        raise UsageError(f"--device {name!r} is not a device; try cpu, cuda or cuda:1") from None
    if device.type == "cpu":
        return "cpu"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is None or accelerator.type != device.type:
        raise UsageError(f"--device {name}: torch {torch.__version__} finds no such device here")
    if (device.index or 0) >= (count := torch.accelerator.device_count()):
        raise UsageError(f"--device {name}: the last one here is {device.type}:{count - 1}")
    return str(device)


def require_room(workload: str, tensors: int, values: int, device: str) -> None:
    needs = {"cpu": tensors * _BYTES_PER_TENSOR}
    needs[device] = needs.get(device, 0) + 4 * values
    for place, needed in needs.items():
        free = _free_on(place)
        if free is not None and needed > free:
            raise UsageError(
                f"{workload} needs about {decimal(needed)} of {place} memory and "
                f"{decimal(free)} is free; choose smaller sizes"
            )


def _free_on(device: str) -> int | None:
    if device != "cpu":
        module = torch.get_device_module(device)
        return int(module.mem_get_info(device)[0]) if hasattr(module, "mem_get_info") else None
    limits: list[int] = [psutil.virtual_memory().available]  # The host's, even in a container.
    for limit in ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"):
        with suppress(ValueError, OSError):
            limits.append(int(Path(limit).read_text()))
    return min(limits)
