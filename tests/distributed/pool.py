"""Processes that start once, and form a new gloo group on loopback for each scenario."""

import functools
import importlib
import inspect
import multiprocessing
import os
import sys
import traceback
import warnings
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"
_COLLECTIVE_SECONDS, _SCENARIO_SECONDS = 180, 400  # Far beyond need, for busy machines.


def on_ranks(scenario=None, *, size=2):
    """Make a test of a function that every rank runs."""
    if scenario is None:
        return functools.partial(on_ranks, size=size)

    @functools.wraps(scenario)
    def test(pool, **arguments):
        pool.run(scenario, size, **arguments)

    own = list(inspect.signature(scenario).parameters.values())
    fixture = inspect.Parameter("pool", inspect.Parameter.POSITIONAL_OR_KEYWORD)
    test.__signature__ = inspect.Signature([fixture, *own])
    return test


class Pool:
    def __init__(self, folder):
        self._folder, self._runs, self._workers = folder, 0, []

    def run(self, scenario, size, /, **arguments):
        context = multiprocessing.get_context("spawn")
        while len(self._workers) < size:
            ours, theirs = context.Pipe()
            process = context.Process(target=_serve, args=(theirs, len(self._workers)), daemon=True)
            process.start()
            theirs.close()
            self._workers.append((process, ours))
        self._runs += 1
        store = str(self._folder / f"store{self._runs}")
        pipes = [pipe for _, pipe in self._workers[:size]]
        try:
            for pipe in pipes:
                pipe.send((scenario.__module__, scenario.__name__, arguments, store, size))
            while pipes:
                ready = multiprocessing.connection.wait(pipes, _SCENARIO_SECONDS)
                assert ready, "The ranks hang."
                if failure := ready[0].recv():
                    pytest.fail(failure, pytrace=False)
                pipes.remove(ready[0])
        except BaseException:
            self.close()
            raise

    def close(self):
        for process, _ in self._workers:
            process.kill()
            process.join()
        self._workers = []


def _serve(pipe, rank):
    os.environ["GLOO_SOCKET_IFNAME"] = LOOPBACK
    torch.set_num_threads(1)
    while True:
        module, name, arguments, store, size = pipe.recv()
        try:
            scenario = inspect.unwrap(getattr(importlib.import_module(module), name))
            dist.init_process_group(
                "gloo",
                store=dist.FileStore(store, size),
                rank=rank,
                world_size=size,
                timeout=timedelta(seconds=_COLLECTIVE_SECONDS),
            )
            torch.manual_seed(rank)
            with warnings.catch_warnings():
                warnings.filterwarnings("error", message=".*rank")
                warnings.filterwarnings("default", message=".*It will wait")  # On a busy machine.
                scenario(**arguments)
            if dist.is_initialized():
                dist.barrier()
                dist.destroy_process_group()
        except BaseException:
            pipe.send(f"On rank {rank}:\n{traceback.format_exc()}")
        else:
            pipe.send(None)
