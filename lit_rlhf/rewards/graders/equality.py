"""Whether two tidied answers say the same. This takes their shapes apart; `algebra` compares the expressions."""

import re
from collections.abc import Callable
from fractions import Fraction

from lit_rlhf.rewards.graders.latex import enclosed, split

_DECIMAL = r"\d+(?:\.\d+)?"
_PLAIN_NUMBER = re.compile(rf"[-+]?(?:[1-9]\d{{0,2}}(?:,\d{{3}})+(?:\.\d+)?|{_DECIMAL})")
_PLAIN_FRACTION = re.compile(r"(-?)(?:\\frac\{(-?\d+)\}\{(\d*[1-9]\d*)\}|(\d+)/(\d*[1-9]\d*))")
_THOUSANDS = re.compile(r"(?<![\d.])[1-9]\d{0,2}(?:,\d{3})+(?!\d)")
_CHOICE = re.compile(r"[(\[]([A-E])[)\]][:.]?(.*)|([A-E])[):] ?(.*)")
_NUMERAL = re.compile(r"\(?(-?[\dA-F]*\d[\dA-F]*(?:\.[\dA-F]+)?)\)?_\{?(\d+|[a-z]{3,})\}?")
_WORDS = re.compile(r"(?=.*[a-zA-Z]{4})[a-zA-Z' .-]+|[A-Z][a-z]{2}|[A-Z]{3}|(?i:yes|no|odd)")
_VARIABLE = r"(?:\\?[a-zA-Z]+'?(?:_\w|_\{\w+\})?(?:\^\{-1\})?(?:\([a-z,]+\))?|\([a-z\\,_\d]+\))"
_ASSIGNMENT = re.compile(rf"({_VARIABLE})(?:=|\\in(?![a-z]))(.+)")
_INEQUALITY = re.compile(r"[<>]|\\(?:le|ge|ne)(?![a-z])")
_MATRIX = re.compile(
    r"(-?(?:\\frac\{\w+\}\{[^&]+?\}|\d+)|-)?\\begin\{pmatrix\}((?:(?!\\begin).)*?)(?:\\\\)?\\end\{pmatrix\}"
)
_TIME = re.compile(r"0?(\d?\d:\d\d)([ap]m)?")


def plainly_same(truth: str, answer: str) -> bool | None:
    """`None` where it takes more than a glance."""
    if truth == answer:
        return True
    expected, given = _number(truth), _number(answer)
    if expected is None or given is None:
        return None
    if expected == given:
        return True
    may_be_rounded = ("." in truth) != ("." in answer)
    return None if may_be_rounded else False


def same(truth: str, answer: str) -> bool:
    if (result := plainly_same(truth, answer)) is not None:
        return result
    if not truth or not answer:
        return False
    for rule in _RULES:
        if (result := rule(truth, answer)) is not None:
            return result
    from lit_rlhf.rewards.graders.algebra import same_expression

    return same_expression(_joined(truth), _joined(answer))


def _choices(truth: str, answer: str) -> bool | None:
    """An answer such as "(C) 12" is both C and 12."""
    expected, given = _CHOICE.fullmatch(truth), _CHOICE.fullmatch(answer)
    if expected and given:
        return (expected[1] or expected[3]) == (given[1] or given[3])
    if choice := expected or given:
        other, value = answer if expected else truth, choice[2] or choice[4]
        return other.upper() == (choice[1] or choice[3]) or bool(value and same(other, value))
    return None


def _approximations(truth: str, answer: str) -> bool | None:
    """An exact value with its rounding is either."""
    expected, given = split(truth, r"\\approx"), split(answer, r"\\approx")
    if len(expected) == len(given) == 1:
        return None
    is_short = len(given) <= 2 and len(split(answer, ",")) == 1
    return is_short and any(same(one, other) for one in expected for other in given if one and other)


