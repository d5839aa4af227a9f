"""Builds models with random weights from their configs, with a tokenizer and prompts to match."""

import json
import random
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from benchmarks.gpu.bench import Bench, say

SPECIAL = ["<s>", "<unk>", "</s>"]
TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}{% if add_generation_prompt %}<s>{% endif %}"


def shape(layers: int, width: int, mlp: int, heads: int, vocabulary: int) -> dict[str, Any]:
    sizes = {"num_hidden_layers": layers, "hidden_size": width, "intermediate_size": mlp, "vocab_size": vocabulary}
    return sizes | {"num_attention_heads": heads, "num_key_value_heads": 2, "tie_word_embeddings": True}


def vocabulary(bench: Bench, name: str) -> int:
    return int(AutoConfig.from_pretrained(bench.model(name)).vocab_size)


def build(bench: Bench) -> None:
    small = bench.size(shape(4, 1024, 4096, 8, 32768), shape(2, 256, 1024, 4, 1024))
    configs = {
        "small": ("llama", small),
        "windowed": ("mistral", small | {"sliding_window": bench.size(300, 20)}),
        "large": ("llama", bench.size(shape(28, 1536, 8960, 12, 151936), small)),  # the sizes of Qwen2.5-1.5B
    }
    for name, (architecture, sizes) in configs.items():
        tokens = {"bos_token_id": 0, "eos_token_id": 2, "pad_token_id": 2, "max_position_embeddings": 32768}
        torch.manual_seed(0)
        with bench.device:
            model = AutoModelForCausalLM.from_config(AutoConfig.for_model(architecture, **sizes, **tokens))
        model.to(torch.bfloat16).save_pretrained(bench.model(name))
        _tokenizer(sizes["vocab_size"]).save_pretrained(bench.model(name))
        say(f"{name}: {architecture}, {model.num_parameters() / 1e6:.0f}M parameters")

    stream = random.Random(0)
    questions = [" ".join(f"w{stream.randrange(1000)}" for _ in range(bench.size(200, 20))) for _ in range(256)]
    bench.questions.write_text("".join(json.dumps({"question": question}) + "\n" for question in questions))
    if bench.on_gpu:
        say(torch.cuda.get_device_name(bench.device))


def _tokenizer(size: int) -> PreTrainedTokenizerFast:
    words = [*SPECIAL, *(f"w{number}" for number in range(size - len(SPECIAL)))]
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token="<unk>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=TEMPLATE, **special)
