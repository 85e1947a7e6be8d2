"""Dense steps through the manager, against stock torch."""

import pytest
import torch
from torch import nn, optim

from tests.gpu.cases import OPTIONS, grouped, managed, pair, params_on
from tests.oracle import assert_same, assert_trained_alike, give_gradients, train, twins_of

HALVES = [torch.float16, torch.bfloat16]


def one_per_group(cls, *shapes):
    return [shape for shape in shapes for _ in OPTIONS[cls]]


@pytest.mark.parametrize("dtype", [torch.float32, torch.complex64])
@pytest.mark.parametrize("cls", OPTIONS)
def test_every_option_trains_as_in_torch(device, cls, dtype):
    params = params_on(device, *one_per_group(cls, (6, 4), 7), dtype=dtype)
    twins = twins_of(params)
    manager, stock = managed(grouped(cls, params)), grouped(cls, twins)
    train([(manager, params), (stock, twins)], 4)
    assert_trained_alike(manager, params, stock, twins)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("cls", [cls for cls in OPTIONS if cls is not optim.Rprop])
def test_half_precision_is_float32_arithmetic_rounded_once(device, cls, dtype):
    params = params_on(device, *one_per_group(cls, (6, 4), 7), dtype=dtype)
    twins = [nn.Parameter(param.detach().float()) for param in params]
    manager, stock = managed(grouped(cls, params)), grouped(cls, twins)
    for seed in range(3):
        give_gradients(params, twins, seed=seed)
        for optimizer in (manager, stock):
            optimizer.step()
            optimizer.zero_grad()
        for param, twin in zip(params, twins, strict=True):
            ours = {"value": param, **manager.state[param]}
            for key, exact in {"value": twin.data, **stock.state[twin]}.items():
                if exact.ndim:
                    assert_same(ours[key], exact.to(dtype))
                    exact.copy_(ours[key].detach())


@pytest.mark.parametrize("dtype", HALVES)
def test_rprop_rounds_its_options_to_half_precision_as_torch_does(device, dtype):
    (manager, params), (stock, twins) = pairs = pair(
        optim.Rprop, params_on(device, 64, dtype=dtype)
    )
    train(pairs, 6)
    assert_same(
        manager.state[params[0]]["step_size"], stock.state[twins[0]]["step_size"], exact=True
    )


@pytest.mark.parametrize("dtype", HALVES)
def test_half_precision_rounds_to_nearest(device, dtype):
    ours, theirs = pair(optim.SGD, params_on(device, 512, dtype=dtype), lr=0.25)
    train([ours, theirs], 2)
    assert_trained_alike(*ours, *theirs, exact=True)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_sizes_around_a_block_and_a_vector(device, dtype):
    block = 4096 // dtype.itemsize
    sizes = (), 3, block - 8, block, block + 1, 5, 2 * block + 8, 257
    ours, theirs = pair(optim.SGD, params_on(device, *sizes, dtype=dtype), lr=0.125, momentum=0.5)
    train([ours, theirs], 2)
    assert_trained_alike(*ours, *theirs)


@pytest.mark.parametrize("dtype", [torch.float32, *HALVES])
def test_an_address_changes_no_bit_of_the_result_and_none_beside_it(device, dtype):
    (values, grad), size = params_on(device, 264, 264, dtype=dtype), 264
    memory = torch.full((4, 2, 288), 7.0, dtype=dtype, device=device)
    params, outside = [], torch.ones_like(memory, dtype=torch.bool)
    for i, shifts in enumerate([(8, 8), (9, 8), (8, 11), (10, 13)]):
        places = [(i, row, slice(shift, shift + size)) for row, shift in enumerate(shifts)]
        params.append(nn.Parameter(memory[places[0]].copy_(values.detach())))
        params[-1].grad = memory[places[1]].copy_(grad.detach())
        outside[places[0]] = outside[places[1]] = False
    manager = managed(optim.AdamW(params, lr=0.1, eps=0.01))
    manager.step()
    manager.step()
    assert not torch.equal(params[0], values)
    for param in params[1:]:
        assert_trained_alike(manager, [param], manager, params[:1], exact=True)
    assert (memory[outside] == 7).all()


@pytest.mark.parametrize("betas", [(0.9, 0.999), (0.6, 0.61), (0.9999, 0.999999)])
@pytest.mark.parametrize("cls", [optim.Adam, optim.RAdam])
def test_bias_corrections_keep_their_digits_at_every_age(device, cls, betas):
    ages = (0, 1, 3, 5, 6, 40, 499, 500, 100_000, 10_000_000)
    ours, theirs = pair(cls, params_on(device, *[4] * len(ages)), lr=1.0, betas=betas)
    for optimizer, params in (ours, theirs):
        for param, age in zip(params, ages, strict=True):
            ones = torch.ones_like(param)
            param.grad, step = ones.clone(), torch.tensor(float(age))
            optimizer.state[param] = {"step": step, "exp_avg": ones, "exp_avg_sq": ones.clone()}
        optimizer.step()
    assert_trained_alike(*ours, *theirs)


def test_new_state_starts_as_in_torch_among_old(device):
    params, options = params_on(device, 8, 5, 8), {"lr": 0.1, "initial_accumulator_value": 0.7}
    (manager, _), (stock, twins) = pairs = pair(optim.Adagrad, params, lr_decay=0.5, **options)
    train(pairs, 2)
    del manager.state[params[1]]
    stock.state.update(optim.Adagrad(twins[1:2], **options).state)
    train(pairs, 2)
    assert_trained_alike(manager, params, stock, twins)


@pytest.mark.parametrize(
    ("cls", "on", "off"),
    [
        (optim.SGD, {"momentum": 0.9}, {"momentum": 0}),
        (optim.Adam, {"amsgrad": True}, {"amsgrad": False, "betas": (0.5, 0.5)}),
        (optim.RMSprop, {"momentum": 0.9, "centered": True}, {"momentum": 0, "centered": False}),
    ],
)
def test_changed_options_take_effect_and_leave_unused_state_alone(device, cls, on, off):
    ours, theirs = pair(cls, params_on(device, 8, 5), lr=0.1, **on)
    train([ours, theirs], 2)
    for optimizer, _ in (ours, theirs):
        optimizer.param_groups[0].update(off, lr=0.03)
    train([ours, theirs], 2, seed=2)
    assert_trained_alike(*ours, *theirs)


def test_an_infinite_value_stays_one_without_weight_decay(device):
    params = [nn.Parameter(torch.tensor([torch.inf, 1.0], device=device))]
    ours, theirs = pair(optim.Adam, params)
    train([ours, theirs], 1)
    assert_trained_alike(*ours, *theirs)


def test_a_first_step_in_inference_mode_does_not_spoil_the_next(device):
    ours, theirs = pair(optim.Adam, params_on(device, 8, 5), lr=0.1)
    give_gradients(ours[1], theirs[1], seed=0)
    theirs[0].step()
    with torch.inference_mode():
        ours[0].step()
    train([ours, theirs], 1)
    assert_trained_alike(*ours, *theirs)
