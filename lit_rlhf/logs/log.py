"""One run's metrics under our names, with all that is known of where they came from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import takewhile
from pathlib import Path

from lit_rlhf.conditions.metric_names import ENGINE_KL, ENTROPY, GRAD_NORM, KL, LENGTH, LOSS, SCORE, VALIDATION
from lit_rlhf.errors import UsageError, suggest
from lit_rlhf.logs.formats import read_source
from lit_rlhf.logs.naming import Naming, choose_naming, names_in, spelling_of
from lit_rlhf.logs.records import History, Metrics, Record, Source
from lit_rlhf.logs.restarts import Attempt, split_attempts

USABLE = (SCORE, VALIDATION, KL, ENGINE_KL, ENTROPY, GRAD_NORM, LENGTH, LOSS)  # any one can show a fault
MOST_LISTED_NAMES = 40


@dataclass(frozen=True)
class ReadOptions:
    renames: Mapping[str, str] = field(default_factory=dict)  # theirs to ours, or to `step`
    encoding: str | None = None
    is_live: bool = False  # whether a last line without its line break may still grow


@dataclass(frozen=True)
class Log:
    path: Path
    name: str  # among the runs of its file; empty if it is the only one
    history: History
    source: Source  # without its records
    naming: Naming
    restarts: list[tuple[int, int]]

    @cached_property
    def names(self) -> list[str]:
        seen: Metrics = {}
        for _, metrics in self.history:
            seen.update(metrics)
        return list(seen)

    @property
    def label(self) -> str:
        return f"{self.path}#{self.name}" if self.name else str(self.path)

    @property
    def is_usable(self) -> bool:
        return any(name in self.names for name in USABLE)

    def is_called(self, name: str | None) -> bool:
        """By its own name, by its label, or by the name of its file or of a folder on the way there."""
        return name in (None, self.name, self.label, *self.path.parts)

    def refusal(self) -> UsageError:
        listed = ", ".join(name[:60] for name in self.names[:MOST_LISTED_NAMES]) or "no numbers"
        more = f", and {len(self.names) - MOST_LISTED_NAMES:,} more" if self.names[MOST_LISTED_NAMES:] else ""
        return UsageError(
            f"{self.label} has no metric that a run can be judged by. It holds {listed}{more}. "
            f"Say which is which, as in --rename THEIRS={SCORE}; likewise {', '.join(USABLE[1:-1])}."
        )

    def unknown_renames(self, renames: Mapping[str, str]) -> list[str]:
        """A sentence on each that names no metric of this log."""
        used = {name for names in self.naming.sources.values() for name in names}
        return [
            f"--rename names {theirs!r}, which {self.label} does not hold.{suggest(theirs, self.names)}"
            for theirs, ours in renames.items()
            if ours != "step" and not spelling_of(theirs, used)
        ]


def read_files(files: Sequence[Path], options: ReadOptions) -> list[Log]:
    """The runs in a file, or in several that continue each other, oldest first. None if there is no row."""
    chosen = [theirs for theirs, ours in options.renames.items() if ours == "step"]
    sources = [read_source(path, chosen, options.encoding, options.is_live) for path in files]
    source, records = sources[-1], [record for each in sources for record in each.records if record.metrics]
    source.records, source.notes = [], list(dict.fromkeys(note for each in sources for note in each.notes))
    if not records:
        return []
    ending = takewhile(lambda record: record.step == records[-1].step, reversed(records))
    source.is_finished |= any(name.endswith("train_runtime") for record in ending for name in record.metrics)

    names = names_in(records)
    naming = choose_naming(records, names, {key: ours for key, ours in options.renames.items() if key not in chosen})
    if naming.sources or naming.left_out:
        records = [Record(step, naming.translate(metrics), run) for step, metrics, run in records]
    attempts = split_attempts(records, [name for name in USABLE if name in naming.sources or name in names] or names)
    return [
        Log(files[-1], name, attempt.history, source, naming, attempt.restarts)
        for name, attempt in zip(_distinct_names(attempts), attempts, strict=True)
    ]


def _distinct_names(attempts: list[Attempt]) -> list[str]:
    names = [attempt.name.replace("/", "_") for attempt in attempts]
    if len(names) == 1:
        return [""]
    if all(names) and len(set(names)) == len(names):
        return names
    return [f"{name}-{number}".lstrip("-") for number, name in enumerate(names, 1)]
