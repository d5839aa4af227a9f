"""Loads configs, tokenizers and weights, and turns the ways that this fails into clear errors."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    GenerationConfig,
    PreTrainedConfig,
    PreTrainedModel,
    PreTrainedTokenizerBase,
)
from transformers.activations import NewGELUActivation
from transformers.core_model_loading import Transpose
from transformers.utils import cached_file

from lit_rlhf.errors import UsageError, first_line
from lit_rlhf.host import ModelSource
from lit_rlhf.models.adapter_source import base_of, holder_of, merged, optional_file
from lit_rlhf.models.norms import fuse_norms
from lit_rlhf.parallel import ranks
from lit_rlhf.parallel.dims import ONE_PROCESS, ParallelDims
from lit_rlhf.parallel.fsdp import local
from lit_rlhf.parallel.sharding import keep_with_root
from lit_rlhf.parallel.staging import stage

_NOISE_OPTION = re.compile("dropout|pdrop|layerdrop|drop_path|jitter")
# This model's router also has a threshold in this option, so it stays, and the router is held in eval mode.
_ROUTER_MODEL, _ROUTER_OPTION = "phimoe", "router_jitter_noise"


def load_config(source: ModelSource) -> PreTrainedConfig:
    with explained(source):
        config = AutoConfig.from_pretrained(base_of(source).name, trust_remote_code=source.trust_remote_code)
    if _needs_eager_attention(config):
        config._attn_implementation = "eager"
    return config


def _needs_eager_attention(config: PreTrainedConfig) -> bool:
    """SDPA drops Gemma 2's cap. Under SDPA's mask, transformers 5.16 lets a sparse layer choose later keys."""
    is_sparse = any("sparse" in kind or "indexed" in kind for kind in layer_types(config))  # each release renames them
    return is_sparse or bool(getattr(config, "attn_logit_softcapping", None))


def load_causal_config(source: ModelSource) -> PreTrainedConfig:
    config = load_config(source)
    # transformers has a causal class for encoders such as BERT too, but their attention looks ahead.
    is_encoder = any(name.endswith("ForMaskedLM") for name in config.architectures or ())
    if is_encoder or config.is_encoder_decoder or not (_has_causal_class(config) or takes_images(config)):
        raise UsageError(f"{source.name} is a {config.model_type} model, not a causal language model.")
    if getattr(config, "quantization_config", None):
        raise UsageError(f"{source.name} is quantised, which is not supported. Use its bfloat16 or float32 release.")
    return config


def _has_causal_class(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or "AutoModelForCausalLM" in getattr(config, "auto_map", {})


def takes_images(config: PreTrainedConfig) -> bool:
    return type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def loads_vision_tower(source: ModelSource, config: PreTrainedConfig) -> bool:
    """In a run without images, a model that has a causal class loads as that, which may be its text half."""
    return takes_images(config) and (source.processor is not None or not _has_causal_class(config))


def model_class(auto_class: Any, source: ModelSource, config: PreTrainedConfig) -> Any:
    is_whole = auto_class is AutoModelForCausalLM and loads_vision_tower(source, config)
    return AutoModelForImageTextToText if is_whole else auto_class


def tower_weights(backbone: PreTrainedModel) -> list[nn.Parameter]:
    """All but the language model's: those of the vision tower and of its projector."""
    of_text = set(map(id, backbone.get_decoder().parameters()))
    return [weight for weight in backbone.parameters() if id(weight) not in of_text]


def _set_tower_apart(model: PreTrainedModel, source: ModelSource) -> PreTrainedModel:
    """It runs once for each image, and ranks have different numbers of those, so it must make no collective."""
    if loads_vision_tower(source, model.config):
        backbone = backbone_of(model)
        keep_with_root(part for part in backbone.children() if part is not backbone.get_decoder())
        for weight in tower_weights(backbone):
            weight.requires_grad_(source.trains_vision_tower)
    return model


