"""From a file to the array that a model is given, alike when training and when predicting."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from plait.errors import InputError
from plait.pipelines.data.media.hub_files import NamedFile
from plait.pipelines.data.media.wav import read_wav
from plait.pipelines.data.types import Column, Media


def column_of(media: Media) -> Column:
    return Column(dtype="float32" if media.sample_rate else "uint8", shape=media.shape)


def decoded(cell: Any, media: Media) -> np.ndarray:
    return _clip(cell, media) if media.sample_rate else _image(cell, media)


def _image(cell: Any, media: Media) -> np.ndarray:
    from plait.pipelines.data.media.pixels import from_numbers, read_image, squared

    if isinstance(cell, list | np.ndarray):
        image = from_numbers(cell)
    else:
        image = read_image(_content_of(cell), media.white, media.first_frame)
    channels, _, size = media.shape
    assert size
    square = squared(image.convert("RGB" if channels == 3 else "L"), size, media.resize)
    return np.atleast_3d(np.asarray(square)).transpose(2, 0, 1)


def _clip(cell: Any, media: Media) -> np.ndarray:
    (length,), wanted = media.shape, media.sample_rate
    assert length and wanted
    rate, samples = read_wav(_content_of(cell))
    seconds = length / wanted
    if len(samples) * wanted // rate > length and not media.truncate:
        raise InputError(
            f"lasts {len(samples) / rate:.6g} s, and data.seconds is {seconds:g}",
            hint="raise data.seconds, or set data.truncate=true to keep the start",
        )
    if rate != wanted:
        from scipy.signal import resample_poly

        samples = resample_poly(samples[: int((seconds + 1) * rate)], wanted, rate)
    # The resampling filter overshoots a signal that is at full scale.
    samples = samples[:length].clip(-1, 1).astype(np.float32)
    return np.pad(samples, (0, length - len(samples)))


def _content_of(cell: Any) -> bytes:
    """The file that a cell is. A name in a table is not followed: no digest would cover it."""
    content = cell.get("bytes") if isinstance(cell, Mapping) else cell
    if isinstance(content, bytes):
        return content
    if isinstance(content, Path | NamedFile):
        return content.read_bytes()
    raise InputError(
        f"holds {reprlib.repr(cell)}, not the contents of a file",
        hint="to read files by name, give their folder as data.path, with a folder for each label "
        "or a metadata.csv",
    )
