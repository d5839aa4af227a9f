import math
from types import SimpleNamespace

import pytest
import torch
import yaml

from lit_rlhf import Objective, UsageError
from lit_rlhf.callbacks import (
    Leash,
    Rollback,
)
from lit_rlhf.conditions import Reading
from lit_rlhf.errors import UsageWarning
from tests.callbacks.scripted import play, told, trace
from tests.tiny import ROOT

# With a tenth of its entropy allowed, the weight that holds it is 1 / √(2 × 0.2 × 10) = 0.5.
USUAL = {"kl/ref": 0.2, "actor/entropy": 2.0, "response/length": 10.0, "actor/advantage_std": 1.0, "bad": 0.0}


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


@pytest.mark.parametrize(("logged", "entropy"), [({"actor/entropy": 2}, 2), ({"actor/entropy": 0.01}, 0.2), ({}, 1)])
def test_it_allows_a_share_of_the_first_entropy_and_takes_what_is_not_logged_for_one(logged, entropy):
    allowed = 0.11 * entropy
    rows = [{"kl/ref": allowed, "bad": 0} | logged, {"kl/ref": allowed, "bad": 1, "actor/entropy": 9}]
    assert trace(Leash("bad > 0"), "coef", rows)[0] == pytest.approx([0, 1 / math.sqrt(2 * allowed)])


def test_a_shorter_leash_pulls_harder():
    leash, rows = Leash("bad > 0", "bad > 0", drift=0.1), [USUAL | {"bad": bad} for bad in (1, 0)]
    lengths = [0.85, 0.85 * 1.1]
    assert trace(leash, "coef", rows)[0] == pytest.approx([0.5 / length**2.5 for length in lengths])


def test_it_lifts_the_coefficient_once_and_never_lowers_it(tmp_path):
    columns = USUAL | {"bad": [0, 1, 1]}
    for start, lifted in ((0.0, 0.02), (0.5, 0.5)):
        assert play(tmp_path, [Leash("bad > 0")], columns, objective=Objective(), kl_coef=start).coefs == [
            start,
            start,
            lifted,
        ]
    play(tmp_path, [Leash("bad > 0", kl_floor=0)], columns, objective=Objective())

    lifts, _, leaves = (reason for _, reason in told(tmp_path))
    assert leaves == "bad is 1, above 0, so keep kl/ref near 0.22 or below"
    assert lifts == f"{leaves}, with kl_coef at 0.02 or more"


@pytest.mark.parametrize(("name", "metric"), [(None, "leash_loss"), ("tight", "tight_loss")])
def test_its_term_is_the_kl_to_the_reference_times_its_coefficient(name, metric):
    leash, objective, zero = Leash("bad > 0", name=name), Objective(), torch.zeros(1)
    leash.attach(None, SimpleNamespace(objective=objective))
    assert metric not in objective(zero, zero, zero).metrics

    leash.coef = 0.5
    assert objective(zero, zero, zero, ref_logprobs=zero - 1).metrics[metric] == pytest.approx(0.5 / math.e)
    with pytest.raises(UsageError, match="needs the reference's log-probs"):
        objective(zero, zero, zero)


def test_after_a_rollback_it_stays_on_but_forgets_the_abandoned_drift(tmp_path):
    leash = Leash("bad > 0", drift=0.1)
    columns = USUAL | {"bad": [1, 0], "kl/ref": [9, 0.2]}
    play(tmp_path, [leash, Rollback("bad > 0")], columns, objective=Objective())
    assert leash.coef == pytest.approx(0.5)


@pytest.mark.filterwarnings("error::lit_rlhf.errors.UsageWarning")
def test_it_warns_of_a_missing_kl_only_once_it_is_needed_in_training():
    leash = Leash("bad > 0")
    leash.decide(Reading(1, 0, {"bad": 0}))
    Leash("bad > 0").decide(Reading(0, 0, {"bad": 1}))
    with pytest.warns(UsageWarning, match="cannot act, as the run logs no kl/ref"):
        leash.decide(Reading(1, 0, {"bad": 1}))


def test_its_preset_is_the_leash_of_the_recommended_set():
    def callbacks(name):
        return yaml.safe_load((ROOT / f"callbacks/{name}.yaml").read_text())["trainer"]["callbacks+"]

    (alone,) = callbacks("leash")
    assert alone in callbacks("recommended")
