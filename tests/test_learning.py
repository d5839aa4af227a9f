"""Each algorithm learns, and PPO with a KL penalty learns the right thing."""

import itertools

import pytest
import torch
from transformers import AutoModelForCausalLM

from lit_rlhf.algorithms import kl
from lit_rlhf.algorithms.presets import ALGORITHMS
from lit_rlhf.rewards import FunctionReward, OverlongPenalty
from tests.tiny import Unpacked, build_model, share_of_a, write_jsonl

pytestmark = pytest.mark.slow

WORDS = ["x", "y", "z"]
PAIRS = list(itertools.product(range(3), repeat=2))
# The best second word depends on the first, so the penalty on later states matters.
REWARD = torch.tensor([[1.0, 0.0, 0.0], [0.6, 0.7, 0.6], [0.0, 0.2, 0.4]])


@pytest.mark.parametrize("algorithm", ALGORITHMS)
def test_every_algorithm_learns_to_say_a(fit, algorithm):
    model = {"algorithm": algorithm, "actor_lr": 3e-3, "kl_coef": 0.001}
    data = {"samples_per_prompt": 8}
    if algorithm == "dapo":  # the best response is the longest
        data |= {"rewards": [share_of_a, OverlongPenalty(6, 1, weight=0)], "resample_flat_groups": 0}
    run = fit(model=model, data=data, max_steps=20, enable_checkpointing=False)
    scores = run.column("reward/score")

    assert scores[0] < 0.2 and sum(scores[-3:]) / 3 > 0.7


def distribution(folder):
    """Over the nine responses of two words."""
    ids = torch.tensor([(0, *pair) for pair in PAIRS])
    with torch.no_grad():
        logprobs = AutoModelForCausalLM.from_pretrained(folder)(ids).logits[:, :-1].log_softmax(-1)
    return logprobs.gather(-1, ids[:, 1:, None]).sum((1, 2)).exp()


@pytest.fixture
def distance_from_optimum(fit, tmp_path):
    """The total variation between the trained policy and reference × exp(reward / β)."""
    policy = build_model(tmp_path / "model", words=WORDS, n_layer=1, tie_word_embeddings=False)

    def reward(response):
        return REWARD[tuple(map(WORDS.index, response.split()))]

    def train(beta, **model):
        data = {"train_files": write_jsonl(tmp_path / "x.jsonl", ["x"]), "max_new_tokens": 2}
        data |= {"rewards": [FunctionReward(reward, workers=0)], "prompts_per_iteration": 1, "samples_per_prompt": 192}
        model |= {"kl_coef": beta, "actor_lr": 3e-3, "critic_lr": 3e-3, "lr_schedule": "linear", "mini_batches": 1}
        quick = {"callbacks": [Unpacked()], "save_rollouts": False}  # so many tiny responses are slower packed
        run = fit(policy=policy, model=model, data=data, max_steps=80, enable_checkpointing=False, **quick)

        optimum = distribution(policy) * (REWARD.flatten() / beta).exp()
        optimum /= optimum.sum()
        assert (distribution(policy) - optimum).abs().sum() / 2 > 0.1
        return float((distribution(run.folder / "policy") - optimum).abs().sum() / 2)

    return train


TOLERANCE = 0.02


@pytest.mark.parametrize("beta", [0.25, 1.0])
def test_ppo_converges_to_the_known_optimum(distance_from_optimum, beta):
    assert distance_from_optimum(beta) < TOLERANCE


def test_so_does_the_exact_kl_in_reward_and_loss(distance_from_optimum):
    assert distance_from_optimum(0.25, kl_in="both", whiten_advantages=False) < TOLERANCE


@pytest.mark.filterwarnings("ignore:.*reverse KL")
@pytest.mark.parametrize("estimator", ["k2", "k3", "exact"])
def test_a_wrong_estimator_misses_it(distance_from_optimum, estimator):
    assert distance_from_optimum(0.25, kl_estimator=estimator) > 3 * TOLERANCE


def test_a_wrong_sign_misses_it(distance_from_optimum, monkeypatch):
    monkeypatch.setitem(kl.ESTIMATORS, "k1", lambda logprobs, ref_logprobs: ref_logprobs - logprobs)
    assert distance_from_optimum(0.25) > 3 * TOLERANCE
