"""Numbers as people type them, and as YAML hands them on."""

import math
import re
from numbers import Integral, Real

from torch import Tensor

from optimgr._errors import InvalidValueError

_DECIMAL = re.compile(r"\s*[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d+)?\s*", re.IGNORECASE)
_NOT_FINITE = re.compile(r"\s*[-+]?\.?(inf|infinity|nan)\s*", re.IGNORECASE)
_ALWAYS_NUMBERS = ("lr", "weight_decay", "eps", "betas", "momentum")  # Even if None by default.


def number(written: object) -> object:
    """YAML 1.1 reads `1e-4` as a string, for want of a decimal point."""
    return float(written) if isinstance(written, str) and _DECIMAL.fullmatch(written) else written


def whole_number(key: str, written: object) -> int:
    value = number(written)
    if isinstance(value, bool) or not isinstance(value, Real) or value < 0 or value % 1 != 0:
        raise InvalidValueError(f"{key!r} must be a whole number from 0 up, not {written!r}.")
    return int(value) if isinstance(value, Integral) else int(float(value))


def option(key: str, written: object) -> object:
    """The value of an optimizer's option, of which nothing is known yet."""
    if isinstance(written, list | tuple):
        return tuple(option(key, item) for item in written)
    if _is_not_finite(value := number(written)):
        raise InvalidValueError(f"{key!r} must be a finite number, not {written!r}.")
    return value


def check_option(key: str, value: object, present: object) -> None:
    """Refuse a word or a truth value where the optimizer has a number, which is `present`."""
    if isinstance(value, tuple):
        others = present if isinstance(present, list | tuple) else [None] * len(value)
        for item, other in zip(value, others, strict=False):
            check_option(key, item, other)
        return
    is_numeric = isinstance(present, Real | Tensor) and not isinstance(present, bool)
    if isinstance(value, bool | str) and (
        is_numeric or (present is None and key in _ALWAYS_NUMBERS)
    ):
        hint = " YAML reads yes, no, on and off as that." if isinstance(value, bool) else ""
        raise InvalidValueError(f"{key!r} must be a number, not {value!r}.{hint}")


def _is_not_finite(value: object) -> bool:
    if isinstance(value, Tensor):
        return not value.isfinite().all()
    if isinstance(value, str):
        return _NOT_FINITE.fullmatch(value) is not None
    return isinstance(value, Real) and (value != value or abs(value) == math.inf)
