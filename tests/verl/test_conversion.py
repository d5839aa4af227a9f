import pytest
import yaml

from lit_rlhf.algorithms.kl import KLPenalty
from lit_rlhf.algorithms.presets import ALGORITHMS
from lit_rlhf.errors import UsageError
from lit_rlhf.verl import learning
from lit_rlhf.verl.conversion import convert
from lit_rlhf.verl.defaults import DEFAULTS, in_full
from lit_rlhf.verl.draft import KeyStatus
from lit_rlhf.verl.values import parse_value

ACTOR, ROLLOUT = "actor_rollout_ref.actor", "actor_rollout_ref.rollout"
OVERLONG, CORRECTION = "reward_model.overlong_buffer", "algorithm.rollout_correction.rollout_is"
REJECTION = "algorithm.rollout_correction.rollout_rs"


def options(command):
    """The config, flat, with each class under its name."""

    def flat(value, path):
        if isinstance(value, list) and value and isinstance(value[0], dict):
            return {key: each for entry in value for key, each in flat(entry, path).items()}
        if isinstance(value, dict) and "class_path" in value:
            return flat(value["init_args"], value["class_path"])
        if isinstance(value, dict) and not path.endswith(("sources", "kwargs", "_args")):
            return {key: each for name in value for key, each in flat(value[name], f"{path}.{name}").items()}
        return {path.lstrip("."): value}

    return flat(yaml.safe_load(convert(command.split()).config), "")


def test_an_absent_key_takes_verls_default_and_not_ours():
    expected = {
        "model.algorithm": "ppo",
        "model.lam": 1.0,
        "model.value_clip": 0.5,
        "model.weight_decay": 0.01,
        "model.kl_coef": 0.0,
        "model.use_reference": False,
        "model.importance_cap": None,
        "model.gradient_checkpointing": True,
        "model.mini_batches": 4,
        "data.prompts_per_iteration": 1024,
        "data.samples_per_prompt": 1,
        "data.max_new_tokens": 512,
        "data.overlong_prompts": "refuse",
        "DualClip.bound": 3.0,
        "trainer.max_epochs": 30,
        "trainer.precision": "bf16-mixed",
    }
    found = options("")
    assert expected.items() <= found.items()
    assert not any("Logger" in option for option in found)


