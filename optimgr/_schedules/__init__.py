"""Keep learning-rate schedulers aligned while an optimizer's groups come and go."""

from optimgr._schedules.attached import Schedules
from optimgr._schedules.attaching import attach, fitting_strangers
from optimgr._schedules.lists import SCHEDULER_KEYS, Share, layers
