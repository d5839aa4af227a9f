"""Sampling ahead against a real `vllm serve`."""

from dataclasses import replace

from lit_rlhf.engines import VLLMServerEngine
from tests.engines.server import KEY_VARIABLE
from tests.tiny import Gradients, variety


def test_a_long_response_goes_on_under_new_weights_and_keeps_the_log_probs_of_each(fit, vllm_policy, server):
    class Endless(VLLMServerEngine):
        def _complete(self, server, request, sampling, name=""):
            return super()._complete(server, request, replace(sampling, stop_ids=frozenset()), name)

    engine, recorder = Endless(server.url, api_key_env=KEY_VARIABLE, concurrency=3), Gradients()
    data = {"engine": engine, "rewards": [variety], "max_staleness": 2, "max_new_tokens": 100}
    data |= {"prompts_per_iteration": 1, "samples_per_prompt": 2}
    model = {"algorithm": "grpo", "actor_lr": 1e-12}
    run = fit(policy=vllm_policy, model=model, data=data, callbacks=[recorder], max_steps=4, enable_checkpointing=False)

    infos = [info for rollout in recorder.rollouts for info in rollout.infos]
    assert any(len(info.versions) > 1 for info in infos)
    assert {sum(tokens for _, tokens in info.versions) for info in infos} == {100}
    assert max(run.column("sampling/max_staleness")) <= 2 and max(run.column("kl/engine")) < 1e-6
