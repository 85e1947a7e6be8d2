"""Keeping the ranks of torch's distributed engines in step as the parameters change."""

from optimgr._distributed.engines import engine_for
from optimgr._distributed.verbs import looking, on_every_rank

__all__ = ["engine_for", "looking", "on_every_rank"]
