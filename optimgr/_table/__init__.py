"""Which tensors are managed, in which group, under which name and with which flags."""

from optimgr._table.groups import MEMBER_KEYS, METADATA_KEY, Group, GroupRecord
from optimgr._table.options import GroupWatch, copy_keys, own_options
from optimgr._table.reconciling import check_initialised, follow_groups, roster, slots_of
from optimgr._table.table import ParamTable, Tables
