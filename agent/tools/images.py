"""Define view_image, and store a result's images in a form that providers take."""

import base64
import io
import warnings
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from pydantic import PositiveInt

from agent.common.errors import ToolError
from agent.tools import documents
from agent.tools.context import BuiltinContext, Outputs
from agent.tools.declare import tool
from agent.tools.file_text import HEAD, open_file

if TYPE_CHECKING:
    from PIL.Image import Image

FORMATS = ("PNG", "JPEG", "GIF", "WEBP")
LARGEST_FILE = 50_000_000
MOST_PIXELS = 80_000_000
LONGEST_SIDE = 1568  # providers scale a larger one down themselves
LARGEST_PNG = 1_000_000  # bytes; a larger picture is sent as JPEG
MOST_IMAGES = 4  # in one result


@dataclass(frozen=True)
class Illustrated:
    """Holds a tool's result with images, each as the bytes of its file."""

    text: str
    images: Sequence[bytes]


@tool(repeatable=True)
def view_image(context: BuiltinContext, path: str, page: PositiveInt = 1) -> Illustrated:
    """Look at an image, or a PDF's page."""
    with open_file(context, path) as file:
        if documents.is_pdf(data := file.read(HEAD), path):
            count, png = documents.page_image(file, path, page, LONGEST_SIDE)
            return Illustrated(f"Page {page} of {count}.", [png])
        documents.refuse_as_pdf(path, page)
        return Illustrated("", [data + file.read(LARGEST_FILE + 1 - len(data))])


def stored_images(outputs: Outputs, result: Illustrated) -> tuple[str, tuple[str, ...]]:
    """Store the images. Return the text with a line for each, and their references."""
    lines, references = [result.text], []
    for data in result.images[:MOST_IMAGES]:
        try:
            encoded, suffix, description = fitted(data)
            references.append(outputs.save_image(encoded, suffix))
            lines.append(f"Image {references[-1]}: {description}.")
        except (ToolError, OSError) as error:
            if not result.text and len(result.images) == 1:
                raise
            lines.append(f"[An image is left out: {error}]")
    if (more := len(result.images) - MOST_IMAGES) > 0:
        lines.append(f"[A result can show {MOST_IMAGES} images. Left out: {more} more.]")
    return "\n".join(filter(None, lines)), tuple(references)


def data_urls(outputs: Outputs, references: Iterable[str]) -> dict[str, str]:
    """Make a data URL for each reference whose file exists."""
    urls = {}
    for name in references:
        if (path := outputs.image_at(name)) and path.is_file():
            encoded = base64.b64encode(path.read_bytes()).decode()
            urls[name] = f"data:image/{path.suffix[1:]};base64,{encoded}"
    return urls


def fitted(data: bytes) -> tuple[bytes, str, str]:
    """Encode an image anew, so that no provider is sent a damaged file, or its metadata.

    Return it with its suffix, and a description of the original and of what was done to it.
    """
    from PIL import Image, UnidentifiedImageError

    if len(data) > LARGEST_FILE:
        raise ToolError(f"the image is over the limit of {LARGEST_FILE:,} bytes.")
    try:
        with warnings.catch_warnings(action="ignore", category=Image.DecompressionBombWarning):
            image = Image.open(io.BytesIO(data), formats=FORMATS)
        if image.width * image.height > MOST_PIXELS:
            raise Image.DecompressionBombError
        picture, description = _as_picture(image)
    except Image.DecompressionBombError:
        raise ToolError(f"the image is over the limit of {MOST_PIXELS:,} pixels.") from None
    except UnidentifiedImageError:
        raise ToolError(
            "it is no PNG, JPEG, GIF or WebP image. A command can convert it."
        ) from None
    except (OSError, ValueError, SyntaxError, EOFError) as error:
        raise ToolError(f"the image is damaged, or still being written ({error}).") from None
    if image.format != "JPEG" and len(png := _encoded(picture, "PNG")) <= LARGEST_PNG:
        return png, ".png", description
    return _encoded(picture, "JPEG"), ".jpeg", description


def _as_picture(original: "Image") -> tuple["Image", str]:
    from PIL import Image, ImageOps

    remarks = [f"{original.format}, {original.width} x {original.height}"]
    if getattr(original, "is_animated", False):
        remarks.append("its first frame only")
    image = ImageOps.exif_transpose(original)
    if image.mode.startswith("I"):  # converting would clip all but the darkest values to white
        image = _stretched(image.convert("I"), remarks)
    is_transparent = image.has_transparency_data
    image, size = image.convert("RGBA" if is_transparent else "RGB"), image.size
    image.thumbnail((LONGEST_SIDE, LONGEST_SIDE))
    if image.size != size:
        remarks.append(f"scaled to {image.width} x {image.height}")
    if is_transparent:  # some servers would put a plot's black text on black
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image).convert("RGB")
    image.info.clear()
    return image, ", ".join(remarks)


def _stretched(image: "Image", remarks: list[str]) -> "Image":
    low, high = image.getextrema()
    assert isinstance(low, int) and isinstance(high, int)
    remarks.append(f"16-bit, with {low} shown as black and {high} as white")
    scale = 255 / max(high - low, 1)
    return image.point(lambda value: value * scale - low * scale).convert("L")


def _encoded(image: "Image", format: str) -> bytes:
    image.save(file := io.BytesIO(), format, quality=85)
    return file.getvalue()
