"""What Leash and LRBackoff make of a stream of metrics."""

import pytest

from lit_rlhf.callbacks import Leash, LRBackoff
from lit_rlhf.conditions import Reading

# With a tenth of its entropy allowed, the weight that holds it is 1 / √(2 × 0.2 × 10) = 0.5.
USUAL = {"kl/ref": 0.2, "actor/entropy": 2.0, "response/length": 10.0, "actor/advantage_std": 1.0, "bad": 0.0}
LOW = 1e-5  # a step KL


def trace(callback, attribute, rows):
    """The attribute after each row, and the steps of the events."""
    values, events = [], []
    for step, row in enumerate(rows, 1):
        verdict = callback.decide(Reading(step, 0.0, row))
        events += [step] * bool(verdict and verdict.action)
        values.append(getattr(callback, attribute))
    return values, events


@pytest.mark.parametrize(
    ("change", "coef"),
    [
        ({}, 0.5),
        ({"kl/weight": 0.2}, 0.3),
        ({"kl/weight": 0.7}, 0.0),
        ({"actor/advantage_std": 0.1}, 0.05),
        ({"response/length": 1000.0}, 0.05),
        ({"kl/ref": 0.24}, 0.5 * 1.2**2),
        ({"kl/ref": 9.0}, 0.5 * 1.4**2),
        ({"kl/ref": -0.1}, 0.5 * 0.6**2),
    ],
)
def test_the_leash_adds_what_the_runs_own_penalty_falls_short_by(change, coef):
    rows = [USUAL | change | {"bad": bad} for bad in (0, 1, 0)]
    assert trace(Leash("bad > 0", drift=0.1), "coef", rows) == (pytest.approx([0, coef, coef]), [2])


def test_the_leash_shortens_while_trouble_lasts_and_then_eases():
    leash = Leash("bad > 0", shorten_when="bad > 1", shorten=0.5, ease=2)
    rows = [USUAL | {"bad": bad} for bad in (0, 1, 2, 2, 2, 2, 0, 0, 0, 2)]
    lengths, events = trace(leash, "length", rows)

    assert lengths == [None, 1, 0.5, 0.25, 0.2, 0.2, 0.4, 0.8, 1, 0.5] and events == [2, 3, 10]


def test_the_leash_answers_to_validation_and_holds_through_a_batch_with_no_signal():
    rows = [USUAL, {"val/score": 0.0}, USUAL, USUAL | {"actor/advantage_std": 0.0}]
    assert trace(Leash("val/score < 1", drift=0.1), "coef", rows) == (pytest.approx([0, 0, 0.5, 0.5]), [3])


def test_a_kl_that_is_not_finite_leaves_the_leash_as_it_was():
    rows = [USUAL | {"bad": 1}, USUAL | {"kl/ref": float("nan")}, USUAL]
    assert trace(Leash("bad > 0", drift=0.1), "coef", rows)[0] == pytest.approx([0.5] * 3)


@pytest.mark.parametrize(
    ("step_kls", "scales"),
    [
        ([LOW, LOW, 1, LOW, LOW, LOW, LOW], [1, 1, 0.1, 0.1, 0.2, 0.2, 0.4]),  # as deep as the aim asks, and given back
        ([1, LOW, LOW, LOW, LOW], [0.1] * 5),  # too high from the start
        ([0.03, LOW, LOW], [0.5, 0.5, 1]),
        ([0.03, 0, 0, 0, LOW, LOW], [0.5] * 5 + [1]),  # steps with no update prove nothing
        ([0.03, 0.005, 0.005, 0.005, LOW, LOW], [0.5] * 5 + [1]),  # calm, but with no room
        ([float("nan"), LOW, LOW], [0.5, 0.5, 1]),
    ],
)
def test_the_backoff_cuts_and_recovers_by_the_step_kl(step_kls, scales):
    backoff = LRBackoff("kl/step > 0.02", aim=0.01, recover_after=2, recover_below=0.001)
    assert trace(backoff, "scale", [{"kl/step": kl} for kl in step_kls])[0] == pytest.approx(scales)
