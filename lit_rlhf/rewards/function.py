"""A user's Python function as a reward."""

from __future__ import annotations

import asyncio
import re
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TYPE_CHECKING, Any

from lit_rlhf.errors import UsageError, require_between, require_positive, suggest, warn, warn_idle
from lit_rlhf.plugins import load_function
from lit_rlhf.rewards.base import Reward, Verdict, require_ground_truth
from lit_rlhf.rewards.signatures import Signature
from lit_rlhf.rewards.workers.pool import Workers
from lit_rlhf.rewards.workers.serving import Failure, make_calls

if TYPE_CHECKING:
    from lit_rlhf.rollout import Prompt, Sample

_USUAL_SECONDS = 30
_ASYNC_CALLS_TOGETHER = 32
_TRUTH_NAMES = ("ground_truth", "ground_truths", "answer", "answers", "solution", "solutions")
_TEXT_NAMES = {"prompt", "prompts", "response", "response_ids", "completions", "completion_ids", "truncated"}
_GPU_AFTER_FORK = re.compile("Cannot re-initialize CUDA|CUDA (driver )?error: initialization error")


class FunctionReward(Reward):
    """Calls a function, sync or async, with the arguments that it names, in worker processes.

    One that takes `completions` gets a batch, as in TRL: `f(prompts, completions, **columns)`. So does verl's batch
    form, with `solution_strs`. Any other gets one response in each call, and may name `prompt`, `response`,
    `ground_truth`, `response_ids`, `truncated` or any column; verl's `f(data_source, solution_str, ground_truth,
    extra_info)` is such a function.

    TRL's `trainer_state` has `global_step`, `max_steps` and `epoch`, and what goes to its `log_metric` and `log_extra`
    is dropped. verl's `extra_info` also holds `num_turns`, which is twice the policy's turns, and
    `rollout_reward_scores`. If the function returns a dict, its other numbers, such as `acc`, are logged as
    reward/NAME_acc and val/NAME_acc.

    The workers are forked before the weights load, so closures and lambdas work.

    - A call that outlasts `timeout` is killed, with the processes that it started. A batch call that fails loses all
      its scores.
    - One worker takes the calls in order. Once a batch has taken half a second, up to `workers` run at once, each with
      up to 32 async calls.
    - Each worker has its own copy of the function's state, and the trainer sees none of it. Use `workers: 1` for a
      single state, or for a function that loads a large model.
    - Use `workers: 0` for a debugger, or to share state with a callback. A function that a worker cannot run because it
      uses the GPU moves to the trainer's process with a warning, unless it has a `timeout`. That has never been run on
      a GPU.
    - Workers outlast the Ctrl-C or SIGTERM on which the trainer finishes its iteration, and end with the trainer,
      however it ends.

    Args:
        function: `file.py:function` or `package.module.function`; from Python, also the function itself.
        name: Its part is logged as reward/NAME. By default, the function's name.
        weight: Its factor in the total score.
        kwargs: Further arguments for every call, as verl's reward_kwargs.
        timeout: Seconds that one call may take. By default 30, and for a batch one more for each response.
        workers: The most processes on each rank. 0 calls it in the trainer's own, with no time limit.
        is_shaping: Whether it only adjusts other rewards, so that a response they did not score stays unscored.
        max_missing: The fraction of a batch that may go without a score.
        patience: The run ends after this many iterations in a row with more missing.
    """

    outcomes = ("abstained", "invalid", "timeout", "crashed")

    def __init__(
        self,
        function: str | Callable[..., Any],
        *,
        name: str | None = None,
        weight: float = 1.0,
        kwargs: dict[str, Any] | None = None,
        timeout: float | None = None,
        workers: int = 8,
        is_shaping: bool = False,
        max_missing: float = Reward.max_missing,
        patience: int = Reward.patience,
    ) -> None:
        self.function = load_function(function) if isinstance(function, str) else function
        if isinstance(self.function, type) and issubclass(self.function, Reward):
            kind = self.function.__name__
            raise UsageError(
                f"{kind} is a Reward class, not a function. In a config, write class_path: MODULE.{kind}, "
                f"with a module that can be imported from the working folder. From Python, pass {kind}()."
            )
        super().__init__(name or _name_of(self.function), weight)
        require_positive(timeout=timeout, patience=patience)
        require_between(0, workers=workers)
        require_between(0, 1, max_missing=max_missing)
        if timeout and not workers:
            raise UsageError(f"The reward {self.name!r} has a timeout, which only a worker can keep. Set workers.")
        self.timeout, self.is_shaping, self.max_missing, self.patience = timeout, is_shaping, max_missing, patience
        self._signature = signature = Signature(self.function, kwargs or {})
        if not signature.takes_more and (unknown := signature.kwargs.keys() - signature.names):
            raise UsageError(
                f"The reward {self.name!r} takes no {min(unknown)!r}.{suggest(min(unknown), signature.names)}"
            )
        if not signature.names.isdisjoint(_TRUTH_NAMES):
            self.is_grader = True
        elif signature.names <= _TEXT_NAMES:  # any other may be a column that holds the truth
            self.is_grader = False
        together = _ASYNC_CALLS_TOGETHER if signature.is_async else 1
        self._workers = Workers(signature, workers, together) if workers else None
        self._loop: asyncio.AbstractEventLoop | None = None

    def offer_environments(self) -> None:
        """One that takes them is called in this process, where they are."""
        self._signature.has_environments = True
        if self._signature.takes_environments:
            self.reads_environments, self._workers = True, None
            warn_idle(f"on the reward {self.name!r}, which takes the environments", timeout=self.timeout)

    def check(self, prompts: Sequence[Prompt]) -> None:
        signature = self._signature
        signature.columns |= dict.fromkeys(name for prompt in prompts for name in prompt.columns)
        signature.has_images |= any(prompt.images for prompt in prompts)
        if prompts:
            self._check_arguments(prompts)
        if self._workers:
            self._workers.open()  # now, before the weights are loaded

    def close(self) -> None:
        if self._workers:
            self._workers.close()

    def __call__(self, samples: Sequence[Sample]) -> list[Verdict]:
        signature = self._signature
        responses = len(samples) if signature.takes_batch else 1
        calls = [(signature.wanted(offer), responses) for offer in signature.offers(samples, self.progress)]
        usual_timeout = _USUAL_SECONDS + (responses if signature.takes_batch else 0)
        verdicts: list[Verdict] = []
        for result in self._results(calls, self.timeout or usual_timeout):
            verdicts += [_explained(result)] * responses if isinstance(result, Failure) else result
        return verdicts

    def _results(self, calls: Sequence[Any], timeout: float) -> list[Any]:
        if self._workers:
            results = self._workers.map(calls, timeout)
            if self.timeout or not any(isinstance(r, Failure) and _GPU_AFTER_FORK.search(r.cause) for r in results):
                return results
            warn(f"The reward {self.name!r} uses the GPU, so it runs in the trainer's process, with no time limit.")
            self.close()
            self._workers = None
        return self._call_here(calls)

    def _check_arguments(self, prompts: Sequence[Prompt]) -> None:
        signature = self._signature
        offered = signature.offered_names()
        for name in signature.required:
            if name not in offered:
                raise UsageError(
                    f"The reward {self.name!r} takes {name!r}, which is no column of the prompts. "
                    f"It can take: {', '.join(sorted(offered))}."
                )
            if signature.has_images and name in ("images", "image"):
                continue
            if name in signature.columns and name not in ("ground_truth", "data_source", "extra_info"):
                lacking = next((prompt for prompt in prompts if name not in prompt.columns), None)
                if lacking and not signature.takes_batch:  # TRL's functions expect None for another task's rows
                    raise UsageError(f"{lacking.origin} has no column {name!r}, which the reward {self.name!r} takes.")
        blanks = (prompt for prompt in prompts if prompt.ground_truth is None)
        if "ground_truth" in signature.required and (blank := next(blanks, None)):
            # verl's signature names it whether or not the function reads it.
            if signature.is_verl or (signature.takes_batch and any(p.ground_truth is not None for p in prompts)):
                warn(f"{blank.origin} has no ground truth, which the reward {self.name!r} takes.")
            else:
                require_ground_truth(blank, self)

    def _call_here(self, calls: Sequence[Any]) -> list[Any]:
        results: dict[int, Any] = {}
        self._loop = self._loop or asyncio.new_event_loop()
        work = partial(make_calls, self._signature, list(enumerate(calls)), self._loop, results.__setitem__)
        if self._signature.is_async:
            with ThreadPoolExecutor(1) as pool:  # since a notebook's own event loop already runs in this thread
                pool.submit(work).result()
        else:
            work()
        return [results[place] for place in range(len(calls))]


def _explained(failure: Failure) -> Verdict:
    advice = ". If it needs that long, raise the reward's timeout" if failure.outcome == "timeout" else ""
    return Verdict(None, failure.outcome, failure.cause + advice)


def _name_of(function: Callable[..., Any]) -> str:
    while isinstance(function, partial):
        function = function.func
    return str(getattr(function, "__name__", type(function).__name__)).strip("<>")
