"""Tiny models built on the spot, and a short way to train them."""

import csv
import json
import socket
from pathlib import Path

import torch
from lightning.pytorch import Callback, seed_everything
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from torch.distributed.tensor import DTensor, distribute_tensor
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from lit_rlhf import RLHFModule, RLHFTrainer, RolloutDataModule
from lit_rlhf.models.packing import Packing
from lit_rlhf.parallel.fsdp import whole

ROOT = Path(__file__).parents[1]
WORDS = ["<s>", "<unk>", "</s>", *"abcdefghijklm"]
EOS = WORDS.index("</s>")
PROMPTS = str(ROOT / "tests/data/prompts.jsonl")
CHAT_TEMPLATE = "<s> {% for m in messages %}{{ m.content }} {% endfor %}{% if add_generation_prompt %}m{% endif %}"

_DECODER = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "max_position_embeddings": 64,
}
ARCHITECTURES = {
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 2, "n_positions": 64, "resid_pdrop": 0.5, "attn_pdrop": 0.5},
    "llama": _DECODER | {"attention_dropout": 0.5},
    "gpt_neox": {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2},
    "qwen2": _DECODER,
    "phi3": _DECODER,
    "qwen3": _DECODER | {"max_position_embeddings": 128, "tie_word_embeddings": True},
    "mistral": _DECODER | {"sliding_window": 8},
    "gemma2": _DECODER | {"final_logit_softcapping": 1.0, "sliding_window": 32},
    "qwen3_moe": _DECODER | {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 2},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4, "tie_word_embeddings": False},
    "lfm2": _DECODER | {"layer_types": ["conv", "full_attention"]},
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
_LATENT = dict.fromkeys(["kv_lora_rank", "q_lora_rank", "qk_rope_head_dim", "qk_nope_head_dim", "v_head_dim"], 16)
# Each of these is here for one trait, so the tests that cross all of ARCHITECTURES leave them out.
ODD_ARCHITECTURES = {
    # Attention between recurrent layers.
    "jamba": _DECODER | _EXPERTS | {"attn_layer_period": 2, "attn_layer_offset": 1, "mamba_d_state": 4},
    "qwen3_next": _DECODER
    | _EXPERTS
    | {"layer_types": ["linear_attention", "full_attention"], "shared_expert_intermediate_size": 16}
    | {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2},
    "recurrent_gemma": _DECODER | {"block_types": ["recurrent", "attention"], "logits_soft_cap": 1.0},
    # Attention to the 8 tokens that an indexer picks.
    "deepseek_v32": _DECODER
    | _LATENT
    | {"num_key_value_heads": 2, "index_topk": 8, "index_n_heads": 16, "index_head_dim": 32},
    # Layers with heads of different sizes.
    "gemma4_text": _DECODER
    | {"layer_types": ["sliding_attention", "full_attention"], "global_head_dim": 32}
    | {"vocab_size_per_layer_input": len(WORDS), "hidden_size_per_layer_input": 8},
    # Attention sinks, for which transformers has no SDPA.
    "gpt_oss": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
    # Experts of the MLP's own width.
    "mixtral": _DECODER | {"num_local_experts": 4, "num_experts_per_tok": 2},
    # A dense layer first, a shared expert, and a router that is biased and chooses among groups.
    "deepseek_v3": _DECODER
    | _LATENT
    | {"num_hidden_layers": 3, "num_key_value_heads": 2, "first_k_dense_replace": 1, "moe_intermediate_size": 16}
    | {"n_routed_experts": 8, "n_group": 2, "topk_group": 1, "num_experts_per_tok": 2},
    # A router that samples in train mode.
    "phimoe": _DECODER | {"num_local_experts": 4, "router_jitter_noise": 0.3},
}


def build_tokenizer(words=WORDS, adds_bos=False):
    core = Tokenizer(models.WordLevel({word: index for index, word in enumerate(words)}, unk_token=words[1]))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    if adds_bos:
        core.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", words.index("<s>"))])
    special = {"bos_token": "<s>", "eos_token": "</s>", "pad_token": "</s>"} if "</s>" in words else {}
    return PreTrainedTokenizerFast(tokenizer_object=core, chat_template=CHAT_TEMPLATE, **special)


