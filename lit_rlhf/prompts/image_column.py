"""Finds a row's images, in a column or among the parts of its messages, and leaves a mark in the text for each."""

import base64
import binascii
import hashlib
import io
import os
import re
import uuid
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any

from lit_rlhf.errors import UsageError, warn
from lit_rlhf.images import IMAGE_MARK, ImageFile, as_viewed, opened
from lit_rlhf.prompts.rows import plain_name

IMAGE_COLUMNS = ("images", "image")
Content = str | list[dict[str, Any]]

_IMAGE_PARTS = ("image", "image_url", "input_image")
_SOURCE_KEYS = ("bytes", "image", "image_url", "path", "url", "base64")
_BASE64_STARTS = ("/9j/", "iVBORw0KGg", "R0lGOD", "UklGR")  # of JPEG, PNG, GIF and WebP
_ADDRESS_STARTS = ("http://", "https://", "s3://", "gs://", "hdfs://")
_IMAGE_STARTS = ("data:image/", "file://", "{'bytes':", "[{'bytes':", *_BASE64_STARTS, *_ADDRESS_STARTS)
_IMAGE_NAME = re.compile(
    r"""\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|avif|p[bgp]m|hei[cf]|svg)(\Z|[?"',;\]])""", re.IGNORECASE
)
_VIDEO_COLUMNS = ("videos", "video")
_VIDEO_NAME = re.compile(r"""\.(mp4|m4v|mov|avi|mkv|webm|mpe?g|flv|wmv)(\Z|[?"',;\]])""", re.IGNORECASE)
# Until `place` has run, private characters hold the number of a part that brought its own image.
_MARKS = re.compile(f"{IMAGE_MARK}|\ue001(\\d+)\ue002")


class RowImages:
    """Takes the images out of `row`. `column` names theirs: None for the usual ones, and False for none."""

    def __init__(self, row: dict[str, Any], origin: str, column: str | bool | None = None) -> None:
        self.origin, self.in_parts, self.has_parts = origin, list[Any](), False
        self.column, self.in_column, self.has_column = column, list[Any](), False
        for name, value in list(row.items()):
            if isinstance(value, list) and any(map(_has_image_parts, value)):
                row[name], self.has_parts = list(map(self._with_marks, value)), True
        for name in _image_columns(tuple(row), column):
            cells = [cell for cell in _as_list(row[name]) if not _is_empty(cell)]
            # A column `image` may as well name containers.
            if isinstance(column, str) or any(map(self._is_image, cells)):
                self.in_column = self.in_column or cells  # as in TRL, `images` goes before `image`
                del row[name]
            self.has_column |= name not in row or not cells

    def __bool__(self) -> bool:
        return self.has_column or self.has_parts

    def warn_of_videos(self, row: Mapping[str, Any]) -> None:
        """Not an error, as the column may only name a transcript's source. It names no row, so that it shows once."""
        for name in () if self.column is False else _columns_named(tuple(row), _VIDEO_COLUMNS):
            if any(self._is_video(cell) for cell in _as_list(row[name]) if not _is_empty(cell)):
                warn(f"The column {name!r} holds videos, which the policy will not see: it gets only text and images.")

    def place(self, *contents: Content) -> tuple[list[Content], tuple[ImageFile, ...]]:
        """The same contents with one mark for each image, and the images in that order."""
        found = [mark for content in contents for text in _texts(content) for mark in _MARKS.findall(text)]
        waiting = iter(self.in_column)
        if self.in_column and not found:
            contents = (with_images_first(contents[0], len(self.in_column), self.origin), *contents[1:])
            found = [""] * len(self.in_column)
        is_repeated = all(found) and len(found) == len(self.in_column)  # the parts hold what the column does
        if found.count("") != len(self.in_column) and not is_repeated:
            raise mismatch(self.origin, found.count(""), len(self.in_column))
        sources = [self.in_parts[int(number)] if number else next(waiting) for number in found]
        return list(map(_with_plain_marks, contents)), tuple(map(self._file, sources))

    def unchecked(self) -> tuple[ImageFile, ...]:
        """Those in the column, whether or not their files are there."""
        return tuple(ImageFile(self._location(cell), self.origin) for cell in self.in_column)

    def _with_marks(self, message: Any) -> Any:
        if not _has_image_parts(message):
            return message
        parts = [{"text": self._mark(part)} if _is_image_part(part) else part for part in message["content"]]
        return message | {"content": parts}

    def _mark(self, part: dict[str, Any]) -> str:
        if _is_empty(part):
            return IMAGE_MARK
        if part not in self.in_parts:  # both sides of a pair may repeat it
            self.in_parts.append(part)
        return f"\ue001{self.in_parts.index(part)}\ue002"

    def _is_image(self, cell: Any) -> bool:
        if isinstance(cell, str):
            if (cell := cell.strip()).startswith(_IMAGE_STARTS) or _IMAGE_NAME.search(cell):
                return True
            return any(map(os.path.isfile, self._places(cell)))
        if isinstance(cell, Mapping):
            return any(key in cell for key in _SOURCE_KEYS)
        return isinstance(cell, bytes | os.PathLike) or hasattr(cell, "getpixel") or getattr(cell, "ndim", 0) > 1

    def _is_video(self, cell: Any) -> bool:
        """A file, or its frames. A title or a number is neither."""
        if isinstance(cell, str):
            return bool(_VIDEO_NAME.search(cell.strip())) or self._is_image(cell)
        if isinstance(cell, Mapping):
            return "video" in cell or self._is_image(cell)
        return any(map(self._is_image, _as_list(cell)))

    def _file(self, source: Any) -> ImageFile:
        return ImageFile.checked(self._location(source), self.origin)

    def _location(self, source: Any) -> str:
        key = None
        while isinstance(source, Mapping) and (key := next((k for k in _SOURCE_KEYS if source.get(k)), None)):
            source = source[key]
        if isinstance(source, str) and (key == "base64" or source.startswith(("data:", *_BASE64_STARTS))):
            try:
                source = base64.b64decode(source.rpartition(",")[2])
            except (binascii.Error, ValueError) as error:
                raise UsageError(f"{self.origin}: an image is not valid base64.") from error
        if hasattr(source, "getpixel"):
            as_viewed(source).save(file := io.BytesIO(), "png", compress_level=1)
            source = file.getvalue()
        if isinstance(source, bytes):
            return _stored(source, self.origin)
        if not isinstance(source, str | os.PathLike):
            raise UsageError(f"{self.origin}: an image must be a path, bytes or a PIL image, not {source!r:.60}.")
        return self._path(os.fspath(source))

    def _path(self, name: str) -> str:
        if name.startswith(_ADDRESS_STARTS):
            raise UsageError(
                f"{self.origin}: the image {name:.200} is an address. Download it and give its path, "
                "or set data.image_column to false for a run on text."
            )
        places = self._places(name)
        existing = list(filter(os.path.isfile, places)) or places[:1]
        if len(existing) > 1 and not Path(existing[0]).samefile(existing[1]):
            raise UsageError(f"{self.origin}: the image {name} could be {' or '.join(existing)}. Give a whole path.")
        return existing[0]

    def _places(self, name: str) -> list[str]:
        """Beside the data file, and in the working folder."""
        name = os.path.expanduser(name.strip().removeprefix("file://"))  # noqa: PTH111  (Path's raises on ~nobody)
        folders = _folder_of(re.sub(r"(, (line|row) \d+)+\Z", "", self.origin)), Path.cwd()
        return list(dict.fromkeys(str(folder / name) for folder in folders))


