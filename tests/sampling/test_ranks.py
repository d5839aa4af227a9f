"""Turns and resampling on two real ranks, against one process."""

import pytest
import torch

from lit_rlhf import UsageError
from tests.parallel.launch import on_ranks, report
from tests.sampling.test_shaping import only_long_prompts_vary
from tests.sampling.test_turns import TOOLS
from tests.tiny import Gradients, Run, read_jsonl, share_of_a, variety

pytestmark = pytest.mark.slow


async def uneven(episode):
    """One rank's episodes are over long before the other's."""
    for _ in range(len(episode.prompt.ids) // 2 + 1):
        await episode.generate(max_new_tokens=2)
        episode.add("k")


async def fails_on_rank_one(episode):
    await episode.generate(max_new_tokens=1)
    await episode.generate(max_new_tokens=1 // (1 - torch.distributed.get_rank()))


CASES = {
    "resampled": TOOLS | {"rewards": [only_long_prompts_vary], "resample_flat_groups": 4, "prompts_per_iteration": 2},
    "uneven": TOOLS | {"rollout_function": uneven, "shuffle": False},
    "one_rank_idle": TOOLS | {"prompts_per_iteration": 1, "samples_per_prompt": 1},
}
# A group lies across the two ranks.
METHODS = {
    "opo": {"algorithm": "opo", "policy_loss": "gmpo"},
    "gdpo": {"algorithm": "gdpo", "policy_loss": "sapo", "importance_level": "sequence", "max_response_kl": 0.01},
}
ODD_GROUPS = {"rewards": [share_of_a, variety], "prompts_per_iteration": 3, "samples_per_prompt": 4}


def gradients(folder, policy, data, **trainer):
    recorder, model = Gradients(), {"mini_batches": 1, "whiten_advantages": False, "critic_warmup_iterations": 0}
    Run(folder, policy, model, data, [recorder], max_steps=1, enable_checkpointing=False, **trainer)
    return recorder.updates


def gradient_under(method, folder, policy, **trainer):
    recorder = Gradients()
    Run(folder, policy, METHODS[method], ODD_GROUPS, [recorder], max_steps=1, enable_checkpointing=False, **trainer)
    return recorder.updates[0]


def on_each_rank(folder, policy):
    results = {case: gradients(folder / case, policy, data, devices=2) for case, data in CASES.items()}
    results |= {method: gradient_under(method, folder / method, policy, devices=2) for method in METHODS}
    recorder = Gradients()
    Run(folder / "shares", policy, callbacks=[recorder], max_steps=1, devices=2, enable_checkpointing=False)
    (rollout,) = recorder.rollouts
    with pytest.raises(UsageError, match="own_samples is this rank's part"):
        rollout.samples  # noqa: B018
    results["held"] = rollout.batch.own_rows, [len(each.response_ids) for each in rollout.own_samples]
    results["tokens"] = len(rollout.batch.ids), list(rollout.batch.lengths)
    try:
        gradients(folder / "failing", policy, {"rollout_function": fails_on_rank_one}, devices=2)
    except UsageError as error:
        results["error"] = str(error)
    report(folder, results)


@pytest.fixture(scope="module")
def two(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("two_ranks")
    return folder, on_ranks(on_each_rank, folder, tiny())


@pytest.mark.parametrize("case", CASES)
def test_the_number_of_ranks_leaves_responses_and_gradient_alone(two, tiny, tmp_path, case):
    folder, results = two
    expected = gradients(tmp_path, tiny(), CASES[case])

    sharded, single = (read_jsonl(run / "rollouts/step_000001.jsonl") for run in (folder / case, tmp_path))
    assert sharded == single and len(expected) == 2
    for result in results:
        torch.testing.assert_close(result[case], expected, atol=2e-5, rtol=1e-4)


@pytest.mark.parametrize("method", METHODS)
def test_so_it_does_where_an_advantage_needs_lengths_or_each_reward(two, tiny, tmp_path, method):
    expected = gradient_under(method, tmp_path, tiny())

    assert max(grad.abs().max() for grad in expected.values()) > 1e-3
    for result in two[1]:
        torch.testing.assert_close(result[method], expected, atol=2e-5, rtol=1e-4)


def test_a_rank_holds_the_tokens_of_its_own_responses_and_the_lengths_of_all(two):
    (first_rows, first), (second_rows, second) = (result["held"] for result in two[1])
    assert (first_rows, second_rows) == ([0, 1], [2, 3])
    assert [result["tokens"] for result in two[1]] == [(sum(first), first + second), (sum(second), first + second)]


def test_an_error_in_one_ranks_episode_reaches_both(two):
    assert all("ZeroDivisionError" in result["error"] for result in two[1])
