"""vLLM's continuous batching, in the trainer's process and on a server."""

import time
import uuid
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import count
from multiprocessing.pool import ThreadPool
from threading import Condition
from typing import Any

from lit_rlhf.engines.base import Completion, Request, Sampling
from lit_rlhf.engines.dispatch import ABORTED, Dispatcher, PendingRequest
from lit_rlhf.engines.server_client import ServerClient
from lit_rlhf.engines.vllm_images import read_result, vllm_prompts
from lit_rlhf.engines.vllm_options import sampling_params
from lit_rlhf.errors import EngineError
from lit_rlhf.images import images_of
from lit_rlhf.parallel import ranks

STEPS = 8  # of decoding, between two looks for new requests
_ABORT_AGAIN_SECONDS = 0.25
_CLOSING_SECONDS = 2.0

Complete = Callable[[ServerClient, Request, Sampling, str], Completion]  # the last argument names the request


class StepDispatcher(Dispatcher):
    """Steps an `LLMEngine`. What it does depends only on the requests, so tensor-parallel ranks stay in step."""

    def __init__(self, engine: Any, lora_request: Callable[[], Any]) -> None:
        self.engine, self.lora_request = engine, lora_request
        self._open: dict[str, PendingRequest] = {}
        self._numbers = count()

    def advance(self, incoming: Sequence[PendingRequest]) -> None:
        for pending, given in zip(incoming, vllm_prompts([pending.request for pending in incoming]), strict=True):
            name = f"turn-{next(self._numbers)}"
            self._open[name] = pending
            (prompt,) = self.engine.renderer.render_cmpl([given])
            options = sampling_params(pending.request, pending.sampling)
            self.engine.add_request(name, prompt, options, lora_request=self.lora_request())
        for _ in range(STEPS):
            for result in self.engine.step() if self._open else ():
                pending = self._open.pop(result.request_id)
                pending.completion.set_result(read_result(result, pending.request, pending.sampling))
        self.has_work = bool(self._open)

    def abort(self) -> None:
        if self._open:
            self.engine.abort_request(list(self._open))
        for pending in self._open.values():
            pending.completion.set_result(ABORTED)
        self._open, self.has_work = {}, False

    def close(self) -> None:
        with suppress(RuntimeError):  # it must be idle for a later run, unless it is what failed
            self.abort()


class ServerDispatcher(Dispatcher):
    """A thread for each request in flight. `watch` raises if the servers died or lost the run's weights."""

    def __init__(
        self,
        servers: Sequence[ServerClient],
        complete: Complete,
        watch: Callable[[], None],
        every: float,
        concurrency: int,
    ) -> None:
        self.servers, self.complete, self.watch, self.every = servers, complete, watch, every
        # Unlike an executor's, this pool's threads let the process end while a stalled server holds them.
        self._pool, self._changed = ThreadPool(concurrency), Condition()
        self._open: dict[str, ServerClient] = {}  # by the id that vLLM gives the request
        self._is_aborting = self._has_sampled = False
        self._watched_at = time.monotonic()
        self._error: Exception | None = None

    def advance(self, incoming: Sequence[PendingRequest]) -> None:
        for pending in incoming:
            # A group stays on one server, whose prefix cache holds its prompt and earlier turns.
            name, server = uuid.uuid4().hex, self.servers[(pending.group + ranks.rank()) % len(self.servers)]
            with self._changed:
                self._open[_served_id(name, pending)], self._has_sampled = server, True
            self._pool.apply_async(self._serve, [name, server, pending])
        self._check()

    def abort(self) -> None:
        self._is_aborting = True
        while self._open:  # again and again, since a request may still have been on its way
            self._ask_to_abort()
            with self._changed:
                self._changed.wait_for(lambda: not self._open, _ABORT_AGAIN_SECONDS)
            self._check()
        self._is_aborting = False
        self._check()
        if self._has_sampled:
            self._has_sampled = False
            self.watch()

    def close(self) -> None:
        self._is_aborting = True
        with suppress(EngineError):
            self._ask_to_abort(timeout=_CLOSING_SECONDS, retries=0)
        self._pool.terminate()

    def _serve(self, name: str, server: ServerClient, pending: PendingRequest) -> None:
        try:
            done = ABORTED if self._is_aborting else self.complete(server, pending.request, pending.sampling, name)
            pending.completion.set_result(done)
        except Exception as error:
            self._error = self._error or error
        with self._changed:
            del self._open[_served_id(name, pending)]
            self._changed.notify_all()

    def _ask_to_abort(self, **limits: Any) -> None:
        with self._changed:
            requests = list(self._open.items())
        for server in self.servers:
            if ids := [served_id for served_id, its in requests if its is server]:
                replace(server, **limits).post("/abort_requests", {"request_ids": ids})

    def _check(self) -> None:
        if self._error is not None:
            raise self._error
        if self._open and time.monotonic() > self._watched_at + self.every:
            self.watch()
            self._watched_at = time.monotonic()


def _served_id(name: str, pending: PendingRequest) -> str:
    return f"generate-tokens-{name}" if images_of(pending.request.prompt) else f"cmpl-{name}-0"
