"""Decides which of a log's metrics become which of ours, and translates its records."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field

from lit_rlhf.conditions.metric_names import FLAT_GROUPS, KL_COEF, LENGTH, RATE, TRUNCATED
from lit_rlhf.logs.records import Metrics, Record
from lit_rlhf.logs.trainers import OURS, SWIFT, TRANSFORMERS, TRL, VERL, Trainer, recognise, without_section

_REWARD_PART = re.compile(r"rewards/([^/]+)(?:/mean)?")


@dataclass
class Naming:
    trainer: Trainer
    sources: dict[str, list[str]] = field(default_factory=dict)  # by ours, theirs as the file spells them
    per_token: list[str] = field(default_factory=list)  # ours that come from sums over a response
    left_out: set[str] = field(default_factory=set)  # theirs that would pass for ours, and mislead
    notes: list[str] = field(default_factory=list)

    def translate(self, theirs: Metrics) -> Metrics:
        """Their own names stay, for presets that watch them."""
        metrics = dict(theirs)
        for name in self.left_out:
            metrics.pop(name, None)
        for ours, names in self.sources.items():
            if len(names) == 1 and names[0] in theirs:
                metrics[ours] = theirs[names[0]]
            elif values := [theirs[name] for name in names if name in theirs]:
                metrics[ours] = sum(values) / len(values)
        for ours in self.per_token:
            if (total := metrics.pop(ours, None)) is not None and metrics.get(LENGTH):
                metrics[ours] = total / metrics[LENGTH]
        return metrics


def names_in(records: Sequence[Record]) -> list[str]:
    seen: Metrics = {}
    for record in records:
        seen.update(record.metrics)
    return list(seen)


def spelling_of(name: str, names: Collection[str]) -> str | None:
    """A table's header may have been put in lower case."""
    return next((spelling for spelling in (name, name.lower()) if spelling in names), None)


def choose_naming(records: Sequence[Record], names: Sequence[str], renames: Mapping[str, str]) -> Naming:
    renames = {name: ours for theirs, ours in renames.items() if (name := spelling_of(theirs, names))}
    trainer = recognise([name for name in names if name not in renames])
    naming = Naming(trainer)
    for theirs, ours in renames.items():
        naming.sources.setdefault(ours, []).append(theirs)
    naming.left_out = {*naming.sources, *renames} & {*names}
    if trainer is not OURS:
        _add_known(naming, records, [name for name in names if name not in renames])
        _leave_out_impossible(naming, records)
    return naming


def _add_known(naming: Naming, records: Sequence[Record], names: Sequence[str]) -> None:
    trainer, renamed = naming.trainer, set(naming.sources)
    plain = {name: without_section(name) if trainer.has_sections else name for name in names}
    for ours, patterns in trainer.metrics.items():
        fitting = ([name for name in names if re.fullmatch(pattern, plain[name])] for pattern in patterns)
        for found in filter(None, fitting) if ours not in names and ours not in renamed else ():
            # A lesser name counts too if it takes the better one's place, as after an upgrade.
            better = naming.sources.setdefault(ours, [])
            if not better or not any(_has(record, better) and _has(record, found) for record in records):
                better += found
    for ours, theirs in trainer.sums.items():
        if (found := [name for name in names if plain[name] == theirs]) and ours not in naming.sources:
            if LENGTH in naming.sources:
                naming.sources[ours] = found
                naming.per_token.append(ours)
            outcome = (
                "is divided by their length" if LENGTH in naming.sources else "is left out, as no length is logged"
            )
            naming.notes.append(f"`{theirs}` is a sum over each response's tokens, and {outcome}.")
    for name in names if trainer in (TRL, SWIFT) else ():
        if part := _REWARD_PART.fullmatch(plain[name]):
            naming.sources.setdefault(f"reward/{part[1]}", [name])
    if trainer.has_sections and trainer is not TRANSFORMERS:  # these are our names in SFT, and an RL loss is no such
        naming.left_out |= {"train/loss", "train/grad_norm", "train/lr", "train/accuracy"} & {*names}


def _has(record: Record, names: Sequence[str]) -> bool:
    return not record.metrics.keys().isdisjoint(names)


def _leave_out_impossible(naming: Naming, records: Sequence[Record]) -> None:
    def values(ours: str) -> list[float]:
        theirs = naming.sources.get(ours, [ours])[0]
        return [record.metrics[theirs] for record in records if theirs in record.metrics]

    for ours in (TRUNCATED, FLAT_GROUPS):
        if ours in naming.sources and any(value < 0 or value > 1 for value in values(ours)):
            naming.notes.append(f"`{naming.sources.pop(ours)[0]}` is left out, as it is no share between 0 and 1.")
    # Its older releases print three decimals.
    if naming.trainer.name == VERL.name and (rates := values(RATE)) and not any(rates):
        naming.left_out.add(RATE)
        naming.notes.append(f"`{RATE}` is left out, as it is rounded to 0.")
        if not any(values(KL_COEF)):
            naming.sources.pop(KL_COEF, None)
