"""The records that verbs return. Users' pickles name this module, so they stay here."""

import attrs
from torch import Tensor


@attrs.frozen
class BackendShare:
    """How many tensors a backend steps. `"torch"` is the wrapped optimizer's own code."""

    backend: str
    tensors: int
    reason: str


@attrs.frozen
class Stats:
    """`live_bytes` is the size of the state, and `reserved_bytes` the memory that it occupies."""

    tensors: int
    frozen: int
    live_bytes: int
    reserved_bytes: int
    backends: tuple[BackendShare, ...]


@attrs.frozen
class CompactionResult:
    """`freed_bytes` is by how much `reserved_bytes` fell."""

    moved_bytes: int
    freed_bytes: int


@attrs.frozen(eq=False)
class PruneResult:
    """The slice that was at `sources[i]` is now at `destinations[i]`. No other has moved."""

    sources: Tensor
    destinations: Tensor


@attrs.frozen
class SyncResult:
    """Names, since a removed tensor must not be kept alive. A reshaped one counts as replaced."""

    added: tuple[str, ...]
    removed: tuple[str, ...]
    replaced: tuple[str, ...]


@attrs.define
class SurgeryResult:
    """It is filled in when the block ends. The first three are as in a `SyncResult`.

    `inherited` says, for each name that was added or replaced, how many elements kept state.
    """

    added: tuple[str, ...] = ()
    removed: tuple[str, ...] = ()
    replaced: tuple[str, ...] = ()
    inherited: dict[str, int] = attrs.Factory(dict)


@attrs.frozen
class LoadResult:
    """The names of what was not loaded.

    `missing` are managed, but unknown to the checkpoint. `unexpected` are saved, but neither in the
    model nor managed. `mismatched` are in both, but their saved shape or state does not fit.
    """

    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    mismatched: tuple[str, ...] = ()
