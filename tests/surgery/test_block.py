"""What the block does besides tracing: groups, freezing, refusals and other optimizers."""

import copy
import gc
import threading
import weakref

import pytest
import torch
from torch import nn, optim
from torch.nn.utils import parametrizations, parametrize, prune

from optimgr import OptimgrError, OptimizerManager
from tests.invariants import violations
from tests.oracle import assert_same, assert_trained_alike, train


def network():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))


def trained(model, optimizer=None, steps=3):
    groups = [{"params": layer.parameters(), "lr": 0.01 / (i + 1)} for i, layer in enumerate(model)]
    manager = OptimizerManager(optimizer or optim.Adam(groups), model)
    train([(manager, list(model.parameters()))], steps)
    return manager


def muon_and_adamw(model):
    return [
        optim.Muon([p for p in model.parameters() if p.ndim == 2]),
        optim.AdamW([p for p in model.parameters() if p.ndim == 1]),
    ]


def state_of(manager, p):
    return copy.deepcopy(manager.state.get(p, {}))


def group_of(manager, p):
    return next(i for i, g in enumerate(manager.param_groups) if any(q is p for q in g["params"]))


def test_a_copied_block_trains_on_like_its_original_and_in_its_group():
    manager = trained(model := network())
    with manager.surgery() as changes:
        model.append(copy.deepcopy(model[1]))
        model.append(nn.Linear(4, 1, bias=False))
    assert changes.inherited == {"2.weight": 16, "2.bias": 4, "3.weight": 0}
    assert [group_of(manager, layer.weight) for layer in model] == [0, 1, 1, 0]
    originals, copies = list(model[1].parameters()), list(model[2].parameters())
    for p, twin in zip(originals, copies, strict=True):
        p.grad = torch.randn_like(p)
        twin.grad = p.grad.clone()
    manager.step()
    assert_trained_alike(manager, copies, manager, originals, exact=True)


def test_a_block_that_changes_nothing_leaves_training_as_it_was():
    (model, twin), batch = (network(), network()), torch.randn(2, 4)
    manager, control = trained(model), trained(twin)
    with manager.surgery() as changes:
        model(batch).sum().backward()
        model.double().float().zero_grad()
        assert manager.stats().tensors == len(manager.state_dict()["state"]) == 4
    assert (changes.added, changes.removed, changes.replaced) == ((), (), ())
    pairs = [(manager, list(model.parameters())), (control, list(twin.parameters()))]
    train(pairs, 2)
    assert_trained_alike(*pairs[0], *pairs[1], exact=True)


def test_a_frozen_block_and_its_held_statistics_are_copied_as_such():
    model = nn.Sequential(nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4)), nn.Linear(4, 4))
    manager = trained(model)
    manager.freeze("0")
    with manager.surgery():
        model.append(copy.deepcopy(model[0]))
        model[0][1].weight = nn.Parameter(model[0][1].weight.data.clone())
    model.train()
    assert manager.is_frozen(["0", "2"])
    assert not any([model[0][1].training, model[2][1].training, model[0][1].weight.requires_grad])
    manager.thaw("2")
    assert (model[0][1].training, model[2][1].training) == (False, True)
    assert_same(manager.state[model[2][0].weight], manager.state[model[0][0].weight], exact=True)


def test_joining_a_frozen_tensor_and_one_that_trains_freezes_a_region():
    manager = trained(model := network())
    manager.freeze("0")
    with manager.surgery():
        model[0].bias = nn.Parameter(torch.cat([model[0].bias.data[:1], model[1].bias.data[1:]]))
    assert model[0].bias.requires_grad
    assert manager.frozen_mask("0.bias").tolist() == [True, False, False, False]


def test_a_rebuilt_tensor_that_was_left_out_stays_out():
    model = network()
    manager = trained(model, optim.Adam(model[1].parameters()))
    with manager.surgery() as changes:
        model[0].weight = nn.Parameter(model[0].weight.data[:2].clone())
    assert (changes.added, manager.sync().added) == ((), ())


def test_a_warmup_goes_on_in_a_copy():
    manager = trained(model := network())
    manager.reset_state("1", warmup=4)
    train([(manager, list(model.parameters()))], 1)
    with manager.surgery():
        model.append(copy.deepcopy(model[1]))
    model[1].bias.grad, model[2].bias.grad = torch.ones(4), torch.ones(4)
    manager.step()
    assert model[1].bias.equal(model[2].bias)


