"""What each trainer calls our metrics and our options.

A trainer is recognised by its metrics' names, with or without the prefixes `train/` and `eval/`. The names were read in
the source of verl 0.2 to 0.9.1, TRL 0.14 to 1.20, ms-swift 3.2 to 4.6, and OpenRLHF 0.5.9 to 0.11.2. Where a pattern
fits several names, or `--rename` gives several the same name, they are averaged. `--rename` overrules these names. A
log's own names stay, so a preset may watch any of them. A log with no usable metric is refused, with the names that it
holds.

- In TRL's PPO, `objective/kl` and `objective/entropy` are sums over a response. The KL is divided by the length where
  that is logged, and is left out where it is not.
- verl's older releases print three decimals, so a learning rate of 0.000 is left out.
- From an unknown trainer, `kl` is not taken, since it may be to the reference or to the last step. In a row whose
  `split`, `mode`, `phase` or `stage` is `val`, `eval` or `test`, each name gets the prefix `eval_`.
"""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from lit_rlhf.conditions.metric_names import (
    ACCURACY,
    DIVERSITY,
    ENGINE_KL,
    ENTROPY,
    FLAT_GROUPS,
    GRAD_NORM,
    KL,
    KL_COEF,
    LENGTH,
    LOSS,
    RATE,
    SCORE,
    SCORE_STD,
    STEP_KL,
    TRUNCATED,
    VALIDATION,
    VALIDATION_LOSS,
)

CLIPPED = "actor/clip_fraction"


@dataclass(frozen=True)
class Trainer:
    name: str
    marks: str  # a pattern for the names that give it away
    # Patterns for theirs, best first. Where one fits several, such as a score for each data set, the mean is taken.
    metrics: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    # What to type in place of each of ours, with {} for the value. None if the options are ours.
    options: Mapping[str, str] | None = None
    sums: Mapping[str, str] = field(default_factory=dict)  # over each response, where ours is for each token
    has_sections: bool = False  # whether loggers get its names under train/ and eval/
    hints: Mapping[str, str] = field(default_factory=dict)  # how to make it log one of ours
    checkpoint_prefix: str = ""  # of the folders that it saves, where that is known


OURS = Trainer("lit-rlhf", DIVERSITY)

VERL = Trainer(
    "verl",
    r"critic/(score|rewards)/mean|actor/(ppo_kl|pg_clipfrac)|response_length/mean|val-core/.*|val/test_score/.*",
    {
        SCORE: ("critic/score/mean", "critic/rewards/mean"),
        VALIDATION: (
            *(r"val-core/.*/mean@\d+", "val/test_score/.*"),
            *("val/success_rate", "val/.*/test_score"),  # verl-agent's
        ),
        KL: ("actor/reward_kl_penalty", "critic/kl", "actor/kl_loss"),
        KL_COEF: ("actor/reward_kl_penalty_coeff", "critic/kl_coeff", "actor/kl_coef"),
        STEP_KL: ("actor/ppo_kl",),
        ENGINE_KL: ("rollout_corr/k3_kl", "mismatch/mismatch_k3_kl"),
        ENTROPY: ("actor/entropy_loss",),
        CLIPPED: ("actor/pg_clipfrac",),
        "critic/loss": ("critic/vf_loss",),
        "critic/explained_variance": ("critic/vf_explained_var",),
        LENGTH: ("response_length/mean",),
        TRUNCATED: ("response_length/clip_ratio",),
        "time/iteration": ("timing_s/step",),
    },
    {
        "--model.actor_lr": "actor_rollout_ref.actor.optim.lr={}",
        "--model.kl_coef": "actor_rollout_ref.actor.kl_loss_coef={}",
        "--model.use_reference": "actor_rollout_ref.actor.use_kl_loss=True",
        "--data.prompts_per_iteration": "data.train_batch_size={}",
        "--data.samples_per_prompt": "actor_rollout_ref.rollout.n={}",
        "--data.max_new_tokens": "data.max_response_length={}",
        "--trainer.max_steps": "trainer.total_training_steps={}",
        "--config callbacks/entropy_bonus.yaml": "actor_rollout_ref.actor.entropy_coeff=0.001",
        "--config callbacks/adaptive_kl.yaml": "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive",
    },
    hints={VALIDATION: "trainer.test_freq", ENGINE_KL: "actor_rollout_ref.rollout.calculate_log_probs=True"},
    checkpoint_prefix="global_step_",
)
VERL_WITH_KL_IN_REWARD = replace(
    VERL,
    marks="actor/reward_kl_penalty|critic/kl",
    options={**(VERL.options or {}), "--model.kl_coef": "algorithm.kl_ctrl.kl_coef={}"},
)

