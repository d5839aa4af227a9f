"""Finds the steps of what transformers' Trainer prints, which has none, from the progress bar around it."""

import re
from bisect import bisect_left
from collections import Counter
from itertools import groupby, pairwise
from typing import NamedTuple

from lit_rlhf.logs.records import CONSOLE, COUNTED, Metrics, Record, Source

# The Trainer's bars have no title, unlike `Map: 100%` and the like. A notebook leaves out the blocks.
_BAR = re.compile(r"(:?) {0,3}(?<!\d)\d{1,3}%(?:\|[^|]*\|)? *(\d{1,15})/(\d{1,15}) \[")
ESTIMATED = "The output was buffered, so its steps are worked out from the progress bar, at even intervals."


class _Bar(NamedTuple):
    line: int
    done: int
    total: int


def steps_by_bars(lines: list[str], rows: dict[int, Metrics]) -> Source:
    """`rows` are by their line."""
    trained = [at for at, row in rows.items() if _is_training(row)]
    bars = _training_bars(lines, trained)
    if len({bar.done for bar in bars}) < len(trained) / 2:  # a terminal, or Weights & Biases, has drawn over them
        bars = []
    source = Source(CONSOLE, [], planned=bars[-1].total if bars else None, has_steps=bool(bars))
    steps = {} if bars else _counted(rows, trained)
    source.notes += [] if bars else [COUNTED]

    # A bar that goes back belongs to a new start of the trainer.
    starts = [0, *(at for at, (before, bar) in enumerate(pairwise(bars), 1) if bar.done < before.done)]
    for first, end in pairwise([*starts, len(bars)] if bars else []):
        since, until = bars[first].line if first else 0, bars[end].line if end < len(bars) else len(lines)
        own = trained[bisect_left(trained, since) : bisect_left(trained, until)]
        shown = _shown(bars[first:end], own, lines)
        if not all(before < step for before, step in pairwise([0, *shown])):
            shown, source.notes = _evenly(bars[first:end], shown), [ESTIMATED]
        steps.update(zip(own, shown, strict=True))

    step = 0
    for at, row in rows.items():  # an evaluation follows the step that it is of
        step = steps.get(at, step)
        source.records.append(Record(step, row))
    return source


def _is_training(row: Metrics) -> bool:
    return "train_runtime" not in row and " eval_" not in " ".join(["", *row])


def _training_bars(lines: list[str], trained: list[int]) -> list[_Bar]:
    """Without evaluation's, which look the same. A restart may have planned more steps."""
    found = ((at, _BAR.search(line)) for at, line in enumerate(lines) if "%" in line)
    bars = [_Bar(at, int(bar[2]), int(bar[3])) for at, bar in found if bar and not bar[1]]
    places = [bar.line for bar in bars]
    totals = Counter(bars[max(bisect_left(places, at + 1) - 1, 0)].total for at in trained if bars)
    usual = max(totals, key=totals.__getitem__, default=0)
    return [bar for bar in bars if bar.total in totals and (bar.total >= usual or totals[bar.total] > 3)]


def _shown(bars: list[_Bar], rows: list[int], lines: list[str]) -> list[int]:
    """The bar is drawn anew right after each row. Before it, it may be a tenth of a second behind."""
    places, shown = [bar.line for bar in bars], []
    for at in rows:
        after = bisect_left(places, at + 1)
        is_next = after < len(bars) and places[after] <= at + 2 and not "".join(lines[at + 1 : places[after]])
        shown.append(bars[after if is_next else max(after - 1, 0)].done)
    return shown


def _evenly(bars: list[_Bar], shown: list[int]) -> list[int]:
    """Rows that went through a buffer come in bursts, each somewhat behind the bar."""
    start = next((bar.done - 1 for bar in bars if bar.done), 0)  # a resumed bar jumps from 0
    bursts, count = [], 0
    for done, rows in groupby(shown):
        count += len(list(rows))
        bursts.append((done, count))
    (first_done, first_count), (last_done, last_count) = bursts[0], bursts[-1]
    paces = [(last_done - start) / last_count]  # too high by what the buffer still holds
    paces += [(last_done - first_done) / (last_count - first_count)] * (len(bursts) > 4)
    interval = max(round(paces[-1]), 1)
    return [start - start % interval + interval * row for row in range(1, len(shown) + 1)]


def _counted(rows: dict[int, Metrics], trained: list[int]) -> dict[int, int]:
    """After a restart, the count goes back with the epoch."""
    epochs: list[float] = []
    steps = {}
    for at in trained:
        epoch = rows[at].get("epoch", 0.0)
        if epochs and epoch < epochs[-1]:
            del epochs[bisect_left(epochs, epoch) :]
        epochs.append(epoch)
        steps[at] = len(epochs)
    return steps
