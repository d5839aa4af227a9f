"""Scores a response by running its Python code against the prompt's tests."""

from __future__ import annotations

import os
import shutil
import socket
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

from lit_rlhf.errors import UsageError, require_between, require_positive, warn
from lit_rlhf.rewards.base import Reward, Verdict, conclusion
from lit_rlhf.rewards.code.cases import (
    Case,
    Pair,
    UnitTest,
    has_real_answers,
    read_cases,
    reference_solution,
    same_output,
)
from lit_rlhf.rewards.code.guest.limits import MACHINES
from lit_rlhf.rewards.code.guest.unit_tests import PASSED
from lit_rlhf.rewards.code.programs import Program, find_program
from lit_rlhf.rewards.code.sandbox import Guest, Sandbox
from lit_rlhf.rewards.workers.pool import how_it_ended, own_cores

if TYPE_CHECKING:
    from lit_rlhf.rollout import Prompt, Sample

_PASS = Verdict(1.0, "right")
_PROBE_SECONDS = 60


class CodeReward(Reward):
    """Gives 1 if the response's Python code passes all the prompt's tests, else 0. It runs in a sandbox.

    It runs the response's last block of Python that defines something, or that prints if the tests are inputs and
    outputs. A response without a block is run whole. The tests are the column `tests`, `test`, `test_list` or
    `input_output`, or else the ground truth, in one of these forms:

    - Python with assertions, `test_*` functions or `unittest` classes, or a list of such texts, as in MBPP.
    - `def check(candidate): ...` with a column `entry_point`, as in HumanEval.
    - `{"inputs": [...], "outputs": [...]}`, also as JSON text, as in APPS and TACO. With `"fn_name"`, inputs are
      arguments and outputs are results.
    - A list of `{"input", "output"}`, as in LiveCodeBench. These call `metadata.func_name` if their `testtype` is
      `functional`.

    In a CSV file, a list or a mapping may be JSON, or as pandas writes it. Output is compared line by line, whatever
    the spacing, and the program must end without an error. A row with no usable tests gets no score, and a file in
    which most rows have none is refused. `lit-rlhf check` runs a few reference solutions, from `canonical_solution`,
    `reference_solution`, `solutions`, `solution`, `code` or `completion`, and warns if they fail.

    If the prompt is the start of the program, as in HumanEval, the response may be the whole program, the function
    alone, or its body. The start is code that ends in a function with no body: the prompt, a block in it, or a column
    `prompt`, `complete_prompt`, `code_prompt`, `starter_code` or `declaration`.

    Args:
        timeout: Seconds that one test may take.
        memory_mb: The code's address space, in MiB.
        output_kb: What it may print in one test, in KiB.
        partial_credit: Give the share of tests passed. Tests after one that ran out of time count as failed.
        tolerance: The absolute or relative tolerance for real numbers. Integers must be equal.
        grant_imports: Let the code use List, deque and the other names of 19 standard modules unimported, as LeetCode
            does.
        workers: Responses tested at once, on each rank. By default its share of the cores, up to 32.
        unsafe_no_isolation: Do without bubblewrap. On Linux the other limits stay, but the code can reach your files
            and the network.
        name: Its part is logged as reward/NAME.
        weight: Its factor in the total score.
    """

    is_grader = True
    outcomes = ("wrong", "unparsed", "timeout", "crashed", "abstained")

    def __init__(
        self,
        *,
        timeout: float = 10.0,
        memory_mb: int = 1024,
        output_kb: int = 8192,
        partial_credit: bool = False,
        tolerance: float = 1e-6,
        grant_imports: bool = True,
        workers: int | None = None,
        unsafe_no_isolation: bool = False,
        name: str = "code",
        weight: float = 1.0,
    ) -> None:
        super().__init__(name, weight)
        require_positive(timeout=timeout, memory_mb=memory_mb, output_kb=output_kb, workers=workers)
        self.sandbox = Sandbox(timeout, memory_mb * 2**20, output_kb * 2**10, is_isolated=not unsafe_no_isolation)
        self.partial_credit, self.workers = partial_credit, workers or own_cores(32)
        require_between(0, 1, tolerance=tolerance)
        self.tolerance, self.grant_imports = tolerance, grant_imports
        self._is_probed = False

    def check(self, prompts: Sequence[Prompt]) -> None:
        problems = []
        for prompt in prompts:
            try:
                read_cases(prompt)
            except UsageError as error:
                problems.append(str(error))
        if len(problems) > len(prompts) / 2:
            raise UsageError(problems[0])
        if problems:
            count = f"{len(problems):,} of {len(prompts):,} prompts"
            warn(f"{count} have no usable tests, so the reward {self.name!r} gives them no score. {problems[0]}")
        self._probe()

    def reference(self, prompt: Prompt) -> str | None:
        return reference_solution(prompt)

    def __call__(self, samples: Sequence[Sample]) -> list[Verdict]:
        self._probe()
        with ThreadPoolExecutor(self.workers) as pool:
            return list(pool.map(self._grade, samples))

    def _probe(self) -> None:
        if self._is_probed:
            return
        if not self.sandbox.is_isolated:
            warn("With unsafe_no_isolation, the model's code can read and change your files, and use the network.")
        if problem := self._why_unusable():
            message = f"The code reward has no sandbox: {problem}."
            if self.sandbox.is_isolated:
                message += " Inside a container that you can afford to lose, unsafe_no_isolation: true does without it."
            raise UsageError(message)
        self._is_probed = True

    def _why_unusable(self) -> str | None:
        if self.sandbox.is_isolated and not shutil.which("bwrap"):
            return "it needs Linux with bubblewrap 0.7 or later (apt install bubblewrap)"
        if self.sandbox.is_isolated and os.uname().machine not in MACHINES:
            return f"it cannot limit processes on {os.uname().machine}"
        (guest,) = replace(self.sandbox, seconds=_PROBE_SECONDS).run([{"role": "program", "source": "print(1)"}])
        return None if guest.output == b"1\n" else f"a trial run failed: {guest.last_error or 'it printed nothing'}"

    def _grade(self, sample: Sample) -> Verdict:
        try:
            cases = read_cases(sample.prompt, self.tolerance)
        except UsageError as error:
            return Verdict(None, "abstained", str(error))
        is_called = isinstance(cases[0], UnitTest)
        program = find_program(conclusion(sample), sample.prompt, is_called, self.grant_imports)
        if program is None:
            return Verdict(0.0, "unparsed")
        tolerance = self.tolerance if has_real_answers(cases) else 0.0
        passed, first_failure = 0, None
        for number, case in enumerate(cases, 1):
            verdict = self._run(program, case, tolerance)
            if verdict.score is None:
                return verdict
            if verdict is _PASS:
                passed += 1
                continue
            first_failure = first_failure or replace(verdict, detail=f"test {number}: {verdict.detail}")
            if not self.partial_credit or verdict.outcome in ("timeout", "unparsed"):
                break
        if first_failure is None:
            return _PASS
        return replace(first_failure, score=passed / len(cases) if self.partial_credit else 0.0)

    def _run(self, program: Program, case: Case, tolerance: float) -> Verdict:
        """Neither the expected output nor the tests enter the process that runs the code."""
        if isinstance(case, Pair):
            guests = self.sandbox.run([{"role": "program", **asdict(program), "stdin": case.stdin}])
            is_right = same_output(guests[0].output.decode(errors="replace"), case.stdout, tolerance)
        else:
            tests_end, solution_end = socket.socketpair()
            tests_job = {"role": "tests", "source": case.source, "entry_point": case.entry_point, "line": tests_end}
            guests = self.sandbox.run([tests_job, {"role": "solution", **asdict(program), "line": solution_end}])
            is_right = guests[0].output.endswith(PASSED)
        first = guests[0]
        return _PASS if is_right and not first.broken_limit and first.process.returncode == 0 else self._failure(guests)

    def _failure(self, guests: list[Guest]) -> Verdict:
        first, solution = guests[0], guests[-1]
        if first.broken_limit not in ("", "time"):
            return Verdict(0.0, "crashed", f"it went over the limit on {first.broken_limit}")
        if not first.has_started or (not solution.has_started and solution.last_error):
            cause = first.last_error or solution.last_error or "the machine is too busy for the timeout"
            return Verdict(None, "crashed", f"the sandbox did not start: {cause}")
        if first.broken_limit:
            return Verdict(0.0, "timeout", f"it took over {self.sandbox.seconds:g} s")
        if first.process.returncode == 0:
            return Verdict(0.0, "wrong", f"it printed {first.output.decode(errors='replace')!r:.100}")
        if first is not solution and first.last_error.startswith("AssertionError"):
            return Verdict(0.0, "wrong", first.last_error)
        cause = solution.last_error or first.last_error or f"it {how_it_ended(first.process.returncode)}"
        is_no_python = cause.startswith(("SyntaxError", "IndentationError", "TabError"))
        return Verdict(0.0, "unparsed" if is_no_python else "crashed", cause)
