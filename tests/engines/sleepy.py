"""A stand-in for vLLM on a GPU."""

from types import SimpleNamespace

import torch

from lit_rlhf.engines import Request, Sampling, TorchEngine

GPU, GIB = torch.device("cuda", 0), 2**30


class SleepyLLM:
    """vLLM's sleep protocol around a torch engine: level 2 loses the weights, and each part wakes apart."""

    def __init__(self, source, arguments=None):
        self.engine, self.asleep, self.naps = TorchEngine(), set(), 0
        self.arguments, self.on_wake = arguments, lambda tags: None
        self.engine.start(source, torch.device("cpu"), 64)
        self.llm_engine, self.is_shut_down = SimpleNamespace(engine_core=self), False
        self.model_config = SimpleNamespace(max_model_len=64)

    def shutdown(self):
        assert not self.asleep
        self.is_shut_down = True

    def sleep(self, level):
        assert level == 2 and "weights" not in self.asleep
        self.asleep, self.naps = {"weights", "kv_cache"}, self.naps + 1
        for parameter in self.engine.model.parameters():
            parameter.data = torch.zeros_like(parameter)

    def wake_up(self, tags=("weights", "kv_cache")):
        assert self.asleep >= set(tags)
        self.on_wake(tags)
        self.asleep -= set(tags)

    def collective_rpc(self, method, kwargs):
        assert self.asleep == {"kv_cache"}
        copies = [(name, tensor.clone()) for name, tensor in kwargs["weights_iterator"]]
        self.engine.load_weights(SimpleNamespace(live=lambda: copies))

    def reset_prefix_cache(self):
        return True

    def generate(self, prompts, options, use_tqdm, lora_request):
        assert not self.asleep
        requests = [Request(tuple(p["prompt_token_ids"]), o.seed) for p, o in zip(prompts, options, strict=True)]
        sampling = Sampling(options[0].max_tokens, temperature=options[0].temperature)
        for done in self.engine.generate(requests, sampling):
            steps = [{i: SimpleNamespace(logprob=p)} for i, p in zip(done.ids, done.logprobs, strict=True)]
            yield SimpleNamespace(
                outputs=[
                    SimpleNamespace(token_ids=done.ids, logprobs=steps, finish_reason="length", routed_experts=None)
                ]
            )
