"""The keys that decide what a batch holds: prompts, sampling and rewards."""

from lit_rlhf.history.secrets import may_be_secret
from lit_rlhf.verl.draft import Draft, KeyStatus

_REWARDS = "data.rewards[]"
_TRUNCATIONS = {"error": "refuse", "left": "cut_left", "right": "cut_right", "middle": "cut_middle"}
_STRICT_GSM8K = {"openai/gsm8k": {"class_path": "GSM8KReward", "init_args": {"strict": True}}}
_UNBOUNDED_ROUNDS = 10


def carry_prompts(draft: Draft) -> None:
    keys = draft.keys
    draft.copy("data.train_files", "data.train_files")
    draft.copy("data.val_files", "data.val_files")
    draft.copy("data.prompt_column", "data.prompt_key")
    if keys["data.image_key"] == "images":  # which is looked for anyway, and which text-only files lack
        draft.report(KeyStatus.NOT_NEEDED, "the column `images` is read by default", "data.image_key")
    else:
        draft.copy("data.image_column", "data.image_key", always=False)
    draft.copy("data.prompts_per_iteration", "data.train_batch_size")
    draft.copy("data.shuffle", "data.shuffle", always=False)
    draft.copy("data.max_prompt_tokens", "data.max_prompt_length")
    filters, truncation = "data.filter_overlong_prompts", "data.truncation"
    overlong = draft.choose(truncation, _TRUNCATIONS)
    draft.put("data.overlong_prompts", "drop" if keys[filters] else overlong, filters, truncation)
    _carry_mapping(draft, "data.chat_template_args", "data.apply_chat_template_kwargs")


def carry_sampling(draft: Draft) -> None:
    keys, val = draft.keys, "rollout.val_kwargs"
    draft.copy("data.samples_per_prompt", "rollout.n")
    draft.copy("data.max_new_tokens", "data.max_response_length")
    draft.copy("data.temperature", "rollout.temperature", always=False)
    draft.copy("data.max_turns", "rollout.multi_turn.max_assistant_turns", always=False)
    _carry_narrowing(draft, "data.", "rollout")
    draft.copy("data.val_samples_per_prompt", f"{val}.n", always=False)
    temperature = 0.0 if keys[f"{val}.do_sample"] is False else keys[f"{val}.temperature"]
    if keys.under(val):
        draft.put("data.val_temperature", temperature, f"{val}.temperature", f"{val}.do_sample")
    if temperature:
        _carry_narrowing(draft, "data.val_", val)
    draft.report(KeyStatus.NOT_NEEDED, "validation is greedy", f"{val}.top_p", f"{val}.top_k")

    enable, rounds = "algorithm.filter_groups.enable", "algorithm.filter_groups.max_num_gen_batches"
    if keys[enable]:
        extra = keys[rounds] - 1 if keys[rounds] > 0 else _UNBOUNDED_ROUNDS
        draft.put("data.resample_flat_groups", extra, enable, rounds, remark="rounds after the first")
        if keys[rounds] <= 0:
            draft.report(
                KeyStatus.CHANGED, f"an iteration samples at most {extra} more rounds, not without end", enable
            )
    draft.report(KeyStatus.NOT_NEEDED, "no groups are filtered", enable, rounds)


def carry_rewards(draft: Draft) -> None:
    keys, name = draft.keys, _carry_main_reward(draft)
    shaping = [f"reward_model.overlong_buffer.{part}" for part in ("enable", "len", "penalty_factor")]
    enable, buffer, factor = shaping
    if keys[enable] and keys[buffer]:
        draft.put(f"{_REWARDS}.OverlongPenalty.max_tokens", keys["data.max_response_length"], enable)
        draft.copy(f"{_REWARDS}.OverlongPenalty.buffer_tokens", buffer)
        _carry_penalty_factor(draft, factor, is_built_in=name == "by_source")
        metric = "algorithm.filter_groups.metric"
        if keys["algorithm.filter_groups.enable"] and keys[metric] in ("acc", "score"):  # before the penalty
            draft.put("data.resample_by", name, metric)
    draft.report(KeyStatus.NOT_NEEDED, "there is no penalty without both `enable` and `len`", *shaping)


def _carry_penalty_factor(draft: Draft, factor: str, is_built_in: bool) -> None:
    option = f"{_REWARDS}.OverlongPenalty.weight"
    if not is_built_in or "gsm8k" in str(draft.keys["data.train_files"]).lower():
        draft.copy(option, factor)
        return
    remark = "halved, as verl grades DAPO's data from -1 to 1, and this from 0 to 1; double it for other data"
    draft.put(option, draft.keys[factor] / 2, factor, remark=remark)


def _carry_main_reward(draft: Draft) -> str:
    """Returns its name."""
    keys = draft.keys
    function = ("custom_reward_function.path", "custom_reward_function.name")
    model = ("reward_model.enable", "reward_model.model.path", "reward_model.model.trust_remote_code")
    draft.report(KeyStatus.NOT_NEEDED, "it takes both reward_model.enable=True and a path", *model)
    draft.report(KeyStatus.NOT_NEEDED, "there is no custom_reward_function.path", *function)
    if keys[function[0]]:
        home = keys[function[0]].removeprefix("file://")
        home = home.removeprefix("pkg://").replace("/", ".") if home.startswith("pkg://") else home
        draft.put(f"{_REWARDS}.FunctionReward.function", f"{home}:{keys[function[1]]}", *function)
        _carry_mapping(draft, f"{_REWARDS}.FunctionReward.kwargs", "custom_reward_function.reward_kwargs")
        if keys[model[0]]:
            reason = "the function alone scores, and gets no model to call. Add a ClassifierReward or a JudgeReward"
            draft.report(KeyStatus.UNSUPPORTED, reason, *model)
        return str(keys[function[1]])
    if keys[model[0]] and keys[model[1]]:
        draft.put(f"{_REWARDS}.ClassifierReward.model", keys[model[1]], *model[:2])
        draft.copy(f"{_REWARDS}.ClassifierReward.trust_remote_code", model[2])
        return "classifier"
    draft.put(f"{_REWARDS}.BySourceReward.sources", _STRICT_GSM8K, remark="as in verl, only #### marks an answer")
    return "by_source"


def _carry_narrowing(draft: Draft, option: str, section: str) -> None:
    draft.copy(f"{option}top_p", f"{section}.top_p", always=False)
    if (top_k := f"{section}.top_k") in draft.keys.given:
        draft.put(f"{option}top_k", draft.keys[top_k] if draft.keys[top_k] > 0 else None, top_k)


def _carry_mapping(draft: Draft, option: str, prefix: str) -> None:
    mapping = {}
    for name, value in draft.keys.under(prefix).items():
        if may_be_secret(name):
            reason = f"{name} stays out of the config, which is saved with the run. Read it from the environment"
            draft.report(KeyStatus.UNSUPPORTED, reason, prefix, f"{prefix}.{name}")
        elif "." not in name:
            mapping[name] = value
    if mapping:
        draft.put(option, mapping, prefix, *(f"{prefix}.{name}" for name in mapping))
