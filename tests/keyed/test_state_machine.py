"""Random sequences of look-ups, steps, evictions and saves, against an optimizer for each id."""

import copy
import io

import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from optimgr import KeyedEmbedding, OptimgrError, OptimizerManager
from tests.invariants import violations
from tests.keyed.oracle import ById
from tests.oracle import assert_same
from tests.regions.elementwise import OPTIMIZERS
from tests.test_state_machine import run

POOL = [0, 1, -1, 7, 2**32, 2**33, 2**63 - 1, -(2**63), 12345, 99]
IDS = st.lists(st.sampled_from(POOL), max_size=4)


class Keyed(RuleBasedStateMachine):
    def __init__(self, name, backend, device="cpu"):
        super().__init__()
        (self.cls, self.options), self.backend, self.device = OPTIMIZERS[name], backend, device
        self.dtype = torch.float64 if device == "cpu" else torch.float32
        self.generator, self.oracle = torch.Generator().manual_seed(0), ById(self.cls, self.options)
        self.pending, self.saved = [], None

    @initialize(max_rows=st.sampled_from([5, 3, None]), evict=st.sampled_from(["lru", "lfu", None]))
    def build(self, **limits):
        self.limits, self.table = (
            limits,
            KeyedEmbedding(2, device=self.device, dtype=self.dtype, **limits),
        )
        optimizer = self.cls(self.table.parameters(), **self.options)
        self.manager = OptimizerManager(optimizer, self.table, backend=self.backend)

    def tensor(self, keys):
        return torch.tensor(keys, dtype=torch.int64, device=self.device)

    def random(self, rows):
        return torch.randint(1, 17, (rows, 2), generator=self.generator).to(self.dtype) / 8 - 1.0625

    def making_room(self, keys, call):
        """The call's result in a list, or nothing if it was rightly refused."""
        oracle, wanted = self.oracle, set(keys)
        lacking = len(oracle.params.keys() | wanted) - (self.limits["max_rows"] or 99)
        if lacking > (len(oracle.may_leave(wanted)) if self.limits["evict"] else 0):
            with pytest.raises(OptimgrError, match="max_rows"):
                call()
            return []
        result, oracle.time = call(), oracle.time + 1
        leavers = oracle.params.keys() - set(self.table.ids().tolist())
        assert len(leavers) == max(lacking, 0)
        oracle.check_leavers(leavers, wanted, self.limits["evict"])
        oracle.forget(leavers)
        return [result]

    @rule(keys=IDS)
    def look_up(self, keys):
        with torch.no_grad():
            before = self.table(self.tensor(keys))
        for values in self.making_room(keys, lambda: self.table(self.tensor(keys))):
            assert torch.equal(values, before)
            for key, row in zip(keys, values, strict=True):
                if key not in self.oracle.params:
                    self.oracle.admit(key, row)
                assert_same(row.cpu(), self.oracle.params[key])
            self.oracle.touch(keys)
            self.pending.append((values, [(key, self.oracle.params[key]) for key in keys]))

    @precondition(lambda self: self.pending)
    @rule(oldest=st.booleans())
    def backward(self, oldest):
        values, params = self.pending.pop(0 if oldest else -1)
        weights = self.random(len(params))
        if any(self.oracle.params.get(key) is not param for key, param in params):
            with pytest.raises(OptimgrError, match="has left"):
                values.backward(weights.to(self.device))
            return
        values.backward(weights.to(self.device, copy=True))
        for (_, param), row in zip(params, weights, strict=True):
            param.backward(row.clone())

    @rule(clear=st.booleans())
    def step(self, clear):
        for each in (self.manager, self.oracle):
            each.step()
            if clear:
                each.zero_grad()

    @rule(batches=st.lists(IDS, min_size=1, max_size=3), clear=st.booleans())
    def iterate(self, batches, clear):
        before = len(self.pending)
        for keys in batches:
            self.look_up(keys)
        while len(self.pending) > before:
            self.backward(oldest=False)
        self.step(clear)

    @rule(keys=IDS)
    def put(self, keys):
        keys, values = list(dict.fromkeys(keys)), self.random(len(set(keys)))
        for _ in self.making_room(keys, lambda: self.table.put(keys, values)):
            for key, row in zip(keys, values, strict=True):
                self.oracle.admit(key, row)

    @rule(keys=IDS)
    def remove(self, keys):
        self.table.remove(keys)
        self.oracle.forget(set(keys))

    @rule(keys=IDS, verb=st.sampled_from(["freeze", "thaw", "reset_state"]))
    def on_rows(self, keys, verb):
        oracle = self.oracle
        if keys := [key for key in keys if key in self.table]:
            getattr(self.manager, verb)(self.table.weight, index=self.table.rows(keys))
        for key in keys:
            if verb == "reset_state":
                oracle.optimizers[key] = self.cls([oracle.params[key]], **self.options)
            else:
                (oracle.frozen.add if verb == "freeze" else oracle.frozen.discard)(key)

    @rule()
    def shrink(self):
        self.manager.compact(shrink=True)

    @rule()
    def snapshot(self):
        self.saved = self.manager.snapshot(), copy.deepcopy(self.oracle)

    @precondition(lambda self: self.saved)
    @rule()
    def restore(self):
        self.manager.restore(self.saved[0])
        frozen, self.oracle, self.pending = self.oracle.frozen, copy.deepcopy(self.saved[1]), []
        self.oracle.frozen = frozen & self.oracle.params.keys()
        self.oracle.zero_grad()

    @rule()
    def resume(self):
        torch.save((self.table.state_dict(), self.manager.state_dict()), file := io.BytesIO())
        weights, state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
        self.build(**self.limits)
        self.table.load_state_dict(weights)
        self.manager.load_state_dict(state)
        self.pending, self.saved = [], None
        self.oracle.zero_grad()

    @invariant()
    def each_id_has_its_own_values_and_state(self):
        assert not violations(self.manager)
        self.oracle.check(self.table, self.manager)


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, "auto") for name in OPTIMIZERS),
        *((name, "torch") for name in ("SGD", "Adagrad", "ASGD")),
    ],
)
def test_any_sequence_of_calls(name, backend, monkeypatch):
    run(lambda: Keyed(name, backend), monkeypatch, share=0.25)
