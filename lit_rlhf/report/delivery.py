"""Which weights a run folder holds as its result."""

import json
from dataclasses import dataclass
from pathlib import Path

from lit_rlhf.history.files import read_records, write_whole
from lit_rlhf.history.run import Run

DELIVERY_FILE = "delivered.json"
RESULT_FOLDERS = {"actor": "policy", "reward_model": "reward_model"}  # by the network that was trained


@dataclass(frozen=True)
class Delivery:
    folder: str
    written_at: int | None  # None where an older run folder does not show it
    restored_step: int | None = None  # if earlier weights were put back just before

    @property
    def step(self) -> int | None:
        return self.written_at if self.restored_step is None else self.restored_step


def record_delivery(folder: Path, step: int) -> None:
    """A run that is resumed after it finished, and then fails, keeps this result beside later metrics."""
    write_whole(folder / DELIVERY_FILE, json.dumps({"step": step}).encode(), b"\n")


def find_delivery(run: Run) -> Delivery | None:
    folder = next((name for name in RESULT_FOLDERS.values() if (run.path / name).is_dir()), None)
    if folder is None or run.status is None:
        return None
    recorded = next((record["step"] for record in read_records(run.path / DELIVERY_FILE)), None)
    written_at = run.last_step if run.status.state == "finished" else recorded
    restored = [event.restored_step for event in run.events if event.step == written_at]
    return Delivery(folder, written_at, next((step for step in reversed(restored) if step is not None), None))


def delivered(run: Run) -> str | None:
    """In a sentence, for a run of this trainer's."""
    if run.status is None:
        return None
    if (delivery := find_delivery(run)) is None:
        has_failed = run.status.state not in ("running", "finished")
        return "No weights were delivered." if has_failed else None
    holds = f"`{delivery.folder}/` holds the weights"
    if delivery.step is None:
        return f"{holds} from before the run was resumed."
    if delivery.written_at != run.last_step or run.status.state != "finished":
        return f"{holds} of iteration {delivery.step:,}, from before the run was resumed."
    if delivery.step == 0:
        return f"{holds} that the run began with: all its learning was undone."
    if delivery.restored_step is not None:
        return f"{holds} of iteration {delivery.step:,}, which were put back at iteration {run.last_step:,}."
    went_back = any(event.restored_step is not None for event in run.events)
    return f"{holds} of iteration {delivery.step:,}, the last{': training went on after the rollback' * went_back}."


def last_checkpoint(run: Run) -> str | None:
    """Its folder, within the run's."""
    names = [path.name for path in run.path.glob("checkpoints/step_*") if path.name[5:].isdecimal()]
    return f"checkpoints/{max(names, key=lambda name: int(name[5:]))}" if names else None
