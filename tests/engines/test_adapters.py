"""A LoRA adapter reaches an engine beside the base weights, and merged only where it must."""

from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from lit_rlhf.engines import TorchEngine, VLLMEngine, VLLMServerEngine, server_lora
from lit_rlhf.engines.adapters import AdapterSync
from lit_rlhf.engines.server_lora import server_obstacle
from lit_rlhf.engines.vllm_lora import lora_obstacle
from lit_rlhf.host import Adapter, ModelSource
from lit_rlhf.models.lora import Lora, adapted_layers
from lit_rlhf.models.weights import ModelWeights
from tests.engines.server import KEY_VARIABLE
from tests.engines.sleepy import GPU
from tests.engines.test_contract import assert_logprobs_match
from tests.models.test_actor import plain_model
from tests.tiny import ARCHITECTURES

CPU = torch.device("cpu")


def adapted(folder, rank=2, targets=()):
    model = plain_model(folder)
    Lora(rank, 3.0 * rank, targets).attach(model)
    return update(model.requires_grad_(False).eval())


def update(model):
    for layer in adapted_layers(model).values():
        layer.lora_B.default.weight.normal_(std=0.05)
    return model


def started(engine, folder, model):
    engine.policy_adapter = ModelWeights(model).adapter()
    engine.check(ModelSource(folder), 100)
    engine.start(ModelSource(folder), CPU, 100)
    engine.load_weights(ModelWeights(model))
    return engine


@pytest.mark.filterwarnings("ignore:.*one prompt at a time")
@pytest.mark.parametrize("architecture", [name for name in ARCHITECTURES if name != "mamba"])  # peft refuses it
def test_a_bfloat16_torch_engine_holds_the_base_and_adds_the_latest_adapter(tiny, architecture):
    model, ids = adapted(tiny(architecture)), torch.tensor([[3, 4, 5, 6]])
    engine = started(TorchEngine(dtype="bfloat16"), tiny(architecture), model)
    engine.load_weights(ModelWeights(update(model)))

    base = plain_model(tiny(architecture)).eval()
    for name, weight in base.named_parameters():
        assert torch.equal(engine.model.get_parameter(name), weight.bfloat16())
    expected = model(ids).logits
    assert (engine.model(ids).logits - expected).norm() < 0.15 * (base(ids).logits - expected).norm()
    files = load_file(f"{tiny(architecture)}/model.safetensors")
    assert all(f"{name}.weight" in files for name in engine.policy_adapter.saved_names.values())


def test_an_update_that_a_merge_would_round_away_reaches_a_bfloat16_torch_engine(tiny):
    model, name = adapted(tiny("llama"), rank=1, targets=("q_proj",)), "model.layers.0.self_attn.q_proj"
    layer, signs = model.get_submodule(name), torch.tensor([[1.0, -1.0] * 16])
    layer.base_layer.weight.fill_(1)
    layer.lora_A.default.weight.copy_(signs)
    layer.lora_B.default.weight.fill_(1e-4)
    engine = started(TorchEngine(dtype="bfloat16"), tiny("llama"), model)

    assert dict(ModelWeights(model).live())[f"{name}.weight"].bfloat16().eq(1).all()
    seen = engine.model.get_submodule(name)(signs.bfloat16())
    torch.testing.assert_close(seen.float(), layer(signs), rtol=0.01, atol=0)


@pytest.mark.parametrize(("dtype", "words"), [(torch.bfloat16, 1), (torch.float32, 0)])
def test_an_adapter_that_vllm_refuses_is_merged_with_a_word_if_that_rounds(tiny, usage_warnings, dtype, words):
    weights, sent = ModelWeights(adapted(tiny())), []
    sync = AdapterSync(weights.adapter(), dtype)
    for _ in range(2):
        sync.send(weights, sent.append, lambda *_: "it said no")

    assert [each.merges for each in sent] == [False, True, True]
    assert sum("merged into its weights, as it said no." in message for message in usage_warnings()) == words