@pytest.mark.parametrize(
    ("command", "expected"),
    [
        (
            "algorithm=grpo actor.optim.lr=2e-6 actor.clip_ratio=0.18 actor.use_dual_clip=True",
            {"model.algorithm": "grpo", "model.actor_lr": 2e-6, "model.clip_high": 0.18, "DualClip.bound": 3},
        ),
        ("actor.use_dual_clip=False", {"DualClip.bound": "absent"}),
        (f"{ACTOR}.clip_ratio_high=0.28 {ACTOR}.clip_ratio_c=10", {"model.clip_low": 0.2, "DualClip.bound": 10}),
        (
            f"{ACTOR}.policy_loss.loss_mode=cispo {ACTOR}.clip_ratio_low=10",
            {"model.policy_loss": "cispo", "model.clip_low": 1, "DualClip.bound": "absent"},
        ),
        (
            "algorithm.adv_estimator=grpo algorithm.norm_adv_by_std_in_grpo=false",
            {"model.algorithm": "dr_grpo", "model.loss_aggregation": "token-mean", "model.lam": "absent"},
        ),
        (f"data.train_batch_size=512 {ACTOR}.ppo_mini_batch_size=32 {ROLLOUT}.n=16", {"model.mini_batches": 16}),
        (f"data.max_response_length=1024 {ACTOR}.ppo_micro_batch_size_per_gpu=4", {"model.micro_batch_tokens": 6144}),
        (f"{ACTOR}.ppo_micro_batch_size=16 trainer.n_gpus_per_node=4", {"model.micro_batch_tokens": 4096}),
        (f"{ACTOR}.use_dynamic_bsz=True {ACTOR}.ppo_micro_batch_size_per_gpu=4", {"model.micro_batch_tokens": 16384}),
        (
            f"{ACTOR}.use_kl_loss=True algorithm.kl_ctrl.kl_coef=0.5",
            {"model.kl_in": "loss", "model.kl_coef": 0.001, "model.kl_estimator": "k3"},
        ),
        (
            "algorithm.use_kl_in_reward=True algorithm.kl_ctrl.type=adaptive algorithm.kl_ctrl.target_kl=0.02",
            {"model.kl_estimator": "k1", "AdaptiveKL.rule": "verl", "AdaptiveKL.target": 0.02},
        ),
        (f"{ACTOR}.entropy_coeff=0.01", {"EntropyBonus.coef": 0.01}),
        (
            f"{ACTOR}.optim.lr_warmup_steps_ratio=0.1 trainer.total_training_steps=200",
            {"model.lr_warmup_iterations": 20},
        ),
        ("actor_rollout_ref.model.path=m critic.model.path=m", {"model.policy": "m", "model.critic": "absent"}),
        ("model.path=m critic.model.path=${actor_rollout_ref.model.path}2", {"model.critic": "m2"}),
        ("model.lora_rank=64", {"model.lora_rank": 64, "model.lora_alpha": 16}),
        ("data.truncation=left", {"data.overlong_prompts": "cut_left"}),
        ("data.truncation=left data.filter_overlong_prompts=True", {"data.overlong_prompts": "drop"}),
        (
            "+data.apply_chat_template_kwargs.enable_thinking=False",
            {"data.chat_template_args": {"enable_thinking": False}},
        ),
        (
            "rollout.top_k=-1 rollout.val_kwargs.n=8 rollout.val_kwargs.temperature=0.6 rollout.val_kwargs.top_k=20",
            {"data.top_k": None, "data.val_samples_per_prompt": 8, "data.val_temperature": 0.6, "data.val_top_k": 20},
        ),
        ("rollout.val_kwargs.temperature=1 rollout.val_kwargs.do_sample=False", {"data.val_temperature": 0}),
        (
            "algorithm.filter_groups.enable=True algorithm.filter_groups.max_num_gen_batches=10 "
            "algorithm.filter_groups.metric=acc +reward.reward_kwargs.overlong_buffer_cfg.enable=True "
            "+reward_model.reward_kwargs.overlong_buffer_cfg.len=128",
            {"data.resample_flat_groups": 9, "data.resample_by": "by_source", "OverlongPenalty.buffer_tokens": 128},
        ),
        *(
            (f"{OVERLONG}.enable=True {OVERLONG}.len=128 {more}", {"OverlongPenalty.weight": weight})
            for more, weight in (("", 0.5), ("custom_reward_function.path=r.py", 1), ("data.train_files=gsm8k/a", 1))
        ),
        (f"{CORRECTION}=token {CORRECTION}_threshold=0.5_5.0", {"model.importance_bounds": [0.5, 5]}),
        (f"{CORRECTION}=sequence", {"model.importance_level": "sequence", "model.importance_cap": 2}),
        (
            f"{REJECTION}=seq_mean_k1,seq_mean_k3 {REJECTION}_threshold=0.5_1.25,0.01",
            {"model.geometric_bounds": [0.8, 2], "model.max_response_kl": 0.01},
        ),
        (f"{REJECTION}=seq_mean_k1 {REJECTION}_threshold=2", {"model.geometric_bounds": [0.5, 2]}),
        (
            "actor.policy_loss.loss_mode=sapo actor.tau_neg=1.1",
            {"model.sapo_taus": [1, 1.1], "model.clip_low": "absent", "model.loss_aggregation": "seq-mean-token-mean"},
        ),
        ("actor.policy_loss.loss_mode=geo_mean", {"model.policy_loss": "gmpo", "DualClip.bound": "absent"}),
        (
            "algorithm=opo actor.policy_loss.loss_mode=dppo_kl actor.clip_ratio_c=20",
            {"model.algorithm": "opo", "model.policy_loss": "dppo_kl", "DualClip.bound": 20},
        ),
        (
            "algorithm=gdpo +algorithm.gdpo_reward_keys=[score,format] +algorithm.gdpo_reward_weights=[1,0.5]",
            {"model.gdpo_weights.compute_score": 1, "model.gdpo_weights.compute_score_format": 0.5},
        ),
        (f"{ACTOR}.clip_ratio_c=inf {ACTOR}.grad_clip=1_000.0", {"DualClip.bound": 1e9, "model.max_grad_norm": 1000}),
        (f"{CORRECTION}=token {CORRECTION}_threshold=3", {"model.importance_cap": 3}),
        (
            "custom_reward_function.path=r.py +custom_reward_function.reward_kwargs={scale:2}",
            {"FunctionReward.function": "r.py:compute_score", "FunctionReward.kwargs": {"scale": 2}},
        ),
        ("reward.reward_model.enable=True reward.reward_model.model_path=rm", {"ClassifierReward.model": "rm"}),
        (
            "actor.fsdp_config.param_offload=True rollout.tensor_model_parallel_size=2",
            {"VLLMEngine.offload_trainer": True, "VLLMEngine.tensor_parallel_size": 2},
        ),
        (
            "actor.fsdp_config.offload_policy=True actor.fsdp_config.fsdp_size=8 trainer.nnodes=2",
            {"ShardedStrategy.cpu_offload": True, "ShardedStrategy.shard_size": 8, "trainer.num_nodes": 2},
        ),
        ("actor.fsdp_config.fsdp_size=32 trainer.nnodes=1", {"ShardedStrategy.shard_size": "absent"}),
        ("actor.megatron.tensor_model_parallel_size=4", {"ShardedStrategy.tensor_parallel_size": 4}),
        ("actor.megatron.pipeline_model_parallel_size=2", {"ShardedStrategy.pipeline_parallel_size": 2}),
        ("actor.megatron.expert_model_parallel_size=8", {"ShardedStrategy.expert_parallel_size": 8}),
        ("actor.veomni.expert_parallel_size=4", {"ShardedStrategy.expert_parallel_size": 4}),
        ("actor.router_replay.mode=R2", {"model.routing_replay": "trainer"}),
        ("actor.megatron.router_replay.mode=R3", {"model.routing_replay": "sampler"}),
        ("actor.megatron.router_replay.mode=disabled", {"model.routing_replay": "none"}),
        (
            "trainer.logger=['console','wandb'] trainer.project_name=p trainer.experiment_name=007",
            {"WandbLogger.name": "007", "trainer.default_root_dir": "checkpoints/p/007", "ckpt_path": "last"},
        ),
        ("actor.ppo_epochs=2 ++actor_rollout_ref.actor.ppo_epochs=3", {"model.update_epochs": 3}),
        ("actor.ppo_epochs=2 ~actor.ppo_epochs", {"model.update_epochs": 1}),
    ],
)
def test_a_keys_meaning_carries_over(command, expected):
    found = options(command)
    assert {option: found.get(option, "absent") for option in expected} == expected


