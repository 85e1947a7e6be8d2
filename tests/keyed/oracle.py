"""The oracle for a keyed table: a stock optimizer for each id, and exact LRU or LFU."""

from torch import nn

from tests.oracle import assert_same


class ById:
    def __init__(self, cls, options):
        self.cls, self.options = cls, options
        self.params, self.optimizers = {}, {}
        self.last, self.count, self.time = {}, {}, 0
        self.pinned, self.frozen = set(), set()

    def admit(self, key, values):
        self.params[key] = nn.Parameter(values.detach().cpu().clone())
        self.optimizers[key] = self.cls([self.params[key]], **self.options)
        self.last[key], self.count[key] = self.time, 0
        self.pinned.discard(key)

    def forget(self, keys):
        for key in keys & self.params.keys():
            del self.params[key], self.optimizers[key], self.last[key], self.count[key]
        self.pinned -= keys
        self.frozen -= keys

    def may_leave(self, spared):
        return self.params.keys() - self.pinned - self.frozen - spared

    def check_leavers(self, leavers, spared, evict):
        """Ties may fall either way."""
        rank = (lambda k: (self.count[k], self.last[k])) if evict == "lfu" else self.last.get
        assert leavers <= (candidates := self.may_leave(spared))
        assert all(rank(a) <= rank(b) for a in leavers for b in candidates - leavers)

    def touch(self, keys):
        for key in keys:
            self.last[key], self.count[key] = self.time, self.count[key] + 1
        self.pinned.update(keys)

    def step(self):
        for key in self.params.keys() - self.frozen:
            self.optimizers[key].step()
        self.pinned.clear()

    def zero_grad(self):
        for param in self.params.values():
            param.grad = None

    def check(self, table, manager):
        ids = table.ids().tolist()
        assert sorted(ids) == sorted(self.params)
        assert len(table) == len(table.weight) == len(ids)
        state, counts = manager.state.get(table.weight, {}), manager.step_counts(table.weight)
        frozen = manager.frozen_mask(table.weight).expand(len(ids), 1)
        for row, key in enumerate(ids):
            assert_same(table.weight[row].cpu(), param := self.params[key])
            assert bool(frozen[row]) == (key in self.frozen)
            theirs = self.optimizers[key].state.get(param, {})
            assert counts.expand(len(ids), 1)[row] == theirs.get("step", bool(theirs))
            for name in (name for name, value in theirs.items() if value.ndim):
                assert_same(state[name][row].cpu(), theirs[name])
