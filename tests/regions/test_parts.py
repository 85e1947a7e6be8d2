"""What `part(p)[index]` is, and what works on the gradient that it leaves."""

import copy
import ctypes
import pickle

import numpy as np
import pytest
import torch
from hypothesis import given, settings, strategies as st
from torch import nn, optim
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from optimgr import OptimgrError, OptimizerManager, part
from tests.oracle import assert_same, make_params, twins_of

S = slice
bounds = st.none() | st.integers(-5, 5)
items = st.one_of(
    st.integers(-3, 2),
    st.builds(slice, bounds, bounds, st.none() | st.integers(1, 3)),
    st.sampled_from([None, ...]),
    st.lists(st.integers(-3, 2), max_size=2),
    st.sampled_from(
        [
            torch.tensor([[0], [2]]),
            torch.tensor(1),
            torch.tensor([2, 0], dtype=torch.int32),
            torch.tensor([True, False, True]),
            torch.eye(3, 4, dtype=torch.bool),
            np.array([1, 1]),
        ]
    ),
)


@settings(max_examples=400, deadline=None, derandomize=True, database=None)
@given(st.lists(items, max_size=4).map(tuple), st.booleans())
def test_values_gradients_and_refusals_are_those_of_torchs_indexing(index, transposed):
    (p,) = make_params((3, 4, 3, 5))
    p = nn.Parameter(p.detach().transpose(0, 2)) if transposed else p
    (twin,) = twins_of([p])
    try:
        expected = twin[index]
    except (IndexError, RuntimeError):
        expected = None
    if expected is None or sum(item is ... for item in index) > 1:
        with pytest.raises(OptimgrError):
            part(p)[index]
        return
    actual = part(p)[index]
    assert_same(actual, expected, exact=True)
    weights = torch.arange(float(expected.numel())).view(expected.shape)
    actual.backward(weights), expected.backward(weights)
    assert_same(torch.zeros_like(p) if p.grad is None else p.grad.to_dense(), twin.grad, exact=True)


@pytest.mark.parametrize(
    ("index", "kind"),
    [
        (5, IndexError),
        ([0, 5], IndexError),
        (torch.tensor([-6]), IndexError),
        (torch.ones(4, dtype=torch.bool), IndexError),
        ((0, 0, 0), IndexError),
        (S(None, None, -1), ValueError),
        (torch.tensor([0.5]), TypeError),
        ("row", TypeError),
        ([[0, 1], [1, 2]], TypeError),
    ],
)
def test_a_bad_index_is_refused_everywhere_and_changes_nothing(index, kind):
    model = nn.Linear(3, 5)
    manager = OptimizerManager(optim.Adam(model.parameters()), model)
    verbs = [manager.freeze, manager.thaw, manager.reset_state, manager.restrict]
    for verb in [*verbs, manager.freeze_except]:
        with pytest.raises(kind, match="'weight'") as refusal:
            verb("weight", index=index)
        assert isinstance(refusal.value, OptimgrError)
    with pytest.raises(kind, match=r"shape \(5, 3\)"):
        part(model.weight)[index]
    assert model.bias.requires_grad
    manager.unwrap()


def test_a_sparse_gradient_out_of_range_reaches_no_kernel():
    (p,) = make_params((5, 3))
    manager = OptimizerManager(optim.Adam([p]))
    p.grad = torch.sparse_coo_tensor([[7]], torch.ones(1, 3), (5, 3), check_invariants=False)
    with pytest.raises(OptimgrError, match="outside"):
        manager.step()


@pytest.mark.parametrize("cls", [optim.Adafactor, optim.Muon, optim.LBFGS])
def test_optimizers_that_couple_elements_refuse_regions(cls):
    p, other = params = make_params((5, 3), (2, 2))
    before, manager = twins_of(params), OptimizerManager(cls(params))

    def closure():
        (loss := part(p)[1:3].sum() + other.sum()).backward()
        return loss

    for call in (
        lambda: manager.freeze(p, index=0),
        lambda: manager.restrict(p, 0),
        lambda: manager.reset_state(p, index=0),
        lambda: manager.step(closure),
        *([] if cls is optim.Muon else [lambda: manager.prune(p, [0])]),
    ):
        with pytest.raises(OptimgrError, match=cls.__name__):
            call()
    assert_same(params, before, exact=True)


