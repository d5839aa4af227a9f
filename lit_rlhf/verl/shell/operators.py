"""bash's arithmetic and its tests, on text that is already expanded. `None` means that it cannot be told."""

import ast
import operator
import os
import re
from collections.abc import Callable
from fnmatch import fnmatchcase
from typing import Any

from lit_rlhf.verl.shell.unknown import is_unknown

_OPERATIONS: dict[type, Callable[..., Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: lambda a, b: abs(a) // abs(b) * (1 if a * b >= 0 else -1),  # towards zero, as in C
    ast.Mod: lambda a, b: abs(a) % abs(b) * (1 if a >= 0 else -1),
    ast.Pow: lambda a, b: pow(a, abs(b), 2**64),
    ast.LShift: lambda a, b: a << b % 64,
    ast.RShift: operator.rshift,
    ast.USub: operator.neg,
    ast.UAdd: operator.pos,
    ast.Not: operator.not_,
    ast.And: all,
    ast.Or: any,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
}
_COMPARISONS = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_FILE_TESTS = {"-e": os.path.exists, "-f": os.path.isfile, "-d": os.path.isdir}


def calculate(expression: str, variable: Callable[[str], str]) -> int | None:
    def value(node: ast.expr) -> int:
        match node:
            case ast.Constant(int(number)):
                return number
            case ast.Name(name):
                return int(variable(name))
            case ast.BinOp(left, op, right) | ast.Compare(left, [op], [right]):
                return (_OPERATIONS[type(op)](value(left), value(right)) + 2**63) % 2**64 - 2**63  # 64 bits
            case ast.UnaryOp(op, operand):
                return int(_OPERATIONS[type(op)](value(operand)))
            case ast.BoolOp(op, operands):
                return int(_OPERATIONS[type(op)](map(value, operands)))
            case ast.IfExp(test, then, otherwise):
                return value(then if value(test) else otherwise)
        raise ValueError(node)

    python = re.sub("!(?!=)", " not ", " ".join(expression.split())).replace("&&", " and ").replace("||", " or ")
    python = re.sub(r"^\((.*)\?(.*):(.*)\)$", r"(\2) if (\1) else (\3)", python)
    try:
        return value(ast.parse(python.strip(), mode="eval").body)
    except (SyntaxError, ValueError, LookupError, ZeroDivisionError, MemoryError):
        return None


def holds(terms: list[str], globs: bool) -> bool | None:
    """What `[ terms ]` comes to or, with `globs`, `[[ terms ]]`."""
    for joiners, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        for at in range(1, len(terms) - 1):
            if terms[at] in joiners and terms[:at].count("(") == terms[:at].count(")"):
                sides = [holds(terms[:at], globs), holds(terms[at + 1 :], globs)]
                if decisive in sides:
                    return decisive
                return None if None in sides else not decisive
    match terms:
        case ["!", _, *_]:
            result = holds(terms[1:], globs)
            return None if result is None else not result
        case ["(", *inner, ")"]:
            return holds(inner, globs)
        case _ if any(map(is_unknown, terms)):
            return None
        case [] | [_] | ["-n", _]:
            return bool(terms and terms[-1])
        case ["-z", text]:
            return not text
        case [test, path] if test in _FILE_TESTS:
            return _FILE_TESTS[test](path)
        case [left, "=" | "==" | "!=" as test, right]:
            return (fnmatchcase(left, right) if globs else left == right) == (test != "!=")
        case [left, "=~", right] if "[:" not in right:  # Python lacks POSIX's classes
            return _search(right, left)
        case [left, test, right] if test in _COMPARISONS:
            numbers = [calculate(side, lambda _: "") for side in (left, right)]
            return None if None in numbers else _COMPARISONS[test](*numbers)
    return None


def _search(pattern: str, text: str) -> bool | None:
    try:
        return bool(re.search(pattern, text))
    except (re.error, OverflowError):
        return None
