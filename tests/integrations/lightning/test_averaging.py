"""Weight averaging, which swaps the scheduler part-way and clears running statistics."""

import pytest
import torch
from lightning.pytorch.callbacks import LambdaCallback, StochasticWeightAveraging, WeightAveraging

from optimgr import OptimizerManager
from optimgr.lightning import OptimizerManagerCallback
from tests.integrations.lightning.harness import Net, SaveEverywhere, assert_same_outcome, fit
from tests.oracle import assert_same

pytestmark = pytest.mark.filterwarnings("error:.*(will not follow|does not know)")
LATE = {"move": "neck", "group": "late", "lr": 0.001}


def averaging():
    """It starts with epoch 1."""
    return StochasticWeightAveraging(0.004, swa_epoch_start=2, annealing_strategy="linear")


class OwnManager(Net):
    def make_optimizer(self):
        manager = OptimizerManager(super().make_optimizer(), self)
        manager.freeze("backbone")
        return manager


@pytest.mark.parametrize(
    ("make", "make_averaging"), [(Net, averaging), (Net, WeightAveraging), (OwnManager, averaging)]
)
def test_held_statistics_are_kept(make, make_averaging):
    module = make()
    module.loss(0)
    before = {name: buffer.clone() for name, buffer in module.named_buffers()}
    plan = [OptimizerManagerCallback([{"epoch": 0, "freeze": "backbone"}])] if make is Net else []
    fit(module, *plan, make_averaging())
    assert_same(dict(module.named_buffers()), before, exact=True)


def rates_by_epoch(module, *callbacks):
    rates = []

    def note(trainer, _):
        rates.append([group["lr"] for group in trainer.optimizers[0].param_groups])

    fit(module, *callbacks, LambdaCallback(on_validation_start=note), max_epochs=4)
    return rates


@pytest.mark.parametrize("schedule", [None, "epoch"])
def test_a_new_group_joins_the_scheduler_that_averaging_installed(schedule):
    class AlwaysThere(Net):
        def make_optimizer(self):
            rest = {"params": [*self.backbone.parameters(), *self.head.parameters()]}
            return torch.optim.AdamW([rest, {"params": self.neck.parameters(), "lr": 0.001}], 0.01)

    stock = rates_by_epoch(AlwaysThere(schedule), averaging())
    plan = OptimizerManagerCallback([LATE | {"epoch": 2}])
    ours = rates_by_epoch(Net(schedule), plan, averaging())
    assert ours[2:] == list(map(pytest.approx, stock[2:]))


def test_groups_may_come_and_go_from_the_very_hook_that_installed_it():
    def change(trainer, _):
        if trainer.current_epoch == 1:
            trainer.optimizers[0].move("neck", group="late")
        if trainer.current_epoch == 3:
            trainer.optimizers[0].remove_group(0)

    stock, hook = (
        rates_by_epoch(Net("epoch"), averaging()),
        LambdaCallback(on_train_epoch_start=change),
    )
    ours = rates_by_epoch(Net("epoch"), OptimizerManagerCallback(), averaging(), hook)
    assert [rates[-1:] for rates in ours] == stock


def test_a_run_resumes_before_and_after_a_group_that_came_during_averaging():
    def run(*callbacks, **options):
        plan = OptimizerManagerCallback([LATE | {"epoch": 2}], backend="torch")
        return fit(Net("epoch"), plan, averaging(), *callbacks, max_epochs=4, **options)

    whole = run(saver := SaveEverywhere("on_train_epoch_end"))
    for path in saver.paths[1:3]:
        assert_same_outcome(run(ckpt_path=path), whole, exact=False)


def test_a_scheduler_that_cannot_be_attached_goes_on_as_before():
    class Halving:
        def __init__(self, optimizer):
            self.optimizer = optimizer

        def state_dict(self):
            return {}

        def load_state_dict(self, _):
            pass

    class Scheduled(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            return [optimizer], [Halving(optimizer)]

        def lr_scheduler_step(self, scheduler, metric):
            scheduler.optimizer.param_groups[0]["lr"] /= 2

    ours = fit(Scheduled(), OptimizerManagerCallback(backend="torch"))
    assert_same_outcome(ours, fit(Scheduled()))
