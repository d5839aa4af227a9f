import math
from dataclasses import replace

import pytest
import torch
from lightning.pytorch import Callback

from lit_rlhf import RLHFModule, UsageError
from lit_rlhf.algorithms.corrections import Correction
from lit_rlhf.rollout import Origin
from tests.tiny import Gradients, variety


def weights(rho, moved=1.0, advantage=1.0, **options):
    """Of one response, beside padding that holds NaN."""
    log_rho = torch.tensor([[*rho, math.nan]], dtype=torch.float64).log()
    moved, advantages = (torch.full_like(log_rho, value) for value in (math.log(moved), advantage))
    *found, padding = Correction(**options)(log_rho, moved, advantages, ~log_rho.isnan())[0].tolist()
    assert padding == 0
    return found


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 1, 1]),
        ({"importance_cap": 2}, [0.25, 2, 2]),
        ({"importance_cap": 2, "importance_bounds": (0.5, 5)}, [0, 3, 0]),
        ({"importance_cap": 10, "importance_level": "sequence"}, [4.5] * 3),
        ({"importance_bounds": (0, 3), "importance_level": "sequence"}, [0] * 3),
        ({"importance_cap": 2, "geometric_bounds": (0.9, 1.7)}, [0.25, 2, 2]),
        ({"geometric_bounds": (0.5, 1.6)}, [0] * 3),
    ],
    ids=str,
)
def test_the_weights(options, expected):
    assert weights([0.25, 3, 6], **options) == pytest.approx(expected)


def test_gaps_of_opposite_sign_cancel_in_the_geometric_mean_and_not_in_the_kl():
    assert weights([0.5, 2], geometric_bounds=(0.999, 1.001)) == [1, 1]
    assert [weights([0.5, 2], max_response_kl=limit)[0] for limit in (0.24, 0.26)] == [0, 1]


def test_a_long_responses_product_does_not_overflow():
    assert set(weights([2] * 5000, importance_level="sequence", importance_cap=3)) == {3}


@pytest.mark.parametrize(
    ("rho", "moved", "advantage", "kept"), [(0.7, 0.7, -1, 0), (0.7, 1, -1, 1), (0.7, 0.7, 1, 1), (2, 2, -1, 1)]
)
def test_the_off_policy_mask_stops_pushing_down_what_the_policy_has_left(rho, moved, advantage, kept):
    assert weights([rho, rho], moved, advantage, off_policy_threshold=0.5) == [kept] * 2


@pytest.mark.parametrize(
    "options",
    [
        {"importance_level": "sequnce"},
        {"importance_level": "sequence", "importance_cap": None},
        {"importance_bounds": (5, 0.5)},
        {"geometric_bounds": (0.99,)},
        {"geometric_bounds": (math.nan, 2)},
        {"max_response_kl": 0},
        {"off_policy_threshold": -1},
    ],
    ids=str,
)
def test_a_bad_option_is_named(options):
    with pytest.raises(UsageError, match=next(iter(options))):
        RLHFModule("any", **options)


class Skewed(Callback):
    """Makes the trainer find each token `rho` times as likely as a stale sampler did."""

    def __init__(self, rho):
        self.rho = rho

    def on_train_start(self, trainer, module):
        step = module.training_step

        def skewed(rollout, batch_idx):
            logprobs = rollout.own_logprobs - math.log(self.rho)
            step(replace(rollout, own_logprobs=logprobs, origin=Origin(is_stale=True)), batch_idx)

        module.training_step = skewed


@pytest.mark.parametrize("epochs", [1, 2])
def test_the_gradient_follows_the_weights_and_the_share_dropped_is_logged(fit, epochs):
    def first_update(rho, **options):
        model = {"algorithm": "grpo", "kl_coef": 0, "max_engine_kl": 9, "update_epochs": epochs} | options
        seen, data = Gradients(), {"rewards": [variety]}
        run = fit(model=model, data=data, callbacks=[seen, Skewed(rho)], max_steps=1, enable_checkpointing=False)
        return torch.cat([grad.flatten() for grad in seen.updates[0].values()]), run.column("actor/dropped_fraction")

    plain, logged = first_update(1)
    assert plain.norm() > 0.01 and logged == []
    for options, factor in (({"importance_bounds": (0.5, 5)}, 3), ({"geometric_bounds": (0.5, 2)}, 0)):
        gradient, logged = first_update(3, **options)
        torch.testing.assert_close(gradient, factor * plain, atol=1e-5, rtol=1e-4)
        assert logged == [pytest.approx(0 if factor else 1)]
