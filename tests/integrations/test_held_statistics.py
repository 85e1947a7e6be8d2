"""Code that clears running statistics in order to recompute them leaves held ones alone."""

import copy

import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, update_bn

from optimgr import OptimizerManager
from tests.oracle import assert_same

BATCHES = (torch.randn(16, 4, 2, generator=torch.Generator().manual_seed(1)) * 2 + 3).split(8)


def held(layer):
    """The layer, with statistics of its own, before one that is not held."""
    model = nn.Sequential(layer, nn.BatchNorm1d(4))
    model(BATCHES[0])
    manager = OptimizerManager(torch.optim.SGD(model.parameters()), model)
    manager.freeze_except("1")
    return model, manager


def statistics(layer):
    return {name: buffer.clone() for name, buffer in layer.named_buffers()}


def test_update_bn_keeps_what_is_held_and_recomputes_the_rest():
    model, manager = held(nn.BatchNorm1d(4))
    before, rest = statistics(model[0]), nn.BatchNorm1d(4)
    update_bn(BATCHES, model)
    update_bn(list(map(model[0], BATCHES)), rest)
    assert_same([*map(statistics, model)], [before, statistics(rest)], exact=True)

    manager.thaw()
    update_bn(BATCHES, model)
    update_bn(BATCHES, rest)
    assert_same(statistics(model[0]), statistics(rest), exact=True)


def test_an_averaged_copy_is_not_held():
    average, stock = AveragedModel(held(nn.BatchNorm1d(4))[0]), nn.BatchNorm1d(4)
    for each in average, stock:
        update_bn(BATCHES, each)
    assert_same(statistics(average.module[0]), statistics(stock), exact=True)


def test_reset_running_stats_keeps_those_of_any_layer():
    model, _ = held(nn.InstanceNorm1d(4, affine=True, track_running_stats=True))
    before = statistics(model[0])
    model[0].reset_running_stats()
    assert_same(statistics(model[0]), before, exact=True)


@pytest.mark.parametrize(
    "write",
    [
        lambda layer: layer.reset_parameters(),
        lambda layer: layer.load_state_dict(nn.BatchNorm1d(4).state_dict()),
        lambda layer: layer.load_state_dict(nn.BatchNorm1d(4).state_dict(), assign=True),
    ],
)
def test_initialising_and_loading_still_write_them(write):
    model, _ = held(nn.BatchNorm1d(4))
    write(model[0])
    assert_same(statistics(model[0]), statistics(nn.BatchNorm1d(4)), exact=True)


def test_a_shallow_copy_is_given_buffers_of_its_own():
    model, _ = held(nn.BatchNorm1d(4))
    before, replica = statistics(model[0]), copy.copy(model[0])
    replica._buffers = dict(replica._buffers)  # As DataParallel makes one.
    for name, buffer in nn.BatchNorm1d(4).named_buffers():
        setattr(replica, name, buffer)
    assert_same(statistics(model[0]), before, exact=True)
