"""From an image as it is stored to what it shows: upright, opaque, and in 8 bits."""

from __future__ import annotations

import io
import math
import re
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageOps, TiffImagePlugin

from plait.errors import InputError
from plait.pipelines.data.types import Resize

_FORMATS = ("PNG", "JPEG", "WEBP", "BMP", "GIF", "TIFF", "PPM")
_WHITE_16 = 65535
_DIM = 16
"""A 16-bit image whose 8-bit levels all stay under this may hold a sensor's 8 to 12 bits."""
_PNG_DEPTH_AT, _WHITE_IS_ZERO = 24, 0
_SMALLEST_TILE = 64


def read_image(content: bytes, white: float | None, first_frame: bool) -> Image.Image:
    """In RGB. `white` is the full value of deep pixels whose file gives no range of its own."""
    try:
        image: Image.Image = Image.open(io.BytesIO(content), formats=_FORMATS)
        # A camera's MPO is a JPEG with its previews behind it.
        if getattr(image, "is_animated", False) and image.format != "MPO" and not first_frame:
            raise InputError(
                "has several frames or pages",
                hint="save each as a file, or set data.first_frame=true to read only the first",
            )
        largest, inverted = _largest_value(image, content), _is_inverted(image)
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image = _deep_grey(image, _white_of(image, largest, white), inverted)
        elif largest == _WHITE_16:
            _check_deep_colour(image, white)
        return _opaque(image)
    except InputError:
        raise
    except Image.UnidentifiedImageError as error:
        raise InputError(f"is not an image in one of {', '.join(_FORMATS)}") from error
    except (OSError, SyntaxError, ValueError, EOFError, Image.DecompressionBombError) as error:
        raise InputError(f"cannot be read as an image: {error}") from error


def from_numbers(cell: list[Any] | np.ndarray) -> Image.Image:
    wanted = "an image given as numbers must be [H, W] or [H, W, 3] integers from 0 to 255"
    try:
        pixels = np.asarray(cell)
    except ValueError as error:
        raise InputError(wanted) from error
    shaped = pixels.ndim >= 2 and pixels.shape[2:] in ((), (3,))
    if not (shaped and pixels.dtype.kind in "iu" and (pixels.astype(np.uint8) == pixels).all()):
        raise InputError(wanted)
    return Image.fromarray(pixels.astype(np.uint8)).convert("RGB")


def squared(image: Image.Image, size: int, resize: Resize | None) -> Image.Image:
    """With a `resize`, sizes are rounded as transformers' image processors round them."""
    if resize is None:
        return ImageOps.fit(image, (size, size))
    width, height = (
        int(resize.side * length / min(image.size)) if resize.keep_aspect else resize.side
        for length in image.size
    )
    if width * height > (Image.MAX_IMAGE_PIXELS or math.inf):
        raise InputError(f"is {image.width} by {image.height} pixels: too thin to be scaled up")
    left, top = (width - size) // 2, (height - size) // 2
    scaled = image.resize((width, height), Image.Resampling[resize.resample.upper()])
    return scaled.crop((left, top, left + size, top + size))


def contact_sheet(images: np.ndarray) -> Image.Image:
    """Of uint8 images [N, 1 or 3, H, W]. Small ones are enlarged."""
    zoom = math.ceil(_SMALLEST_TILE / max(images.shape[2:]))
    tiles = images.repeat(zoom, 2).repeat(zoom, 3).transpose(0, 2, 3, 1)
    across = math.ceil(math.sqrt(len(tiles)))
    margins = (0, -len(tiles) % across), (1, 1), (1, 1), (0, 0)
    tiles = np.pad(tiles, margins, constant_values=128)
    sheet = np.vstack([np.hstack(row) for row in tiles.reshape(-1, across, *tiles.shape[1:])])
    return Image.fromarray(sheet if sheet.shape[2] == 3 else sheet[..., 0])


def _largest_value(image: Image.Image, content: bytes) -> int | None:
    """What the header allows a sample, which Pillow's mode does not tell. None if it is open."""
    if isinstance(image, TiffImagePlugin.TiffImageFile):
        bits = image.tag_v2.get(ExifTags.Base.BitsPerSample, (1,))[0]
        return None if image.mode in ("I", "F") else 2**bits - 1
    if image.format == "PNG":
        return 2 ** content[_PNG_DEPTH_AT] - 1
    if image.format == "PPM" and image.mode != "1":
        header = re.sub(rb"#[^\r\n]*[\r\n]", b"", content).split(maxsplit=4)
        return None if image.mode == "F" else int(header[3])
    return 255


def _is_inverted(image: Image.Image) -> bool:
    """Pillow applies a TIFF's WhiteIsZero only up to 8 bits."""
    tags = getattr(image, "tag_v2", {})
    return tags.get(ExifTags.Base.PhotometricInterpretation) == _WHITE_IS_ZERO


def _white_of(image: Image.Image, largest: int | None, white: float | None) -> float:
    if largest is not None and largest < _WHITE_16:
        return _WHITE_16 if image.format == "PPM" else largest  # Pillow has stretched a PGM.
    if white is not None:
        return white
    if largest is None:
        raise InputError(
            "has signed, 32-bit or float pixels, which have no fixed range",
            hint="set data.white to the value that stands for white",
        )
    if 0 < (brightest := int(np.asarray(image).max())) < _DIM * 256:
        raise InputError(
            f"has 16 bits, but no pixel above {brightest}, so it would be read as nearly black",
            hint="set data.white to the value that stands for white: 255 for 8-bit values, 4095 "
            f"for 12-bit ones, or {_WHITE_16} if it is that dark",
        )
    return _WHITE_16


def _deep_grey(image: Image.Image, white: float, inverted: bool) -> Image.Image:
    """Pillow's own conversion clips deep pixels, rather than scale them."""
    pixels = np.asarray(image)
    if not 0 <= pixels.min() <= pixels.max() <= white:
        raise InputError(
            f"has pixels from {pixels.min():g} to {pixels.max():g}, outside 0 to {white:g}",
            hint="raise data.white, or save it with values in that range",
        )
    shades = pixels / white
    levels = (255 * (1 - shades if inverted else shades)).round().astype(np.uint8)
    if "transparency" in image.info:
        levels[pixels == image.info["transparency"]] = 255
    return Image.fromarray(levels)


def _check_deep_colour(image: Image.Image, white: float | None) -> None:
    """Pillow keeps only the upper 8 of its 16 bits, so it cannot be given another range."""
    if white is None and np.asarray(image)[..., :3].max() < _DIM:
        raise InputError(
            "has 16-bit colour, but no bright pixel, so it would be read as nearly black",
            hint=f"save it in 8 bits, or set data.white={_WHITE_16} if it is that dark",
        )
    if white not in (None, _WHITE_16):
        raise InputError(
            f"has 16-bit colour, which is read only with {_WHITE_16} as white, not {white:g}",
            hint="save it in 8 bits, or in grey",
        )


def _opaque(image: Image.Image) -> Image.Image:
    if image.has_transparency_data:
        sheet = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(sheet, image.convert("RGBA"))
    return image.convert("RGB")
