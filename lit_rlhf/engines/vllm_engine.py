"""vLLM inside the trainer's processes."""

import gc
import os
import socket
import sys
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from typing import Any

import torch
import torch.distributed as dist
from lightning.pytorch.utilities.seed import isolate_rng

from lit_rlhf.engines.adapters import AdapterSync
from lit_rlhf.engines.base import Completion, Request, Sampling
from lit_rlhf.engines.dispatch import Dispatcher, StreamingEngine
from lit_rlhf.engines.vllm_dispatch import StepDispatcher
from lit_rlhf.engines.vllm_images import image_arguments, read_result, require_full_tiles, vllm_prompts
from lit_rlhf.engines.vllm_lora import LoadedAdapter, lora_arguments, lora_obstacle, running_obstacle
from lit_rlhf.engines.vllm_options import (
    automatic_share,
    forget_import_errors,
    require_vllm,
    return_experts_on_every_rank,
    sampling_params,
)
from lit_rlhf.engines.vllm_releases import installed_version, warn_if_unsupported
from lit_rlhf.errors import EngineError, UsageError, first_line, require_between, require_choice, require_positive
from lit_rlhf.host import Adapter, LoraFactors, ModelSource, Weights
from lit_rlhf.lightning_internals import keep_cublas_workspaces
from lit_rlhf.models.adapter_source import base_of
from lit_rlhf.models.matmul import exact_products
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.device_peak import PEAK

CPU_CACHE_BYTES = 2**30
_CPU_SHARE = 0.4  # of the host's memory; it sizes nothing, as the cache is given in bytes
_ROOM = "Lower gpu_memory_utilization, set offload_trainer, or use TorchEngine."

# The trainer depends on these; the others pass through.
_OURS = ("model", "dtype", "tensor_parallel_size", "logprobs_mode", "distributed_executor_backend", "enable_sleep_mode")
_KEPT_ALIVE: list[Any] = []  # engines that `close` could not shut down


