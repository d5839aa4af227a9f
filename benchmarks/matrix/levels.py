"""The features that every task has, and the tiny models."""

from pathlib import Path
from typing import Any

import yaml

from benchmarks.matrix.pairs import Case
from tests.images.vlms import build_vlm, mixed_rows
from tests.tiny import CHAT_TEMPLATE, ROOT, build_model, write_jsonl

# An episode needs a template that opens a past turn as it opens the next.
_TEMPLATE = CHAT_TEMPLATE.replace("{{ m.content }}", "{{ 'm ' if m.role == 'assistant' }}{{ m.content }}")


def instance(name: str, **arguments: Any) -> dict[str, Any]:
    return {"class_path": name, "init_args": arguments}


def at(step: int) -> list[dict[str, Any]]:
    return [instance("Above", metric="step", limit=step - 0.5, cooldown=99)]


def two_ranks(**layout: Any) -> dict[str, Any]:
    return {"trainer": {"devices": 2, "strategy": instance("ShardedStrategy", **layout)}}


def callbacks(*stack: dict[str, Any]) -> dict[str, Any]:
    return {"trainer": {"callbacks+": list(stack)}}


def preset(name: str) -> dict[str, Any]:
    return yaml.safe_load((ROOT / f"callbacks/{name}.yaml").read_text())


SHARED_FEATURES: dict[str, dict[str, dict[str, Any]]] = {
    "model": {"dense": {}, "mixture": {}, "images": {}},
    "ranks": {
        "one": {},
        "fsdp": two_ranks(),
        "tensor": two_ranks(tensor_parallel_size=2),
        "sequence": two_ranks(sequence_parallel_size=2),
        "pipeline": two_ranks(pipeline_parallel_size=2),
        "experts": two_ranks(expert_parallel_size=2),
        "offload": two_ranks(cpu_offload=True),
    },
    "weights": {"whole": {}, "lora": {"model": {"lora_rank": 2}}},
    "resume": {"never": {}, "in_place": {}, "resized": {}},
    "precision": {name: {"trainer": {"precision": name}} for name in ("32-true", "bf16-mixed", "bf16-true")},
    "memory": {"ample": {}, "tight": {"model": {"micro_batch_tokens": 24, "gradient_checkpointing": True}}},
}
SHARED_REFUSALS: list[tuple[Case, str]] = [
    ({"precision": "bf16-true"}, "trainer.precision"),
    *(({"ranks": "experts", "model": model}, "expert_parallel_size") for model in ("dense", "images")),
    *(({"ranks": split, "model": "images"}, f"{split}_parallel_size") for split in ("sequence", "pipeline")),
]


def build_policies(folder: Path) -> dict[str, str]:
    """For each level of `model`, one that vLLM can run and two ranks can split. The last has its rows beside it."""
    shape = {"hidden_size": 64, "head_dim": 32, "num_key_value_heads": 2, "max_position_embeddings": 128}
    policies = {
        "dense": build_model(folder / "dense", "llama", num_hidden_layers=2, **shape),
        "mixture": build_model(folder / "mixture", "qwen3_moe", moe_intermediate_size=32, **shape),
        "images": build_vlm(folder / "images", "idefics3", num_key_value_heads=2),
    }
    for name in ("dense", "mixture"):
        (folder / name / "chat_template.jinja").write_text(_TEMPLATE)
    write_jsonl(folder / "images/rows.jsonl", mixed_rows(folder / "images"))
    return policies
