"""What the callbacks need of a manager beyond its verbs. `rehearsal.py` also reads its table."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn
from torch.optim import Optimizer

from optimgr._distributed.ranks import engine_for
from optimgr._manager import OptimizerManager
from optimgr._step import gradients
from optimgr._table import model as tree
from optimgr._verbs import requests, targets


def optimizers(manager: OptimizerManager) -> list[Optimizer]:
    """Those that it wraps."""
    return manager._team.optimizers


def is_unwrapped(manager: OptimizerManager) -> bool:
    return manager._team.is_closed


def held_layers(manager: OptimizerManager) -> dict[nn.Module, nn.Module | None]:
    """Each with its parent."""
    return manager._team.tables[0].holds.layers()


def named_tensors(manager: OptimizerManager) -> Iterable[tuple[str, Tensor]]:
    """The parameters of its model, managed or not, under each of their names."""
    return tree.parameters(manager._team.model)


def tensors_meant(manager: OptimizerManager, target: "targets.Target | None") -> list[Tensor]:
    """Managed or not."""
    return targets.select(manager._team.tables, target).tensors


def narrowed(manager: OptimizerManager, target: Any, optimizer: requests.OptimizerRef) -> Any:
    """The part of `target` that one of its optimizers has, or `target` if no other has any."""
    tables = manager._team.tables
    parts, at = targets.slots_named(tables, target), requests.position_of(tables, optimizer)
    return tables[at].tensors_at(parts[at]) if sum(map(len, parts)) > len(parts[at]) else target


def steps_regions(manager: OptimizerManager) -> bool:
    """Whether any gradient is sparse, or may count only in part."""
    for store in manager._team.stores:
        found = gradients.among(
            store.table, gradients.candidates(store.table, None), clearing=False
        )
        if any(gradients.sort_out(store.table, store, found)):
            return True
    return False


def has_engine(manager: OptimizerManager) -> bool:
    """Whether it keeps the ranks alike."""
    return manager._team.ranks.engine is not None


def run_under(manager: OptimizerManager, wrapper: nn.Module | None) -> None:
    """Keep the ranks alike through a wrapper of which the manager's model knows nothing."""
    manager._team.ranks.run_on(engine_for(manager._team.tables, wrapper))


def go_alone(manager: OptimizerManager) -> None:
    """No other rank depends on it any more."""
    manager._team.ranks.go_alone()


def detach(manager: OptimizerManager, scheduler: object) -> None:
    """Let a scheduler that is no longer stepped have no say in the rates of new groups."""
    for table in manager._team.tables:
        table.schedules.detach(scheduler)
    manager._keep_schedulers()
