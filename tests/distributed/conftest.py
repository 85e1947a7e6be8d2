import pytest

from tests.distributed.pool import Pool


@pytest.fixture(scope="package")
def pool(tmp_path_factory):
    ranks = Pool(tmp_path_factory.mktemp("stores"))
    yield ranks
    ranks.close()
