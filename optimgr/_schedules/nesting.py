"""Find the schedulers inside wrappers and inside each other."""

from collections.abc import Iterable, Iterator

from torch.optim.lr_scheduler import LRScheduler


def layers(outer: object, attribute: str) -> Iterator[object]:
    """`outer`, then what it wraps under `attribute`, and so on inwards."""
    seen = set()
    while outer is not None and id(outer) not in seen:
        seen.add(id(outer))
        yield outer
        outer = getattr(outer, attribute, None)


def children(scheduler: LRScheduler) -> Iterator[LRScheduler]:
    """The schedulers that this one holds, under whatever name a third party gave them."""
    for value in vars(scheduler).values():
        held = value if isinstance(value, list | tuple) else [value]
        yield from (child for child in held if isinstance(child, LRScheduler))


def family(roots: Iterable[LRScheduler]) -> list[LRScheduler]:
    """`roots` and all that is nested in them, each once, parents first."""
    found: dict[int, LRScheduler] = {}

    def visit(scheduler: LRScheduler) -> None:
        if id(scheduler) not in found:
            found[id(scheduler)] = scheduler
            for child in children(scheduler):
                visit(child)

    for root in roots:
        visit(root)
    return list(found.values())
