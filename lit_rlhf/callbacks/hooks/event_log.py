"""Records an event: in events.jsonl, in the trainer's loggers, and on standard error."""

import logging
from pathlib import Path
from typing import Any

from lit_rlhf.events import EVENTS_FILE, Event

log = logging.getLogger("lit_rlhf")

_ALERT_LEVELS = {"adjust": "INFO", "stop": "ERROR"}  # the rest are WARN
_ALERT_TITLE_LENGTH = 64  # the most that Weights & Biases takes


def run_folder(trainer: Any) -> Path:
    """The trainer's root folder, or the working folder if that one is in the cloud."""
    return Path() if "://" in trainer.default_root_dir else Path(trainer.default_root_dir)


def record(trainer: Any, event: Event) -> None:
    if not trainer.is_global_zero:
        return
    event.append_to(run_folder(trainer) / EVENTS_FILE)
    log.warning("step %d  %s", event.step, event.sentence, extra={"event": event})
    for logger in trainer.loggers:
        logger.log_metrics({f"events/{event.action}": 1.0}, step=event.step)
        experiment: Any = getattr(logger, "experiment", None)
        if hasattr(logger, "log_text") and hasattr(experiment, "alert"):  # Weights & Biases
            row = [event.step, event.action, event.sentence]
            logger.log_text("events/reason", columns=["step", "action", "reason"], data=[row], step=event.step)
            title = f"{event.action}: {event.callback}"[:_ALERT_TITLE_LENGTH]
            level = _ALERT_LEVELS.get(event.action, "WARN")
            experiment.alert(title=title, text=f"At step {event.step}, {event.sentence}", level=level)
        elif hasattr(experiment, "add_text"):  # TensorBoard; indented, it is not Markdown
            experiment.add_text("events/reason", f"    {event.sentence}", event.step)
