"""Tells API keys from other values, and takes them out of what is saved or shown.

These are left out of `config.yaml`, `--print_config`, `from-verl`'s config, the report, the loggers, errors and
warnings:

- the values of options with names such as `api_key`, `password`, `hf_token` or `Authorization`, at any depth;
- under any other `*_key` or `*_token`, a single word of 16 or more characters with a digit in it;
- logins and keys in URLs;
- the values of environment variables that end in `_KEY`, `_TOKEN`, `_SECRET` or `_PASSWORD`, from 12 characters up.
"""

import os
import re
from typing import Any

SHORTEST_SECRET = 12  # characters; a placeholder such as EMPTY is an ordinary word too
MASK = "***"

_SURE_NAME = re.compile(
    r"(?i)(api[_-]?keys?|(access|private|secret)[_-]?key|(access|api|auth|bearer|hf|hub)[_-]?token"
    r"|passw(or)?d|secret|authorization|credentials?)$"
)
_POSSIBLE_NAME = re.compile(r"(?i)api_?key|secret|password|(^|[._-])(key|token|auth|sig)$")  # as `eos_token` is
_LIKE_A_KEY = re.compile(r"(?=\D*\d)[\w.+/=~-]{16,}")
_SECRET_VARIABLE = re.compile(r"(.*_)?(API)?(KEY|TOKEN|SECRET|PASSWORD)")
_LOGIN_IN_URL = re.compile(r"(?<=://)[^/\s:@]*+:[^/\s@]*+@|(?:(?<=http://)|(?<=https://))[^/\s@]++@")
_IN_QUERY = re.compile(r"(?<=[?&])(?P<name>[\w-]++)=(?P<value>[^\s&#\"']+)")
# As JSON, Python or a flag spells a pair. A message may have cut its value short.
_IN_MESSAGE = re.compile(
    r"""(?i)(?:(?<![\w-])(?=[\w-]++(?:=|["']:))|(?<=\{)|(?<=, ))(?=[\w-]*?(?:key|token|secret|passw|auth|credential))"""
    r"""(?P<name>[\w-]++)["']?(?:: *|=)(?P<value>"[^"]*"?|'[^']*'?|\[[^\]]*\]?|[^\s,&)}\]]+)"""
)

_remembered: set[str] = set()


def may_be_secret(name: str) -> bool:
    return bool(_SURE_NAME.search(name) or _POSSIBLE_NAME.search(name))


def is_secret(name: str, value: Any) -> bool:
    """Where the name leaves it open, as `openai_key` and `answer_key` do, the value decides."""
    if value is None or isinstance(value, bool):
        return False
    looks_like_one = isinstance(value, str) and _LIKE_A_KEY.fullmatch(value) and value not in os.environ
    return bool(_SURE_NAME.search(name) or (looks_like_one and _POSSIBLE_NAME.search(name)))


def redacted(options: Any) -> Any:
    """With null for each secret, at any depth."""
    if isinstance(options, dict):
        return {
            name: None
            if is_secret(str(name), value) or (name == "token" and isinstance(value, str))
            else redacted(value)
            for name, value in options.items()
        }
    if isinstance(options, list):
        return [redacted(value) for value in options]
    return without_known_keys(options) if isinstance(options, str) else options


def remember_secrets(options: Any, name: str = "") -> None:
    """So that they are known when a user's function quotes one in its error."""
    if isinstance(options, dict):
        for inner, value in options.items():
            remember_secrets(value, str(inner))
    elif isinstance(options, list):
        for value in options:
            remember_secrets(value, name)
    elif isinstance(options, str):
        if name.endswith("_env") and may_be_secret(name):
            _remembered.add(os.environ.get(options, ""))
        if is_secret(name, options):
            _remembered.add(options.removeprefix("Bearer "))


def without_known_keys(text: str) -> str:
    """Without those of the environment, those that were remembered, and those in URLs."""
    known = dict.fromkeys(_remembered, MASK)
    known |= {value: f"${name}" for name, value in os.environ.items() if _SECRET_VARIABLE.fullmatch(name)}
    for secret in sorted(known, key=len, reverse=True):
        if len(secret.strip()) >= SHORTEST_SECRET:
            text = text.replace(secret.strip(), known[secret])
    return _IN_QUERY.sub(_masked_pair, _LOGIN_IN_URL.sub("", text))


def masked(message: str) -> str:
    """An error or a warning, which may quote options."""
    return _IN_MESSAGE.sub(_masked_pair, without_known_keys(message))


def _masked_pair(pair: re.Match[str]) -> str:
    head, value = pair[0].removesuffix(pair["value"]), pair["value"]
    if value not in ("null", "None") and is_secret(pair["name"], value.strip("\"'")):
        return head + MASK
    return pair[0]
