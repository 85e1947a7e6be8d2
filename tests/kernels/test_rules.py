"""The CPU kernels against stock torch: every option, dtype and dense layout."""

import itertools

import pytest
import torch
from torch import nn, optim

from optimgr import OptimizerManager
from optimgr._optimizers import known
from tests.operations.support import threads
from tests.oracle import (
    TOLERANCES,
    assert_same,
    assert_trained_alike,
    give_gradients,
    make_params,
    train,
    twins_of,
)
from tests.regions.elementwise import SCALARS

COMMON = {"lr": 0.01, "weight_decay": 0.1, "maximize": True}
ADAM = {**COMMON, "betas": (0.8, 0.7), "eps": 0.01, "amsgrad": True}
RMSPROP = {**COMMON, "alpha": 0.9, "eps": 0.01}
ADAGRAD = {**COMMON, "lr": 0.02, "lr_decay": 0.1, "initial_accumulator_value": 0.5, "eps": 0.01}
MOMENTS = {**COMMON, "betas": (0.8, 0.7), "eps": 0.01}
NADAM = {**MOMENTS, "momentum_decay": 0.5}
RPROP = {"lr": 0.02, "etas": (0.3, 1.7), "step_sizes": (0.004, 0.05), "maximize": True}

# Every option differs from its default, and matters.
FULL = {
    "SGD": (optim.SGD, {**COMMON, "momentum": 0.8, "dampening": 0.3}),
    "SGD nesterov": (optim.SGD, {**COMMON, "momentum": 0.8, "nesterov": True}),
    "Adam": (optim.Adam, ADAM),
    "Adam decoupled": (optim.Adam, {**ADAM, "decoupled_weight_decay": True}),
    "AdamW": (optim.AdamW, ADAM),
    "Adagrad": (optim.Adagrad, ADAGRAD),
    "RMSprop": (optim.RMSprop, {**RMSPROP, "lr": 0.002, "momentum": 0.5, "centered": True}),
    "Adamax": (optim.Adamax, MOMENTS),
    "NAdam": (optim.NAdam, NADAM),
    "NAdam decoupled": (optim.NAdam, {**NADAM, "decoupled_weight_decay": True}),
    "RAdam": (optim.RAdam, {**MOMENTS, "betas": (0.8, 0.9)}),
    "RAdam decoupled": (
        optim.RAdam,
        {**MOMENTS, "betas": (0.8, 0.9), "decoupled_weight_decay": True},
    ),
    "Adadelta": (optim.Adadelta, {**COMMON, "lr": 0.5, "rho": 0.7, "eps": 0.01}),
    "ASGD": (optim.ASGD, {**COMMON, "lr": 0.05, "lambd": 0.3, "alpha": 0.5, "t0": 3}),
    "Rprop": (optim.Rprop, RPROP),
}
CASES = {
    **FULL,
    "SGD plain": (optim.SGD, {}),
    "Adam plain": (optim.Adam, {}),
    "Adam without memory": (optim.Adam, {"betas": (0.0, 0.0)}),
    "Adagrad plain": (optim.Adagrad, {}),
    "Adamax plain": (optim.Adamax, {}),
    "NAdam plain": (optim.NAdam, {}),
    "RAdam plain": (optim.RAdam, {}),
    "Adadelta plain": (optim.Adadelta, {}),
    "ASGD plain": (optim.ASGD, {}),
    "Rprop plain": (optim.Rprop, {}),
    "RMSprop plain": (optim.RMSprop, {"lr": 0.001}),
    "RMSprop momentum": (optim.RMSprop, {"lr": 0.001, "momentum": 0.5}),
    "RMSprop centered": (optim.RMSprop, {"lr": 0.001, "centered": True}),
}
full_cases = pytest.mark.parametrize(("cls", "options"), FULL.values(), ids=FULL)

pytestmark = pytest.mark.usefixtures("_kernels_only")
# Sizes around vector widths, some packed and one not, with enough in all for several threads.
SHAPES = [(1,), (7,), (4, 4), (33,), (3, 5, 17), (9001,), (150_001,), (2,)]
STEPS = 12