@pytest.mark.parametrize(
    ("put_on", "take_off"),
    [
        (lambda m: prune.l1_unstructured(m, "weight", 0.5), lambda m: prune.remove(m, "weight")),
        (
            lambda m: parametrize.register_parametrization(m, "weight", nn.Tanh()),
            lambda m: parametrize.remove_parametrizations(m, "weight"),
        ),
        (
            parametrizations.spectral_norm,
            lambda m: parametrize.remove_parametrizations(m, "weight"),
        ),
    ],
)
def test_a_mask_or_a_parametrization_comes_and_goes(put_on, take_off):
    manager = trained(model := network())
    before = state_of(manager, model[1].weight)
    for act in put_on, take_off:
        with manager.surgery():
            act(model[1])
        (weight,) = (p for p in model[1].parameters() if p.ndim == 2)
        assert_same(manager.state[weight], before, exact=True)
        assert (group_of(manager, weight), manager.stats().tensors) == (1, 4)


def test_weight_norm_keeps_the_direction_and_what_it_computes_starts_fresh():
    manager = trained(model := network())
    before = state_of(manager, model[1].weight)
    with manager.surgery() as changes:
        parametrizations.weight_norm(model[1])
    names = [f"1.parametrizations.weight.original{i}" for i in (0, 1)]
    assert changes.inherited == dict(zip(names, (0, 16), strict=True))
    assert_same(manager.state[model.get_parameter(names[1])], before, exact=True)
    assert [group_of(manager, p) for p in model[1].parameters()] == [1, 1, 1]
    with manager.surgery() as changes:
        parametrize.remove_parametrizations(model[1], "weight")
    assert (changes.inherited, set(changes.removed)) == ({"1.weight": 0}, set(names))
    assert (state_of(manager, model[1].weight), group_of(manager, model[1].weight)) == ({}, 1)


def test_an_exception_goes_on_after_the_manager_has_caught_up():
    manager = trained(model := network())
    before = state_of(manager, model[0].bias)

    def fail():
        with manager.surgery():
            model[0].bias = nn.Parameter(model[0].bias.data[:2].clone())
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        fail()
    assert manager.state[model[0].bias]["exp_avg"].equal(before["exp_avg"][:2])
    assert violations(manager) == []


def test_steps_and_changes_are_refused_inside():
    model = network()
    manager = trained(model, optimizer := optim.Adam(model.parameters()))
    with manager.surgery():
        for call in manager.step, optimizer.step, manager.sync, manager.surgery, manager.thaw:
            with pytest.raises(OptimgrError, match="not yet caught up"):
                call()
    manager.step()


def test_another_thread_waits_for_the_end():
    manager, seen = trained(model := network()), []
    other = threading.Thread(target=lambda: seen.append(manager.sync()))
    with manager.surgery() as changes:
        other.start()
        other.join(0.1)
        model.append(copy.deepcopy(model[1]))
    other.join()
    assert (len(changes.added), seen[0].added) == (2, ())


def test_a_group_added_inside_is_followed():
    model = network()
    manager = trained(model, optimizer := optim.Adam(model.parameters()))
    with manager.surgery() as changes:
        optimizer.add_param_group({"params": (new := nn.Parameter(model[0].bias.data[:2].clone()))})
    assert (list(changes.inherited.values()), group_of(manager, new)) == ([2], 1)


def test_nothing_keeps_a_replaced_tensor_alive():
    manager = trained(model := network())
    old = weakref.ref(model[0].weight.untyped_storage())
    gc.disable()
    try:
        with manager.surgery():
            model[0].weight = nn.Parameter(model[0].weight.data[:2].clone())
        assert old() is None
    finally:
        gc.enable()


def test_lbfgs_is_refused_before_the_model_changes():
    manager = OptimizerManager(optim.LBFGS((model := network()).parameters()), model)
    with pytest.raises(OptimgrError, match="one history"), manager.surgery():
        pytest.fail("The block ran.")


def test_a_coupled_optimizer_keeps_state_only_for_whole_copies():
    model = nn.Sequential(nn.Conv2d(2, 3, 2), nn.Linear(4, 4))
    manager = trained(model, optim.Adafactor(model.parameters()))
    before = state_of(manager, model[0].weight)
    with manager.surgery() as changes:
        model.append(copy.deepcopy(model[0]).to(memory_format=torch.channels_last))
        model[1].weight = nn.Parameter(model[1].weight.data.flip(0))
        model[1].bias.data = model[1].bias.data[:2]
    assert changes.inherited == {"2.weight": 24, "2.bias": 3, "1.weight": 0, "1.bias": 0}
    assert_same(manager.state[model[2].weight], before, exact=True)
    assert state_of(manager, model[1].weight) == state_of(manager, model[1].bias) == {}


