"""Keep learning-rate schedulers aligned while an optimizer's groups come and go."""

from optimgr._schedules.schedules import Schedules
from optimgr._schedules.seat import SCHEDULER_KEYS, Seat

__all__ = ["SCHEDULER_KEYS", "Schedules", "Seat"]
