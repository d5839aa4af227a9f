"""vLLM as one or more servers, on other devices or nodes."""

import threading
import uuid
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any

import torch

from lit_rlhf.engines.adapters import AdapterSync
from lit_rlhf.engines.base import Completion, Request, Sampling
from lit_rlhf.engines.dispatch import Dispatcher, StreamingEngine
from lit_rlhf.engines.server_client import SERVE_COMMAND, ServerClient
from lit_rlhf.engines.server_lora import ServedAdapter, server_obstacle
from lit_rlhf.engines.threads import concurrently
from lit_rlhf.engines.vllm_dispatch import ServerDispatcher
from lit_rlhf.engines.vllm_images import (
    IMAGE_ROUTE,
    image_request,
    read_image_reply,
    require_full_tiles,
    require_image_server,
)
from lit_rlhf.engines.vllm_options import (
    list_width,
    read_experts,
    read_kept,
    require_vllm,
    sampling_options,
    to_completion,
)
from lit_rlhf.engines.vllm_releases import SUPPORTED, require_same_release, warn_if_unsupported
from lit_rlhf.engines.weight_transfer import FolderTransfer, NCCLTransfer
from lit_rlhf.errors import EngineError, UsageError, require_between, require_choice, require_positive, warn
from lit_rlhf.host import Adapter, ModelSource, Weights
from lit_rlhf.images import data_url, images_of
from lit_rlhf.models.adapter_source import base_of
from lit_rlhf.models.loading import load_config
from lit_rlhf.parallel import ranks

_SHAPE_OPTIONS = ("model_type", "vocab_size", "hidden_size", "num_hidden_layers")
_SERVER_INFO = "/server_info?config_format=json"
_WATCH_SECONDS = 5.0


