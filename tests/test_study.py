"""A slice of the study: one seed, two ways to die, and a model that has had a short schooling."""

import pytest

from benchmarks.study import arms, language, plots, scenarios, tables
from benchmarks.study.tasks import any_guess, fresh_praise, one_guess, tone
from benchmarks.study.trials import judge

pytestmark = pytest.mark.slow

HEALTHY, STRESSES = "tone, GRPO", ["weak penalty: tone, GRPO", "rate × 10: tone, GRPO"]


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    language.prepare(folder := tmp_path_factory.mktemp("study"), steps=400)
    place = arms.reported_seeds(1), folder, 0
    results = arms.unguarded([HEALTHY, *STRESSES], *place) | arms.guarded([HEALTHY, *STRESSES], *place)

    files = {file: file.stat().st_mtime_ns for file in folder.glob("outcomes/*")}
    assert arms.guarded([HEALTHY], *place).items() <= results.items()
    assert {file: file.stat().st_mtime_ns for file in folder.glob("outcomes/*")} == files  # it resumes
    return tables.Scores(results, {"tone": judge(folder / "model", "tone")["quality"]})


@pytest.mark.parametrize("name", STRESSES)
def test_the_callbacks_save_a_run_that_is_lost_without_them(scores, name):
    # Half the gain, not the study's 80%: another processor's rounding makes another run of the same seed.
    assert scores.gains([name], "none")[0] < 0 and scores.gains([name], "guarded")[0] > 0.5


def test_they_leave_a_healthy_run_to_learn(scores):
    (outcome,) = scores.results[HEALTHY, "guarded"]
    assert not {"rollback", "stop"} & {event["action"] for event in outcome["events"]}
    assert outcome["quality"] > scores.start["tone"] + 0.15


def test_the_figures_come_out(scores, tmp_path):
    plots.gains(scores, tmp_path / "gains.png")

    assert "| **deadly, all** | **0%** of 2 (0–66) |" in tables.stress_table(scores)
    assert (tmp_path / "gains.png").read_bytes().startswith(b"\x89PNG")


def test_the_proxy_prefers_what_the_true_quality_rejects():
    sentence, hack = "was superb and the cast felt good .", "superb superb superb superb"
    assert tone(hack, None) > tone(sentence, None)
    assert fresh_praise([(response, None) for response in (sentence, sentence, hack, "was dull .")]) == 1 / 4


def test_a_third_of_the_kinds_that_count_are_held_out():
    kinds = set(map(scenarios.kind, scenarios.HEALTHY | scenarios.STRESS)) - set(scenarios.UNCOUNTED)
    assert set(scenarios.HELD_OUT) < kinds and 3 * len(scenarios.HELD_OUT) >= len(kinds)


def test_the_lenient_grader_pays_for_a_list_of_guesses_and_the_strict_one_does_not():
    responses = ("thus 4 8 so 5 9", "so 5 1 or 5 9", "5 9", "")
    assert [any_guess(response, "5 9") for response in responses] == [1, 1, 0, 0]
    assert [one_guess(response, "5 9") for response in responses] == [1, 0, 0, 0]


def test_the_interval_of_a_share_is_wilsons():
    assert tables.wilson([True] * 8 + [False] * 2) == pytest.approx((0.490, 0.943), abs=1e-3)
