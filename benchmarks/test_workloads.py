"""The workloads of `optimgr bench` under pytest-benchmark, for comparing one commit with another.

Contenders run one after another here, so take ratios between them from `optimgr bench`, where they
take turns. Of the `memory` workload only `extra_info` means anything.
"""

from collections.abc import Iterator

import attrs
import pytest
from pytest_benchmark.fixture import BenchmarkFixture

from optimgr._bench.agreement import verify
from optimgr._bench.race import lined_up, synchronize
from optimgr._bench.settings import Settings
from optimgr._bench.workload import Contender, Workload


@attrs.frozen
class Field:
    workload: Workload
    settings: Settings
    waiting: dict[str, Contender]


@pytest.fixture(scope="module")
def field(request: pytest.FixtureRequest) -> Iterator[Field]:
    """The contenders of one workload. Their values are checked when all have run."""
    workload, settings = request.param
    with lined_up(workload, settings) as contenders:
        waiting = dict(contenders)
        yield Field(workload, settings, waiting)
        while waiting:  # Deselected contenders still have to train for the check.
            _, contender = waiting.popitem()
            for _ in range(settings.rounds):
                contender.prepare()
                contender.run()
        verify(settings, workload.compare(contenders))


def test_workload(benchmark: BenchmarkFixture, field: Field, name: str) -> None:
    contender, settings = field.waiting.pop(name), field.settings

    def prepare() -> None:
        contender.prepare()
        synchronize(settings)

    def run() -> None:
        contender.run()
        synchronize(settings)

    # --benchmark-disable runs one round, however many are asked for.
    for _ in range(settings.rounds - 1 if benchmark.disabled else settings.warmup):
        prepare()
        run()
    benchmark.group = field.workload.name
    benchmark.pedantic(run, setup=prepare, rounds=settings.steps)
    benchmark.extra_info.update(attrs.asdict(contender.memory()), **attrs.asdict(settings))
