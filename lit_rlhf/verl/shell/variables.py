"""A script's variables, and the expansion of words with them."""

import glob
import re
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase

from lit_rlhf.errors import UsageError
from lit_rlhf.verl.shell.operators import calculate
from lit_rlhf.verl.shell.unknown import is_unknown, unknown, unknown_parts, unset, without_unset
from lit_rlhf.verl.shell.words import Arithmetic, Literal, Parameter, Substitution, Word

MAX_VALUE_CHARACTERS = 1_000_000
MAX_EXPANDED_CHARACTERS = 20_000_000  # over the whole script
# Text, and whether it is quoted. `None` parts the elements of an array.
Pieces = Iterator[tuple[str, bool] | None]


class Variables:
    """Each is a list: a plain variable has one element. `@` holds the script's arguments."""

    def __init__(self, environment: Mapping[str, str], substitute: Callable[[Substitution], str]) -> None:
        self.values = {name: [value] for name, value in environment.items()}
        self._substitute = substitute
        self._room = MAX_EXPANDED_CHARACTERS

    def assign(self, name: str, value: Word | list[Word], appends: bool = False) -> None:
        old = self.values.get(name, []) if appends else []
        if isinstance(value, list):
            self.values[name] = old + self.fields(value)
        else:
            self.values[name] = ["".join(old[:1]) + self.text(value), *old[1:]]
        if sum(len(element) + 1 for element in self.values[name]) > MAX_VALUE_CHARACTERS:
            raise UsageError(f"{name} grows past {MAX_VALUE_CHARACTERS:,} characters.")

    def text(self, word: Word, escape: Callable[[str], str] = str) -> str:
        """The word as one string. `escape` is for its quoted parts, where it serves as a pattern."""
        pieces = (piece or (" ", False) for piece in self._pieces(word, splits=False))
        return "".join(escape(text) if quoted else text for text, quoted in pieces)

    def pattern(self, word: Word) -> str:
        return without_unset(self.text(word, glob.escape))

    def fields(self, words: list[Word]) -> list[str]:
        """The arguments that these words come to."""
        fields = []
        for word in words:
            field, is_kept = "", False
            for piece in (*self._pieces(word, splits=True), None):
                if piece is not None:
                    field, is_kept = field + piece[0], is_kept or piece[1]
                    continue
                if is_kept or without_unset(field):
                    fields.append(field)
                field, is_kept = "", False
        return fields

    def calculate(self, expression: Word) -> int | None:
        return calculate(self.text(expression), lambda name: "".join(self.values.get(name, [])[:1]))

    def _pieces(self, word: Word, splits: bool) -> Pieces:
        for piece in self._expanded(word, splits):
            self._room -= 1 + len(piece[0] if piece else "")
            if self._room < 0:
                raise UsageError(f"its words grow past {MAX_EXPANDED_CHARACTERS:,} characters.")
            yield piece

    def _expanded(self, word: Word, splits: bool) -> Pieces:
        for at, part in enumerate(word):
            match part:
                case Literal(text, False) if at == 0 and re.match(r"~(/|$)", text):
                    yield self.values.get("HOME", ["~"])[0] + text[1:], True
                case Literal(text, quoted):
                    yield text, quoted
                case Substitution():
                    yield self._substitute(part), True
                case Arithmetic(expression):
                    number = self.calculate(expression)
                    yield self._unknown_sum(expression) if number is None else str(number), True
                case Parameter():
                    for piece in self._parameter(part):
                        yield from _split(piece[0]) if splits and piece and not piece[1] else [piece]

    def _unknown_sum(self, expression: Word) -> str:
        text = self.text(expression)
        inputs = [text, *(value for name in re.findall(r"\w+", text) for value in self.values.get(name, []))]
        return unknown(next((part for value in inputs for part in unknown_parts(value)), f"$({text})"))

    def _parameter(self, parameter: Parameter) -> Pieces:
        name, operator = parameter.name, parameter.operator
        selector = name if name in "@*" else self.text(parameter.index)
        elements = self._elements(parameter, selector)
        is_empty = not elements or (operator.startswith(":") and not without_unset("".join(elements)))
        match operator.removeprefix(":"):
            case "+" if is_empty:
                elements = [""]
            case "=" if is_empty:
                self.assign(name, parameter.operand)
                elements = self.values[name]
            case "-" | "+" if is_empty or "+" in operator:
                yield "", parameter.quoted and selector != "@"
                yield from self._pieces(parameter.operand, splits=False)
                return
            case "length":
                elements = [str(len(elements if selector in ("@", "*") else "".join(elements)))]
            case _ if not elements and selector not in ("@", "*"):
                elements = [unset(name)]
            case _:
                elements = self._edited(elements, parameter, is_list=selector in ("@", "*"))
        for at, element in enumerate([" ".join(elements)] if selector == "*" else elements):
            if at:
                yield None
            yield element, parameter.quoted

    def _elements(self, parameter: Parameter, selector: str) -> list[str]:
        name, arguments = parameter.name, self.values["@"]
        if name == "#":
            return [str(len(arguments))]
        if name.isdecimal():
            return [*self.values["0"], *arguments][int(name) :][:1]
        elements = arguments if name == "*" else self.values.get(name, [])
        if selector in ("@", "*"):
            return elements
        index = self.calculate(parameter.index) if selector else 0
        return [unknown(f"${{{name}[...]}}")] if index is None else elements[index:][:1]

    def _edited(self, elements: list[str], parameter: Parameter, is_list: bool) -> list[str]:
        operator = parameter.operator
        if operator.removeprefix(":") in ("-", "=", "?") or not (operator or parameter.operand):
            return elements
        if operator == ":" and (bounds := re.fullmatch(r" *(-?\d{1,9})(?::(\d{1,9}))?", self.text(parameter.operand))):
            start, count = int(bounds[1]), int(bounds[2]) if bounds[2] else None
            if is_list:
                script = self.values["0"] if parameter.name in ("@", "*") else []  # arguments count from 1
                return [*script, *elements][start:][:count]
            return [text if unknown_parts(text) else text[start:][:count] for text in elements]
        pattern, replacement = self.pattern(parameter.operand), self.text(parameter.replacement)
        if operator == "//" and sum(text.count(pattern) for text in elements) * len(replacement) > self._room:
            raise UsageError(f"{parameter.name} grows past {MAX_VALUE_CHARACTERS:,} characters.")
        edited = (text if unknown_parts(text) else _edit(text, operator, pattern, replacement) for text in elements)
        return [
            unknown(f"${{{parameter.name}...}}") if text is None or is_unknown(pattern) else text for text in edited
        ]


def _split(text: str) -> Pieces:
    for at, field in enumerate(re.split(r"[ \t\n]+", text)):
        if at:
            yield None
        yield field, False


def _edit(text: str, operator: str, pattern: str, replacement: str) -> str | None:
    cuts = range(len(text) + 1)
    match operator:
        case "#" | "##":
            rests = [text[cut:] for cut in cuts if fnmatchcase(text[:cut], pattern)]
        case "%" | "%%":
            rests = [text[:cut] for cut in reversed(cuts) if fnmatchcase(text[cut:], pattern)]
        case "/" | "//" if pattern and not re.search(r"[*?[]|^[#%]", pattern):
            return text.replace(pattern, replacement, 1 if operator == "/" else -1)
        case ",," | "^^":
            return text.lower() if operator == ",," else text.upper()
        case _:
            return None
    return rests[0 if len(operator) == 1 else -1] if rests else text
