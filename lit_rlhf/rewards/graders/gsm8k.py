"""Grades the final number of an answer to a word problem."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from fractions import Fraction
from typing import TYPE_CHECKING

from lit_rlhf.errors import UsageError
from lit_rlhf.rewards.base import Reward, Verdict, conclusion, require_ground_truth
from lit_rlhf.rewards.graders.answers import ANSWER_HEADING, boxes, graded

if TYPE_CHECKING:
    from lit_rlhf.rollout import Prompt, Sample

_REACH = 300  # characters after its mark in which an answer must stand
_HASHES = re.compile(r"####(?!#)")
_VERB = r"(?: (?:to|for) [^\n\d.:=]{1,40}?)?[* ]{1,3}(?:is|IS|will be|would be)\b"
_LETTER_A = r"A:(?:(?<![^\n]A:)|(?<=[\n.!?] A:))"  # it opens a line or a sentence, unlike "Plan A:"
_MARKS = re.compile(rf"####(?!#)|{_LETTER_A}|(?:[Aa]nswer|ANSWER)(?:{_VERB}|[*\" ]{{0,3}}[:=>])|{ANSWER_HEADING}")

_LATEX_FRACTION = re.compile(r"(?:(\d) ?)?\\[dt]?frac ?(\{-?[\d.,]+\}|\d) ?(\{[\d.]+\}|\d)")
_THOUSANDS = re.compile(r"(?<=\d)(?:\{,\}|,\\!\s?|\\,|[\u202f\u2009\xa0]| (?!\d+[/%-]))(?=\d{3}(?!\d))")
_SPACED_MINUS = re.compile(r"^ ?- (?=\d)")  # after other marks it may be a dash
_MINUS = re.compile(r"[−–]|\b[Nn]egative (?=\d)")
_DECORATION = re.compile(r"<<[^<>]*>>|\\(?:text[a-z]*|math[a-z]+|mbox)\b|\\[()\[\]!,;: ]|\\?[$€£¥₹]|\*\*|[{}`\"~]")
_DIGITS = r"(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+)(?:\.\d+)?|\.\d+"
_NUMBER = re.compile(
    rf"(?P<sign>(?<![\w)])-)?(?:(?P<whole>\d+) (?=\d+/\d))?(?P<digits>{_DIGITS})(?:/(?P<divisor>\d+(?:\.\d+)?))?"
    r"(?: (?P<scale>thousand|million|billion)\b)?"
)
_SCALES = {"thousand": 10**3, "million": 10**6, "billion": 10**9}
_TERM, _OPERATOR = r"\(*[\d.,]*\d[%)]*(?: [a-z]{2,}){0,3}", r"(?:[-+*/×÷x]|\\times|\\cdot|\\div)"
_SUM = re.compile(rf"-?{_TERM}(?: ?{_OPERATOR} ?{_TERM}){{0,12}} ?=")  # "9 * 2 =" before the result
# What makes the number part of something else: a power, a time, a sum, a range, or one of two guesses.
_UNFINISHED = re.compile(
    rf"[\^/:]\d|[eE][-+]?\d|[.,]\d| ?(?!/){_OPERATOR} ?\d|[+*]\w| ?(?:π|\\pi)|,? or -?\d|, -?\d[\d.]*(?:,|\.?\s*$)"
)
_FORMULA = re.compile(r"√|\\(?:sqrt|[dt]?frac|pm)")  # without its braces, it would pass for its digits
_UNIT_POWER = re.compile(r"(?<=[a-z]) ?\^\d")
_BOLD = re.compile(r"\*\*(?!\s)([^*\n]*\d[^*\n]*)\*\*")
_HEADING = re.compile(r"[.):] +[^\W\d]")  # "#### 2. Money" is Markdown, where there is a "#### 1. Eggs"
_FIRST_HEADING = re.compile(rf"#### [*]*1{_HEADING.pattern}")
_EXPONENT = re.compile(r"-?\d(?:\.\d+)?[eE][-+]\d\d")  # as a spreadsheet, or str(), writes a number
_HEDGE = re.compile(r"(?i)[\s:*_=]*(?:(?:approximately|about|exactly|therefore|indeed|just|then|thus),? )?[(\[<+]?")
_SENTENCE_END = re.compile(r"[.!?](?:\s|$)|\n")
_NEGATION = re.compile(r"\b(?:not|never)\b")


class GSM8KReward(Reward):
    r"""Gives 1 if the response's final answer equals the ground truth as a number, else 0.

    The answer is the last number marked by `####`, a box, `<answer>`, "answer is", "Answer:", a heading "Answer", or
    `A:` at the start of a sentence. If a sentence follows the mark, it is that sentence's only number, or the only one
    in bold. `$1,250.00` equals 1250. An unmarked number, a formula such as `\sqrt{18}` and a hedge such as "17 or 18"
    score 0.

    Args:
        strict: Accept only `####`, as verl does.
        name: Its part is logged as reward/NAME.
        weight: Its factor in the total score.
    """

    is_grader = True
    outcomes = ("wrong", "unparsed")

    def __init__(self, *, strict: bool = False, name: str = "gsm8k", weight: float = 1.0) -> None:
        super().__init__(name, weight)
        self.strict = strict

    def check(self, prompts: Sequence[Prompt]) -> None:
        for prompt in prompts:
            self._expected(prompt)

    def __call__(self, samples: Sequence[Sample]) -> list[Verdict]:
        return [self._grade(sample) for sample in samples]

    def _grade(self, sample: Sample) -> Verdict:
        answer = _final_number(conclusion(sample), self.strict)
        if answer is None:
            return graded(None, False)
        return graded(answer[0], self._expected(sample.prompt) in _values(answer))

    def _expected(self, prompt: Prompt) -> Fraction | int:
        truth = str(require_ground_truth(prompt, self))
        if truth.isdecimal() and len(truth) < _REACH:
            return int(truth)
        if _EXPONENT.fullmatch(truth):
            return Fraction(truth)
        number = _NUMBER.fullmatch(_plain(truth[:_REACH]).strip().rstrip(".%")) or _final_number(truth, strict=False)
        if number is None or not (values := _values(number)):
            raise UsageError(f"{prompt.origin}: the ground truth {truth!r:.60} is not a number. Try the math reward.")
        return values[0]


def _final_number(text: str, strict: bool) -> re.Match[str] | None:
    in_a_sentence = None
    for _, following, mark in sorted(_marked(text, strict), reverse=True):
        rest = _SPACED_MINUS.sub("-", _plain(following)) if mark in ("box", "####") else _plain(following)
        if mark == "box":
            return _only_number(rest)
        line, _, below = rest.lstrip(" \n\t:").partition("\n")
        start = hedge.end() if (hedge := _HEDGE.match(line)) else 0
        while working := _SUM.match(line, start):
            start = len(line) - len(line[working.end() :].lstrip())
        if number := _NUMBER.match(line, start):
            if not (mark == "####" and _HEADING.match(line, number.end()) and _FIRST_HEADING.search(text)):
                return _whole(number, line)
        elif mark == "####":
            if not (strict or below.strip() or "step" in line.lower()):  # else it is a heading
                in_a_sentence = in_a_sentence or _number_in_sentence(line, following)
        elif mark != "A:":
            in_a_sentence = in_a_sentence or _number_in_sentence(line, following)
    return in_a_sentence


def _marked(text: str, strict: bool) -> Iterator[tuple[int, str, str]]:
    """Each mark's place, what follows it, and its kind."""
    for mark in (_HASHES if strict else _MARKS).finditer(text):
        yield mark.start(), text[mark.end() : mark.end() + _REACH], mark[0]
    if not strict:
        yield from ((box.start, box.content[:_REACH], "box") for box in boxes(text) if box.content)


