"""Ways to train a table. Each prepares its inputs, and returns what gives it a gradient."""

import torch
from torch import nn

from optimgr import part


def _rows(param):
    return torch.tensor([1, 3, 1, -2], device=param.device) % len(param)


def _mask(param):
    return torch.arange(len(param), device=param.device) % 3 == 1


def dense(manager, param):
    return lambda step: param.sin()


def dense_after_grow(manager, param):
    param.sum().backward()
    manager.step(only=param)
    manager.zero_grad()
    manager.grow(param, torch.ones_like(param[:2]))
    return dense(manager, param)


def frozen_rows(manager, param):
    manager.freeze(param, index=_mask(param))
    return dense(manager, param)


def rows_by_part(manager, param):
    rows = _rows(param)
    return lambda step: part(param)[rows - step].sin()


def rows_from_the_host(manager, param):
    return lambda step: part(param)[[step, 2, 2]].sin()


def rows_in_a_window(manager, param):
    rows = _rows(param)
    return lambda step: part(param)[rows - step, 1:3].sin() + part(param)[2, rows % 4].sum()


def rows_beside_all(manager, param):
    rows = _rows(param)
    return lambda step: part(param)[rows].sin() * param.mean() + part(param)[:4]


def sparse_gradient(manager, param):
    rows = _rows(param)
    return lambda step: nn.functional.embedding(rows // (step + 1), param, sparse=True).sin()


def sparse_gradient_and_part(manager, param):
    sparse = sparse_gradient(manager, param)
    return lambda step: sparse(step) * part(param)[step : step + 1]


def frozen_rows_by_part(manager, param):
    frozen_rows(manager, param)
    return rows_by_part(manager, param)


def moving_window(manager, param):
    return lambda step: part(param)[step : step + 2, 1:3].sin()


def overlapping_windows(manager, param):
    return lambda step: part(param)[step : step + 2, 1:3].sin() * part(param)[1:3, 0:2]


def _restricted(index_of, touch):
    def prepare(manager, param):
        index, forward = index_of(param), touch(manager, param)

        def iterate(step):
            manager.restrict(param, index.roll(step))
            return forward(step)

        return iterate

    return prepare


ITERATIONS = {
    **{
        each.__name__: each
        for each in (
            dense,
            dense_after_grow,
            frozen_rows,
            rows_by_part,
            rows_from_the_host,
            rows_in_a_window,
            rows_beside_all,
            sparse_gradient,
            sparse_gradient_and_part,
            frozen_rows_by_part,
            moving_window,
            overlapping_windows,
        )
    },
    "restrict_by_mask": _restricted(_mask, dense),
    "restrict_by_host_mask": _restricted(lambda param: _mask(param).cpu(), dense),
    "restrict_by_rows": _restricted(_rows, dense),
    "restrict_a_part": _restricted(_rows, rows_by_part),
    "restrict_a_sparse_gradient": _restricted(_mask, sparse_gradient),
}
