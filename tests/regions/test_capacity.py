"""Resizing at the cost of the change: spare rows, companions, and what they must not show."""

import copy
import io

import numpy as np
import pytest
import torch
from torch import nn, optim

from optimgr import OptimgrError, OptimizerManager, part
from tests.invariants import violations
from tests.oracle import assert_same, assert_trained_alike, make_params, train
from tests.regions.elementwise import OPTIMIZERS

KEEP = torch.tensor([0, 1, 1, 0, 1, 1, 0, 1], dtype=torch.bool)


def trained(*shapes, cls=optim.Adam, **options):
    model = nn.ParameterList(make_params(*shapes))
    manager = OptimizerManager(cls(model, lr=0.1), model, **options)
    train([(manager, model)], 2)
    return manager, model


def grow(manager, param):
    manager.grow(param, torch.ones(1, *param.shape[1:]), reserve=True)


def cut(manager, param):
    return manager.prune(param, slice(1, None), keep_order=False)


def addresses(manager, param):
    return [param.data_ptr(), *(v.data_ptr() for v in manager.state[param].values() if v.ndim)]


def test_growing_seldom_moves_and_keeps_at_most_a_quarter_spare():
    (manager, (param,)), moves = trained((100, 4)), 0
    for _ in range(300):
        before = addresses(manager, param)
        grow(manager, param)
        moves += addresses(manager, param) != before
        stats = manager.stats()
        spare = stats.reserved_bytes - stats.live_bytes
        assert spare <= (stats.live_bytes + param.nbytes) / 4 + (16 << 10)  # And an empty chunk.
    assert moves == 7  # Each by a quarter.


@pytest.mark.parametrize("change", [grow, cut])
def test_spare_rows_show_in_stats_alone_until_they_are_given_back(change):
    manager, model = trained((20_000, 8))
    change(manager, param := model[0])
    assert param.is_contiguous()
    assert (
        param.untyped_storage().nbytes()
        == copy.deepcopy(param).untyped_storage().nbytes()
        == param.nbytes
    )
    torch.save(model.state_dict(), file := io.BytesIO())
    assert file.tell() < param.nbytes + 2000
    before, address = copy.deepcopy((param, manager.state[param])), param.data_ptr()
    manager.compact()
    spare = manager.stats().reserved_bytes - manager.stats().live_bytes
    assert param.data_ptr() == address
    assert spare == (5000 * (3 * 32 + 4) if change is grow else 3 * 32)
    assert manager.compact(shrink=True).freed_bytes == spare
    assert_same((param, manager.state[param]), before, exact=True)


@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("reserve", [False, True])
@pytest.mark.parametrize(("rows", "keep_order"), [(3, True), (3, False), (0, True)])
def test_a_tensor_that_has_no_rows_left_grows_as_a_new_one(name, reserve, rows, keep_order):
    (cls, options), (param, twin) = OPTIMIZERS[name], make_params((rows, 2), (4, 2))
    manager, stock = OptimizerManager(cls([param], **options)), cls([twin], **options)
    train([(manager, [param])], 5)
    manager.freeze(param, index=...)
    manager.prune(param, [], keep_order=keep_order)
    manager.grow(param, twin.detach(), reserve=reserve)
    assert not violations(manager)
    train([(manager, [param]), (stock, [twin])], 2)
    assert_same((param, manager.state[param]), (twin, stock.state[twin]))


def test_safetensors_takes_a_tensor_with_spare_rows(tmp_path):
    safetensors = pytest.importorskip("safetensors.torch")
    manager, model = trained((8, 2), (8, 2))
    grow(manager, model[0])
    cut(manager, model[1])
    safetensors.save_model(model, tmp_path / "model")
    assert_same(safetensors.load_file(tmp_path / "model"), dict(model.state_dict()), exact=True)


ALIASES = {
    "view": lambda manager, param: param[:2],
    "detached": lambda manager, param: param.detach(),
    "array": lambda manager, param: torch.from_numpy(param.detach().numpy()),
    "state": lambda manager, param: manager.state[param]["exp_avg"],
    "view of state": lambda manager, param: manager.state[param]["exp_avg"][:2],
    "gradient": lambda manager, param: param.grad,
}


@pytest.mark.parametrize("alias", ALIASES)
@pytest.mark.parametrize("change", [grow, cut])
def test_an_alias_keeps_the_values_that_it_had(change, alias):
    manager, (param,) = trained((8, 2))
    grow(manager, param)
    param.square().sum().backward()
    held = ALIASES[alias](manager, param)
    before = held.detach().clone()
    change(manager, param)
    train([(manager, [param])], 1)
    assert torch.equal(held.detach() if held.grad_fn is None else held.data, before)


def test_memory_that_is_someone_elses_is_not_rearranged():
    array = np.arange(4.0)
    param = nn.Parameter(torch.from_numpy(array))
    cut(OptimizerManager(optim.SGD([param])), param)
    assert (array.tolist(), param.tolist()) == ([0, 1, 2, 3], [3, 1, 2])


