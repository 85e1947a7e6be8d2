"""Optimizer state, which for each parameter is in one of two forms.

*Loose* state is the ordinary dict of tensors that torch would keep. *Packed* state is a block in
the arena and a step count in a column. Looking at packed state through `optimizer.state` makes it
loose, with views of its block as tensors. It is packed again only when nothing outside can reach
the dict or those tensors, so whatever users do with them works as it does on a stock optimizer.
"""

from optimgr._state.clocks import Clocks, as_grid
from optimgr._state.conforming import (
    catch_up,
    check_shape,
    check_unclaimed,
    conform,
    settle,
    unparked,
)
from optimgr._state.numbers import is_wide, number_in, show, steps_in
from optimgr._state.param_state import ParamState, Pending
from optimgr._state.splice import Splice, Swap
from optimgr._state.state_store import StateStore, Stores, owner_of, stores_in_use