_GRPO = {
    SCORE: ("reward",),
    VALIDATION: ("eval_reward",),
    SCORE_STD: ("reward_std",),
    FLAT_GROUPS: ("frac_reward_zero_std",),
    KL: ("kl",),
    ENTROPY: ("entropy",),
    GRAD_NORM: ("grad_norm",),
    RATE: ("learning_rate",),
    CLIPPED: ("clip_ratio/region_mean", "clip_ratio"),
    LENGTH: ("completions/mean_length", "completion_length"),
    TRUNCATED: ("completions/clipped_ratio",),
}
TRL = Trainer(
    "TRL",
    r"completions/mean_length|completion_length|frac_reward_zero_std|reward_std",
    _GRPO,
    {
        "--model.actor_lr": "learning_rate={}",
        "--model.kl_coef": "beta={}",
        "--data.prompts_per_iteration": "gradient_accumulation_steps={}",
        "--data.samples_per_prompt": "num_generations={}",
        "--data.max_new_tokens": "max_completion_length={}",
        "--data.mask_truncated": "mask_truncated_completions=True",
        "--data.engine TorchEngine": "use_vllm=False",
        "--trainer.max_steps": "max_steps={}",
        "--config callbacks/entropy_bonus.yaml": "entropy_coef=0.001",
    },
    has_sections=True,
    hints={VALIDATION: "eval_strategy='steps'", KL: "a beta above 0"},
    checkpoint_prefix="checkpoint-",
)
TRL_PPO = Trainer(
    "TRL",
    "objective/scores",  # also of online DPO, and of RLOO before it took GRPO's names
    {
        SCORE: ("objective/scores",),
        STEP_KL: ("policy/approxkl_avg",),
        ENTROPY: ("policy/entropy_avg",),
        GRAD_NORM: ("grad_norm",),
        RATE: ("lr", "learning_rate"),
        CLIPPED: ("policy/clipfrac_avg",),
        "critic/loss": ("loss/value_avg",),
    },
    {
        "--model.actor_lr": "learning_rate={}",
        "--model.kl_coef": "kl_coef={}",
        "--data.prompts_per_iteration": "gradient_accumulation_steps={}",
        "--data.max_new_tokens": "response_length={}",
        "--trainer.max_steps": "total_episodes={}",
    },
    sums={KL: "objective/kl"},
    has_sections=True,
    checkpoint_prefix="checkpoint-",
)
TRL_FIRST_PPO = Trainer(
    "TRL",
    "env/reward_mean|ppo/mean_scores",
    {
        SCORE: ("env/reward_mean", "ppo/mean_scores"),
        SCORE_STD: ("env/reward_std", "ppo/std_scores"),
        KL_COEF: ("objective/kl_coef",),
        STEP_KL: ("ppo/policy/approxkl",),
        ENTROPY: ("ppo/policy/entropy",),
        RATE: ("ppo/learning_rate",),
        CLIPPED: ("ppo/policy/clipfrac",),
        "critic/loss": ("ppo/loss/value",),
        "critic/explained_variance": ("ppo/val/var_explained",),
        LENGTH: ("tokens/responses_len_mean",),
    },
    {
        "--model.actor_lr": "learning_rate={}",
        "--model.kl_coef": "init_kl_coef={}",
        "--data.prompts_per_iteration": "batch_size={}",
        "--data.max_new_tokens": "max_new_tokens={}",
        "--config callbacks/adaptive_kl.yaml": "adap_kl_ctrl=True",
    },
    sums={KL: "objective/kl"},
)
SWIFT = Trainer(
    "ms-swift",
    r"train_speed\(.*\)|memory\(GiB\)|entropy/mean",
    _GRPO
    | {
        ENTROPY: ("entropy/mean",),
        TRUNCATED: ("completions/clipped_ratio", "response_clip_ratio"),
        ENGINE_KL: ("rollout_correction/k3_kl",),
    },
    {
        "--model.actor_lr": "--learning_rate {}",
        "--model.kl_coef": "--beta {}",
        "--data.prompts_per_iteration": "--gradient_accumulation_steps {}",
        "--data.samples_per_prompt": "--num_generations {}",
        "--data.max_new_tokens": "--max_completion_length {}",
        "--data.mask_truncated": "--overlong_filter true",
        "--data.engine TorchEngine": "--use_vllm false",
        "--trainer.max_steps": "--max_steps {}",
    },
    has_sections=True,
    hints={VALIDATION: "--val_dataset", KL: "a --beta above 0", ENTROPY: "--log_entropy true"},
    checkpoint_prefix="checkpoint-",
)
OPENRLHF = Trainer(
    "OpenRLHF",
    "actor_lr|ppo_clip_ratio|group_reward_std|rollout/reward_mean",
    {
        SCORE: ("reward", "rollout/reward_mean"),
        VALIDATION: ("eval_.*_pass1",),
        SCORE_STD: ("rollout/reward_std", "group_reward_std"),
        KL: ("kl",),
        STEP_KL: ("ppo_kl",),
        ENGINE_KL: ("vllm_kl",),
        ENTROPY: ("entropy_loss",),
        GRAD_NORM: ("actor_grad_norm",),
        RATE: ("actor_lr",),
        CLIPPED: ("ppo_clip_ratio",),
        "critic/loss": ("critic_loss",),
        "critic/grad_norm": ("critic_grad_norm",),
        LENGTH: ("response_length", "rollout/response_length_mean"),
        TRUNCATED: ("rollout/truncated_rate", "response_clip_ratio"),
    },
    # Its options were all renamed, and a log does not say which release wrote it.
    {
        "--model.actor_lr": "--actor.adam.lr {}` or, in older releases, `--actor_learning_rate {}",
        "--model.kl_coef": "--algo.kl.init_coef {}` or, in older releases, `--init_kl_coef {}",
        "--data.prompts_per_iteration": "--rollout.batch_size {}` or, in older releases, `--rollout_batch_size {}",
        "--data.samples_per_prompt": "n_samples_per_prompt",
        "--data.max_new_tokens": "--rollout.max_new_tokens {}` or, in older releases, `--generate_max_len {}",
        "--trainer.max_steps": "num_episodes",
        "--config callbacks/entropy_bonus.yaml": "--actor.entropy_coef` or, in older releases, `--entropy_loss_coef",
        "--config callbacks/adaptive_kl.yaml": "--algo.kl.target` or, in older releases, `--kl_target",
    },
    has_sections=True,
    hints={ENTROPY: "an entropy coefficient, which may be 0"},
    checkpoint_prefix="global_step",
)
# SFT, reward models and DPO, under TRL or whatever else builds on it.
TRANSFORMERS = Trainer(
    "transformers' Trainer",
    "learning_rate",
    {
        LOSS: ("loss",),
        VALIDATION_LOSS: ("eval_loss",),
        "train/accuracy": ("rewards/accuracies", "accuracy"),
        ACCURACY: ("eval_rewards/accuracies", "eval_accuracy"),
        "train/chosen_reward": ("rewards/chosen",),
        "train/rejected_reward": ("rewards/rejected",),
        "train/grad_norm": ("grad_norm",),
        "train/lr": ("learning_rate",),
    },
    {
        "--model.lr": "learning_rate={}",
        "--model.lr_warmup_iterations": "warmup_steps={}",
        "--data.val_files": "eval_dataset",
    },
    has_sections=True,
    checkpoint_prefix="checkpoint-",
)
# Somebody's own loop. A plain `kl` may be to the reference or to the last step, so it is left to --rename.
UNKNOWN = Trainer(
    "an unknown trainer",
    ".*",
    {
        SCORE: ("reward", "(mean|avg)_rewards?", "rewards?[_/](mean|avg)"),
        VALIDATION: ("(eval|val)[_/]reward",),
        ENTROPY: ("entropy",),
        GRAD_NORM: ("grad_norm",),
        RATE: ("learning_rate", "lr"),
        LENGTH: ("response_length",),
    },
    {
        "--model.actor_lr": "learning rate = {}",
        "--model.lr": "learning rate = {}",
        "--model.kl_coef": "KL coefficient = {}",
        "--data.prompts_per_iteration": "batch size = {}",
        "--data.samples_per_prompt": "group size = {}",
        "--data.max_new_tokens": "max_new_tokens = {}",
        "--trainer.max_steps": "number of steps = {}",
        "--config callbacks/entropy_bonus.yaml": "entropy coefficient = 0.001",
    },
    has_sections=True,
)
_OF_RL = re.compile(r"(.*[/_])?(reward|kl|scores?|advantages?)([/_].*)?")


