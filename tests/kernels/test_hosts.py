"""The CPU kernels among threads and processes, and without what they lean on."""

import functools
import os
import shutil
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import numba
import pytest
import torch
from torch import optim

from optimgr import OptimizerManager
from optimgr._kernels.cpu import backend, team
from optimgr._native import compiler, objects, symbols
from optimgr._table import layouts
from optimgr._table.table import Slots
from tests.operations.support import OwnCode, refused, run_python, threads
from tests.oracle import assert_trained_alike, give_gradients, make_params, train, twins_of

PRELUDE = """
import faulthandler, multiprocessing, sys, warnings
import torch
from optimgr import OptimizerManager
from tests.oracle import assert_trained_alike, make_params, train, twins_of

torch.set_num_threads(1)
params = make_params(*[(20_000,)] * 4)
twins = twins_of(params)
manager = OptimizerManager(torch.optim.AdamW(params), auto_compact=False)
stock = torch.optim.AdamW(twins)

def check():
    train([(manager, params), (stock, twins)], 2)
    assert_trained_alike(manager, params, stock, twins)

def stepped_by():
    return [share.backend for share in manager.stats().backends]
"""


def paired(size=100_000):
    params = make_params((size,), (3, 4))
    twins = twins_of(params)
    return OptimizerManager(optim.AdamW(params)), params, optim.AdamW(twins), twins


def check(manager, params, stock, twins):
    train([(manager, params), (stock, twins)], 3)
    assert_trained_alike(manager, params, stock, twins)


@pytest.mark.skipif(sys.platform != "linux", reason="needs fork")
def test_thread_counts_data_loader_workers_and_a_forked_child():
    script = """
check()
assert torch.get_num_threads() == 1, "the first kernel changed torch's thread count"
torch.set_num_threads(2)
check()
assert torch.get_num_threads() == 2

for _ in torch.utils.data.DataLoader(range(4), num_workers=2, multiprocessing_context="fork"):
    check()

def in_child():
    faulthandler.dump_traceback_later(40, exit=True)
    # torch's own pool does not survive a fork either, so only the manager is offered threads.
    torch.set_num_threads(1)
    manager.register_step_pre_hook(lambda *_: torch.set_num_threads(2))
    manager.register_step_post_hook(lambda *_: torch.set_num_threads(1))
    check()
    manager.remove(params.pop())
    twins.pop()
    assert manager.compact().moved_bytes
    check()
    assert stepped_by() == ["numba"]

child = multiprocessing.get_context("fork").Process(target=in_child, daemon=True)
child.start()
child.join()
assert child.exitcode == 0, child.exitcode
check()
assert stepped_by() == ["numba"]
"""
    run_python("-c", PRELUDE + script)


def test_training_goes_on_with_one_warning_when_numba_cannot_load():
    script = """
sys.modules["numba"] = None
with warnings.catch_warnings(record=True) as caught:
    warnings.simplefilter("always")
    check()
    manager.remove(params.pop())
    twins.pop()
    manager.compact()
    manager.add(doubles := make_params((3,), dtype=torch.float64))
    train([(manager, doubles)], 1)
    check()
assert ["numba" in str(warning.message) for warning in caught] == [True], caught
assert stepped_by() == ["torch"]
assert "numba" in manager.stats().backends[0].reason
"""
    run_python("-c", PRELUDE + script)


def test_kernels_compile_without_a_cache_where_none_can_be_written(tmp_path):
    script = """
from tests.kernels.only import kernels_only

warnings.simplefilter("error")
with kernels_only():
    check()
assert stepped_by() == ["numba"]
"""
    (tmp_path / "file").touch()
    unwritable = {
        "NUMBA_CACHE_DIR": str(tmp_path / "file" / "cache"),
        "NUMBA_CACHE_LOCATOR_CLASSES": "UserProvidedCacheLocator",
    }
    run_python("-c", PRELUDE + script, env=os.environ | unwritable)


