"""Through torch's own code, every comparison with torch would pass."""

from contextlib import contextmanager
from unittest import mock

from optimgr._step import cohorts, own_code


@contextmanager
def kernels_only(wanted=True):
    """A step of a manager fails if any tensor with values goes to the optimizer's own code."""
    step = own_code.step

    def checked(store, guard, slots, **options):
        assert not any(p.numel() for p in store.table.tensors_at(slots)), "no kernel ran"
        return step(store, guard, slots, **options)

    refuse = mock.Mock(side_effect=AssertionError("no kernel ran"))
    with (
        mock.patch.object(own_code, "step", checked if wanted else step),
        mock.patch.object(cohorts, "plan", refuse if wanted else cohorts.plan),
    ):
        yield