def _words(truth: str, answer: str) -> bool | None:
    """As a product of letters, "east" would equal "seat"."""
    if _WORDS.fullmatch(truth) and (answer.isalpha() or _WORDS.fullmatch(answer)):
        return re.sub(r"[ .]", "", truth).lower() == re.sub(r"[ .]", "", answer).lower()
    return None


def _lists(truth: str, answer: str) -> bool | None:
    """A bare list and a set have no order. A tuple and an interval have."""
    (expected_brackets, expected), (given_brackets, given) = _items(truth), _items(answer)
    if (expected, given) == ([truth], [answer]):
        return None
    if len(expected) > 1 and not expected_brackets and _THOUSANDS.search(answer):
        given = given if len(given) == len(expected) else split(answer, ",")  # "100,200" where two are asked for
    if len(expected) == 1 < len(given) and not given_brackets and all(same(truth, each) for each in given):
        return True  # "1/2 or 0.5"
    if len(expected) != len(given):
        may_be_no_list = _ASSIGNMENT.fullmatch(truth) or _ASSIGNMENT.fullmatch(answer) or _is_range(truth, answer)
        return None if may_be_no_list else False
    brackets = {expected_brackets, given_brackets}
    if brackets <= {"", "{}"} or len(expected) == 1:
        return _pair_off(expected, given)
    return (len(brackets) == 1 or brackets == {"", "()"}) and all(map(same, expected, given))


def _assignments(truth: str, answer: str) -> bool | None:
    """Both "x = 5" and "m + n = 2 + 3 = 5" answer as 5 does."""
    expected, given = _ASSIGNMENT.fullmatch(truth), _ASSIGNMENT.fullmatch(answer)
    expected_sides, given_sides = split(truth, "="), split(answer, "=")
    if expected and given and expected[1] == given[1]:
        return same(expected[2], given[2])
    if len(expected_sides) == 1 and not expected and (given or len(given_sides) > 1):
        is_single = len(split(answer, ",")) == 1 or len(given_sides) == 2
        return is_single and same(truth, given[2] if given else given_sides[-1])
    if expected and not given and len(given_sides) == 1:
        return same(expected[2], answer)
    return None


def _unions(truth: str, answer: str) -> bool | None:
    """A list of inequalities, "x < 2 or x > 3", is a union too."""
    expected, given = (split(text, "," if _INEQUALITY.search(text) else r"\\cup") for text in (truth, answer))
    return True if len(expected) > 1 and len(expected) == len(given) and _pair_off(expected, given) else None


def _chains(truth: str, answer: str) -> bool | None:
    """From its other end, "a < b < c" is "c > b > a"."""
    expected, given = (_rising(text) for text in (truth, answer))
    return None if (expected, given) == (truth, answer) else same(expected, given)


def _matrices(truth: str, answer: str) -> bool | None:
    expected, given = _cells(truth), _cells(answer)
    if expected is None or given is None:
        return None
    is_same_shape = [len(row) for row in expected] == [len(row) for row in given]
    return is_same_shape and all(all(map(same, *rows)) for rows in zip(expected, given, strict=True))


def _percentages(truth: str, answer: str) -> bool | None:
    """50% is written 50 where the problem asks what percentage, and otherwise it is 0.5."""
    expected, given = truth.removesuffix(r"\%"), answer.removesuffix(r"\%")
    if (expected, given) == (truth, answer):
        return None
    if same(expected, given):
        return True
    if expected == truth:
        return same(truth, rf"\frac{{{given}}}{{100}}")
    return given == answer and same(rf"\frac{{{expected}}}{{100}}", answer)


def _numerals(truth: str, answer: str) -> bool | None:
    """The base may be left out, as the problem names it."""
    expected, given = _NUMERAL.fullmatch(truth), _NUMERAL.fullmatch(answer)
    if not expected and not given:
        return None
    if expected and given and expected[2] != given[2] and (expected[2] + given[2]).isdigit():
        return False
    return (expected[1] if expected else truth).lstrip("0") == (given[1] if given else answer).lstrip("0")


