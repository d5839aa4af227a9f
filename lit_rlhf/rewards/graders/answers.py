"""What the graders share: the final answer in a response, and those that a ground truth accepts."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from lit_rlhf.rewards.base import Verdict

LONGEST_ANSWER = 1000  # characters
ANSWER_HEADING = r"(?:Answer|ANSWER|Final answer)[* ]{0,3}\n"  # with the answer below it

_BOX = re.compile(r"\\(?:boxed|fbox|framebox)(?![a-zA-Z])\s{0,4}")
_BARE_CONTENT = re.compile(r"-?[\w.]*\w")  # \boxed 2
_BRACE = re.compile(r"\\[\\{}]|[{}]")
_MARK = re.compile(rf"(?i:\banswer(?:\*\*)? ?(?:is\b(?:\*\*)?:?|:)(?:\*\*)?)|{ANSWER_HEADING}|####(?!#)")
# A Markdown heading, or a remark on the answer. Either counts only if there is no other mark.
_WEAK_MARK = re.compile(
    r"#### \**(?:\d[.)] )?[A-Za-z].*\n\s*\S|answer is (?:indeed |also )?(?:correct|right|consistent|reasonable|valid)\b"
)
_LAST_BOXES = 16
_LINKING = re.compile(r"(?:[\s$,;]|\\[()\[\] ,;]|\\q?quad|\\text|[{}]|and|or|[a-z](?:_\w)? ?=){0,40}")
_FORMULA = re.compile(r"(?<!\\)\$+((?:\\\$|[^$])+)\$+|\\\((.+?)\\\)|\\\[(.+?)\\\]|\*\*(.+?)\*\*", re.DOTALL)
_PROSE = re.compile(r"(?<![\\a-zA-Z{])[a-zA-Z]{2,}:? [a-zA-Z$\\]|\n\s*\n")
_SENTENCE_END = re.compile(r"(?<![ap]\.m)\.\**\s+(?=[A-Z])")
_ASIDE = re.compile(r"^(?:approximately|about) |(?:,? (?:because|since) |, (?:which|as) | \([a-z]{3,}[ -]|<\|).*")
_CLOSING_NUMBER = re.compile(r"(?:\bis|=) (-?\d[\d.,/]*%?)$")
_DOUBT = re.compile(r"\b(?:not|or)\b")


@dataclass(frozen=True)
class Box:
    start: int
    end: int
    content: str | None  # None if it never closes


def accepted(truth: Any) -> list[str]:
    """The answers that count as right. verl's search tasks list theirs under `target`."""
    if isinstance(truth, Mapping) and "target" in truth:
        truth = truth["target"]
    return [str(each) for each in (truth if isinstance(truth, list | tuple) else [truth])]


def graded(answer: str | None, is_right: bool) -> Verdict:
    if answer is None:
        return Verdict(0.0, "unparsed")
    return Verdict(float(is_right), "right" if is_right else "wrong", answer)


def boxes(text: str) -> list[Box]:
    """The last few, in order. Of nested ones, the inner comes later."""
    found = []
    for command in list(_BOX.finditer(text))[-_LAST_BOXES:]:
        if text.startswith("{", command.end()):
            end = closing_brace(text, command.end())
            content = None if end is None else text[command.end() + 1 : end].strip()
            found.append(Box(command.start(), len(text) if end is None else end + 1, content))
        elif bare := _BARE_CONTENT.match(text, command.end(), command.end() + LONGEST_ANSWER):
            found.append(Box(command.start(), bare.end(), bare[0]))
    return [box for box in found if box.content != ""]  # an empty one only repeats the instruction


def closing_brace(text: str, opening: int) -> int | None:
    depth = 0
    for brace in _BRACE.finditer(text, opening, opening + LONGEST_ANSWER):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return brace.start()
    return None


def marked_answer(text: str) -> str | None:
    """The last box; else what `<answer>` tags hold; else the line after the last "answer is", "Answer:" or `####`."""
    if found := boxes(text):
        return found[-1].content
    before, closed, _ = text.rpartition("</answer>")
    if closed and "<answer>" in before:
        return before.rpartition("<answer>")[2].strip()[:LONGEST_ANSWER]
    marks = list(_MARK.finditer(text))
    if not marks:
        return None
    mark = next((each for each in reversed(marks) if not _WEAK_MARK.match(text, each.start())), marks[-1])
    rest = text[mark.end() :].lstrip()[:LONGEST_ANSWER]
    for opening, closing in (("\\[", "\\]"), ("$$", "$$")):  # these may span lines
        if rest.startswith(opening) and closing in rest[2:]:
            return rest[2:].partition(closing)[0].strip()
    return rest.partition("\n")[0].strip() or None


def last_boxed(text: str) -> list[str]:
    """The last box; and if it ends a list of boxes, "\\boxed{1} and \\boxed{2}", that list too."""
    found = boxes(text)
    if not found or not found[-1].content:
        return []
    listed = [found[-1].content]
    for earlier, later in reversed(list(pairwise(found))):
        if not (earlier.content and earlier.end <= later.start and _LINKING.fullmatch(text, earlier.end, later.start)):
            break
        listed.insert(0, earlier.content)
    return [listed[-1], ", ".join(listed)] if len(set(listed)) > 1 else listed[-1:]


def final_readings(text: str, is_cut_off: bool) -> list[str]:
    """What a mathematical text may mean as its final answer, the likeliest first."""
    if boxes(text):
        return last_boxed(text)
    if answer := marked_answer(text):
        sentence = _ASIDE.sub("", _SENTENCE_END.split(answer, 1)[0])
        if _DOUBT.search(sentence):
            return [sentence]
        formulas = ["".join(groups) for groups in _FORMULA.findall(sentence)]
        return list(dict.fromkeys([sentence, *(formulas if len(formulas) == 1 else ()), sentence.split(" is ")[-1]]))
    text = text.strip()
    if is_cut_off or not text:
        return []
    if len(text) <= LONGEST_ANSWER and not _PROSE.search(text):
        return [text]
    sentence = _SENTENCE_END.split(text.rpartition("\n\n")[2][-LONGEST_ANSWER:])[-1].rstrip(". ")
    last = [*_FORMULA.finditer(sentence), *_CLOSING_NUMBER.finditer(sentence)][-1:]
    if last and last[0].end() == len(sentence) and not _DOUBT.search(sentence):
        return ["".join(last[0].groups(""))]
    return []
