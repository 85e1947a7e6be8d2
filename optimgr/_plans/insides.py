"""What the callbacks need of a manager beyond its verbs. `rehearsal.py` also reads its table."""

from collections.abc import Iterable

from torch import Tensor, nn
from torch.optim import Optimizer

from optimgr._distributed.ranks import engine_for
from optimgr._manager import OptimizerManager
from optimgr._schedules.lists import family
from optimgr._step import gradients
from optimgr._table import model as tree
from optimgr._verbs import targets


def optimizers(manager: OptimizerManager) -> list[Optimizer]:
    """Those that it wraps."""
    return [manager._table.optimizer]


def is_unwrapped(manager: OptimizerManager) -> bool:
    return manager._table.is_closed


def held_layers(manager: OptimizerManager) -> dict[nn.Module, nn.Module | None]:
    """Each with its parent."""
    return manager._table.holds.layers()


def named_tensors(manager: OptimizerManager) -> Iterable[tuple[str, Tensor]]:
    """The parameters of its model, managed or not, under each of their names."""
    return tree.parameters(manager._table.model)


def tensors_meant(manager: OptimizerManager, target: "targets.Target | None") -> list[Tensor]:
    """Managed or not."""
    return targets.select(manager._table, target).tensors


def steps_regions(manager: OptimizerManager) -> bool:
    """Whether any gradient is sparse, or may count only in part."""
    table = manager._table
    found = gradients.among(table, gradients.candidates(table, None), clearing=False)
    return any(gradients.sort_out(table, manager._store, found))


def has_engine(manager: OptimizerManager) -> bool:
    """Whether it keeps the ranks alike."""
    return manager._ranks.engine is not None


def run_under(manager: OptimizerManager, wrapper: nn.Module | None) -> None:
    """Keep the ranks alike through a wrapper of which the manager's model knows nothing."""
    manager._ranks.run_on(engine_for(manager._table, wrapper))


def go_alone(manager: OptimizerManager) -> None:
    """No other rank depends on it any more."""
    manager._ranks.go_alone()


def detach(manager: OptimizerManager, scheduler: object) -> None:
    """Let a scheduler that is no longer stepped have no say in the rates of new groups."""
    schedules = manager._table.schedules
    schedules._attached = [held for held in schedules._attached if held() is not scheduler]
    staying = family(schedules.roots)
    schedules._lists = [column for column in schedules._lists if column.scheduler in staying]
    for share in filter(None, [*schedules._originals.values(), schedules._retired]):
        for column in share.entries.keys() - set(schedules._lists):
            del share.entries[column]
    manager._keep_schedulers()
