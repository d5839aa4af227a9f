"""The keys that decide what is learnt from a batch: algorithm, loss, KL penalty and optimizer."""

from lit_rlhf.errors import UsageError, require_positive
from lit_rlhf.verl.draft import Draft, KeyStatus

CALLBACKS = "trainer.callbacks+[]"
ALGORITHMS = {
    "gae": "ppo",
    "ppo": "ppo",
    "grpo": "grpo",
    "grpo_vectorized": "grpo",
    "rloo": "rloo",
    "rloo_vectorized": "rloo",
    "remax": "remax",
    "opo": "opo",
    "gdpo": "gdpo",
    "reinforce_plus_plus": "reinforce_pp",
    "reinforce_plus_plus_baseline": "reinforce_pp_baseline",
}
_OTHER_ADVANTAGES = ("gpg", "grpo_passk", "optimal_token_baseline", "tir_optimal_token_baseline")
_LOSSES = {"vanilla": "ppo", "geo_mean": "gmpo"} | {
    name: name for name in ("gspo", "cispo", "sapo", "dppo_tv", "dppo_kl")
}
_OTHER_LOSSES = ("clip_cov", "kl_cov", "gpg", "dro", "bypass_mode")
_AGGREGATIONS = ("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
_ESTIMATORS = {"kl": "k1", "k1": "k1", "abs": "abs", "mse": "k2", "k2": "k2", "low_var_kl": "k3", "k3": "k3"}
# verl's `+` keeps the value and takes k2's gradient, which matters only in the loss.
_IN_REWARD = _ESTIMATORS | {f"{name}+": ours for name, ours in _ESTIMATORS.items()} | {"full": "exact"}
_IN_LOSS = _IN_REWARD | {f"{name}+": "k3+" if ours == "k3" else "k2" for name, ours in _ESTIMATORS.items()}
_REWARD_KL = ("algorithm.kl_penalty", "algorithm.kl_ctrl.kl_coef", "algorithm.kl_ctrl.type")
_CONTROLLER = ("algorithm.kl_ctrl.target_kl", "algorithm.kl_ctrl.horizon")


def carry_models(draft: Draft) -> None:
    keys = draft.keys
    draft.copy("model.policy", "model.path")
    draft.copy("model.trust_remote_code", "model.trust_remote_code")
    if keys.given.keys() & {"data.image_key", "actor.freeze_vision_tower"}:
        draft.put("model.train_vision_tower", not keys["actor.freeze_vision_tower"], "actor.freeze_vision_tower")
    if keys["model.lora_rank"] > 0:
        draft.copy("model.lora_rank", "model.lora_rank")
        draft.copy("model.lora_alpha", "model.lora_alpha")
        if keys["model.target_modules"] not in (None, ["all-linear"]):
            draft.copy("model.lora_targets", "model.target_modules")
        draft.report(KeyStatus.NOT_NEEDED, "every linear layer gets an adapter by default", "model.target_modules")
    else:
        lora = ("model.lora_rank", "model.lora_alpha", "model.target_modules")
        draft.report(KeyStatus.NOT_NEEDED, "at rank 0 all weights train", *lora)


def carry_algorithm(draft: Draft) -> None:
    keys, estimator, divides = draft.keys, "algorithm.adv_estimator", "algorithm.norm_adv_by_std_in_grpo"
    algorithm = draft.choose(estimator, ALGORITHMS, _OTHER_ADVANTAGES, instead="grpo")
    if algorithm == "grpo":
        draft.put("model.algorithm", "grpo" if keys[divides] else "dr_grpo", estimator, divides)
    else:
        draft.put("model.algorithm", algorithm, estimator)
    if algorithm in ("ppo", "reinforce_pp"):
        draft.copy("model.gamma", "algorithm.gamma")
    if algorithm == "ppo":
        draft.copy("model.lam", "algorithm.lam")
        draft.copy("model.critic_lr", "critic.optim.lr")
        draft.copy("model.value_clip", "critic.cliprange_value")
        draft.copy("model.critic_warmup_iterations", "trainer.critic_warmup", always=False)
        if keys["critic.model.path"] != keys["model.path"]:
            draft.copy("model.critic", "critic.model.path")
        elif keys["model.path"]:
            draft.put("model.policy", keys["model.path"], "model.path", "critic.model.path")
    else:
        critics = [name for name in keys.given if name.startswith(("critic.", "trainer.critic_"))]
        draft.report(KeyStatus.NOT_NEEDED, f"{algorithm} has no critic", *critics)
    draft.report(KeyStatus.NOT_NEEDED, f"{algorithm} does not use it", "algorithm.gamma", "algorithm.lam", divides)
    _carry_gdpo(draft, algorithm)


def _carry_gdpo(draft: Draft, algorithm: str) -> None:
    """verl's parts are keys that its one reward function returns."""
    keys, names, weights = draft.keys, "algorithm.gdpo_reward_keys", "algorithm.gdpo_reward_weights"
    draft.report(KeyStatus.NOT_NEEDED, "only gdpo uses it, with gdpo_reward_keys", names, weights)
    if algorithm != "gdpo" or not keys[names]:
        return
    factors, function = keys[weights] or [1.0] * len(keys[names]), keys["custom_reward_function.name"]
    if len(factors) != len(keys[names]):
        raise UsageError(f"{keys.spelling(weights)} must have a weight for each of {keys.spelling(names)}.")
    ours = [function if name == "score" else f"{function}_{name}" for name in keys[names]]
    draft.put("model.gdpo_weights", dict(zip(ours, factors, strict=True)), names, weights)


def carry_loss(draft: Draft) -> None:
    keys = draft.keys
    loss = draft.choose("actor.policy_loss.loss_mode", _LOSSES, _OTHER_LOSSES, instead="vanilla")
    draft.put("model.policy_loss", loss, "actor.policy_loss.loss_mode")
    ways = {way: way for way in _AGGREGATIONS}
    aggregation = draft.choose("actor.loss_agg_mode", ways, ("token-sum",), instead="seq-mean-token-sum")
    if loss in ("sapo", "gmpo"):
        draft.put("model.loss_aggregation", "seq-mean-token-mean", remark=f"verl always averages {loss} so")
        draft.report(KeyStatus.NOT_NEEDED, f"verl ignores it too under {loss}", "actor.loss_agg_mode")
    else:
        draft.put("model.loss_aggregation", aggregation, "actor.loss_agg_mode")
    _carry_trust_region(draft, loss)

    dual = ("actor.clip_ratio_c", "actor.use_dual_clip")
    if keys["actor.use_dual_clip"] and loss in ("ppo", "dppo_tv", "dppo_kl"):
        draft.put(f"{CALLBACKS}.DualClip.bound", keys["actor.clip_ratio_c"], *dual)
    draft.report(
        KeyStatus.NOT_NEEDED, "the config has no DualClip" if loss == "ppo" else f"{loss} has no dual clip", *dual
    )
    if keys["actor.entropy_coeff"] > 0:
        draft.copy(f"{CALLBACKS}.EntropyBonus.coef", "actor.entropy_coeff")
    elif keys["actor.entropy_coeff"] == 0:
        draft.report(KeyStatus.NOT_NEEDED, "there is no entropy bonus unless one is added", "actor.entropy_coeff")


def _carry_trust_region(draft: Draft, loss: str) -> None:
    keys, taus = draft.keys, ("actor.tau_pos", "actor.tau_neg")
    if loss == "sapo":
        draft.put("model.sapo_taus", [keys[tau] for tau in taus], *taus)
        draft.report(
            KeyStatus.NOT_NEEDED, "sapo has no clip", *(f"actor.clip_ratio{end}" for end in ("", "_low", "_high"))
        )
        return
    for side in ("low", "high"):
        key = f"actor.clip_ratio_{side}" if keys[f"actor.clip_ratio_{side}"] is not None else "actor.clip_ratio"
        # No ratio is below 0, so anything past 1 leaves the lower side open, as 1 does.
        draft.put(f"model.clip_{side}", min(keys[key], 1.0) if side == "low" else keys[key], key)
    draft.report(KeyStatus.NOT_NEEDED, "clip_ratio_low and clip_ratio_high override it", "actor.clip_ratio")
    draft.report(KeyStatus.NOT_NEEDED, "only sapo uses it", *taus)


def carry_kl(draft: Draft) -> None:
    keys, switches = draft.keys, ("actor.use_kl_loss", "algorithm.use_kl_in_reward")
    in_loss, in_reward = (keys[switch] for switch in switches)
    if in_reward and keys["algorithm.adv_estimator"].lower() == "gdpo":
        draft.report(
            KeyStatus.CHANGED, "verl's gdpo never reads the KL in the reward, so the config has none", switches[1]
        )
        in_reward = False
    idle = "verl ignores it too without {}=True"
    draft.report(KeyStatus.NOT_NEEDED, idle.format(switches[0]), "actor.kl_loss_coef", "actor.kl_loss_type")
    draft.report(KeyStatus.NOT_NEEDED, idle.format(switches[1]), *_REWARD_KL, *_CONTROLLER)
    if in_loss:
        draft.put("model.kl_in", "loss", *(switches[:1] if in_reward else switches))
        draft.copy("model.kl_coef", "actor.kl_loss_coef")
        estimator = draft.choose("actor.kl_loss_type", _IN_LOSS)
        if estimator == "k1":
            reason = "k1 pulls nowhere as a loss, so the config has k3+, which does"
            draft.report(KeyStatus.CHANGED, reason, "actor.kl_loss_type")
        draft.put("model.kl_estimator", "k3+" if estimator == "k1" else estimator, "actor.kl_loss_type")
        if in_reward:
            reason = "there is one KL penalty here, and the config has the one in the loss"
            draft.report(KeyStatus.UNSUPPORTED, reason, switches[1], *_REWARD_KL, *_CONTROLLER)
    elif in_reward:
        draft.put("model.kl_in", "reward", *switches)
        draft.put("model.kl_estimator", draft.choose("algorithm.kl_penalty", _IN_REWARD), "algorithm.kl_penalty")
        draft.put("model.kl_coef", keys["algorithm.kl_ctrl.kl_coef"], *_REWARD_KL[1:])
        if draft.choose("algorithm.kl_ctrl.type", {"fixed": False, "adaptive": True}):
            draft.put(f"{CALLBACKS}.AdaptiveKL.rule", "verl", "algorithm.kl_ctrl.type")
            draft.copy(f"{CALLBACKS}.AdaptiveKL.target", "algorithm.kl_ctrl.target_kl")
            draft.copy(f"{CALLBACKS}.AdaptiveKL.horizon", "algorithm.kl_ctrl.horizon")
        draft.report(KeyStatus.NOT_NEEDED, "verl ignores it too without algorithm.kl_ctrl.type=adaptive", *_CONTROLLER)
    else:
        draft.put("model.kl_coef", 0.0, *switches)
        draft.put("model.use_reference", False, *switches, remark="true gives kl/ref, for one more model's memory")


def carry_optimizer(draft: Draft) -> None:
    keys = draft.keys
    draft.copy("model.actor_lr", "actor.optim.lr")
    draft.copy("model.weight_decay", "actor.optim.weight_decay")
    draft.copy("model.adam_betas", "actor.optim.betas")
    draft.copy("model.max_grad_norm", "actor.grad_clip")
    if "actor.optim.lr_scheduler_type" in keys.given:
        shapes = {shape: shape for shape in ("constant", "linear", "cosine")}
        shape = draft.choose("actor.optim.lr_scheduler_type", shapes, ("wsd", "inverse_square_root"), "constant")
        draft.put("model.lr_schedule", shape, "actor.optim.lr_scheduler_type")
    draft.copy("model.final_lr_factor", "actor.optim.min_lr_ratio", always=False)

    steps, share = "actor.optim.lr_warmup_steps", "actor.optim.lr_warmup_steps_ratio"
    total = keys["trainer.total_training_steps"]
    draft.report(KeyStatus.NOT_NEEDED, "it adds no warm-up", steps, share)
    if keys[steps] > 0:
        draft.copy("model.lr_warmup_iterations", steps)
    elif keys[share] and total:
        draft.put("model.lr_warmup_iterations", int(keys[share] * total), share, "trainer.total_training_steps")
    elif keys[share]:
        reason = f"set model.lr_warmup_iterations to {keys[share]:g} of the iterations, which `lit-rlhf check` counts"
        draft.report(KeyStatus.UNSUPPORTED, reason, share)


def carry_updates(draft: Draft) -> None:
    """verl counts a mini-batch in prompts, and a micro-batch in responses or tokens."""
    keys, batch, mini = draft.keys, "data.train_batch_size", "actor.ppo_mini_batch_size"
    require_positive(**{keys.spelling(name): keys[name] for name in (batch, mini, "rollout.n")})
    count = max(keys[batch] // keys[mini], 1)
    responses = f"{keys[batch] * keys['rollout.n'] / count:g} responses each"
    draft.put("model.mini_batches", count, mini, remark=responses)
    if keys[batch] % keys[mini]:
        draft.report(
            KeyStatus.CHANGED, f"it does not divide the {keys[batch]} prompts, so updates have {responses}", mini
        )
    draft.copy("model.update_epochs", "actor.ppo_epochs")

    dynamic, tokens = "actor.use_dynamic_bsz", "actor.ppo_max_token_len_per_gpu"
    each, overall = "actor.ppo_micro_batch_size_per_gpu", "actor.ppo_micro_batch_size"
    longest = keys["data.max_prompt_length"] + keys["data.max_response_length"]
    if keys[dynamic]:
        draft.put("model.micro_batch_tokens", keys[tokens], tokens, dynamic)
    elif rows := keys[each] or (keys[overall] and max(keys[overall] // keys.gpus, 1)):
        remark = f"{rows} responses of up to {longest} tokens"
        draft.put("model.micro_batch_tokens", rows * longest, each if keys[each] else overall, dynamic, remark=remark)
    draft.report(KeyStatus.NOT_NEEDED, "model.micro_batch_tokens sizes every pass", dynamic, tokens, each, overall)
    draft.copy("model.gradient_checkpointing", "model.enable_gradient_checkpointing")
