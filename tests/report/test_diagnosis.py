import math
from pathlib import Path

import pytest

from lit_rlhf.events import Event
from lit_rlhf.history.reading import read_history
from lit_rlhf.history.run import Run
from lit_rlhf.history.status import Status
from lit_rlhf.report.diagnosis import diagnose
from tests.report.made_up import HACKED, history, line, rollback, towards

DATA = Path(__file__).parents[1] / "data"
FLAT = {"reward/score": 0.5}
GRADED = {"reward/levels": 2, "actor/entropy": towards(0.6, 0.1), "response/distinct_2": towards(0.5, 0.35)}

CASES = {
    "steady": ("Healthy", {}),
    "the score levels off first": ("Healthy", {"reward/score": towards(0.5, 0.95, 0.3), "kl/ref": line(0, 0.8)}),
    "slow and large": ("Healthy", {"reward/score": line(-3, 4), "kl/ref": line(0, 0.9)}),
    "sure of right answers": ("Healthy", GRADED | {"reward/score": towards(0.1, 0.7)}),
    "a short task solved": (
        "Healthy",
        GRADED | {"reward/score": towards(0.1, 1), "kl/ref": towards(0, 2.5), "actor/entropy": towards(3, 0.05)},
    ),
    "bare answers that repeat": (
        "Healthy",
        GRADED | {"reward/score": towards(0.1, 0.7), "response/length": 3, "response/distinct_2": towards(0.4, 0.05)},
    ),
    "only validation rises": ("Healthy", FLAT | {"val/score": line(0.3, 0.6), "val/score_stderr": 0.02}),
    "one slip of the sampler": ("Healthy", {"kl/engine": lambda share: 0.1 * (share == 0)}),
    "responses grow alike": ("Reward hacking", HACKED),
    "responses grow long": ("Reward hacking", {"kl/ref": line(0, 1.2), "response/length": line(100, 400)}),
    "validation falls": ("Reward hacking", GRADED | {"val/score": line(0.6, 0.2), "val/score_stderr": 0.02}),
    "drift for nothing": ("KL runaway", FLAT | {"kl/ref": lambda share: 1.5 * share**3}),
    "drift after the gain": ("KL runaway", {"reward/score": towards(0.3, 0.8, 0.1), "kl/ref": line(0, 1.8)}),
    "extreme drift": ("KL runaway", {"kl/ref": lambda share: math.expm1(3 * share)}),
    "sure of nothing": (
        "Entropy collapse",
        FLAT | {"actor/entropy": towards(4, 0.1), "response/distinct_2": towards(0.9, 0.1), "kl/ref": towards(0, 1.5)},
    ),
    "groups go flat": ("Entropy collapse", GRADED | {"reward/score": towards(0.1, 0.4), "reward/flat_groups": 0.95}),
    "flat": ("No learning", FLAT),
    "luck without a gradient": ("No learning", {"actor/lr": 0, "kl/ref": 0}),
    "stale sampler": ("Sampler mismatch", {"kl/engine": line(0, 0.2)}),
    "score lost": ("Score collapse", {"reward/score": lambda share: 0.5 + share / 2 if share < 0.7 else 0.1}),
    "entropy blows up": ("Entropy blow-up", FLAT | {"actor/entropy": lambda share: 0.5 + 8 * share**4}),
    "responses vanish": ("Length collapse", FLAT | {"response/length": towards(300, 2)}),
    "responses hit the limit": (
        "Length runaway",
        FLAT | {"response/length": towards(200, 1024), "response/truncated": towards(0, 1)},
    ),
    "a penalty wins": ("Penalty wins", GRADED | {"task/score": lambda share: min(0.6, 1.3 - 1.3 * share)}),
    "gradient lost": ("Diverged", {"actor/grad_norm": lambda share: 9 if share < 0.7 else math.nan}),
}


def diagnosis(rows, events=(), **more):
    return diagnose(Run(Path("run"), rows, list(events), **more))


def title(rows, events=(), **more):
    return diagnosis(rows, events, **more).verdict.title


@pytest.mark.parametrize("case", CASES)
def test_each_course_gets_its_name_whatever_the_noise(case):
    expected, curves = CASES[case]
    verdicts = [diagnosis(history(curves, length, seed)).verdict for length in (40, 120) for seed in range(10)]

    # A test of significance must err now and then.
    assert sum(verdict.title != expected for verdict in verdicts) <= 1
    assert all(verdict.evidence and verdict.advice for verdict in verdicts)


@pytest.mark.parametrize("name", ["sentiment-healthy.csv", "quickstart.csv"])
def test_a_real_healthy_run_is_never_blamed_while_it_goes(name):
    rows = read_history(DATA / name)
    titles = {title(rows[:done], status=Status("running")) for done in range(len(rows))}
    assert titles == {"Too early to tell", "Healthy"} and title(rows) == "Healthy"


