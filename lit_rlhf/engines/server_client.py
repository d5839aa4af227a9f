"""HTTP to one `vllm serve`, with time-outs and a bounded number of retries."""

import os
import socket
import threading
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

import requests
from requests.adapters import HTTPAdapter
from tenacity import Retrying, retry_if_exception_type, stop_after_attempt, stop_when_event_set, wait_exponential

from lit_rlhf.errors import EngineError, UsageError

CONNECT_SECONDS = 10.0
LONGEST_WAIT = 30.0
# A long response is silent for minutes. Keep-alive probes hold its connection open, or show that it is lost.
_SOCKET_OPTIONS = [(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1), (socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)]
if hasattr(socket, "TCP_KEEPIDLE"):
    _SOCKET_OPTIONS.append((socket.IPPROTO_TCP, socket.TCP_KEEPIDLE, 60))

SERVE_COMMAND = "VLLM_SERVER_DEV_MODE=1 vllm serve MODEL --host 127.0.0.1 --logprobs-mode processed_logprobs"


class _TransientError(Exception):
    """Worth another try."""


@dataclass
class ServerClient:
    url: str
    api_key_env: str
    timeout: float
    retries: int
    cancelled: threading.Event = field(default_factory=threading.Event)

    def __post_init__(self) -> None:
        parts = urlsplit(self.url)
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise UsageError("A server's address looks like http://HOST:PORT, with its key in the environment.")
        self.url = self.url.rstrip("/").removesuffix("/v1")

    def get(self, path: str) -> Any:
        return self._send("GET", path, None, self.retries, self.timeout)

    def post(self, path: str, body: dict[str, Any] | None = None, retry: bool = True) -> Any:
        return self._send("POST", path, body, self.retries if retry else 0, self.timeout)

    def post_and_wait(self, path: str, body: dict[str, Any]) -> Any:
        """However long the answer takes. The caller must watch that the server lives."""
        return self._send("POST", path, body, self.retries, None)

    def _send(self, method: str, path: str, body: Any, retries: int, timeout: float | None) -> Any:
        retrying = Retrying(
            sleep=self.cancelled.wait,  # type: ignore[arg-type]
            stop=stop_after_attempt(retries + 1) | stop_when_event_set(self.cancelled),
            wait=wait_exponential(max=LONGEST_WAIT),
            retry=retry_if_exception_type(_TransientError),
            reraise=True,
        )
        try:
            return retrying(self._try, method, path, body, timeout)
        except _TransientError as error:
            problem = f"failed at {path}, tried {retries + 1} times: {error}"
            raise EngineError(f"The vLLM server {self.url} {problem}.") from error

    def _try(self, method: str, path: str, body: Any, timeout: float | None) -> Any:
        if self.cancelled.is_set():
            raise _TransientError("the run is ending")
        try:
            reply = self._request(method, path, body, timeout)
            if reply.status_code == 200:
                return reply.json() if "json" in reply.headers.get("Content-Type", "") else None
        except requests.Timeout as error:
            raise _TransientError(f"no answer in {self.timeout:g} s") from error
        except requests.RequestException as error:
            is_down = isinstance(error, requests.ConnectionError)
            raise _TransientError("no connection" if is_down else type(error).__name__) from error
        if reply.status_code < 500 and reply.status_code != 429:
            raise EngineError(f"The vLLM server {self.url} refused {path}: {self._explain(reply, path)}")
        raise _TransientError(self._explain(reply, path))

    def _request(self, method: str, path: str, body: Any, timeout: float | None) -> requests.Response:
        with requests.Session() as session:
            # No proxy, .netrc or redirect: the key goes to this server alone.
            session.trust_env, session.verify = False, os.environ.get("REQUESTS_CA_BUNDLE", True)
            if key := os.environ.get(self.api_key_env, "").strip():
                session.headers["Authorization"] = f"Bearer {key}"
            transport = HTTPAdapter()
            transport.init_poolmanager(1, 1, socket_options=_SOCKET_OPTIONS)
            session.mount(f"{urlsplit(self.url).scheme}://", transport)
            limits = (min(CONNECT_SECONDS, self.timeout), timeout)
            return session.request(method, self.url + path, json=body, timeout=limits, allow_redirects=False)

    def _explain(self, reply: requests.Response, path: str) -> str:
        if reply.status_code in (401, 403):
            return f"it wants an API key. Put the right one in the variable {self.api_key_env}."
        if reply.status_code == 404 and not path.startswith("/v1"):
            return f"it lacks the development routes. Start it with: {SERVE_COMMAND}"
        return f"status {reply.status_code}, {' '.join(reply.text.split())[:300]}"
