"""The steps that read images, and that show them."""

from __future__ import annotations

from typing import Literal

import numpy as np
from pydantic import Field

from plait.errors import InputError, StepError, suggest
from plait.pipelines.artifacts import Artifact, ArtifactType, Files
from plait.pipelines.context import Context, Setting
from plait.pipelines.data.batches import open_split, require_split
from plait.pipelines.data.media.loading import LoadMedia
from plait.pipelines.data.readers.rows import Selector
from plait.pipelines.data.types import IMAGE, TRAIN, Dataset, Media, Resize
from plait.pipelines.step import Step, step

_USUAL_SIZE = 32


class Preprocessing(ArtifactType):
    """How a model wants its images, if it says."""

    kind = "preprocessing"

    media: Media | None = None


@step("data.images")
class LoadImages(LoadMedia):
    """Read a folder of images, or a Parquet or hub column of them, as uint8 [channels, size, size].

    Each is turned upright, laid on white if it is transparent, scaled until its shorter side is
    `size`, and cut to its central square. With the input `preprocessing`, it is scaled and cut as
    that model's images were.
    """

    version = 3
    libraries = ("pyarrow", "pillow")
    medium = IMAGE
    suffixes = (
        *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".webp", ".bmp", ".gif"),
        *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".pnm"),
    )
    form_fields = ("size", "channels", "resize", "white")

    image: Selector = "image"
    """The column of a table that holds the images."""
    size: int | None = Field(None, ge=1, le=4096)
    """The side of the stored square, in pixels; by default the model's, or else 32."""
    channels: Literal[1, 3] | None = None
    """Grey, or red, green and blue; by default the model's, or else 3."""
    resize: Resize | None = None
    """Another way to scale an image before its central square is cut out."""
    white: float | None = Field(None, gt=0)
    """The value of a white pixel in files of 16 bits or more, if it is not 65535."""
    first_frame: bool = False
    """Whether a file of several frames or pages gives its first, rather than being an error."""

    def media(self) -> Media:
        size = self.size or _USUAL_SIZE
        if self.resize and self.resize.side < size:
            raise InputError(f"is less than data.size, {size}", place="data.resize.side")
        reading = self.model_dump(include={"resize", "white", "first_frame"})
        return Media(column=IMAGE, shape=(self.channels or 3, size, size), **reading)

    def check(self, setting: Setting, preprocessing: Preprocessing | None = None) -> Dataset:
        return LoadMedia.check(self._like(preprocessing), setting)

    def run(
        self, context: Context, preprocessing: Artifact[Preprocessing] | None = None
    ) -> Dataset:
        return LoadMedia.run(self._like(preprocessing.type if preprocessing else None), context)

    def _like(self, preprocessing: Preprocessing | None) -> LoadImages:
        """With the keys that are not set as they were for those images."""
        if not (preprocessing and (media := preprocessing.media)):
            return self
        (channels, _, size), resize = media.shape, media.resize
        if resize and size and self.size:  # At another size, the same share is cut away.
            resize = resize.model_copy(update={"side": resize.side * self.size // size})
        theirs = {**vars(media), "size": size, "channels": channels, "resize": resize}
        keys = (*self.form_fields, "first_frame")
        return self.model_copy(update={key: getattr(self, key) or theirs[key] for key in keys})


@step("image.grid")
class Grid(Step):
    """Attach a PNG of a data set's first images to the run."""

    seeded = False
    libraries = ("pillow",)

    column: str = "image"
    """A column of [1 or 3, H, W] arrays, from 0 for black to `white`."""
    split: str = TRAIN
    count: int = Field(64, ge=1, le=1024)
    white: float = Field(255, gt=0)

    def check(self, setting: Setting, data: Dataset) -> Files:
        require_split(data, self.split)
        if self.column not in data.columns:
            hint = suggest(self.column, data.columns)
            raise InputError(f"the data has no column {self.column!r}", hint=hint)
        shape = data.columns[self.column].shape
        if len(shape) != 3 or shape[0] not in (1, 3):
            raise InputError(f"{self.column} must be [1 or 3, H, W], got {list(shape)}")
        return Files()

    def run(self, context: Context, data: Artifact[Dataset]) -> None:
        from plait.pipelines.data.media.pixels import contact_sheet

        examples = open_split(data, self.split)
        images = examples.batch(range(min(self.count, len(examples))))[self.column]
        if np.isnan(images).any():
            raise StepError(f"{self.column} holds NaN")
        tiles = np.clip(images * (255 / self.white), 0, 255).round().astype(np.uint8)
        contact_sheet(tiles).save(context.attachment("grid.png"))
