"""Runs the study, or goes on with it, and prints its tables: python -m benchmarks.study [PART...]"""

import argparse
import csv
from collections.abc import Iterator
from pathlib import Path

import torch

from benchmarks.study import arms, language, plots, puzzles, real, tables, versus_trl
from benchmarks.study.scenarios import HEALTHY, SKEWED, SOUND_SAMPLERS, STARTING_RATES, STRESS, TUNED, yardstick
from benchmarks.study.tasks import TASKS
from benchmarks.study.trials import judge


def small_models(options: argparse.Namespace) -> Iterator[str]:
    place = _small_model(options), options.workers
    seeds, few = arms.reported_seeds(options.seeds), arms.reported_seeds(options.few_seeds)
    results = arms.unguarded(HEALTHY, seeds, *place) | arms.unguarded(STRESS, few, *place)
    results |= arms.guarded(HEALTHY | STRESS, seeds, *place) | arms.autopilot(STARTING_RATES, few, *place)
    scores = tables.Scores(results | arms.recipes(TUNED | STRESS, seeds[:1], *place), _untrained(place[0]))
    plots.gains(scores, options.output / "gains.png")
    _write_runs(scores, seeds, options.output / "runs.csv")
    yield from (tables.stress_table(scores), tables.against_the_median(scores), tables.healthy_table(scores))
    yield from (tables.autopilot_table(scores), tables.recipes_table(scores))


def samplers(options: argparse.Namespace) -> Iterator[str]:
    place = arms.reported_seeds(options.few_seeds), _small_model(options), options.workers
    results = arms.guarded(SKEWED | SOUND_SAMPLERS, *place) | arms.uncorrected(SKEWED, *place)
    results |= arms.unguarded([*SKEWED, *map(yardstick, SKEWED | SOUND_SAMPLERS)], *place)
    scores = tables.Scores(results, _untrained(place[1]))
    yield from (tables.skewed_table(scores), tables.sound_samplers_table(scores))


def halving(options: argparse.Namespace) -> Iterator[str]:
    seeds = arms.reported_seeds(options.seeds)
    yield tables.halving_table(arms.halved_targets(seeds, _small_model(options), options.workers))


def trl(options: argparse.Namespace) -> Iterator[str]:
    sides = versus_trl.both_sides(arms.reported_seeds(versus_trl.SEEDS), _small_model(options), options.workers)
    plots.beside_trl(sides, options.output / "trl.png")
    yield tables.trl_table(sides)


def sentiment(options: argparse.Namespace) -> Iterator[str]:
    runs = real.sentiment(options.folder / "sentiment")
    for trouble in real.TROUBLES:
        plots.with_and_without(runs, trouble, options.output / f"{trouble}.png")
    yield tables.policies_table(runs)


def targets(options: argparse.Namespace) -> Iterator[str]:
    runs = real.targets(options.folder / "sentiment")
    plots.score_against_kl(runs, options.output / "targets.png")
    yield tables.targets_table(runs)


def arithmetic(options: argparse.Namespace) -> Iterator[str]:
    yield tables.arithmetic_table(real.arithmetic(options.folder / "arithmetic"))


PARTS = {part.__name__: part for part in (small_models, samplers, halving, trl, sentiment, targets, arithmetic)}


def _small_model(options: argparse.Namespace) -> Path:
    language.prepare(options.folder / "small")
    puzzles.prepare(options.folder / "small")
    return options.folder / "small"


def _untrained(folder: Path) -> dict[str, float]:
    return {name: judge(folder / task.model, name)["quality"] for name, task in TASKS.items()}


def _write_runs(scores: tables.Scores, seeds: range, file: Path) -> None:
    with file.open("w", newline="") as text:
        rows = csv.writer(text, lineterminator="\n")
        rows.writerow(["scenario", "arm", "seed", "quality", "succeeded", "rollbacks", "stops", "died"])
        for (name, arm), found in scores.results.items():
            for seed, outcome, won in zip(seeds, found, scores.successes([name], arm), strict=False):
                actions = [event["action"] for event in outcome["events"]]
                counts = [actions.count(action) for action in ("rollback", "stop")]
                rows.writerow(
                    [name, arm, seed, f"{outcome['quality']:.3f}", int(won), *counts, int("error" in outcome)]
                )


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.study", description=__doc__)
    parser.add_argument("parts", nargs="*", help=f"of {', '.join(PARTS)}; by default all")
    parser.add_argument("--folder", type=Path, default="runs/study", help="keeps finished runs; empty it to start anew")
    parser.add_argument("--output", type=Path, help="for the pictures and runs.csv; by default the same folder")
    parser.add_argument("--seeds", type=int, default=10, help="for each scenario and arm")
    parser.add_argument("--few_seeds", type=int, default=5, help="for unguarded stress, starting rates and samplers")
    parser.add_argument("--workers", type=int, default=2, help="runs of the small model at one time")
    options = parser.parse_args()
    if unknown := set(options.parts) - PARTS.keys():
        parser.error(f"there is no part {min(unknown)!r}")
    options.folder, options.output = options.folder.absolute(), options.output or options.folder
    options.output.mkdir(parents=True, exist_ok=True)
    torch.set_num_threads(1)  # the same numbers on any count of cores, and no threads to break a fork
    for name in options.parts or PARTS:
        for table in PARTS[name](options):
            print(f"{name}:\n\n{table}\n", flush=True)


if __name__ == "__main__":
    main()
