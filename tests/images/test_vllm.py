"""Real vLLM samples from prompts with images, in the trainer's process and as a server."""

import json

import pytest

from lit_rlhf import UsageError
from lit_rlhf.engines import VLLMEngine, VLLMServerEngine
from tests.engines.server import KEY_VARIABLE, serve
from tests.tiny import Gradients, variety

pytestmark = pytest.mark.vllm
MODEL = {"algorithm": "grpo", "actor_lr": 1e-2, "train_vision_tower": True}


async def two_turns(episode):
    await episode.generate(max_new_tokens=3)
    episode.add("Sure?")
    await episode.generate(max_new_tokens=3)


def assert_learns_in_step(fit, policy, rows, **data):
    """The tower changes too, so features that vLLM kept would show."""
    usual = {"train_files": rows, "samples_per_prompt": 3, "rewards": [variety], "max_new_tokens": 12}
    run = fit(policy=policy, model=MODEL, data=usual | data, callbacks=[seen := Gradients()], max_steps=3)
    assert max(map(abs, run.column("kl/engine"))) < 1e-6 < min(run.column("kl/step"))
    for rollout in seen.rollouts:
        assert not set(rollout.batch.ids.tolist()) & set(rollout.truncation.banned)


@pytest.mark.parametrize("data", [{}, {"rollout_function": two_turns}], ids=["one turn", "two turns"])
def test_in_process(fit, vlm, rows, data):
    assert_learns_in_step(fit, vlm(), rows, engine=VLLMEngine(), **data)


def test_a_server(fit, vlm, rows, tmp_path):
    args = {"do_image_splitting": False}
    flags = ["--enable-scale-out", "--no-mm-device-do-normalize", f"--mm-processor-kwargs={json.dumps(args)}"]
    with serve(vlm(), tmp_path / "log", length=512, flags=flags) as server:
        options = {"engine": VLLMServerEngine(server.url, api_key_env=KEY_VARIABLE), "processor_args": args}
        assert_learns_in_step(fit, vlm(), rows, top_k=5, **options)
        assert_learns_in_step(fit, vlm(), rows, rollout_function=two_turns, **options)
        with pytest.raises(UsageError, match="must be started with --mm-processor-kwargs"):
            assert_learns_in_step(fit, vlm(), rows, engine=options["engine"])
