"""Says when a log has gone silent. It goes by steps, since a job that hangs may go on printing."""

import time
from pathlib import Path

from lit_rlhf.cli import tell
from lit_rlhf.cli.log_options import say
from lit_rlhf.report.words import duration

SECONDS, PAUSES = 600, 3  # by default, the longer of this time and so many times the longest pause so far


class Silence:
    def __init__(self, path: Path, limit: float | None) -> None:
        self.path, self.limit = path, limit
        self.since, self.longest_pause = time.time(), 0.0
        self.step: int | None = None
        self.is_told = False

    def hear(self, step: int, written_at: float | None) -> None:
        """The log's last step, which may be no news. The time of its writing counts only for the first."""
        if step == self.step:
            return
        if self.is_told:
            say(f"{self.path} is logging again, at step {step:,}.")
        elif self.step is not None:
            self.longest_pause = max(self.longest_pause, time.time() - self.since)
        self.since = written_at if written_at and self.step is None else time.time()
        self.step, self.is_told = step, False

    def check(self) -> None:
        waited = time.time() - self.since
        if not self.is_told and waited > (self.limit or max(SECONDS, PAUSES * self.longest_pause)):
            last = "no step" if self.step is None else f"nothing after step {self.step:,}"
            tell("warning", f"{self.path} has gone silent: it has logged {last} for {duration(waited)}.")
            self.is_told = True
