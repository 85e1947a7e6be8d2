"""Pickled callbacks of 0.1.0 name this module."""

from optimgr._plans.entries import Entry

__all__ = ["Entry"]
