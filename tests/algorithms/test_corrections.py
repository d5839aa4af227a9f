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


def drawn_log_rho(gap, length, responses=2000):
    """As a sampler with this KL to the trainer gives them. Four fifths of the tokens are certain in both."""
    stream = torch.Generator().manual_seed(0)
    is_open = torch.rand(responses, length, generator=stream) < 0.2
    return is_open * (torch.randn(responses, length, generator=stream) * math.sqrt(10 * gap) - 5 * gap)


def weights_of(correction, log_rho):
    return correction(log_rho, 0 * log_rho, torch.ones_like(log_rho), torch.ones_like(log_rho, dtype=torch.bool))


@pytest.mark.parametrize("length", [1, 8, 100, 300, 1000, 4000])
def test_noise_drops_no_stale_response_of_any_length(length):
    log_rho = drawn_log_rho(0.003, length)
    assert (weights_of(Correction(2).for_stale_batch(0), log_rho) == 0).float().mean() < 0.002
    if length <= 100:  # which the published bounds alone would
        assert (weights_of(Correction(geometric_bounds=(0.99, 1.01)), log_rho) == 0).float().mean() > 0.1


def test_a_long_stale_response_that_is_far_off_is_dropped_unless_that_gap_is_expected():
    log_rho = drawn_log_rho(0.03, 4000, responses=20)
    assert not weights_of(Correction(2).for_stale_batch(0), log_rho).any()
    assert weights_of(Correction(2).for_stale_batch(0.03), log_rho).mean() > 0.9


@pytest.mark.parametrize("chosen", [Correction(), Correction(2, "sequence"), Correction(2, max_response_kl=1)], ids=str)
def test_staleness_leaves_the_users_own_choice_alone(chosen):
    assert chosen.for_stale_batch(0) == chosen


def test_a_tight_weight_is_a_short_responses_product_and_keeps_its_spread_in_a_long_one():
    tight, short = Correction(2).tightened(0.02), torch.tensor([[0.5, 3, 2]]).log()
    assert weights_of(tight, short).tolist() == [pytest.approx([3] * 3)]
    log_rho = drawn_log_rho(0.02, 4000, responses=20)
    found = weights_of(tight, log_rho)
    assert found.mean() > 0.7 and found.std() < log_rho.exp().std()


def test_a_gap_that_the_user_expects_is_corrected_in_float32_too(fit):
    def first_update(rho):
        seen, model = Gradients(), {"algorithm": "grpo", "kl_coef": 0, "max_engine_kl": 9}
        callbacks = [seen, Skewed(rho, is_stale=False)]
        fit(model=model, data={"rewards": [variety]}, callbacks=callbacks, max_steps=1, enable_checkpointing=False)
        return torch.cat([grad.flatten() for grad in seen.updates[0].values()])

    torch.testing.assert_close(first_update(0.5), 0.5 * first_update(1), atol=1e-5, rtol=1e-4)


class Skewed(Callback):
    """Makes the trainer find each token `rho` times as likely as the sampler did."""

    def __init__(self, rho, is_stale=True):
        self.rho, self.origin = rho, Origin(is_stale=is_stale)

    def on_train_start(self, trainer, module):
        step = module.training_step

        def skewed(rollout, batch_idx):
            logprobs = rollout.own_logprobs - math.log(self.rho)
            step(replace(rollout, own_logprobs=logprobs, origin=self.origin), batch_idx)

        module.training_step = skewed


@pytest.mark.parametrize("epochs", [1, 2])
def test_the_gradient_follows_the_weights_and_the_share_dropped_is_logged(fit, epochs):
    def first_update(rho, **options):
        model = {"algorithm": "grpo", "kl_coef": 0, "max_engine_kl": 9, "update_epochs": epochs} | options
        seen, data = Gradients(), {"rewards": [variety]}
        run = fit(model=model, data=data, callbacks=[seen, Skewed(rho)], max_steps=1, enable_checkpointing=False)
        return torch.cat([grad.flatten() for grad in seen.updates[0].values()]), run.column("actor/dropped_fraction")

    plain, logged = first_update(1)
    assert plain.norm() > 0.01 and logged == [0]
    gradient, logged = first_update(3, importance_bounds=(0.5, 5))
    torch.testing.assert_close(gradient, 3 * plain, atol=1e-5, rtol=1e-4)
    assert logged == [0]
    with pytest.warns(UserWarning, match="drops most tokens"):
        gradient, logged = first_update(3, geometric_bounds=(0.5, 2))
    assert not gradient.any() and logged == [pytest.approx(1)]
