"""Python's cycle collector is always left as it was found."""

import gc

import pytest

from optimgr import OptimgrError
from tests.operations.support import managed_net


@pytest.fixture(params=[True, False], ids=["on", "off"])
def enabled(request):
    (gc.enable if request.param else gc.disable)()
    yield request.param
    gc.enable()


def test_after_wrapping_saving_and_a_load_that_is_refused(enabled):
    _, manager = managed_net()
    manager.load_state_dict(manager.state_dict())
    with pytest.raises(OptimgrError):
        manager.load_state_dict({})
    assert gc.isenabled() == enabled
