"""Makes a program of a response: finds its code, and adds what the public sets take for granted."""

from __future__ import annotations

import ast
import builtins
import importlib
import re
import textwrap
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lit_rlhf.rollout import Prompt

_FENCE = re.compile(r"^[ \t]*```[ \t]*([\w+#]*)[^\n`]*$|```(python3?|py)[ \t]*$", re.MULTILINE | re.IGNORECASE)
_PYTHON = ("", "python", "python3", "py")
_STARTER_COLUMNS = ("prompt", "complete_prompt", "code_prompt", "starter_code", "declaration")
# LeetCode imports these for a solution. Where two have a name, the first gives it.
_GRANTED_MODULES = (
    *("typing", "collections", "itertools", "functools", "heapq", "bisect", "math", "string", "operator"),
    *("copy", "re", "random", "statistics", "datetime", "decimal", "fractions", "json", "io", "sys"),
)
_INDENT = " " * 4


@dataclass(frozen=True)
class Program:
    source: str
    granted: str = ""  # imports that it can use, but that the tests cannot take for its own
    preambles: tuple[str, ...] = ()  # statements of the prompt that are run first, in its namespace


@dataclass(frozen=True)
class _Starter:
    """Code that ends where a function's body should begin."""

    source: str
    name: str  # of that function, or of its class
    function: str
    indent: str  # of the body

    def continued(self, body: str) -> str:
        body = body.strip("\n")
        if body[:1].isspace():
            return f"{self.source}\n{body}\n"
        # A block was dedented, or else only the first line has lost its indent.
        programs = [f"{self.source}\n{each}\n" for each in (textwrap.indent(body, self.indent), self.indent + body)]
        return next(filter(_parsed, programs), programs[0])

    def completed(self, code: str) -> tuple[str, str]:
        """The program, and the part of the prompt that must run before it."""
        if _defines(code, self.name):
            return code, self.continued("pass")
        if not _defines(code, self.function):
            return self.continued(code), ""
        if re.search(rf"def +{self.function}\(\s*self\b", code):  # a method without its class
            return f"class {self.name}:\n{textwrap.indent(code, _INDENT)}", self.continued("pass")
        return code, ""


def find_program(conclusion: str, prompt: Prompt, is_called: bool, grants_imports: bool) -> Program | None:
    """`is_called` says that tests call the code, and do not run it as a script."""
    starter = _find_starter(prompt) if is_called else None
    tested = starter.name if starter else _entry_point(prompt)
    if (code := _find_code(conclusion, is_called, tested)) is None:
        return None
    code, stub = starter.completed(code) if starter else (code, "")
    shared = [*_helpers(prompt), stub] if is_called else []
    statements = [ast.unparse(node) for text in shared if (tree := _parsed(text)) for node in tree.body]
    return Program(code, _imports_for("\n".join([*shared, code])) if grants_imports else "", tuple(statements))


def _find_code(conclusion: str, is_called: bool, tested: str) -> str | None:
    """The last block of Python, or the whole text if it has no block. A block that only shows use does not count."""
    fences = list(_FENCE.finditer(conclusion))
    if not fences:
        return conclusion.strip("\n") if conclusion.strip() else None
    before = conclusion[: fences[0].start()].strip("\n")
    if fences[0][0].strip() == "```" and (len(fences) == 1 or before.startswith(_INDENT)):
        return before or None  # the fence closes a block that the prompt opened
    python = _python_blocks(conclusion)[::-1]
    telling = r"(?m)^(?:async def|def|class) " if is_called else r"\bprint\b|\bstdout\b"
    best = [code for code in python if tested and _defines(code, tested)]
    return next(iter(best or [code for code in python if re.search(telling, code)] or python), None)


