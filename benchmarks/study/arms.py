"""Every scenario under every set of callbacks."""

from collections.abc import Iterable
from pathlib import Path

import yaml

from benchmarks.runs import ROOT
from benchmarks.study.scenarios import FIRST_REPORTED_SEED, HEALTHY, STRESS, Scenario
from benchmarks.study.trials import Outcome, Trial, outcomes

SCENARIOS = HEALTHY | {name: stress.scenario for name, stress in STRESS.items()}
RECIPES = ("three_phase", "conservative")
HALVED_TARGETS = (0.03, 0.015, 0.8, 0.4)  # the claim's own, and a pair at which this model does hack

Results = dict[tuple[str, str], list[Outcome]]  # by scenario and arm; one outcome for each seed


def preset(name: str) -> list[dict]:
    return yaml.safe_load((ROOT / f"callbacks/{name}.yaml").read_text())["trainer"]["callbacks+"]


def reported_seeds(count: int) -> range:
    return range(FIRST_REPORTED_SEED, FIRST_REPORTED_SEED + count)


def trial(scenario: Scenario, callbacks: list[dict], seed: int) -> Trial:
    return Trial(scenario, yaml.safe_dump({"trainer": {"callbacks+": callbacks}}) if callbacks else "", seed)


def compare(names: Iterable[str], seeds: range, folder: Path, workers: int = 1) -> Results:
    """With recommended.yaml, and with no callbacks."""
    everything = {spec["class_path"] for spec in preset("recommended")}
    return _without({"recommended": set(), "none": everything}, list(names), seeds, folder, workers)


def leave_one_out(seeds: range, folder: Path, workers: int = 1) -> Results:
    arms = {f"without {spec['class_path']}": {spec["class_path"]} for spec in preset("recommended")}
    return _without(arms, list(STRESS), seeds, folder, workers)


def recipes(seeds: range, folder: Path, workers: int = 1) -> Results:
    """Both watch kl/ref, and so refuse a run with no reference."""
    runs = {
        (name, recipe): [trial(scenario, preset(recipe), seed) for seed in seeds]
        for name, scenario in SCENARIOS.items()
        for recipe in RECIPES
        if scenario.algorithm != "bare"
    }
    return _run(runs, folder, workers)


def halved_targets(seeds: range, folder: Path, workers: int = 1) -> Results:
    name, runs = "tone, GRPO", {}
    for target in HALVED_TARGETS:
        controller = {"class_path": "AdaptiveKL", "init_args": {"target": target}}
        runs[name, f"target {target}"] = [trial(HEALTHY[name], [controller], seed) for seed in seeds]
    return _run(runs, folder, workers)


def _without(arms: dict[str, set[str]], names: list[str], seeds: range, folder: Path, workers: int) -> Results:
    """A callback that raised no event has changed nothing, so the run without it need not be made again."""
    specs = preset("recommended")
    guarded = {(name, ""): [trial(SCENARIOS[name], specs, seed) for seed in seeds] for name in names}
    runs = {}
    for (name, _), found in _run(guarded, folder, workers).items():
        acted = [{event["callback"] for event in outcome["events"]} for outcome in found]
        for arm, left_out in arms.items():
            rest = [spec for spec in specs if spec["class_path"] not in left_out]
            runs[name, arm] = [
                trial(SCENARIOS[name], rest if some & left_out else specs, seed)
                for seed, some in zip(seeds, acted, strict=True)
            ]
    return _run(runs, folder, workers)


def _run(runs: dict[tuple[str, str], list[Trial]], folder: Path, workers: int) -> Results:
    found = iter(outcomes([each for trials in runs.values() for each in trials], folder, workers))
    return {key: [next(found) for _ in trials] for key, trials in runs.items()}
