"""Which rewards are the task, and which are penalties and bonuses that a callback may turn down."""

import pytest

from lit_rlhf.rewards import FunctionReward, GSM8KReward, LengthPenalty, RegexReward, Reward
from lit_rlhf.rewards.mix import RewardMix
from lit_rlhf.rollout import Prompt, Sample


class Own(Reward):
    def __call__(self, samples):
        return [0.7] * len(samples)


def function(body, **options):
    return FunctionReward(body, name="own", workers=0, **options)


@pytest.mark.parametrize(
    ("rewards", "penalties"),
    [
        ([GSM8KReward(), LengthPenalty(0.1)], ["length"]),
        ([GSM8KReward(), RegexReward("####")], ["regex"]),
        ([GSM8KReward(), function(lambda response: 0.5)], ["own"]),
        ([Own("main"), function(lambda response: -1.0)], ["own"]),
        ([GSM8KReward(), function(lambda response: 0.5, weight=2)], []),
        ([GSM8KReward(), function(lambda response, target: 0.5)], []),
        ([GSM8KReward(), Own("main")], []),
        ([RegexReward("####"), function(lambda response, ground_truth: 0.1)], []),
    ],
    ids=["length", "format", "bonus", "deduction", "weighs more", "reads a column", "unknown", "small grader"],
)
def test_in_doubt_a_reward_is_the_tasks(rewards, penalties):
    mix = RewardMix(rewards)
    (scores,) = mix([Sample(Prompt("q", "4", {"target": 4}), "#### 4", (1, 2))])

    assert list(mix.penalty_weights) == penalties
    assert scores.task == (pytest.approx(scores.total - scores.parts[penalties[0]]) if penalties else None)
