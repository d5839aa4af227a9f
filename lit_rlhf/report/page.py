"""Puts runs on one HTML page, which holds all that it needs."""

import math
import re
import shlex
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import Markup, escape

from lit_rlhf.history.files import write_whole
from lit_rlhf.history.responses import Selection, select_responses
from lit_rlhf.history.run import Run
from lit_rlhf.logs.account import account
from lit_rlhf.report import words
from lit_rlhf.report.charts import charts, colours
from lit_rlhf.report.curves import notable
from lit_rlhf.report.delivery import delivered, last_checkpoint
from lit_rlhf.report.diagnosis import Diagnosis, diagnose
from lit_rlhf.report.figures import figures

REPORT_FILE = "report.html"
MOST_LISTED_EVENTS = 200
_PLOTLY = "<!-- plotly -->"  # its 5 MB go round the template, which would copy them several times


@dataclass(frozen=True)
class Entry:
    """A run, as the template sees it."""

    name: str
    colour: str
    run: Run
    diagnosis: Diagnosis
    responses: Selection | None

    @property
    def facts(self) -> list[str]:
        algorithm, policy = (self.run.options.get(f"model.{option}") for option in ("algorithm", "policy"))
        method = {"rl": str(algorithm or "").upper(), "reward": "Reward model"}.get(
            self.run.task, self.run.task.upper()
        )
        seconds = sum(metrics.get("time/iteration", 0.0) for _, metrics in self.run.history)
        return [
            *([f"{method} on {policy}".removeprefix(" on ")] if policy else []),
            words.ending(self.run),
            *([f"{words.duration(seconds)} of training"] if 0 < seconds < math.inf else []),
        ]


def write_report(runs: Sequence[Run], path: Path) -> list[Diagnosis]:
    named = _named(runs)
    entries = [
        Entry(name, colour, run, diagnose(run), select_responses(run.path))
        for (name, run), colour in zip(named.items(), colours(named).values(), strict=True)
    ]
    drawn = [asdict(chart) for chart in charts(named)]
    page = template("page.html").render(entries=entries, charts=drawn, differences=_differences(runs))
    head, _, tail = page.partition(_PLOTLY)
    write_whole(path, head.encode(), b"<script>", _plotly_script(), b"</script>", tail.encode())
    return [entry.diagnosis for entry in entries]


def _named(runs: Sequence[Run]) -> dict[str, Run]:
    """By as little of their paths as tells them apart."""
    paths = {run.path.resolve(): run for run in runs}
    depth = 1
    while len({path.parts[-depth:] for path in paths}) < len(paths):
        depth += 1
    return {str(Path(*path.parts[-depth:])): run for path, run in paths.items()}


def _differences(runs: Sequence[Run]) -> dict[str, list[str]]:
    """The options that the runs set differently. Of a callback that some lack, only its name."""
    known = [run.options for run in runs if run.options]
    names = [name for name in (known[0] if known else ()) if all(name in options for options in known)]
    differing = [name for name in names if any(options[name] != known[0][name] for options in known)]
    return {
        name: [_shown(run.options.get(name)) for run in runs]
        for name in differing
        if name != "trainer.default_root_dir"
    }


def _shown(value: Any) -> str:
    text = ", ".join(map(str, value)) if isinstance(value, list) else "" if value is None else str(value)
    return text or "–"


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
    environment.filters |= {"with_code": _with_code, "without_gaps": _without_gaps}
    environment.filters |= {"number": words.number, "shortened": words.shortened, "quoted": shlex.quote}
    environment.globals |= {"deeds": words.deeds, "listed": lambda events: notable(events, MOST_LISTED_EVENTS)}
    environment.globals |= {
        "figures": figures,
        "delivered": delivered,
        "last_checkpoint": last_checkpoint,
        "account": account,
    }
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":")}
    return environment.get_template(name)


@cache
def _plotly_script() -> bytes:
    return (files("plotly") / "package_data/plotly.min.js").read_bytes()