@pytest.mark.usefixtures("vllm_policy")
def test_what_vllm_cannot_adapt_is_known_before_it_starts(tiny):
    def obstacle(architecture="llama", rank=8, saved="q_proj", device=GPU, dtype=torch.bfloat16):
        return lora_obstacle(Adapter(rank, {"q_proj": saved}), ModelSource(tiny(architecture)), device, dtype)

    assert obstacle() is None and obstacle(device=CPU, dtype=torch.float32) is None
    assert obstacle("gpt2") == "it has no LoRA for GPT2LMHeadModel"
    assert "half precision" in obstacle(dtype=torch.float32)
    assert obstacle("qwen3_moe") is None and "needs a GPU" in obstacle("qwen3_moe", device=CPU)
    assert "max_lora_rank is 512" in obstacle(rank=513) and "another layout" in obstacle(saved=None)


def test_a_server_says_whether_it_takes_adapters():
    def obstacle(config, updating=True):
        info = {"vllm_config": {"lora_config": config}, "vllm_env": {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": updating}}
        return server_obstacle(Adapter(8, {"a.q_proj": "a.q_proj"}), "URL", info)

    fit = {"max_lora_rank": 8, "target_modules": None}
    assert obstacle(fit) is None and obstacle(fit | {"target_modules": ["q_proj"]}) is None
    assert "--enable-lora" in obstacle(None) and "UPDATING=1" in obstacle(fit, updating=False)
    assert "lack q_proj" in obstacle(fit | {"target_modules": ["o_proj"]})


def test_vllm_in_process_takes_each_version_of_the_adapter_and_merges_what_it_would_ignore(vllm_policy):
    model = adapted(vllm_policy, targets=("q_proj", "down_proj"))
    engine = started(VLLMEngine(), vllm_policy, model)
    reload, reloads = engine._reload, []
    engine._reload = lambda weights: (reloads.append(weights.merges), reload(weights))
    engine.llm.wake_up, engine._count_unmapped = lambda tags: None, lambda: None

    def agrees():
        engine.load_weights(ModelWeights(model))
        assert_logprobs_match(engine, model)

    try:
        assert_logprobs_match(engine, model)
        first = Path(engine._loaded.request.path)
        update(model)
        agrees()
        assert reloads == [] and not first.exists()

        engine.llm.apply_model(lose_weights)
        engine.holds_weights = False  # as after a sleep
        agrees()
        assert reloads == [False]

        for model in (adapted(vllm_policy), adapted(vllm_policy, rank=9)):  # later runs, on the engine as it is
            started(engine, vllm_policy, model)
            assert_logprobs_match(engine, model)
        assert reloads == [False, False, True, True] and "max_lora_rank is 8" in engine._sync.obstacle
    finally:
        engine.close()


@torch.inference_mode()
def lose_weights(model):
    for parameter in model.parameters():
        parameter.zero_()


def test_a_server_gets_the_base_once_and_keeps_no_adapter_after_the_run(vllm_policy, server, tmp_path):
    model = adapted(vllm_policy)
    model.model.norm.weight.mul_(1.5)  # not what the server was started on
    engine = VLLMServerEngine([server.url] * 2, api_key_env=KEY_VARIABLE, weights_dir=str(tmp_path))
    started(engine, vllm_policy, model).transfer.send = None
    assert_logprobs_match(engine, model)
    engine.load_weights(ModelWeights(update(model)))
    assert_logprobs_match(engine, model)

    client = VLLMServerEngine(server.url, api_key_env=KEY_VARIABLE).servers[0]
    assert len(client.get("/v1/models")["data"]) == 2 and len(list(tmp_path.iterdir())) == 1
    engine.close()
    assert len(client.get("/v1/models")["data"]) == 1 and not list(tmp_path.iterdir())


@pytest.mark.parametrize(("rank", "obstacle"), [(9, "max_lora_rank is 8"), (2, "it did not load")])
def test_a_server_that_cannot_take_the_adapter_gets_it_merged(vllm_policy, server, monkeypatch, rank, obstacle):
    monkeypatch.setattr(server_lora, "write_adapter", lambda *_: None)  # as if its folder were on another machine
    model = adapted(vllm_policy, rank)
    engine = started(VLLMServerEngine(server.url, api_key_env=KEY_VARIABLE), vllm_policy, model)

    assert obstacle in engine._sync.obstacle
    assert_logprobs_match(engine, model)
    engine.close()
