"""What verl's own functions return on random inputs, through the code that training uses."""

import json
import os
from dataclasses import replace
from functools import partial
from pathlib import Path

import pytest
import torch

from lit_rlhf import Objective
from lit_rlhf.algorithms.advantages import ADVANTAGES, Episodes, critic_targets, score_on_last_token
from lit_rlhf.algorithms.corrections import Correction
from lit_rlhf.algorithms.kl import KLPenalty
from lit_rlhf.algorithms.kl_control import VerlRule
from lit_rlhf.algorithms.losses import POLICY_LOSSES, Clip, value_loss
from lit_rlhf.algorithms.masked import masked

CHOSEN = os.environ.get("REFERENCE_VALUES")
FILES = [Path(CHOSEN)] if CHOSEN else sorted((Path(__file__).parent / "data").glob("verl-0.9.1*.json"))
CASES = [(file["inputs"], case) for file in (json.loads(path.read_text()) for path in FILES) for case in file["cases"]]


def column(inputs, name):
    values = torch.tensor(inputs[name], dtype=torch.float64)
    return values.bool() if name.startswith("mask") else values.long() if name == "group" else values


def kl(case, given):
    logprobs = given("logprobs").requires_grad_()
    penalty = KLPenalty.choose(case["params"]["estimator"], "reward")
    value = masked(penalty(logprobs, given("old_logprobs"), given("ref_logprobs")), given("mask"))
    return {"value": value, "grad_logprobs": torch.autograd.grad(value.sum(), logprobs)[0]}


def advantages(case, given):
    params = dict(case["params"])
    mask = given(params.pop("mask", "mask"))
    by_token = case["kind"] in ("gae", "reinforce_pp")
    rewards = given("token_rewards") if by_token else score_on_last_token(given("scores"), mask)
    episodes = Episodes(rewards, mask, given("group"), given("old_values"), given("greedy_scores"), **params)
    results = {"advantages": ADVANTAGES[case["kind"]](episodes)}
    return results | ({"returns": critic_targets(episodes)} if case["kind"] == "gae" else {})


def group_advantages(case, given):
    episodes = Episodes(score_on_last_token(given("scores"), given("mask")), given("mask"), given("group"))
    if weights := case["params"].get("weights"):
        episodes = replace(episodes, parts=given("parts").T, part_weights=torch.tensor(weights, dtype=torch.float64))
    return {"advantages": ADVANTAGES[case["kind"]](episodes)}


def clip_of(params):
    if "tau_positive" in params:
        return Clip(taus=(params["tau_positive"], params["tau_negative"]))
    if "delta" in params:
        return Clip(params["delta"], params["delta"], params["cap"])
    if "clip" in params:
        return Clip(params["clip"], params["clip"])
    return Clip(params["clip_low"], params["clip_high"], params["dual_clip"])


CORRECTIONS = {
    "token_tis": lambda cap: Correction(cap),
    "sequence_tis": lambda cap: Correction(cap, "sequence"),
    "masked_is": lambda low, high: Correction(importance_bounds=(low, high)),
    # verl bounds the inverse.
    "geometric_rejection": lambda low, high: Correction(geometric_bounds=(1 / high, 1 / low)),
    "k3_rejection": lambda limit: Correction(max_response_kl=limit),
}


def correction(case, given):
    log_rho, log_ratio = given("old_logprobs") - given("engine_logprobs"), given("logprobs") - given("old_logprobs")
    weights = CORRECTIONS[case["kind"]](**case["params"])(log_rho, log_ratio, given("advantages"), given("mask"))
    return {"kept" if case["kind"].endswith("rejection") else "weights": weights}


def policy_loss(case, given):
    params, logprobs = case["params"], given("logprobs").requires_grad_()
    objective = Objective(case["kind"].removesuffix("_loss"), aggregation=params["aggregation"])
    objective.clip = clip_of(params)
    loss = objective(logprobs, given("old_logprobs"), given("advantages"), given("mask")).value
    return {"loss": loss, "grad_logprobs": torch.autograd.grad(loss, logprobs)[0]}


def critic_loss(case, given):
    values = given("values").requires_grad_()
    share = Objective(aggregation=case["params"]["aggregation"]).share(given("mask"), dtype=torch.float64)
    loss = value_loss(values, given("old_values"), given("returns"), case["params"]["clip"], share).value
    return {"loss": loss, "grad_values": torch.autograd.grad(loss, values)[0]}


def adaptive_kl(case, given):
    params = case["params"]
    rule, coef, history = VerlRule(params["horizon"]), params["init_coef"], []
    for observed in case["observed_kl"]:
        coef *= rule.factor(observed, params["target"], params["responses_per_update"])
        history.append(coef)
    return {"coef_after": torch.tensor(history, dtype=torch.float64)}


COMPUTE = {"kl": kl, "value_loss": critic_loss, "adaptive_kl": adaptive_kl}
COMPUTE |= dict.fromkeys(ADVANTAGES, advantages) | dict.fromkeys(["opo", "gdpo"], group_advantages)
COMPUTE |= {f"{name}_loss": policy_loss for name in POLICY_LOSSES} | dict.fromkeys(CORRECTIONS, correction)


@pytest.mark.parametrize(("inputs", "case"), CASES, ids=[case["kind"] for _, case in CASES])
def test_matches_verl(inputs, case):
    results = COMPUTE[case["kind"]](case, partial(column, inputs))

    assert results.keys() == case.keys() - {"kind", "params", "observed_kl"}
    for name, result in results.items():
        torch.testing.assert_close(result, torch.tensor(case[name], dtype=torch.float64), atol=1e-6, rtol=0)
