"""Why a key that no option takes is not needed, or is not supported."""

import re
from typing import Any

from lit_rlhf.errors import suggest
from lit_rlhf.verl.defaults import DEFAULTS, in_full
from lit_rlhf.verl.draft import KeyStatus
from lit_rlhf.verl.keys import Keys

# Each pattern is searched for in the key, less `actor_rollout_ref.`. The first that is found decides.
# These ask for nothing while they are off: false, null, empty, 0 or -1, or 1 for a size.
_FEATURES = {
    r"virtual_pipeline_model_parallel_size$": "stages are not interleaved; each rank has one run of layers",
    r"^actor\..*expert_tensor_parallel_size$": "an expert is never split; raise the strategy's expert_parallel_size",
    r"^rollout\.expert_parallel_size$": "add enable_expert_parallel to VLLMEngine's options",
    r"^actor\.router_replay\.": "the choices of experts are kept in memory, for one iteration",
    r"^rollout\.(multi_turn|agent)\.|tool_config_path": "give data.tools, or a data.rollout_function",
    r"^async_training\.|max_off_policy_threshold$": "set data.max_staleness, with VLLMServerEngine",
    r"sandbox_fusion\.": "CodeReward runs code in a sandbox of its own",
    r"^data\.(video|audio)_key$": "prompts hold only text and images",
    r"^data\.(custom_cls|sampler)\.": "write the prompts to a file, or pass a dataset from Python",
    r"^data\.(train|val)_max_samples$": "cut the file, or set trainer.max_steps or trainer.limit_val_batches",
    r"^data\.tokenizer$|(tokenizer|hf_config)_path$|custom_chat_template$": "save it in the model's folder",
    r"override_config\.(?!.*(dropout|pdrop|implementation))": "change it in the model's config.json",
    r"lora_adapter_path$|lora\.adapter_path$": "merge the adapter into the model first",
    r"exclude_modules$": "name the layers to adapt in model.lora_targets",
    r"^ref\.model\.path$": "the reference is the policy as it starts",
    r"^rollout\.engine_kwargs\.vllm\.": "add it to VLLMEngine's options, if your vLLM takes it",
    r"^rollout\.ignore_eos$": "a response ends at its stop token",
    r"^trainer\.resume_(from_path|mode)$": "verl's checkpoints do not load; merge one, and name it as model.policy",
    r"^trainer\.val_only$": "use `lit-rlhf validate`",
    r"^trainer\.default_hdfs_dir$": "the run folder must be a mounted one",
    r"^actor\.entropy_coeff$": "an entropy bonus cannot be negative",
    r"^algorithm\.rollout_correction\.": "the trainer computes the old log-probs, and weights are not normalised",
    r"^actor\.(policy_loss\.|loss_scale)|pf_ppo": "write the loss as a function, and name it as model.policy_loss",
    r"^distillation\.|\.mtp\.|\.qat\.|quantization": "lit-rlhf has nothing like it",
}
_NOT_NEEDED = {
    r"use_remove_padding$|^trainer\.balance_batch$": "rows are always packed, and balanced over the ranks",
    r"log_prob_|(micro_batch_size|max_token_len|use_dynamic_bsz)\w*$": "model.micro_batch_tokens sizes every pass",
    r"use_fused_kernels|fused_kernel_options|use_liger|entropy_(from_logits|checkpointing)": (
        "logits are always computed in chunks"
    ),
    r"override_config\.": "dropout is always off, and attention is chosen by transformers",
    r"^(ref|critic|reward_model)\..*(offload|_policy|parallel_size|strategy|fsdp_size|checkpointing)$": (
        "every model is laid out and offloaded as the actor is"
    ),
    r"^(ref|critic)\..*router_replay\.": "only the actor replays its routing",
    r"\.(megatron|fsdp_config|veomni|torchtitan)\.|^model_engine$|torch_compile$|activation_offload$": (
        "it tunes verl's own backend"
    ),
    r"^rollout\.(mode|calculate_log_probs|logprobs_mode|load_format|layered_summon|max_model_len|disable_log_stats"
    r"|(prompt|response)_length|data_parallel_size|multi_stage_wake_up|cudagraph_|checkpoint_engine|update_weights"
    r"|engine_kwargs|enable_sleep_mode|trace|prometheus)|hybrid_engine$": "the engine sees to it",
    r"^reward_model\.(rollout|num_workers|n_gpus|nnodes|enable_resource|use_reward_loop|launch_|model\.input)": (
        "rewards run beside the trainer"
    ),
    r"^reward_model\.(reward_manager|reward_kwargs\.max_resp_len|overlong_buffer\.log)": (
        "data.rewards does the reward manager's work"
    ),
    r"^algorithm\.filter_groups\.|^data\.gen_batch_size$": "each round samples one batch, and compares total scores",
    r"^data\.(return_\w+|trust_remote_code|dataloader_num_workers|filter_overlong_prompts_workers)$"
    r"|^data\.(val_batch_size|validation_shuffle)$|use_shm$": "it tunes verl's own loading",
    r"^actor\.shuffle$|seed$": "mini-batches are always shuffled, and seed_everything seeds all",
    r"\.checkpoint\.|^trainer\.(max_critic_ckpt|del_local_ckpt|remove_previous)": "a checkpoint is always whole",
    r"^trainer\.(log_val_generations|(rollout|validation)_data_dir)$": "the run folder holds every response",
    r"^ray_|^trainer\.(ray_|use_legacy|use_v1)|^hydra\.|^transfer_queue\.|nccl_timeout$": "there is no Ray or Hydra",
    r"profile": "trainer.profiler takes Lightning's profilers",
}
# verl's defaults for these are what always happens here.
_FIXED = {"data.reward_fn_key": "data_source", "rollout.do_sample": True, "trainer.device": "cuda"}
_FIXED |= {f"{network}.optim.optimizer": "AdamW" for network in ("actor", "critic")}


def explain(keys: Keys, name: str) -> tuple[KeyStatus, str]:
    value = keys.given[name]
    if name in _FIXED:
        status = KeyStatus.NOT_NEEDED if value == _FIXED[name] else KeyStatus.UNSUPPORTED
        return status, f"it is always {_FIXED[name]}"
    if reason := _find(_FEATURES, name):
        return (KeyStatus.NOT_NEEDED, "it is switched off") if _is_off(name, value) else (KeyStatus.UNSUPPORTED, reason)
    if reason := _find(_NOT_NEEDED, name):
        return KeyStatus.NOT_NEEDED, reason
    twin = re.sub(r"^critic\.(?=model\.)", "", name).replace("critic.", "actor.")
    if twin != name and twin in DEFAULTS:
        if value == keys[twin]:
            return KeyStatus.NOT_NEEDED, "the critic shares the actor's setting"
        return KeyStatus.UNSUPPORTED, f"the critic shares the actor's setting, which is {keys[twin]}"
    if value is None:
        return KeyStatus.NOT_NEEDED, "it is null"
    return KeyStatus.UNSUPPORTED, f"the key is not known.{suggest(keys.spellings[name][0], map(in_full, DEFAULTS))}"


def _find(reasons: dict[str, str], name: str) -> str | None:
    return next((reason for pattern, reason in reasons.items() if re.search(pattern, name)), None)


def _is_off(name: str, value: Any) -> bool:
    if name.startswith("rollout.engine_kwargs."):  # where false is a wish too
        return value is None
    return not value or value == -1 or (value == 1 and name.endswith("_size"))
