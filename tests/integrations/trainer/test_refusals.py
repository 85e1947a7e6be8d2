"""What cannot be right is refused before the first batch."""

from types import SimpleNamespace

import pytest
import torch
from accelerate import DistributedType
from transformers.trainer_pt_utils import LayerWiseDummyOptimizer

from optimgr import OptimgrError, OptimizerManager
from optimgr.transformers import OptimizerManagerCallback, _serving
from tests.integrations.trainer.harness import LOW, llama, make_trainer, planned
from tests.oracle import assert_same


@pytest.mark.parametrize(
    ("owner", "name", "value", "message"),
    [
        (lambda t: t, "is_deepspeed_enabled", True, "DeepSpeed"),
        (lambda t: t, "is_fsdp_enabled", True, "FSDP"),
        (lambda t: t.accelerator.state, "distributed_type", DistributedType.XLA, "XLA"),
        (
            lambda t: t.accelerator.state,
            "distributed_type",
            DistributedType.MEGATRON_LM,
            "Megatron",
        ),
        (lambda _: _serving, "is_sagemaker_mp_enabled", lambda: True, "SageMaker"),
        (
            lambda t: t.accelerator.state,
            "parallelism_config",
            SimpleNamespace(total_size=4, dp_replicate_size=2),
            "tensor, expert or context",
        ),
        (lambda t: t.args, "optim", "galore_adamw_layerwise", "galore_adamw_layerwise"),
        (lambda t: t.args, "optim", "adalomo", "adalomo"),
        (lambda t: t, "optimizer", LayerWiseDummyOptimizer({}), "LayerWiseDummyOptimizer"),
    ],
)
def test_a_set_up_that_cannot_be_served_is_named(owner, name, value, message, monkeypatch):
    trainer = make_trainer(llama())
    before = list(trainer.callback_handler.callbacks)
    with monkeypatch.context() as patch:
        patch.setattr(owner(trainer), name, value)
        with pytest.raises(OptimgrError, match=f"cannot serve .*{message}"):
            OptimizerManagerCallback(trainer)
    assert trainer.callback_handler.callbacks == before


def test_wrong_arguments_are_refused_by_the_constructor():
    trainer = make_trainer(llama())
    with pytest.raises(OptimgrError, match=r"transformers\.Trainer, not list"):
        OptimizerManagerCallback([{"step": 0, "freeze": LOW}])
    with pytest.raises(OptimgrError, match="Did you mean 'backend'"):
        OptimizerManagerCallback(trainer, bakend="torch")
    with pytest.raises(OptimgrError, match="'lr' must be a finite number"):
        OptimizerManagerCallback(trainer, [{"step": 0, "move": LOW, "lr": "inf"}])
    callback = OptimizerManagerCallback(trainer)
    with pytest.raises(OptimgrError, match="already has"):
        OptimizerManagerCallback(trainer)
    with pytest.raises(OptimgrError, match="no manager before"):
        _ = callback.manager


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"epoch": 9, "thaw": "model.layer.0"}, "Did you mean"),
        ({"step": 99, "thaw": LOW, "lr": True}, "'lr' must be a number"),
        ({"step": 2, "freeze": "group:late"}, "no group named 'late'"),
    ],
)
def test_a_plan_is_checked_before_the_first_batch(entry, message):
    model = llama(LOW)
    with pytest.raises(OptimgrError, match=rf"plan\[1\].*{message}"):
        planned(model, [{"epoch": 1, "thaw": LOW, "group": "late"}, entry])
    assert_same(dict(model.state_dict()), dict(llama().state_dict()), exact=True)


def test_the_check_knows_the_groups_that_decay_makes():
    plan = [{"step": 0, "thaw": LOW, "group": "late"}, {"step": 0, "freeze": "group:late.1"}]
    layer = planned(llama(LOW), plan, max_steps=1).model.model.layers[0]
    assert layer.mlp.up_proj.weight.requires_grad
    assert not layer.input_layernorm.weight.requires_grad


def test_options_for_a_manager_that_was_given_are_refused():
    model = llama()
    given = {"optimizers": (OptimizerManager(torch.optim.SGD(model.parameters()), model), None)}
    with pytest.raises(OptimgrError, match="was given a manager"):
        planned(model, (), given=given)
