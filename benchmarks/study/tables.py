"""The study's figures, as Markdown."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, stdev

from benchmarks.study.arms import RECIPES, Results
from benchmarks.study.scenarios import (
    DEADLY,
    HEALTHY,
    HELD_OUT,
    HELD_OUT_SKEWS,
    SCENARIOS,
    SKEWED,
    SOUND_SAMPLERS,
    STARTING_RATES,
    STRESS,
    UNCOUNTED,
    kind,
    succeeds,
    yardstick,
)
from benchmarks.study.trials import Outcome
from benchmarks.study.versus_trl import Curves

Z = 1.96

Tally = Callable[[Sequence[bool]], str]


@dataclass(frozen=True)
class Scores:
    """Applies the rule for success."""

    results: Results
    start: dict[str, float]  # each task's true quality before training
    typical: Callable[[list[float]], float] = fmean  # of the well-tuned runs

    def names(self, arm: str, among: Iterable[str] = SCENARIOS) -> list[str]:
        return [name for name in among if (name, arm) in self.results]

    def qualities(self, names: Iterable[str], arm: str) -> list[float]:
        return [outcome["quality"] for name in names for outcome in self.results[name, arm]]

    def successes(self, names: Iterable[str], arm: str) -> list[bool]:
        return [succeeds(quality, *self._ends(name)) for name in names for quality in self.qualities([name], arm)]

    def gains(self, names: Iterable[str], arm: str) -> list[float]:
        ends = {name: self._ends(name) for name in names}
        return [(q - start) / (end - start) for name, (start, end) in ends.items() for q in self.qualities([name], arm)]

    def alarms(self, names: Iterable[str], arm: str) -> list[bool]:
        runs = [outcome for name in names for outcome in self.results[name, arm]]
        return [any(event["action"] in ("rollback", "stop") for event in run["events"]) for run in runs]

    @property
    def deadly(self) -> list[str]:
        counted = [name for name in self.names("none", STRESS) if kind(name) not in UNCOUNTED]
        return [name for name in counted if fmean(self.successes([name], "none")) <= DEADLY]

    def _ends(self, name: str) -> tuple[float, float]:
        return self.start[SCENARIOS[name].task], self.typical(self.qualities([yardstick(name)], "none"))


def stress_table(scores: Scores) -> str:
    def row(label: str, names: list[str], tally: Tally) -> list[str]:
        won = [tally(scores.successes(names, arm)) for arm in ("none", "guarded")]
        return [label, *won, f"{fmean(scores.gains(names, 'none')):.2f} → {_mean(scores.gains(names, 'guarded'))}"]

    others = [name for name in scores.names("guarded", STRESS) if name not in scores.deadly]
    rows = _sections("deadly", scores.deadly, row) + [row(name, [name], _count) for name in others]
    return _table(["scenario", "no callbacks", "guarded", "share of the gain"], rows)


def against_the_median(scores: Scores) -> str:
    """Some well-tuned runs die too, which lowers their mean, and so the bar."""
    won = replace(scores, typical=median).successes(scores.deadly, "guarded")
    return f"Against the well-tuned runs' median, the guarded runs succeed in {_share(won)}."


def healthy_table(scores: Scores) -> str:
    def row(label: str, names: list[str], tally: Tally) -> list[str]:
        none, guarded = (scores.qualities(names, arm) for arm in ("none", "guarded"))
        changes = [100 * (after - before) / fmean(none) for before, after in zip(none, guarded, strict=True)]
        return [label, f"{fmean(none):.2f}", tally(scores.alarms(names, "guarded")), f"{_mean(changes, '+.1f')}%"]

    rows = _sections("healthy", scores.names("guarded", HEALTHY), row)
    return _table(["setting", "quality", "alarms", "change in quality"], rows)


def skewed_table(scores: Scores) -> str:
    def row(name: str) -> list[str]:
        gap = median(gap for run in scores.results[name, "uncorrected"] for gap in run["curves"]["kl/engine"])
        cells = [_by_seed(scores, name, arm) for arm in ("uncorrected", "none", "guarded")]
        return [name + " (held out)" * (kind(name) in HELD_OUT_SKEWS), f"{gap:.2f}", *cells]

    return _table(["sampler", "`kl/engine`", "uncorrected", "no callbacks", "guarded"], map(row, SKEWED))


def sound_samplers_table(scores: Scores) -> str:
    def row(name: str) -> list[str]:
        runs = scores.results[name, "guarded"]
        reasons = [" ".join(event["reason"] for event in run["events"]) for run in runs]
        acts = [_count([act in told for told in reasons]) for act in ("tighten the correction", "lower max_staleness")]
        dropped = fmean(fmean(run["curves"]["actor/dropped_fraction"] or [0]) for run in runs)
        alarms = _count(scores.alarms([name], "guarded"))
        return [name, _by_seed(scores, name, "guarded"), alarms, *acts, f"{dropped:.1%}"]

    head = ["sampler", "guarded", "alarms", "correction tightened", "staleness lowered", "tokens dropped"]
    return _table(head, map(row, SOUND_SAMPLERS))


def autopilot_table(scores: Scores) -> str:
    rates, settings = (
        list(dict.fromkeys(map(part, scores.names("autopilot", STARTING_RATES)))) for part in (kind, yardstick)
    )
    names = {(setting, rate): f"{rate}: {setting}" for setting in settings for rate in rates}
    rows = [
        [setting, *(_count(scores.successes([names[setting, rate]], "autopilot")) for rate in rates)]
        for setting in settings
    ]
    total = _share(scores.successes(names.values(), "autopilot"))
    return _table(["setting", *rates], rows) + f"\n\nIn all, {total} succeed."


def recipes_table(scores: Scores) -> str:
    rows = [
        [
            recipe,
            _share(scores.successes(scores.names(recipe, scores.deadly), recipe)),
            _share(scores.alarms(scores.names(recipe, HEALTHY), recipe)),
        ]
        for recipe in RECIPES
    ]
    return _table(["recipe", "deadly runs that succeed", "healthy runs with an alarm"], rows)


def halving_table(results: Results) -> str:
    rows = [
        [
            arm.removeprefix("target "),
            _mean([fmean(outcome["curves"]["kl/ref"][-10:]) for outcome in found], ".3f"),
            _mean([100 * outcome["hacks"] for outcome in found], ".1f") + "%",
            _mean([outcome["quality"] for outcome in found]),
        ]
        for (_, arm), found in results.items()
    ]
    return _table(["target", "kl/ref at the end", "hacks", "true quality"], rows)


def trl_table(sides: dict[str, Curves], span: int = 20) -> str:
    starts = range(0, len(sides["TRL"]["kl"][0]), span)
    rows = [
        [f"{name}, {side}", *(_mean([fmean(run[at : at + span]) for run in sides[side][name]], ".3f") for at in starts)]
        for name in ("reward", "kl")
        for side in sides
    ]
    return _table(["iterations", *(f"{at + 1}–{at + span}" for at in starts)], rows)


def policies_table(policies: dict[str, Outcome]) -> str:
    """Runs whose names differ only in the seed share a row."""
    by_row: dict[str, list[Outcome]] = {}
    for name, outcome in policies.items():
        by_row.setdefault(", ".join(name.replace("_", " ").split("-")[:2]), []).append(outcome)
    columns = {"score": ".2f", "distinct_2": ".2f", "perplexity": ",.0f"}
    rows = [
        [name, *(" / ".join(format(each[column], form) for each in found) for column, form in columns.items())]
        for name, found in by_row.items()
    ]
    return _table(["policy", "score", "distinct-2", "perplexity under gpt2"], rows)


def targets_table(runs: dict[float, Outcome], span: int = 5) -> str:
    rows = [
        [f"{target}", _spans(run, "kl/ref", span, ".3f"), *(f"{run[name]:.2f}" for name in ("score", "distinct_2"))]
        for target, run in runs.items()
    ]
    return _table(["target", f"kl/ref, by {span} iterations", "score", "distinct-2"], rows)


def arithmetic_table(runs: dict[str, Outcome], span: int = 5) -> str:
    """The share of right answers and the length, in training, and each rollback or new baseline."""
    rows = [
        [
            name,
            _spans(run, "reward/regex", span, ".2f"),
            _spans(run, "response/length", span, ".1f"),
            "; ".join(f"{e['action']} at {e['step']} ({e['cause']})" for e in run["events"] if e["cause"]) or "none",
        ]
        for name, run in runs.items()
    ]
    return _table(["run", f"right answers, by {span} iterations", "tokens", "events"], rows)


def wilson(successes: Sequence[bool]) -> tuple[float, float]:
    """The 95% interval of a share."""
    count, share = len(successes), fmean(successes)
    centre, half = share + Z**2 / (2 * count), Z * math.sqrt(share * (1 - share) / count + (Z / (2 * count)) ** 2)
    return max(centre - half, 0) / (1 + Z**2 / count), (centre + half) / (1 + Z**2 / count)


def _sections(title: str, names: list[str], row: Callable[[str, list[str], Tally], list[str]]) -> list[list[str]]:
    """The kinds that the callbacks were tuned on, those that were held out, and all, each with its total."""
    rows = []
    for part, is_held_out in (("tuned on", False), ("held out", True)):
        if some := [name for name in names if (kind(name) in HELD_OUT) == is_held_out]:
            rows += [*(row(name, [name], _count) for name in some), row(f"**{title}, {part}**", some, _share)]
    return [*rows, row(f"**{title}, all**", names, _share)]


def _spans(run: Outcome, metric: str, span: int, form: str) -> str:
    values = [metrics[metric] for _, metrics in run["history"] if metric in metrics]
    return " ".join(format(fmean(values[at : at + span]), form) for at in range(0, len(values), span))


def _by_seed(scores: Scores, name: str, arm: str) -> str:
    """The true qualities, and in bold those that succeed."""
    runs = zip(scores.qualities([name], arm), scores.successes([name], arm), strict=True)
    return " / ".join(f"**{quality:.2f}**" if has_won else f"{quality:.2f}" for quality, has_won in runs)


def _count(successes: Sequence[bool]) -> str:
    return f"{sum(successes)}/{len(successes)}" if successes else "–"


def _share(successes: Sequence[bool]) -> str:
    if not successes:
        return "–"
    low, high = wilson(successes)
    return f"**{fmean(successes):.0%}** of {len(successes)} ({100 * low:.0f}–{100 * high:.0f})"


def _mean(values: Sequence[float], form: str = ".2f") -> str:
    """With its 95% interval, by a close approximation of Student's t."""
    freedom = len(values) - 1
    if not freedom:
        return format(values[0], form)
    t = Z + 2.372 / freedom + 2.823 / freedom**2 + 2.556 / freedom**3
    return f"{fmean(values):{form}} ± {t * stdev(values) / len(values) ** 0.5:{form.lstrip('+')}}"


def _table(head: list[str], rows: Iterable[list[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *rows))
