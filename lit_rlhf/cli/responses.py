"""Reads a file of responses for `lit-rlhf score`."""

from contextlib import suppress
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from lit_rlhf.errors import UsageError, suggest
from lit_rlhf.prompts.columns import usual_ground_truth
from lit_rlhf.prompts.files import read_rows
from lit_rlhf.prompts.image_column import RowImages
from lit_rlhf.prompts.rows import PROMPT_COLUMNS, plain_name
from lit_rlhf.reasoning import with_think_tags

_RESPONSE_COLUMNS = ("response", "completion", "solution_str")


def read_samples(file: str, tokenizer: str | None) -> list[Any]:
    """Each has the fields of a `Sample`, whose own module would import torch."""
    samples = [_sample(origin, row) for origin, row in read_rows(Path(file))]
    if not samples:
        raise UsageError(f"{file} holds no rows.")
    if tokenizer:
        from lit_rlhf.host import ModelSource
        from lit_rlhf.models.loading import load_tokenizer

        encoded = load_tokenizer(ModelSource(tokenizer))([s.response for s in samples], add_special_tokens=False)
        for sample, ids in zip(samples, encoded["input_ids"], strict=True):
            sample.response_ids, sample.own_tokens = tuple(ids), (True,) * len(ids)
    return samples


def _sample(origin: str, row: dict[str, Any]) -> SimpleNamespace:
    spelt = {plain_name(name): name for name in row}

    def take(names: tuple[str, ...]) -> Any:
        return next((row.pop(spelt[name]) for name in names if name in spelt), None)

    if spelt.keys().isdisjoint(_RESPONSE_COLUMNS):
        raise UsageError(f"{origin} has no column 'response'.{suggest('response', row)}")
    response, content = take(_RESPONSE_COLUMNS), _content(origin, take(PROMPT_COLUMNS) or "")
    if isinstance(response, list) and response and isinstance(response[-1], dict):  # messages, as in TRL
        response = response[-1].get("content")
    if not isinstance(response, str | int | float):
        raise UsageError(f"{origin}: the response must be text, not {response!r:.40}.")
    truth = usual_ground_truth(origin, row)
    prompt = SimpleNamespace(content=content, ground_truth=truth, columns=row, origin=origin, ids=(), images=())
    with suppress(UsageError):  # most rewards never look at them
        prompt.images = RowImages(dict(row), origin).unchecked()
    truncated = str(row.get("truncated")).lower() in ("true", "1")  # a CSV file's cells are text
    tagged = with_think_tags(str(response), content if isinstance(content, str) else "")
    no_tokens = {"response_ids": (), "own_tokens": (), "from_policy": None, "turns": 1}
    return SimpleNamespace(
        prompt=prompt, response=str(response), truncated=truncated, with_think_tags=tagged, **no_tokens
    )


def _content(origin: str, prompt: Any) -> str | list[dict[str, Any]]:
    """Less strict than a run is, since most rewards never read it."""
    if isinstance(prompt, str | int | float):
        return str(prompt)
    if isinstance(prompt, list) and all(isinstance(message, dict) and "role" in message for message in prompt):
        return [message | {"content": message.get("content") or ""} for message in prompt]
    raise UsageError(f"{origin}: the prompt must be text or a list of messages, not {prompt!r:.40}.")