def test_a_real_run_that_strays_with_no_penalty_is_warned_before_it_degenerates():
    rows = read_history(DATA / "quickstart-unguarded.csv")
    found = diagnosis(rows[:9])

    assert title(rows) == "Reward hacking"
    assert "no KL penalty" in found.verdict.advice[0] and "far from the reference" in found.notes[0]
    assert "The validation score was 0.416 before training." in found.verdict.evidence
    assert "No validation has scored" in found.notes[1]


def test_a_real_hacked_run_is_told_early_and_stays_so():
    rows = read_history(DATA / "sentiment-hacked.csv")
    verdict = diagnosis(rows).verdict

    assert {title(rows[:done]) for done in range(20, len(rows) + 1)} == {"Reward hacking"}
    assert verdict.since < 20 and "no KL penalty" in verdict.advice[0]


def test_verls_run_is_healthy_though_its_kl_grows_and_its_entropy_falls(shared):
    rows = read_history(shared / "runs/verl-qwen2.5-0.5b-gsm8k-ppo.csv")
    assert {title(rows[:done]) for done in range(25, len(rows), 20)} == {"Healthy"}
    assert "Entropy fell by 90%" in diagnosis(rows).notes[0]


def test_a_rollback_is_told_and_what_it_undid_is_not_held_against_the_run():
    rows, events = history(HACKED, 20) + history({}, 30, first=21), [rollback(20, to=0)]
    recovered = diagnosis(rows, events)

    assert (recovered.verdict.title, recovered.verdict.tone) == ("Healthy after a rollback", "good")
    assert "At iteration 20, Rollback: reward hacking" in recovered.notes[0]
    assert title(rows[:22], events) == "Rolled back"
    assert title(rows[:20] + history(HACKED, 30, first=21), events) == "Reward hacking"


def test_a_run_that_was_rolled_back_and_does_the_task_no_better_is_not_healthy():
    rows = history(HACKED, 20) + history({"task/score": 0.4}, 30, first=21)
    assert title(rows, [rollback(20, to=0)]) == "No gain"


def test_a_run_that_a_callback_ended_is_judged_as_it_went_and_scored_as_it_is_delivered():
    rows = history(HACKED | {"val/score": line(0.5, 1)}, 30)
    by_validation = Event(
        30, "EarlyStop", "stop", "val/score is odd, so end the run with the weights of step 10", restored_step=10
    )
    ended = diagnosis(rows, [by_validation])

    assert ended.verdict.title == "Reward hacking" and ended.kept.rows == rows[:10]
    assert diagnosis(rows, [rollback(30, 10, "stop")]).kept.end("val/score") == 1  # validated after the restore
    assert title(history(), [rollback(30, 25), rollback(60, 55, "stop")]) == "Unstable"


@pytest.mark.parametrize(
    ("curves", "remedy"),
    [
        ({"reward/flat_groups": 0.97, "response/truncated": 0.9}, "--data.max_new_tokens"),
        ({"kl/ref": -0.01, "kl/share": 2}, "Lower `--model.kl_coef`"),
    ],
)
def test_no_learning_names_what_is_in_the_way(curves, remedy):
    assert remedy in " ".join(diagnosis(history(FLAT | curves)).verdict.advice)


def test_overlap_explains_a_gap_in_proportion_to_the_step():
    rows = history({"kl/engine": 0.02, "kl/step": 0.01})
    assert title(rows) == "Sampler mismatch"
    assert title(rows, config="data: {engine: {class_path: E, init_args: {overlap: true}}}") == "Healthy"


@pytest.mark.parametrize(("lag", "expected"), [(1, "Sampler mismatch"), (4, "Healthy")])
def test_a_longer_lag_explains_more(lag, expected):
    assert title(history({"kl/engine": 0.03, "kl/step": 1e-4, "sampling/max_staleness": lag})) == expected


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ("data: {top_p: 0.8, engine: {class_path: E, init_args: {overlap: true}}}", "Healthy"),
        ("data: {top_k: 4, engine: {class_path: E, init_args: {overlap: true}}}", "Healthy"),
        ("model: {max_engine_kl: 0.03}", "Healthy"),
        ("data: {top_p: 0.8}", "Sampler mismatch"),
        ("data: {top_p: -1, top_k: many, engine: {class_path: E, init_args: {overlap: true}}}", "Sampler mismatch"),
    ],
)
def test_a_gap_that_the_trainer_allows_is_no_fault(config, expected):
    assert title(history({"kl/engine": 0.02, "kl/step": 1e-4}), config=config) == expected
