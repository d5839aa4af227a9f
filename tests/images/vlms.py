"""Tiny random vision-language models with their real processors, rows with images, and transformers' plain pass."""

import json
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

from lit_rlhf.host import ModelSource
from lit_rlhf.models.processor import Processor

TEMPLATE = (
    "{% for m in messages %}<|open|>{{ m.role }}\n{% for part in m.content %}"
    "{{ 'IMAGE' if part.type == 'image' else part.text }}{% endfor %}<|shut|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|open|>assistant\n{% endif %}"
)
_TEXT = {"hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 2, "head_dim": 32, "initializer_range": 0.1}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
_SIGLIP = {"hidden_size": 32, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 32, "patch_size": 8}
_QWEN_TOWER = {"depth": 2, "hidden_size": 32, "intermediate_size": 16, "num_heads": 1, "out_hidden_size": 64}
_QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 6, 6]}}
_QWEN_TOKENS = {"image_token": "<|image_pad|>", "video_token": "<|video_pad|>"}
_QWEN_TOKENS |= {"vision_start_token": "<|vision_start|>", "vision_end_token": "<|vision_end|>"}
_QWEN = {
    "tokens": _QWEN_TOKENS,
    "mark": "<|vision_start|><|image_pad|><|vision_end|>",
    "images": {"image_processor_type": "Qwen2VLImageProcessor", "patch_size": 4, "min_pixels": 64, "max_pixels": 1600},
}
FAMILIES = {
    "idefics3": {  # SmolVLM
        "tokens": {"image_token": "<image>", "fake_image_token": "<fake_token_around_image>"},
        "more": ["<global-img>", "<end_of_utterance>", *(f"<row_{r}_col_{c}>" for r in (1, 2) for c in (1, 2))],
        "mark": "<image>",
        "config": {"text_config": _TEXT | {"model_type": "llama"}, "vision_config": _SIGLIP, "scale_factor": 2},
        "images": {"image_processor_type": "Idefics3ImageProcessor", "size": {"longest_edge": 64}}
        | {"max_image_size": {"longest_edge": 32}},
        "processor": {"processor_class": "Idefics3Processor", "image_seq_len": 4},
    },
    "gemma3": {
        "tokens": {"image_token": "<image_soft_token>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
        "mark": "<start_of_image>",
        "config": {
            "text_config": _TEXT | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]}
        }
        | {"vision_config": _SIGLIP | {"vision_use_head": False}, "mm_tokens_per_image": 4},
        "images": {"image_processor_type": "Gemma3ImageProcessor", "size": {"height": 32, "width": 32}},
        "processor": {"processor_class": "Gemma3Processor", "image_seq_length": 4},
    },
    "qwen2_5_vl": _QWEN
    | {
        "config": {"text_config": _TEXT | _MROPE, "vision_config": _QWEN_TOWER | {"fullatt_block_indexes": [1]}},
        "processor": {"processor_class": "Qwen2_5_VLProcessor"},
    },
    "qwen3_vl": _QWEN
    | {
        "config": {"text_config": _TEXT | _MROPE, "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]}},
        "processor": {"processor_class": "Qwen3VLProcessor"},
    },
    "qwen3_vl_moe": _QWEN
    | {
        "config": {
            "text_config": _TEXT | _MROPE | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
            "vision_config": _QWEN_TOWER | {"deepstack_visual_indexes": [0]},
        },
        "processor": {"processor_class": "Qwen3VLProcessor"},
    },
    "qwen3_5": _QWEN  # it has a class for its text half, and linear attention
    | {
        "config": {
            "text_config": _TEXT
            | {"rope_parameters": _MROPE["rope_parameters"] | {"partial_rotary_factor": 1.0}}
            | {"layer_types": ["linear_attention", "full_attention"], "linear_key_head_dim": 8}
            | {"linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
            "vision_config": _QWEN_TOWER,
        },
        "processor": {"processor_class": "Qwen3VLProcessor"},
    },
}


def build_vlm(folder, kind, **settings):
    family, folder = FAMILIES[kind], Path(folder)
    # Gemma's processor adds line breaks, which then join those of the template.
    words = {word: at for at, word in enumerate([*sorted(pre_tokenizers.ByteLevel.alphabet()), "ĊĊ", "ĊĊĊ", "ĊĊĊĊ"])}
    core = Tokenizer(models.BPE(words, [("Ċ", "Ċ"), ("ĊĊ", "ĊĊ"), ("ĊĊ", "Ċ")]))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(False, use_regex=False), decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|shut|>", pad_token="<pad>", extra_special_tokens=family["tokens"]
    )
    tokenizer.add_tokens(["<|open|>", *family.get("more", ())], special_tokens=True)
    tokenizer.save_pretrained(folder)
    (folder / "chat_template.json").write_text(json.dumps({"chat_template": TEMPLATE.replace("IMAGE", family["mark"])}))
    (folder / "preprocessor_config.json").write_text(json.dumps(family["images"]))
    (folder / "processor_config.json").write_text(json.dumps(family["processor"]))

    ids = {f"{name}_id": tokenizer.convert_tokens_to_ids(token) for name, token in family["tokens"].items()}
    ends = {"bos_token_id": None, "eos_token_id": tokenizer.eos_token_id, "pad_token_id": tokenizer.pad_token_id}
    text = family["config"]["text_config"] | ends | settings | {"vocab_size": len(tokenizer)}
    config = AutoConfig.for_model(kind, **family["config"] | {"text_config": text, "initializer_range": 0.1})
    for name, token in (ids | {"pad_token_id": tokenizer.pad_token_id}).items():
        setattr(config, name, token)
    torch.manual_seed(0)
    model = AutoModelForImageTextToText.from_config(config)
    for weight in model.parameters():
        if weight.dim() > 1 and not weight.any():  # Gemma's projector starts at 0, which would hide the image
            torch.nn.init.normal_(weight, std=0.1)
    model.save_pretrained(folder)
    return str(folder)