def _times_and_ratios(truth: str, answer: str) -> bool | None:
    """4:30 is not 2:15, though the ratio 3:4 is a fraction."""
    expected, given = _TIME.fullmatch(truth), _TIME.fullmatch(answer)
    if expected and given:
        return expected[1] == given[1] and (expected[2] == given[2] or not (expected[2] and given[2]))
    terms = [split(truth, ":"), split(answer, ":")]
    if len(terms[0]) == len(terms[1]):
        return all(map(same, *terms)) if len(terms[0]) > 1 else None
    fractions = [rf"\frac{{{each[0]}}}{{{each[1]}}}" if len(each) == 2 else each[0] for each in terms]
    return not (expected or given) and max(map(len, terms)) == 2 and same(*fractions)


_RULES: tuple[Callable[[str, str], bool | None], ...] = (
    _choices,
    _approximations,
    _words,
    _matrices,
    _unions,
    _chains,
    _lists,
    _assignments,
    _percentages,
    _numerals,
    _times_and_ratios,
)


def _number(text: str) -> Fraction | None:
    if _PLAIN_NUMBER.fullmatch(text):
        return Fraction(text.replace(",", ""))
    if match := _PLAIN_FRACTION.fullmatch(text):
        return Fraction(int(match[2] or match[4]), int(match[3] or match[5])) * (-1 if match[1] else 1)
    return None


def _joined(text: str) -> str:
    """Without the commas between thousands, unless brackets make them a pair's."""
    return text if re.search(r"[(\[]\d+,\d{3}[)\],]", text) else _THOUSANDS.sub(lambda m: m[0].replace(",", ""), text)


def _items(text: str) -> tuple[str, list[str]]:
    brackets, items = enclosed(text) or ("", split(_joined(text), ","))
    if len(items) == 1 and brackets not in ("", "{}", "()"):
        return "", [text]
    if brackets in ("", "{}") and (brackets or len(items) > 1 or not _INEQUALITY.search(text)):
        items = [each for item in items for each in _signs(item)]
    return ("", [text]) if items == [_joined(text)] else (brackets, items)


def _signs(item: str) -> list[str]:
    if r"\pm" not in item and r"\mp" not in item:
        return [item]
    return [item.replace(r"\pm", one).replace(r"\mp", other).lstrip("+") for one, other in ("+-", "-+")]


def _cells(text: str) -> list[list[str]] | None:
    """A tuple stands for a column, and a list of lists for rows."""
    if matrix := _MATRIX.fullmatch(text):
        rows = [split(row, "&") for row in split(matrix[2], r"\\\\")]
        factor = "-1" if matrix[1] == "-" else matrix[1]
        return [[rf"{factor}\cdot({cell})" for cell in row] for row in rows] if factor else rows
    brackets, items = enclosed(text.removesuffix("^T")) or ("", [])
    if brackets == "[]" and all(item.startswith("[") for item in items):
        return [split(item[1:-1], ",") for item in items]
    is_vector = (brackets == "()" and len(items) > 1) or (brackets == "[]" and len(items) > 2)  # two are an interval
    return [[item] for item in items] if is_vector else None


def _rising(text: str) -> str:
    parts = re.split(r"(>|\\ge(?![a-z]))", text)
    if len(parts) != 5 or re.search(r"[<,]|\\(?:le(?![a-z])|cup)", text):
        return text
    return "".join({">": "<", r"\ge": r"\le "}.get(part, part.strip()) for part in reversed(parts))


def _is_range(*texts: str) -> bool:
    return any(_INEQUALITY.search(text) or r"\cup" in text or r"\setminus" in text for text in texts)


def _pair_off(expected: list[str], given: list[str]) -> bool:
    left = list(given)
    for item in expected:
        partner = next((other for other in left if same(item, other)), None)
        if partner is None:
            return False
        left.remove(partner)
    return True
