"""Giving newcomers the weight decay that the Trainer would have given them.

Its optimizer leaves out what is frozen at the start, and has one group with decay and one without.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import attrs
from torch import Tensor
from torch.optim import Optimizer
from transformers import Trainer

from optimgr._manager import OptimizerManager
from optimgr._plans import insides
from optimgr._table import Group
from optimgr._verbs.membership import can_train
from optimgr._verbs.placement import GroupRef
from optimgr._verbs.targets import rereadable
from optimgr.transformers._serving import model_of


@attrs.frozen
class Decay:
    """The Trainer's rule. It asks again each time, as the model may have gained layers."""

    rate: float
    names: Callable[[], list[str]]

    @classmethod
    def followed_by(cls, optimizer: Optimizer, trainer: Trainer) -> "Decay | None":
        """None for an optimizer whose groups were made by some other rule."""
        model, groups = model_of(trainer), optimizer.param_groups
        rule = cls(trainer.args.weight_decay, lambda: trainer.get_decay_parameter_names(model))
        if [group.get("weight_decay") for group in groups] != [rule.rate, 0.0]:
            return None
        names = set(rule.names())
        decayed = {tensor for name, tensor in model.named_parameters() if name in names}
        with_decay, without = (group["params"] for group in groups)
        return rule if decayed.issuperset(with_decay) and decayed.isdisjoint(without) else None


class DecayingManager(OptimizerManager):
    """Takes a newcomer in as if it had been in the optimizer from the start, and then moves it."""

    _decay: Decay | None = None

    @classmethod
    def under(cls, decay: Decay | None, *args: Any, **options: Any) -> "DecayingManager":
        manager = cls(*args, **options)
        manager._decay = decay
        return manager

    def add(self, target: Any, *, group: GroupRef | None = None, **options: Any) -> Group | None:
        target = rereadable(target)
        rates, tensors = self._rates(target, group, options), insides.tensors_meant(self, target)
        managed = [tensor for tensor in tensors if tensor in self]
        if not rates or len(rates) + len(managed) < len(tensors):
            return super().add(target, group=group, **options)
        if managed:  # Which only checks that they would stay where they are.
            super().add(managed, group=group, **options)
        is_verbs = "warmup" in options and "warmup" not in self.defaults
        warmup = {"warmup": options.pop("warmup")} if is_verbs else {}
        with self._taking_in(rates, **warmup):
            if group is not None or options:
                self.move(list(rates), group=group, **options)
        first = next(iter(rates))
        return next(each for each in self.groups if any(p is first for p in each.params))

    def thaw(self, target: Any = None, *, group: GroupRef | None = None, **options: Any) -> None:
        target = rereadable(target)
        with self._taking_in(self._rates(target, group, options)):
            super().thaw(target, group=group, **options)

    def freeze_except(self, target: Any, *, group: GroupRef | None = None, **options: Any) -> None:
        target = rereadable(target)
        with self._taking_in(self._rates(target, group, options)):
            super().freeze_except(target, group=group, **options)

    def _rates(self, target: Any, group: GroupRef | None, options: Any) -> dict[Tensor, float]:
        """For each newcomer from the model, unless the call itself decides its decay."""
        if self._decay is None or target is None or "weight_decay" in options:
            return {}
        if group is not None and not isinstance(group, str):
            return {}
        new = [p for p in insides.tensors_meant(self, target) if p not in self and can_train(p)]
        if not new:
            return {}
        # The Trainer knows a tied weight by its first name.
        names = {p: name for name, p in reversed(list(insides.named_tensors(self)))}
        decayed = set(self._decay.names())
        return {p: self._decay.rate if names[p] in decayed else 0.0 for p in new if p in names}

    @contextmanager
    def _taking_in(self, rates: dict[Tensor, float], **options: Any) -> Iterator[None]:
        """They leave again if the rest of the call is refused."""
        before = self.groups
        try:
            for rate in sorted(set(rates.values()), reverse=True):
                members = [tensor for tensor in rates if rates[tensor] == rate]
                super().add(members, weight_decay=rate, **options)
            yield
        except BaseException:
            if taken := [tensor for tensor in rates if tensor in self]:
                self.remove(taken)
                for group in (each for each in self.groups if each not in before):
                    self.remove_group(group)
            raise
