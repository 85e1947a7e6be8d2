"""All that leans on private torch or CPython, so that an upgrade has one folder to read.

No private name is needed to import this. Where one has moved, the code takes a slower public way.
Where there is none, the one feature that needs it is refused.
"""

from operator import attrgetter
from typing import Any

import torch

from optimgr._errors import ConflictError


def private(path: str, fallback: Any = None, *, of: object = torch) -> Any:
    """What a dotted `path` leads to, or `fallback` if that has moved."""
    try:
        return attrgetter(path)(of)
    except AttributeError:
        return fallback


def require(feature: str, owner: object, paths: str) -> None:
    """Refuse `feature` unless each of the `paths`, which spaces separate, leads somewhere."""
    if moved := [path for path in paths.split() if private(path, ..., of=owner) is ...]:
        raise ConflictError(
            f"optimgr cannot serve {feature} on torch {torch.__version__}, which has moved "
            f"{', '.join(moved)}. Upgrade optimgr, or install an earlier torch."
        )
