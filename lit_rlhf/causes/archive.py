"""A few of a run's responses with their scores, kept so that an experiment has something to compare with."""

import json
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, fields, replace
from pathlib import Path
from typing import Any

from lit_rlhf.causes.estimates import average, finite
from lit_rlhf.events import Baseline
from lit_rlhf.images import ImageFile, MultimodalIds
from lit_rlhf.rollout import Prompt, Rollout, Sample, Scores

WINDOW = 4  # batches in each stretch of the run


@dataclass(frozen=True)
class Scored:
    sample: Sample
    scores: Scores

    @property
    def merit(self) -> float:
        return self.scores.merit


@dataclass(eq=False)
class Batch:
    step: int
    responses: list[Scored]
    merit: float  # the mean over the whole batch

    @classmethod
    def of(cls, rollout: Rollout, step: int) -> "Batch":
        totals, tasks = rollout.scores.tolist(), None if rollout.task_scores is None else rollout.task_scores.tolist()
        examples = rollout.examples.items()
        kept = [Scored(sample, Scores(totals[row], task=tasks[row] if tasks else None)) for row, sample in examples]
        return cls(step, kept, average(tasks or totals))


class Archive:
    """Three stretches of training since the last new baseline, and a batch of validation."""

    def __init__(self) -> None:
        self.opening: list[Batch] = []
        self.peak: list[Batch] = []  # where the score was highest
        self.recent: list[Batch] = []
        self.validation: list[Batch] = []
        self.latest: list[Batch] = []  # the last that the training reward scored, in training or in validation

    def add(self, batch: Batch) -> None:
        """The newest batch is the one under suspicion, so it joins the other stretches only once another follows."""
        if self.recent and len(self.opening) < WINDOW and self.recent[-1] not in self.opening:
            self.opening.append(self.recent[-1])
        if len(self.peak) < WINDOW or _merit(self.recent) > _merit(self.peak):
            self.peak = max(self.recent, self.peak, key=len)
        self.recent = [*self.recent, batch][-WINDOW:]

    @property
    def controls(self) -> list[Batch]:
        """Those whose scores are known to date from before the trouble."""
        return list(dict.fromkeys([*self.opening, *self.peak]))

    def forget_after(self, step: int) -> None:
        """The weights went back. Batches are of the weights before their step's update."""
        self.peak, self.recent = ([each for each in part if each.step <= step] for part in (self.peak, self.recent))

    def restart(self, baseline: Baseline) -> None:
        if baseline != "validation":
            self.opening, self.peak, self.recent = [], [], []
        if baseline != "training":
            self.validation = []

    def state_dict(self) -> dict[str, Any]:
        """As JSON, since a prompt's columns may be of any class, and a checkpoint must load without running code."""
        batches = list(dict.fromkeys(batch for part in vars(self).values() for batch in part))
        return {
            "batches": [(each.step, list(filter(None, map(_dumped, each.responses))), each.merit) for each in batches],
            "parts": {name: [batches.index(batch) for batch in part] for name, part in vars(self).items()},
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        batches = [
            Batch(step, list(filter(_has_its_images, map(_loaded, texts))), merit)
            for step, texts, merit in state["batches"]
        ]
        vars(self).update({name: [batches[at] for at in places] for name, places in state["parts"].items()})


def responses(batches: Iterable[Batch]) -> list[Scored]:
    return [scored for batch in batches for scored in batch.responses]


def prompts(batches: Iterable[Batch]) -> list[Prompt]:
    """Each once."""
    return list({scored.sample.prompt.ids: scored.sample.prompt for scored in responses(batches)}.values())


def _merit(batches: Sequence[Batch]) -> float:
    return average(finite(batch.merit for batch in batches) or [-math.inf])


def _has_its_images(scored: Scored) -> bool:
    """The data may have moved since the checkpoint."""
    return all(Path(image.path).is_file() for image in scored.sample.prompt.images)


def _dumped(scored: Scored) -> str | None:
    """None for one that would not come back as it was."""
    try:
        prompt = scored.sample.prompt
        sample = replace(scored.sample, prompt=replace(prompt, columns=dict(prompt.columns)))
        asked = _fields(sample.prompt) | (
            {"unexpanded": getattr(prompt.ids, "unexpanded", ())} if prompt.images else {}
        )
        text = json.dumps([_fields(sample) | {"prompt": asked}, scored.scores.total, scored.scores.task])
    except (TypeError, ValueError):
        return None
    return text if _loaded(text).sample == sample else None


def _fields(record: Sample | Prompt) -> dict[str, Any]:
    """`asdict` would copy every token."""
    return {field.name: getattr(record, field.name) for field in fields(record)}


def _loaded(text: str) -> Scored:
    saved, total, task = json.loads(text)
    asked = saved["prompt"]
    images = tuple(ImageFile(*image) for image in asked.get("images", ()))
    ids = MultimodalIds(asked["ids"], images, asked.pop("unexpanded")) if images else tuple(asked["ids"])
    prompt = Prompt(**asked | {"ids": ids, "images": images})
    tokens = {name: tuple(saved[name]) for name in ("response_ids", "from_policy") if saved[name] is not None}
    return Scored(Sample(**saved | tokens | {"prompt": prompt}), Scores(total, task=task))
