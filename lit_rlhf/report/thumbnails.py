"""Small copies of a prompt's images, for a page that must open by itself."""

from lit_rlhf.errors import UsageError
from lit_rlhf.images import ImageFile, data_url

THUMBNAIL_PIXELS = 160  # of the longer side


def thumbnail(path: str) -> str | None:
    """None where the file is gone, as when the run was copied from another machine."""
    try:
        picture = ImageFile(path, "").decode()
    except UsageError:
        return None
    picture.thumbnail((THUMBNAIL_PIXELS, THUMBNAIL_PIXELS))
    return data_url(picture, "jpeg", quality=80)
