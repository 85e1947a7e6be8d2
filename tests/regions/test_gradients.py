"""The gradient of a part can be read and differentiated like a dense one, and keeps its regions."""

import copy
import pickle

import pytest
import torch
from torch import optim

from optimgr import OptimgrError, OptimizerManager, part
from tests.oracle import assert_same, make_params, twins_of

every_part = pytest.mark.parametrize("index", [slice(1, 3), [1, 2, 1]], ids=["view", "copy"])
pytestmark = pytest.mark.filterwarnings("ignore:Using backward.. with create_graph=True")


def gradients(index):
    (p,), (q,) = make_params((4, 3)), make_params((4, 3))
    part(p)[index].square().sum().backward()
    q[index].square().sum().backward()
    return p, q


LOOKS = {
    "rows": lambda g: g.norm(dim=1),
    "finite": torch.isfinite,
    "largest": lambda g: g.abs().max(),
    "mean": torch.mean,
    "square": lambda g: g * g,
    "picked": lambda g: g[[0, 1]],
    "stacked": lambda g: torch.stack([g, g]),
    "inverse": lambda g: 1 / (g + 9),
}


@every_part
@pytest.mark.parametrize("look", LOOKS.values(), ids=LOOKS)
def test_reading_gives_what_a_dense_gradient_gives(index, look):
    p, q = gradients(index)
    assert_same(look(p.grad).to_dense(), look(q.grad))


EDITS = {
    "nan_to_num": torch.nan_to_num,
    "negated": torch.neg,
    "masked": lambda g: torch.tensor([1.0, 0.0, 2.0]) * g,
    "in place": lambda g: g.div_(torch.arange(1.0, 5.0)[:, None]),
}


@every_part
@pytest.mark.parametrize("edit", EDITS.values(), ids=EDITS)
def test_an_edit_that_keeps_zeros_keeps_the_regions(index, edit):
    p, q = gradients(index)
    p.grad, before = edit(p.grad), p.detach().clone()
    assert_same(p.grad.to_dense(), edit(q.grad))
    OptimizerManager(optim.AdamW([p], weight_decay=1)).step()
    assert (p != before).any(dim=1).tolist() == [False, True, True, False]


@pytest.mark.parametrize("write", [lambda g: g[0].zero_(), lambda g: g.fill_(1), torch.Tensor.exp_])
def test_a_write_that_would_be_lost_is_refused(write):
    with pytest.raises(OptimgrError, match="to_dense"):
        write(gradients([1])[0].grad)


@every_part
@pytest.mark.parametrize("beside", [False, True], ids=["alone", "beside the whole"])
def test_a_penalty_on_the_gradient_counts_in_full(index, beside):
    def penalised(take):
        (p,) = make_params((4, 3), dtype=torch.float64)
        loss = take(p)[index].pow(3).sum() + take(p)[2].sin().sum()
        (loss + p.square().sum() if beside else loss).backward(create_graph=True)
        first, p.grad = p.grad, None
        (first.norm() + first.to_dense().square().sum()).backward()
        return first.to_dense(), p.grad.to_dense()

    assert_same(penalised(part), penalised(lambda whole: whole))


@every_part
def test_a_step_after_create_graph_touches_only_the_regions(index):
    (p,), (before,) = make_params((4, 3)), make_params((4, 3))
    part(p)[index].square().sum().backward(create_graph=True)
    OptimizerManager(optim.AdamW([p])).step()
    assert (p != before).any(dim=1).tolist() == [False, True, True, False]


@every_part
def test_a_part_inside_vmap_is_refused_with_the_remedy(index):
    (p,) = make_params((4, 3))
    with pytest.raises(OptimgrError, match="outside"):
        torch.vmap(lambda row: part(p)[index] @ row)(torch.ones(2, 3))


@pytest.mark.parametrize(
    "index", [(1, None, slice(0, 3, 2)), (slice(1, 2), 0), (slice(2, 2),), ...]
)
def test_a_pickled_view_is_the_same_part_of_the_pickled_parameter(index):
    (p,) = make_params((4, 3))
    q, view = pickle.loads(data := pickle.dumps((p, part(p)[index])))
    assert b"optimgr._" not in data
    assert_same(view, p[index])
    view.sum().backward()
    assert (q.grad is None) == (not view.numel())


@pytest.mark.parametrize("options", [{"weight_decay": 0.1}, {"fused": True}], ids=str)
@pytest.mark.parametrize("cls", [optim.SGD, optim.Adagrad])
def test_a_sparse_gradient_that_torch_refuses_steps_its_rows(cls, options):
    (p,) = make_params((4, 3))
    (rows,), before = twins_of([p[[0, 2]].detach().requires_grad_()]), copy.deepcopy(p)
    torch.nn.functional.embedding(torch.tensor([0, 2]), p, sparse=True).square().sum().backward()
    rows.square().sum().backward()
    OptimizerManager(cls([p], **options)).step(), cls([rows], **options).step()
    assert_same(p[[0, 2]], rows)
    assert_same(p[[1, 3]], before[[1, 3]], exact=True)