class VLLMServerEngine(StreamingEngine):
    """Samples from `vllm serve` processes, and replaces their weights with the policy's.

    Args:
        urls: Each server's address, such as http://127.0.0.1:8000.
        overlap: The same as a data.max_staleness of 1.
        weight_transfer: `folder`, or `nccl` between GPUs.
        weights_dir: A folder that the servers see under the same path. By default, this machine's temporary one.
        nccl_address: Rank 0's address as the servers see it. By default, the one that routes to them.
        api_key_env: The environment variable that holds the servers' API key.
        concurrency: Requests in flight from each rank.
        timeout: Seconds that a server may take to answer or to load weights. Sampling may take any time, as long
            as the server answers other requests meanwhile.
        retries: Further tries of a failed request, after waits of 1, 2, 4... seconds.
    """

    def __init__(
        self,
        urls: Sequence[str] | str = "http://127.0.0.1:8000",
        *,
        overlap: bool = False,
        weight_transfer: str = "folder",
        weights_dir: str | None = None,
        nccl_address: str | None = None,
        api_key_env: str = "VLLM_API_KEY",
        concurrency: int = 128,
        timeout: float = 300.0,
        retries: int = 3,
    ) -> None:
        require_choice("weight_transfer", weight_transfer, ("folder", "nccl"))
        require_positive(concurrency=concurrency, timeout=timeout, **{"the number of urls": len(urls)})
        require_between(0, retries=retries)
        self._cancelled = threading.Event()
        addresses = [urls] if isinstance(urls, str) else urls
        self.servers = [ServerClient(url, api_key_env, timeout, retries, self._cancelled) for url in addresses]
        self.overlap, self.uses_nccl, self.concurrency = overlap, weight_transfer == "nccl", concurrency
        self.weights_dir, self.nccl_address = weights_dir, nccl_address
        self._watch_seconds = min(_WATCH_SECONDS, timeout)

    def check_policy(self, source: ModelSource) -> None:
        require_full_tiles(source)

    def check(self, source: ModelSource, longest: int) -> None:
        super().check(source, longest)
        if self.uses_nccl:
            require_vllm("weight_transfer: nccl")
        self._cancelled.clear()
        self.most_tokens = None
        dtypes = {self._inspect(server, source, longest) for server in self.servers}
        if len(dtypes) > 1:
            raise UsageError(f"The vLLM servers differ in precision: {' and '.join(sorted(map(str, dtypes)))}.")
        (self.dtype,) = dtypes

    def ask_for_experts(self) -> None:
        """A server gives them if it was started with `--enable-return-routed-experts`."""

    def start(self, source: ModelSource, device: torch.device, longest: int) -> None:
        if self.uses_nccl and device.type != "cuda":
            raise UsageError("weight_transfer: nccl needs the trainer on a GPU. Use folder.")
        self._cancelled.clear()
        self.transfer = (
            NCCLTransfer(self.servers, self.dtype, self.nccl_address)
            if self.uses_nccl
            else FolderTransfer(self.servers, self.dtype, self.weights_dir)
        )
        self._has_images = source.processor is not None
        self._url_of = lru_cache(self.concurrency)(lambda image: data_url(image.decode(), compress_level=1))
        self._served = ServedAdapter(self.servers, self.dtype, self.weights_dir)
        obstacle = (
            ranks.on_rank_zero(partial(self._lora_obstacle, self.policy_adapter)) if self.policy_adapter else None
        )
        self._sync = AdapterSync(self.policy_adapter, self.dtype, obstacle)

    def load_weights(self, weights: Weights) -> None:
        self._sync.send(weights, self.transfer.send, self._served.send)
        if self._has_images:  # a reload empties the worker's cache of images, and the scheduler must learn of that
            ranks.on_rank_zero(lambda: [server.post("/reset_encoder_cache") for server in self.servers])
        self._version = ranks.on_rank_zero(self._set_weight_version)

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        # A prompt's responses go to one server, whose prefix cache then computes it once.
        turn = {prompt: number for number, prompt in enumerate(dict.fromkeys(r.prompt for r in requests))}
        servers = [self.servers[(turn[request.prompt] + ranks.rank()) % len(self.servers)] for request in requests]
        calls = [partial(self._complete, *pair, sampling) for pair in zip(servers, requests, strict=True)]
        completions = concurrently(calls, self.concurrency, self._check_health, self._watch_seconds)
        self._require_weight_version()
        return completions

    def dispatcher(self) -> Dispatcher:
        return ServerDispatcher(self.servers, self._complete, self._check_health, self._watch_seconds, self.concurrency)

    def close(self) -> None:
        self._served.close()
        self.transfer.close()
        self._cancelled.set()

    def _complete(self, server: ServerClient, request: Request, sampling: Sampling, name: str = "") -> Completion:
        """A request with a name may be aborted."""
        if images_of(request.prompt):
            route, body, read_reply = IMAGE_ROUTE, image_request(request, sampling, self._url_of), read_image_reply
        else:
            route, body, read_reply = "/v1/completions", _text_request(request, sampling), _read_text_reply
        names = {key: value for key, value in {"model": self._served.name, "request_id": name}.items() if value}
        reply = server.post_and_wait(route, body | names)
        try:
            return read_reply(reply, request, sampling, may_abort=bool(name))
        except EngineError:  # a ValueError that names its own cause
            raise
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            problem = "gave an answer without token ids and log-probs"
            raise EngineError(f"The vLLM server {server.url} {problem}.") from error

    def _lora_obstacle(self, adapter: Adapter) -> str | None:
        obstacles = (server_obstacle(adapter, server.url, server.get(_SERVER_INFO)) for server in self.servers)
        return next(filter(None, obstacles), None)

    def _check_health(self) -> None:
        """vLLM's engine answers these between two steps, so one that hangs does not. `/health` would still say yes."""
        self._require_weight_version()
        for server in self.servers:
            if server.get("/is_paused")["is_paused"]:
                raise EngineError(f"The vLLM server {server.url} was paused while it sampled: another run uses it.")

    def _set_weight_version(self) -> str:
        version = uuid.uuid4().hex
        for server in self.servers:
            server.post("/update_weight_version", {"new_version": version})
        return version

    def _require_weight_version(self) -> None:
        for server in self.servers:
            if server.get("/weight_info")["weight_version"] != self._version:
                raise EngineError(
                    f"The vLLM server {server.url} lost this run's weights: it restarted, or another run uses it."
                )

    def _inspect(self, server: ServerClient, source: ModelSource, longest: int) -> torch.dtype:
        """Refuse a server that the policy's weights would break, or whose log-probs mean something else."""
        server.get("/v1/models")  # the one route here that checks the API key
        try:
            version = server.get("/version")["version"]
            config = server.get(_SERVER_INFO)["vllm_config"]
            model = config["model_config"]
            mode, room, dtype = model["logprobs_mode"], model["max_model_len"], model["dtype"]
            served = ModelSource(model["model"], source.trust_remote_code)
        except (KeyError, TypeError) as error:
            raise UsageError(f"{server.url} does not answer like {SUPPORTED}.") from error
        warn_if_unsupported(server.url, version)
        if self.uses_nccl:
            require_same_release(server.url, version)
        if mode != "processed_logprobs":
            raise UsageError(f"{server.url} reports log-probs without the temperature. Start it with: {SERVE_COMMAND}")
        if self.uses_nccl and (config.get("weight_transfer_config") or {}).get("backend") != "nccl":
            raise UsageError(f"""{server.url} must be started with --weight-transfer-config '{{"backend": "nccl"}}'.""")
        if room < longest:
            raise UsageError(
                f"{server.url} takes {room} tokens, and this run needs {longest}. Raise its --max-model-len."
            )
        if source.processor is not None:
            require_image_server(server.url, model, source)
        self.most_tokens = min(room, self.most_tokens or room)
        if served.name != base_of(source).name:
            _compare_models(server, served, source)
        return getattr(torch, str(dtype).removeprefix("torch."))


def _text_request(request: Request, sampling: Sampling) -> dict[str, Any]:
    body = {"prompt": list(request.prompt), "return_token_ids": True, **sampling_options(request, sampling)}
    return body | ({"return_tokens_as_token_ids": True} if list_width(sampling) else {})


def _read_text_reply(reply: Any, request: Request, sampling: Sampling, may_abort: bool) -> Completion:
    choice, width = reply["choices"][0], list_width(sampling)
    ids, logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
    steps = choice["logprobs"]["top_logprobs"] if width else []
    likeliest = [{int(key.removeprefix("token_id:")): value for key, value in step.items()} for step in steps]
    done = to_completion(ids, logprobs, choice["finish_reason"], may_abort)
    return replace(done, kept=read_kept(likeliest, width), experts=read_experts(choice.get("routed_experts")))


def _compare_models(server: ServerClient, served: ModelSource, policy: ModelSource) -> None:
    if not Path(served.name).is_dir():
        warn(f"{server.url} serves {served.name}, which must have the architecture of {policy.name}.")
        return
    theirs, ours = (load_config(source).get_text_config() for source in (served, policy))
    for option in _SHAPE_OPTIONS:
        if (value := getattr(theirs, option, None)) != getattr(ours, option, None):
            raise UsageError(f"{server.url} serves another model than {policy.name}: its {option} is {value}.")
