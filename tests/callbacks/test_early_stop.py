import math

import pytest

from lit_rlhf import Objective, UsageError
from lit_rlhf.callbacks import (
    EarlyStop,
    Rollback,
)
from lit_rlhf.callbacks.hooks import snapshots
from lit_rlhf.conditions import Above, Plateau
from lit_rlhf.parallel.background import wait_for_writes
from tests.callbacks.scripted import Scripted, play, run, told


def delivered(folder, stop, columns, **attributes):
    """The step whose weights the run ends with."""
    return int(play(folder, [stop], columns, **attributes).clock)


@pytest.mark.parametrize(
    ("scores", "options", "step"),
    [
        ([1, 3, 2, 2, 2, 2], {}, 2),
        ([1, 3, 3, 2, 2, 2, 2], {}, 2),  # a tie is no record
        ([3, 1, 2, 2, 2, 2], {"mode": "min"}, 2),
        ([1, 2, 3, 4, 5, 6], {}, 2),  # the last three were followed by harm too soon
        ([1, 2, 3, 4, 5, 6], {"calm": 1}, 4),
        ([1, math.inf, 0, 0, 0, 0], {}, 1),
        ([1, 2, 3, 4, 5, 6], {"best": None}, 6),
    ],
    ids=str,
)
def test_it_delivers_the_best_weights_that_enough_calm_steps_followed(tmp_path, scores, options, step):
    columns = {"score": scores, "bad": [0] * (len(scores) - 1) + [1]}
    assert delivered(tmp_path, EarlyStop("bad > 0", **{"best": "score"} | options), columns) == step


def test_a_plateau_is_no_harm_so_the_best_weights_need_no_more_calm(tmp_path):
    assert delivered(tmp_path, EarlyStop(Plateau("score", 1), best="score"), {"score": [1, 2, 3, 2, 9]}) == 3
    assert told(tmp_path) == [
        (4, "score has not improved on 3 in 1 readings, so end the run with the weights of step 3")
    ]


def test_weights_that_breach_a_condition_set_no_record_though_it_has_not_fired(tmp_path):
    stop = EarlyStop([Above("bad", 0, patience=2), Plateau("score", 2)], best="score", calm=1)
    assert delivered(tmp_path, stop, {"score": [2, 1, 9, 0, 0], "bad": [0, 0, 1, 0, 0]}) == 1


@pytest.mark.parametrize(
    ("when", "options", "last", "step"),
    [
        ("reward/score > 0.9", {"best": "loss", "mode": "min"}, {"reward/score": 1}, 4),
        ("reward/score < 0.1", {"best": "loss", "mode": "min"}, {"reward/score": 0}, 1),
        ("loss < 0.1", {"best": "loss", "mode": "min"}, {"loss": 0}, 4),
        ("loss > 9", {"best": "loss", "mode": "min"}, {"loss": 99}, 1),
        ("reward/score > 0.9", {"best": "reward/score"}, {"reward/score": 1}, 4),
        ("reward/score > 0.9", {"best": "reward/score"}, {"reward/score": math.nan}, 1),
        (["reward/score > 0.9", "loss > 9"], {"best": "reward/score"}, {"reward/score": 1, "loss": 99}, 1),
    ],
    ids=str,
)
def test_the_live_weights_stay_if_a_score_reached_its_goal_and_nothing_else_is_wrong(
    tmp_path, when, options, last, step
):
    module = Scripted(lambda step: {"reward/score": 0.5, "loss": 1} | (last if step == 4 else {}))
    assert run(tmp_path, module, [EarlyStop(when, calm=1, **options)]) == step


@pytest.mark.parametrize(
    ("logged", "is_rl", "step"), [("reward/score", True, 5), ("reward/score", False, 8), ("other", True, 8)]
)
def test_by_default_an_rl_host_is_ranked_by_the_mean_of_three_training_scores(tmp_path, logged, is_rl, step):
    columns = {logged: [0, 0, 5, 4, 4, 1, 0, 0], "bad": [0] * 7 + [1]}
    host = {"objective": Objective()} if is_rl else {}
    assert delivered(tmp_path, EarlyStop("bad > 0", calm=1), columns, **host) == step


@pytest.mark.parametrize(("scores", "step"), [([9, 1, 2], 0), ([1, 2, 1, 1], 2)])
def test_it_ranks_by_validation_where_it_watches_that_and_the_start_takes_part(tmp_path, scores, step):
    module = Scripted(lambda step: {"bad": 0}, lambda step: {"val/score": float(scores[step // 2])})
    stop = EarlyStop([Plateau("val/score", 2), "bad > 0"])
    assert run(tmp_path, module, [stop], val_check_interval=2, num_sanity_val_steps=-1) == step


def test_weights_that_a_rollback_abandoned_are_not_the_best(tmp_path):
    callbacks = [EarlyStop("bad > 1", best="score", calm=1), Rollback("bad > 0", every_steps=99)]
    module = play(tmp_path, callbacks, {"score": [8, 9, 0, 1, 0, 0], "bad": [0, 0, 1, 0, 0, 2]})
    assert module.clock == 4


def test_its_copies_must_fit_and_leave_no_file_behind(tmp_path, monkeypatch):
    stop, columns = EarlyStop("score < 0", best="score", storage="disk"), {"score": [1, 2]}
    monkeypatch.setattr(snapshots, "free_disk", lambda _: 2 * 4 * 12)  # twice four copies of the weights
    play(tmp_path, [stop], columns)
    assert not list(tmp_path.glob("snapshots/*/*"))

    monkeypatch.setattr(snapshots, "free_disk", lambda _: 2 * 4 * 12 - 1)
    with pytest.raises(UsageError, match=r"EarlyStop's 4 snapshots need .* Lower calm"):
        play(tmp_path, [stop], columns)


def test_only_a_ranking_metric_that_the_user_named_must_be_logged():
    assert [EarlyStop("bad > 0", best=best).required_metrics() for best in ("auto", None, "score")] == [
        ["bad"],
        ["bad"],
        ["bad", "score"],
    ]


def test_a_stop_straight_after_a_rollback_still_delivers_the_best_weights(tmp_path):
    callbacks = [EarlyStop("bad > 1", best="score", calm=1), Rollback("bad > 0", calm=1, every_steps=2)]
    columns = {"score": [9, 0, 0, 0, None], "bad": [0, 0, 0, 1, 2]}
    assert play(tmp_path, callbacks, columns).clock == 1


def test_a_stop_that_the_trainer_defers_is_told_once(tmp_path):
    run(tmp_path, Scripted(lambda step: {"bad": 1}), [EarlyStop("bad > 0")], steps=3, min_epochs=1)
    assert len(told(tmp_path)) == 1


def test_it_holds_no_more_copies_than_it_made_room_for(tmp_path):
    def script(step):
        wait_for_writes()
        return {"score": step, "grad": len(list(tmp_path.glob("snapshots/*/*/*.pt")))}

    module = Scripted(script, lambda step: {"val": 0.0})  # until which no record is healthy
    run(tmp_path, module, [EarlyStop("val > 0", best="score", calm=2, storage="disk")], steps=5)
    assert module.moves == [1, 2, 3, 3, 3]


def test_a_rollback_trims_the_history_of_its_own_watch_for_a_collapse(tmp_path):
    stop = EarlyStop("bad > 9", best="reward/score")
    columns = {"reward/score": [1, 2, 3, 4, 5], "bad": [0, 0, 0, 1, 0]}
    play(tmp_path, [stop, Rollback("bad > 0", calm=1, every_steps=2)], columns)
    assert stop.collapse.values(key="reward/score") == [1, 2, 5]
