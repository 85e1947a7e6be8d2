"""Compiled code that clears gradients leaves them as Python would."""

import numpy as np
import torch

from optimgr._kernels.cpu import probe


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
