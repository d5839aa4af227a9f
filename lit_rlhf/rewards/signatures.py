"""What a user's function is given, by the names that it takes, and how its results are read."""

from __future__ import annotations

import inspect
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from functools import cache, cached_property
from typing import TYPE_CHECKING, Any

from lit_rlhf.images import ImageFile
from lit_rlhf.rewards.base import Progress, Verdict

if TYPE_CHECKING:
    from lit_rlhf.rollout import Sample

# What a function of a whole batch calls a column: TRL's names, then verl's.
_PLURALS = {
    "prompt": "prompts",
    "response": "completions",
    "solution_str": "solution_strs",
    "data_source": "data_sources",
    "ground_truth": "ground_truths",
    "extra_info": "extra_infos",
}
_VERL_NAMES = ("solution_str", "data_source", "ground_truth", "extra_info")
_BATCH_NAMES = {"completions", "completion_ids", "solution_strs", "environments"}
_IMAGE_NAMES = ("images", "image")
_TRL_LOGGERS = ("log_metric", "log_extra")


class _ImageColumn(Sequence[Any]):
    """`images` or `image` of a batch. It is decoded when it is read, which most functions with `**kwargs` never do."""

    def __init__(self, name: str, samples: Sequence[Sample]) -> None:
        self._name, self._files = name, [sample.prompt.images for sample in samples]

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, index: Any) -> Any:
        return self._cells[index]

    @cached_property
    def _cells(self) -> list[Any]:
        decode = cache(ImageFile.decode)  # once for a group
        if self._name == "image":
            return [decode(files[0]) if files else None for files in self._files]
        return [list(map(decode, files)) for files in self._files]


