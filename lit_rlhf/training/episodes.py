"""How a rollout's episodes used their tools, and how old the weights were that wrote them."""

import re
from collections import Counter

from lit_rlhf.rollout import Rollout

EPISODE_METRICS = (  # beside tools/NAME_calls
    *(f"tools/{name}" for name in ("calls", "seconds", "max_seconds")),
    *(f"tools/{kind}_fraction" for kind in ("error", "malformed", "timeout")),
    *("sampling/staleness", "sampling/max_staleness"),
)


def tool_metrics(rollout: Rollout) -> dict[str, float]:
    if all(info.tool_uses is None for info in rollout.infos):
        return {}
    uses = [use for info in rollout.infos for use in info.tool_uses or ()]
    errors, calls = Counter(use.error for use in uses if use.error), max(len(uses), 1)
    names = Counter(re.sub(r"[^\w.-]+", "_", use.name) for use in uses if use.name)
    return {
        "tools/calls": len(uses) / len(rollout),
        "tools/seconds": sum(use.seconds for use in uses) / calls,
        "tools/max_seconds": max((use.seconds for use in uses), default=0.0),
        "tools/error_fraction": errors.total() / calls,
        "tools/malformed_fraction": errors["malformed"] / calls,
        "tools/timeout_fraction": errors["timeout"] / calls,
    } | {f"tools/{name}_calls": count / len(rollout) for name, count in sorted(names.items())}


def staleness_metrics(rollout: Rollout) -> dict[str, float]:
    if rollout.max_staleness is None:
        return {}
    runs = [run for info in rollout.infos for run in info.versions]
    lag = sum((rollout.version - version) * tokens for version, tokens in runs)
    mean = lag / max(sum(tokens for _, tokens in runs), 1)
    return {"sampling/staleness": mean, "sampling/max_staleness": float(rollout.origin.staleness)}
