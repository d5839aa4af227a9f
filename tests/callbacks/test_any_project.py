"""The callbacks in a plain LightningModule."""

import subprocess
import sys

import lightning.pytorch
import pytest
import pytorch_lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from lightning.pytorch.strategies import FSDPStrategy

from lit_rlhf import UsageError
from lit_rlhf.callbacks import (
    AdaptiveKL,
    DualClip,
    EarlyStop,
    GradientGuard,
    KLSchedule,
    LRBackoff,
    ReferenceReset,
    Rollback,
    StepBrake,
    Warn,
)
from lit_rlhf.conditions import Above, Below, Plateau
from tests.callbacks.plain import events_in, fit_plain, plain_module, weights_of


def interface_lines():
    return [
        Rollback(when=["loss > 50"]),
        EarlyStop(when=["loss < 0.01"]),
        AdaptiveKL(target=0.02, monitor="kl", attribute="beta"),
    ]


@pytest.mark.parametrize("package", [lightning.pytorch, pytorch_lightning], ids=["lightning", "pytorch_lightning"])
@pytest.mark.parametrize(
    ("options", "logging"),
    [
        ({}, {}),
        ({"accumulate_grad_batches": 3}, {}),
        ({"precision": "bf16-mixed"}, {}),
        ({}, {"on_step": False, "on_epoch": True}),
        ({}, {"on_step": True, "on_epoch": True}),
    ],
    ids=["plain", "accumulation", "mixed", "by_epoch", "by_both"],
)
def test_the_interface_lines_work(tmp_path, package, options, logging):
    module = plain_module(package, poison_at=[2], lr=0.02, **logging)
    callbacks = [*interface_lines(), package.callbacks.ModelCheckpoint(tmp_path / "saved", save_last=True)]

    trainer = fit_plain(tmp_path, module, callbacks, package, max_epochs=50, enable_checkpointing=True, **options)

    rollback, stop = events_in(tmp_path, "rollback", "stop")
    seen_after = 10 if logging.get("on_step") is False else 2
    assert (rollback["action"], stop["action"]) == ("rollback", "stop")
    assert torch.equal(module.trace[seen_after], module.trace[0])
    assert stop["step"] == trainer.global_step and trainer.current_epoch < 50
    assert 0.1 < module.beta < 0.25  # on its way to 0.2, where the KL is on target
    assert (
        torch.load(tmp_path / "saved/last.ckpt", weights_only=True)["callbacks"]["Rollback(Rollback, 0)"]["used"] == 1
    )


def test_retries_count_across_a_resume_and_the_snapshot_survives_it(tmp_path):
    def callbacks():
        return [Rollback("loss > 50", retries=1, every_steps=5), ModelCheckpoint(tmp_path, save_last=True)]

    before, after = (plain_module(poison_at=[3, 21]) for _ in range(2))
    fit_plain(tmp_path, before, callbacks(), max_epochs=2, enable_checkpointing=True)
    trainer = fit_plain(tmp_path, after, callbacks(), ckpt_path=tmp_path / "last.ckpt", enable_checkpointing=True)

    assert [(event["step"], event["action"]) for event in events_in(tmp_path, "rollback", "stop")] == [
        (3, "rollback"),
        (21, "stop"),
    ]
    assert trainer.global_step == 21 and torch.equal(weights_of(after), before.trace[13])


def test_early_stop_delivers_the_best_weights_on_a_plateau(tmp_path):
    module = plain_module(lr=0.3)
    losses = []
    module.on_train_batch_end = lambda *_: losses.append(float(module.trainer.callback_metrics["loss"]))
    fit_plain(tmp_path, module, [EarlyStop(Plateau("loss", 4, mode="min"), best="loss", mode="min")])

    best = losses.index(min(losses)) + 1
    assert len(losses) == best + 4 and torch.equal(weights_of(module), module.trace[best])