class VLLMEngine(StreamingEngine):
    """Samples with vLLM on the trainer's own devices. Weights go from the shards to it a layer at a time.

    Args:
        gpu_memory_utilization: The share of each GPU that vLLM takes while it samples. By default, what is free and
            the trainer will not need.
        tensor_parallel_size: Ranks that hold one engine together.
        dtype: `float32`, `bfloat16`, `float16`, or `auto` for bfloat16 on a GPU (float16 on one that lacks it)
            and float32 on a CPU.
        sleep: On a GPU, free vLLM's weights and KV cache while the trainer works.
        offload_trainer: On a GPU, move the trainer's weights and optimizer state to the host while it samples.
        options: Other arguments of `vllm.LLM`.
    """

    is_colocated = True

    def __init__(
        self,
        *,
        gpu_memory_utilization: float | None = None,
        tensor_parallel_size: int = 1,
        dtype: str = "auto",
        sleep: bool = True,
        offload_trainer: bool = False,
        options: dict[str, Any] | None = None,
    ) -> None:
        require_between(0.01, 1, gpu_memory_utilization=gpu_memory_utilization)
        require_positive(tensor_parallel_size=tensor_parallel_size)
        require_choice("dtype", dtype, ("auto", "float32", "bfloat16", "float16"))
        if offload_trainer and not sleep:
            raise UsageError("offload_trainer needs sleep, or the trainer's memory has no room to come back.")
        if taken := [name for name in options or () if name in _OURS]:
            raise UsageError(f"VLLMEngine sets {taken[0]} itself, so it cannot be among its options.")
        self.gpu_memory_utilization, self.ranks_per_replica = gpu_memory_utilization, tensor_parallel_size
        self.dtype_name, self.sleep, self.offload_trainer = dtype, sleep, offload_trainer
        self.options = options or {}
        self.llm: Any = None
        self._loaded: LoadedAdapter | None = None
        self._cache_is_awake, self._share = True, gpu_memory_utilization or _CPU_SHARE

    def check_policy(self, source: ModelSource) -> None:
        require_full_tiles(source)

    def check(self, source: ModelSource, longest: int) -> None:
        super().check(source, longest)
        require_vllm("VLLMEngine")
        warn_if_unsupported("This environment", installed_version())
        self.most_tokens = self.llm.model_config.max_model_len if self.llm else self.options.get("max_model_len")

    def ask_for_experts(self) -> None:
        self.options = self.options | {"enable_return_routed_experts": True}

    def start(self, source: ModelSource, device: torch.device, longest: int) -> None:
        on_gpu = device.type != "cpu"
        self._device, self._sleeps = device, self.sleep and on_gpu
        self.dtype = _usual_dtype(device) if self.dtype_name == "auto" else getattr(torch, self.dtype_name)
        self._has_images = source.processor is not None
        _set_environment()
        obstacle = lora_obstacle(self.policy_adapter, source, device, self.dtype) if self.policy_adapter else None
        if self.llm is None:
            if on_gpu:
                keep_cublas_workspaces()
                self._share = self.gpu_memory_utilization or min(ranks.gather(self._free_share))
                ranks.gather(self._require_room)
            self._shares_group = dist.is_initialized()  # or else vLLM makes a process group of its own
            lora = lora_arguments(self.policy_adapter) if self.policy_adapter and not obstacle else {}
            self.llm = _build(lora | self._arguments(source, device, longest), device)
        if self.policy_adapter and not obstacle:
            obstacle = running_obstacle(self.policy_adapter, self.llm)
        self._sync = AdapterSync(self.policy_adapter, self.dtype, obstacle)
        if (room := self.llm.model_config.max_model_len) < longest:  # by an option, or in an earlier stage
            raise UsageError(
                f"vLLM was started for {room} tokens, and this run needs {longest}. Set max_model_len in its options."
            )

    def load_weights(self, weights: Weights) -> None:
        if not self.holds_weights:
            ranks.gather(self._wake_weights)
        self._drop_adapter()
        self._sync.send(weights, self._reload, self._add_adapter)
        if self._has_images:  # a reload empties the worker's cache of images, and the scheduler must learn of that
            self.llm.llm_engine.reset_encoder_cache()
        if False in ranks.gather(self.llm.reset_prefix_cache):
            raise EngineError("vLLM did not clear its prefix cache, which holds the old weights' keys and values.")

    def wake(self) -> None:
        if not self._cache_is_awake:
            self._wake("kv_cache")
            self._cache_is_awake = True

    def generate(self, requests: Sequence[Request], sampling: Sampling) -> list[Completion]:
        self.wake()
        prompts = list(vllm_prompts(requests))
        options = [sampling_params(request, sampling) for request in requests]
        results = self.llm.generate(prompts, options, use_tqdm=False, lora_request=self._lora()) if prompts else []
        return [read_result(result, request, sampling) for request, result in zip(requests, results, strict=True)]

    def dispatcher(self) -> Dispatcher:
        return StepDispatcher(self.llm.llm_engine, self._lora)

    def rest(self) -> None:
        if self._sleeps and self.holds_weights and self.llm is not None:
            self.llm.sleep(level=2)  # drops the weights too, which are about to change
            self.holds_weights = self._cache_is_awake = False
            self._count_unmapped()

    def close(self) -> None:
        self._drop_adapter()
        if self.llm is None:
            return
        forget_import_errors()
        # A shutdown destroys the default process group, whoever made it.
        if self._shares_group or not self._wake_for_shutdown():
            _KEPT_ALIVE.append(self.llm)
        else:
            self.llm.llm_engine.engine_core.shutdown()
            self.llm, self.holds_weights, self._cache_is_awake = None, True, True

    def _lora(self) -> Any:
        return self._loaded and self._loaded.request

    def _reload(self, weights: Weights) -> None:
        # One iterator over all of them: vLLM resets every layer at each call.
        self.llm.collective_rpc("reload_weights", kwargs={"weights_iterator": weights.saved()})

    def _add_adapter(self, adapter: Adapter, factors: LoraFactors) -> str | None:
        def add() -> str | None:
            self._loaded = LoadedAdapter(self.llm, adapter, factors, self.dtype)
            return self._loaded.obstacle

        if obstacle := next(filter(None, ranks.gather(add)), None):
            self._drop_adapter()
        return obstacle

    def _drop_adapter(self) -> None:
        if self._loaded is not None:
            self._loaded.close()
            self._loaded = None

    def _wake_weights(self) -> None:
        self._wake("weights")
        self.holds_weights, self._sync.holds_base = True, False

    def _wake_for_shutdown(self) -> bool:
        """Whether there was room. Asleep, vLLM would unmap its memory twice, and fail the next engine with that."""
        with suppress(UsageError, RuntimeError):
            if not self._cache_is_awake:
                self._require_room()
                self.llm.wake_up()
                self._count_unmapped()
            return True
        return False

    def _free_share(self) -> float:
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self._device)
        later = asdict(self.trainer_memory)
        share = automatic_share(total, free, **later, sleep=self.sleep, offload_trainer=self.offload_trainer)
        if not share:
            raise UsageError(
                f"The trainer leaves vLLM no memory on {self._device}: {free / total:.0%} of it is free. "
                "Set offload_trainer, or use more GPUs or VLLMServerEngine."
            )
        return share

    def _require_room(self) -> None:
        """vLLM checks this too, but on each rank alone, while the others go on to wait for it."""
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(self._device)
        if free < self._share * total:
            wanted = f"{self._share:.0%} of {self._device}"
            raise UsageError(f"vLLM needs {wanted}, but {free / total:.0%} is free. {_ROOM}")

    def _wake(self, part: str) -> None:
        torch.cuda.empty_cache()  # vLLM maps its own memory, and cannot use what torch has cached
        try:
            self.llm.wake_up(tags=[part])
        except RuntimeError as error:
            raise EngineError(f"vLLM could not take back its {part}: {first_line(error)}. {_ROOM}") from error
        self._count_unmapped()

    def _count_unmapped(self) -> None:
        PEAK.set_unmapped(self._device, _sleeping_bytes())

    def _arguments(self, source: ModelSource, device: torch.device, longest: int) -> dict[str, Any]:
        defaults = {
            "trust_remote_code": source.trust_remote_code,
            "load_format": "dummy",  # the trainer's weights follow at once
            "max_model_len": longest,
            "generation_config": "vllm",
            **image_arguments(source),
            "gpu_memory_utilization": self._share,
        }
        if device.index and not self._shares_group:
            defaults["device_ids"] = [device.index]
        if device.type == "cpu":
            defaults |= {"enforce_eager": True, "block_size": 32, "kv_cache_memory_bytes": CPU_CACHE_BYTES}
        backend = "external_launcher" if self._shares_group else "uni"
        ours = (base_of(source).name, self.dtype, self.ranks_per_replica, "processed_logprobs", backend, self._sleeps)
        return defaults | self.options | dict(zip(_OURS, ours, strict=True))


