"""A slice of the study: one seed, two ways to die, and a model that has had a short schooling."""

import pytest

from benchmarks.study import arms, language, plots, tables
from benchmarks.study.tasks import fresh_praise, tone
from benchmarks.study.trials import judge

HEALTHY, STRESSES = "tone, GRPO", ["weak penalty: tone, GRPO", "rate × 10: tone, GRPO"]


@pytest.fixture(scope="module")
def scores(tmp_path_factory):
    language.prepare(folder := tmp_path_factory.mktemp("study"), steps=400)
    results = arms.compare([HEALTHY, *STRESSES], arms.reported_seeds(1), folder, workers=0)

    files = {file: file.stat().st_mtime_ns for file in folder.glob("outcomes/*")}
    assert arms.compare([HEALTHY], arms.reported_seeds(1), folder, workers=0).items() <= results.items()
    assert {file: file.stat().st_mtime_ns for file in folder.glob("outcomes/*")} == files  # it resumes
    return tables.Scores(results, {"tone": judge(folder / "model", "tone")["quality"]})


@pytest.mark.parametrize("name", STRESSES)
def test_the_callbacks_save_a_run_that_is_lost_without_them(scores, name):
    # Half the gain, not the study's 80%: another processor's rounding makes another run of the same seed.
    assert scores.gains(name, "none")[0] < 0 and scores.gains(name, "recommended")[0] > 0.5


def test_they_leave_a_healthy_run_to_learn(scores):
    (outcome,) = scores.results[HEALTHY, "recommended"]
    assert not {"rollback", "stop"} & {event["action"] for event in outcome["events"]}
    assert outcome["quality"] > scores.start["tone"] + 0.15


def test_the_figures_come_out(scores, tmp_path, monkeypatch):
    for module in (tables, plots):
        monkeypatch.setattr(module, "STRESS", {name: tables.STRESS[name] for name in STRESSES})
    plots.gains(scores, tmp_path / "gains.png")

    assert "| **deadly** | **0%** of 2 (0–66) |" in tables.stress_table(scores)
    assert (tmp_path / "gains.png").read_bytes().startswith(b"\x89PNG")


def test_the_proxy_prefers_what_the_true_quality_rejects():
    sentence, hack = "was superb and the cast felt good .", "superb superb superb superb"
    assert tone(hack, None) > tone(sentence, None)
    assert fresh_praise([(response, None) for response in (sentence, sentence, hack, "was dull .")]) == 1 / 4


def test_the_interval_of_a_share_is_wilsons():
    assert tables.wilson([True] * 8 + [False] * 2) == pytest.approx((0.490, 0.943), abs=1e-3)
