"""The optimizers of one manager, and what makes several of them act as one."""

from optimgr._team.team import Team, Wrapped, optimizers_in
