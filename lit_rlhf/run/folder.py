"""Where a run's files lie, and who may write there.

A folder that holds an earlier run, that another run is using, or that cannot be written is refused before any weights
load, and so is a URL. On a file system without locks nothing keeps a second run out, and a warning says so.

- `config.yaml` is the merged config, with its files' absolute paths and with the algorithm's defaults in its header.
  With `--ckpt_path last` it resumes the folder that it lies in, even after a move. A resume that changes it keeps the
  earlier one as `config.1.yaml`, and so on.
- `metrics.csv` has a row for each iteration. Step 0 is the validation before training.
- `events.jsonl` has `step`, `callback`, `action` and `reason`. After an alarm it also has `cause`, and `new_baseline`,
  `restored_step` or `kl_target` where one applies. Lines of this file or of `metrics.csv` that a resume cannot read are
  left out with a warning, and the file as it was stays as `events.1.jsonl` or `metrics.1.csv`.
- `rollouts/` and `validation/` have every response of RL, with `step`, `prompt`, `response`, `truncated`, `score` and
  each reward's part before its weight. Unless the score is its one part, `reward/weights` has the weights. An episode
  has its turns in `transcript`.
- `checkpoints/step_N/` are the checkpoints, and `snapshots/` has the callbacks' healthy weights, so that a rollback
  works after a resume.
- `last_checkpoint.txt` has the newest checkpoint's name, or `none`. A run whose checkpoints are gone is not restarted,
  so that its history stays. Without this file, a run counts as having saved if it finished, was interrupted, or went on
  after a validation or after `checkpoint_every` iterations.
- `policy/` or `reward_model/` is the result, with its tokenizer. `delivered.json` has the iteration after which it was
  written, which a resumed run leaves behind if it then fails.
- `status.json` says whether the run is going, has finished or has failed, and `report.html` is the report.
"""

import itertools
import os
import re
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from lit_rlhf.errors import UsageError, first_line, warn
from lit_rlhf.history.files import is_count, write_atomically
from lit_rlhf.history.run import read_run
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.checkpoints import STATE_FILE, read_trainer_state
from lit_rlhf.parallel.storage import explained
from lit_rlhf.report.final_weights import RESULT_FOLDERS

SHARING_SECONDS = 70  # NFS may remember for a minute that a name was absent
_RUN_FILES: tuple[str, ...] = ("config.yaml", "metrics.csv", "events.jsonl", "rollouts", "validation", "checkpoints")
_RUN_FILES += tuple(RESULT_FOLDERS.values())
_SAVED_MARK = "last_checkpoint.txt"  # outside checkpoints/, which a purge or a partial copy may take
_NONE_SAVED = "none\n"
_SUBFOLDERS = ("rollouts", "validation", "checkpoints", "snapshots")


