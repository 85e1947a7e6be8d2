"""Lightning comes under two names, whose classes are alike and unrelated."""

from functools import cache
from importlib import import_module
from operator import attrgetter
from types import ModuleType
from typing import TYPE_CHECKING, Any

_NAMES = ("lightning.pytorch", "pytorch_lightning")


def _installed() -> list[ModuleType]:
    found, failures = [], []
    for name in _NAMES:
        try:
            found.append(import_module(name))
        except Exception as error:  # One that is broken must not stand in the way of the other.
            missing = error.name if isinstance(error, ModuleNotFoundError) else None
            if (missing or "").partition(".")[0] != name.partition(".")[0]:
                failures.append(error)
    if found:
        return found
    if failures:
        raise failures[0]
    raise ModuleNotFoundError(
        "optimgr.lightning needs Lightning. Install it with: pip install 'optimgr[lightning]'",
        name="lightning",
    )


_PACKAGES = _installed()


@cache
def classes(path: str) -> tuple[Any, ...]:
    """A class, such as `"strategies.DDPStrategy"`, in each package that has it."""
    found = []
    for package in _PACKAGES:
        try:
            found.append(attrgetter(path)(package))
        except AttributeError:  # An old version, left over beside the one that is in use.
            continue
    return tuple(found)


if TYPE_CHECKING:
    from lightning.pytorch import Callback, LightningModule, Trainer
else:
    LightningModule, Trainer = _PACKAGES[0].LightningModule, _PACKAGES[0].Trainer

    class Callback(*dict.fromkeys(classes("Callback"))):
        """A trainer takes only the callbacks of its own package."""


def callbacks(trainer: Trainer, name: str) -> list[Any]:
    """The trainer's callbacks of one of Lightning's classes."""
    return [each for each in trainer.callbacks if isinstance(each, classes(f"callbacks.{name}"))]  # type: ignore[attr-defined]


__all__ = ["Callback", "LightningModule", "Trainer", "callbacks", "classes"]