def _python_blocks(text: str) -> list[str]:
    fences = list(_FENCE.finditer(text))
    blocks = [
        (textwrap.dedent(text[opening.end() : closing.start()]), (opening[1] or opening[2] or "").lower())
        for opening, closing in zip(fences[::2], fences[1::2], strict=False)
    ]
    # An unnamed block beside a named one is mostly sample output.
    python = [code for code, language in blocks if language in _PYTHON[1:]]
    return python or [code for code, language in blocks if not language]


def _find_starter(prompt: Prompt) -> _Starter | None:
    """Never code with a body, which might pass the tests by itself."""
    asked = prompt.content if isinstance(prompt.content, str) else "\n".join(m["content"] for m in prompt.content[-1:])
    code_start = re.search(r"(?m)^(?:from \S+ import|import|def|class) ", asked)
    blocks = _python_blocks(f"{asked}\n```")  # the last may be open
    texts = [*(prompt.columns.get(name) for name in _STARTER_COLUMNS), asked, *reversed(blocks)]
    texts.append(asked[code_start.start() :] if code_start else None)  # behind an instruction
    return next(filter(None, (_as_starter(text) for text in texts if isinstance(text, str))), None)


def _as_starter(text: str) -> _Starter | None:
    source = text.rstrip()
    tree = _parsed(source) or _parsed(f"{source} pass")
    if tree is None or not tree.body or not isinstance(top := tree.body[-1], ast.FunctionDef | ast.ClassDef):
        return None
    function = top.body[-1] if isinstance(top, ast.ClassDef) else top
    if not isinstance(function, ast.FunctionDef) or not all(map(_does_nothing, function.body)):
        return None
    first = function.body[0]
    line = source.split("\n")[first.lineno - 1]
    margin = line[: len(line) - len(line.lstrip())]
    if len(margin) != first.col_offset:  # as in `def f(): ...`
        margin = " " * function.col_offset + _INDENT
        source = "\n".join([*source.split("\n")[: first.lineno - 1], line.encode()[: first.col_offset].decode()])
    return _Starter(source, top.name, function.name, margin)


def _entry_point(prompt: Prompt) -> str:
    """The name that it begins with, as `Solution` in `Solution().twoSum`."""
    name = re.match(r"\w+", str(prompt.columns.get("entry_point") or ""))
    return name[0] if name else ""


def _helpers(prompt: Prompt) -> Iterator[str]:
    """A column of imports and classes, such as ListNode, that the tests share with the solution."""
    source, tested = prompt.columns.get("prompt"), _entry_point(prompt)
    if isinstance(source, str) and tested and not _defines(source, tested):
        yield source


def _does_nothing(statement: ast.stmt) -> bool:
    is_literal = isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Constant)
    return is_literal or isinstance(statement, ast.Pass | ast.Import | ast.ImportFrom)


def _defines(code: str, name: str) -> bool:
    # In a function's body, a variable may have its name.
    assignment = f"{name} *= *lambda" if re.search(r"(?m)^return\b", code) else f"{name} *="
    return bool(
        re.search(rf"(?m)^(?:(?:async +def|def|class) +{name}\b|{assignment}|(?:from|import) .*\b{name}\b)", code)
    )


def _parsed(source: str) -> ast.Module | None:
    try:
        return ast.parse(source)
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None


def _imports_for(code: str) -> str:
    """Only of the names that it uses, since each test starts a new process."""
    words = set(re.findall(r"(?<![.\w])[A-Za-z]\w*", code))
    return "\n".join(statement for name, statement in _granted_names().items() if name in words)


@cache
def _granted_names() -> dict[str, str]:
    statements = {module: f"import {module}" for module in _GRANTED_MODULES}
    for module in map(importlib.import_module, _GRANTED_MODULES):
        for name in getattr(module, "__all__", dir(module)):
            # typing's Counter and OrderedDict only stand for the real ones.
            owner = "collections" if name in ("Counter", "OrderedDict", "ChainMap") else module.__name__
            if not hasattr(builtins, name):
                statements.setdefault(name, f"from {owner} import {name}")
    return statements
