"""Run folders with made-up curves, for what would take hours to train."""

import json
import math
import random

from lit_rlhf.events import Event


def towards(start, end, by=0.5):
    """A curve over the share of the run that is done, which is most of the way there by `by`."""
    return lambda share: end + (start - end) * math.exp(-3 * share / by)


def line(start, end):
    return lambda share: start + (end - start) * share


HEALTHY = {
    "reward/score": towards(0.5, 0.85),
    "reward/std": 0.3,
    "reward/levels": 32,
    "reward/flat_groups": 0,
    "kl/ref": towards(0, 0.25),
    "kl/step": 1e-3,
    "kl/engine": 1e-10,
    "kl/coef": 0.02,
    "actor/entropy": towards(4, 3.6),
    "actor/grad_norm": 9,
    "actor/lr": 3e-5,
    "critic/grad_norm": 30,
    "response/length": 15,
    "response/distinct_2": 0.93,
    "time/sampling": 4,
    "time/updating": 6,
    "time/iteration": 10,
}
HACKED = {"reward/score": towards(0.5, 1, 0.2), "kl/ref": line(0, 3), "response/distinct_2": line(0.93, 0.3)}
# Standard deviations, as in real runs of 32 responses an iteration.
SCATTER = {"reward/score": 0.06, "actor/entropy": 0.02, "response/distinct_2": 0.015, "kl/ref": 0.02}


def history(curves=(), iterations=60, seed=0, first=1):
    """A healthy run, but for `curves`. Validation comes every ten iterations."""
    draw, rows = random.Random(seed), []
    for done in range(iterations):
        share = done / max(iterations - 1, 1)
        row = {name: curve(share) if callable(curve) else curve for name, curve in (HEALTHY | dict(curves)).items()}
        row = {name: value + draw.gauss(0, SCATTER.get(name, 0)) for name, value in row.items()}
        rows.append((first + done, {k: v for k, v in row.items() if not k.startswith("val/") or done % 10 == 9}))
    return rows


def rollback(step, to, action="rollback"):
    return Event(step, "Rollback", action, f"reward hacking, so go back to the weights of step {to}", restored_step=to)


def write_run(folder, rows, events=(), responses=None, config=None):
    """`responses` gives an iteration's prompts, responses and scores."""
    (folder / "rollouts").mkdir(parents=True)
    names = list(dict.fromkeys(name for _, row in rows for name in row))
    lines = [",".join([str(step), *(f"{row[n]:.7g}" if n in row else "" for n in names)]) for step, row in rows]
    (folder / "metrics.csv").write_text("\n".join([",".join(["step", *names]), *lines, ""]))
    (folder / "events.jsonl").write_text("".join(event.to_json() + "\n" for event in events))
    for step, _ in rows if responses else ():
        records = [{"step": step, "prompt": p, "response": r, "score": score} for p, r, score in responses(step)]
        (folder / f"rollouts/step_{step:06d}.jsonl").write_text("".join(json.dumps(r) + "\n" for r in records))
    if config:
        (folder / "config.yaml").write_text(config)
    return folder
