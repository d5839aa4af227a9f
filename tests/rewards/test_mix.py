import math

import pytest
import torch

from lit_rlhf import UsageError
from lit_rlhf.rewards import (
    BySourceReward,
    FunctionReward,
    GSM8KReward,
    LengthPenalty,
    OverlongPenalty,
    Reward,
    Verdict,
)
from lit_rlhf.rewards.mix import RewardMix
from lit_rlhf.rollout import Prompt, Sample
from tests.tiny import Gradients

SAMPLES = [Sample(Prompt("p", origin=f"a.jsonl, line {line}"), "x", (5, 6)) for line in (1, 2, 3)]


class Given(Reward):
    def __init__(self, name, *scores, weight=1.0):
        super().__init__(name, weight)
        self.scores = scores

    def __call__(self, samples):
        return self.scores


def totals(*rewards):
    return [None if math.isnan(score.total) else score.total for score in RewardMix(rewards)(SAMPLES)]


def test_parts_are_weighted_and_one_that_abstains_is_left_out():
    scored, _, unscored = RewardMix([Given("a", 2, 2, None, weight=0.5), Given("b", None, 3, None)])(SAMPLES)

    assert (scored.total, scored.parts["a"]) == (1, 2)
    assert math.isnan(scored.parts["b"]) and math.isnan(unscored.total)


def test_a_failed_part_does_not_pass_for_zero():
    with pytest.warns(UserWarning, match=r"'a' gave no score to 1 of 3 responses\. For a.jsonl, line 2, it gave nan"):
        assert totals(Given("a", 1, math.nan, 0), Given("format", 1, 1, 1)) == [2, None, 1]


def test_a_score_that_training_cannot_hold_is_missing():
    with pytest.warns(UserWarning, match=r"it gave 1e\+39"):
        assert totals(Given("a", 1e39, Verdict(math.inf), 1)) == [None, None, 1]


def test_a_verdicts_score_becomes_a_plain_float():
    verdicts = Given("a", Verdict(torch.tensor(0.5), "right"), Verdict(True), torch.tensor(2)).verdicts(SAMPLES)
    assert [repr(verdict.score) for verdict in verdicts] == ["0.5", "1.0", "2.0"] and verdicts[0].outcome == "right"


def test_neither_a_penalty_nor_a_part_that_is_only_logged_makes_a_response_scored():
    penalties = [LengthPenalty(0.25), OverlongPenalty(3, 2), FunctionReward(lambda response: -1, is_shaping=True)]

    assert totals(Given("a", 3, None, 0), *penalties, Given("logged", 1, 1, None, weight=0)) == [1, None, -2]
    assert totals(LengthPenalty(0.25, free_tokens=1)) == [-0.25] * 3


def test_the_overlong_penalty_is_dapos():
    samples = [Sample(Prompt("p"), "x", (5,) * length) for length in (1, 16, 17, 19, 20, 25)]
    assert OverlongPenalty(max_tokens=20, buffer_tokens=4)(samples) == [0, 0, -0.25, -0.75, -1, -1]


@pytest.mark.parametrize(("scores", "message"), [([1], "gave 1 scores for 3"), (["good"] * 3, "must give a number")])
def test_a_class_that_breaks_the_contract_is_named(scores, message):
    with pytest.raises(UsageError, match=f"'a' {message}"):
        totals(Given("a", *scores))


@pytest.mark.filterwarnings("ignore:The reward")
def test_a_spell_of_missing_scores_passes_and_a_lasting_one_ends_the_run():
    reward = Given("a")
    mix = RewardMix([reward])
    good, bad = (1, 1, math.nan), (1, math.nan, math.nan)
    for reward.scores in [good, *[bad] * 9, good, *[bad] * 9]:
        mix(SAMPLES)

    with pytest.raises(UsageError, match=r"2 of 3 responses, and to too few in 10 batches in a row.*it gave nan"):
        mix(SAMPLES)


@pytest.mark.filterwarnings("ignore:The reward")
def test_the_batches_of_one_validation_count_as_one_iteration():
    mix = RewardMix([reward := Given("a", 1, 1, 1)])
    mix(SAMPLES)
    reward.scores = (math.nan,) * 3
    for step in [*range(1, 10), *[9] * 20]:
        mix.set_progress(step, 100, 0)
        mix(SAMPLES)

    mix.set_progress(10, 100, 0)
    with pytest.raises(UsageError, match="in a row"):
        mix(SAMPLES)


