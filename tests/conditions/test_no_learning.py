import pytest

from lit_rlhf.conditions import NoLearning
from tests.conditions.streams import reasons

LEARNING = {
    "reward/score": 0.3,
    "reward/flat_groups": 0.4,
    "response/truncated": 0.1,
    "response/unanswered": 0.1,
    "response/length": 10,
    "kl/step": 1e-3,
    "actor/lr": 1e-6,
}
FLAT = {"reward/score": 0, "reward/flat_groups": 1}


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        (FLAT | {"response/truncated": 1, "response/unanswered": 1}, "100% of the responses are cut off"),
        (FLAT | {"response/unanswered": 0.95}, "found no answer in 95% of the responses"),
        (FLAT, "in 100% of the groups all responses score alike"),
        ({"kl/step": 1e-7}, "far too low: kl/step is only 1e-07. Try --model.actor_lr 3.0e-05"),
    ],
)
def test_it_names_the_first_cause_once(changes, words):
    ((step, reason),) = reasons(NoLearning(), [LEARNING | changes] * 30).items()
    assert step == 8 and words in reason


@pytest.mark.parametrize(
    "rows",
    [
        [LEARNING] * 30,
        [LEARNING | {"response/truncated": 1}] * 30,
        [LEARNING | {"kl/step": 1e-9 * step**2, "actor/lr": 1e-8 * step} for step in range(1, 30)],
        [LEARNING | {"kl/step": 1e-6, "response/length": 4000}] * 30,
        [LEARNING] * 20 + [LEARNING | {"reward/score": 1, "reward/flat_groups": 1, "kl/step": 1e-9}] * 20,
    ],
    ids=["learning", "completions", "warm-up", "long responses", "solved"],
)
def test_it_is_silent_where_nothing_stands_in_the_way(rows):
    assert reasons(NoLearning(), rows) == {}
