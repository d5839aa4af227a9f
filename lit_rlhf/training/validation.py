"""What a pass over the held-out prompts logs. docs/reference/metrics.md defines each name."""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from statistics import fmean
from typing import Any

from lit_rlhf.rollout import Prompt, Rollout
from lit_rlhf.training.standard_error import identity, standard_error

_WHOLE = "val"


class Validation:
    """Collects one pass. Every rank has every response's numbers, so nothing is left to reduce."""

    def __init__(self) -> None:
        self._by_source: dict[str, dict[str, list[tuple[int, float]]]] = defaultdict(lambda: defaultdict(list))
        self._by_response: dict[str, list[float]] = defaultdict(list)

    def add(self, rollout: Rollout, teacher_kl: Sequence[float] = ()) -> None:
        size = len(rollout) // rollout.group_count
        for prompt, group in zip(rollout.prompts[::size], rollout.scores.view(-1, size).tolist(), strict=True):
            scores = _finite(group)
            values = (fmean(scores), float(max(scores) >= rollout.pass_score)) if scores else (math.nan, math.nan)
            for measure, value in zip(_measures(size), values, strict=False):
                self._by_source[_source(prompt)][measure].append((identity(prompt), value))
        self._by_response["length"] += [info.policy_tokens for info in rollout.infos]
        self._by_response["truncated"] += [info.truncated for info in rollout.infos]
        self._by_response["unscored"] += rollout.scores.isnan().tolist()
        if teacher_kl:
            self._by_response["teacher_kl"] += teacher_kl
        for name, given in rollout.extras.items():
            self._by_response[name] += _finite(given.tolist())

    def metrics(self) -> dict[str, float]:
        metrics = {f"{_WHOLE}/{name}": fmean(values) for name, values in self._by_response.items()}
        for section, sources in _sections(self._by_source).items():
            for measure in self._by_source[sources[0]]:
                rows = [row for source in sources for row in self._by_source[source][measure]]
                values = _finite(value for _, value in rows)
                metrics[f"{section}/{measure}"] = fmean(values) if values else math.nan
                metrics[f"{section}/{measure}_stderr"] = standard_error(rows)
        return metrics


def validation_metric_names(datamodule: Any) -> list[str]:
    """All that `Validation` will log for this data, once it is prepared. Another DataModule gets the usual ones."""
    batches = getattr(datamodule, "val_batches", None)
    sections = _sections({_source(prompt) for prompt in batches.prompts} if batches else ())
    measures = _measures(getattr(datamodule, "val_samples_per_prompt", 1))
    estimates = [f"{section}/{name}{end}" for section in sections for name in measures for end in ("", "_stderr")]
    of_teacher = ["teacher_kl"] if getattr(getattr(datamodule, "host", None), "teacher_source", None) else []
    return [*estimates, *(f"{_WHOLE}/{name}" for name in ("length", "truncated", "unscored", *of_teacher))]


def _source(prompt: Prompt) -> str:
    """Its data source, as loggers and conditions can take it in a name."""
    return re.sub(r"[^\w./-]+", "_", str(prompt.columns.get("data_source") or "other"))


def _measures(samples_per_prompt: int) -> list[str]:
    return ["score", f"pass@{samples_per_prompt}"] if samples_per_prompt > 1 else ["score"]


def _sections(sources: Collection[str]) -> dict[str, list[str]]:
    """Each prefix of metrics, with the data sources that it covers. A lone source is the whole."""
    each = {f"{_WHOLE}/{source}": [source] for source in sorted(sources) if len(sources) > 1}
    return {_WHOLE: list(sources)} | each


def _finite(values: Iterable[float]) -> list[float]:
    return [value for value in values if math.isfinite(value)]
