"""Follows a script's branches, loops and functions, and lists the programs that it would start."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase
from itertools import pairwise
from pathlib import Path

from lit_rlhf.errors import UsageError
from lit_rlhf.verl.shell.operators import holds
from lit_rlhf.verl.shell.syntax import (
    DECLARERS,
    Block,
    Case,
    Chain,
    For,
    Function,
    If,
    Not,
    Parser,
    Simple,
    Statement,
    Test,
    While,
)
from lit_rlhf.verl.shell.unknown import MARKS, is_unknown, unknown, without_unset
from lit_rlhf.verl.shell.variables import Variables
from lit_rlhf.verl.shell.words import Arithmetic, Literal, Substitution, Word

MAX_STATEMENTS = 100_000
_HARMLESS = ("echo", "printf", "set", "true", ":", *DECLARERS)
_GLOBAL = re.compile(r"-\w*g\w*")  # as in `declare -ga`
_SHELLS = ("bash", "sh", "/bin/bash", "/bin/sh")
Status = bool | None  # None where only running a program would tell


@dataclass(frozen=True)
class Command:
    arguments: list[str]
    line: int


class _Leave(Exception):
    """`exit`, `return`, `break` or `continue`."""

    def __init__(self, way: str, status: Status) -> None:
        self.way, self.status = way, status


class Evaluator:
    """After construction, `commands` is what the script would run, and `notes` what had to be assumed."""

    def __init__(self, text: str, name: str, arguments: Sequence[str], environment: Mapping[str, str]) -> None:
        self.commands: list[Command] = []
        self.notes: list[str] = []
        self._variables = Variables({**environment, "0": name, "BASH_SOURCE": name}, self._substitute)
        self._variables.values |= {"@": list(arguments), "PWD": [str(Path.cwd())]}
        self._functions: dict[str, Statement] = {}
        self._shadowed: list[dict[str, list[str] | None]] = []  # by each running function's local variables
        self._last_status: Status = True
        self._budget = MAX_STATEMENTS
        try:
            if any(mark in text for mark in MARKS):
                raise UsageError("it is not text.")
            self._catching(Parser(text.replace("\r\n", "\n")).script(), "exit", "return", "break", "continue")
        except RecursionError as error:
            raise UsageError(f"Cannot read {name}: it nests too deeply.") from error
        except UsageError as error:
            raise UsageError(f"Cannot read {name}: {error}") from error

    def _run(self, statement: Statement) -> Status:
        self._budget -= 1
        if self._budget < 0:
            raise UsageError(f"it has not ended after {MAX_STATEMENTS:,} statements.")
        self._last_status = self._status_of(statement)
        return self._last_status

    def _status_of(self, statement: Statement) -> Status:
        match statement:
            case Simple():
                return self._simple(statement)
            case Block(statements):
                statuses = [self._run(each) for each in statements]
                return statuses[-1] if statuses else True
            case Chain():
                return self._chain(statement)
            case Not(inner):
                status = self._run(inner)
                return None if status is None else not status
            case Test(words):
                return holds([self._term(before, word) for before, word in pairwise([(), *words])], globs=True)
            case Arithmetic(expression):
                number = self._variables.calculate(expression)
                return None if number is None else number != 0
            case If(test, then, otherwise, line):
                return self._run(then if self._decide(self._run(test), line) else otherwise)
            case Case():
                return self._case(statement)
            case For(name, words, body):
                for value in self._variables.fields(words):
                    self._variables.values[name] = [value]
                    if self._catching(body, "break", "continue") == "break":
                        break
            case While(test, body, line):
                while self._decide(self._run(test), line):
                    # A loop that starts programs waits or retries, and one round shows all that it does.
                    started = len(self.commands)
                    if self._catching(body, "break", "continue") == "break" or len(self.commands) > started:
                        break
            case Function(name, body):
                self._functions[name] = body
        return True

    def _catching(self, statement: Statement, *ways_out: str) -> str | None:
        try:
            self._run(statement)
        except _Leave as leave:
            if leave.way not in ways_out:
                raise
            return leave.way
        return None

    def _decide(self, status: Status, line: int) -> bool:
        if status is None:
            self.notes.append(f"line {line}: its test needs a program to run, and is taken to be false.")
        return bool(status)

    def _chain(self, chain: Chain) -> Status:
        status: Status = True
        chooses = {"&&", "||"} <= {operator for operator, _ in chain.links}
        for operator, statement in chain.links:
            # In `mkdir x && train` the program is meant to succeed; in `probe && a || b` it is a test.
            succeeded = self._decide(status, chain.line) if chooses and operator == "&&" else status is not False
            if operator == "&&" and not succeeded:
                status = False
            elif operator != "||" or not succeeded:
                earlier, status = status, self._run(statement)
                status = None if operator == "&&" and earlier is None and status else status
        return status

    def _case(self, case: Case) -> Status:
        subject = without_unset(self._variables.text(case.subject))
        if is_unknown(subject):
            self.notes.append(f"line {case.line}: its case needs a program to run, and is taken to match only `*`.")
        for patterns, body in case.arms:
            if any(fnmatchcase(subject, self._variables.pattern(pattern)) for pattern in patterns):
                return self._run(body)
        return True

    def _term(self, before: Word, word: Word) -> str:
        if before in [(Literal(operator, False),) for operator in ("=", "==", "!=")]:
            return self._variables.pattern(word)
        return without_unset(self._variables.text(word, re.escape if before == (Literal("=~", False),) else str))

    def _simple(self, simple: Simple) -> Status:
        arguments = self._variables.fields(simple.words)
        name, *rest = arguments or [":"]
        values = self._variables.values
        if self._shadowed and name in ("local", "declare", "typeset") and not any(map(_GLOBAL.fullmatch, rest)):
            self._make_local(filter(str.isidentifier, rest), [assignment.name for assignment in simple.assignments])
        if name in _HARMLESS or name in self._functions:
            for assignment in simple.assignments:
                self._variables.assign(assignment.name, assignment.value, assignment.appends)
        match name:
            case _ if name in self._functions:
                return self._call(self._functions[name], rest)
            case "set" if "--" in rest:
                values["@"] = rest[rest.index("--") + 1 :]
            case _ if name in _HARMLESS or name == "false":
                return name != "false"
            case "[" | "test":
                return holds([without_unset(term) for term in (rest[:-1] if name == "[" else rest)], globs=False)
            case "shift":
                del values["@"][: int(rest[0]) if rest and re.fullmatch(r"\d{1,9}", rest[0]) else 1]
            case "unset":
                for variable in set(rest) & values.keys() - {"@", "0"}:
                    del values[variable]
            case "exit" if rest not in ([], ["0"]):  # a guard, perhaps for files that only the cluster has
                self.notes.append(f"line {simple.line}: the script would stop here with an error. It is read on.")
            case "return" if rest:
                raise _Leave(name, int(rest[0]) == 0 if re.fullmatch(r"\d{1,9}", rest[0]) else None)
            case "exit" | "return" | "break" | "continue":
                raise _Leave(name, self._last_status)
            case "source" | ".":
                self.notes.append(f"line {simple.line}: the file that it sources is not read.")
            case _:
                return self._program(arguments, simple.line)
        return True

    def _call(self, function: Statement, arguments: list[str]) -> Status:
        values = self._variables.values
        self._shadowed.append({"@": values["@"]})
        values["@"] = arguments
        try:
            return self._run(function)
        except _Leave as leave:
            if leave.way != "return":
                raise
            return leave.status
        finally:
            for name, outer in self._shadowed.pop().items():
                if outer is None:
                    values.pop(name, None)
                else:
                    values[name] = outer

    def _make_local(self, declared: Iterable[str], assigned: Iterable[str]) -> None:
        """One that is assigned keeps its outer value until then, as in `local n=$n`."""
        values, shadowed = self._variables.values, self._shadowed[-1]
        for name in assigned:
            shadowed.setdefault(name, values.get(name))
        for name in set(declared) - shadowed.keys():
            shadowed[name] = values.pop(name, None)

    def _program(self, arguments: list[str], line: int) -> Status:
        """A script in a string, as under `eval` or `srun bash -c`, is followed too."""
        if arguments[0] == "eval":
            return self._run(Parser(" ".join(arguments[1:])).script())
        for shell, flag, script in zip(arguments, arguments[1:], arguments[2:], strict=False):
            if shell in _SHELLS and re.fullmatch(r"-\w*c", flag):
                return self._run(Parser(script).script())
        self.commands.append(Command(arguments, line))
        return None

    def _substitute(self, substitution: Substitution) -> str:
        command = substitution.command.strip()
        if command == "pwd":
            return str(Path.cwd())
        if fallback := re.search(r"\|\| *echo +([\"']?)([\w.-]+)\1$", command):
            self.notes.append(f"line {substitution.line}: $(...) is not run, and is taken to give {fallback[2]}.")
            return fallback[2]
        return unknown(f"$({command.split()[0]} ...)" if " " in command else f"$({command})")