def test_among_several_a_copy_goes_to_its_sources_optimizer_and_muon_keeps_momentum():
    model = network()
    manager = trained(model, optimizers := muon_and_adamw(model))
    momentum = state_of(manager, model[1].weight)["momentum_buffer"]

    def operate():
        with manager.surgery():
            model.extend([copy.deepcopy(model[1]), nn.Linear(4, 4, bias=False)])
            model[1].weight = nn.Parameter(torch.cat([model[1].weight.data, torch.ones(1, 4)]))

    with pytest.warns(UserWarning, match=r"'3\.weight' unmanaged"):
        operate()
    assert optimizers[0].state[model[2].weight]["momentum_buffer"].equal(momentum)
    assert optimizers[1].state[model[2].bias]["step"] == 3
    grown = optimizers[0].state[model[1].weight]["momentum_buffer"]
    assert grown.equal(torch.cat([momentum, torch.zeros(1, 4)]))
    with manager.surgery(optimizer=1) as changes:
        pass
    assert (changes.added, group_of(manager, model[3].weight)) == (("3.weight",), 1)
    train([(manager, list(model.parameters()))], 1)


def test_separate_managers_each_follow_their_own():
    model = network()
    muon, adamw = (trained(model, each, 1) for each in muon_and_adamw(model))
    with adamw.surgery() as vectors, muon.surgery() as matrices:
        model.append(copy.deepcopy(model[1]))
        model[0].weight = nn.Parameter(model[0].weight.data[:2].clone())
    assert (matrices.inherited, vectors.inherited) == (
        {"2.weight": 16, "0.weight": 8},
        {"2.bias": 4},
    )


def test_sparse_adam_keeps_rows_and_starts_fresh_with_new_columns():
    table = nn.Embedding(3, 2, sparse=True)
    manager = OptimizerManager(optim.SparseAdam(table.parameters()), table)
    table(torch.tensor([0])).sum().backward()
    manager.step()
    for dim, inherited, counts in (0, 6, [2, 1, 1, 0]), (1, 0, [1, 0, 0, 0]):
        manager.zero_grad()
        with manager.surgery() as changes:
            values = table.weight.data
            table.weight.data = torch.cat([values, torch.ones_like(values.narrow(dim, 0, 1))], dim)
        table(torch.tensor([0])).sum().backward()
        manager.step()
        assert changes.inherited == {"weight": inherited}
        assert manager.step_counts("weight").flatten().tolist() == counts


def test_state_follows_a_cast_and_another_memory_format():
    model = nn.Sequential(nn.Conv2d(4, 2, 2).to(memory_format=torch.channels_last))
    before = state_of(manager := trained(model), model[0].weight)["exp_avg"]
    with manager.surgery():
        model[0].weight.data = torch.cat([model[0].weight.data[:, 2:]] * 2, 1)
        model.bfloat16()
    after = manager.state[model[0].weight]["exp_avg"]
    assert after.equal(before[:, [2, 3, 2, 3]].bfloat16())
    assert after.stride() == model[0].weight.stride()


def test_a_coupled_optimizer_starts_fresh_where_a_parameter_is_rearranged_in_place():
    model = network()
    manager = trained(model, optim.Adafactor(model.parameters()))
    before = state_of(manager, model[1].weight)
    with manager.surgery(), torch.no_grad():
        model[0].weight.copy_(model[0].weight.flip(0))
        model[1].weight[0] = model[1].weight[0].clone()
    assert state_of(manager, model[0].weight) == {}
    assert_same(manager.state[model[1].weight], before, exact=True)


@pytest.mark.filterwarnings("ignore:.*weight_norm` is deprecated")
def test_a_frozen_weight_stays_frozen_as_weight_norm_comes_and_goes():
    manager = trained(model := network())
    manager.freeze("0.weight")
    for act in nn.utils.weight_norm, nn.utils.remove_weight_norm:
        with manager.surgery():
            act(model[0], "weight")
        assert [p.requires_grad for p in model[0].parameters() if p.ndim == 2] in (
            [False] * 2,
            [False],
        )
        assert manager.is_frozen("0.weight")


def test_a_tensor_that_cannot_be_trained_does_not_cost_the_others_their_state():
    model = network()
    manager = trained(model, muon_and_adamw(model))

    def operate():
        with manager.surgery(optimizer=1):
            model[1] = copy.deepcopy(model[1])
            model[0].weight = nn.Parameter(model[0].weight.data[None])
            model.append(nn.LazyLinear(2, bias=False))

    with pytest.warns(UserWarning, match=r"'2\.weight' unmanaged"):
        operate()
    assert (manager.step_counts("1.bias"), group_of(manager, model[0].weight)) == (3, 1)
    model[2](torch.ones(4))
    assert manager.sync(optimizer=0).added == ("2.weight",)


def test_a_frozen_region_that_the_optimizer_cannot_have_is_named_with_its_remedy():
    model = network()
    (manager := trained(model, muon_and_adamw(model))).freeze("0")
    with pytest.warns(UserWarning, match=r"thaw\(\) or freeze\(\) all"), manager.surgery():
        model[1].weight = nn.Parameter(torch.cat([layer.weight.data for layer in model]))
    manager.thaw("1.weight")
    train([(manager, list(model.parameters()))], 1)