def build_model(folder, architecture="gpt2", words=WORDS, auto_class=AutoModelForCausalLM, **settings):
    eos = words.index("</s>") if "</s>" in words else None
    tokens = {"vocab_size": len(words), "bos_token_id": None, "eos_token_id": eos, "pad_token_id": None}
    options = (ARCHITECTURES | ODD_ARCHITECTURES)[architecture] | tokens | {"initializer_range": 0.1} | settings
    torch.manual_seed(0)
    auto_class.from_config(AutoConfig.for_model(architecture, **options)).save_pretrained(folder)
    build_tokenizer(words).save_pretrained(folder)
    return str(folder)


def write_jsonl(path, rows):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(row if isinstance(row, dict) else {"prompt": row}) + "\n" for row in rows))
    return str(path)


def read_jsonl(path):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def share_of_a(response):
    """The toy task: say "a"."""
    return response.split().count("a") / 6


def variety(response):
    """Unlike `share_of_a`, it is seldom equal for a whole batch."""
    return len(set(response)) / 6


class Run:
    """One call of `fit` on the toy task. Options go to the module, the data or the trainer."""

    def __init__(self, folder, policy, model=(), data=(), callbacks=(), ckpt_path=None, seed=0, **trainer):
        self.folder = Path(folder)
        seed_everything(seed, verbose=False)
        data = {"rewards": [share_of_a], "prompts_per_iteration": 4, "max_new_tokens": 6} | dict(data)
        data.setdefault("train_files", PROMPTS)
        self.module = RLHFModule(policy, **{"actor_lr": 1e-3} | dict(model))
        self.data = RolloutDataModule(**data)
        options = {"max_steps": 2, "accelerator": "cpu", "enable_progress_bar": False} | trainer
        self.trainer = RLHFTrainer(self.folder, callbacks=list(callbacks), **options)
        self.trainer.fit(self.module, datamodule=self.data, ckpt_path=ckpt_path)

    def column(self, name):
        return [float(row[name]) for row in read_metrics(self.folder) if row.get(name)]

    def weights(self):
        return {name: whole(tensor) for name, tensor in self.module.state_dict().items()}

    @property
    def events(self):
        return read_jsonl(self.folder / "events.jsonl")


def read_metrics(folder, without_times=False):
    with (Path(folder) / "metrics.csv").open() as file:
        rows = list(csv.DictReader(file))
    return [{k: v for k, v in row.items() if not (without_times and k.startswith("time/"))} for row in rows]


class Gradients(Callback):
    """Records each update's gradient, after moving actor and critic off their start, where much is zero."""

    def __init__(self):
        self.updates, self.rollouts = [], []

    @torch.no_grad()
    def on_train_start(self, trainer, module):
        for name, parameter in module.named_parameters():
            if ".lora_B." in name:
                parameter.add_(0.05)
            elif name.startswith("actor.") and parameter.requires_grad:
                parameter.mul_(1.2)
        if module.critic is not None:
            head = module.critic.head.weight
            ramp = torch.linspace(-0.1, 0.1, head.numel())[None]
            head.copy_(
                distribute_tensor(ramp, head.device_mesh, head.placements) if isinstance(head, DTensor) else ramp
            )

    def on_train_batch_start(self, trainer, module, batch, batch_idx):
        self.rollouts.append(batch)

    def on_before_optimizer_step(self, trainer, module, optimizer):
        named = [(name, p) for name, p in module.named_parameters() if p.grad is not None]
        self.updates.append({name: whole(p.grad).clone() for name, p in named})


class Unpacked(Callback):
    def on_train_start(self, trainer, module):
        for network in filter(None, (module.actor, module.critic, module.reference)):
            network.packing = Packing(longest=0)


class CrashError(Exception):
    pass


class CrashAt(Callback):
    def __init__(self, step):
        self.step = step

    def on_before_optimizer_step(self, trainer, module, optimizer):
        if trainer.global_step + 1 == self.step:
            raise CrashError


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]
