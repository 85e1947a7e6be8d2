"""Keep learning-rate schedulers aligned while an optimizer's groups come and go."""

from optimgr._schedules.attached import Schedules
from optimgr._schedules.lists import layers
from optimgr._schedules.share import SCHEDULER_KEYS, Share

__all__ = ["SCHEDULER_KEYS", "Schedules", "Share", "layers"]
