"""Reads a value as Hydra does. YAML would take 1e-6 for text, `no` for false, and `{a:1}` for a set."""

import re
from typing import Any

_TOKEN = re.compile(r"""\s*("[^"]*"|'[^']*'|[][{},]|\w+\s*:(?!//)|[^][{},]*[^][{},\s])""")
_WORDS = {"true": True, "false": False, "null": None, "none": None}
_MAX_LEVELS = 20


def parse_value(text: str) -> Any:
    """A list, a mapping, a number, a truth value or null; failing those, the text itself."""
    text = text.strip()
    if not text.startswith(("[", "{")):
        return _scalar(text)
    tokens = _TOKEN.findall(text)[::-1]
    try:
        value = _nested(tokens, 0)
    except (IndexError, ValueError):
        return text
    return text if tokens else value


def _nested(tokens: list[str], level: int) -> Any:
    opener = tokens.pop()
    if opener not in ("[", "{"):
        return _scalar(opener)
    if level == _MAX_LEVELS:
        raise ValueError("too deep")
    entries = []
    while tokens[-1] not in ("]", "}"):
        name = _scalar(tokens.pop().rstrip(": ")) if opener == "{" else None
        entries.append((name, _nested(tokens, level + 1)))
        if tokens[-1] == ",":
            tokens.pop()
    tokens.pop()
    return dict(entries) if opener == "{" else [value for _, value in entries]


def _scalar(text: str) -> Any:
    if len(text) > 1 and text[0] == text[-1] and text[0] in "'\"":
        return text[1:-1]
    if re.fullmatch(r"[-+]?(0|[1-9](_?\d){0,30})", text):
        return int(text)
    digits = re.sub(r"(?<=\d)_(?=\d{3})", "", text)
    if re.fullmatch(r"[-+]?(\d{1,30}\.\d*|\.\d+|\d{1,30}(?=[eE]))([eE][-+]?\d{1,2})?", digits):
        return float(digits)
    return _WORDS.get(text.lower(), text)