def _number_in_sentence(line: str, as_written: str) -> re.Match[str] | None:
    """As in "Answer: She earns $18 a day." Of several numbers, it is the one in bold."""
    sentence = _SENTENCE_END.split(line, 1)[0]
    if _NEGATION.search(sentence):
        return None
    bold = [each for each in map(_plain, _BOLD.findall(as_written)) if each.rstrip(".") in sentence]
    return _only_number(sentence) or (_only_number(bold[0]) if len(bold) == 1 and " or " not in sentence else None)


def _only_number(text: str) -> re.Match[str] | None:
    """With two numbers, either might be meant."""
    result = _UNIT_POWER.sub("", text.rpartition("=")[2])
    numbers = list(_NUMBER.finditer(result))
    return _whole(numbers[0], result) if len(numbers) == 1 else None


def _whole(number: re.Match[str], line: str) -> re.Match[str] | None:
    is_part = _UNFINISHED.match(line, number.end()) or _FORMULA.search(line, 0, number.end() + len(" \\dfrac"))
    return None if is_part else number


def _plain(text: str) -> str:
    text = _LATEX_FRACTION.sub(lambda m: f"{m[1]} {m[2]}/{m[3]}" if m[1] else f"{m[2]}/{m[3]}", text)
    text = _DECORATION.sub("", _MINUS.sub("-", _THOUSANDS.sub(",", text))).replace("\\%", "%")
    return re.sub(" {2,}", " ", text)


def _values(number: re.Match[str]) -> list[Fraction | int]:
    """Two for "3 million", which may answer "how many" or "how many million"."""
    if number[0].isdecimal():
        return [int(number[0])]
    divisor = Fraction(number["divisor"] or 1)
    if not divisor:
        return []
    value = int(number["whole"] or 0) + Fraction(number["digits"].replace(",", "")) / divisor
    value = -value if number["sign"] else value
    return [value * _SCALES[number["scale"]], value] if number["scale"] else [value]
