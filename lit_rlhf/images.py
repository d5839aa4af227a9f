"""A prompt's images. They stay files until something looks at them, so they cost nothing to keep or to send."""

import base64
import io
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, Self

from lit_rlhf.errors import UsageError, first_line

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_MARK = "<image>"  # stands in a prompt's text for each image, as in verl
MAX_PIXELS = 80_000_000
FORMATS = ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF", "AVIF", "PPM")
_ORIENTATION, _SIDEWAYS = 0x0112, (5, 6, 7, 8)  # an EXIF tag, and its values that swap the sides
_LAST_BYTES = {"PNG": b"IEND\xaeB`\x82", "JPEG": b"\xff\xd9", "GIF": b";"}


class ImageFile(NamedTuple):
    path: str
    origin: str  # the data file and the row that name it
    width: int = 0
    height: int = 0

    @classmethod
    def checked(cls, path: str, origin: str) -> Self:
        """From its header. Only one that does not end as its format should is decoded, to see if it was cut off."""
        with opened(path, f"{origin}: the image {path:.300}") as image, Path(path).open("rb") as file:
            is_sideways = "exif" in image.info and image.getexif().get(_ORIENTATION) in _SIDEWAYS
            width, height = image.size[::-1] if is_sideways else image.size
            ending = _LAST_BYTES.get(image.format or "", b"")
            file.seek(-len(ending), os.SEEK_END)
            if file.read() != ending:
                image.draft(None, (1, 1))  # many phones append to their photos, which are quicker to decode small
                image.load()
            return cls(path, origin, width, height)

    def decode(self) -> "Image":
        with opened(self.path, f"{self.origin}: the image {self.path}") as image:
            return as_viewed(image)


class MultimodalIds(tuple[int, ...]):
    """A prompt's token ids, with the images that its placeholders stand for.

    Two are equal only if their images are, so whatever shares equal prompts shares the right ones. `images` has no
    default, so code that rebuilds any tuple from its items fails, and does not drop them.
    """

    images: tuple[ImageFile, ...]
    unexpanded: tuple[int, ...]  # with one token for each image, which is what vLLM takes

    def __new__(cls, ids: Iterable[int], images: Iterable[ImageFile], unexpanded: Iterable[int] = ()) -> Self:
        self = super().__new__(cls, ids)
        self.images, self.unexpanded = tuple(images), tuple(unexpanded)
        return self

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self), self.images

    def __add__(self, more: Any) -> "MultimodalIds":
        return MultimodalIds((*self, *more), self.images, (*self.unexpanded, *more))

    def __eq__(self, other: object) -> bool:
        return self.images == images_of(other) and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash((super().__hash__(), self.images))


def images_of(ids: object) -> tuple[ImageFile, ...]:
    return ids.images if isinstance(ids, MultimodalIds) else ()


@contextmanager
def opened(source: str | bytes, name: str) -> Iterator["Image"]:
    """A path or a file's bytes. Whatever is wrong with it, inside too, is reported under `name`."""
    from PIL import Image, UnidentifiedImageError

    too_large = f"{name} is over the limit of {MAX_PIXELS:,} pixels. Scale it down."
    if isinstance(source, str) and not os.path.isfile(source):  # noqa: PTH113  (which takes a name of any length)
        raise UsageError(f"{name} does not exist.")
    try:
        with Image.open(source if isinstance(source, str) else io.BytesIO(source), formats=FORMATS) as image:
            if image.width * image.height > MAX_PIXELS:
                raise UsageError(too_large)
            yield image
    except UsageError:
        raise
    except Image.DecompressionBombError as error:
        raise UsageError(too_large) from error
    except UnidentifiedImageError as error:
        raise UsageError(f"{name} is damaged, or of none of the formats {', '.join(FORMATS)}.") from error
    except PermissionError as error:
        raise UsageError(f"{name} cannot be read: {error.strerror}.") from error
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise UsageError(f"{name} is damaged: {first_line(error)}") from error


def as_viewed(image: "Image") -> "Image":
    """In RGB, as a viewer shows it: upright, and on white where it is transparent."""
    from PIL import Image, ImageCms, ImageOps

    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16 bits, which a conversion would clip and not scale
        image = image.convert("I").point(lambda value: value / 257 + 0.5).convert("L")
    if image.mode == "CMYK" and (profile := image.info.get("icc_profile")):
        try:
            screen = ImageCms.createProfile("sRGB")
            image = ImageCms.profileToProfile(image, io.BytesIO(profile), screen, outputMode="RGB") or image
        except ImageCms.PyCMSError as error:
            raise ValueError(f"its colour profile does not fit: {error}") from error
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    viewed = image.convert("RGB")
    viewed.info = {}  # or another reader would apply the profile or the transparency again
    return viewed


def data_url(image: "Image", kind: str = "png", **options: Any) -> str:
    image.save(file := io.BytesIO(), kind, **options)
    return f"data:image/{kind};base64,{base64.b64encode(file.getvalue()).decode()}"
