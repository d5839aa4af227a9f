"""Parses a bash script into statements. Redirections and here-documents are dropped."""

import re
from dataclasses import dataclass

from lit_rlhf.verl.shell.words import Arithmetic, Literal, Scanner, Word

_WORD_END = r"(?=[\s;&|()<>]|\Z)"
_CLOSER = rf"\Z|\)|;;|;&|(then|elif|else|fi|do|done|esac|\}}){_WORD_END}"
DECLARERS = ("export", "local", "declare", "readonly", "typeset")
_DECLARING_WORDS = [(Literal(name, False),) for name in DECLARERS]


@dataclass(frozen=True)
class Assignment:
    name: str
    appends: bool
    value: Word | list[Word]  # a list is an array


@dataclass(frozen=True)
class Simple:
    assignments: list[Assignment]
    words: list[Word]
    line: int


@dataclass(frozen=True)
class Chain:
    """Statements, each behind its `&&`, `||` or `|`."""

    links: list[tuple[str, "Statement"]]
    line: int


@dataclass(frozen=True)
class Not:
    statement: "Statement"


@dataclass(frozen=True)
class Test:
    """`[[ ... ]]`"""

    words: list[Word]


@dataclass(frozen=True)
class If:
    test: "Block"
    then: "Block"
    otherwise: "Block"
    line: int


@dataclass(frozen=True)
class Case:
    subject: Word
    arms: list[tuple[list[Word], "Block"]]
    line: int


@dataclass(frozen=True)
class For:
    name: str
    words: list[Word]
    body: "Block"


@dataclass(frozen=True)
class While:
    test: "Statement"
    body: "Block"
    line: int


@dataclass(frozen=True)
class Function:
    name: str
    body: "Statement"


@dataclass(frozen=True)
class Block:
    statements: list["Statement"]


Statement = Simple | Chain | Not | Test | Arithmetic | If | Case | For | While | Function | Block


class Parser(Scanner):
    def script(self) -> Block:
        self._heredocs: list[str] = []
        block = self._block()
        if self.at < len(self.text):
            self.fail(f"has a stray {self.text[self.at :].split()[0][:10]}")
        return block

    def _block(self, closer: str = "") -> Block:
        statements: list[Statement] = []
        line = self.line
        while not self._skip(lines=True).peek(_CLOSER):
            statements.append(self._chain())
            self._skip().take(r";(?![;&])|&")
        if closer:
            self.expect(re.escape(closer), f"its {closer}", line)
        return Block(statements)

    def _chain(self) -> Statement:
        line, links = self.line, [("", self._statement())]
        while True:
            while self._skip()._redirection():
                pass
            if not (operator := self.take(r"&&|\|[|&]?")):
                return Chain(links, line) if len(links) > 1 else links[0][1]
            links.append((operator[0], self._skip(lines=True)._statement()))

    def _statement(self) -> Statement:
        line = self.line
        if function := self.take(r"function +([\w:.-]+)( *\(\))?|([\w:.-]+) *\( *\)"):
            return Function(function[1] or function[3], self._skip(lines=True)._statement())
        if self.take(r"\((?=\()"):
            return Arithmetic(Scanner(self.parenthesised()).word(""))
        opener = self.take(rf"\(|(if|case|for|while|until|\{{|!|\[\[){_WORD_END}")
        match opener and opener[0]:
            case "(" | "{" as bracket:
                return self._block(")" if bracket == "(" else "}")
            case "!":
                return Not(self._skip()._statement())
            case "[[":
                return Test(self._words(r"\]\]", ends=" \t\n"))
            case "if":
                return self._if(line)
            case "case":
                return self._case(line)
            case "for":
                return self._for(line)
            case "while" | "until" as kind:
                test = self._block("do")
                return While(test if kind == "while" else Not(test), self._block("done"), line)
        return self._simple(line)

    def _if(self, line: int) -> If:
        test, then = self._block("then"), self._block()
        closer = self.expect("elif|else|fi", "its fi", line)[0]
        otherwise = [self._if(self.line)] if closer == "elif" else [self._block("fi")] if closer == "else" else []
        return If(test, then, Block([*otherwise]), line)

    def _case(self, line: int) -> Case:
        subject, arms = self._skip().word(), []
        self._skip(lines=True).expect("in", "the `in` of its case", line)
        while not self._skip(lines=True).take("esac"):
            self.take(r"\(")
            arms.append((self._words(r"\)"), self._block()))
            self.take(";;&?|;&")
        return Case(subject, arms, line)

    def _for(self, line: int) -> Statement:
        if self._skip().take(r"\("):  # C's kind, which counts nodes or retries
            self.parenthesised()
            self._skip().take(";")
            self._block("do")
            return While(Simple([], [(Literal("for", True),)], line), self._block("done"), line)
        name = self.expect(r"\w+", "a name after for")[0]
        words = self._words(r"[;\n]", lines=False) if self._skip().take("in") else [Scanner('"$@"').word()]
        self.take(";")
        self._block("do")
        return For(name, words, self._block("done"))

    def _simple(self, line: int) -> Simple:
        simple, start = Simple([], [], line), self.at
        while not self._skip().peek(r"[;|()\n]|&(?!>)|\Z"):
            if self._redirection():
                continue
            may_assign = not simple.words or simple.words[0] in _DECLARING_WORDS
            if may_assign and (target := self.take(r"([A-Za-z_]\w*)(\+?)=(\(?)")):
                value = self._words(r"\)") if target[3] else self.word()
                simple.assignments.append(Assignment(target[1], bool(target[2]), value))
            else:
                simple.words.append(self.word())
        if self.at == start or self.peek(r"\("):
            self.fail(f"has a stray {self.text[self.at : self.at + 1].strip() or 'end'}")
        return simple

    def _words(self, closer: str, ends: str = " \t\n;|()", lines: bool = True) -> list[Word]:
        words, line = [], self.line
        while not self._skip(lines).take(closer):
            if word := self.word(ends):
                words.append(word)
            elif not self.take(r"\|"):  # between a case's patterns
                self.fail("opens a list of words that is never closed", line)
        return words

    def _redirection(self) -> bool:
        if heredoc := self.take(r"""<<-? *['"\\]?([\w.-]+)['"]?"""):
            self._heredocs.append(heredoc[1])
        elif self.take(r"[<>]\("):
            self.parenthesised()
        elif self.take(r"&>>?|\d*(<<<|>>|[<>][&|]?)"):
            self._skip().word()
        else:
            return False
        return True

    def _skip(self, lines: bool = False) -> "Parser":
        """Pass blanks and comments and, if asked, line ends."""
        while self.take(r"([ \t]|\\\n)*(#[^\n]*)?") and lines and self.take(r"\n"):
            while self._heredocs:
                self.take(rf"(?m).*?^\t*{re.escape(self._heredocs.pop(0))}$|.*")
        return self
