"""The records that verbs return. Users' pickles name this module, so they stay here."""

import attrs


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


@attrs.frozen
class SyncResult:
    """Names, since a removed tensor must not be kept alive. A reshaped one counts as replaced."""

    added: tuple[str, ...]
    removed: tuple[str, ...]
    replaced: tuple[str, ...]


@attrs.frozen
class LoadResult:
    """The names of what was not loaded.

    Attributes:
        missing: Managed parameters of which the checkpoint knows nothing.
        unexpected: Saved parameters and held layers that are neither in the model nor managed.
        mismatched: Parameters that are in both, but whose saved shape or state does not fit.
    """

    missing: tuple[str, ...] = ()
    unexpected: tuple[str, ...] = ()
    mismatched: tuple[str, ...] = ()
