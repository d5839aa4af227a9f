import math

import pytest
import torch

from lit_rlhf import Objective, UsageError
from lit_rlhf.algorithms.advantages import dr_grpo
from lit_rlhf.engines import TorchEngine
from lit_rlhf.errors import EngineError
from lit_rlhf.rollout import Prompt, Rollout, Sample, Scores
from lit_rlhf.sampling.shaping import Shaping
from lit_rlhf.training.advantages import AdvantageEstimation
from lit_rlhf.training.metrics import rollout_metrics
from tests.sampling.test_staleness import Watcher
from tests.tiny import Gradients, read_jsonl, read_metrics, share_of_a

ESTIMATE = AdvantageEstimation(dr_grpo, 1.0, 1.0, whiten=False)
IN_ORDER = {"prompts_per_iteration": 2, "samples_per_prompt": 4, "shuffle": False}
LONG_PROMPTS = ["d e f g h", "l m a b c d e", "k k a f"]  # the third, fifth and eighth of the file


def rollout_of(scores, lengths=None, **extras):
    """One group. A response of three tokens is truncated."""
    samples = [Sample(Prompt("p"), "r", (1,) * length, length == 3) for length in lengths or [1] * len(scores)]
    logprobs = [[0.0] * len(sample.response_ids) for sample in samples]
    return Rollout.collate(samples, logprobs, list(map(Scores, scores)), len(scores), **extras)


def only_long_prompts_vary(prompt, response):
    return sum(map(ord, response)) / 100 if prompt in LONG_PROMPTS else 1.0


@pytest.mark.filterwarnings("ignore:.*mask_truncated left in")
@pytest.mark.parametrize(("lengths", "loss"), [([2, 3, 3], 1.0), ([3, 3, 3], 0.0)])
def test_masked_responses_leave_the_losss_denominator_too(lengths, loss):
    mask, *_ = ESTIMATE(Shaping(True, None, False)(rollout_of([1.0, 0.0, 0.0], lengths)), None, None)
    zeros = torch.zeros(mask.shape)
    assert float(Objective()(zeros, zeros, zeros - 1, mask).value) == loss


def test_a_masked_response_is_out_of_the_baseline_but_in_the_logs():
    rollout = Shaping(True, None, False)(rollout_of([1.0, 0.0, -10.0], [1, 1, 3]))

    assert ESTIMATE(rollout, None, None)[1].tolist() == [0.5, -0.5, 0, 0, 0]
    assert (rollout_metrics(rollout)["reward/score"], rollout_metrics(rollout)["reward/unscored"]) == (-3, 0)


def test_scores_are_clipped_and_then_normalised_by_all_so_far():
    shaping = Shaping(False, (0, 4), True)
    assert shaping(rollout_of([0.35] * 8)).training_scores.tolist() == [0] * 8
    rollout = shaping(rollout_of([-7.0, 2.0, math.nan, 99.0], greedy_scores=torch.tensor([9.0] * 4).double()))

    seen = torch.tensor([0.35] * 8 + [0, 2, 4], dtype=torch.float64)
    expected = (torch.tensor([0, 2, math.nan, 4]) - seen.mean()).double() / seen.std()
    torch.testing.assert_close(rollout.training_scores, expected, equal_nan=True)
    assert rollout.greedy_scores[0] == rollout.training_scores[3] and rollout.scores[3] == 99


def test_the_first_scores_are_normalised_without_a_deviation_to_go_by():
    greedy = torch.tensor([5.0]).double()
    assert Shaping(False, None, True)(rollout_of([math.nan], greedy_scores=greedy)).greedy_scores == 5
    assert Shaping(False, None, True)(rollout_of([2.0], greedy_scores=greedy)).greedy_scores == 3
    assert Shaping(False, None, True)(rollout_of([3.0, 1.0])).training_scores[0] == pytest.approx(0.5**0.5)


def test_a_score_too_large_for_fp32_is_missing_unless_it_is_clipped():
    rollout = rollout_of([1e12, -1.5e12, math.inf])
    with pytest.warns(UserWarning, match=r"beyond ±1e\+12"):
        assert Shaping(False, None, True)(rollout).training_scores.isnan().tolist() == [False, True, True]
    assert Shaping(False, (-1, 1), False)(rollout).training_scores.tolist() == [1, -1, 1]


