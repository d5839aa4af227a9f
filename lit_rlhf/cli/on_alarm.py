"""What `watch` does at an alarm. The event reaches the user's command as data, and never as part of its text."""

import json
import os
import subprocess
import sys

from lit_rlhf.cli import printable
from lit_rlhf.cli.log_options import say
from lit_rlhf.errors import warn
from lit_rlhf.events import Event
from lit_rlhf.history.restore_point import RestorePoint, restore_point
from lit_rlhf.history.run import Run


def raise_alarm(event: Event, run: Run, command: str | None) -> None:
    is_restored = event.restored_step is not None  # by the run's own callback
    back = RestorePoint(event.restored_step or 0, {}) if is_restored else restore_point(run, event.step)
    checkpoint = str(back.checkpoint) if back.checkpoint else None
    facts = json.loads(event.to_json()) | {"log": str(run.path), "healthy_step": back.step, "checkpoint": checkpoint}
    try:
        print(event.to_json(), flush=True)
        say(f"Alarm at step {event.step:,}. {event.sentence}" + ("" if is_restored else f" {back.sentence}"))
    finally:  # even if nobody reads the output any more
        if command:
            _run_command(command, facts)


def _run_command(command: str, facts: dict[str, object]) -> None:
    """Its output goes to standard error, so that standard output holds only events."""
    told = {f"LIT_RLHF_{key.upper()}": "" if value is None else printable(str(value)) for key, value in facts.items()}
    message = f"{json.dumps(facts)}\n".encode()
    done = subprocess.run(command, shell=True, input=message, stdout=sys.__stderr__, env=os.environ | told)
    if done.returncode:
        warn(f"--on_alarm ended with status {done.returncode}, so the run may still be going.")