def _usual_dtype(device: torch.device) -> torch.dtype:
    if device.type == "cpu":
        return torch.float32
    return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16


def _sleeping_bytes() -> int:
    """Those of torch's tensors whose memory vLLM has unmapped."""
    from vllm.device_allocator.cumem import CuMemAllocator

    segments = CuMemAllocator.instance.pointer_to_data if CuMemAllocator.instance else {}
    asleep = {address for address, segment in segments.items() if segment.is_asleep}
    return sum(each["allocated_size"] for each in torch.cuda.memory_snapshot() if each["address"] in asleep)


def _set_environment() -> None:
    os.environ["VLLM_ENABLE_V1_MULTIPROCESSING"] = "0"  # the weights' iterator cannot cross processes
    defaults = {
        "VLLM_NO_USAGE_STATS": "1",
        "DO_NOT_TRACK": "1",
        "VLLM_LOGGING_LEVEL": "ERROR",  # a reload that worked still warns of tied and rotary weights
        "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    }
    if len(set(ranks.gather(socket.gethostname))) == 1 and sys.platform == "linux":
        # Otherwise vLLM looks for an outside address, and listens there.
        defaults |= {"VLLM_HOST_IP": "127.0.0.1"} | ({} if dist.is_initialized() else {"GLOO_SOCKET_IFNAME": "lo"})
    for name, value in defaults.items():
        os.environ.setdefault(name, value)


def _build(arguments: dict[str, Any], device: torch.device) -> Any:
    """Start vLLM, and undo what that does to the process: seeds, matmul precision, threads and a frozen heap."""
    set_num_threads, threads = torch.set_num_threads, torch.get_num_threads()
    local_rank = os.environ.get("LOCAL_RANK", "0")
    on_ranks = dist.is_initialized()  # asked first: in one process, vLLM makes a group of its own
    if on_ranks:
        # vLLM takes its local rank for its GPU's number, which under `devices: [2, 3]` it is not.
        os.environ |= {
            "RANK": str(ranks.rank()),
            "LOCAL_RANK": local_rank if device.index is None else str(device.index),
        }
    try:
        with isolate_rng(), exact_products():
            from vllm import LLM, EngineArgs

            if arguments.get("enable_return_routed_experts"):
                return_experts_on_every_rank()
            # From 0.34 this cache is the default on a GPU. It caps torch's allocator, which the trainer shares.
            known = "enable_extensible_kv_cache" in {field.name for field in fields(EngineArgs)}
            return LLM(**({"enable_extensible_kv_cache": False} if known else {}) | arguments)
    except Exception as error:  # vLLM's own errors have no narrower base in common with Python's
        cause = " ".join(str(error).split()) or first_line(error)
        raise UsageError(f"vLLM did not start: {cause:.500}") from error
    finally:
        gc.unfreeze()  # or the trainer, which is full of cycles, could never be collected
        torch.set_num_threads = set_num_threads
        set_num_threads(threads)
        if on_ranks:
            os.environ["LOCAL_RANK"] = local_rank
