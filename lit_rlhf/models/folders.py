"""Writes a model as a folder that plain transformers loads."""

import copy
import json
import tempfile
from contextlib import suppress
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers import GenerationConfig, PreTrainedModel
from transformers.dynamic_module_utils import custom_object_save

from lit_rlhf.errors import UsageError, warn
from lit_rlhf.host import ModelSource, NamedWeights, TextFormat
from lit_rlhf.models.adapter_source import base_of, holder_of, optional_file
from lit_rlhf.models.loading import load_config, load_tokenizer
from lit_rlhf.models.unloaded import UnloadedTensors
from lit_rlhf.models.weights import ModelWeights, cast, read_on_rank_zero
from lit_rlhf.parallel.storage import explained

# Rank 0 holds one file's tensors at a time: an eighth of the model, within these bounds.
FILES, FILE_BYTES = 8, (2**26, 2**32)
PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
)

Files = dict[str, bytes]


def describe(model: PreTrainedModel, source: ModelSource, text_format: TextFormat | None = None) -> Files:
    """All of the model's folder but its weights."""
    config = whole = load_config(source)  # the model's own, with the dropout that training switched off
    if type(config) is not type(model.config):  # the text half of a multimodal model
        config = config.get_text_config()
    config.dtype, config.architectures = torch.float32, [type(model).__name__]
    tokenizer = copy.deepcopy(text_format.tokenizer) if text_format else load_tokenizer(source)
    if type(model).__name__.endswith("ForSequenceClassification"):
        config.num_labels, tokenizer.pad_token = 1, tokenizer.pad_token or tokenizer.eos_token
        config.get_text_config().pad_token_id = tokenizer.pad_token_id
        if text_format and text_format.end_of_turn is None:  # it has read plain text only, and is to be given that
            tokenizer.chat_template = tokenizer.init_kwargs["chat_template"] = None
    with explained("Cannot write a temporary folder"), tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        if model.is_remote_code():
            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        for each in PROCESSOR_FILES if "vision_config" in vars(whole) or "audio_config" in vars(whole) else ():
            if file := optional_file(holder_of(source, each), each):
                (folder / each).write_bytes(file.read_bytes())
        if source.processor is not None and source.processor.args:
            source.processor.save(folder)
        tokenizer.save_pretrained(folder)  # with the chat template, which a processor reads from there too
        # Not `save_pretrained`, which refuses settings that load, such as a temperature without do_sample.
        if isinstance(generation := getattr(model, "generation_config", None), GenerationConfig):
            _stopping_at(text_format.end_of_turn if text_format else None, generation).to_json_file(
                folder / "generation_config.json"
            )
        return {file.relative_to(folder).as_posix(): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def _stopping_at(token: int | None, generation: GenerationConfig) -> GenerationConfig:
    """A base model's template may close a turn with a token that its config does not stop at."""
    declared = generation.eos_token_id
    stops = [] if declared is None else declared if isinstance(declared, list) else [declared]
    if token is not None and token not in stops:
        generation = copy.deepcopy(generation)
        generation.eos_token_id = [*stops, token]
    return generation


def write_files(files: Files, folder: Path) -> None:
    for name, content in files.items():
        if not (folder / name).resolve().is_relative_to(folder.resolve()):  # the names may be a checkpoint's
            raise UsageError(f"The model's file {name!r} would lie outside its folder.")
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)


def write_model(
    model: PreTrainedModel,
    files: Files,
    folder: Path,
    dtype: torch.dtype = torch.float32,
    source: ModelSource | None = None,
) -> None:
    """Every rank must call this. None of them holds the whole model for it. `source` gives what was not trained."""

    def write(stream: NamedWeights) -> None:
        unloaded, config = UnloadedTensors(_base_name(source) if source else None), json.loads(files["config.json"])
        with explained(f"Cannot write {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            whole = unloaded.completed(stream, model.all_tied_weights_keys, dtype)
            write_tensors(whole, folder, sum(p.numel() for p in model.parameters()) * dtype.itemsize)
            original = json.loads((unloaded.folder / "config.json").read_bytes()) if unloaded.is_matched else config
            if "text_config" not in config and "text_config" in original:
                config = original
            elif "text_config" not in config and files.keys() & PROCESSOR_FILES:
                warn(f"{folder} gets only the text model, as the weights that it began from are not at hand.")
            config["dtype"] = str(dtype).removeprefix("torch.")
            write_files(files | {"config.json": json.dumps(config, indent=2).encode()}, folder)

    read_on_rank_zero(cast(ModelWeights(model), dtype), write)


def _base_name(source: ModelSource) -> str | None:
    with suppress(UsageError):
        return base_of(source).name if Path(source.name).is_dir() else source.name
    return None


def write_tensors(stream: NamedWeights, folder: Path, expected_bytes: int = 0) -> None:
    """As safetensors files, with an index if there are several."""
    limit = min(max(expected_bytes // FILES, FILE_BYTES[0]), FILE_BYTES[1])
    contents: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        save_file(held, folder / f"{len(contents)}.part", metadata={"format": "pt"})
        contents.append(list(held))
        held.clear()

    for name, tensor in stream:
        if sum(other.nbytes for other in held.values()) >= limit:
            flush()
        # A view of a fused weight shares memory with its neighbours, which safetensors refuses.
        is_view = tensor.untyped_storage().nbytes() > tensor.nbytes
        held[name] = tensor.to("cpu", copy=is_view).contiguous()
        total += tensor.nbytes
    flush()

    file_of: dict[str, str] = {}
    for number, names in enumerate(contents):
        file = f"model-{number + 1:05d}-of-{len(contents):05d}.safetensors" if contents[1:] else "model.safetensors"
        (folder / f"{number}.part").rename(folder / file)
        file_of |= dict.fromkeys(names, file)
    if contents[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": file_of}
        (folder / "model.safetensors.index.json").write_text(json.dumps(index, indent=2))
