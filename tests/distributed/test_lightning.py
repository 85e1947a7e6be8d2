import logging
import warnings

import pytest
import torch
import torch.distributed as dist

from optimgr import part
from tests.distributed.pool import on_ranks
from tests.distributed.twins import Chain, adamw, assert_equal_on_all_ranks, randn
from tests.oracle import assert_same

L = pytest.importorskip("lightning.pytorch")

from lightning.pytorch.plugins.environments import LightningEnvironment  # noqa: E402

from optimgr.lightning import OptimizerManagerCallback  # noqa: E402

PLAN = [
    {"step": 0, "freeze": "chain.a"},
    {"step": 2, "thaw": "chain.a", "group": "late", "lr": 0.01},
    {"step": 4, "freeze": "chain.c"},
]


class Launched(LightningEnvironment):
    creates_processes_externally = True

    def world_size(self):
        return dist.get_world_size()

    def global_rank(self):
        return dist.get_rank()

    def local_rank(self):
        return dist.get_rank()


class Learner(L.LightningModule):
    def __init__(self, ranks, automatic):
        super().__init__()
        self.ranks, self.automatic_optimization = ranks, automatic
        self.chain, self.table = Chain(), torch.nn.Parameter(randn(8, 2, seed=0))

    def training_step(self, *_):
        step = self.global_step
        if step == 3 and not self.automatic_optimization:
            self.trainer.callbacks[0].manager.freeze("chain.b")
        loss = sum(
            self.chain(rank, step) + part(self.table)[[rank + step]].square().sum()
            for rank in self.ranks
        ) / len(self.ranks)
        if self.automatic_optimization:
            return loss
        self.optimizers().zero_grad()
        self.manual_backward(loss)
        self.optimizers().step()
        return None

    def configure_optimizers(self):
        return adamw(self.parameters())


def fit(ranks, automatic, *, epochs, resume=None):
    many = {"strategy": "ddp", "devices": 2, "plugins": [Launched()]}
    trainer = L.Trainer(
        accelerator="cpu",
        max_epochs=epochs,
        callbacks=[OptimizerManagerCallback(PLAN)],
        gradient_clip_val=0.1 if automatic else None,
        use_distributed_sampler=False,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **(many if len(ranks) == 1 else {"devices": 1}),
    )
    trainer.fit(Learner(ranks, automatic), [0, 1, 2], ckpt_path=resume)
    return trainer


@pytest.mark.parametrize("automatic", [True, False])
@on_ranks
def test_a_plan_under_ddp_resumes_and_equals_one_process(automatic, tmp_path):
    logging.getLogger("lightning.pytorch").setLevel(logging.ERROR)
    ours = [dist.get_rank()]
    fit(ours, automatic, epochs=1).save_checkpoint(tmp_path / "saved.ckpt")
    resumed = fit(ours, automatic, epochs=2, resume=tmp_path / "saved.ckpt")
    with warnings.catch_warnings(action="ignore"):
        alone = fit([0, 1], automatic, epochs=2)
    weights = dict(resumed.lightning_module.state_dict())
    assert_equal_on_all_ranks(weights)
    if dist.get_rank() == 0:  # The fit is over, and with it the need to act together.
        resumed.callbacks[0].manager.thaw()
        part(resumed.lightning_module.table)[0].sum().backward()
    assert_same(weights, dict(alone.lightning_module.state_dict()))
