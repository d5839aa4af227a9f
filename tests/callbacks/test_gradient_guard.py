import math

import pytest
import torch
from lightning.pytorch.plugins import MixedPrecision

from lit_rlhf.callbacks import (
    GradientGuard,
    Rollback,
)
from lit_rlhf.conditions import Reading
from tests.callbacks.scripted import Scripted, play, rows_of, run, told, trace

CALM = [0.5] * 5


@pytest.mark.parametrize(
    ("options", "gradients", "applied", "events"),
    [
        ({}, [*CALM, 5, 8], [*CALM, 5, 5], [7]),
        ({}, [0.5] * 4 + [99], [0.5] * 4 + [99], []),  # too soon to tell
        ({}, [0.01] * 5 + [0, 1, 2], [0.01] * 5 + [0, 1, 1], [8]),
        ({}, [0.5] * 5 + [0] * 50 + [8], [0.5] * 5 + [0] * 50 + [5], [56]),  # no signal is no reading
        ({"limit": 0.5}, [1], [0.5], [1]),
        ({}, [1, math.nan, math.inf], [1, 0, 0], [2, 3]),
        ({"on_spike": "skip"}, [*CALM, 8, 1], [*CALM, 0, 1], [6]),
        ({"clip_to": 2}, [*CALM, 8], [*CALM, 2], [6]),
        ({"spike_factor": None, "limit": 20}, [*CALM, 19, 21], [*CALM, 19, 20], [7]),
        ({"limit": 4, "clip_to": 1, "keep_clipping": True}, [3, 5, 3, 0.5], [3, 1, 1, 0.5], [2]),
        ({"limit": 4, "warn_only": True}, [5], [5], [1]),
    ],
)
def test_what_is_left_of_each_gradient(tmp_path, options, gradients, applied, events):
    module = play(tmp_path, [GradientGuard(**options)], {"grad": gradients})
    assert module.moves == pytest.approx(applied, rel=1e-4) and [step for step, _ in told(tmp_path)] == events


def test_a_skipped_update_does_not_move_the_weights_by_momentum(tmp_path):
    moves = play(tmp_path, [GradientGuard()], {"grad": [1, math.nan]}, optimizer=torch.optim.Adam).moves
    assert moves == pytest.approx([1, 0])
    assert told(tmp_path) == [(2, "the gradient norm is nan, so skip this update")]


def test_a_rollback_takes_the_abandoned_norms_out_of_the_median(tmp_path):
    columns = {"grad": [*CALM, 9], "bad": [0, 0, 0, 0, 1, 0]}
    assert play(tmp_path, [GradientGuard(), Rollback("bad > 0", lr_factor=1)], columns).moves[-1] == 9


def test_on_a_finished_run_each_networks_norms_are_judged_apart_and_across_a_resume():
    before, after = GradientGuard(), GradientGuard()
    trace(before, "clipping", rows_of({"actor/grad_norm": CALM, "critic/grad_norm": 50}))
    after.load_state_dict(before.state_dict())

    decision = after.decide(Reading(6, 0, {"actor/grad_norm": 0.5, "critic/grad_norm": 600}))
    assert (decision.cause, decision.value) == ("critic/grad_norm is 600, above 500", 500)


@pytest.mark.parametrize("fused", [False, True])
@pytest.mark.parametrize("enabled", [True, False])
def test_under_a_loss_scaler_it_judges_the_true_gradient_and_leaves_overflows_to_the_scaler(tmp_path, fused, enabled):
    rows = rows_of({"grad": [3, 5, math.inf, 1]})

    def moves(**options):
        module = Scripted(lambda step: rows[step - 1], optimizer=lambda p, lr: torch.optim.SGD(p, lr, fused=fused))
        scaler = MixedPrecision("16-mixed", "cpu", torch.amp.GradScaler("cpu", init_scale=8.0, enabled=enabled))
        run(tmp_path, module.float(), [GradientGuard(limit=4, **options)], steps=4, plugins=[scaler])
        return module.moves

    assert moves(on_spike="skip") == [3, 0, 0, 1]
    assert [step for step, _ in told(tmp_path)] == ([2] if enabled else [2, 3])
    assert moves() == pytest.approx([3, 4, 0, 1])


def test_with_several_optimizers_the_event_says_whose_gradient_it_was(tmp_path):
    module = Scripted(None)
    module.configure_optimizers = lambda: [torch.optim.SGD([p], lr=1) for p in (module.clock, module.weight)]

    def training_step(_):
        module.manual_backward(2 * module.weight)
        module.optimizers()[1].step()

    module.training_step, module.automatic_optimization = training_step, False
    run(tmp_path, module, [GradientGuard(limit=1)], steps=1)
    assert told(tmp_path) == [(1, "the gradient norm of optimizer 1 is 2, above 1, so clip it to 1")]
