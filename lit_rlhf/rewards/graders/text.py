"""Grades an answer as text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lit_rlhf.errors import UsageError, require_positive
from lit_rlhf.rewards.base import Reward, Verdict, conclusion, require_ground_truth
from lit_rlhf.rewards.graders.answers import accepted, graded, marked_answer
from lit_rlhf.rewards.workers.pool import Workers
from lit_rlhf.rewards.workers.serving import Failure

if TYPE_CHECKING:
    from lit_rlhf.rollout import Prompt, Sample

_LATEX_TEXT = re.compile(r"\\text(?:bf|rm|it)?\{([^{}]*)\}")
_ARTICLE = re.compile(r"^(?:the|an|a) (?=\S\S)")


class ExactMatchReward(Reward):
    """Gives 1 if the answer is the ground truth, or one of a list of them, else 0.

    The answer is in a box, in `<answer>` tags or after "answer is", "Answer:" or `####`; else it is the whole response.

    Args:
        strict: Compare the whole response to the letter. Otherwise letter case, spacing, quotes, a full stop
            and a leading article do not count.
        name: Its part is logged as reward/NAME.
        weight: Its factor in the total score.
    """

    is_grader = True
    outcomes = ("wrong", "unparsed")

    def __init__(self, *, strict: bool = False, name: str = "exact_match", weight: float = 1.0) -> None:
        super().__init__(name, weight)
        self.strict = strict

    def check(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            require_ground_truth(prompt, self)

    def __call__(self, samples: Sequence[Sample]) -> list[Verdict]:
        return [self._grade(conclusion(s).strip(), accepted(s.prompt.ground_truth)) for s in samples]

    def _grade(self, said: str, truths: list[str]) -> Verdict:
        if self.strict or not said:
            return graded(said or None, said in map(str.strip, truths))
        answer = marked_answer(said) or said
        return graded(answer, not {_loose(answer), _loose(said)}.isdisjoint(map(_loose, truths)))


class RegexReward(Reward):
    """Gives 1 if a regular expression is found in the response, else 0.

    If it has a group named `answer`, the last match's must also be the ground truth, spacing and letter case aside.

    Args:
        pattern: In Python's syntax. A dot matches a line break too.
        include_reasoning: Search the reasoning too, as a format check such as `^<think>.*</think>.+` must. That works
            whatever tags the model itself uses.
        timeout: Seconds that one search may take; a longer one scores 0.
        name: Its part is logged as reward/NAME.
        weight: Its factor in the total score.
    """

    outcomes = ("wrong", "unparsed", "timeout")

    def __init__(
        self,
        pattern: str,
        *,
        include_reasoning: bool = False,
        timeout: float = 2.0,
        name: str = "regex",
        weight: float = 1.0,
    ) -> None:
        super().__init__(name, weight)
        require_positive(timeout=timeout)
        try:
            self.pattern = re.compile(pattern, re.DOTALL)
        except (re.error, OverflowError, RecursionError) as error:
            raise UsageError(f"The pattern {pattern!r} is no regular expression: {error}.") from error
        if "</think>" in pattern and not include_reasoning:
            raise UsageError(
                "The pattern looks for </think>, but only what follows is searched. Set include_reasoning."
            )
        self.include_reasoning, self.timeout = include_reasoning, timeout
        self.is_grader = "answer" in self.pattern.groupindex
        self._workers = Workers(self._search, size=2)  # a pattern can backtrack for ever

    def check(self, prompts: Sequence[Prompt]) -> None:
        if self.is_grader:
            for prompt in prompts:
                require_ground_truth(prompt, self)
        self._workers.open()

    def close(self) -> None:
        self._workers.close()

    def __call__(self, samples: Sequence[Sample]) -> list[Verdict]:
        texts = list(map(self._searched, samples))
        return [self._grade(*pair) for pair in zip(self._workers.map(texts, self.timeout), samples, strict=True)]

    def _searched(self, sample: Sample) -> Sequence[str | None]:
        """A pattern may name <think>, or the model's own marks."""
        tagged = getattr(sample, "with_think_tags", None)
        return (tagged, sample.response) if self.include_reasoning else (conclusion(sample).strip(),)

    def _search(self, texts: Sequence[str | None]) -> str | None:
        matches = next(filter(None, (list(self.pattern.finditer(text)) for text in texts if text is not None)), [])
        return matches[-1]["answer" if self.is_grader else 0] if matches else None

    def _grade(self, found: str | Failure | None, sample: Sample) -> Verdict:
        if isinstance(found, Failure):
            return Verdict(0.0, found.outcome, found.cause)
        truths = map(_loose, accepted(sample.prompt.ground_truth))
        return graded(found, not self.is_grader or _loose(found or "") in truths)


def _loose(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", _LATEX_TEXT.sub(r"\1", text)).casefold().split())
    return _ARTICLE.sub("", text.lstrip("\"'“‘`* ").rstrip("\"'”’`*.! ")) or text
