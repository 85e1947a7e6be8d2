"""Several optimizers under one manager, against stepping them one after the other."""

import copy
import gc
import pickle

import pytest
import torch
from torch import nn, optim
from torch.optim.lr_scheduler import CosineAnnealingLR, LambdaLR, StepLR

from optimgr import OptimgrError, OptimizerManager, part
from tests.invariants import violations
from tests.oracle import assert_same, give_gradients


class Both:
    """Muon for the matrices and AdamW for the rest, by hand or under one manager."""

    def __init__(self, managed=True, *, named=False, **options):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 4), nn.LayerNorm(4), nn.Linear(4, 2))
        params = list(self.model.parameters())
        self.muon = optim.Muon([p for p in params if p.ndim == 2], lr=0.02)
        self.adamw = optim.AdamW([p for p in params if p.ndim == 1], lr=0.01)
        self.steppers = [self.muon, self.adamw]
        self.given = {"muon": self.muon, "adamw": self.adamw} if named else self.steppers
        if managed:
            self.manager = OptimizerManager(self.given, self.model, backend="torch", **options)
            self.steppers = [self.manager]

    def train(self, steps=2, schedulers=()):
        for seed in range(steps):
            give_gradients(list(self.model.parameters()), seed=seed)
            for each in *self.steppers, *schedulers:
                each.step()
            for each in self.steppers:
                each.zero_grad()
        return self

    def contents(self):
        states = self.muon.state, self.adamw.state
        return [(p, [state.get(p, {}) for state in states]) for p in self.model.parameters()]

    def owner_of(self, p):
        has = (
            any(p is q for g in o.param_groups for q in g["params"])
            for o in (self.muon, self.adamw)
        )
        return [name for name, it in zip(("muon", "adamw"), has, strict=True) if it]


def assert_alike(ours, stock):
    assert_same(ours.train().contents(), stock.train().contents(), exact=True)
    assert violations(ours.manager) == []


@pytest.mark.parametrize("track_grads", [False, True])
@pytest.mark.parametrize("named", [False, True])
def test_wrapping_is_bit_equal_and_unwrap_returns_what_was_given(named, track_grads):
    assert_alike(ours := Both(named=named, track_grads=track_grads), Both(False))
    manager, bias = ours.manager, ours.model[0].bias
    assert list(map(id, manager.param_groups)) == [
        id(group) for group in (*ours.muon.param_groups, *ours.adamw.param_groups)
    ]
    assert manager.state[bias] is ours.adamw.state[bias]
    assert len(manager.state) == manager.stats().tensors == 6
    assert "Muon" in manager.summary()
    assert manager.unwrap() is ours.given


def test_a_closure_and_the_hooks_run_once():
    ours, stock, calls = Both(), Both(False), []
    ours.manager.register_step_pre_hook(lambda *_: calls.append("pre"))
    ours.manager.register_step_post_hook(lambda *_: calls.append("post"))

    def closure():
        calls.append("closure")
        give_gradients(list(ours.model.parameters()), seed=0)
        return 7

    assert (ours.manager.step(closure), calls) == (7, ["pre", "closure", "post"])
    assert_same(ours.contents(), stock.train(1).contents(), exact=True)


def test_clipping_has_one_norm():
    ours, stock = Both(), Both(False)
    give_gradients(*(list(each.model.parameters()) for each in (ours, stock)), seed=0)
    assert_same(
        ours.manager.clip_grad_norm_(0.1), nn.utils.clip_grad_norm_(stock.model.parameters(), 0.1)
    )
    assert_same(*([p.grad for p in each.model.parameters()] for each in (ours, stock)))


def test_a_scaler_unscales_all_and_skips_all():
    ours, stock, scaler = Both(), Both(False), torch.amp.GradScaler("cpu", init_scale=4.0)
    for poison in torch.inf, 0:
        scaler.scale(ours.model(torch.eye(4)).sum()).backward()
        ours.model[2].bias.grad += poison
        scaler.step(ours.manager)
        scaler.update()
        ours.manager.zero_grad()
    stock.model(torch.eye(4)).sum().backward()
    for each in stock.steppers:
        each.step()
    assert_same(ours.contents(), stock.contents(), exact=True)


def test_a_refused_step_steps_none():
    ours = Both().train()
    before = copy.deepcopy(ours.contents())
    ours.model[0].weight.grad = torch.ones(4, 4)
    ours.model[0].bias.grad = torch.ones(4)
    ours.model[0].bias.grad.data = torch.ones(3)
    with pytest.raises(OptimgrError, match=r"0\.bias"):
        ours.manager.step()
    assert_same(ours.contents(), before, exact=True)