@pytest.mark.filterwarnings("ignore:grad and param do not obey")
@pytest.mark.parametrize("kind", ["dense", "rows", "sparse", "window"])
@pytest.mark.parametrize("layout", ["plain", "channels_last", "transposed"])
def test_the_cheap_forms_equal_the_copying_ones_with_a_gradient_pending(layout, kind):
    sides = []
    for cheap in (True, False):
        (param,) = make_params((8, 2, 3, 2))
        order = torch.channels_last if layout == "channels_last" else torch.contiguous_format
        param.data = (
            param.data.mT.contiguous().mT
            if layout == "transposed"
            else param.data.to(memory_format=order)
        )
        manager = OptimizerManager(optim.NAdam([param], lr=0.1))
        train([(manager, [param])], 2)
        manager.freeze(param, index=[7])
        picked = {"dense": param, "window": part(param)[4:, 1]}.get(kind)
        (part(param)[[5, 0, 5, 7]] if picked is None else picked).square().sum().backward()
        param.grad = param.grad.to_dense().to_sparse(1) if kind == "sparse" else param.grad
        del picked
        manager.grow(param, torch.ones(2, 2, 3, 2), state_from=[0, 1], reserve=cheap)
        manager.prune(param, [8, 1, 2, 9, 4, 5, 6, 7], keep_order=not cheap)
        assert layout != "channels_last" or param.is_contiguous(memory_format=order)
        manager.step()
        train([(manager, [param])], 1)
        sides += manager, [param]
    assert_trained_alike(*sides, exact=True)


@pytest.mark.parametrize("dim", [0, 1])
def test_survivors_from_the_end_fill_the_holes(dim):
    manager, (param,) = trained((8, 8))
    before = param.detach().clone()
    moved = manager.prune(param, KEEP, dim=dim, keep_order=False)
    assert (moved.sources.tolist(), moved.destinations.tolist()) == ([5, 7], [0, 3])
    assert torch.equal(param, before.index_select(dim, torch.tensor([5, 1, 2, 7, 4])))


@pytest.mark.parametrize("cheap", [False, True])
def test_companions_are_resized_in_place_with_the_rest(cheap):
    manager, model = trained((8, 2), 8)
    model.register_buffer("visits", visits := torch.arange(8))
    radii = torch.arange(8.0)
    new = {
        "0": torch.ones(1, 2),
        model[1]: torch.ones(1),
        "visits": torch.tensor([8]),
        radii: torch.tensor([8.0]),
    }
    manager.grow(new, reserve=cheap)
    manager.prune(model, [8, 1, 2], keep_order=not cheap, companions=["visits", radii])
    assert visits.tolist() == radii.tolist() == [8, 1, 2]
    assert manager.step_counts("1").tolist() == [0, 2, 2]
    assert radii not in manager.state


@pytest.mark.parametrize(
    "dtype", [torch.bool, torch.uint32, torch.float8_e4m3fn, torch.complex128], ids=str
)
def test_a_companion_may_have_any_dtype(dtype):
    (manager, model), companion = trained(8), torch.arange(8).to(dtype)
    manager.prune(model, KEEP, keep_order=False, companions=companion)
    assert companion.tolist() == torch.tensor([5, 1, 2, 7, 4]).to(dtype).tolist()


@pytest.mark.parametrize("keep_order", [False, True])
def test_the_gradient_of_a_companion_follows_and_its_alias_does_not(keep_order):
    (manager, model), companion = trained(4), torch.arange(4.0, requires_grad=True)
    companion.square().sum().backward()
    held = companion.grad
    manager.prune(model, [2, 3], keep_order=keep_order, companions=companion)
    assert (companion.grad.tolist(), held.tolist()) == ([4, 6], [0, 2, 4, 6])


def test_running_statistics_that_are_also_companions_are_cut_once():
    layer = nn.BatchNorm1d(8)
    layer.running_mean += torch.arange(8)
    manager = OptimizerManager(optim.Adam(layer.parameters()), layer)
    manager.prune(layer, KEEP, keep_order=False, companions=layer.running_mean)
    assert layer.running_mean.tolist() == [5, 1, 2, 7, 4]
    assert layer.num_features == len(layer.running_var) == 5


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (
            lambda m, p, _: m.grow({p: torch.ones(1, 2), "1": torch.ones(1, 3)}, reserve=True),
            "must agree",
        ),
        (lambda m, p, _: m.grow({p: torch.ones(1, 2), "0": torch.ones(1, 2)}), "twice"),
        (lambda m, p, _: m.grow({"*": torch.ones(1, 2)}), "names 2 tensors"),
        (lambda m, p, _: m.grow({3: torch.ones(1, 2)}), "a tensor or its name"),
        (lambda m, p, _: m.grow(p), "must be a tensor"),
        (
            lambda m, p, other: m.grow({p: torch.ones(1, 2), other: torch.ones(1)}),
            "another manager",
        ),
        (lambda m, p, _: m.prune(p, KEEP, companions=[p * 2]), "outside any graph"),
        (lambda m, p, _: m.prune(p, [0], companions=[torch.ones(3)]), "has 3 slices"),
        (lambda m, p, _: m.prune(p, [1, 1], keep_order=False), "distinct"),
        (lambda m, p, _: m.step_counts("*"), "one parameter"),
        (lambda m, p, other: m.frozen_mask(other), "not managed"),
    ],
)
def test_a_refusal_changes_nothing(call, cause):
    (manager, model), (_alive, (other,)) = trained((8, 2), (8, 2)), trained(8)
    before = copy.deepcopy((list(model), manager.state_dict()["state"]))
    with pytest.raises(OptimgrError, match=cause):
        call(manager, model[0], other)
    assert_same((list(model), manager.state_dict()["state"]), before, exact=True)


def test_the_readers_give_copies_that_broadcast():
    manager, (param,) = trained((3, 2))
    assert manager.step_counts(param).tolist() == [[2]]
    assert manager.frozen_mask(param).tolist() == [[False]]
    manager.freeze(param, index=[1])
    train([(manager, [param])], 1)
    for _ in range(2):
        counts, mask = manager.step_counts(param), manager.frozen_mask(param)
        assert (counts.tolist(), mask.tolist()) == ([[3], [2], [3]], [[False], [True], [False]])
        counts.zero_(), mask.zero_()
    manager.freeze(param)
    assert manager.frozen_mask(param).all()
