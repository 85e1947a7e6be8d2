"""`resume_from_checkpoint` ends where the uninterrupted run does, bit for bit."""

import warnings

import peft
import pytest
import torch

from optimgr import OptimizerManager
from tests.integrations.trainer.harness import (
    LOW,
    PLAN,
    STEPS,
    TABLE,
    At,
    assert_same_outcome,
    llama,
    planned,
    saving,
    stock,
)


@pytest.mark.parametrize(
    ("backend", "arguments", "steps"),
    [
        ("auto", {}, range(1, STEPS)),
        ("torch", {"gradient_accumulation_steps": 2, "per_device_train_batch_size": 2}, [4]),
        ("torch", {"restore_callback_states_from_checkpoint": True}, [5]),
    ],
)
def test_around_each_change(backend, arguments, steps):
    plan = [*PLAN, {"step": 1, "freeze": TABLE, "index": [1, 2]}]
    whole = planned(llama(LOW), plan, backend=backend, **saving(), **arguments)
    for step in steps:
        again = {"resume": f"first/checkpoint-{step}", "backend": backend}
        assert_same_outcome(planned(llama(LOW), plan, **again, **arguments), whole)


def test_the_same_trainer_goes_back_to_before_a_new_group():
    trainer = planned(llama(LOW), PLAN, **saving())
    trainer.args.save_strategy = "no"
    trainer.train(resume_from_checkpoint="first/checkpoint-1")
    assert_same_outcome(trainer, planned(llama(LOW), PLAN))


def test_a_manager_that_was_given_resumes_with_the_trainers_scheduler():
    def run(**arguments):
        model = llama()
        manager = OptimizerManager(torch.optim.AdamW(model.parameters()), model, backend="torch")
        return planned(
            model, PLAN, backend=None, given={"optimizers": (manager, None)}, **arguments
        )

    whole = run(**saving())
    assert_same_outcome(run(resume="first/checkpoint-3"), whole)


def test_a_stock_checkpoint_goes_on_under_a_plan():
    plan = [{"step": 2, "thaw": LOW, "lr": 0.004}]
    stock(llama(LOW), **saving())
    resumed = planned(llama(LOW), plan, resume="first/checkpoint-2")
    assert_same_outcome(resumed, planned(llama(LOW), plan))


def test_a_vocabulary_that_has_grown_comes_back():
    def grow(model, manager):
        manager.grow(TABLE, torch.ones(3, 8))
        model.config.vocab_size += 3

    whole = planned(llama(LOW), PLAN, At({1: grow}), **saving())
    resumed = planned(llama(LOW), PLAN, resume="first/checkpoint-3")
    assert_same_outcome(resumed, whole)
    assert resumed.model.config.vocab_size == resumed.model.lm_head.out_features == 23


def adapted():
    config = peft.LoraConfig(r=2, target_modules=["q_proj"], task_type="CAUSAL_LM")
    return peft.get_peft_model(llama(), config)


def test_an_adapter_trains_and_resumes_under_a_plan():
    def freeze(model, _):
        for name, tensor in model.named_parameters():
            tensor.requires_grad_(tensor.requires_grad and "lora_A" not in name)

    plan = [{"step": 2, "freeze": "*.lora_A"}]
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*PEFT")
        whole = planned(adapted(), plan, **saving())
    assert_same_outcome(whole, stock(adapted(), At({2: freeze})))
    assert_same_outcome(planned(adapted(), plan, resume="first/checkpoint-3"), whole)


def test_base_weights_that_train_beside_an_adapter_are_saved_too():
    plan = [{"step": 1, "thaw": "*.layers.0.mlp"}, {"step": 3, "freeze": "*.layers.0.mlp"}]
    with pytest.warns(UserWarning, match="no part of the PEFT adapter"):
        whole = planned(adapted(), plan, **saving())
    planned(adapted(), plan, resume="first/checkpoint-4", **saving("second"))
    assert_same_outcome(planned(adapted(), plan, resume="second/checkpoint-5"), whole)