def test_verbs_on_a_layer_reach_both():
    ours, stock = Both().train(), Both(False).train()
    ours.manager.freeze("0")
    stock.model[0].requires_grad_(False)
    assert_alike(ours, stock)
    ours.manager.thaw("0")
    ours.manager.reset_state("2")
    stock.model[0].requires_grad_(True)
    del stock.muon.state[stock.model[2].weight], stock.adamw.state[stock.model[2].bias]
    assert_alike(ours, stock)
    snapshot = ours.manager.snapshot()
    ours.train().manager.restore(snapshot)
    ours.manager.compact()
    assert_alike(ours, stock)
    ours.manager.remove("2")
    assert [ours.owner_of(p) for p in ours.model[2].parameters()] == [[], []]


@pytest.mark.parametrize("verb", ["replace", "sync"])
def test_a_new_layer_takes_the_places_of_the_old(verb):
    ours = Both().train()
    old, ours.model[2] = ours.model[2], nn.Linear(4, 3)
    ours.manager.replace(old, ours.model[2]) if verb == "replace" else ours.manager.sync()
    assert [ours.owner_of(p) for p in ours.model[2].parameters()] == [["muon"], ["adamw"]]


def test_resizing_a_layer_keeps_muons_momentum_and_adams_clocks():
    ours = Both().train()
    weight, bias = ours.model[2].parameters()
    momentum = ours.muon.state[weight]["momentum_buffer"].clone()
    ours.manager.grow({weight: torch.ones(1, 4), bias: torch.ones(1)})
    ours.manager.prune("2", [2, 1])
    assert ours.muon.state[weight]["momentum_buffer"].equal(
        torch.stack([torch.zeros(4), momentum[1]])
    )
    assert ours.train(1).manager.step_counts(bias).tolist() == [1, 3]


def test_regions_work_where_the_optimizer_has_them():
    ours = Both()
    bias = ours.model[0].bias
    before = bias.detach().clone()
    ours.manager.freeze(bias, index=[0])
    (part(bias)[:3].sum() + ours.model[0].weight.sum()).backward()
    ours.manager.step()
    assert (bias != before).tolist() == [False, True, True, False]
    with pytest.raises(OptimgrError, match="Muon couples"):
        ours.manager.freeze("0", index=[1])
    assert ours.manager.frozen_mask(bias).tolist() == [True, False, False, False]


def test_a_newcomer_needs_an_optimizer_or_a_group_that_exists():
    ours = Both(named=True)
    manager, layer = ours.manager, nn.Linear(2, 2)
    ours.model.extend([layer, nn.LayerNorm(2)])
    for call in manager.add, manager.thaw:
        with pytest.raises(OptimgrError, match="ambiguous"):
            call(layer)
    with pytest.raises(OptimgrError, match="only matrices"):
        manager.add(layer, optimizer="muon")
    with pytest.raises(OptimgrError, match="Did you mean 'adamw'"):
        manager.add(layer, optimizer="adam")
    with pytest.warns(UserWarning, match="unmanaged"):
        assert manager.sync().added == ()
    manager.add(layer.weight, optimizer="muon", group="late", lr=0.1)
    manager.thaw(layer.bias, optimizer=1, group="biases")
    manager.add("4.bias", group="biases")
    assert manager.sync(optimizer="adamw").added == ("4.weight",)
    assert [ours.owner_of(p) for p in ours.model[3:].parameters()] == [["muon"]] + [["adamw"]] * 3


def test_moving_to_another_optimizer_starts_fresh():
    ours, stock = Both().train(), Both(False).train()
    ours.manager.move("2.weight", optimizer=1)
    del stock.muon.state[weight := stock.muon.param_groups[0]["params"].pop()]
    stock.adamw.add_param_group({"params": [weight]})
    assert_alike(ours, stock)


def test_a_parameter_in_two_optimizers_is_refused_and_they_stay_free():
    stock = Both(False)
    stock.adamw.add_param_group({"params": [stock.model[0].weight]})
    with pytest.raises(OptimgrError, match="stepped twice"):
        OptimizerManager(stock.steppers, stock.model)
    assert OptimizerManager(stock.muon).unwrap() is stock.muon


def late_group(both):
    both.model.append(nn.Linear(2, 2, bias=False))
    nn.init.ones_(both.model[3].weight)
    return {"params": [both.model[3].weight], "lr": 0.04}


