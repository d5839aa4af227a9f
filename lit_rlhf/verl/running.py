"""The keys that decide where and how long it runs: engine, devices, schedule, checkpoints and loggers."""

from lit_rlhf.verl.draft import Draft, KeyStatus

_ENGINE, _STRATEGY, _LOGGERS = "data.engine.VLLMEngine", "trainer.strategy.ShardedStrategy", "trainer.logger+[]"
_VLLM_OPTIONS = (
    "enforce_eager",
    "enable_chunked_prefill",
    "enable_prefix_caching",
    "max_num_batched_tokens",
    "max_num_seqs",
)
_BETWEEN_PHASES = ("actor.fsdp_config.param_offload", "actor.fsdp_config.optimizer_offload")
_PRECISIONS = {"bfloat16": "bf16-mixed", "bf16": "bf16-mixed", "float32": "32-true", "fp32": "32-true"}
NEVER = 1_000_000_000  # iterations


def carry_engine(draft: Draft) -> None:
    keys, name = draft.keys, "rollout.name"
    sizes = ("gpu_memory_utilization", "tensor_model_parallel_size", "dtype", "free_cache_engine")
    tuning = [f"rollout.{option}" for option in (*sizes, *_VLLM_OPTIONS)]
    offloads = any(keys[key] for key in _BETWEEN_PHASES)
    draft.report(KeyStatus.NOT_NEEDED, "nothing is offloaded unless that is asked for", *_BETWEEN_PHASES)
    if keys[name] in ("hf", "naive"):
        draft.put("data.engine", "TorchEngine", name)
        draft.report(KeyStatus.NOT_NEEDED, "it concerns vLLM, and the engine is TorchEngine", *tuning, *_BETWEEN_PHASES)
        return
    if not (keys[name] or offloads or any(key in keys.given for key in tuning)):
        return
    if keys[name] not in (None, "vllm"):
        draft.report(KeyStatus.CHANGED, f"vLLM samples in place of {keys[name]}", name)
    draft.put(f"{_ENGINE}.gpu_memory_utilization", keys["rollout.gpu_memory_utilization"], name, tuning[0])
    draft.copy(f"{_ENGINE}.tensor_parallel_size", "rollout.tensor_model_parallel_size")
    draft.copy(f"{_ENGINE}.dtype", "rollout.dtype")
    draft.copy(f"{_ENGINE}.sleep", "rollout.free_cache_engine")
    if offloads and keys["rollout.free_cache_engine"] is False:
        draft.report(KeyStatus.UNSUPPORTED, "offload_trainer needs free_cache_engine=True", *_BETWEEN_PHASES)
    elif offloads:
        draft.put(f"{_ENGINE}.offload_trainer", True, *_BETWEEN_PHASES)
    for option in _VLLM_OPTIONS:
        draft.copy(f"{_ENGINE}.options.{option}", f"rollout.{option}")


def carry_devices(draft: Draft) -> None:
    keys = draft.keys
    draft.copy("trainer.devices", "trainer.n_gpus_per_node")
    draft.copy("trainer.num_nodes", "trainer.nnodes")
    dtype = "actor.fsdp_config.dtype"
    draft.put("trainer.precision", draft.choose(dtype, _PRECISIONS, ("float16", "fp16"), instead="bfloat16"), dtype)
    if (keys["actor.strategy"] or "fsdp") in ("fsdp", "fsdp2"):
        draft.report(KeyStatus.NOT_NEEDED, "more than one process always means FSDP2", "actor.strategy")
    else:
        draft.report(KeyStatus.CHANGED, f"FSDP2 trains in place of {keys['actor.strategy']}", "actor.strategy")

    tensor, sequence = "actor.megatron.tensor_model_parallel_size", "actor.ulysses_sequence_parallel_size"
    shard, offload = "actor.fsdp_config.fsdp_size", "actor.fsdp_config.offload_policy"
    pipeline, expert = "actor.megatron.pipeline_model_parallel_size", "actor.megatron.expert_model_parallel_size"
    for option, key, is_wanted in (
        ("pipeline_parallel_size", pipeline, keys[pipeline] > 1),
        ("expert_parallel_size", expert, keys[expert] > 1),
        ("tensor_parallel_size", tensor, keys[tensor] > 1),
        ("sequence_parallel_size", sequence, keys[sequence] > 1),
        ("shard_size", shard, 0 < keys[shard] < keys.gpus),
        ("cpu_offload", offload, keys[offload]),
    ):
        if is_wanted:
            draft.copy(f"{_STRATEGY}.{option}", key)
        draft.report(KeyStatus.NOT_NEEDED, f"that is the default of the strategy's {option}", key)


