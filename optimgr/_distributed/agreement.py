"""Finding out whether all ranks are about to do the same.

They talk through the store of their process group. A collective would not do: on a rank that made
no call, it would pair with the next all-reduce of gradients and hang, abort or corrupt it.
"""

import hashlib
import json
import time
from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist

from optimgr._errors import ConflictError, warn
from optimgr._native import signals
from optimgr._native.distributed import store_of, timeout_of

_SAME_CALLS = "Make the same lifecycle calls on every rank, at the same point of training."
_WARN_AFTER_SECONDS = 20.0
_SHARE_OF_TIMEOUT = 0.8  # The others wait in a collective, and their timeout may kill the job.
_MOST_FACTS_SENT = 20_000
_MOST_FACTS_SHOWN = 4


def agree(
    group: Any, doing: str, facts: Sequence[str] = (), share: Any = None, remedy: str = _SAME_CALLS
) -> list[Any]:
    """Wait until every rank is `doing` this with the same `facts`, and return each one's `share`.

    Otherwise every rank that has come this far raises.
    """
    claims = _gather(group, [doing, digest("\n".join(facts).encode()), share], doing, remedy)
    for rank, claim in enumerate(claims):
        if claim[:2] != claims[0][:2]:
            lists = _gather(group, list(facts[:_MOST_FACTS_SENT]), doing, remedy)
            first, other = (dist.get_global_rank(group, each) for each in (0, rank))
            raise ConflictError(
                f"The ranks disagree. Rank {first} {claims[0][0]}{_only(lists[0], lists[rank])}, "
                f"and rank {other} {claim[0]}{_only(lists[rank], lists[0])}. {remedy}"
            )
    return [share for _, _, share in claims]


def checksum(tensor: torch.Tensor) -> str:
    return digest(tensor.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().tobytes())


def digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=8).hexdigest()


def _only(ours: list[str], theirs: list[str]) -> str:
    """What sets one list apart: the facts that the other lacks, else the first out of order."""
    known = set(theirs)
    facts = [fact for fact in ours if fact not in known]
    if known == set(ours):
        facts = [f"{a} first" for a, b in zip(ours, theirs, strict=False) if a != b][:1]
    more = f" and {rest:,} more" if (rest := len(facts) - _MOST_FACTS_SHOWN) > 0 else ""
    return f" with {', '.join(facts[:_MOST_FACTS_SHOWN])}{more}" if facts else ""


def _gather(group: "dist.ProcessGroup", message: Any, doing: str, remedy: str) -> list[Any]:
    store, rank = store_of(group), group.rank()
    turn = store.add(f"optimgr/turns/{rank}", 1)
    keys = [f"optimgr/{turn}/{each}" for each in range(group.size())]
    store.set(keys[rank], json.dumps(message))
    try:
        _wait(group, keys, doing, remedy)
    except BaseException:
        store.delete_key(keys[rank])
        store.add(f"optimgr/turns/{rank}", -1)
        raise
    messages = [json.loads(posted) for posted in store.multi_get(keys)]
    if turn > 1:  # Whoever has posted for this turn has read the last.
        store.delete_key(f"optimgr/{turn - 1}/{rank}")
    return messages


def _wait(group: "dist.ProcessGroup", keys: list[str], doing: str, remedy: str) -> None:
    store, start, warned = store_of(group), time.monotonic(), False
    patience = timeout_of(group) * _SHARE_OF_TIMEOUT

    def situation() -> str:
        late = (rank for rank, key in enumerate(keys) if not store.check([key]))
        absent = [dist.get_global_rank(group, rank) for rank in late]
        return f"Rank {dist.get_rank()} {doing}, and after {waited:.0f} s ranks {absent} have not."

    while not store.check(keys):
        if (waited := time.monotonic() - start) > patience:
            raise ConflictError(f"{situation()} {remedy}")
        if waited > _WARN_AFTER_SECONDS and not warned:
            warned = True
            warn(f"{situation()} It will wait {patience:.0f} s in all. {remedy}", RuntimeWarning)
        signals.let_through(time.sleep, min(waited / 4, 0.05))
