"""Puts runs on one HTML page, which holds all that it needs.

- The card at the top has the diagnosis, and figures that each name the iterations they are the mean of. It tells the
  last rollbacks, and which iteration's weights `policy/` holds. Where several callbacks scale the learning rate, it
  gives the product.
- There is a chart for each metric, reward and tool. Every point is a value at its own step, so a spike stays where it
  was. Beyond 500 values the curve is pale, under a line of means. Beyond 4,000, which overlaid runs share down to 1,000
  each, it keeps the lowest and the highest of each few neighbours.
- Above each curve, markers show up to 60 iterations with events, and values that are not finite. Iterations that
  were undone are shaded. The list of events covers at most 200 iterations, the most severe kinds first.
- Four each of the first, the last, the best and the worst responses are shown, with each reward's part times its
  weight. First and last answer the same prompts where they can. The best and the worst have distinct texts, with a
  count of their copies, and beyond 25 MB of rollouts they come from evenly spaced iterations. A response from weights
  that were undone says so.
- An episode is shown turn by turn, with each call's arguments, result, time and error. A long one shows 12 turns at
  each end, and its first error of each kind. A table gives each tool's calls, errors and times, and the newest episode
  with each kind of error is shown too.
- An overlay of several runs lists the options that differ.
"""

import math
import re
import shlex
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from lit_rlhf.history.files import write_atomically
from lit_rlhf.history.reading import finite_values
from lit_rlhf.history.responses import Selection, select_responses
from lit_rlhf.history.run import Run
from lit_rlhf.logs.summary import summarize_log
from lit_rlhf.report import words
from lit_rlhf.report.charts import charts, colours
from lit_rlhf.report.diagnosis import Diagnosis, diagnose
from lit_rlhf.report.differences import differences
from lit_rlhf.report.event_markers import EventMarkers
from lit_rlhf.report.event_summary import combined_shares, notable, was_undone
from lit_rlhf.report.figures import figures
from lit_rlhf.report.final_weights import describe_final_weights, last_checkpoint
from lit_rlhf.report.thumbnails import thumbnail

REPORT_FILE = "report.html"
MOST_LISTED_EVENTS = 200  # iterations that have some
_PLOTLY = "<!-- plotly -->"  # its 5 MB go round the template, which would copy them several times


@dataclass(frozen=True)
class Entry:
    """A run, as the template sees it."""

    name: str
    colour: str
    run: Run
    diagnosis: Diagnosis
    responses: Selection | None
    markers: EventMarkers

    @property
    def facts(self) -> list[str]:
        algorithm, policy = (self.run.options.get(f"model.{option}") for option in ("algorithm", "policy"))
        method = {"rl": str(algorithm or "").upper(), "reward": "Reward model"}.get(
            self.run.task, self.run.task.upper()
        )
        times = finite_values(self.run.history, "time/iteration")
        seconds = sum(times) if len(times) >= 0.95 * self.run.last_step else 0  # a log may skip steps, or begin late
        return [
            *([f"{method} on {policy}".removeprefix(" on ")] if policy else []),
            words.ending(self.run),
            *([f"{words.duration(seconds)} of training"] if 0 < seconds < math.inf else []),
        ]


def write_report(runs: Sequence[Run], path: Path) -> list[Diagnosis]:
    named = _named(runs)
    entries = [
        Entry(name, colour, run, diagnose(run), select_responses(run.path), EventMarkers(run))
        for (name, run), colour in zip(named.items(), colours(named).values(), strict=True)
    ]
    rewards = dict.fromkeys(name for entry in entries if entry.responses for name in entry.responses.rewards)
    drawn = charts(named, {entry.name: entry.markers for entry in entries}, rewards)
    page = template("page.html").render(entries=entries, charts=drawn, differences=differences(runs))
    head, _, tail = page.partition(_PLOTLY)
    write_atomically(path, head.encode(), b"<script>", _plotly_script(), b"</script>", tail.encode())
    return [entry.diagnosis for entry in entries]


def _named(runs: Sequence[Run]) -> dict[str, Run]:
    """By as little of their paths as tells them apart."""
    paths = {run.path.resolve(): run for run in runs}
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return {str(Path(*path.parts[-depth:])): run for path, run in paths.items()}


def _with_code(sentence: str) -> Markup:
    pieces = map(escape, words.visible(sentence).split("`"))
    return Markup().join(
        Markup("<code>{}</code>").format(piece) if at % 2 else piece for at, piece in enumerate(pieces)
    )


def _without_gaps(text: str) -> str:
    """A policy that trails off in line breaks would otherwise seem to have written nothing there."""
    return re.sub(r"\n{3,}", lambda gap: "⏎" * len(gap[0]) + "\n" * (gap.end() < len(text)), text)


@cache
def template(name: str) -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("lit_rlhf.report", "assets"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: value if isinstance(value, Markup) else words.visible(value),
    )
    filters: list[Callable[..., Any]] = [words.number, words.shortened, words.duration, words.counted, shlex.quote]
    environment.filters |= {
        each.__name__.lstrip("_"): each for each in (*filters, thumbnail, _with_code, _without_gaps)
    }
    functions: list[Callable[..., Any]] = [
        figures,
        describe_final_weights,
        last_checkpoint,
        summarize_log,
        combined_shares,
        was_undone,
    ]
    environment.globals |= {each.__name__: each for each in (*functions, words.action_counts)}
    environment.globals["listed"] = lambda events: notable(events, MOST_LISTED_EVENTS)
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "default": vars}
    return environment.get_template(name)


@cache
def _plotly_script() -> bytes:
    return (files("plotly") / "package_data/plotly.min.js").read_bytes()