def load_tokenizer(source: ModelSource) -> PreTrainedTokenizerBase:
    with explained(source):
        holder = holder_of(source, "tokenizer_config.json")
        tokenizer = AutoTokenizer.from_pretrained(holder.name, trust_remote_code=source.trust_remote_code)
    # Given a folder without its files, transformers builds a tokenizer that knows no word.
    if len(tokenizer) <= len(tokenizer.all_special_ids):
        raise UsageError(f"{source.name} has no tokenizer files. Save the tokenizer beside the model.")
    # Where a vision-language model's processor keeps a template of its own, that one knows of images.
    if file := optional_file(holder, "chat_template.json"):
        with explained(source):
            tokenizer.chat_template = json.loads(file.read_bytes())["chat_template"]
    return tokenizer


def load_skeleton(source: ModelSource, auto_class: Any = AutoModelForCausalLM, config: Any = None) -> PreTrainedModel:
    """The model on the meta device, which takes no memory."""
    config = config or load_config(source)
    with explained(source), torch.device("meta"):
        kind = model_class(auto_class, source, config)
        return _set_tower_apart(kind.from_config(config, trust_remote_code=source.trust_remote_code), source)


def load_model(
    auto_class: Any,
    source: ModelSource,
    dims: ParallelDims = ONE_PROCESS,
    weights: dict[str, Tensor] | None = None,
    adds_score_head: bool = False,
) -> PreTrainedModel:
    """The model in fp32, with every kind of dropout off, so that its log-probs repeat.

    Eval mode would not do: it also switches gradient checkpointing off.
    On several ranks the model is staged, and `weights` stand in for those in the source's files.
    With `adds_score_head`, it gets a head with one output, which starts at 0 unless the source has it.
    """
    config = load_config(source)
    if adds_score_head:
        config.num_labels = 1
    for section in (config, config.get_text_config(), getattr(config, "vision_config", None) or config):
        for option, value in section.to_dict().items():
            is_threshold = (section.model_type, option) == (_ROUTER_MODEL, _ROUTER_OPTION)
            if _NOISE_OPTION.search(option) and isinstance(value, float) and not is_threshold:
                setattr(section, option, 0.0)
    with explained(source):
        name, loader = merged(source).name if weights is None else None, model_class(auto_class, source, config)
    options: dict[str, Any] = {"dtype": torch.float32, "trust_remote_code": source.trust_remote_code}
    # Newer transformers would swap in the hub's kernels at each switch between train and eval, and drop our forwards.
    options["use_kernels"] = False
    is_staged = dims.is_sharded and ranks.world_size() > 1
    if is_staged or weights is not None:
        skeleton = load_skeleton(source, auto_class, config)
        loader, config = _staging(type(skeleton), dims.world_mesh) if is_staged else type(skeleton), skeleton.config
        options["state_dict"] = weights
    with explained(source), _transposing_slices():
        model, report = loader.from_pretrained(name, config=config, output_loading_info=True, **options)
    new = {name for name in report["missing_keys"] if adds_score_head and name.startswith("score.")}
    for weight in map(model.get_parameter, new):
        nn.init.zeros_(weight)
    if missing := sorted(set(report["missing_keys"]) - new):
        raise UsageError(
            f"{source.name} lacks {len(missing)} of a {type(model).__name__}'s weights, such as {missing[0]}, "
            "which would start at random."
        )
    for part in model.modules():
        if isinstance(part, nn.Dropout):
            part.p = 0.0
        elif isinstance(part, PreTrainedModel):
            part.do_not_compile = True  # vLLM may later patch the class to look for this
        elif config.model_type == _ROUTER_MODEL and hasattr(part, _ROUTER_OPTION):
            part.register_forward_pre_hook(_leave_train_mode)
    fuse_activations(_set_tower_apart(model, source))
    if dims.is_sharded and dims.device.type != "cpu":  # the kernel wants weights of its input's type, as FSDP2 gives
        fuse_norms(model)
    # The probes run on the device, as kernels such as fla's take no CPU tensor. Only one that is yet to be sharded
    # stays behind: it may not fit whole.
    return model if dims.is_sharded and not is_staged else model.to(dims.device)


