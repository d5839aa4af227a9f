"""The keys of verl's rollout correction: importance weights, and the rejection of whole responses."""

import math

from lit_rlhf.errors import UsageError
from lit_rlhf.verl.draft import Draft, KeyStatus

_WEIGHTS, _REJECTION = "algorithm.rollout_correction.rollout_is", "algorithm.rollout_correction.rollout_rs"


def carry_weights(draft: Draft) -> None:
    keys, threshold = draft.keys, f"{_WEIGHTS}_threshold"
    limits = _limits(draft, threshold, keys[threshold])
    if not keys[_WEIGHTS]:
        draft.put("model.importance_cap", None, _WEIGHTS, threshold)
        return
    draft.put("model.importance_level", draft.choose(_WEIGHTS, {"token": "token", "sequence": "sequence"}), _WEIGHTS)
    if len(limits) == 2:
        draft.put("model.importance_bounds", limits, threshold)
    else:
        draft.put("model.importance_cap", limits[0], threshold)


def carry_rejection(draft: Draft) -> None:
    keys, threshold = draft.keys, f"{_REJECTION}_threshold"
    draft.report(KeyStatus.NOT_NEEDED, "no response is rejected", _REJECTION, threshold)
    if not keys[_REJECTION]:
        return
    tests, texts = ([part.strip() for part in (keys[key] or "").split(",")] for key in (_REJECTION, threshold))
    if not keys[threshold] or len(texts) not in (1, len(tests)):
        raise UsageError(f"{keys.spelling(_REJECTION)} needs one {keys.spelling(threshold)}, or one for each test.")
    draft.report(
        KeyStatus.CHANGED, "a rejected response still counts in the loss's denominator, and in the KL", _REJECTION
    )
    for test, text in zip(tests, texts * len(tests), strict=False):
        limits = _limits(draft, threshold, text)
        if test == "seq_mean_k1":
            low, high = limits if len(limits) == 2 else (1 / limits[0], limits[0])
            remark = "inverted, as verl bounds the sampler's probability over the trainer's"
            draft.put("model.geometric_bounds", [1 / high, 1 / low], _REJECTION, threshold, remark=remark)
        elif test == "seq_mean_k3":
            draft.put("model.max_response_kl", limits[-1], _REJECTION, threshold)
        else:
            draft.report(KeyStatus.UNSUPPORTED, "only seq_mean_k1 and seq_mean_k3 carry over", _REJECTION, threshold)


def _limits(draft: Draft, key: str, text: str) -> list[float]:
    problem = f"{draft.keys.spelling(key)} must be a number above 0, or two as in 0.5_5.0, not {text!r:.60}."
    try:
        limits = [float(part) for part in text.split("_", 1)]
    except ValueError as error:
        raise UsageError(problem) from error
    if not all(0 < limit < math.inf for limit in limits):
        raise UsageError(problem)
    return limits
