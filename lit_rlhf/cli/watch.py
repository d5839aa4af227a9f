"""`lit-rlhf watch PATH [--config PRESET.yaml] [--on_alarm COMMAND]`

It judges what the log holds, and then follows it. By default it raises the rollbacks, stops and warnings of
`recommended.yaml`, and leaves out the callbacks that only steer. On a run folder of lit-rlhf, it also passes on the
run's own events.

It exits with 3 at the first stop or rollback, after it has run `--on_alarm`. It exits with 0 when the log says that the
run has finished, and after a crash it waits for a resume. It exits with 2 if an option is wrong, or the log has no
usable metric.

The log may be rotated, truncated or written anew; a CSV file must then begin with its header again. It warns when no
step has come for 10 minutes, or for three times the longest pause that it has seen. It looks twice a second, and less
often at a log so long that reading it would take over a tenth of a core.

`--on_alarm` is run by the shell, exactly as you typed it. It gets the event as one JSON line on standard input, and in
`LIT_RLHF_STEP`, `LIT_RLHF_CALLBACK`, `LIT_RLHF_ACTION` and `LIT_RLHF_REASON`. `LIT_RLHF_HEALTHY_STEP` is the last
healthy step, `LIT_RLHF_CHECKPOINT` its checkpoint or nothing, and `LIT_RLHF_LOG` the file that was read.
"""

import argparse
import copy
import itertools
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

from lit_rlhf.cli import silence
from lit_rlhf.cli.arguments import parse_arguments
from lit_rlhf.cli.log_options import LOG_HELP, add_log_options, print_log_summary, read_options, say
from lit_rlhf.cli.on_alarm import raise_alarm
from lit_rlhf.cli.terminal import plain_warnings
from lit_rlhf.errors import UsageError, require_positive, warn
from lit_rlhf.history.alarms import StandardAlarms
from lit_rlhf.history.following import Follower
from lit_rlhf.history.run import Run
from lit_rlhf.history.watching import Rules, Watcher
from lit_rlhf.logs.folders import CHECKPOINT
from lit_rlhf.logs.options import advise_for

ALARM, INTERRUPTED = 3, 130  # exit statuses
POLL_SECONDS, BUSY_SHARE = 0.5, 0.1  # a long log is read less often, so that a login node is not kept busy
ROWS_TO_REFUSE = 3


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lit-rlhf watch",
        description="Follow a run, and print its events as JSON lines. At the first stop or rollback, "
        f"run --on_alarm and exit {ALARM}. What the log holds already is judged first.",
    )
    parser.add_argument("log", type=Path, metavar="PATH", help=f"{LOG_HELP}. It need not exist yet")
    presets = "a preset; they add up. By default, the alarms of recommended.yaml, which need no torch"
    parser.add_argument("-c", "--config", type=Path, action="append", help=presets)
    command = "a shell command. It gets the event as JSON on standard input, and in LIT_RLHF_STEP, LIT_RLHF_REASON etc."
    parser.add_argument("--on_alarm", metavar="COMMAND", help=command)
    parser.add_argument("--after_step", type=int, default=-1, metavar="N", help="raise nothing up to this step")
    patience = f"warn of no new step for so long; by default {silence.SECONDS}, or more in a slow run"
    parser.add_argument("--silent_after", type=float, metavar="SECONDS", help=patience)
    parser.add_argument("--max_steps", type=int, help="the run's planned iterations, for a preset with phases")
    add_log_options(parser)
    return parser


def run(arguments: list[str]) -> int:
    options = parse_arguments(make_parser(), arguments)
    require_positive(max_steps=options.max_steps, silent_after=options.silent_after)
    if options.log.exists() and not (options.log.is_file() or options.log.is_dir()):
        raise UsageError(f"{options.log} is no file or folder. Send the output to one, as with `| tee train.log`.")

    with plain_warnings(), suppress(KeyboardInterrupt):
        rules = _preset_rules(options.config, options.max_steps) if options.config else _standard_rules
        return _watch(options, Watcher(rules, options.max_steps, options.after_step))
    return INTERRUPTED


def _standard_rules(run: Run) -> Rules:
    return StandardAlarms(run.task, run.trainer)


def _preset_rules(files: list[Path], planned: int | None) -> Callable[[Run], Rules]:
    from lit_rlhf.callbacks.replay import Replay
    from lit_rlhf.cli.replay import read_callbacks

    callbacks = read_callbacks(files)

    def rules(run: Run) -> Rules:
        replay = Replay(copy.deepcopy(callbacks), run.task)
        if replay.phased and not (planned or run.planned):
            raise UsageError(
                f"{replay.phased[0]} works by shares of the run, so give the run's length with --max_steps."
            )
        advise_for(run.trainer, replay.conditions)
        logged = {name for _, metrics in run.history for name in metrics}
        # Those of validation come later.
        replay.warn_of_gaps(logged | {each.metric for each in replay.conditions if each.metric.startswith("val")})
        return replay

    return rules


def _watch(options: argparse.Namespace, watcher: Watcher) -> int:
    follower = Follower(options.log, read_options(options, is_live=True), options.run_name)
    quiet, introduced = silence.Silence(options.log, options.silent_after), set[str]()
    say(f"Watching {options.log}." if options.log.exists() else f"Waiting for {options.log}, which does not exist yet.")
    for looks in itertools.count():
        start = time.process_time()
        if (run := _look(follower, is_first=not looks)) and _can_be_judged(run, watcher):
            _introduce(run, follower, introduced)
            for event in watcher.new_events(run):
                if event.is_alarm:
                    raise_alarm(event, run, options.on_alarm)
                    return ALARM
                print(event.to_json(), flush=True)
            if _has_finished(run):
                say(f"{run.path} has finished at step {run.last_step:,}, with no alarm.")
                break
            quiet.hear(run.last_step, follower.written_at)
        quiet.check()
        time.sleep(max(POLL_SECONDS, (time.process_time() - start) / BUSY_SHARE))
    return 0


def _look(follower: Follower, is_first: bool) -> Run | None:
    """A mistake ends the command while the user is there to see it. Later, a log that cannot be read may mend."""
    try:
        return follower.poll()
    except UsageError as error:
        if is_first and follower.path.is_file():
            raise
        warn(f"{error} Still watching.")
        return None


def _can_be_judged(run: Run, watcher: Watcher) -> bool:
    """Not before the first step. What a trainer prints as it starts may look like metrics."""
    if run.log is None or run.log.is_usable:
        return run.last_step > 0 or (run.status is not None and not run.is_going)
    if not run.log.source.has_steps or len(run.history) < ROWS_TO_REFUSE:
        return False
    if not any(condition.metric in run.log.names for condition in watcher.make_rules(run).conditions):
        raise run.log.refusal()
    return True


def _introduce(run: Run, follower: Follower, introduced: set[str]) -> None:
    name = CHECKPOINT.sub("", str(run.path))  # each checkpoint brings a new state file
    if run.log and name not in introduced:
        introduced.add(name)
        print_log_summary(run.log)
        for complaint in run.log.unknown_renames(follower.options.renames):
            warn(complaint)


def _has_finished(run: Run) -> bool:
    """One that crashed or was interrupted may be resumed, so it is waited for."""
    if run.status and run.status.state in ("crashed", "killed", "interrupted"):
        warn(f"{run.path}: the run has ended at step {run.last_step:,} ({run.status.state}). Waiting for a resume.")
    return run.status.state == "finished" if run.status else bool(run.log and run.log.source.is_finished)
