"""A vision-language model's own processor, which turns images into placeholder tokens and pixels."""

import inspect
import math
from collections import OrderedDict
from collections.abc import Callable, Container, Hashable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from threading import Lock
from typing import Any, cast

import torch
from PIL import Image
from torch import Tensor
from torch.utils._pytree import tree_leaves
from transformers import PROCESSOR_MAPPING, AutoProcessor
from transformers.utils import is_torchvision_available

from lit_rlhf.errors import UsageError, first_line, suggest, warn, warn_idle
from lit_rlhf.host import ImageHost, ModelSource
from lit_rlhf.images import IMAGE_MARK, ImageFile, MultimodalIds
from lit_rlhf.models.adapter_source import holder_of, optional_file
from lit_rlhf.models.loading import explained, load_config, takes_images

CACHE_BYTES = 2 * 2**30  # of the host's memory, on each rank
EXACT_SIZES = 8  # of images, after which their tokens are estimated from a larger size
_SIZE_STEP = 2**0.25
_NAME_THE_COLUMN = "If its images are in another column than `images` or `image`, name that with data.image_column."


class Processor:
    """One for a run, shared by its data, networks and engine. It loads nothing until it meets an image."""

    def __init__(self, source: ModelSource, args: Mapping[str, Any] | None = None) -> None:
        self.source, self.args = ModelSource(source.name, source.trust_remote_code), dict(args or {})
        self.cache = HostCache(CACHE_BYTES)
        self.fast_paths: dict[str, str] = {}  # by model, what its probe found
        self.most_images = 0  # in any row that was read
        self._lengths: dict[tuple[int, int], int] = {}
        self._has_warned = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Processor, (self.source, self.args), {"most_images": self.most_images}

    def record_images(self, images: Sequence[ImageFile]) -> None:
        """For each row with images, as it is read."""
        if not self.most_images and not takes_images(config := load_config(self.source)):
            raise UsageError(
                f"{images[0].origin} has an image, but {self.source.name} is a {config.model_type} model, which reads "
                "only text. Choose a vision-language model, or set data.image_column to false."
            )
        self.most_images = max(self.most_images, len(images))

    def attach_to(self, host: Any, column: str | bool | None) -> bool:
        """Once all rows are read, tell the module if any had images. Returns whether one did."""
        if not self.most_images:
            if isinstance(column, str):
                raise UsageError(f"data.image_column is {column!r}, but no row has an image in such a column.")
            warn_idle("without images", processor_args=self.args or None)
            return False
        if not isinstance(host, ImageHost):
            raise UsageError(f"The data has images, which {type(host).__name__} does not take.")
        host.take_processor(self)
        return True

    @cached_property
    def hf_processor(self) -> Any:
        source, config = self.source, load_config(self.source)
        holder = holder_of(source, "processor_config.json")
        holder = (
            holder if optional_file(holder, "processor_config.json") else holder_of(source, "preprocessor_config.json")
        )
        with explained(source):
            kind = PROCESSOR_MAPPING.get(type(config), None)
            needs_no_video = kind and not is_torchvision_available() and _has_optional_video(kind)
            loader = _without_video(kind) if needs_no_video else AutoProcessor
            own = loader.from_pretrained(holder.name, trust_remote_code=source.trust_remote_code, **self.args)
        if not (hasattr(own, "image_processor") and getattr(own, "image_token", None)):
            raise UsageError(f"{source.name} has no processor that puts images into a text.")
        known = {*_call_options(own), *vars(own), *vars(own.image_processor)}
        if unknown := sorted(self.args.keys() - known):
            raise UsageError(
                f"processor_args: {type(own).__name__} takes no {unknown[0]!r}.{suggest(unknown[0], known)}"
            )
        return own

    @property
    def image_token(self) -> str:
        """What a chat template writes for an image."""
        return str(self.hf_processor.image_token)

    @cached_property
    def placeholder_id(self) -> int | None:
        """The token whose embedding an image's features replace. None for a model that reads only text."""
        config = load_config(self.source)
        return getattr(config, "image_token_id", None) if takes_images(config) else None

    def check_text_row(self, ids: Container[int], marks: int, origin: str) -> None:
        """For a row without images, which should ask for none."""
        if self.placeholder_id is None:
            return
        if self.placeholder_id in ids:
            raise UsageError(f"{origin} has the model's placeholder for an image, but no image. {_NAME_THE_COLUMN}")
        if marks and not self._has_warned:
            self._has_warned = True
            warn(f"{origin} has {IMAGE_MARK} but no image, so the model reads that as text. {_NAME_THE_COLUMN}")

    @cached_property
    def reserved_ids(self) -> tuple[int, ...]:
        """In a response, any of these would be taken for one more image or video."""
        config = load_config(self.source)
        mark, video = (
            self.hf_processor.tokenizer.convert_tokens_to_ids(self.image_token),
            getattr(config, "video_token_id", None),
        )
        ids = {self.placeholder_id, mark, video}
        return tuple(sorted(each for each in ids if each is not None and each < config.get_text_config().vocab_size))

    def __call__(self, text: str, pictures: Sequence[Image.Image], origin: str) -> dict[str, Tensor]:
        """The model's inputs for one sequence."""
        options = self._options | {"add_special_tokens": False, "return_tensors": "pt"}
        try:
            return dict(self.hf_processor(text=[text], images=[list(pictures)], **options))
        except (ValueError, TypeError, RuntimeError, ArithmeticError) as error:
            raise UsageError(f"{origin}: {type(self.hf_processor).__name__} refuses it: {first_line(error)}") from error

    def encode(self, text: str, images: Sequence[ImageFile]) -> MultimodalIds:
        """`text` has an `image_token` for each image."""

        def expand() -> Tensor:
            return self(text, [image.decode() for image in images], images[0].origin)["input_ids"][0]

        ids = self.cache.get((text, *(image.path for image in images)), expand)
        return MultimodalIds(
            ids.tolist(), images, self.hf_processor.tokenizer.encode(text, add_special_tokens=False, verbose=False)
        )

    def pixels(self, images: Sequence[ImageFile]) -> dict[str, Tensor]:
        """The model's inputs that are not by token."""
        inputs = self(self.image_token * len(images), [image.decode() for image in images], images[0].origin)
        return {
            name: value
            for name, value in inputs.items()
            if name not in ("input_ids", "attention_mask", *self.token_types)
        }

    def plain_inputs(self, ids: Tensor, images: Sequence[ImageFile], dtype: torch.dtype) -> dict[str, Tensor]:
        """What the model's plain forward pass takes beside `ids`, on their device."""
        return self.types_of(ids) | placed(self.pixels(images), ids.device, dtype)

    def types_of(self, ids: Tensor) -> dict[str, Tensor]:
        return {name: ids.eq(cast(int, self.placeholder_id)).long() for name in self.token_types}

    @cached_property
    def token_types(self) -> tuple[str, ...]:
        """The names of the inputs that tell the model which tokens are an image's."""
        inputs = self(self.image_token, [Image.new("RGB", (256, 64), "white")], "A blank image")
        return tuple(name for name in inputs if name.endswith("token_type_ids"))

    def most_tokens(self, image: ImageFile) -> int:
        """A bound from its size, since a million images cannot each be processed at the start."""
        size = image.width, image.height
        if size in self._lengths or len(self._lengths) < EXACT_SIZES:
            return self._length(size, image.origin)
        width, height = (math.ceil(_SIZE_STEP ** math.ceil(math.log(side, _SIZE_STEP))) for side in size)
        # Where the number of tiles follows the shape, the larger image may have fewer.
        tokens = max(self._length((width, height), image.origin), self._placeholders(*size))
        return tokens + math.ceil(3 * math.sqrt(tokens))  # rounding can cost the larger one a row and a column

    def save(self, folder: Path) -> None:
        """With `args` applied, so that the result sees images as it did in training."""
        self.hf_processor.image_processor.save_pretrained(folder)
        self.hf_processor.save_pretrained(folder)

    @cached_property
    def _options(self) -> dict[str, Any]:
        return {name: value for name, value in self.args.items() if name in _call_options(self.hf_processor)}

    def _placeholders(self, width: int, height: int) -> int:
        """By the processor's own arithmetic, which leaves out the tokens around them. 0 if it has none."""
        with suppress(AttributeError, TypeError, ValueError, LookupError):
            return self.hf_processor._get_num_multimodal_tokens([(height, width)], **self._options).num_image_tokens[0]
        return 0

    def _length(self, size: tuple[int, int], origin: str) -> int:
        if size not in self._lengths:
            self._lengths[size] = self(self.image_token, [Image.new("RGB", size, "white")], origin)["input_ids"].shape[
                1
            ]
        return self._lengths[size]