def with_images_first(content: Content, count: int, origin: str) -> Content:
    """Where no mark says otherwise, images go before the user's first words, as in TRL."""
    if isinstance(content, str):
        return IMAGE_MARK * count + content
    if (at := next((at for at, message in enumerate(content) if message["role"] == "user"), None)) is None:
        raise UsageError(f"{origin} has an image, but no message of the user's to put it in.")
    return [*content[:at], content[at] | {"content": IMAGE_MARK * count + content[at]["content"]}, *content[at + 1 :]]


def count_marks(content: Content) -> int:
    return sum(text.count(IMAGE_MARK) for text in _texts(content))


def mismatch(origin: str, marks: int, images: int) -> UsageError:
    return UsageError(f"{origin} has {marks} places for images ({IMAGE_MARK} or a part), but gives {images}.")


@lru_cache(maxsize=256)
def _image_columns(names: tuple[Any, ...], column: str | bool | None) -> list[str]:
    wanted = (plain_name(column),) if isinstance(column, str) else () if column is False else IMAGE_COLUMNS
    return _columns_named(names, wanted)


@lru_cache(maxsize=256)
def _columns_named(names: tuple[Any, ...], wanted: tuple[str, ...]) -> list[str]:
    return [name for each in wanted for name in names if isinstance(name, str) and plain_name(name) == each]


def _as_list(value: Any) -> list[Any]:
    is_array = getattr(value, "ndim", None) == 1  # which is what pandas makes of a list
    return list(value) if is_array or isinstance(value, list | tuple) else [value]


def _is_empty(cell: Any) -> bool:
    if isinstance(cell, Mapping):
        return _is_image_part(cell) and not any(cell.get(key) for key in _SOURCE_KEYS)
    return cell is None or isinstance(cell, float) or (isinstance(cell, str) and not cell.strip())


def _is_image_part(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in _IMAGE_PARTS


def _has_image_parts(message: Any) -> bool:
    parts = message.get("content") if isinstance(message, dict) else None
    return isinstance(parts, list) and any(map(_is_image_part, parts))


def _texts(content: Content) -> list[str]:
    return [content] if isinstance(content, str) else [message["content"] for message in content]


def _with_plain_marks(content: Content) -> Content:
    if isinstance(content, str):
        return _MARKS.sub(IMAGE_MARK, content)
    return [message | {"content": _MARKS.sub(IMAGE_MARK, message["content"])} for message in content]


def _folder_of(source: str) -> Path:
    path = Path(source).absolute()
    return path.parent if os.path.isfile(path) else path if os.path.isdir(path) else Path.cwd()  # noqa: PTH112, PTH113


def _stored(data: bytes, origin: str) -> str:
    """Written once to Hugging Face's cache of assets, where all ranks and later runs find it by its content."""
    from huggingface_hub import cached_assets_path

    with opened(data, f"{origin}: the image") as image:
        name = f"{hashlib.sha256(data).hexdigest()[:32]}.{str(image.format).lower()}"
    try:
        path = cached_assets_path("lit-rlhf", "images", name[:2]) / name
        if not path.exists():
            (draft := path.with_suffix(f".{uuid.uuid4().hex}")).write_bytes(data)
            draft.replace(path)
    except OSError as error:
        raise UsageError(f"Cannot keep the image of {origin}: {error}. Set HF_ASSETS_CACHE.") from error
    return str(path)