@pytest.mark.parametrize(
    ("command", "status", "reason"),
    [
        ("algorithm.kl_ctrl.kl_coef=0.1", KeyStatus.NOT_NEEDED, "verl ignores it too"),
        ("algorithm=grpo critic.optim.lr=1", KeyStatus.NOT_NEEDED, "no critic"),
        ("critic.grad_clip=1.0", KeyStatus.NOT_NEEDED, "shares the actor's"),
        ("critic.grad_clip=2.0", KeyStatus.UNSUPPORTED, "which is 1.0"),
        ("actor.use_kl_loss=True algorithm.use_kl_in_reward=True", KeyStatus.UNSUPPORTED, "one KL penalty"),
        ("actor.use_kl_loss=True actor.kl_loss_type=kl", KeyStatus.CHANGED, "k3+"),
        ("algorithm.adv_estimator=gpg", KeyStatus.UNSUPPORTED, "has grpo"),
        ("actor.policy_loss.loss_mode=kl_cov", KeyStatus.UNSUPPORTED, "has ppo"),
        ("algorithm=gdpo algorithm.use_kl_in_reward=True", KeyStatus.CHANGED, "never reads the KL"),
        (f"{REJECTION}_threshold=2 {REJECTION}=token_k2", KeyStatus.UNSUPPORTED, "only seq_mean_k1"),
        ("actor.megatron.virtual_pipeline_model_parallel_size=2", KeyStatus.UNSUPPORTED, "not interleaved"),
        ("actor.megatron.virtual_pipeline_model_parallel_size=1", KeyStatus.NOT_NEEDED, "switched off"),
        ("ref.megatron.pipeline_model_parallel_size=2", KeyStatus.NOT_NEEDED, "as the actor is"),
        ("ref.megatron.expert_model_parallel_size=8", KeyStatus.NOT_NEEDED, "as the actor is"),
        ("actor.megatron.expert_tensor_parallel_size=2", KeyStatus.UNSUPPORTED, "never split"),
        ("actor.megatron.expert_tensor_parallel_size=1", KeyStatus.NOT_NEEDED, "switched off"),
        ("rollout.enable_rollout_routing_replay=True", KeyStatus.NOT_NEEDED, "R3"),
        ("rollout.multi_turn.enable=True", KeyStatus.UNSUPPORTED, "rollout_function"),
        ("rollout.name=sglang", KeyStatus.CHANGED, "vLLM samples"),
        ("data.train_batch_size=8 actor.ppo_mini_batch_size=3", KeyStatus.CHANGED, "4 responses each"),
        ("actor.optim.lr_warmup_steps_ratio=0.1", KeyStatus.UNSUPPORTED, "lr_warmup_iterations"),
        ("trainer.logger=[wandb,mlflow]", KeyStatus.UNSUPPORTED, "mlflow is left out"),
        ("data.train_batchsize=3", KeyStatus.UNSUPPORTED, "Did you mean 'data.train_batch_size'?"),
        ("data.seed=${oc.env:SEED}", KeyStatus.UNRESOLVED, "oc.env"),
    ],
)
def test_a_key_that_does_not_carry_over_gets_its_reason(command, status, reason):
    found = convert(command.split()).statuses[command.split()[-1].partition("=")[0]]
    assert found[0] is status and reason in found[1]


