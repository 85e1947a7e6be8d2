"""The one way in which a verb changes anything."""

from optimgr._edit.edit import Edit, P, T
from optimgr._edit.layers import refit
from optimgr._edit.rows import InPlace
from optimgr._edit.storage import check_writable, resize_in_place
