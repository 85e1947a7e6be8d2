"""What a checkpoint shares, and how much it holds."""

import io

import pytest
import torch
from torch import optim

from optimgr import OptimizerManager
from tests.checkpoints.runs import Run, assert_go_on_alike, through_file
from tests.oracle import assert_same, make_params, train

backends = pytest.mark.parametrize("backend", ["auto", "torch"])


def file_size(optimizer):
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    return file.tell()


@backends
def test_nothing_is_shared_with_a_dict_or_between_its_loads(backend):
    def build():
        def with_tensor_rate(params, lr):
            return optim.AdamW(params, lr=torch.tensor(lr))

        return Run(with_tensor_rate, backend=backend)

    source = build().train(before_step=lambda manager: manager.restrict("table", [1, 2]))
    source.manager.freeze("body.weight", index=0)
    saved = source.manager.state_dict()
    original, first, second = through_file(saved), build(), build()
    for run in (first, second):
        run.manager.load_state_dict(saved)
    for run in (source, first):
        run.manager.thaw("body.weight", index=0)
        run.upheave()
    assert_same(saved, original, exact=True)
    assert_same(second.manager.state_dict(), original, exact=True)


def test_saving_does_not_change_a_run():
    run = Run().upheave()
    run.save()
    assert_go_on_alike(run, Run().upheave())


def test_saving_leaves_state_free_to_be_compacted():
    params = make_params(*[64] * 200)
    manager = OptimizerManager(optim.AdamW(params), auto_compact=False)
    train([(manager, params)], 1)
    saved = manager.state_dict()
    manager.remove(params[::2])
    manager.compact()
    assert manager.stats().reserved_bytes == manager.stats().live_bytes
    assert len(saved["state"]) == 200


@backends
def test_a_file_is_smaller_than_stocks_and_holds_no_slack(backend):
    params = make_params(*[64] * 600)
    manager = OptimizerManager(optim.AdamW(params), backend=backend, auto_compact=False)
    stock = optim.AdamW(params[::2])
    train([(manager, params)], 1)
    train([(stock, params[::2])], 1)
    manager.remove(params[1::2])
    assert file_size(manager) <= 0.8 * file_size(stock)
    entries = manager.state_dict()["state"].values()
    storages = {
        entry[key].untyped_storage() for entry in entries for key in entry.keys() - {"step"}
    }
    assert sum(storage.nbytes() for storage in storages) == 300 * 2 * 64 * 4
