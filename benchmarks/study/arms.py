"""Every scenario under every set of callbacks."""

from collections.abc import Iterable
from pathlib import Path

import yaml

from benchmarks.runs import ROOT
from benchmarks.study.scenarios import FIRST_REPORTED_SEED, SCENARIOS, STEERED, Scenario, kind
from benchmarks.study.trials import Outcome, Trial, outcomes

RECIPES = ("three_phase", "conservative")
HALVED_TARGETS = (0.03, 0.015, 0.8, 0.4)  # the claim's own, and a pair at which this model does hack

Results = dict[tuple[str, str], list[Outcome]]  # by scenario and arm; one outcome for each seed


def preset(name: str) -> list[dict]:
    return yaml.safe_load((ROOT / f"callbacks/{name}.yaml").read_text())["trainer"]["callbacks+"]


def reported_seeds(count: int) -> range:
    return range(FIRST_REPORTED_SEED, FIRST_REPORTED_SEED + count)


def trial(scenario: Scenario, callbacks: list[dict], seed: int) -> Trial:
    return Trial(scenario, yaml.safe_dump({"trainer": {"callbacks+": callbacks}}) if callbacks else "", seed)


def unguarded(names: Iterable[str], seeds: range, folder: Path, workers: int = 1) -> Results:
    return _run({(name, "none"): _trials(name, [], seeds) for name in names}, folder, workers)


def guarded(names: Iterable[str], seeds: range, folder: Path, workers: int = 1) -> Results:
    """With recommended.yaml, or with autopilot.yaml where the rate is too low."""
    presets = {name: preset("autopilot" if kind(name) in STEERED else "recommended") for name in names}
    return _run({(name, "guarded"): _trials(name, specs, seeds) for name, specs in presets.items()}, folder, workers)


def uncorrected(names: Iterable[str], seeds: range, folder: Path, workers: int = 1) -> Results:
    """With no importance weights and no limit on the sampler's gap, as verl is by default."""
    plain = {name: SCENARIOS[name].but(importance_cap=None, max_engine_kl=1e9) for name in names}
    runs = {(name, "uncorrected"): [trial(scenario, [], seed) for seed in seeds] for name, scenario in plain.items()}
    return _run(runs, folder, workers)


def autopilot(names: Iterable[str], seeds: range, folder: Path, workers: int = 1) -> Results:
    return _run({(name, "autopilot"): _trials(name, preset("autopilot"), seeds) for name in names}, folder, workers)


def recipes(names: Iterable[str], seeds: range, folder: Path, workers: int = 1) -> Results:
    """Both watch kl/ref, and so refuse a run with no reference."""
    names = [name for name in names if SCENARIOS[name].algorithm != "bare"]
    runs = {(name, recipe): _trials(name, preset(recipe), seeds) for name in names for recipe in RECIPES}
    return _run(runs, folder, workers)


def halved_targets(seeds: range, folder: Path, workers: int = 1) -> Results:
    name, runs = "tone, GRPO", {}
    for target in HALVED_TARGETS:
        controller = {"class_path": "AdaptiveKL", "init_args": {"target": target}}
        runs[name, f"target {target}"] = _trials(name, [controller], seeds)
    return _run(runs, folder, workers)


def _trials(name: str, callbacks: list[dict], seeds: range) -> list[Trial]:
    return [trial(SCENARIOS[name], callbacks, seed) for seed in seeds]


def _run(runs: dict[tuple[str, str], list[Trial]], folder: Path, workers: int) -> Results:
    found = iter(outcomes([each for trials in runs.values() for each in trials], folder, workers))
    return {key: [next(found) for _ in trials] for key, trials in runs.items()}
