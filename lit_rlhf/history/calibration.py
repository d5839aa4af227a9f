"""Fits a preset's thresholds to a healthy run, with margins that this run stays well inside."""

from statistics import median
from typing import Any

from lit_rlhf.errors import UsageError
from lit_rlhf.history.reading import History, finite_values

MIN_ITERATIONS = 10
# A log that rounds a tiny KL to 0 must not make every step a breach.
LEAST_STEP_KL, LEAST_DRIFT = 0.002, 0.05

Spec = dict[str, Any]


def calibrate(history: History, preset: list[Spec]) -> tuple[list[Spec], list[str]]:
    """The callbacks of recommended.yaml, refitted; and notes on where each number comes from."""
    if len(history) < MIN_ITERATIONS:
        raise UsageError(f"The run has {len(history)} iterations; calibrating takes {MIN_ITERATIONS} or more.")
    of_rl = [spec for spec in preset if "rl" in spec.setdefault("init_args", {}).get("tasks", ["rl"])]
    arguments = {spec["class_path"].rpartition(".")[2]: spec["init_args"] for spec in of_rl}
    rollback, notes = arguments["Rollback"]["when"], []

    for option in ("kl_factor", "kl_floor"):  # no leash answers to the limits added here
        arguments["Rollback"].pop(option, None)

    def add_limit(kind: str, name: str, limit: float, note: str) -> None:
        rollback.append({"class_path": kind, "init_args": {"metric": name, "limit": _rounded(limit), "smooth": 3}})
        notes.append(note)

    if step_kl := finite_values(history, "kl/step"):
        peak = max(*map(abs, step_kl), LEAST_STEP_KL)
        # The brake sees single mini-batches, which scatter around the iteration's mean.
        for name, factor in (("StepBrake", 5), ("LRBackoff", 2.5)):
            others = [entry for entry in arguments[name]["when"] if "kl/step" not in str(entry)]
            arguments[name]["when"] = [f"kl/step > {_rounded(factor * peak):g}", *others]
        arguments["LRBackoff"] |= {"aim": _rounded(peak), "recover_below": _rounded(peak / 4)}
        notes.append(f"kl/step stayed within {peak:.3g}: back off at 2.5 times that, and brake at 5 times.")
    if drift := finite_values(history, "kl/ref"):
        peak, late = max(*drift, LEAST_DRIFT), median(drift[-len(drift) // 4 :])
        add_limit("Above", "kl/ref", 3 * peak, f"kl/ref stayed within {peak:.3g}: roll back at 3 times that.")
        notes.append(f"It ended near {late:.3g}, which would suit AdaptiveKL as a target.")
    for name, share in (("response/distinct_2", 0.8), ("actor/entropy", 0.5)):
        if series := finite_values(history, name):
            note = f"{name} stayed above {min(series):.3g}: roll back at {share:g} times that."
            add_limit("Below", name, share * min(series), note)
    if not notes:
        raise UsageError("The run logs none of kl/step, kl/ref, response/distinct_2 and actor/entropy.")
    return preset, notes


def _rounded(value: float) -> float:
    return float(f"{value:.2g}")
