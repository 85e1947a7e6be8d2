"""Row and window steps through the manager, against a stock optimizer for every element."""

import pytest
import torch
from torch import nn

import optimgr
from tests.gpu.cases import OPTIONS, managed, params_on
from tests.oracle import assert_same, make_params

INDICES = {
    "rows": [[0, 3], [3, 1, 2], slice(1, 2), [3]],
    "windows": [(slice(0, 3), slice(1, 4)), (slice(2, 4), slice(0, 2)), ..., (2, slice(1, 5, 2))],
}


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("kind", INDICES)
@pytest.mark.parametrize("cls", OPTIONS)
def test_each_element_steps_only_when_touched(device, launches, cls, kind, dtype):
    (param,), options = params_on(device, (4, 5), dtype=dtype), {"lr": 0.02, **OPTIONS[cls][1]}
    cells = [nn.Parameter(value.clone()) for value in param.detach().cpu().flatten()]
    manager, stock = managed(cls([param], **options)), cls(cells, **options)
    for seed, index in enumerate(INDICES[kind]):
        touched = torch.arange(20).view(4, 5)[index]
        grad = make_params(touched.shape, dtype=dtype, seed=seed)[0].detach()
        optimgr.part(param)[index].backward(grad.to(device, copy=True))
        for cell, value in zip(touched.flatten().tolist(), grad.flatten(), strict=True):
            cells[cell].grad = value
        launches.clear()
        for optimizer in (manager, stock):
            optimizer.step()
            optimizer.zero_grad()
    assert [name for name, _ in launches] == ["step_spans"]
    assert_same(param.cpu().flatten(), torch.stack(cells))
    for key in stock.state[cells[-1]].keys() - {"step"}:
        planes = [stock.state[cell][key] for cell in cells]
        assert_same(manager.state[param][key].cpu().flatten(), torch.stack(planes))