def draw(path, size=(40, 24), seed=0):
    noise = np.random.default_rng(seed).integers(0, 256, (3, 3, 3), dtype=np.uint8)
    Image.fromarray(noise).resize(size).save(path)
    return str(path)


def mixed_rows(folder):
    """With one image, none, two, and the same words as the first about another image of its size."""
    sizes = [(40, 24), (24, 48), (32, 32), (40, 24)]
    a, b, c, d = (draw(Path(folder, f"{seed}.png"), size, seed) for seed, size in enumerate(sizes))
    texts = {"What?": [[a]], "No picture.": [[]], "Is <image> like <image>?": [[b, c]]}
    rows = [(text, images) for text, (images,) in texts.items()] + [("What?", [d])]
    return [{"prompt": [{"role": "user", "content": text}], "images": images} for text, images in rows]


class Plain:
    """transformers' own way, on one sequence at a time."""

    def __init__(self, folder, **args):
        self.model = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
        self.processor = Processor(ModelSource(str(folder)), args).hf_processor
        assert isinstance(self.processor, transformers.ProcessorMixin)

    def inputs(self, messages, paths):
        chat = [{"role": each["role"], "content": _parts(each["content"])} for each in messages]
        text = self.processor.apply_chat_template(chat, add_generation_prompt=True)
        images = [[Image.open(path).convert("RGB") for path in paths]] if paths else None
        return dict(self.processor(text=[text], images=images, return_tensors="pt"))

    def logprobs(self, messages, paths, response):
        inputs, tail = self.inputs(messages, paths), torch.tensor([response])
        for name in inputs.keys() & {"input_ids", "attention_mask", "token_type_ids", "mm_token_type_ids"}:
            more = {"input_ids": tail, "attention_mask": torch.ones_like(tail)}.get(name, torch.zeros_like(tail))
            inputs[name] = torch.cat([inputs[name], more], dim=1)
        logits = self.model(**inputs).logits[0, -len(response) - 1 : -1]
        return logits.log_softmax(-1).gather(-1, tail.T)[:, 0]

    def gradients(self, loss):
        self.model.zero_grad()
        loss.backward()
        return {f"actor.lm.{name}": p.grad for name, p in self.model.named_parameters() if p.grad is not None}


def _parts(text):
    first, *others = ({"type": "text", "text": each} for each in text.split("<image>"))
    return [first, *(part for each in others for part in ({"type": "image"}, each))]


def gap(actual, expected):
    """Between two sets of gradients, as a share of their norm."""
    names = actual.keys() & expected.keys()
    assert not any(actual[name].any() for name in actual.keys() - names)
    difference = torch.cat([(actual[name] - expected[name]).flatten() for name in names])
    return float(difference.norm() / torch.cat([expected[name].flatten() for name in names]).norm())
