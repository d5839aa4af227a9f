import asyncio
import functools
import math

import pytest

from lit_rlhf import UsageError
from lit_rlhf.rewards import FunctionReward, GSM8KReward
from lit_rlhf.rewards.mix import RewardMix
from lit_rlhf.rollout import Prompt, Sample
from tests.tiny import build_model, read_jsonl

SAMPLES = [Sample(Prompt("p", "x", {"level": 2}), "x"), Sample(Prompt("q", "x", {"level": 3}), "y")]


def scores(reward, samples=SAMPLES):
    return [verdict.score for verdict in reward(samples)]


def plain(response, ground_truth, level):
    return level * (response == ground_truth)


def verl(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": 2 * (solution_str == ground_truth) * extra_info.get("factor", 1), "other": 7}


async def verl_waiting(solution_str, **others):
    await asyncio.sleep(0)
    return verl(solution_str=solution_str, **others)  # so it must get no other arguments than in verl


def test_verls_function_is_told_the_turns_and_its_other_numbers_are_logged(fit):
    def graded(data_source, solution_str, ground_truth, extra_info):
        more = {"acc": "a" in solution_str.split(), "pred": "7", "steps": [1, 2], "seldom": None}
        return {"score": extra_info["num_turns"] + len(extra_info["rollout_reward_scores"])} | more

    async def two_turns(episode):
        await episode.generate(max_new_tokens=2)
        episode.add("k")
        await episode.generate()

    plain = fit(data={"rewards": [graded], "val_files": [{"prompt": "m m"}]}, max_steps=1)
    responses = [row["response"].split() for row in read_jsonl(plain.folder / "rollouts/step_000001.jsonl")]
    with_tool = fit(data={"rewards": [graded], "rollout_function": two_turns}, max_steps=1)

    assert plain.column("reward/score") + with_tool.column("reward/score") == [2, 4]
    assert plain.column("reward/graded_acc") == [sum("a" in words for words in responses) / 4]
    assert len(plain.column("val/graded_acc")) == 2 and plain.column("reward/graded_pred") == []


def verl_batch(data_sources, solution_strs, ground_truths, extra_infos):
    return [verl(*row) for row in zip(data_sources, solution_strs, ground_truths, extra_infos, strict=True)]


def trl(prompts, completions, ground_truth, **columns):
    columns["log_metric"]("seen", len(prompts))
    return [level * (c == truth) for c, truth, level in zip(completions, ground_truth, columns["level"], strict=True)]


async def trl_waiting(completions, **_):
    return [2, 0]


class Callable:
    def __call__(self, completion_ids, **_):
        return [2, len(completion_ids[1])]


@pytest.mark.parametrize("workers", [0, 2])
@pytest.mark.parametrize(
    "function",
    [plain, verl, verl_waiting, verl_batch, trl, trl_waiting, Callable(), functools.partial(plain, ground_truth="x")],
)
def test_signatures(function, workers):
    reward = FunctionReward(function, workers=workers)
    reward.check([sample.prompt for sample in SAMPLES])
    assert scores(reward) == [2, 0]


def test_a_function_gets_its_kwargs_and_the_progress_of_the_run():
    def curriculum(completions, trainer_state, factor, **_):
        return [factor * trainer_state.global_step / trainer_state.max_steps] * len(completions)

    mix = RewardMix([FunctionReward(curriculum, kwargs={"factor": 10})])
    mix.check([sample.prompt for sample in SAMPLES])
    mix.set_progress(step=3, max_steps=6, epoch=0)

    assert [score.total for score in mix(SAMPLES)] == [5, 5]
    with pytest.raises(UsageError, match=r"takes no 'levle'\. Did you mean 'level'"):
        FunctionReward(plain, kwargs={"levle": 1})


def test_a_function_loads_from_a_file_or_an_import_path(tmp_path):
    (tmp_path / "mine.py").write_text("def length(response):\n    return len(response)\n")

    assert scores(FunctionReward(f"{tmp_path}/mine.py:length")) == [1, 1]
    assert scores(FunctionReward("tests.tiny.share_of_a")) == [0, 0]
    with pytest.raises(UsageError, match=r"no function 'lenght'\. Did you mean 'length'"):
        FunctionReward(f"{tmp_path}/mine.py:lenght")


@pytest.mark.parametrize("given", [GSM8KReward, "lit_rlhf.rewards:GSM8KReward"])
def test_a_reward_class_is_not_taken_for_a_function(given):
    with pytest.raises(UsageError, match=r"GSM8KReward is a Reward class.*class_path.*GSM8KReward\(\)"):
        FunctionReward(given)


def test_an_argument_that_no_column_fills_is_found_before_training():
    with pytest.raises(UsageError, match=r"takes 'levle'.*It can take: .*level"):
        FunctionReward(lambda response, levle: 0).check([SAMPLES[0].prompt])


@pytest.mark.parametrize(
    ("lacking", "message"),
    [(Prompt("p", "x"), "no column 'level'"), (Prompt("p", None, {"level": 1}), "no ground truth")],
)
def test_one_prompt_that_lacks_an_argument_is_found_before_training(lacking, message):
    with pytest.raises(UsageError, match=message):
        FunctionReward(plain).check([SAMPLES[0].prompt, lacking])


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda response: 1 / 0, r"raised ZeroDivisionError at .*test_functions.py, line \d+"),
        (lambda response: "good", "must give a number, None or a dict with a score, not 'good'"),
        (lambda response: {"reward": 1}, "a dict with a score"),
        (lambda completions: [1], "gave 1 scores for 2 responses"),
        (lambda completions: 1, "must give a list of scores"),
    ],
)
def test_a_function_that_never_works_ends_the_run_at_once(function, message):
    with pytest.raises(UsageError, match=message):
        RewardMix([FunctionReward(function)])(SAMPLES)


def test_missing_scores_are_told_apart():
    results = {"a": 1, "b": None, "c": math.nan, "d": -math.inf}
    verdicts = FunctionReward(lambda response: results[response])([Sample(Prompt("p"), text) for text in "abcde"])

    assert [verdict.score for verdict in verdicts] == [1, None, None, None, None]
    assert [verdict.outcome for verdict in verdicts] == ["scored", "abstained", "invalid", "invalid", "crashed"]


USERS_FILE = """
import re

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    assert data_source == "openai/gsm8k" and extra_info["split"] == "train" and re.fullmatch(r"[-\\d,]+", ground_truth)
    return {"score": solution_str.count("a") / 10, "acc": False}

def brevity(completions, **kwargs):
    return [-float(len(completion[0]["content"].split())) for completion in completions]
"""


def test_verls_file_trains_with_a_function_for_verl_and_one_for_trl(fit, shared, tmp_path):
    (tmp_path / "mine.py").write_text(USERS_FILE)
    rewards = [FunctionReward(f"{tmp_path}/mine.py:{name}") for name in ("compute_score", "brevity")]
    data = {"train_files": shared / "data/gsm8k/verl_train.parquet", "rewards": rewards}
    run = fit(policy=build_model(tmp_path / "model", n_positions=256), model={"algorithm": "grpo"}, data=data)

    for row in read_jsonl(run.folder / "rollouts/step_000002.jsonl"):
        assert row["score"] == pytest.approx(row["response"].count("a") / 10 - len(row["response"].split()))
    assert min(run.column("actor/grad_norm")) > 0 and run.column("reward/compute_score_crashed") == [0, 0]
