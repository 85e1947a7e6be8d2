"""Random sequences of all verbs on CUDA, while the model comes and goes."""

import pytest

pytest.importorskip("hypothesis")

from hypothesis import strategies as st
from hypothesis.stateful import invariant, rule

from tests.keyed.test_state_machine import Keyed
from tests.regions.elementwise import OPTIMIZERS
from tests.test_state_machine import Training, run

pytestmark = pytest.mark.cuda


class Travelling(Training):
    def __init__(self, name, backend, **options):
        super().__init__(name, backend, "cuda")
        self.options = self.options | options

    @rule(device=st.sampled_from(["cuda", "cuda", "cpu"]))
    def move_the_model(self, device):
        self.device = device
        self.model.to(device)

    @invariant()
    def state_is_offloaded_only_while_frozen(self):
        table = self.manager._team.tables[0]
        assert all(table.columns.frozen[slot] for slot in self.manager._team.stores[0].offloaded)


@pytest.mark.parametrize(
    ("name", "backend", "options"),
    [
        *((name, "auto", {}) for name in OPTIMIZERS),
        *((name, "torch", {}) for name in ("SGD", "NAdam", "ASGD")),
        ("AdamW", "auto", {"fused": True}),
        ("AdamW", "torch", {"fused": True}),
    ],
    ids=str,
)
def test_any_sequence_of_verbs(name, backend, options, monkeypatch):
    run(lambda: Travelling(name, backend, **options), monkeypatch, share=1 / 3)


@pytest.mark.parametrize("name", ["Adam", "ASGD"])
def test_any_sequence_of_calls_of_a_keyed_table(name, monkeypatch):
    run(lambda: Keyed(name, "auto", "cuda"), monkeypatch, share=0.25)
