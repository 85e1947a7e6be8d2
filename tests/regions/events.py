"""What can happen to a `Trial` between steps, and must leave every element's age as it is."""

import copy
import io
import pickle

import torch

from optimgr import OptimizerManager
from tests.invariants import violations

UNLIKE = ["SGD", "Adam", "Adagrad", "NAdam", "ASGD", "Rprop"]  # In how their state starts.


def train(trial, steps=2):
    for _ in range(steps):
        trial.dense().step(lr=trial.oracle.options["lr"] * 0.9)
    assert not violations(trial.manager)


def clock_bytes(trial):
    """Beyond a few numbers for the whole tensor."""
    planes = sum(held.nbytes for held in trial.tensors().values()) - trial.p.nbytes
    more = trial.manager.stats().live_bytes - planes
    return more if more > 32 else 0


def resumed(trial):
    torch.save(trial.manager.state_dict(), file := io.BytesIO())
    trial.p = copy.deepcopy(trial.p)
    trial.manager = OptimizerManager(trial.oracle.cls([trial.p]), backend=trial.backend)
    trial.manager.load_state_dict(torch.load(io.BytesIO(file.getvalue())))


def resumed_on_torch(trial):
    trial.backend = "torch"
    resumed(trial)


def pickled(trial):
    trial.manager, trial.p = pickle.loads(pickle.dumps((trial.manager, trial.p)))


def restored(trial):
    snapshot = trial.manager.snapshot()
    trial.p.sum().backward()
    trial.manager.step()
    trial.manager.zero_grad()
    trial.manager.restore(snapshot)


ROUND_TRIPS = {  # With whether kernels step afterwards, which alone keep clocks in a short form.
    "checkpoint": (resumed, True),
    "checkpoint for torch": (resumed_on_torch, False),
    "pickle": (pickled, True),
    "snapshot": (restored, True),
}