def recognise(names: Collection[str]) -> Trainer:
    plain = {without_section(name) for name in names}

    def fits(trainer: Trainer) -> bool:
        return any(re.fullmatch(trainer.marks, name) for name in plain)

    if fits(OURS):
        return OURS
    known = next(filter(fits, (VERL_WITH_KL_IN_REWARD, VERL, TRL_FIRST_PPO, TRL_PPO, OPENRLHF)), None)
    if known:
        return known
    is_transformers = {"loss", "epoch", "learning_rate"} <= plain
    if fits(TRL) or (is_transformers and "reward" in plain):
        return SWIFT if fits(SWIFT) else TRL
    if is_transformers and ("margin" in plain or not any(map(_OF_RL.fullmatch, plain))):
        return TRANSFORMERS
    has_our_names = any(name in names for name in (SCORE, KL, ENTROPY, LENGTH, GRAD_NORM, VALIDATION, LOSS))
    return OURS if has_our_names and "reward" not in plain else UNKNOWN


def without_section(name: str) -> str:
    """The name that the trainer had, before it sent `eval_reward` to a logger as `eval/reward`."""
    name = name.replace(" ", "_")  # as in a spreadsheet's header
    return f"eval_{name[5:]}" if name.startswith("eval/") else name.removeprefix("train/")
