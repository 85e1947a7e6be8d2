import pytest
import torch
from torch import nn, optim

from optimgr import OptimgrError, OptimizerManager
from tests.checkpoints.runs import Net, Run, through_file
from tests.oracle import assert_same, assert_trained_alike, make_params, train, twins_of


def altered_run():
    model = Net()
    del model.head
    model.extra, model.table = nn.Linear(2, 2, bias=False), nn.Embedding(9, 4)
    return Run(model=model)


def test_what_does_not_fit_is_named_and_nothing_changes():
    saved, run = Run().upheave().save(), altered_run()
    before = run.facts()
    with pytest.raises(OptimgrError) as refusal:
        run.manager.load_state_dict(saved["optimizer"])
    for words in ("'extra.weight'", "'head.bias'", "'table.weight' (saved with shape (6, 4)"):
        assert words in str(refusal.value)
    assert_same(run.facts(), before, exact=True)


def test_without_strict_what_fits_is_loaded():
    source, run = Run().upheave(), altered_run()
    train([(run.manager, [run.model.extra.weight, run.model.table.weight])], 1)
    before = run.facts()["state"]
    result = run.manager.load_state_dict(source.save()["optimizer"], strict=False)
    assert result.missing == ("extra.weight",)
    assert result.unexpected == ("head.weight", "head.bias")
    assert result.mismatched == ("table.weight",)
    expected = {k: v for k, v in source.facts()["state"].items() if k not in result.unexpected}
    expected |= {name: before[name] for name in (*result.missing, *result.mismatched)}
    assert_same(run.facts()["state"], expected, exact=True)


def test_weights_that_were_tied_since_the_save_are_refused():
    model = Net()
    model.neck.weight = model.body.weight
    with pytest.raises(OptimgrError, match=r"'neck.weight' \(it is tied"):
        Run(model=model).manager.load_state_dict(Run().train().manager.state_dict())


@pytest.mark.parametrize("deleted", [True, False])
def test_a_layer_that_left_the_model_is_not_missed(deleted):
    source, run = Run().train(), Run()
    source.manager.remove("neck")
    del source.model.neck
    neck = run.model.neck
    if deleted:
        del run.model.neck
    run.manager.load_state_dict(source.manager.state_dict())
    assert neck.weight not in run.manager


def test_a_layer_swapped_after_wrapping_takes_the_saved_state():
    source, run = Run().train(), Run()
    old, run.model.neck = run.model.neck, nn.Linear(4, 4)
    run.manager.load_state_dict(source.manager.state_dict())
    assert old.weight not in run.manager
    assert_same(run.facts()["state"], source.facts()["state"], exact=True)


def test_wrappers_of_the_model_do_not_matter():
    source, model = Run().upheave(), Net()
    manager = OptimizerManager(optim.AdamW(model.parameters()), nn.DataParallel(model))
    manager.load_state_dict(source.manager.state_dict())
    assert manager.is_frozen(model.norm)
    assert not model.train().norm.training


def test_given_names_match_in_any_order():
    params = make_params((2,), (2,), (2,))
    twins = twins_of(params)
    manager = OptimizerManager(optim.Adam(zip("ab", params, strict=False)))
    manager.add({"c": params[2]}, lr=0.1)
    manager.remove("a")
    train([(manager, params[1:])], 2)
    resumed = OptimizerManager(optim.Adam(zip("cba", twins[::-1], strict=True)))
    resumed.load_state_dict(through_file(manager.state_dict()))
    assert [group["param_names"] for group in resumed.param_groups] == [["b"], ["c"]]
    for param, twin in zip(params[1:], twins[1:], strict=True):
        assert_same(resumed.state[twin], manager.state[param], exact=True)


def changed_without_names():
    params = make_params((2,), (2,), (2,))
    manager = OptimizerManager(optim.Adam(params[:2]))
    manager.add(params[2], lr=0.1)
    manager.remove(params[0])
    train([(manager, params[1:])], 2)
    return manager, params[1:]


def test_generated_names_need_vouching_for_once_membership_changed():
    manager, params = changed_without_names()
    twins = twins_of(params)
    resumed = OptimizerManager(optim.Adam(twins))
    for other in (resumed, changed_without_names()[0]):
        with pytest.raises(OptimgrError, match="by_position=True"):
            other.load_state_dict(manager.state_dict())
    resumed.load_state_dict(manager.state_dict(), by_position=True)
    train([(manager, params), (resumed, twins)], 2)
    assert_trained_alike(resumed, twins, manager, params, exact=True)


def test_by_position_needs_as_many_parameters():
    saved = changed_without_names()[0].state_dict()
    with pytest.raises(OptimgrError, match="missing from it: 'param2'"):
        OptimizerManager(optim.Adam(make_params(2, 2, 2))).load_state_dict(saved, by_position=True)


def test_accelerate_can_prepare_a_manager_without_names():
    accelerate = pytest.importorskip("accelerate")
    (manager, params), (expected, twins) = changed_without_names(), changed_without_names()
    norm = nn.BatchNorm1d(2)
    manager.add(norm)
    manager.freeze(norm)
    prepared = accelerate.Accelerator(cpu=True).prepare(manager)
    train([(prepared, params), (expected, twins)], 2)
    assert_trained_alike(manager, params, expected, twins, exact=True)
    assert not norm.train().training


def test_a_held_layer_cannot_be_found_without_the_model():
    managers = [
        (norm, OptimizerManager(torch.optim.SGD(norm.parameters())))
        for norm in (nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    ]
    (norm, manager), (_, resumed) = managers
    manager.freeze(norm)
    with pytest.raises(OptimgrError, match=r"BatchNorm1d.*model="):
        resumed.load_state_dict(manager.state_dict())