def run(optimizer, params, steps=STEPS, thread_count=1):
    """Gradients shrink, which is when `amsgrad` matters. Parameters skip steps, so ages differ."""
    generator = torch.Generator().manual_seed(1)
    for step in range(steps):
        for i, param in enumerate(params):
            # Away from zero, where rounding could flip the sign of a normalised update.
            shape = (*param.shape, 2) if param.is_complex() else param.shape
            grad = torch.rand(shape, dtype=param.dtype.to_real(), generator=generator) * 2 - 1
            grad = (grad + grad.sign()) * 0.95**step
            grad = torch.view_as_complex(grad) if param.is_complex() else grad
            param.grad = None if (step + i) % 5 == 4 else torch.empty_like(param).copy_(grad)
        with threads(thread_count):
            optimizer.step()
            assert torch.get_num_threads() == thread_count
    return optimizer


def compare(cls, options, params):
    """Train through the kernels alone and compare with stock. Returns each one's states."""
    twins = twins_of(params)
    stock = run(cls(twins, **options), twins)
    manager = OptimizerManager(cls(params, **options), backend="numba")
    assert_trained_alike(run(manager, params, thread_count=2), params, stock, twins)
    return [manager.state[p] for p in params], [stock.state[p] for p in twins]


@pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float64, torch.complex64, torch.complex128], ids=str
)
@pytest.mark.parametrize(("cls", "options"), CASES.values(), ids=CASES)
def test_values_and_state_are_stock(cls, options, dtype):
    compare(cls, options, make_params(*SHAPES, dtype=dtype))


@pytest.mark.parametrize(("cls", "options"), CASES.values(), ids=CASES)
def test_bfloat16_is_stepped_in_float32_and_rounded_once(cls, options):
    """Stock in bfloat16 rounds after each operation, and strays further than the tolerance."""
    params = make_params(*SHAPES, dtype=torch.bfloat16)
    twins = [nn.Parameter(p.detach().float()) for p in params]
    manager, stock = OptimizerManager(cls(params, **options)), cls(twins, **options)
    for step in range(8):
        give_gradients(params, seed=step)
        for p, twin in zip(params, twins, strict=True):
            twin.grad = p.grad.float()
        with threads(2):
            manager.step()
        stock.step(), manager.zero_grad()
        for p, twin in zip(params, twins, strict=True):
            ours, theirs = ({"": t.data, **o.state[t]} for o, t in ((manager, p), (stock, twin)))
            assert ours.keys() == theirs.keys()
            for key, value in ours.items():
                assert value.dtype is (torch.float32 if key in SCALARS else torch.bfloat16)
                assert_same(value, theirs[key].to(value.dtype))
                if cls is not optim.Rprop:  # It rounds its `etas` too, as torch does.
                    error = (value - theirs[key]).abs() - TOLERANCES[torch.float32][1]
                    assert (
                        error <= theirs[key].abs() * (2**-8 + TOLERANCES[torch.float32][0])
                    ).all()
                theirs[key].copy_(value)


def test_the_step_sizes_of_rprop_in_bfloat16_are_stock_bit_for_bit():
    twins = twins_of(params := make_params(*SHAPES[:-2], dtype=torch.bfloat16))
    manager = run(OptimizerManager(optim.Rprop(params)), params)
    stock = run(optim.Rprop(twins), twins)
    assert_same([manager.state[p] for p in params], [stock.state[p] for p in twins], exact=True)


@pytest.mark.parametrize("cls", [optim.NAdam, optim.ASGD, optim.Rprop])
@pytest.mark.parametrize("default", [torch.float32, torch.float64], ids=str)
def test_scalars_and_first_rates_follow_a_changing_rate_through_every_form(cls, default):
    """They are packed, looked at, saved and loaded, in the dtype that torch gives them."""
    params = make_params((3,), (150_001,), (5,), (2, 2), dtype=torch.float64)
    twins = twins_of(params)
    torch.set_default_dtype(default)
    try:
        manager, stock = OptimizerManager(cls(params)), cls(twins)
        for step in range(9):
            manager.param_groups[0]["lr"] = stock.param_groups[0]["lr"] = 0.1 * 0.8**step
            train([(manager, params[: step + 1]), (stock, twins[: step + 1])], 1, seed=step)
            if step == 2:
                assert_trained_alike(manager, params, stock, twins)
                manager.compact()
            elif step in (4, 6):
                manager.load_state_dict(manager.state_dict())
        assert_trained_alike(manager, params, stock, twins)
    finally:
        torch.set_default_dtype(torch.float32)