@pytest.mark.parametrize("on", ["manager", "each"])
@pytest.mark.parametrize(
    "make",
    [
        lambda o: CosineAnnealingLR(o, 9),
        lambda o: LambdaLR(o, lambda k: 0.9**k),
        lambda o: StepLR(o, 2),
    ],
)
def test_schedulers_follow_a_group_in_the_middle_also_through_a_resume(make, on):
    def start():
        ours = Both()
        targets = [ours.manager] if on == "manager" else [ours.muon, ours.adamw]
        for scheduler in (schedulers := list(map(make, targets))):
            ours.manager.attach(scheduler)
        return ours, schedulers, late_group(ours)

    (ours, schedulers, late), stock = start(), Both(False)
    stock.muon.add_param_group(late_group(stock))
    theirs = list(map(make, stock.steppers))
    ours.train(3, schedulers).manager.add(late["params"], optimizer=0, lr=0.04)
    saved = [each.state_dict() for each in (ours.manager, *schedulers)]
    resumed, again, _ = start()
    for each, state in zip((resumed.manager, *again), saved, strict=True):
        each.load_state_dict(state)
    stock.train(6, theirs)
    for run in ours.train(3, schedulers), resumed.train(3, again):
        rates = [group["lr"] for group in run.manager.param_groups]
        assert rates == pytest.approx([g["lr"] for o in stock.steppers for g in o.param_groups])


@pytest.mark.parametrize("named", [False, True])
def test_one_checkpoint_resumes_all(named, tmp_path):
    ours, resumed = Both(named=named).train(), Both(named=named)
    ours.manager.move("2.weight", optimizer=1, lr=0.5)
    ours.manager.freeze("1")
    ours.manager.freeze("0.bias", index=[0])
    torch.save(ours.train().manager.state_dict(), tmp_path / "saved.pt")
    resumed.model.load_state_dict(ours.model.state_dict())
    resumed.manager.load_state_dict(torch.load(tmp_path / "saved.pt", weights_only=True))
    assert_alike(resumed, ours)


def test_the_optimizers_separate_checkpoints_load_too():
    ours, stock = Both(), Both(False).train()
    ours.model.load_state_dict(stock.model.state_dict())
    with pytest.raises(OptimgrError, match="a checkpoint for each"):
        ours.manager.load_state_dict(stock.adamw.state_dict())
    ours.manager.load_state_dict([each.state_dict() for each in stock.steppers])
    assert_alike(ours, stock)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda run: pickle.loads(pickle.dumps(run))])
def test_a_copy_trains_on_alike(duplicate):
    (ours := Both(named=True).train()).manager.freeze("0.bias", index=[0])
    assert_alike(duplicate(ours), ours)


def separately(both):
    return [OptimizerManager(each, both.model, backend="torch") for each in both.steppers]


def test_separate_managers_leave_each_others_tensors_alone_and_warn_once():
    both = Both(False)
    muon, adamw = separately(both)
    with pytest.warns(UserWarning, match="another manager") as warned:
        [adamw.freeze_except("0"), adamw.thaw("2"), muon.sync(), adamw.sync()]
    assert len(warned) == 1
    old, both.model[2] = both.model[2], nn.Linear(4, 5)
    adamw.replace(old, both.model[2])
    assert muon.sync().replaced == ("2.weight",)
    both.model.append(nn.Linear(5, 5))
    assert (muon.sync().added, adamw.sync().added) == (("3.weight",), ("3.bias",))
    assert all(both.owner_of(p) == [("adamw", "muon")[p.ndim - 1]] for p in both.model.parameters())


def test_a_target_that_is_wholly_another_managers_is_taken_in():
    both = Both(False)
    _muon, adamw = separately(both)
    adamw.thaw("0.weight")
    assert both.owner_of(both.model[0].weight) == ["muon", "adamw"]


def test_a_manager_that_is_garbage_has_no_claim():
    both = Both(False)
    muon, adamw = separately(both)
    muon.cycle = muon
    gc.disable()
    try:
        del muon, both.muon, both.steppers, both.given
        adamw.thaw("0")
    finally:
        gc.enable()
    assert "0.weight" in adamw


class TwoHalves(optim.SGD):
    """Like SAM, it needs the closure, and leaves the gradient of another point behind."""

    def first_step(self, by):
        for p in self.param_groups[0]["params"]:
            p.data += by

    def step(self, closure):
        self.first_step(0.5)
        closure()
        self.first_step(-0.5)
        super().step()


@pytest.mark.parametrize(
    "kinds", [(optim.SGD, TwoHalves), (TwoHalves, optim.SGD), (TwoHalves,) * 2]
)
def test_one_that_needs_the_closure_gets_it_in_its_turn(kinds):
    outcomes = []
    for managed in True, False:
        params = [nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))]
        steppers = [kind([p], lr=0.1) for kind, p in zip(kinds, params, strict=True)]

        def closure(params=params):
            params[0].grad = params[1].grad = None
            with torch.enable_grad():
                (params[0] * params[1]).square().sum().backward()

        for each in [OptimizerManager(steppers, backend="torch")] if managed else steppers:
            each.step(closure)
        outcomes.append(params)
    assert_same(*outcomes, exact=True)