class HostCache:
    """Keeps the tensors that were last used, up to a size. An engine's thread may use it beside the trainer's."""

    def __init__(self, most_bytes: int) -> None:
        self._room, self._lock = most_bytes, Lock()
        self._entries: OrderedDict[Hashable, Any] = OrderedDict()

    def get(self, key: Hashable, make: Callable[[], Any]) -> Any:
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
        value = make()
        with self._lock:
            self._room -= 0 if key in self._entries else _bytes(value)
            self._entries[key] = value
            while self._room < 0:
                self._room += _bytes(self._entries.popitem(last=False)[1])
        return value


def placed(pixels: Mapping[str, Tensor], device: torch.device, dtype: torch.dtype) -> dict[str, Tensor]:
    return {name: each.to(device, dtype if each.is_floating_point() else None) for name, each in pixels.items()}


def _bytes(value: Any) -> int:
    return sum(leaf.nbytes for leaf in tree_leaves(value) if torch.is_tensor(leaf))


def _call_options(processor: Any) -> Mapping[str, Any]:
    return getattr(processor.image_processor.valid_kwargs, "__annotations__", {})


def _has_optional_video(kind: Any) -> bool:
    parameter = inspect.signature(kind.__init__).parameters.get("video_processor")
    return parameter is not None and parameter.default is None


def _without_video(kind: Any) -> Any:
    """A video processor needs torchvision, and images do not."""
    parts = [name for name in kind.get_attributes() if name != "video_processor"]
    return type(kind.__name__, (kind,), {"get_attributes": classmethod(lambda _: parts), "__module__": kind.__module__})
