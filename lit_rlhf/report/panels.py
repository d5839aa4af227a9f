"""Which metrics are charted, and with what words."""

import re
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace

from lit_rlhf.conditions.engine_gap import HALF_PRECISION_LIMIT
from lit_rlhf.conditions.metric_names import (
    ACCURACY,
    CHOSEN_LOG_RATIO,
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
    STEP_KL,
    TASK_SCORE,
    TEACHER_KL,
    TRUNCATED,
    VALIDATION,
    VALIDATION_LOSS,
)

IN_A_CHART, MOST_OF_A_KIND = 4, 24  # rewards or tools


@dataclass(frozen=True)
class Panel:
    title: str
    caption: str
    metrics: Mapping[str, str]  # each with its name in the key, if there are several
    shows: tuple[float, ...] = (0,)  # values that the axis takes in, so that a small wiggle looks small
    may_be_log: bool = False
    only_if_nonzero: bool = False
    compares: bool = False  # whether the caption speaks of all the metrics, and so needs them all
    zero_beside: str = ""  # a metric in whose rows these are 0, if they are absent


def panels(logged: Collection[str], rewards: Collection[str]) -> Iterator[Panel]:
    """`rewards` names the parts of the score."""
    yield Panel(
        "Score",
        "The mean reward, before any KL penalty.",
        {SCORE: "training", VALIDATION: "validation", TASK_SCORE: "without penalties and bonuses"},
        (),
    )
    parts = {f"reward/{name}": name for name in rewards if f"reward/{name}" in logged}
    if len(parts) > 1:
        yield from _divided(Panel("Rewards", "Each one's mean, before its weight.", parts, ()))
    yield from _OF_SUPERVISED_TASKS
    yield from _OF_THE_POLICY
    yield from _OF_EPISODES
    tools = {name: found[1] for name in sorted(logged) if (found := re.fullmatch(r"tools/(.+)_calls", name))}
    yield from _divided(Panel("Calls of each tool", "The mean for a response.", tools, zero_beside="tools/calls"))


def _divided(panel: Panel) -> Iterator[Panel]:
    shown, caption = list(panel.metrics.items())[:MOST_OF_A_KIND], panel.caption
    if len(shown) < len(panel.metrics):
        caption += f" {len(shown)} of the {len(panel.metrics):,} are charted."
    for at in range(0, len(shown), IN_A_CHART):
        title = panel.title + ", continued" * bool(at)
        yield replace(panel, title=title, caption=caption, metrics=dict(shown[at : at + IN_A_CHART]))


_OF_SUPERVISED_TASKS = (
    Panel(
        "Loss",
        "Validation that rises while training falls is overfitting.",
        {LOSS: "training", VALIDATION_LOSS: "validation"},
        (),
        compares=True,
    ),
    Panel(
        "Accuracy",
        "The share of pairs that are ranked right.",
        {"train/accuracy": "training", ACCURACY: "validation"},
        (0, 1),
    ),
    Panel(
        "Rewards of the pairs",
        "Under DPO, β times the log-ratio to the reference.",
        {"train/chosen_reward": "chosen", "train/rejected_reward": "rejected"},
        (),
    ),
    Panel("Chosen responses", "Their log-ratio to the reference, in nats a token.", {CHOSEN_LOG_RATIO: ""}, ()),
    Panel("Gradient norm", "Before clipping.", {"train/grad_norm": ""}, may_be_log=True),
    Panel("Learning rate", "As the updates used it.", {"train/lr": ""}),
)
_OF_THE_POLICY = (
    Panel("KL to the teacher", "Nats a token, on the policy's own samples.", {TEACHER_KL: ""}),
    Panel("KL to the reference", "Nats a token. It grows in a healthy run too.", {KL: KL}),
    Panel("Length", "The mean tokens in a response.", {LENGTH: ""}),
    Panel("Entropy", "Nats a token.", {ENTROPY: ""}),
    Panel("Diversity", "The share of a batch's token pairs that are distinct.", {DIVERSITY: ""}, (0, 1)),
    Panel("KL coefficient", "The penalty for each nat.", {KL_COEF: ""}),
    Panel("KL of one step", "How far one iteration moved the policy.", {STEP_KL: ""}),
    Panel("KL of the sampler", "Against the trainer. It should be near 0.", {ENGINE_KL: ""}, (0, HALF_PRECISION_LIMIT)),
    Panel("Gradient norms", "Before clipping.", {GRAD_NORM: "actor", "critic/grad_norm": "critic"}, may_be_log=True),
    Panel("Learning rate", "The policy's, as the updates used it.", {RATE: ""}),
    Panel("Flat groups", "The share whose responses all score alike.", {FLAT_GROUPS: ""}, (0, 1), only_if_nonzero=True),
    Panel("Cut off", "The share of responses that hit the limit.", {TRUNCATED: ""}, (0, 1), only_if_nonzero=True),
    Panel(
        "Staleness",
        "How many versions of the policy ago a token was sampled.",
        {"sampling/staleness": "mean", "sampling/max_staleness": "most"},
        only_if_nonzero=True,
    ),
    Panel("Dropped tokens", "The share that a correction left out of the loss.", {"actor/dropped_fraction": ""}),
)
_OF_EPISODES = (
    Panel("Episodes", "The mean for a response.", {"response/turns": "turns", "tools/calls": "tool calls"}),
    Panel(
        "Failed tool calls",
        "As a share of all calls.",
        {"tools/error_fraction": "any error", "tools/malformed_fraction": "malformed"}
        | {"tools/timeout_fraction": "timed out"},
    ),
    Panel(
        "Time of a tool call",
        "Seconds.",
        {"tools/seconds": "mean", "tools/max_seconds": "slowest"},
        may_be_log=True,
    ),
)