@full_cases
def test_a_kernel_that_ignored_any_one_option_would_fail(cls, options):
    def values(options):
        params = make_params(*SHAPES[:-2])
        stock = run(cls(params, **options), params)
        return params, [stock.state[p].get("ax", 0) for p in params]  # All that `t0` changes.

    expected, defaults = values(options), cls(make_params((1,))).defaults
    changes = [{key: defaults[key]} for key in options]
    for key in options.keys() & {"betas", "etas", "step_sizes"}:
        (first, second), usual = options[key], defaults[key]
        changes += [{key: (usual[0], second)}, {key: (first, usual[1])}]
    for change in changes:
        if change == {"momentum": 0}:
            change |= {"nesterov": False} if "nesterov" in options else {}
        with pytest.raises(AssertionError, match="not close"):
            assert_same(values(options | change), expected)


@full_cases
def test_every_dense_layout_is_stepped_by_a_kernel(cls, options):
    def laid_out(shape, order):
        (param,) = make_params(shape)
        return nn.Parameter(torch.empty_permuted(shape, order).copy_(param.detach()))

    params = [laid_out((2, 3, 5), order) for order in itertools.permutations(range(3))]
    params += [
        laid_out((40, 50, 9, 9), (0, 2, 3, 1)),
        laid_out((4, 3, 1, 1), (0, 2, 3, 1)),
        laid_out((2, 3, 2, 4, 2), (0, 2, 3, 4, 1)),
        laid_out((2,) * 8, (7, 0, 1, 2, 3, 4, 6, 5)),
        nn.Parameter(torch.linspace(-1, 1, 50)[3:40]),
    ]
    ours, theirs = (
        [value.squeeze().stride() for entry in entries for value in entry.values()]
        for entries in compare(cls, options, params)
    )
    assert ours == theirs


@full_cases
def test_unlike_groups_and_dtypes_share_a_step(cls, options):
    def make(params):
        # Stock Adagrad reads its initial accumulator from the defaults, whatever the group says.
        shared = {key: value for key, value in options.items() if key.startswith("initial")}
        return cls([{"params": params[::2], **options}, {"params": params[1::2]}], **shared)

    params = make_params(*SHAPES[:-2]) + make_params((5,), (6,), dtype=torch.float64)
    twins = twins_of(params)
    manager, stock = run(OptimizerManager(make(params)), params), run(make(twins), twins)
    assert_trained_alike(manager, params, stock, twins)


@full_cases
def test_results_do_not_depend_on_the_number_of_threads(cls, options):
    results = []
    for count in (1, 2, 5):
        params = make_params(*SHAPES)
        manager = run(OptimizerManager(cls(params, **options)), params, 4, count)
        results.append([params, [manager.state[p] for p in params]])
    assert_same(results[1:], results[:1] * 2, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
def test_every_remainder_of_a_vector_is_stepped_once(dtype):
    compare(optim.AdamW, {}, make_params(*[(size,) for size in range(1, 50)], dtype=dtype))


def test_a_step_writes_nothing_beside_a_parameter():
    memory = torch.zeros(70_100)
    params = [nn.Parameter(memory[1:34]), nn.Parameter(memory[35:70_036])]
    run(OptimizerManager(optim.AdamW(params)), params, 1)
    assert memory.count_nonzero() == sum(p.count_nonzero() for p in params) == 70_034


def test_no_two_kernels_have_one_record_since_it_selects_the_arithmetic():
    kernels = {rule.kernel for rule in known._RULES.values()} - {None}
    assert len({kernel.record for kernel in kernels}) == len(kernels) == 11


def test_no_record_extends_another_since_numba_would_take_it_for_that_one():
    kernels = {rule.kernel for rule in known._RULES.values()} - {None}
    for one, other in itertools.permutations(kernels, 2):
        assert not one.record.fields.items() <= other.record.fields.items()