def test_a_reward_that_has_never_given_a_score_ends_the_run_sooner():
    mix = RewardMix([Given("a", None, None, None)])
    mix(SAMPLES), mix(SAMPLES)
    with pytest.raises(UsageError, match=r"3 batches in a row.*it gave None"):
        mix(SAMPLES)


def test_to_abstain_for_ever_is_no_fault_while_another_reward_scores():
    mix = RewardMix([Given("a", None, None, None), Given("b", 1, 1, 1)])
    assert {score.total for _ in range(20) for score in mix(SAMPLES)} == {1}


def test_a_run_goes_on_through_crashes_and_counts_them(fit):
    def fragile(response):
        return len(response) / (not response.strip().startswith(("a", "b", "c")))

    recorder = Gradients()
    with pytest.warns(UserWarning, match="raised ZeroDivisionError"):
        run = fit(model={"algorithm": "grpo"}, data={"rewards": [fragile]}, callbacks=[recorder])

    crashes = [sum(s.response.strip().startswith(("a", "b", "c")) for s in r.samples) for r in recorder.rollouts]
    assert run.column("reward/fragile_crashed") == run.column("reward/unscored") == crashes and min(crashes) > 0
    assert all(gradient.isfinite().all() for update in recorder.updates for gradient in update.values())


def sourced(source, response, truth="4"):
    return Sample(Prompt("q", truth, {"data_source": source}, "a.parquet, row 1"), response)


def test_without_a_reward_verls_sources_pick_their_graders():
    samples = [
        sourced("openai/gsm8k", "#### 4"),
        sourced("DigitalLearningGmbH/MATH-lighteval", r"\boxed{0.5}", r"\frac12"),
        sourced("aime2024", "Answer: 005"),
        sourced("openai/gsm8k", "No idea."),
        sourced("searchR1_nq", "<answer>Paris</answer>", {"target": ["Lutetia", "paris"]}),
    ]
    mix = RewardMix([])
    mix.check([sample.prompt for sample in samples])
    scores = mix(samples)

    assert [score.total for score in scores] == [1, 1, 0, 0, 1]
    assert [score.counts["by_source_wrong"] for score in scores] == [0, 0, 1, 0, 0]
    assert [score.counts["by_source_unparsed"] for score in scores] == [0, 0, 0, 1, 0]


def test_sources_are_checked_without_looking_up_each_prompt():
    class Stored(list):
        def __getitem__(self, index):
            pytest.fail("a run's store unpacks a whole block for each prompt that is looked up")

    rows = [("gsm8k", "4"), ("searchR1_nq", "Paris"), ("gsm8k", "Rome")]
    with pytest.raises(UsageError, match="'Rome' is not a number"):
        BySourceReward().check(Stored(sourced(source, "", truth).prompt for source, truth in rows))


def test_ones_own_sources_come_first():
    reward = BySourceReward({"openai/*": GSM8KReward(strict=True, weight=2)}, default=GSM8KReward())
    samples = [sourced("openai/gsm8k", "#### 4"), sourced("openai/gsm8k", "A: 4"), sourced("mine", "A: 4")]
    assert [verdict.score for verdict in reward(samples)] == [2, 0, 1]


@pytest.mark.parametrize(
    ("source", "message"), [("openai/gsm8", "Did you mean 'openai/gsm8k'"), (None, "data.rewards")]
)
def test_an_unknown_source_is_found_before_training(source, message):
    with pytest.raises(UsageError, match=f"a.parquet, row 1.*{message}"):
        RewardMix([]).check([sourced(source, "").prompt])


def test_a_sharded_reward_is_called_on_a_rank_that_has_none_of_its_rows():
    class Sharded(Reward):
        calls = 0

        def start(self, device):
            self.is_sharded = True  # as a ClassifierReward finds out only now

        def __call__(self, samples):
            self.calls += 1
            return [1] * len(samples)

    sharded = Sharded("model")
    reward = BySourceReward(default=sharded)
    reward.check([sourced("gsm8k", "").prompt, sourced("chat", "").prompt])
    reward.start(torch.device("cpu"))
    reward.verdicts([sourced("gsm8k", "")]), reward.verdicts([])
    assert sharded.calls == 2
