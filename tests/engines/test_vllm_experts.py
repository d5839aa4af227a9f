"""vLLM's choice of experts, which its CPU build cannot return, as far as its own classes show it."""

import inspect
import re
from types import SimpleNamespace

import torch

from lit_rlhf.engines import vllm_engine


def test_every_rank_of_an_engine_keeps_the_experts_for_its_scheduler(vllm_policy, monkeypatch):
    import vllm
    from vllm.distributed.aux_output_connector import worker

    monkeypatch.setattr(worker, "get_tp_group", lambda: SimpleNamespace(is_first_rank=False))
    monkeypatch.setattr(vllm, "LLM", lambda **_: worker.get_tp_group().is_first_rank)

    assert not vllm_engine._build({}, torch.device("cpu"))
    assert vllm_engine._build({"enable_return_routed_experts": True}, torch.device("cpu"))
    assert set(re.findall(r"get_tp_group\(\)[.\w]*", inspect.getsource(worker))) == {"get_tp_group().is_first_rank"}
