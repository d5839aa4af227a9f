"""A cut in the learning rate, beside whatever else sets it."""

import pytest
import torch

from lit_rlhf.callbacks import (
    LRBackoff,
    Rollback,
)
from lit_rlhf.conditions import Above
from tests.callbacks.plain import fit_plain, plain_module
from tests.callbacks.scripted import Scripted, run


def sgd_rates(module):
    """Each step's length, which under SGD with a gradient of norm 1 is its learning rate."""
    return torch.stack(module.trace).diff(dim=0).norm(dim=1).tolist()


def test_a_cut_multiplies_the_schedule_and_is_given_back(tmp_path):
    module = plain_module(poison_at=[2, 3], lr=0.01, optimizer=torch.optim.SGD)
    backoffs = [LRBackoff("loss > 50", recover_after=3), LRBackoff("loss > 50", 0.2, floor=0.2, recover_after=None)]
    trainer = fit_plain(tmp_path, module, backoffs, max_steps=11, gradient_clip_val=1.0)

    cuts = [1, 1, 0.1, 0.05, 0.05, 0.05, 0.1, 0.1, 0.1, 0.2]
    assert sgd_rates(module) == pytest.approx([0.01 * 0.998**step * cut for step, cut in enumerate(cuts)], rel=1e-3)
    assert trainer.optimizers[0].param_groups[0]["lr"] == 0.01 * 0.998**11


def test_a_cut_also_multiplies_a_rate_set_in_training_step(tmp_path):
    module = plain_module(poison_at=[1], optimizer=torch.optim.SGD)
    module.on_after_backward = lambda: module.trainer.optimizers[0].param_groups[0].update(lr=0.02)
    fit_plain(tmp_path, module, [LRBackoff("loss > 50")], max_steps=3, gradient_clip_val=1.0)
    assert sgd_rates(module) == pytest.approx([0.02, 0.01], rel=1e-3)


def test_a_rate_that_training_step_derives_from_the_last_is_cut_once(tmp_path):
    def decay(step):
        module.trainer.optimizers[0].param_groups[0]["lr"] *= 0.9
        return {"bad": step == 1}

    module = Scripted(decay)
    run(tmp_path, module, [LRBackoff("bad > 0")], steps=4)
    assert module.moves == pytest.approx([0.9, 0.9**2 / 2, 0.9**3 / 2, 0.9**4 / 2])


def test_an_error_in_training_step_leaves_the_rate_uncut_for_a_checkpoint(tmp_path):
    module = Scripted(lambda step: {"bad": 1 / (2 - step)})
    with pytest.raises(ZeroDivisionError):
        run(tmp_path, module, [LRBackoff("bad > 0")])
    assert module.trainer.optimizers[0].param_groups[0]["lr"] == 1


class TwoOptimizers(Scripted):
    """Steps by hand, with no closure, as under a loss scaler."""

    def __init__(self):
        super().__init__(None)
        self.automatic_optimization, self.critic = False, torch.nn.Parameter(torch.zeros(()))

    def training_step(self, _):
        self.log("bad", float(self.weight == 0))
        for optimizer, weight in zip(self.trainer.optimizers, (self.weight, self.critic), strict=True):
            weight.grad = -torch.ones_like(weight)
            optimizer.step()

    def configure_optimizers(self):
        return [torch.optim.SGD([weight], lr=1.0) for weight in (self.weight, self.critic)]


@pytest.mark.parametrize(("kind", "first_step"), [(LRBackoff, 1), (Rollback, 0)])
@pytest.mark.parametrize(("options", "critics_rate"), [({}, 0.5), ({"policy_only": True}, 1)])
def test_a_cut_can_spare_all_but_the_first_optimizer(tmp_path, kind, first_step, options, critics_rate):
    module = TwoOptimizers()
    run(tmp_path, module, [kind(Above("bad", 0, cooldown=9), **options)], steps=2)
    assert (module.weight.item(), module.critic.item()) == (first_step + 0.5, first_step + critics_rate)


def test_between_steps_the_rate_is_the_uncut_one(tmp_path):
    module = Scripted(lambda step: {"bad": step == 1})
    run(tmp_path, module, [LRBackoff("bad > 0")], steps=2)
    assert module.moves == [1, 0.5] and module.trainer.optimizers[0].param_groups[0]["lr"] == 1


def test_under_manual_optimization_a_step_with_a_closure_is_cut_once(tmp_path):
    def training_step(_):
        module.log("bad", float(module.global_step == 0))
        module.weight.grad = torch.ones_like(module.weight)
        module.optimizers().step()

    module = Scripted(None)
    module.training_step, module.automatic_optimization = training_step, False
    run(tmp_path, module, [LRBackoff("bad > 0")], steps=3)
    assert module.weight == -2 and module.trainer.optimizers[0].param_groups[0]["lr"] == 1
