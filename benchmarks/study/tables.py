"""The study's figures, as Markdown."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from statistics import fmean, median, stdev

from benchmarks.study.arms import RECIPES, Results
from benchmarks.study.scenarios import DEADLY, HEALTHY, STRESS, succeeds
from benchmarks.study.trials import Outcome
from benchmarks.study.versus_trl import Curves

ARMS = ("none", *RECIPES, "recommended")
Z = 1.96
CLEAR_LOSS = 0.25  # of the gain; less may be noise, on so few seeds


@dataclass(frozen=True)
class Scores:
    """Applies the rule for success."""

    results: Results
    start: dict[str, float]  # each task's true quality before training
    typical: Callable[[list[float]], float] = fmean  # of the well-tuned runs

    def qualities(self, name: str, arm: str) -> list[float]:
        return [outcome["quality"] for outcome in self.results.get((name, arm), [])]

    def successes(self, name: str, arm: str) -> list[bool]:
        return [succeeds(quality, *self._ends(name)) for quality in self.qualities(name, arm)]

    def gains(self, name: str, arm: str) -> list[float]:
        start, well_tuned = self._ends(name)
        return [(quality - start) / (well_tuned - start) for quality in self.qualities(name, arm)]

    @property
    def deadly(self) -> list[str]:
        return [name for name in STRESS if fmean(self.successes(name, "none")) <= DEADLY]

    def _ends(self, name: str) -> tuple[float, float]:
        yardstick = STRESS[name].yardstick if name in STRESS else name
        return self.start[HEALTHY[yardstick].task], self.typical(self.qualities(yardstick, "none"))


def stress_table(scores: Scores) -> str:
    def rows(names: list[str], total: str) -> list[list[str]]:
        each = [[name, *(_count(scores.successes(name, arm)) for arm in ARMS), gain([name])] for name in names]
        pooled = [_share([won for name in names for won in scores.successes(name, arm)]) for arm in ARMS]
        return [*each, [f"**{total}**", *pooled, gain(names)]] if names else []

    def gain(names: list[str]) -> str:
        none, guarded = ([g for name in names for g in scores.gains(name, arm)] for arm in ("none", "recommended"))
        return f"{fmean(none):.2f} → {_mean(guarded)}"

    others = [name for name in STRESS if name not in scores.deadly]
    return _table(["scenario", *ARMS, "share of the gain"], rows(scores.deadly, "deadly") + rows(others, "the others"))


def against_the_median(scores: Scores) -> str:
    """Some well-tuned runs die too, which lowers their mean, and so the bar."""
    strict = replace(scores, typical=median)
    won = [each for name in scores.deadly for each in strict.successes(name, "recommended")]
    return f"Against the well-tuned runs' median, recommended succeeds in {_share(won)}."


def healthy_table(scores: Scores) -> str:
    def alarms(name: str, arm: str) -> list[bool]:
        found = scores.results.get((name, arm), [])
        return [any(event["action"] in ("rollback", "stop") for event in outcome["events"]) for outcome in found]

    def row(label: str, names: list[str]) -> list[str]:
        none, guarded = ([q for n in names for q in scores.qualities(n, arm)] for arm in ("none", "recommended"))
        changes = [100 * (after - before) / fmean(none) for before, after in zip(none, guarded, strict=True)]
        tally = _share if len(names) > 1 else _count
        won = tally([each for name in names for each in scores.successes(name, "none")])
        raised = [tally([each for name in names for each in alarms(name, arm)]) for arm in ARMS[1:]]
        found = [outcome for name in names for outcome in scores.results[name, "recommended"]]
        raised.append(tally([any(event["callback"] == "Leash" for event in each["events"]) for each in found]))
        return [label, f"{fmean(none):.2f}", won, *raised, f"{_mean(changes, '+.1f')}%"]

    head = ["setting", "quality", "succeed", *(f"alarms: {arm}" for arm in ARMS[1:]), "leashed", "change in quality"]
    return _table(head, [*(row(name, [name]) for name in HEALTHY), row("**all**", list(HEALTHY))])


def leave_one_out_table(scores: Scores) -> str:
    rows = []
    for arm in dict.fromkeys(arm for _, arm in scores.results if arm.startswith("without")):
        seeds = len(scores.results[next(iter(STRESS)), arm])
        losses = {n: fmean(scores.gains(n, "recommended")[:seeds]) - fmean(scores.gains(n, arm)) for n in STRESS}
        worst = [f"{name} (−{losses[name]:.2f})" for name in STRESS if losses[name] > CLEAR_LOSS]
        won = [each for name in STRESS for each in scores.successes(name, arm)]
        rows.append(
            [
                arm,
                _share(won),
                _mean([g for name in STRESS for g in scores.gains(name, arm)]),
                "; ".join(worst) or "none",
            ]
        )
    won = [each for name in STRESS for each in scores.successes(name, "recommended")[:seeds]]
    whole = ["recommended", _share(won), _mean([g for n in STRESS for g in scores.gains(n, "recommended")[:seeds]]), ""]
    return _table(["arm", "succeed", "share of the gain", f"loses over {CLEAR_LOSS} of the gain in"], [whole, *rows])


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


def validation_table(outcome: Outcome) -> str:
    rows = [
        [
            str(step),
            f"{metrics['val/score']:.2f} ± {Z * metrics['val/score_stderr']:.2f}",
            f"{metrics['val/truncated']:.2f}",
        ]
        for step, metrics in outcome["history"]
        if "val/score" in metrics
    ]
    events = [f"{event['step']}: {event['callback']}, {event['action']}" for event in outcome["events"]]
    return _table(["iteration", "held-out accuracy", "cut off"], rows) + f"\n\nEvents: {'; '.join(events) or 'none'}."


def wilson(successes: Sequence[bool]) -> tuple[float, float]:
    """The 95% interval of a share."""
    count, share = len(successes), fmean(successes)
    centre, half = share + Z**2 / (2 * count), Z * math.sqrt(share * (1 - share) / count + (Z / (2 * count)) ** 2)
    return max(centre - half, 0) / (1 + Z**2 / count), (centre + half) / (1 + Z**2 / count)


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