class Signature:
    """A function, and the way that it wants to be called."""

    def __init__(self, function: Callable[..., Any], kwargs: Mapping[str, Any]) -> None:
        self.function, self.kwargs = function, kwargs
        parameters = inspect.signature(function).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_KEYWORD, p.VAR_POSITIONAL)]
        self.names = {p.name for p in named}
        self.required = [p.name for p in named if p.default is p.empty and p.name not in (*kwargs, *_TRL_LOGGERS)]
        self.takes_more = any(p.kind is p.VAR_KEYWORD for p in parameters)
        self.is_verl = bool(self.names & {"solution_str", "solution_strs"})
        self.takes_batch = bool(self.names & _BATCH_NAMES) and not self.names & {"response", "solution_str"}
        self.is_async = inspect.iscoroutinefunction(inspect.unwrap(function)) or inspect.iscoroutinefunction(
            type(function).__call__
        )
        self.has_environments = False  # whether the run has any
        self.has_images = False  # likewise
        self.columns: dict[str, None] = {}  # of all prompts, so that every call has the same arguments

    @property
    def takes_environments(self) -> bool:
        is_trl = self.takes_more and not self.is_verl
        return self.has_environments and self.takes_batch and (is_trl or "environments" in self.names)

    def offers(self, samples: Sequence[Sample], progress: Progress) -> list[dict[str, Any]]:
        """All that each call could take: one call for each sample, or one for them all."""
        columns = self.columns | dict.fromkeys(name for sample in samples for name in sample.prompt.columns)
        rows = [self._row(sample, columns) for sample in samples]
        images = {name: _ImageColumn(name, samples) for name in _IMAGE_NAMES if self.has_images}
        for name in self.names & images.keys():
            for row, cell in zip(rows, images.pop(name), strict=True):
                row[name] = cell
        if not self.takes_batch:
            return [row | {"trainer_state": progress} for row in rows]
        batch: dict[str, Any] = {name: [row[name] for row in rows] for name in rows[0]} | images
        batch |= {plural: batch[name] for name, plural in _PLURALS.items() if name in batch and plural not in columns}
        batch["completions"] = [_completion(sample) for sample in samples]
        batch["completion_ids"] = batch["response_ids"]
        if self.takes_environments:
            batch["environments"] = [sample.environment for sample in samples]
        return [batch | {"trainer_state": progress}]

    def offered_names(self) -> set[str]:
        names = {*self.columns, *_PLURALS, "response_ids", "truncated", "trainer_state"}
        names |= {"environments"} if self.takes_environments else set()
        names |= set(_IMAGE_NAMES) if self.has_images else set()
        return names | {*_PLURALS.values(), "completion_ids"} if self.takes_batch else names

    def wanted(self, offer: dict[str, Any]) -> dict[str, Any]:
        """`**kwargs` gets what it would in the trainer that the function was written for."""
        if not self.takes_more:
            return {name: value for name, value in offer.items() if name in self.names}
        if self.is_verl:
            usual = {_PLURALS[name] if self.takes_batch else name for name in _VERL_NAMES}
            return {name: value for name, value in offer.items() if name in self.names or name in usual}
        aliases = {"solution_str", *(_PLURALS[name] for name in _VERL_NAMES)}
        aliases |= {"prompt", "response", "response_ids"} if self.takes_batch else set()
        aliases -= self.names | self.columns.keys()
        return {name: value for name, value in offer.items() if name not in aliases}

    def __call__(self, call: tuple[dict[str, Any], int]) -> list[Verdict] | Awaitable[list[Verdict]]:
        """Call the function with these arguments, for this many responses."""
        arguments, responses = call
        is_trl = self.takes_batch and self.takes_more and not self.is_verl
        loggers = {name: _log_nothing for name in _TRL_LOGGERS if is_trl or name in self.names}
        result = self.function(**arguments | loggers | dict(self.kwargs))

        async def later() -> list[Verdict]:
            return self._read(await result, responses)

        return later() if inspect.isawaitable(result) else self._read(result, responses)

    def _row(self, sample: Sample, columns: dict[str, None]) -> dict[str, Any]:
        prompt = sample.prompt
        row = {"data_source": None, "extra_info": None, **columns, **prompt.columns}
        if self.is_verl and isinstance(row["extra_info"], Mapping | None):
            turns = 2 * sample.turns  # verl counts the prompt, and each message after it
            row["extra_info"] = {"rollout_reward_scores": {}, **(row["extra_info"] or {}), "num_turns": turns}
        return row | {
            "prompt": prompt.content,
            "ground_truth": prompt.ground_truth,
            "response": sample.response,
            "solution_str": sample.response,
            "response_ids": list(sample.response_ids),
            "truncated": sample.truncated,
        }

    def _read(self, result: Any, responses: int) -> list[Verdict]:
        if not self.takes_batch:
            return [_verdict(result)]
        if isinstance(result, str | Mapping) or not hasattr(result, "__iter__"):
            return [Verdict(None, "crashed", f"it must give a list of scores, not {result!r:.60}")] * responses
        verdicts = [_verdict(score) for score in result]
        if len(verdicts) != responses:
            return [Verdict(None, "crashed", f"it gave {len(verdicts)} scores for {responses} responses")] * responses
        return verdicts


def _verdict(result: Any) -> Verdict:
    try:
        if isinstance(result, Mapping):
            return replace(Verdict.of(result["score"]), extras=dict(_extras(result)))
        if not isinstance(result, str):
            return Verdict.of(result)
    except (TypeError, ValueError, KeyError, OverflowError, RuntimeError):
        pass
    return Verdict(None, "crashed", f"it must give a number, None or a dict with a score, not {result!r:.60}")


def _extras(result: Mapping[Any, Any]) -> Iterator[tuple[str, float]]:
    """Its other numbers, under names that loggers and conditions can take."""
    for key, value in result.items():
        if key != "score" and not isinstance(value, str | bytes):
            with suppress(TypeError, ValueError, OverflowError, RuntimeError):  # a list, or None
                yield re.sub(r"[^\w./-]+", "_", str(key)), float(value)


def _completion(sample: Sample) -> Any:
    if sample.messages:
        return deepcopy(sample.messages)
    is_text = isinstance(sample.prompt.content, str)
    return sample.response if is_text else [{"role": "assistant", "content": sample.response}]


def _log_nothing(*_: Any, **__: Any) -> None:
    """Stands in for TRL's loggers. A second reward of weight 0 does their job."""
