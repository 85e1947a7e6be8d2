import pytest

from tests.kernels.only import kernels_only


@pytest.fixture
def _kernels_only():
    with kernels_only():
        yield
