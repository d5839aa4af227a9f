"""Where nothing can be asked: in a replay, and in somebody's own module."""

import pytest

from benchmarks.public_runs import replay_all, tally
from lit_rlhf.callbacks import Rollback
from lit_rlhf.callbacks.replay import replay
from lit_rlhf.conditions import Drop
from tests.callbacks.scripted import play, rows_of, told

CLIFF = {"reward/score": [0.8, 0.82] * 10 + [0.2, 0.22] * 5, "response/length": 200}


@pytest.mark.parametrize(
    ("entropy", "action", "words"),
    [
        ([1] * 30, "warn", "the reward or the prompts have changed"),
        ([1] * 20 + [2] * 10, "rollback", "the policy is to blame"),
    ],
)
def test_a_cliff_is_the_policys_fault_only_if_the_policy_moved(tmp_path, entropy, action, words):
    columns = CLIFF | {"actor/entropy": entropy}
    (event,) = replay([Rollback(Drop("reward/score", smooth=5))], list(enumerate(rows_of(columns), 1)), 30)
    play(tmp_path, [Rollback(Drop("reward/score", smooth=5))], columns)
    step, reason = told(tmp_path)[0]

    assert (event.step, event.action) == (step, action)
    assert all(f"judged from the metrics alone, {words}" in text for text in (event.reason, reason))


def test_published_collapses_are_caught_and_published_healthy_runs_are_left_alone(shared):
    counts = tally(replay_all(shared / "runs/public"))

    assert counts["caught in time"] >= 8 and counts["collapses called healthy"] == 0
    assert counts["rolled back or stopped"] == 0 and counts["adjusted"] <= 2 and counts["called healthy"] >= 22
