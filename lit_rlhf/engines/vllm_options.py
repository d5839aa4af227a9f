"""What both vLLM engines ask of vLLM, and how they read its answer."""

import base64
import gc
import io
import math
import traceback
from collections.abc import Mapping, Sequence
from dataclasses import replace
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_rlhf.engines.base import Completion, Request, Sampling
from lit_rlhf.errors import EngineError, UsageError
from lit_rlhf.truncation import list_kept

# For NCCL's buffers and the kernels that load after vLLM has started: a share of the GPU, and at least these bytes.
_HEADROOM, _LEAST_HEADROOM_BYTES = 0.08, 2 * 2**30


def vllm_is_installed() -> bool:
    return find_spec("vllm") is not None


def require_vllm(user: str) -> None:
    if not vllm_is_installed():
        raise UsageError(
            f"{user} needs vLLM. In a checkout of lit-rlhf, run: pip install '.[vllm]' "
            "(without a GPU, make vllm-cpu builds an environment that has it). Or use --data.engine TorchEngine."
        )


def forget_import_errors() -> None:
    """vLLM keeps the errors of optional imports, whose tracebacks hold the whole stack, and so the trainer."""
    for error in gc.get_objects():
        if issubclass(type(error), BaseException) and error.__traceback__ is not None:
            stack = traceback.walk_stack(error.__traceback__.tb_frame)
            if any("importlib._bootstrap" in frame.f_code.co_filename for frame, _ in stack):
                error.__traceback__ = None


def automatic_share(
    total_bytes: float,
    free_bytes: float,
    *,
    state_bytes: float = 0,
    gradient_bytes: float = 0,
    sleep: bool = True,
    offload_trainer: bool = False,
) -> float:
    """The `gpu_memory_utilization` that leaves the trainer what it needs, rounded down to a hundredth. 0 if none does.

    Args:
        total_bytes: The GPU's memory.
        free_bytes: What is free as vLLM starts, which under `offload_trainer` is with the trainer on the host.
        state_bytes: What the trainer has yet to allocate and will keep, as when a fit follows a validation.
        gradient_bytes: What its gradients take during an update.
        sleep: Whether vLLM frees its memory during updates. If not, it shares the rest equally with the activations.
        offload_trainer: Whether the trainer's state is on the host while vLLM samples.
    """
    room = free_bytes - max(_HEADROOM * total_bytes, _LEAST_HEADROOM_BYTES) - (0 if offload_trainer else state_bytes)
    if not sleep:
        room = (room - gradient_bytes) / 2
    return max(0, math.floor(100 * room / total_bytes)) / 100


def sampling_options(request: Request, sampling: Sampling) -> dict[str, Any]:
    """Every option that shapes the distribution, so that no default of the model's or the server's creeps in."""
    return {
        "max_tokens": sampling.max_new_tokens,
        "temperature": sampling.temperature,
        "top_p": sampling.truncation.top_p,
        "top_k": sampling.truncation.top_k or 0,
        "min_p": 0.0,
        "repetition_penalty": 1.0,
        "presence_penalty": 0.0,
        "frequency_penalty": 0.0,
        # A request for each response: with n samples vLLM counts up from one seed, and neighbours collide.
        "seed": request.seed,
        "ignore_eos": True,
        "stop_token_ids": sorted(sampling.stop_ids),
        "stop": list(sampling.stop_strings),
        "skip_special_tokens": False,
        # vLLM's own return_sampling_mask needs a GPU, and refuses greedy requests and top-p without top-k.
        "logprobs": list_width(sampling),
    } | ({"logit_bias": dict.fromkeys(sampling.truncation.banned, -100.0)} if sampling.truncation.banned else {})


def list_width(sampling: Sampling) -> int:
    return sampling.list_width if sampling.temperature else 0


def read_kept(likeliest: Sequence[Mapping[int, float]], width: int) -> Tensor | None:
    """From each token's top log-probs. Those that top-k and top-p left out have no probability there."""
    if not (width and likeliest):
        return None
    ranked = [sorted(step.items(), key=lambda entry: -entry[1])[:width] for step in likeliest]
    ids, logprobs = torch.tensor(ranked, dtype=torch.float64).unbind(-1)
    return list_kept(ids, logprobs.exp())


def sampling_params(request: Request, sampling: Sampling) -> Any:
    """For vLLM in this process."""
    from vllm.sampling_params import RequestOutputKind, SamplingParams

    options = sampling_options(request, sampling)
    return SamplingParams(**options, detokenize=bool(sampling.stop_strings), output_kind=RequestOutputKind.FINAL_ONLY)


def read_output(result: Any, sampling: Sampling) -> Completion:
    """From vLLM in this process."""
    output = result.outputs[0]
    logprobs = [step[token].logprob for token, step in zip(output.token_ids, output.logprobs, strict=True)]
    width = list_width(sampling)
    likeliest = [{token: each.logprob for token, each in step.items()} for step in output.logprobs] if width else []
    done = to_completion(output.token_ids, logprobs, output.finish_reason)
    return replace(done, kept=read_kept(likeliest, width), experts=read_experts(output.routed_experts))


def return_experts_on_every_rank() -> None:
    """vLLM keeps them only on an engine's first rank. Here each rank has a scheduler, which fails without them."""
    from vllm.distributed.aux_output_connector import worker

    worker.get_tp_group = lambda: SimpleNamespace(is_first_rank=True)


def read_experts(routed: np.ndarray | str | None) -> Tensor | None:
    """A server sends the array as a `.npy` file in base64."""
    if isinstance(routed, str):
        routed = np.load(io.BytesIO(base64.b64decode(routed)))
    if not isinstance(routed, np.ndarray):
        return None
    return torch.from_numpy(routed.astype(np.uint8 if routed.dtype == np.uint8 else np.int32))


def to_completion(
    ids: Sequence[int], logprobs: Sequence[float], finish_reason: str | None, may_abort: bool = False
) -> Completion:
    if may_abort and finish_reason == "abort" and len(ids) == len(logprobs):
        return Completion(tuple(ids), tuple(logprobs), "abort")
    if finish_reason not in ("stop", "length") or not ids or len(ids) != len(logprobs):
        raise EngineError(f"vLLM ended a response after {len(ids)} tokens, with the reason {finish_reason!r}.")
    return Completion(tuple(ids), tuple(logprobs), "stop" if finish_reason == "stop" else "length")
