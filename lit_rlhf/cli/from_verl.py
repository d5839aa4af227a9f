"""`lit-rlhf from-verl KEY=VALUE...` or `lit-rlhf from-verl SCRIPT.sh`

Standard error lists each key that did not carry over as it is. All but the first kind also stand at the top of the
config.

- "not needed" means that the key is switched off, verl ignores it too, or it tunes machinery that does not exist here.
- "changed" means that the config has the nearest thing, such as vLLM for SGLang or FSDP2 for Megatron.
- "unsupported" means that the run will differ, and the line says how. An unknown key gets the nearest name.
- "unresolved" means that its value needs a program's output or an unset variable, so it is left out.

An absent key takes verl 0.9.1's default: dual clip at 3, weight decay 0.01, λ 1, value clip 0.5, bf16, and no KL
penalty without `use_kl_loss` or `use_kl_in_reward`. The exceptions are the model, the files, the number of GPUs,
loggers, and how often to validate and save. Releases of verl from before `use_kl_in_reward` had the KL in the reward by
default, so add `algorithm.use_kl_in_reward=True` to their scripts.

Keys may be spelt as in tuning guides: without `actor_rollout_ref.`, or as `algorithm=grpo` and `actor.use_dual_clip`.
`clip_ratio` sets each side that has no key of its own, though verl 0.9.1 itself then stays at 0.2.

The reader follows variables and their defaults, arithmetic, arrays, quotes, `if`, `case`, loops, functions, `eval` and
`bash -c`, and finds the launch behind `ray job submit`, `srun` or `uv run`. It sees your shell's variables and the
arguments after the script's name, and a `KEY=VALUE` there overrides the script's. A script is refused if it is over 1
MiB, or takes over 5 s of CPU time to follow. Each of these assumptions gets a note:

- `$(program)` is unknown, but `$(pwd)` is the working folder, and `$(probe && echo npu || echo gpu)` is the last word.
- A test that needs a program is false, and `exit 1` is passed over.
- `source FILE` and a Hydra `--config-name` of your own are not read.
- Of several launches, the first is taken.
"""

import sys
from collections import defaultdict

from lit_rlhf.cli import printable
from lit_rlhf.errors import UsageError
from lit_rlhf.history.secrets import without_known_keys
from lit_rlhf.verl.conversion import Conversion, convert
from lit_rlhf.verl.draft import KeyStatus
from lit_rlhf.verl.launch import read_launch
from lit_rlhf.verl.time_limit import time_limit

HELP = """usage: lit-rlhf from-verl SCRIPT.sh [ITS ARGUMENTS] > config.yaml
       lit-rlhf from-verl [python -m verl.trainer.main_ppo] KEY=VALUE... > config.yaml

Print the config of a verl run. A key that the run leaves out takes verl's default.
Standard error lists each key that is unsupported, unresolved, changed or not needed.

The script is read, never run. It sees this shell's variables, and `-` is standard input.
A KEY=VALUE after it overrides the script's."""


def run(arguments: list[str]) -> None:
    if arguments[:1] in (["-h"], ["--help"]):
        print(HELP)
        return
    if not arguments:
        raise UsageError("Give a verl launch script, or its KEY=VALUE arguments. See lit-rlhf from-verl --help.")
    with time_limit():
        launch = read_launch(arguments)
        conversion = convert(launch.overrides)

    notes = [f"note: {note}" for note in (*launch.notes, *conversion.notes)]
    # What makes this run differ from verl's stays with the config.
    differences = _lines_by_reason(conversion, KeyStatus.UNSUPPORTED, KeyStatus.UNRESOLVED, KeyStatus.CHANGED)
    for line in ("Written by lit-rlhf from-verl. A comment names the verl key behind each option.", *differences):
        print(f"# {printable(without_known_keys(line))}")
    print(conversion.config, end="")

    total = len(conversion.carried) + len(conversion.statuses)
    summary = f"{len(conversion.carried)} of {total} keys carry over as they are."
    for line in (*_lines_by_reason(conversion, KeyStatus.NOT_NEEDED), *differences, *notes, summary):
        print(printable(without_known_keys(line)), file=sys.stderr)


def _lines_by_reason(conversion: Conversion, *statuses: KeyStatus) -> list[str]:
    """A line for each reason, with its keys."""
    keys = defaultdict(list)
    for key, status in conversion.statuses.items():
        keys[status].append(key)
    return [
        f"{status.value}: {', '.join(names)}: {reason}"
        for wanted in statuses
        for (status, reason), names in keys.items()
        if status is wanted
    ]
