"""Numbers, times and users' text, as the terminal and the page both show them."""

import math
import re
from collections import Counter

from lit_rlhf.events import Event
from lit_rlhf.history.run import Run

# Control characters but for tab and newline, those that reorder text, and halves of surrogate pairs.
_HIDDEN = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")
_ACTION_WORDS = {
    "stop": "ended the run",
    "rollback": "rolled back",
    "pause": "cut an iteration short",
    "skip": "skipped an update",
    "adjust": "adjusted",
    "warn": "warned",
}


def visible(text: object) -> str:
    """With the characters that would steer a terminal, or hide in a page, spelt out."""
    return _HIDDEN.sub(lambda found: ascii(found[0])[1:-1], str(text))


def shortened(text: str, most: int) -> str:
    """Keeps both ends, since a prompt's question and a response's answer come last."""
    return text if len(text) <= most else f"{text[: most // 2]} […] {text[-(most // 2) :]}"


def number(value: float) -> str:
    if not math.isfinite(value) or value == 0:
        return f"{value + 0.0:g}"
    if abs(value) < 1e-3 or abs(value) >= 1e6:
        return f"{value:.2g}"
    return f"{value:,.0f}" if abs(value) >= 99.95 else f"{value:#.3g}"


def duration(seconds: float) -> str:
    if not math.isfinite(seconds):
        return f"{seconds} s"
    if seconds < 0.0995:
        return f"{1000 * seconds:.0f} ms"
    if seconds < 59.5:
        return f"{seconds:#.2g} s" if seconds < 9.95 else f"{seconds:.0f} s"
    minutes = round(seconds / 60)
    return f"{minutes} min" if minutes < 60 else f"{minutes // 60} h {minutes % 60:02d} min"


def sentence(clause: str) -> str:
    """A metric's name keeps its case."""
    return f"{clause}." if "/" in clause.partition(" ")[0] else f"{clause[:1].upper()}{clause[1:]}."


def counted(count: float, noun: str, decimals: int = 1) -> str:
    return f"{round(count, decimals):,.10g} {noun}{'' if count == 1 else 's'}"


def listed(words: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(words[:-1]), *words[-1:]]))


def action_counts(events: list[Event]) -> list[str]:
    """What each callback did and how often, the most severe first."""
    counts = Counter((event.action, event.callback) for event in events)
    return [
        f"{callback} {words}" + ("" if action == "stop" else {1: " once", 2: " twice"}.get(count, f" {count:,} times"))
        for action, words in _ACTION_WORDS.items()
        for (done, callback), count in counts.items()
        if done == action
    ]


def ending(run: Run) -> str:
    """How far the run got, and why no further."""
    done = counted(run.last_step, "iteration")
    if run.status is None:
        return f"Ended by {run.stop.callback} after {done}" if run.stop else done
    if run.status.planned and run.status.planned != run.last_step:
        done = f"{run.last_step:,} of {counted(run.status.planned, 'iteration')}"
    if run.status.state == "running":
        return f"Still going after {done}"
    if run.status.state == "finished":
        return f"Ended by {run.stop.callback} after {done}" if run.stop else f"Finished {done}"
    return f"{run.status.state.capitalize()} after {done}"
