"""A real `vllm serve` on loopback."""

import os
import signal
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import requests

from tests.tiny import free_port

KEY_VARIABLE, KEY = "TEST_VLLM_KEY", "open-sesame"


@dataclass
class Server:
    url: str
    process: subprocess.Popen

    def signal(self, number):
        """To the server and its workers, which are a process group of their own."""
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


@contextmanager
def serve(model, log, length=128, lora=False, flags=()):
    port = free_port()
    quiet = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}
    environment = os.environ | quiet | {"VLLM_SERVER_DEV_MODE": "1", "VLLM_API_KEY": KEY, "OMP_WAIT_POLICY": "PASSIVE"}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model, "--host=127.0.0.1", f"--port={port}"]
    command += ["--logprobs-mode=processed_logprobs", "--dtype=float32", f"--max-model-len={length}"]
    command += ["--enforce-eager", "--block-size=32", f"--kv-cache-memory-bytes={2**29}", *flags]
    if lora:
        command += ["--enable-lora", "--max-lora-rank=8"]
        environment["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] = "1"
    os.environ[KEY_VARIABLE] = KEY
    with log.open("w") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output, start_new_session=True)
    server = Server(f"http://127.0.0.1:{port}", process)
    try:
        for _ in range(600):
            assert process.poll() is None, log.read_text()[-4000:]
            with suppress(requests.ConnectionError):
                if requests.get(f"{server.url}/health", timeout=60).ok:
                    break
            time.sleep(0.5)
        yield server
    finally:
        server.signal(signal.SIGKILL)
        process.wait()
