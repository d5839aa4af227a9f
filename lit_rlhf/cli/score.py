"""`lit-rlhf score --reward NAME FILE`

The file may be in any format of a prompt file. Its rows hold `response` and `ground_truth`, and `prompt`, `truncated`
or other columns if the reward reads them. The lines come out in the rows' order, with `null` for a missing score, and
their `detail` is the answer that was found or what went wrong. The summary goes to standard error. The reward's
arguments are flags, as in `--reward gsm8k --strict true`.
"""

import argparse
import inspect
import json
import sys
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing, redirect_stdout
from statistics import fmean
from typing import Any, TextIO

from lit_rlhf import rewards
from lit_rlhf.cli import discard_output
from lit_rlhf.cli.responses import read_samples
from lit_rlhf.cli.terminal import plain_warnings
from lit_rlhf.errors import UsageError
from lit_rlhf.history.secrets import remember_secrets, without_known_keys
from lit_rlhf.plugins import load_function
from lit_rlhf.rewards import SHORT_NAMES, FunctionReward, Reward, Verdict, class_name_for, unknown_reward

_BATCH_ROWS = 512
_DESCRIPTION = (
    "Print one JSON line with `score` for each row of `response` and `ground_truth` in FILE. "
    "The reward's own arguments are flags too: --reward NAME --help lists them."
)


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "lit-rlhf score", "%(prog)s --reward NAME [options] FILE", _DESCRIPTION, add_help=False, allow_abbrev=False
    )
    parser.add_argument("--reward", help=f"{', '.join(SHORT_NAMES)}, or a function or a class as file.py:name")
    parser.add_argument("--tokenizer", help="a model, by name or path, for a reward that counts tokens")
    return parser


def run(arguments: list[str]) -> None:
    options, rest = make_parser().parse_known_args(arguments)
    if options.reward is None:
        if {"-h", "--help"}.isdisjoint(rest):
            raise UsageError(f"Name a reward with --reward: {', '.join(SHORT_NAMES)}, or file.py:function.")
        make_parser().print_help()
        return

    output = sys.stdout
    with plain_warnings():
        file, build = _parse(options.reward, rest)
        with redirect_stdout(sys.stderr), closing(build()) as reward:  # what a user's code prints is no data
            verdicts = list(_printed(_score(reward, read_samples(file, options.tokenizer)), output))
    _summarise(reward, verdicts)


def _parse(name: str, arguments: list[str]) -> tuple[str, Callable[[], Reward]]:
    """The file, and what builds the reward."""
    with redirect_stdout(sys.stderr):
        kind, given = _find(name)
    needed = [p for p in inspect.signature(kind).parameters.values() if p.default is p.empty and p.name not in given]
    if len(arguments) == 1 and not arguments[0].startswith("-") and not needed:
        return arguments[0], lambda: kind(**given)

    import jsonargparse  # only now, as it takes as long as scoring a small file

    if any("ClassifierReward" in argument or "EnsembleReward" in argument for argument in arguments):
        _find("ensemble")  # a short name resolves only once its class is imported
    parser = jsonargparse.ArgumentParser(prog=f"lit-rlhf score --reward {name}", exit_on_error=False)
    parser.add_argument("FILE", help="rows of response and ground_truth")
    parser.add_class_arguments(kind, skip=set(given), as_group=False, fail_untyped=False)
    try:
        options = parser.instantiate(parser.parse_args(arguments)).as_dict()
    except (argparse.ArgumentError, ValueError) as error:
        raise UsageError(f"{' '.join(str(error).split()):.300} See {parser.prog} --help.") from error
    remember_secrets(options)
    return options.pop("FILE"), lambda: kind(**given, **options)


def _find(name: str) -> tuple[type[Reward], dict[str, Any]]:
    """A class, and the arguments that its name settles."""
    class_name = class_name_for(name)
    if class_name in SHORT_NAMES.values() or class_name == "FunctionReward":
        return getattr(rewards, class_name), {}
    if "." not in name and ":" not in name:
        raise unknown_reward(name)
    found = load_function(name)
    if isinstance(found, type) and issubclass(found, Reward):
        return found, {}
    return FunctionReward, {"function": found}


def _score(reward: Reward, samples: list[Any]) -> Iterator[list[Verdict]]:
    reward.check([sample.prompt for sample in samples])
    # The package's rules need no device, so they need not wait for torch.
    if "torch" in sys.modules or not type(reward).__module__.startswith("lit_rlhf."):
        import torch

        reward.start(torch.device("cuda" if torch.cuda.is_available() else "cpu"))
    for start in range(0, len(samples), _BATCH_ROWS):
        yield reward.verdicts(samples[start : start + _BATCH_ROWS])


def _printed(batches: Iterator[list[Verdict]], output: TextIO) -> Iterator[Verdict]:
    for batch in batches:
        try:
            print("\n".join(map(_line, batch)), file=output, flush=True)
        except BrokenPipeError:
            discard_output(output)
            return
        yield from batch


def _line(verdict: Verdict) -> str:
    detail = without_known_keys(verdict.detail) if verdict.failed else verdict.detail
    return json.dumps({"score": verdict.score, "outcome": verdict.outcome, "detail": detail})


def _summarise(reward: Reward, verdicts: list[Verdict]) -> None:
    if verdicts and all(verdict.failed for verdict in verdicts):
        raise UsageError(f"The reward {reward.name!r} scored no row. For the first, {verdicts[0].detail}")
    if scores := [verdict.score for verdict in verdicts if verdict.score is not None]:
        counts = ", ".join(f"{count} {name}" for name, count in Counter(v.outcome for v in verdicts).most_common())
        print(f"mean score {fmean(scores):.4g}: {counts}", file=sys.stderr)
