"""What the top of the page says: the drop, the events that matter, and the weights that were delivered."""

import csv
import re
from pathlib import Path

import pytest

from lit_rlhf.events import Event
from lit_rlhf.history.run import Run, read_run
from lit_rlhf.history.status import Status
from lit_rlhf.report.analysis import RunAnalysis
from lit_rlhf.report.diagnosis import diagnose
from lit_rlhf.report.event_summary import notable
from lit_rlhf.report.figures import figures
from lit_rlhf.report.final_weights import describe_final_weights, record_final_weights
from lit_rlhf.report.score_drop import find_score_drop
from tests.report.made_up import history, line, rollback, towards, write_run


def cliff(before, after, at):
    return lambda share: before(share) if share < at else after


def test_a_run_that_rose_and_fell_is_headed_by_its_fall_and_by_what_moved_with_it():
    curves = {
        "reward/score": cliff(towards(0, 0.9, 0.3), 0.3, 0.75),
        "response/length": cliff(line(300, 400), 90, 0.75),
    }
    found = diagnose(Run(Path("run"), history(curves, 201)))
    score, length = figures(found)

    assert re.match(r"The training score fell from 0\.[89]\d+ to 0\.[23]\d+, .* is 151\.", found.verdict.summary)
    assert found.verdict.since == 151
    assert found.verdict.evidence[0].endswith("length went from 374 to 90.0 tokens between iterations 150 and 151.")
    assert "`actor/entropy`" in found.verdict.evidence[1] and "stayed" in found.verdict.evidence[1]
    assert not any("training score went" in sentence for sentence in found.verdict.evidence)
    assert score.start > score.end and score.when == "mean of 135–150 → mean of 151–166"
    assert (length.name, length.when) == ("length", "at 150 → at 151")


@pytest.mark.parametrize("first_bad", [4, 60, 198])
def test_a_fall_is_placed_wherever_it_comes_and_noise_makes_none(first_bad):
    score = cliff(lambda _: 0.9, 0.1, (first_bad - 1.5) / 199)
    for seed in range(20):
        assert find_score_drop(RunAnalysis(history({"reward/score": score}, 200, seed), [])).first_bad == first_bad
        assert find_score_drop(RunAnalysis(history({"reward/score": 0.05}, first_bad + 10, seed), [])) is None


def test_a_dip_that_was_made_good_or_undone_is_no_fall():
    dip = history({"reward/score": lambda share: 0.1 if 0.4 < share < 0.5 else 0.8}, 200)
    assert find_score_drop(RunAnalysis(dip, [])) is None
    assert (
        find_score_drop(RunAnalysis(dip[:100], []))
        and find_score_drop(RunAnalysis(dip[:100], [rollback(100, to=75)])) is None
    )


def test_a_validation_loss_that_turned_is_not_shown_as_a_gain():
    losses = [3, 2.4, 2.1, 2, 2.05, 2.3, 2.5, 2.6]
    rows = [(10 * at, {"train/loss": 3 - at / 3, "val/loss": loss}) for at, loss in enumerate(losses)]
    found = diagnose(Run(Path("run"), rows))
    assert found.verdict.title == "Overfitting" and "validation loss rose from 2.05 to 2.50" in found.verdict.summary


def test_published_collapses_are_placed_between_their_last_good_step_and_the_loss_of_half_their_gain(shared):
    folder = shared / "runs/public"
    for row in csv.DictReader((folder / "index.csv").read_text().splitlines()):
        if row["label"] in ("collapsed", "healthy"):
            drop = find_score_drop(RunAnalysis(read_run(folder / row["file"]).history, []))
            assert (drop is None) == (row["label"] == "healthy"), row["file"]
            assert not drop or int(row["last_good_step"]) - 1 <= drop.first_bad <= int(row["half_gain_lost_step"])


def test_a_long_run_is_judged_on_a_part_that_holds_its_brief_trouble():
    rows = history(iterations=12_000)
    for _, metrics in rows[7_001:7_004]:
        metrics["kl/step"] = 0.9
    analysis = RunAnalysis(rows, [])
    assert len(analysis.judged) < 6_000 and analysis.alarms["step"].since == 7_002


def test_events_of_one_iteration_are_told_together_with_the_rate_that_they_come_to():
    retry = "it fell, so go back to the weights of step 0, with the learning rate at 0.7 of its schedule (retry 1 of 3)"
    events = [
        Event(20, "LRBackoff", "adjust", "kl/step is high, so cut the learning rate to 0.11 of its schedule"),
        Event(20, "Rollback", "rollback", retry, restored_step=0),
    ]
    note = diagnose(Run(Path("run"), history(), events)).notes[0]
    skips = [Event(step, "GradientGuard", "skip", "a spike") for step in range(21, 500)]

    assert "Rollback: it fell" in note and "LRBackoff: kl/step is high" in note
    assert note.endswith("the rate is 0.077 of its schedule.")
    assert len(shown := notable(events + skips, 10)) <= 10 and shown[20] == events


@pytest.mark.parametrize(
    ("state", "events", "recorded", "told"),
    [
        ("finished", [], 60, "of iteration 60, the last."),
        ("finished", [rollback(20, to=0)], None, "of iteration 60, the last: training went on"),
        ("finished", [rollback(60, 45, "stop")], 60, "of iteration 45, which were put back at iteration 60."),
        ("finished", [rollback(60, to=0)], 60, "that the run began with"),
        ("crashed", [rollback(30, 25, "stop")], 30, "of iteration 25, from before the run was resumed."),
        ("interrupted", [], None, "from before the run was resumed."),
    ],
)
def test_the_delivered_weights_are_named(tmp_path, state, events, recorded, told):
    Status(state).write(write_run(tmp_path, history(), events))
    assert describe_final_weights(read_run(tmp_path)) == (
        None if state == "finished" else "No final weights were saved."
    )
    (tmp_path / "policy").mkdir()
    if recorded:
        record_final_weights(tmp_path, recorded)
    assert describe_final_weights(read_run(tmp_path)).startswith(f"`policy/` holds the weights {told}")