def test_kernels_that_several_processes_compiled_at_once_are_not_mixed_up(tmp_path):
    script = """
import sys, torch
from optimgr import OptimizerManager
from optimgr._kernels.cpu import dense
from tests.oracle import assert_trained_alike, make_params, train, twins_of

for kind in (getattr(torch.optim, name) for name in sys.argv[1:]):
    twins = twins_of(params := make_params((50,)))
    manager, stock = OptimizerManager(kind(params)), kind(twins)
    train([(manager, params), (stock, twins)], 1)
    assert_trained_alike(manager, params, stock, twins)
found = dense.step.overloads.values()
print(len({each.fndesc.uid for each in found}), sum(dense.step.stats.cache_hits.values()))
"""
    run = functools.partial(
        run_python, "-c", script, env=os.environ | {"NUMBA_CACHE_DIR": str(tmp_path)}
    )
    with ThreadPoolExecutor() as pool:
        assert [out.split() for out in pool.map(run, ["Adamax", "RAdam"])] == [["1", "0"]] * 2
    assert run("Adamax", "RAdam").split() == ["2", "2"]


def doubled(number):
    return 2 * number


@pytest.mark.parametrize("fault", ["none", "full disk", "gone", "cut short", "empty"])
def test_a_cache_that_fails_later_costs_only_a_compilation(fault, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError("No space left on device")

    def misses():
        compiled = compiler.kernel(doubled)
        assert compiled(4) == 8
        return sum(compiled.stats.cache_misses.values())

    monkeypatch.setattr(numba.config, "CACHE_DIR", str(folder := tmp_path / "cache"))
    if fault == "full disk":
        monkeypatch.setattr(os, "replace", fail)
    assert misses() == 1
    for file in folder.rglob("*.nb?") if fault in ("cut short", "empty") else ():
        file.write_bytes(file.read_bytes()[: 40 * (fault == "cut short")])
    if fault == "gone":
        shutil.rmtree(folder)
    assert [misses(), misses()] == [fault != "none", fault == "full disk"]


def test_state_that_is_packed_survives_a_later_failure_to_compile(monkeypatch):
    manager, params, stock, twins = paired(1000)
    check(manager, params, stock, twins)

    def fail(*_, **__):
        raise OSError("No space left on device")

    monkeypatch.setattr(backend.NumbaBackend, "prepare", fail)
    params += make_params((3,), dtype=torch.float64)
    twins += twins_of(params[-1:])
    manager.add(params[-1])
    stock.add_param_group({"params": twins[-1]})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        check(manager, params, stock, twins)
    assert ["No space" in str(warning.message) for warning in caught] == [True]


def test_managers_step_from_several_threads_at_once():
    with threads(2), ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda run: check(*run), [paired() for _ in range(3)]))


@pytest.mark.parametrize("serial", [1, 2**31 - 3])
def test_factors_that_one_step_leaves_behind_serve_no_other_options_or_dtype(monkeypatch, serial):
    """Each run is at the age that the one before has just been at."""
    monkeypatch.setattr(backend, "_desks", backend._Desks())
    backend._desks._serial = serial
    runs = [(torch.float32, 0.1), (torch.float64, 0.1), (torch.float64, 0.3), (torch.float32, 0.1)]
    for dtype, lr in 2 * runs:
        twins = twins_of(params := make_params((40, 3), dtype=dtype))
        manager, stock = OptimizerManager(optim.Adam(params, lr)), optim.Adam(twins, lr)
        check(manager, params, stock, twins)


def test_options_that_change_in_place_are_read_again():
    twins = twins_of(params := make_params((40, 3)))
    options = {"lr": torch.tensor(0.1), "betas": [0.9, 0.99]}
    manager, stock = OptimizerManager(optim.Adam(params)), optim.Adam(twins)
    for optimizer in manager, stock:
        optimizer.param_groups[0].update(options)
    check(manager, params, stock, twins)
    options["lr"].fill_(0.5)
    check(manager, params, stock, twins)
    options["betas"][0] = 0.3
    check(manager, params, stock, twins)
    assert [share.backend for share in manager.stats().backends] == ["numba"]


