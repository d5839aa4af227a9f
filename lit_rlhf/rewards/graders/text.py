"""Grades an answer as text."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lit_rlhf.errors import UsageError, require_positive
from lit_rlhf.rewards.base import Reward, Verdict, after_reasoning, require_ground_truth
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

    outcomes = ("wrong", "unparsed")

    def __init__(self, *, strict: bool = False, name: str = "exact_match", weight: float = 1.0) -> None:
        super().__init__(name, weight)
        self.strict = strict

    def check(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            require_ground_truth(prompt, self)

    def __call__(self, samples: Sequence[Sample]) -> list[Verdict]:
        return [self._grade(after_reasoning(s.response).strip(), accepted(s.prompt.ground_truth)) for s in samples]

    def _grade(self, conclusion: str, truths: list[str]) -> Verdict:
        if self.strict or not conclusion:
            return graded(conclusion or None, conclusion in map(str.strip, truths))
        answer = marked_answer(conclusion) or conclusion
        return graded(answer, not {_loose(answer), _loose(conclusion)}.isdisjoint(map(_loose, truths)))


class RegexReward(Reward):
    """Gives 1 if a regular expression is found in the response, else 0.

    If it has a group named `answer`, the last match's must also be the ground truth, spacing and letter case aside.

    Args:
        pattern: In Python's syntax. A dot matches a line break too.
        include_reasoning: Search the reasoning block too, as a check of the format must.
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
        self._compares = "answer" in self.pattern.groupindex
        self._workers = Workers(self._search, size=2)  # a pattern can backtrack for ever

    def check(self, prompts: Sequence[Prompt]) -> None:
        if self._compares:
            for prompt in prompts:
                require_ground_truth(prompt, self)
        self._workers.open()

    def close(self) -> None:
        self._workers.close()

    def __call__(self, samples: Sequence[Sample]) -> list[Verdict]:
        texts = [s.response if self.include_reasoning else after_reasoning(s.response).strip() for s in samples]
        return [self._grade(*pair) for pair in zip(self._workers.map(texts, self.timeout), samples, strict=True)]

    def _search(self, text: str) -> str | None:
        matches = list(self.pattern.finditer(text))
        return matches[-1]["answer" if self._compares else 0] if matches else None

    def _grade(self, found: str | Failure | None, sample: Sample) -> Verdict:
        if isinstance(found, Failure):
            return Verdict(0.0, found.outcome, found.cause)
        truths = map(_loose, accepted(sample.prompt.ground_truth))
        return graded(found, not self._compares or _loose(found or "") in truths)


def _loose(text: str) -> str:
    text = " ".join(unicodedata.normalize("NFKC", _LATEX_TEXT.sub(r"\1", text)).casefold().split())
    return _ARTICLE.sub("", text.lstrip("\"'“‘`* ").rstrip("\"'”’`*.! ")) or text