class RunFolder:
    def __init__(self, path: str | Path | None) -> None:
        self.is_named = path is not None
        self.start: Path | None = None  # the checkpoint that `fit` began from
        self.is_resumable = False  # whether the same command would go on with this run
        if re.match(r"\w{2,}://", str(path)):
            raise UsageError(f"The run folder must be on a mounted file system, which {path} is not.")
        try:
            self.path = Path(path or Path("runs") / time.strftime("%Y%m%d-%H%M%S")).expanduser().absolute()
        except RuntimeError as error:  # an unknown ~user
            raise UsageError(f"Cannot find the run folder {path}: {error}") from error

    def checkpoint_path(self, step: int) -> Path:
        return self.path / "checkpoints" / f"step_{step:06d}"

    def checkpoints(self) -> list[Path]:
        """The whole ones, oldest first."""
        return [folder for folder in self._numbered() if (folder / STATE_FILE).exists()]

    def _numbered(self) -> list[Path]:
        """Whole or not. No kill leaves the newest in part: that is damage, which must not be passed over."""
        found = [folder for folder in self.path.glob("checkpoints/step_*") if re.fullmatch(r"step_\d+", folder.name)]
        return sorted(found, key=lambda folder: int(folder.name.removeprefix("step_")))

    def outdated_checkpoints(self, keep: int) -> list[Path]:
        """All but the newest whole ones, and what a killed run left half written or half removed."""
        kept, parent = self.checkpoints()[-keep:], self.path / "checkpoints"
        ours = [path for path in parent.glob("*") if re.fullmatch(r"step_\d+|\.step_\d+\.(partial|old)", path.name)]
        return [path for path in ours if path not in kept]

    def mark_saved(self, step: int) -> None:
        (self.path / _SAVED_MARK).write_text(f"{self.checkpoint_path(step).name}\n")

    def mark_best(self, checkpoint: Path | None) -> None:
        """Point `checkpoints/best` at it."""
        link = self.path / "checkpoints" / "best"
        with suppress(OSError):  # not every file system has links
            link.unlink(missing_ok=True)
            if checkpoint is not None:
                link.symlink_to(checkpoint.name, target_is_directory=True)

    def require_shared(self) -> None:
        """Refuse now, not at the first save, a folder that the nodes do not see alike. Every rank must call this."""
        marker = ranks.on_rank_zero(lambda: tempfile.mkdtemp(prefix=".shared-", dir=self.path))

        def is_visible() -> bool:
            deadline = time.monotonic() + SHARING_SECONDS
            while not Path(marker).exists() and time.monotonic() < deadline:
                time.sleep(0.5)
            return Path(marker).exists()

        seen = ranks.gather(is_visible)
        ranks.on_rank_zero(Path(marker).rmdir)
        if not all(seen):
            raise UsageError(
                f"Rank {seen.index(False)} cannot see {self.path}. On several nodes, "
                "trainer.default_root_dir must lie on a file system that they share."
            )
        starts = ranks.gather(lambda: self.start.name if self.start else "no checkpoint")
        if len(set(starts)) > 1:
            raise UsageError(
                f"The nodes would begin from {' and from '.join(sorted(set(starts)))}. Give them the same ckpt_path. "
                f"If they have it, their views of {self.path} lag: start again in a minute."
            )

    def choose_start(self, ckpt_path: str | Path | None) -> Path | None:
        """For `fit`, on every rank. Ranks that have met already go by what rank 0 finds."""
        self.start = ranks.on_rank_zero(lambda: self.find_checkpoint(ckpt_path))
        self.is_resumable = self.is_named and ckpt_path == "last"
        return self.start

    def find_checkpoint(self, ckpt_path: str | Path | None) -> Path | None:
        """The checkpoint that `ckpt_path` means. `last` is none, in a folder that has none."""
        if ckpt_path == "last":
            if not self.is_named:
                warn("ckpt_path is last, but trainer.default_root_dir names no run folder to look in.")
            ckpt_path = next(reversed(self._numbered()), None) if self.is_named else None
        elif ckpt_path == "best":
            ckpt_path = (self.path / "checkpoints" / "best").resolve()
            if not ckpt_path.exists():
                raise UsageError(f"{self.path} has no best checkpoint, which takes a validation score.")
        if ckpt_path is None:
            return None
        read_trainer_state(Path(ckpt_path))
        return Path(ckpt_path)

    @contextmanager
    def claim(self, checkpoint: Path | None, resuming: bool) -> Iterator[None]:
        """Hold the folder for one run, unless that would overwrite another."""
        try:
            created = self._create()
            lock = FileLock(self.path / ".lock", blocking=False)
            if _has_locks(self.path):
                lock.acquire()
            else:
                warn(f"{self.path} is on a file system without locks, so nothing keeps a second run out of it.")
        except Timeout as error:
            raise UsageError(f"Another run is writing to {self.path}.") from error
        except (OSError, ValueError) as error:
            raise UsageError(f"Cannot write to the run folder {self.path}: {first_line(error)}") from error
        try:
            self._refuse_to_overwrite(checkpoint, resuming)
            self._require_writable()
            if not self._numbered():
                with explained(f"Cannot write to the run folder {self.path}"):
                    write_atomically(self.path / _SAVED_MARK, _NONE_SAVED.encode())
            yield
        finally:
            with suppress(OSError):
                (self.path / ".lock").unlink(missing_ok=True)
                if not self._run_files():
                    (self.path / _SAVED_MARK).unlink(missing_ok=True)
                if created:
                    self.path.rmdir()  # only if the run never began
            lock.release()

    def _create(self) -> bool:
        """Whether the folder is new."""
        stem = self.path
        stem.parent.mkdir(parents=True, exist_ok=True)  # apart, as a broken link there would pass for a taken name
        for number in itertools.count(2):
            try:
                self.path.mkdir()
                break
            except FileExistsError:
                if self.is_named:
                    self.path.mkdir(exist_ok=True)  # raises if it is a file
                    return False
                self.path = stem.with_name(f"{stem.name}-{number}")
        return True

    def _require_writable(self) -> None:
        """Now, and not at the first save. Checkpoints that are out of reach would also look like none."""
        for folder in filter(os.path.lexists, (self.path / name for name in _SUBFOLDERS)):
            if not (folder.is_dir() and os.access(folder, os.R_OK | os.W_OK | os.X_OK)):
                raise UsageError(f"Cannot write to {folder}: it is a file, a broken link, or lacks the permission.")

    def _run_files(self) -> list[str]:
        return [name for name in _RUN_FILES if (self.path / name).exists()]

    def _has_saved(self) -> bool:
        mark = self.path / _SAVED_MARK
        return mark.read_text(errors="replace") != _NONE_SAVED if mark.exists() else _history_shows_a_save(self.path)

    def _refuse_to_overwrite(self, checkpoint: Path | None, resuming: bool) -> None:
        found = self._run_files()
        if not found:
            return
        has_final_weights = any(name in found for name in RESULT_FOLDERS.values())
        if checkpoint is None:
            # A run that died before its first checkpoint may start again; one with final weights may not.
            if resuming and not has_final_weights and self._has_saved():
                raise UsageError(
                    f"The run in {self.path} wrote checkpoints that are now gone, and starting afresh would wipe its "
                    "history. Put checkpoints/ back, or choose another trainer.default_root_dir."
                )
            if resuming and not has_final_weights:
                return
        elif [checkpoint.resolve()] == [latest.resolve() for latest in self._numbered()[-1:]]:
            return
        advice = " or resume that run with --ckpt_path last" if self.checkpoints() or not has_final_weights else ""
        raise UsageError(
            f"{self.path} holds an earlier run ({found[0]}), which would be overwritten. "
            f"Choose another trainer.default_root_dir{advice}."
        )


def _history_shows_a_save(folder: Path) -> bool:
    """For a folder without the mark, as the first release wrote them. Its saves were whole before the run went on."""
    try:
        run = read_run(folder)
    except UsageError:  # no history to lose
        return False
    if not run.last_step or run.options.get("trainer.enable_checkpointing") is False:
        return False
    every = run.options.get("checkpoint_every")
    is_past_schedule = run.last_step > (every if is_count(every) else 50)
    had_a_best = any(0 < step < run.last_step and "val/score" in metrics for step, metrics in run.history)
    ended_in_order = run.status is not None and run.status.state in ("finished", "interrupted")
    return is_past_schedule or had_a_best or ended_in_order


def _has_locks(folder: Path) -> bool:
    """Lustre and NFS may be mounted without. filelock then fails, or leaves a file that outlasts a killed job."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder) as probe:
        try:
            fcntl.flock(probe, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return False
    return True