@pytest.mark.parametrize("clip", [(1, 0), (1, 1), (0, 1, 2)])
def test_a_clip_needs_a_low_and_a_high(clip):
    with pytest.raises(UsageError, match="low below high"):
        Shaping(False, clip, False)


def test_flat_groups_are_replaced_by_the_next_prompts_and_the_logs_stay_fair(fit):
    data = IN_ORDER | {"rewards": [only_long_prompts_vary]}
    options = {"model": {"algorithm": "grpo"}, "enable_checkpointing": False}
    plain, run = fit(data=data, max_steps=1, **options), fit(data=data | {"resample_flat_groups": 3}, **options)

    trained = [[row["prompt"] for row in read_jsonl(file)[::4]] for file in sorted((run.folder / "rollouts").iterdir())]
    assert trained == [LONG_PROMPTS[:2], [LONG_PROMPTS[2], LONG_PROMPTS[0]]]
    assert run.column("sampling/rounds") == [3, 3] and run.column("sampling/flat_groups_left") == [0, 0]
    assert run.column("reward/flat_groups") == [1, 0.5]
    for name in ("reward/score", "response/length", "response/distinct_2"):
        assert run.column(name)[:1] == plain.column(name)
    assert plain.column("actor/grad_norm")[0] < 1e-6 < run.column("actor/grad_norm")[0]


def test_resampling_has_a_bound_and_can_go_by_one_reward(fit):
    data = IN_ORDER | {"rewards": [only_long_prompts_vary, share_of_a], "resample_flat_groups": 1}
    with pytest.warns(UserWarning, match="too few groups with unequal scores after 2 rounds"):
        run = fit(data=data | {"resample_by": "only_long_prompts_vary"}, max_steps=1, enable_checkpointing=False)

    assert [row["prompt"] for row in read_jsonl(run.folder / "rollouts/step_000001.jsonl")[::4]] == ["d e f g h", "a"]
    assert run.column("sampling/rounds") == [2] and run.column("sampling/flat_groups_left") == [0.5]


class FailsOnce(TorchEngine):
    calls = 0

    def generate(self, requests, sampling):
        self.calls += 1
        if self.calls == 5:  # the second round of the second iteration
            raise EngineError("It broke.")
        return super().generate(requests, sampling)


def test_a_run_that_failed_between_two_rounds_resumes_exactly(fit, tmp_path):
    data = IN_ORDER | {"rewards": [only_long_prompts_vary], "resample_flat_groups": 3, "normalize_scores": True}
    recorder = Gradients()
    recorder.on_train_start = lambda *_: None
    unbroken = fit(data=data, max_steps=3, callbacks=[recorder])
    with pytest.raises(EngineError, match="Iteration 1 is saved"):
        fit(folder=tmp_path / "broken", data=data | {"engine": FailsOnce()}, max_steps=3)
    resumed = fit(folder=tmp_path / "broken", data=data, max_steps=3, ckpt_path="last")

    torch.testing.assert_close(resumed.weights(), unbroken.weights(), atol=0, rtol=0)
    assert read_metrics(resumed.folder, without_times=True) == read_metrics(unbroken.folder, without_times=True)
    assert float(recorder.rollouts[0].training_scores.std()) == pytest.approx(1)


class Overlapping(TorchEngine):
    overlap = True


def test_under_overlap_the_batch_that_is_sampled_ahead_is_the_one_after_the_last_round(fit):
    recorder = Watcher()
    data = IN_ORDER | {"rewards": [only_long_prompts_vary], "resample_flat_groups": 3, "engine": Overlapping()}
    fit(data=data, callbacks=[recorder], enable_checkpointing=False)

    assert [each.origin.is_stale for each in recorder.rollouts[1].rounds] == [True, False, False]
    assert [rollout.origin.is_stale for rollout in recorder.rollouts] == [False, True]


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        ({"resample_flat_groups": 2}, "samples_per_prompt to 2 or more"),
        ({"resample_by": "share_a"}, "Did you mean 'share_of_a'"),
    ],
)
def test_options_that_cannot_work_are_refused(fit, data, cause):
    with pytest.raises(UsageError, match=cause):
        fit(data=data)
