"""Which weights a run folder holds as its result."""

import json
from dataclasses import dataclass
from pathlib import Path

from lit_rlhf.history.files import read_records, write_atomically
from lit_rlhf.history.run import Run

FINAL_WEIGHTS_FILE = "delivered.json"
RESULT_FOLDERS = {"actor": "policy", "reward_model": "reward_model"}  # by the network that was trained


@dataclass(frozen=True)
class FinalWeights:
    folder: str
    written_at: int | None  # None where an older run folder does not show it
    restored_step: int | None = None  # if earlier weights were put back just before

    @property
    def step(self) -> int | None:
        return self.written_at if self.restored_step is None else self.restored_step


def record_final_weights(folder: Path, step: int) -> None:
    """A run that is resumed after it finished, and then fails, keeps this result beside later metrics."""
    write_atomically(folder / FINAL_WEIGHTS_FILE, json.dumps({"step": step}).encode(), b"\n")


def find_final_weights(run: Run) -> FinalWeights | None:
    folder = next((name for name in RESULT_FOLDERS.values() if (run.path / name).is_dir()), None)
    if folder is None or run.status is None:
        return None
    recorded = next((record["step"] for record in read_records(run.path / FINAL_WEIGHTS_FILE)), None)
    written_at = run.last_step if run.status.state == "finished" else recorded
    restored = [event.restored_step for event in run.events if event.step == written_at]
    return FinalWeights(folder, written_at, next((step for step in reversed(restored) if step is not None), None))


def describe_final_weights(run: Run) -> str | None:
    """In a sentence, for a run of this trainer's."""
    if run.status is None:
        return None
    if (weights := find_final_weights(run)) is None:
        has_failed = run.status.state not in ("running", "finished")
        return "No final weights were saved." if has_failed else None
    holds = f"`{weights.folder}/` holds the weights"
    if weights.step is None:
        return f"{holds} from before the run was resumed."
    if weights.written_at != run.last_step or run.status.state != "finished":
        return f"{holds} of iteration {weights.step:,}, from before the run was resumed."
    if weights.step == 0:
        return f"{holds} that the run began with: all its learning was undone."
    if weights.restored_step is not None:
        return f"{holds} of iteration {weights.step:,}, which were put back at iteration {run.last_step:,}."
    went_back = any(event.restored_step is not None for event in run.events)
    return f"{holds} of iteration {weights.step:,}, the last{': training went on after the rollback' * went_back}."


def last_checkpoint(run: Run) -> str | None:
    """Its folder, within the run's."""
    names = [path.name for path in run.path.glob("checkpoints/step_*") if path.name[5:].isdecimal()]
    return f"checkpoints/{max(names, key=lambda name: int(name[5:]))}" if names else None