def backbone_of(model: PreTrainedModel) -> PreTrainedModel:
    """The transformer under the head. Llama 4 names it wrongly, so that its `base_model` is the whole model."""
    inner = getattr(model, "model", None)
    return inner if model.base_model is model and isinstance(inner, PreTrainedModel) else model.base_model


def fuse_activations(model: nn.Module) -> None:
    """GPT-2 and its kin spell their GELU out in eight operations, each of which keeps a tensor."""
    for name, part in list(model.named_modules()):
        if type(part) is NewGELUActivation:
            model.set_submodule(name, nn.GELU("tanh"))


def _leave_train_mode(part: nn.Module, _: Any) -> None:
    part.training = False


def _staging(kind: type[PreTrainedModel], mesh: DeviceMesh) -> Any:
    """A stand-in for `kind`, whose `from_pretrained` builds a `kind` that is staged before its weights are read."""

    def build(_: type, *args: Any, **kwargs: Any) -> PreTrainedModel:
        skeleton = kind(*args, **kwargs)
        stage(skeleton, mesh)
        return skeleton

    return type(kind.__name__, (kind,), {"__new__": build, "__module__": kind.__module__})


@contextmanager
def _transposing_slices() -> Iterator[None]:
    """transformers transposes some experts if their shape is not the model's, which a rank's slice never is."""
    convert = Transpose.convert

    def by_slice(*args: Any, model: Any = None, **kwargs: Any) -> Any:
        slices = SimpleNamespace(get_parameter=lambda name: local(model.get_parameter(name)))
        return convert(*args, model=slices, **kwargs)

    Transpose.convert = by_slice
    try:
        yield
    finally:
        Transpose.convert = convert


def find_file(source: ModelSource, name: str) -> str:
    return cached_file(source.name, name)


def stop_token_ids(source: ModelSource, tokenizer: PreTrainedTokenizerBase) -> frozenset[int]:
    """Every id that ends a response. A chat model often has more than its tokenizer knows of."""
    try:
        declared = GenerationConfig.from_pretrained(holder_of(source, "generation_config.json").name).eos_token_id
    except OSError:
        declared = getattr(load_config(source).get_text_config(), "eos_token_id", None)
    candidates = [tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])]
    return frozenset(token for token in candidates if token is not None)


def pad_token_id(tokenizer: PreTrainedTokenizerBase) -> int:
    """For a reward model, as TRL chooses it."""
    return tokenizer.eos_token_id if tokenizer.pad_token_id is None else tokenizer.pad_token_id


def layer_configs(config: PreTrainedConfig) -> list[PreTrainedConfig]:
    """One for each layer where they differ, as in Gemma 4, whose own config then refuses to answer. Else just it."""
    return list(config.per_layer_config) if getattr(config, "is_heterogeneous", False) else [config]


def layer_types(config: PreTrainedConfig) -> set[str]:
    return set(getattr(config.get_text_config(), "layer_types", None) or ())


def context_length(config: PreTrainedConfig) -> int | None:
    limits = (getattr(config.get_text_config(), name, None) for name in ("max_position_embeddings", "max_seq_len"))
    return next((limit for limit in limits if limit and limit > 0), None)


@contextmanager
def explained(source: ModelSource) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # the hub, safetensors and transformers share no base class
        where = "" if Path(source.name).is_dir() else ", which is not a local folder"
        needs_trust = "trust_remote_code" in str(error) and not source.trust_remote_code
        hint = " If you trust its code, set trust_remote_code." if needs_trust else ""
        raise UsageError(f"Cannot load the model {source.name!r}{where}: {first_line(error)}{hint}") from error