def test_sparse_adam_refuses_what_is_not_whole_rows():
    (p,) = make_params((5, 3))
    with pytest.raises(OptimgrError, match="by rows"):
        OptimizerManager(optim.SparseAdam([p])).freeze(p, index=(0, 1))


@pytest.mark.parametrize("index", [S(0, 2), [0, 1]])
@pytest.mark.parametrize("change", ["grow", "prune", "data"])
def test_backward_raises_for_a_stale_part(index, change):
    (p,) = make_params((5, 3))
    manager, old = OptimizerManager(optim.Adam([p])), part(p)[index]
    if change == "grow":
        manager.grow(p, torch.ones(1, 3))
    elif change == "prune":
        manager.prune(p, [4, 3, 2, 1, 0])
    else:
        p.data = p.data.clone()
    with pytest.raises(OptimgrError, match="stale"):
        old.sum().backward()
    assert p.grad is None


def test_a_lookup_goes_stale_with_a_step():
    (p,) = make_params((5, 3))
    manager, rows = OptimizerManager(optim.Adam([p])), part(p)[[1]]
    rows.sum().backward(retain_graph=True)
    manager.step()
    with pytest.raises(OptimgrError, match="stale"):
        rows.sum().backward()


USES = {
    "slice": lambda take, p: take[1:4, 1:].sin().sum(),
    "rows": lambda take, p: take[[0, 3, 3]].mul_(2).cos().sum(),
    "whole": lambda take, p: p.square().sum(),
    "sparse": lambda take, p: nn.functional.embedding(torch.tensor([3]), p, sparse=True).sum(),
    "recomputed": lambda take, p: checkpoint(lambda: take[[2]].exp().sum(), use_reentrant=False),
}


@pytest.mark.parametrize("one_pass", [False, True])
@pytest.mark.parametrize("second", USES)
@pytest.mark.parametrize("first", ["slice", "rows", "whole", "sparse"])
def test_gradients_of_any_two_uses_add(first, second, one_pass):
    p, twin = make_params((5, 3)) + make_params((5, 3))
    for param, take in (p, part(p)), (twin, twin):
        losses = [USES[use](take, param) for use in (first, second, first)]
        for loss in [sum(losses)] if one_pass else losses:
            loss.backward()
    assert_same(p.grad.to_dense(), twin.grad.to_dense())


def overlapping_gradients():
    """Parameters with a gradient from parts and a dense one, and twins with both dense."""
    params = make_params((5, 3), (2,))
    twins = twins_of(params)
    for (p, other), take in (params, part(params[0])), (twins, twins[0]):
        (9 * take[:3].sin().sum() + take[[2, 4, 4]].square().sum() + other.sum()).backward()
        assert p.grad is not None
    return params, twins


@pytest.mark.parametrize("foreach", [None, True])
@pytest.mark.parametrize("order", [1, 2, float("inf")])
def test_torchs_clipping_by_norm(order, foreach):
    params, twins = overlapping_gradients()
    norms = [
        nn.utils.clip_grad_norm_(each, 0.5, order, foreach=foreach) for each in (params, twins)
    ]
    assert_same(*norms)
    assert_same([p.grad.to_dense() for p in params], [p.grad for p in twins])


@pytest.mark.parametrize("foreach", [None, True])
def test_torchs_clipping_by_value_sees_overlaps_added(foreach):
    params, twins = overlapping_gradients()
    for each in params, twins:
        nn.utils.clip_grad_value_(each, 2.0, foreach=foreach)
    assert_same([p.grad.to_dense() for p in params], [p.grad for p in twins])


def test_the_managers_clipping_counts_only_what_the_step_uses():
    params = window, restricted, sparse, frozen = make_params((5, 3), (4,), (6, 2), (3,))
    manager = OptimizerManager(optim.SGD(params, lr=1.0))
    manager.freeze(window, index=1)
    before = twins_of(params)
    rows = nn.functional.embedding(torch.tensor([1, 1]), sparse, sparse=True)
    (part(window)[:2].sum() + restricted.sum() + rows.sum() + frozen.sum()).backward()
    manager.restrict(restricted, S(0, 1))
    manager.freeze(frozen)
    assert_same(manager.clip_grad_norm_(0.5), torch.tensor(3 + 1 + 2 * 2.0**2).sqrt())
    manager.step()
    moved = torch.cat([(p - old).flatten() for p, old in zip(params, before, strict=True)])
    assert_same(moved.norm(), torch.tensor(0.5))


