"""The one way in which a verb changes anything."""

from optimgr._edit.edit import Edit, P, T
from optimgr._edit.rows import InPlace
from optimgr._edit.storage import check_writable, refit, resize_in_place
