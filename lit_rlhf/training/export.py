"""A checkpoint's policy or critic as a Hugging Face folder, checked against the checkpoint."""

import json
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import AutoModel, AutoModelForCausalLM, AutoModelForSequenceClassification, PreTrainedModel

from lit_rlhf.errors import UsageError
from lit_rlhf.host import ModelSource
from lit_rlhf.models.actor import Actor
from lit_rlhf.models.adapter_source import base_of
from lit_rlhf.models.critic import EXPORTED_KEY, HEAD_FILE, Critic
from lit_rlhf.models.folders import Files, write_files, write_model
from lit_rlhf.models.loading import load_model, load_skeleton
from lit_rlhf.models.reward_model import RewardModel
from lit_rlhf.parallel.checkpoints import read_state_file, read_trainer_state
from lit_rlhf.parallel.storage import explained, read_tensors, whole_folder
from lit_rlhf.parallel.untrusted import TensorReader
from lit_rlhf.training.lineage import Lineage

TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 5e-2, torch.float16: 1e-2}  # of the outputs' norm
PROBE_TOKENS = 16
_PREFIXES = {"actor": "actor.lm.", "critic": "critic.backbone.", "reward_model": "reward_model.lm."}
_AUTO_CLASSES = {"actor": AutoModelForCausalLM, "critic": AutoModel, "reward_model": AutoModelForSequenceClassification}
_NETWORKS: dict[str, Any] = {"actor": Actor, "critic": Critic, "reward_model": RewardModel}
_LIGHTNINGS_STATE_FILE = "meta.pt"


class Export:
    """Runs in one process, which holds the whole model.

    Args:
        checkpoint: One of ours, or a file or folder that a plain Lightning Trainer wrote.
        role: `critic`, or `actor` for the run's result, which may be a reward model.
        base: For LoRA, where the model that the run began from lies now.
    """

    def __init__(self, checkpoint: Path, role: str, base: str | None = None, trust_remote_code: bool = False) -> None:
        self.checkpoint, self.trust_remote_code = checkpoint, trust_remote_code
        if checkpoint.is_file():
            self.state = read_state_file(checkpoint)
        elif (checkpoint / _LIGHTNINGS_STATE_FILE).is_file():
            self.state = read_state_file(checkpoint / _LIGHTNINGS_STATE_FILE)
        else:
            self.state = read_trainer_state(checkpoint)
        self.lineage = Lineage.of(self.state)
        self.role = role = "reward_model" if role == "actor" and "reward_model" in self.lineage.names else role
        self.auto_class = _AUTO_CLASSES[role]
        if role not in self.lineage.names:
            raise UsageError(f"{checkpoint} has no critic, as its algorithm needs none.")
        self.base = self.lineage.as_trained(ModelSource(base or self.lineage.names[role], trust_remote_code))
        self.files: Files = self.state["model_files"][role]
        if checkpoint.is_dir():
            TensorReader(checkpoint).verify()

    def write_merged(self, folder: Path, dtype: torch.dtype = torch.float32) -> float:
        """Returns how far the folder's outputs are from the checkpoint's, as a share of their norm."""
        model, files = self._restore(), self.files
        expected = _outputs(model)
        with whole_folder(folder) as draft:
            if self.role == "critic":
                config = json.loads(files["config.json"]) | {EXPORTED_KEY: True}
                files = files | {"config.json": json.dumps(config).encode()}
                with explained(f"Cannot write {folder}"):
                    save_file(self._tensors("critic.head."), draft / HEAD_FILE)
            write_model(model, files, draft, dtype, self.base if self.role == "actor" else None)
            del model
            written = load_model(self.auto_class, ModelSource(str(draft), self.trust_remote_code))
            return _require_close(_outputs(written), expected, TOLERANCES[dtype])

    def write_adapter(self, folder: Path) -> float:
        """The policy's adapters alone, as peft and vLLM load them."""
        if self.lineage.lora is None or self.role != "actor":
            raise UsageError("Only the policy of a run with model.lora_rank has an adapter to export.")
        if base_of(self.base) != self.base:
            raise UsageError(f"This run began from the adapter {self.base.name}, so export it without --adapter.")
        from peft import PeftModel

        expected = _outputs(self._restore())
        config = self.lineage.lora.peft_config(load_skeleton(self.base))
        config.base_model_name_or_path, config.task_type = self.base.name, "CAUSAL_LM"
        saved = self._tensors(_PREFIXES["actor"]).items()
        tensors = {f"base_model.model.{name.replace('.default.', '.')}": t for name, t in saved if ".lora_" in name}
        with whole_folder(folder) as draft, explained(f"Cannot write {folder}"):
            write_files({name: content for name, content in self.files.items() if name != "config.json"}, draft)
            config.save_pretrained(draft)
            save_file(tensors, draft / "adapter_model.safetensors")
            written = PeftModel.from_pretrained(load_model(AutoModelForCausalLM, self.base), draft)
            return _require_close(_outputs(written), expected, TOLERANCES[torch.float32])

    def _restore(self) -> PreTrainedModel:
        """The model as it was trained, with any adapters unmerged."""
        tensors, lora = self._tensors(_PREFIXES[self.role]), self.lineage.lora
        if lora is None:
            with tempfile.TemporaryDirectory() as folder:
                write_files(self.files, Path(folder))
                model = load_model(self.auto_class, replace(self.base, name=folder), weights=tensors)
            model._weight_conversions = None  # none was used on these names, but the files are to have the usual ones
            return model
        network = _NETWORKS[self.role](self.base, lora=lora)
        if network.fingerprint != self.lineage.fingerprints[self.role]:
            raise UsageError(f"The adapters belong to other weights than {self.base.name}'s. Name those with --base.")
        if lacking := {name for name, p in network.transformer.named_parameters() if p.requires_grad} - tensors.keys():
            raise UsageError(f"{self.checkpoint} lacks the adapter {min(lacking)}.")
        network.transformer.load_state_dict(tensors, strict=False)
        return network.transformer

    def _tensors(self, prefix: str) -> dict[str, Tensor]:
        if self.checkpoint.is_dir():
            return read_tensors(self.checkpoint, prefix if "format_version" in self.state else f"state_dict.{prefix}")
        saved = self.state["state_dict"].items()
        return {name.removeprefix(prefix): tensor for name, tensor in saved if name.startswith(prefix)}


@torch.no_grad()
def _outputs(model: Any) -> Tensor:
    """A policy's or a reward model's logits, or a critic's hidden states."""
    vocabulary = model.config.get_text_config().vocab_size
    ids = torch.randint(vocabulary, (2, PROBE_TOKENS), generator=torch.Generator().manual_seed(0))
    return model.eval()(input_ids=ids, use_cache=False)[0]


def _require_close(actual: Tensor, expected: Tensor, tolerance: float) -> float:
    gap = float((actual - expected).norm() / expected.norm().clamp(min=1e-30))
    if not gap <= tolerance:
        raise UsageError(f"The export's outputs differ from the checkpoint's by {gap:.2g}, so it was not kept.")
    return gap
