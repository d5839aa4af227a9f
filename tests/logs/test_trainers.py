"""Each trainer's names, in the releases that differ, and advice in its options."""

import re
from pathlib import Path

import pytest

from lit_rlhf.history.reading import read_logs
from lit_rlhf.logs import trainers
from lit_rlhf.logs.log import ReadOptions
from lit_rlhf.logs.options import in_their_options
from lit_rlhf.logs.summary import summarize_log

SCORE, KL, LENGTH, CUT, ENTROPY = "reward/score", "kl/ref", "response/length", "response/truncated", "actor/entropy"
LINES = {
    "verl 0.2": (
        "step:5 - critic/kl:0.010 - critic/score/mean:0.500 - actor/entropy_loss:0.300 - actor/lr:0.000",
        trainers.VERL_WITH_KL_IN_REWARD,
        {SCORE: 0.5, KL: 0.01, ENTROPY: 0.3, "actor/lr": None},
    ),
    "verl 0.9": (
        "step:5 - critic/score/mean:0.5 - actor/entropy:0.3 - actor/entropy_loss:9 - rollout_corr/k3_kl:0.001",
        trainers.VERL,
        {SCORE: 0.5, ENTROPY: 0.3, "kl/engine": 0.001},
    ),
    "TRL 0.14": (
        "{'loss': 0.0, 'completion_length': 90.0, 'rewards/f': 0.25, 'reward': 0.5, 'kl': 0.01, 'step': 5}",
        trainers.TRL,
        {SCORE: 0.5, KL: 0.01, LENGTH: 90, "reward/f": 0.25, "train/loss": None},
    ),
    "a share that is none": (
        "{'completions/mean_length': 90, 'completions/clipped_ratio': -6.9, 'reward': 0.5, 'step': 5}",
        trainers.TRL,
        {LENGTH: 90, CUT: None},
    ),
    "TRL's PPO": (
        "{'objective/kl': 30, 'objective/entropy': 45, 'objective/scores': 0.5, 'policy/entropy_avg': 1, 'step': 5}",
        trainers.TRL_PPO,
        {SCORE: 0.5, KL: None, ENTROPY: 1},
    ),
    "TRL 0.11": (
        '{"_step": 5, "objective/kl": 30, "env/reward_mean": 0.5, "tokens/responses_len_mean": 60}',
        trainers.TRL_FIRST_PPO,
        {SCORE: 0.5, KL: 0.5},
    ),
    "TRL's DPO": (
        '{"step": 5, "loss": 0.6, "learning_rate": 1e-6, "epoch": 1, "rewards/accuracies": 0.7, "rewards/chosen": 1}',
        trainers.TRANSFORMERS,
        {"train/loss": 0.6, "train/accuracy": 0.7, SCORE: None},
    ),
    "ms-swift 3": (
        "{'train_speed(iter/s)': 0.02, 'completion_length': 74, 'response_clip_ratio': 0.25, 'reward': 0.5, "
        "'epoch': 0.0, 'global_step/max_steps': '5/8724', 'elapsed_time': '2m 25s'}",
        trainers.SWIFT,
        {SCORE: 0.5, LENGTH: 74, CUT: 0.25},
    ),
    "ms-swift 4": (
        '{"reward": 0.5, "reward_std": 1, "entropy/mean": 0.3, "global_step/max_steps": "5/9", "memory(GiB)": 70}',
        trainers.SWIFT,
        {SCORE: 0.5, ENTROPY: 0.3},
    ),
    "OpenRLHF's console": (
        "\x1b[36m(PPOTrainer pid=1)\x1b[0m INFO 06-01 10:00:00 ppo_trainer.py:547] ✨ Global step 5: "
        "{'actor_lr': 1e-06, 'reward': np.float64(0.5), 'kl': 0.01, 'vllm_kl': 0.001, 'response_length': 40.5}",
        trainers.OPENRLHF,
        {SCORE: 0.5, KL: 0.01, "kl/engine": 0.001, LENGTH: 40.5},
    ),
    "OpenRLHF in a logger": (
        '{"train/global_step": 5, "train/actor_lr": 1, "eval/eval_a_pass1": 0.5, "eval/eval_b_pass1": 1}',
        trainers.OPENRLHF,
        {"val/score": 0.75},
    ),
}


@pytest.mark.parametrize(("line", "trainer", "expected"), LINES.values(), ids=LINES)
def test_a_trainer_is_known_by_its_names(line, trainer, expected):
    Path("log").write_text(f"{line}\n")
    (log,) = read_logs(Path("log"), ReadOptions())
    ((step, metrics),) = log.history

    assert (step, log.naming.trainer) == (5, trainer) and f"from {trainer.name}" in summarize_log(log)[0]
    assert {name: metrics.get(name) for name in expected} == expected


@pytest.mark.parametrize(
    ("trainer", "expected"),
    [
        (trainers.TRL, "Try `learning_rate=1e-06`. Raise `beta`. Use `use_vllm=False`. See `kl/engine`."),
        (
            trainers.VERL_WITH_KL_IN_REWARD,
            "Try `actor_rollout_ref.actor.optim.lr=1e-06`. Raise `algorithm.kl_ctrl.kl_coef`. See `kl/engine`.",
        ),
    ],
)
def test_advice_keeps_only_what_the_trainer_has_an_option_for(trainer, expected):
    advice = "Try `--model.actor_lr 1e-06`. Add `OverlongPenalty`. Raise `--model.kl_coef`. "
    advice += "Use `--data.engine TorchEngine`. See `kl/engine`."
    assert (in_their_options(advice, trainer), in_their_options(advice, trainers.OURS)) == (expected, advice)


def test_every_option_that_is_translated_is_still_advised():
    package = Path(trainers.__file__).parents[1]
    source = "".join(
        file.read_text() for folder in ("report", "conditions") for file in (package / folder).glob("*.py")
    )
    ours = {
        option
        for each in vars(trainers).values()
        if isinstance(each, trainers.Trainer)
        for option in each.options or ()
    }
    assert ours and [option for option in ours if not re.search(f"{re.escape(option)}[ `]", source)] == []