@pytest.mark.parametrize("fused", [None, True])
def test_grad_scaler_unscales_parts_and_skips_an_overflow(fused):
    params, twins = make_params((5, 3)), make_params((5, 3))
    scaled, plain = (
        OptimizerManager(optim.SGD(each, lr=0.1, fused=fused)) for each in (params, twins)
    )
    scaler = torch.amp.GradScaler("cpu", init_scale=1024.0)
    for factor in 1.0, float("inf"), 2.0:
        scaler.scale(factor * (part(params[0])[:2].sum() + part(params[0])[[1]].sum())).backward()
        scaler.step(scaled), scaler.update(), scaled.zero_grad()
        if factor < 10:
            (factor * (part(twins[0])[:2].sum() + part(twins[0])[[1]].sum())).backward()
            plain.step(), plain.zero_grad()
        assert_same(params, twins, exact=True)
    assert scaler.get_scale() == 512


@pytest.mark.parametrize("set_to_none", [True, False])
@pytest.mark.parametrize("owner", ["model", "manager", "optimizer"])
def test_zero_grad_empties_the_regions(owner, set_to_none):
    model = nn.Embedding(5, 3)
    optimizer = optim.AdamW(model.parameters(), foreach=True)
    manager, before = OptimizerManager(optimizer), model.weight.detach().clone()
    part(model.weight)[:2].sum().backward()
    {"model": model, "manager": manager, "optimizer": optimizer}[owner].zero_grad(set_to_none)
    part(model.weight)[[4]].sum().backward()
    manager.step()
    assert (model.weight != before).any(1).tolist() == [False] * 4 + [True]


def test_the_gradient_survives_copies_and_conversion():
    model = nn.Embedding(5, 3)
    part(model.weight)[[1, 1]].sum().backward()
    expected = model.weight.grad.to_dense()
    for copied in copy.deepcopy(model.weight.grad), pickle.loads(pickle.dumps(model.weight.grad)):
        assert_same(copied.mul_(2).to_dense(), 2 * expected)
    assert_same(model.double().weight.grad.to_dense(), expected.double())
    assert "3 values" in repr(model.weight.grad)


@pytest.mark.parametrize("cls", [optim.SGD, optim.Adam, optim.Adagrad])
@pytest.mark.parametrize("options", [{}, {"foreach": True}, {"fused": True}])
def test_an_unmanaged_optimizer_refuses_the_gradient(cls, options):
    (p,) = make_params((5, 3))
    part(p)[:2].sum().backward()
    with pytest.raises(OptimgrError, match="OptimizerManager"):
        cls([p], **options).step()


def test_the_wrapped_step_and_unwrap_refuse_while_regions_are_in_use():
    (p,) = make_params((5, 3))
    optimizer = optim.AdamW([p])
    manager, before = OptimizerManager(optimizer), p.detach().clone()
    part(p)[:2].sum().backward()
    with pytest.raises(OptimgrError, match="covers only a region"):
        optimizer.step()
    assert torch.equal(p, before)
    manager.step()
    for call in optimizer.step, manager.unwrap:
        with pytest.raises(OptimgrError, match="differing step counts"):
            call()
    manager.reset_state()
    manager.freeze(p, index=0)
    with pytest.raises(OptimgrError, match="frozen region"):
        manager.unwrap()
    assert manager.unwrap(force=True) is optimizer


class LargestTensor(TorchDispatchMode):
    """The most elements that any operation made anew or reduced."""

    size = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        looks_up = op.overloadpacket.__name__ in ("index", "index_select", "index_put_")
        for tensor in [result] if looks_up and not op._schema.is_mutable else [result, *args]:
            if type(tensor) in (torch.Tensor, nn.Parameter) and not op.is_view:
                self.size = max(
                    self.size, 0 if op._schema.is_mutable and looks_up else tensor.numel()
                )
        return result


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("index", [[3, 900], (S(5, 9), S(2, 6)), ([3, 900], S(1, 3))])
def test_a_step_handles_nothing_of_the_whole_size(index, backend):
    (p,) = make_params((1000, 8))
    manager = OptimizerManager(optim.Adam([p]), backend=backend)
    manager.freeze(p, index=[0])
    for _ in range(2):  # The first step makes the state.
        with LargestTensor() as largest:
            part(p)[index].sum().backward()
            manager.step()
            manager.zero_grad()
    assert 0 < largest.size < 100


