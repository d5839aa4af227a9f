"""Reads bash's words: quotes, escapes, and the three things that a dollar sign starts.

shlex knows no expansions. tree-sitter-bash 0.25 misreads forms that launch scripts use: it splits the argument
`$DIR/$NAME.parquet` in two without an error, and it cannot parse `${LOGGER:-['console','wandb']}`.
"""

import re
from dataclasses import dataclass
from typing import NoReturn

from lit_rlhf.errors import UsageError

WORD_ENDS = " \t\n;&|()<>"
_NAME = r"[A-Za-z_]\w*|[@*#?$!-]"


@dataclass(frozen=True)
class Literal:
    text: str
    quoted: bool


@dataclass(frozen=True)
class Parameter:
    """`${name[index] operator operand}`. The length, `${#name}`, has the operator `length`."""

    name: str
    quoted: bool
    index: "Word" = ()
    operator: str = ""
    operand: "Word" = ()
    replacement: "Word" = ()


@dataclass(frozen=True)
class Arithmetic:
    expression: "Word"


@dataclass(frozen=True)
class Substitution:
    command: str
    line: int


Word = tuple[Literal | Parameter | Arithmetic | Substitution, ...]


class Scanner:
    def __init__(self, text: str) -> None:
        self.text, self.at = text, 0
        self._counted = self._newlines = 0

    @property
    def line(self) -> int:
        self._newlines += self.text.count("\n", self._counted, self.at)
        self._counted = self.at
        return self._newlines + 1

    def peek(self, pattern: str) -> re.Match[str] | None:
        return re.compile(pattern, re.DOTALL).match(self.text, self.at)

    def take(self, pattern: str) -> re.Match[str] | None:
        if found := self.peek(pattern):
            self.at = found.end()
        return found

    def expect(self, pattern: str, what: str, line: int | None = None) -> re.Match[str]:
        return self.take(pattern) or self.fail(f"lacks {what}", line)

    def fail(self, problem: str, line: int | None = None) -> NoReturn:
        raise UsageError(f"line {line or self.line} {problem}.")

    def word(self, ends: str = WORD_ENDS, quoted: bool = False) -> Word:
        """Up to the first of `ends` that nothing quotes."""
        parts: Word = ()
        while self.at < len(self.text) and self.text[self.at] not in ends:
            parts += self._part(ends, quoted)
        return parts

    def parenthesised(self) -> str:
        """The text up to the `)` that closes a `(` just read."""
        start, line, depth = self.at, self.line, 1
        while depth:
            self.word("()")
            depth += 1 if self.expect("[()]", "a closing )", line)[0] == "(" else -1
        return self.text[start : self.at - 1]

    def _part(self, ends: str, quoted: bool) -> Word:
        line = self.line
        if self.take(r"\\\n"):
            return ()
        if escaped := self.take(r'\\([$`"\\}])' if quoted and "}" in ends else r'\\([$`"\\])' if quoted else r"\\(.)"):
            return (Literal(escaped[1], True),)
        if not quoted and self.take(r"\$?'"):
            return (Literal(self.expect("([^']*)'", "a closing '", line)[1], True),)
        if self.take('"'):
            inside = self.word('"', quoted=True)
            self.expect('"', 'a closing "', line)
            return inside or (Literal("", True),)
        if self.take("`"):
            return (Substitution(self.expect("([^`]*)`", "a closing `", line)[1], line),)
        if self.take(r"\$\("):
            body = self.parenthesised()
            is_arithmetic = body.startswith("(") and body.endswith(")")
            return (Arithmetic(Scanner(body).word("")) if is_arithmetic else Substitution(body, line),)
        if self.take(r"\$\{"):
            return (self._parameter(quoted, line),)
        if name := self.take(rf"\$({_NAME}|\d)"):
            return (Parameter(name[1], quoted),)
        return (Literal(self.expect(rf".[^\\'\"`${re.escape(ends)}]*", "a word")[0], quoted),)

    def _parameter(self, quoted: bool, line: int) -> Parameter:
        prefix, name = self.expect(rf"([#!](?!\}}))?({_NAME}|\d{{1,9}})", "a name after ${", line).groups()
        index = self.word("]") if self.take(r"\[") else ()
        self.take(r"\]")
        operator = self.expect(r":?[-=+?]|##?|%%?|//?|,,|\^\^|:|", "an operator")[0]
        is_default = operator[-1:] in ("-", "=", "+", "?")
        operand = self.word("/}" if operator.startswith("/") else "}", quoted and is_default)
        replacement = self.word("}") if self.take("/") else ()
        self.expect(r"\}", "a closing }", line)
        operator = {"#": "length", "!": "indirect"}.get(prefix, operator)
        return Parameter(name, quoted, index, operator, operand, replacement)
