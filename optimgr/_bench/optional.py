"""Peers from other packages: measured when they import, and never needed."""

import functools
import importlib
import importlib.util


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
