import pytest
from lightning.pytorch import Callback

from lit_rlhf import RLHFModule
from lit_rlhf.lightning_internals import validation_follows
from lit_rlhf.logged import FreshMetrics
from tests.tiny import PROMPTS


class Watch(Callback):
    def __init__(self):
        self.fresh, self.foretold, self.validated, self.read = FreshMetrics(), [], [], []

    def on_train_batch_end(self, trainer, *_):
        self.foretold += [trainer.global_step] * validation_follows(trainer)
        self.read.append((trainer.global_step, *self.fresh.read(trainer.callback_metrics, ["kl/coef", "val/score"])))

    def on_validation_end(self, trainer, module):
        self.validated.append(trainer.global_step)


def test_steps_validations_and_fresh_values_are_as_we_assume(fit):
    watch = Watch()
    fit(data={"val_files": PROMPTS}, callbacks=[watch], max_steps=6, val_check_interval=3, num_sanity_val_steps=0)

    assert watch.foretold == watch.validated == [3, 6]
    # A constant is new each time it is logged; a validation score only once.
    assert watch.read == [(step, "kl/coef", *["val/score"] * (step == 4)) for step in range(1, 7)]


def test_the_module_knows_its_device_from_setup_and_stays_there(fit, monkeypatch):
    """ShardedStrategy never moves the module, and so counts on Lightning to tell it."""

    class Looks(Callback):
        def setup(self, trainer, module, stage):
            assert module._device is trainer.strategy.root_device

    monkeypatch.setattr(RLHFModule, "cpu", lambda _: pytest.fail("it was moved to the host"))
    fit(callbacks=[Looks()], max_steps=1)
