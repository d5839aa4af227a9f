"""The engine of a run on GPUs that names none."""

from lit_rlhf.engines.base import Engine
from lit_rlhf.engines.torch_engine import TorchEngine
from lit_rlhf.engines.vllm_engine import VLLMEngine
from lit_rlhf.engines.vllm_options import vllm_is_installed
from lit_rlhf.errors import warn


def engine_for_gpus() -> Engine:
    if vllm_is_installed():
        return VLLMEngine()
    warn(
        "vLLM is not installed, so TorchEngine samples, which on a GPU is far slower. In a checkout of lit-rlhf, "
        "run: pip install '.[vllm]'. Or choose it, with --data.engine TorchEngine."
    )
    return TorchEngine()