@pytest.mark.parametrize("context", ["", "algorithm=grpo actor.use_kl_loss=True rollout.name=hf"])
def test_every_known_key_changes_the_config_or_is_reported(context):
    examples = {bool: ["True", "False"], int: ["3", "-1"], float: ["0.3", "0"], list: ["[a]"], str: ["a"]}
    plain = convert(context.split()).config
    for name, default in DEFAULTS.items():
        for value in examples[default if isinstance(default, type) else type(default)]:
            try:
                result = convert([*context.split(), f"{in_full(name)}={value}"])
            except UsageError as error:
                assert in_full(name) in str(error)
                continue
            if in_full(name) in result.carried:
                assert result.config != plain and in_full(name) in result.config
            else:
                assert "not known" not in result.statuses[in_full(name)][1], name


def test_our_names_exist():
    assert set(learning.ALGORITHMS.values()) <= ALGORITHMS.keys()
    for estimator in learning._IN_LOSS.values():
        assert KLPenalty.choose(estimator, "reward").estimator == estimator


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        ("algorithm=gpro", "Did you mean 'grpo'?"),
        ("data.train_batch_size=many", "data.train_batch_size must be a whole number, not 'many'"),
        ("actor.use_kl_loss=yes", "must be True or False"),
        ("actor.ppo_mini_batch_size=0", "must be above 0"),
    ],
)
def test_a_value_that_verl_would_refuse_is_refused(command, cause):
    with pytest.raises(UsageError) as error:
        convert([command])
    assert cause in str(error.value)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-6", 1e-6),
        ("0.", 0.0),
        ("no", "no"),
        ("007", "007"),
        ("'5'", "5"),
        ("['/a b', \"c,d\", hdfs://e/f]", ["/a b", "c,d", "hdfs://e/f"]),
        ("{a:1, b:[True,null]}", {"a": 1, "b": [True, None]}),
        ("[open", "[open"),
    ],
)
def test_values_are_read_as_hydra_reads_them(text, value):
    assert parse_value(text) == value and type(parse_value(text)) is type(value)


def test_text_stays_text_in_the_config():
    path = "a: [b] # c\n\x1b[2Jtrainer: 'd\" \\"
    config = convert([f"model.path={path}", "data.train_files=[yes, 'a: b']"]).config
    assert yaml.safe_load(config)["model"]["policy"] == path and "\x1b" not in config
    assert yaml.safe_load(config)["data"]["train_files"] == ["yes", "a: b"]
