"""Grades the final answer to a competition problem, as in MATH and AIME."""

from __future__ import annotations

import importlib.util
from collections.abc import Sequence
from typing import TYPE_CHECKING

from lit_rlhf.errors import UsageError, require_positive, warn
from lit_rlhf.rewards.base import Reward, Verdict, conclusion, require_ground_truth
from lit_rlhf.rewards.graders.answers import LONGEST_ANSWER, accepted, final_readings, graded, last_boxed
from lit_rlhf.rewards.graders.equality import plainly_same, same
from lit_rlhf.rewards.graders.latex import tidy
from lit_rlhf.rewards.workers.pool import Workers, own_cores
from lit_rlhf.rewards.workers.serving import Failure

if TYPE_CHECKING:
    from lit_rlhf.rollout import Prompt, Sample

Question = tuple[tuple[str, ...], tuple[str, ...]]  # whether one of these truths equals one of those readings


class MathReward(Reward):
    r"""Gives 1 if the response's final answer is mathematically the ground truth, else 0. It needs math-verify.

    The answer is the last box, or a closing list of boxes. Without a box it is what follows "answer is", "Answer:", a
    heading "Answer" or `####`, or else a formula or number that ends a response that was not truncated. The ground
    truth may be an answer, a list of accepted answers, or a worked solution with a box or `####`. A row without one
    gets no score.

    - `\frac{3}{4}` accepts `0.75`, `6/8` and `75\%`, but not `0.7`.
    - `\frac{1}{3}` accepts `0.\overline{3}`, and `0.333333` with six places or more, but not `0.33`.
    - `\frac{1}{2^{99}}` accepts `2^{-99}`, but not `\frac{1}{2^{98}}`.
    - `073`, `73^\circ`, `73\%` and `73 \text{ cm}^2` accept `73` and `x = 73`, but not `\pm 73`.
    - `1\frac{4}{5}` accepts `9/5` and `1 4/5`, and `4210_5` accepts `4210` but not `4210_6`.
    - `1 \pm \sqrt2` needs both roots, in either order.
    - `(3, 4]` accepts `3 < x \le 4`, and `y = 2x + 3` accepts `2x - y + 3 = 0`.
    - `\text{east}` accepts `East`, but not `seat`.

    Tuples and matrices are compared in order, and sets and bare lists in any order. The grader does not read the
    problem, so it drops units without comparing them, and takes an expanded polynomial for a factored one.

    Args:
        timeout: Seconds that comparing one answer may take; a longer one scores 0.
        workers: The most processes on each rank. By default its share of the cores, up to 8.
        name: Its part is logged as reward/NAME.
        weight: Its factor in the total score.
    """

    is_grader = True
    outcomes = ("wrong", "unparsed", "timeout", "crashed")

    def __init__(
        self, *, timeout: float = 5.0, workers: int | None = None, name: str = "math", weight: float = 1.0
    ) -> None:
        super().__init__(name, weight)
        require_positive(timeout=timeout, workers=workers)
        self.timeout = timeout
        self._workers = Workers(_settle, workers or own_cores(8), prepare=_load_algebra)

    def check(self, prompts: Sequence[Prompt]) -> None:
        if importlib.util.find_spec("math_verify") is None:
            raise UsageError("The math reward needs math-verify: pip install 'lit-rlhf[all]'")
        blank = [prompt.origin for prompt in prompts if not _written_truths(prompt)]
        if blank and len(blank) == len(prompts):
            require_ground_truth(prompts[0], self)
        if blank:  # MATH itself has a few such rows, so they are no reason to refuse a file
            warn(f"{blank[0]} has no ground truth, so it gets no score. Such rows: {len(blank)}.")
        self._workers.open()

    def close(self) -> None:
        self._workers.close()

    def __call__(self, samples: Sequence[Sample]) -> list[Verdict]:
        answers = [final_readings(conclusion(sample), sample.truncated) for sample in samples]
        questions = [
            (tuple(map(tidy, _written_truths(sample.prompt))), tuple(map(tidy, readings)))
            for sample, readings in zip(samples, answers, strict=True)
        ]
        # A group repeats its answers, and most are plain numbers.
        settled: dict[Question, bool | Failure | None] = {question: _glance(question) for question in questions}
        hard = [question for question, result in settled.items() if result is None]
        settled |= dict(zip(hard, self._workers.map(hard, self.timeout), strict=True))
        return [_verdict(q, readings, settled[q]) for q, readings in zip(questions, answers, strict=True)]


def _written_truths(prompt: Prompt) -> list[str]:
    """A worked solution stands for its last box, or for what follows its ####."""
    truths = [] if prompt.ground_truth is None else accepted(prompt.ground_truth)
    finals = [final for truth in truths for final in (last_boxed(truth) if "\\boxed" in truth else [truth])]
    return [truth.rpartition("####")[2][:LONGEST_ANSWER] for truth in finals if truth.strip()]


def _glance(question: Question) -> bool | None:
    results = {plainly_same(truth, answer) for truth in question[0] for answer in question[1]}
    if True in results:
        return True
    return None if None in results else False


def _settle(question: Question) -> bool:
    return any(same(truth, answer) for truth in question[0] for answer in question[1])


def _load_algebra() -> None:
    from lit_rlhf.rewards.graders.algebra import warm_up

    warm_up()


def _verdict(question: Question, readings: list[str], result: bool | Failure | None) -> Verdict:
    if not question[0]:
        return Verdict(None, "abstained", "there is no ground truth")
    if isinstance(result, Failure):
        return Verdict(0.0, result.outcome, f"{readings[0]}: {result.cause}")
    return graded(readings[0] if readings else None, bool(result))
