"""Points out what is easy to overlook in a prompt file. It may all be meant, so none of it is changed."""

import re
import unicodedata
from collections import Counter
from collections.abc import Iterator

from lit_rlhf.prompts.columns import Record

_INVISIBLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\xa0\u200b\u202f\ufeff\ufffd]")
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)"
_REWRITTEN = re.compile(
    rf"#[A-Z/0]+[!?]|#N/A|-?\d(\.\d+)?E[+-]\d\d|\d\d?[- ]{_MONTH}([- ]\d+)?|{_MONTH}-\d+"
    r"|\d{1,4}(?P<mark>[./])\d\d?(?P=mark)\d{1,4}",
    re.IGNORECASE,
)
_REGIONAL = re.compile(r"-?(?:[1-9]\d{0,2}(?:\.\d{3})+(?:,\d+)?|\d+,\d\d?)|\(\d+(?:\.\d+)?\)|[\d.,]*\d-")
_LOOKALIKE = re.compile(r"[\xa0\u2010-\u2015\u2018-\u201d\u2212\uff01-\uff5e]|^ | $")
_SOURCES_SHOWN = 10


class Notes:
    def __init__(self) -> None:
        self.count, self.with_truth = 0, 0
        self.sources: Counter[str] = Counter()
        self._found: Counter[str] = Counter()
        self._first: dict[str, str] = {}

    def add(self, record: Record) -> None:
        self.count += 1
        self.with_truth += record.ground_truth is not None
        if (source := record.columns.get("data_source")) is not None:
            self.sources[str(source)] += 1
        for finding in _findings(record):
            self._found[finding] += 1
            self._first.setdefault(finding, record.origin)

    def summary(self) -> str:
        sources = ", ".join(f"{name} {count}" for name, count in self.sources.most_common(_SOURCES_SHOWN))
        more = ", ..." if len(self.sources) > _SOURCES_SHOWN else ""
        by_source = f" By data_source: {sources}{more}" if sources else ""
        return f"{self.count} prompts, {self.with_truth} with a ground truth.{by_source}"

    def warnings(self) -> Iterator[str]:
        for finding, count in self._found.items():
            yield f"{self._first[finding]}{f' (and {count - 1} more)' if count > 1 else ''}: {finding}."
        spellings: dict[str, str] = {}
        for source in self.sources:
            bare = re.sub(r"\W", "", unicodedata.normalize("NFKC", source).casefold())
            if (other := spellings.setdefault(bare, source)) != source:
                yield f"data_source has both {other!r} and {source!r}, which count as two sources."


def _findings(record: Record) -> Iterator[str]:
    content, text, truth = record.content, record.text, record.ground_truth
    if (not text.isprintable() or "\ufffd" in text) and (found := _INVISIBLE.search(text)):
        name = unicodedata.name(found[0], "control character").lower()
        yield f"the prompt holds a {name}, {found[0]!a}, which reaches the model as it is"
    if isinstance(content, str) and " " in (content[0], content[-1]):
        yield "the prompt begins or ends with a space, which is kept and changes its tokens"
    if not isinstance(truth, str) or (truth.isascii() and truth.isdigit()):
        return
    if _REWRITTEN.fullmatch(truth):
        yield "the ground truth looks like a spreadsheet's date, exponent or error. It is read as it stands, as text"
    if _REGIONAL.fullmatch(truth):
        yield (
            "the ground truth may be a number in a regional or an accountant's format, such as 1.250, 2,5, (4) or 4-. "
            "Graders take it as maths, so write such numbers as 1250, 2.5 and -4"
        )
    if found := _LOOKALIKE.search(truth):
        yield f"the ground truth holds {found[0]!a} ({unicodedata.name(found[0]).lower()}), which a response may lack"
