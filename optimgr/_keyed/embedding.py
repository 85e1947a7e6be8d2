"""`KeyedEmbedding`: what each call promises."""

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from optimgr._columns import Ints
from optimgr._copying import cloned
from optimgr._distributed.agreement import agree, checksum
from optimgr._errors import (
    ConflictError,
    InvalidTypeError,
    InvalidValueError,
    UnknownNameError,
    check_choice,
)
from optimgr._formats import KEYED
from optimgr._kernels.devices import sent
from optimgr._keyed import admission, checks, lookups, ranks
from optimgr._keyed.directory import KEYS, Directory
from optimgr._keyed.weights import T, Weights, on_device
from optimgr._native.tensors import never_compiled
from optimgr._regions.parts import announce
from optimgr._state import owner_of
from optimgr._table import keyed

_MOST_ROWS = 2**31 - 2
_PASSING = "_notes", "_watch", "awaiting"  # Attributes that no copy takes.


class KeyedEmbedding(nn.Module):
    """An embedding for any int64 ids, which get rows as they come and may leave again.

    Under an `OptimizerManager`, each id trains as a parameter of its own would, with an optimizer
    of its own that was made when the id was admitted. Two ids never share a row.

    Args:
        embedding_dim: The values in a row.
        max_rows: The most ids that it holds.
        evict: Who leaves when it is full: the least recently (`"lru"`) or least often (`"lfu"`)
            used, or nobody (None). An id stays from its look-up until the next step, and while
            its row is frozen.
        init: Takes ids, and returns their first values. The default is standard normal.
        seed: With the id, it alone decides the default first values.
        mode: `"sum"` or `"mean"` makes bags, as `nn.EmbeddingBag` does.
    """

    __module__ = "optimgr"
    init: Callable[[Tensor], Tensor] | None

    def __init__(
        self,
        embedding_dim: int,
        *,
        max_rows: int | None = None,
        evict: Literal["lru", "lfu"] | None = "lru",
        init: Callable[[Tensor], Tensor] | None = None,
        seed: int = 0,
        mode: Literal["sum", "mean"] | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.embedding_dim = checks.whole_number("embedding_dim", embedding_dim, 1, _MOST_ROWS)
        self.max_rows = (
            None if max_rows is None else checks.whole_number("max_rows", max_rows, 1, _MOST_ROWS)
        )
        self.seed = checks.whole_number("seed", seed, -(2**63), 2**63 - 1)
        check_choice("evict", evict, ("lru", "lfu", None))
        check_choice("mode", mode, ("sum", "mean", None))
        if not (init is None or callable(init)):
            raise InvalidTypeError(f"init must be a function of the ids, not {init!r:.40}.")
        if not (dtype is None or dtype.is_floating_point or dtype.is_complex):
            raise InvalidTypeError(f"dtype must be a floating-point one, not {dtype}.")
        if mode and dtype and dtype.is_complex:
            raise InvalidValueError(f"torch makes no bags of the dtype {dtype}. Leave mode out.")
        self.evict, self.mode = evict, mode
        vars(self)["init"] = init  # Even a module stays out of the parameters.
        self.weight = nn.Parameter(torch.empty(0, embedding_dim, device=device, dtype=dtype))
        self.directory = Directory()
        self._is_unattended = False  # Whether ids came or went while it had no manager.
        self._enrol()

    @never_compiled
    def forward(
        self, ids: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        """The rows of `ids`, in one more dimension. With a `mode`, bags of them.

        An unseen id is admitted. In eval mode, without grad or while `weight` is frozen, it reads
        as its first value, and nothing changes.
        """
        given = checks.ids(ids, self.weight.device)
        checks.bags(self, given.shape, offsets, per_sample_weights)
        trains = self.training and torch.is_grad_enabled() and self.weight.requires_grad
        values = self._run(trains, self._look_up, given.view(-1).numpy(), trains)
        if self.mode is None:
            return values.view(*given.shape, self.embedding_dim)
        places = torch.arange(len(values), device=values.device).view(given.shape)
        return functional.embedding_bag(
            places, values, offsets, mode=self.mode, per_sample_weights=per_sample_weights
        )

    @never_compiled
    def put(self, ids: Any, values: Tensor) -> None:
        """Admit or overwrite ids, with fresh state and no pending gradient. Others may leave."""
        given = checks.ids(ids, self.weight.device)
        values = checks.values(values, (*given.shape, self.embedding_dim), "put takes")
        values = sent(values.reshape(-1, self.embedding_dim), self.weight.device, self.weight.dtype)
        distinct, counts = np.unique(flat := given.view(-1).numpy(), return_counts=True)
        if len(distinct) < len(flat):
            raise InvalidValueError(
                f"put was given the id {distinct[counts.argmax()]} more than once."
            )
        if replica := ranks.replica_of(self.weight):
            self._agree(replica, "put", given, values)
        self._run(True, admission.put, self, flat, values)

    @never_compiled
    def remove(self, ids: Any) -> None:
        """Forget ids with their state and pending gradient. Unknown ones are skipped."""
        given = checks.ids(ids, self.weight.device)
        if replica := ranks.replica_of(self.weight):
            self._agree(replica, "remove", given.unique())
        self._run(True, admission.remove, self, given.view(-1).numpy())

    def ids(self) -> Tensor:
        """All that it holds, in the order of their rows."""
        ids = Weights(self.weight).run(False, lambda _: self.directory.ids.copy())
        return sent(torch.from_numpy(ids), self.weight.device)

    def rows(self, ids: Any) -> Tensor:
        """Their present rows, for `index=`. Those stay the same until `remove` or a load."""
        rows = self._find(given := checks.ids(ids, self.weight.device))
        if len(unknown := given.view(-1).numpy()[rows < 0]):
            raise UnknownNameError(f"The id {unknown[0]} has no row. Look it up or put() it first.")
        return sent(torch.from_numpy(rows), self.weight.device).view(given.shape)

    def __len__(self) -> int:
        return self.directory.size

    def __contains__(self, key: Any) -> bool:
        given = checks.ids(key, key.device if isinstance(key, Tensor) else self.weight.device)
        if given.numel() != 1:
            raise InvalidValueError(f"`in` takes one id, not {given.numel()}.")
        return bool(self._find(given)[0] >= 0)

    def extra_repr(self) -> str:
        options = {
            "max_rows": self.max_rows,
            "evict": self.max_rows and self.evict,
            "mode": self.mode,
        }
        given = "".join(f", {key}={value!r}" for key, value in options.items() if value)
        return f"{self.embedding_dim}{given}, ids={len(self)}"

    # Saving

    def _save_to_state_dict(
        self, destination: dict[str, Any], prefix: str, keep_vars: bool
    ) -> None:
        def save(_: Weights) -> None:
            nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)
            destination.update({prefix + key: each for key, each in self.directory.saved().items()})

        Weights(self.weight).run(False, save)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        *_, missing, _, errors = rest
        saved = {key: state_dict.pop(prefix + key) for key in KEYS if prefix + key in state_dict}
        if len(saved) < len(KEYS) or prefix + "weight" not in state_dict:  # One is no use alone.
            missing += [
                prefix + key
                for key in ("weight", *KEYS)
                if key not in saved and prefix + key not in state_dict
            ]
            return
        try:
            Weights(self.weight).run(True, self._take, saved, state_dict[prefix + "weight"])
        except InvalidValueError as error:
            errors.append(f"Cannot load the KeyedEmbedding {prefix.rstrip('.')!r}: {error}")
        else:
            super()._load_from_state_dict(state_dict, prefix, *rest)

    def _take(self, weights: Weights, saved: dict[str, Tensor], values: Any) -> None:
        """State stays only with the same ids in the same rows."""
        following = self.directory.following(saved)
        values = checks.values(values, (following.size, self.embedding_dim), "its weight must be")
        if following.size > (self.max_rows or _MOST_ROWS):
            raise InvalidValueError(
                f"it has {following.size:,} ids, and max_rows is {self.max_rows:,}."
            )
        if self.directory.is_same(saved):
            self.directory.become(following)
        else:
            weights.check()
            values = cloned(values, self.weight.device).to(self.weight.dtype).contiguous()
            weights.exchange(values, partial(self.directory.become, following))
        self._notes, self._is_unattended = ranks.Notes(), False

    def __getstate__(self) -> dict[str, Any]:
        fields = {k: v for k, v in super().__getstate__().items() if k not in _PASSING}
        return KEYED.pickle(fields | {"directory": self.directory.saved()})

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(fields := KEYED.unpickle(state))
        self.directory = Directory().following(fields["directory"])
        self._enrol()

    # For its manager, and for its parts

    def meet_manager(self) -> bool:
        self._watch_optimizers(False)
        was_unattended, self._is_unattended = self._is_unattended, False
        return was_unattended

    def merge_ranks(self) -> None:
        weights = Weights(self.weight)
        if weights.store and weights.store.guard.is_mine:  # A step is about to begin.
            ranks.merge(weights, self, self._notes)
        else:
            weights.run(True, ranks.merge, self, self._notes)

    def prepare(self, weights: Weights) -> None:
        """Before ids come or go."""
        weights.check()
        self._is_unattended = weights.store is None

    def _enrol(self) -> None:
        self._notes = ranks.Notes()
        self.awaiting: weakref.WeakSet[Any] = weakref.WeakSet()  # Look-ups without a backward yet.
        self._watch: weakref.finalize[Any, Any] | None = None
        announce(self.weight)
        keyed.LIVE[id(self)] = self

    def _run(self, changes: bool, act: Callable[..., T], *args: Any) -> T:
        def checked(weights: Weights) -> T:
            checks.weight(weights.weight, len(self), self.embedding_dim)
            return act(weights, *args)

        return Weights(self.weight).run(changes, checked)

    def _find(self, ids: Tensor) -> Ints:
        return self._run(False, lambda _: self.directory.find(ids.view(-1).numpy()))

    def _look_up(self, weights: Weights, ids: Ints, trains: bool) -> Tensor:
        directory = self.directory
        if trains:
            announce(self.weight)
            self._watch_optimizers(weights.store is None)
            self._is_unattended &= weights.store is None  # It may have been added to one.
        if trains and not ranks.replica_of(self.weight):
            rows = admission.look_up(weights, self, ids)
            return lookups.read(self, lookups.Found(ids, rows, directory.era))
        absent = None
        if len(unseen := ids[(rows := directory.find(ids)) < 0]):
            new, places = np.unique(unseen, return_inverse=True)
            first = admission.first_values(self, new)
            absent = first.index_select(0, on_device(places, first.device))
            self._notes.new += [(new, first)] if trains else []
        self._notes.seen += [ids] if trains else []
        return lookups.read(self, lookups.Found(ids, rows, directory.era, absent, trains))

    def _agree(self, replica: Any, verb: str, *given: Tensor) -> None:
        facts = [f"checksums {list(map(checksum, given))}"]
        agree(replica.ddp.process_group, f"called {verb}() of a KeyedEmbedding", facts)
        self.merge_ranks()

    def _watch_optimizers(self, wanted: bool) -> None:
        """A plain optimizer would decay the weight, or step others, before it met the gradient."""
        if wanted and self._watch is None:
            handle = register_optimizer_step_pre_hook(partial(_refuse, weakref.ref(self)))
            self._watch = weakref.finalize(self, handle.remove)
        elif not wanted and self._watch is not None:
            self._watch()
            self._watch = None


def _refuse(held: "weakref.ref[KeyedEmbedding]", optimizer: Optimizer, *_: Any) -> None:
    if (table := held()) is None or (weight := table.weight).grad is None or owner_of(weight):
        return
    if any(p is weight for group in optimizer.param_groups for p in group["params"]):
        raise ConflictError(
            f"A plain {type(optimizer).__name__} cannot keep state for the ids of a "
            "KeyedEmbedding. Wrap it: `optimizer = optimgr.OptimizerManager(optimizer, model)`."
        )
