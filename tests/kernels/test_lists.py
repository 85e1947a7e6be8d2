"""Compiled code that edits Python lists and tensors leaves them as Python would."""

import sys

import numpy as np
import pytest
import torch

from optimgr._kernels.cpu import probe


@pytest.mark.parametrize("indices", [[], [0], [9], [0, 9], [3, 4, 5], [0, 2, 8, 9], [*range(10)]])
def test_deleting_keeps_the_order_and_every_reference_count(indices):
    everything = [object() for _ in range(10)]
    alone = list(map(sys.getrefcount, everything))
    items = list(everything)
    probe.delete(items, indices)
    assert items == [item for i, item in enumerate(everything) if i not in indices]
    counts = list(map(sys.getrefcount, everything))
    assert counts == [count + (i not in indices) for i, count in enumerate(alone)]


def with_gradients(tensors):
    for tensor in tensors:
        tensor.grad = torch.ones(2)
    return tensors


def test_clearing_reaches_only_the_given_slots():
    tensors = with_gradients([torch.zeros(2) for _ in range(300)])
    assert probe.clear(tensors, np.arange(0, 300, 3))
    assert [tensor.grad is None for tensor in tensors] == [i % 3 == 0 for i in range(300)]


def test_an_error_while_clearing_is_left_for_python_to_raise():
    class Stubborn(torch.Tensor):
        grad = property(lambda _: None)

    assert not probe.clear([torch.zeros(2).as_subclass(Stubborn)], np.zeros(1, np.int64))