def test_a_schedule_hands_over_to_the_controller(tmp_path):
    module, betas = plain_module(), []
    module.on_before_backward = lambda _: betas.append(module.beta)
    schedule = KLSchedule([(0, 0.5), (0.05, 0.05)], end=0.1, attribute="beta")
    fit_plain(tmp_path, module, [AdaptiveKL(0.02, "kl", start=0.1, attribute="beta"), schedule], max_epochs=20)

    assert betas[:21] == [0.5] * 10 + [0.05] * 11
    assert betas[21] > 0.05 and betas[-1] == pytest.approx(0.2, rel=0.05)


def test_the_coefficient_survives_a_resume_unless_it_was_changed(tmp_path):
    def callbacks():
        return [AdaptiveKL(1e-6, "kl", rule="verl", horizon=10, responses=1, attribute="beta")]

    fit_plain(tmp_path, plain_module(), callbacks(), max_steps=2).save_checkpoint(tmp_path / "two.ckpt")
    resumed, changed = plain_module(), plain_module()
    changed.beta = 0.5
    for module in (resumed, changed):
        fit_plain(tmp_path, module, callbacks(), ckpt_path=tmp_path / "two.ckpt", max_steps=3)

    assert (resumed.beta, changed.beta) == pytest.approx((0.1061208, 0.51))


def test_an_event_reaches_the_logger(tmp_path):
    logger = CSVLogger(tmp_path)
    fit_plain(tmp_path, plain_module(poison_at=[3]), [Warn("loss > 50")], logger=logger)
    assert (tmp_path / "lightning_logs/version_0/metrics.csv").read_text().split() == ["events/warn,step", "1.0,3"]


@pytest.mark.parametrize(
    ("callbacks", "message"),
    [
        ([Rollback("los > 50")], "watches 'los', which is never logged. Did you mean 'loss'"),
        ([AdaptiveKL(monitor="kl", attribute="betta")], "Plain.betta, which does not exist. Did you mean 'beta'"),
        ([AdaptiveKL(), KLSchedule([(0.5, 0.1)])], "AdaptiveKL .* and KLSchedule .* both control kl_coef"),
        ([AdaptiveKL(), AdaptiveKL()], "both control kl_coef"),
        ([DualClip()], "must hold self.objective"),
        ([ReferenceReset(5)], "reset_reference"),
    ],
)
def test_a_mistake_is_named(tmp_path, callbacks, message):
    with pytest.raises(UsageError, match=message):
        fit_plain(tmp_path, plain_module(), callbacks)


def test_an_optional_metric_may_be_absent_but_a_phase_needs_a_length(tmp_path):
    assert fit_plain(tmp_path, plain_module(), [EarlyStop(Below("other", 1, optional=True))]).global_step == 30
    with pytest.raises(UsageError, match="set the trainer's max_steps"):
        fit_plain(tmp_path, plain_module(), [EarlyStop(Above("loss", 1, end=0.5))], max_epochs=-1)


@pytest.mark.parametrize(
    "callback",
    [Rollback("loss > 1"), GradientGuard(), LRBackoff("loss > 1"), StepBrake(), EarlyStop("loss > 1", best="loss")],
)
def test_fsdp1_is_refused_by_name(callback):
    trainer = lightning.pytorch.Trainer(callbacks=[callback], logger=False)
    trainer._accelerator_connector.strategy = FSDPStrategy()  # Lightning builds it only on a GPU
    with pytest.raises(UsageError, match=f"{callback.name} cannot work under FSDPStrategy"):
        callback.setup(trainer, plain_module(), "fit")
        callback.on_train_start(trainer, plain_module())  # only here does EarlyStop know that it will restore


def test_they_import_where_only_pytorch_lightning_is_installed():
    code = "import sys; sys.modules['lightning'] = None; import lit_rlhf.callbacks as c; print(c.Warn.__mro__)"
    assert "pytorch_lightning" in subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout
