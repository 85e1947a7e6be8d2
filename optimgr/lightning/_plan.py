"""Pickled callbacks of 0.1.0 name this module."""

from optimgr._plans.plan import Plan

__all__ = ["Plan"]