def carry_routing_replay(draft: Draft) -> None:
    mode, asks_engine = "actor.router_replay.mode", "rollout.enable_rollout_routing_replay"
    if mode in draft.keys.given:
        choice = draft.choose(mode, {"disabled": "none", "r2": "trainer", "r3": "sampler"})
        draft.put("model.routing_replay", choice, mode, *[asks_engine] * (choice == "sampler"))
    draft.report(KeyStatus.NOT_NEEDED, "the engine is asked for its experts when router_replay.mode is R3", asks_engine)


def carry_schedule(draft: Draft) -> None:
    keys = draft.keys
    draft.copy("seed_everything", "data.seed")
    draft.copy("trainer.max_epochs", "trainer.total_epochs")
    draft.copy("trainer.max_steps", "trainer.total_training_steps")
    for option, key in (("trainer.val_check_interval", "trainer.test_freq"), ("checkpoint_every", "trainer.save_freq")):
        if keys[key] is not None and keys[key] <= 0:
            draft.put(option, NEVER, key, remark="only at the end")
        else:
            draft.copy(option, key)
    if (first := "trainer.val_before_train") in keys.given:
        batches, remark = (-1, "all of it") if keys[first] else (0, "")
        draft.put("trainer.num_sanity_val_steps", batches, first, remark=remark)
    draft.copy("keep_checkpoints", "trainer.max_actor_ckpt_to_keep")


def carry_outputs(draft: Draft) -> None:
    keys, resume = draft.keys, "trainer.resume_mode"
    project, experiment = names = ("trainer.project_name", "trainer.experiment_name")
    folder = keys["trainer.default_local_dir"]
    if folder:
        draft.copy("trainer.default_root_dir", "trainer.default_local_dir")
    elif keys[experiment]:
        folder = f"checkpoints/{keys[project] or 'verl_examples'}/{keys[experiment]}"
        draft.put("trainer.default_root_dir", folder, *names)
    if folder and keys[resume] == "auto":
        draft.put("ckpt_path", "last", resume)
    if keys[resume] in ("auto", "disable"):
        draft.report(KeyStatus.NOT_NEEDED, "a run starts afresh unless it has a run folder and ckpt_path", resume)

    loggers = keys["trainer.logger"] or []
    if "wandb" in loggers:
        draft.put(f"{_LOGGERS}.WandbLogger.project", keys[project] or "verl_examples", project, "trainer.logger")
        draft.copy(f"{_LOGGERS}.WandbLogger.name", experiment)
    if "tensorboard" in loggers:
        draft.put(f"{_LOGGERS}.TensorBoardLogger", None, "trainer.logger")
    draft.report(KeyStatus.NOT_NEEDED, "the terminal and metrics.csv always get the metrics", "trainer.logger")
    if others := [str(logger) for logger in loggers if logger not in ("console", "file", "wandb", "tensorboard")]:
        reason = f"{', '.join(others)} is left out. trainer.logger takes any of Lightning's loggers"
        draft.report(KeyStatus.UNSUPPORTED, reason, "trainer.logger")
    draft.report(KeyStatus.NOT_NEEDED, "it would name the run folder or a wandb run", *names)
