"""A leash in a run with no reference, which holds the policy to earlier weights."""

import pytest
import torch

from lit_rlhf.callbacks import Leash, Rollback
from lit_rlhf.conditions import Above
from tests.tiny import CrashAt, CrashError, Gradients, read_metrics

BARE = {"algorithm": "grpo", "use_reference": False, "kl_coef": 0, "actor_lr": 3e-3, "mini_batches": 1}
SETTINGS = {"model": BARE, "data": {"samples_per_prompt": 4}}


def at_step(step):
    return Above("step", step - 0.5, cooldown=1000)


def test_its_gradient_is_that_of_a_kl_penalty_to_those_weights(fit):
    def first_gradient(model, *callbacks):
        recorder = Gradients()  # it moves the policy off the start, once the anchor has dropped there
        fit(callbacks=[*callbacks, recorder], max_steps=1, **SETTINGS | {"model": BARE | model})
        return torch.cat([grad.flatten() for grad in recorder.updates[0].values()])

    leash = Leash("step < 0")
    leash.anchored, leash.coef = True, 0.5
    anchored = first_gradient({}, leash)

    torch.testing.assert_close(anchored, first_gradient({"use_reference": True, "kl_coef": 0.5}), atol=1e-6, rtol=1e-4)
    assert (anchored - first_gradient({})).norm() > 0.01


def test_it_holds_the_policy_near_the_weights_of_the_first_sign(fit):
    held, free = (
        fit(callbacks=[Leash(at_step(2), anchor_drift=drift)], max_steps=14, **SETTINGS) for drift in (0.01, 100)
    )

    assert "of what it was at step 2" in held.events[0]["reason"]
    assert held.column("kl/anchor")[0] == pytest.approx(0, abs=1e-6)
    assert held.column("kl/anchor")[-1] < free.column("kl/anchor")[-1] / 4


def test_a_sign_that_lasts_slows_the_run_but_does_not_pin_it(fit):
    run = fit(callbacks=[Leash("step > 0", hold_for=2)], max_steps=5, **SETTINGS)
    assert [event["reason"].split()[-1] for event in run.events] == ["1", "penalty", "4"]


def test_repeated_rollbacks_put_it_on_for_a_while(fit):
    guards = [Leash("step < 0", after_rollbacks=2, hold_for=2), Rollback([at_step(1), at_step(2)])]
    run = fit(callbacks=guards, max_steps=5, **SETTINGS)

    assert [bool(row["kl/anchor"]) for row in read_metrics(run.folder)] == [False, False, True, True, False]


@pytest.mark.filterwarnings("ignore:The resumed run keeps a leash")
def test_it_survives_a_resume(fit, tmp_path):
    options = SETTINGS | {"max_steps": 6, "checkpoint_every": 4, "ckpt_path": "last"}
    with pytest.raises(CrashError):
        fit(folder=tmp_path / "run", callbacks=[Leash(at_step(2)), CrashAt(5)], **options)
    resumed, unbroken = (fit(folder=tmp_path / name, callbacks=[Leash(at_step(2))], **options) for name in ("run", "b"))

    assert read_metrics(resumed.folder, without_times=True) == read_metrics(unbroken.folder, without_times=True)