def test_threads_are_started_from_python_where_torch_has_no_openmp(monkeypatch):
    started = []

    class Helpers(ThreadPoolExecutor):
        def submit(self, *args):
            started.append(self)
            return super().submit(*args)

    monkeypatch.setattr(team, "_runtime", team._IN_PYTHON)
    monkeypatch.setattr(team, "ThreadPoolExecutor", Helpers)
    with threads(3):
        check(*paired())
    assert len(started) == 2 * 3  # Helpers, steps.


def test_the_shares_of_threads_that_cannot_be_started_are_stepped_too(monkeypatch):
    class Unwilling(ThreadPoolExecutor):
        def submit(self, *_):
            raise RuntimeError("can't start new thread")

    monkeypatch.setattr(team, "_runtime", team._IN_PYTHON)
    monkeypatch.setattr(team, "ThreadPoolExecutor", Unwilling)
    with threads(5):
        check(*paired())


def test_openmp_may_start_fewer_threads_than_torch_asks_for():
    script = PRELUDE + "torch.set_num_threads(4); check(); print(*stepped_by())"
    assert run_python("-c", script, env={**os.environ, "OMP_THREAD_LIMIT": "2"}) == "numba\n"


def test_the_number_of_threads_changes_no_bit():
    results = []
    for count in (1, 2, 5):
        manager, params, *_ = paired()
        with threads(count):
            train([(manager, params)], 3)
        results.append(params[0])
    assert all(torch.equal(result, results[0]) for result in results)


def test_without_the_dlpack_probe_layouts_are_still_checked(monkeypatch):
    monkeypatch.setattr(torch.Tensor, "__dlpack_c_exchange_api__", None, raising=False)
    assert symbols.dlpack_describer() == 0
    monkeypatch.setattr(objects, "ARE_READABLE", False)
    monkeypatch.setattr(layouts, "load_probe", functools.cache(layouts.load_probe.__wrapped__))
    assert layouts.load_probe(Slots().rows.dtype) is None
    manager, params, stock, twins = paired()
    check(manager, params, stock, twins)
    params[1].data = params[1].data.t().contiguous().t()
    check(manager, params, stock, twins)
    assert [share.backend for share in manager.stats().backends] == ["numba"]
    params[1].data = params[1].data.reshape(4, 3)
    give_gradients(params, seed=0)
    with refused(manager, RuntimeError, "sync"):
        manager.step()


def test_threads_do_not_wait_for_the_gil_while_tracemalloc_is_on():
    script = """
import faulthandler, tracemalloc, torch, optimgr

torch.set_num_threads(2)
table = torch.nn.Parameter(torch.zeros(20_000, 64))
manager = optimgr.OptimizerManager(torch.optim.Adam([table]))
for step in range(10):
    optimgr.part(table)[torch.arange(0, 20_000, 2)].sum().backward()
    manager.step()
    manager.zero_grad()
    faulthandler.dump_traceback_later(60, exit=True)
    tracemalloc.start()
print(int(manager.state[table]["step"]))
"""
    assert run_python("-c", script).strip() == "10"


@pytest.mark.parametrize("choice", ["auto", "torch"])
def test_the_probe_checks_many_tensors_for_an_optimizer_without_a_kernel(choice):
    params = make_params(*[(2, 3)] * 1000)
    twins = twins_of(params)
    manager, stock = OptimizerManager(OwnCode(params), backend=choice), optim.NAdam(twins)
    train([(manager, params), (stock, twins)], 2)
    assert_trained_alike(manager, params, stock, twins, exact=True)
    assert (manager._team.tables[0].probe is None) == (choice == "torch")
    give_gradients(params, seed=0)
    params[7].grad.data = torch.ones(3)
    with refused(manager, RuntimeError, "has shape"):
        manager.step()
