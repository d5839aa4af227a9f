"""`lit-rlhf from-verl KEY=VALUE...` or `lit-rlhf from-verl SCRIPT.sh`"""

import sys
from collections import defaultdict

from lit_rlhf.cli import printable
from lit_rlhf.errors import UsageError
from lit_rlhf.history.secrets import without_known_keys
from lit_rlhf.verl.conversion import Conversion, convert
from lit_rlhf.verl.draft import Fate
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
    differences = _account(conversion, Fate.UNSUPPORTED, Fate.UNRESOLVED, Fate.CHANGED)
    for line in ("Written by lit-rlhf from-verl. A comment names the verl key behind each option.", *differences):
        print(f"# {printable(without_known_keys(line))}")
    print(conversion.config, end="")

    total = len(conversion.carried) + len(conversion.fates)
    summary = f"{len(conversion.carried)} of {total} keys carry over as they are."
    for line in (*_account(conversion, Fate.NOT_NEEDED), *differences, *notes, summary):
        print(printable(without_known_keys(line)), file=sys.stderr)


def _account(conversion: Conversion, *fates: Fate) -> list[str]:
    """A line for each reason, with its keys."""
    keys = defaultdict(list)
    for key, fate in conversion.fates.items():
        keys[fate].append(key)
    return [
        f"{fate.value}: {', '.join(names)}: {reason}"
        for wanted in fates
        for (fate, reason), names in keys.items()
        if fate is wanted
    ]