def test_parts_work_inside_a_compiled_model():
    p, twin = make_params((5, 3)) + make_params((5, 3))
    loss = torch.compile(lambda rows: part(p)[rows].sin().sum(), backend="aot_eager")
    loss(torch.tensor([1, 3])).backward()
    twin[[1, 3]].sin().sum().backward()
    assert_same(p.grad.to_dense(), twin.grad)


def test_assigning_the_gradients_data_takes_effect():
    (p,) = make_params((5, 3))
    part(p)[3].sum().backward()
    p.grad.data = p.grad.data.clamp(-0.25, 0.25)
    assert p.grad.to_dense().sum() == 0.75
    with pytest.raises(OptimgrError, match="ordinary tensor"):
        p.grad.data = torch.ones(5, 3)


def test_a_reused_part_does_not_pile_up():
    (p,) = make_params((5, 3))
    window = part(p)[1:3, 1:]
    for _ in range(300):
        window.sum().backward()
    assert len(p.grad._sum.pieces) < 100
    assert p.grad.to_dense().sum() == 4 * 300


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
def test_a_copied_model_has_parts_of_its_own_parameters(duplicate):
    model = nn.Embedding(5, 3)
    model.window = part(model.weight)[:2]
    twin = duplicate(model)
    twin.window.sum().backward()
    assert model.weight.grad is None
    assert twin.weight.grad.to_dense().sum() == 6


def test_a_list_of_rows_ignores_the_default_device():
    (p,) = make_params((5, 3))
    with torch.device("meta"):
        assert torch.equal(part(p)[[1]], p[1:2])


@pytest.mark.parametrize("inner", [slice(2, 4), [2, 0, 2], (1, slice(1, 3)), 3], ids=str)
@pytest.mark.parametrize("outer", [slice(1, 7), (slice(0, 8, 2), slice(1, 4))], ids=str)
def test_a_part_of_a_view_trains_its_own_elements_alone(outer, inner):
    p, twin = (nn.Parameter(torch.arange(1.0, 41).view(8, 5)) for _ in range(2))
    manager = OptimizerManager(torch.optim.SGD([p], lr=0.25, weight_decay=1))
    part(part(p)[outer])[inner].square().sum().backward()
    manager.step()
    twin[outer][inner].square().sum().backward()
    assert torch.equal(p, torch.where(twin.grad != 0, twin - 0.25 * (twin.grad + twin), twin))


@pytest.mark.parametrize("kept_as", ["tensor", "view", "array", "from array", "nothing"])
def test_a_large_gradient_that_others_write_to_later_stays_as_it_came(kept_as):
    p, rows = nn.Parameter(torch.zeros(3000, 32)), torch.arange(2000)
    manager, kept = OptimizerManager(torch.optim.SGD([p], lr=1)), []

    def pass_on(gradient):
        new = torch.from_numpy(gradient.numpy().copy()) if kept_as == "from array" else gradient * 1
        ways = {"tensor": lambda: new, "view": lambda: new[:], "nothing": lambda: torch.ones(1)}
        kept.append(ways.get(kept_as, new.numpy)())
        return new

    (values := part(p)[rows]).register_hook(pass_on)
    (2 * values).sum().backward()
    kept[0][:] = 7
    manager.step()
    assert p[:2000].unique().tolist() == [-2]
    assert (kept[0] == 7).all()


def test_a_large_buffer_that_is_passed_to_backward_can_be_refilled_through_its_address():
    p, buffer = nn.Parameter(torch.zeros(3000, 32)), torch.ones(2000, 32)
    manager, address = OptimizerManager(torch.optim.SGD([p], lr=1)), buffer.data_ptr()
    part(p)[torch.arange(2000)].backward(buffer)
    ctypes.memset(address, 0, buffer.nbytes)
    manager.step()
    assert p[:2000].unique().tolist() == [-1]
    assert buffer.data_ptr() == address


def test_an_index_from_the_end_can_be_traced():
    p = nn.Parameter(torch.arange(5.0))
    traced = make_fx(lambda index: part(p)[index])(torch.tensor([-1]))
    assert traced(torch.tensor([-2])).tolist() == [3]


@torch.inference_mode()
def test_a_slice_of_an_inference_tensor_can_be_swapped():
    view, other = part(nn.Parameter(torch.ones(5)))[1:3], torch.zeros(2)
    torch.utils.swap_tensors(view, other)
    assert (view.tolist(), other.tolist()) == ([0, 0], [1, 1])
