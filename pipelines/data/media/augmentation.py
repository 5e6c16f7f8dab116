"""Random crops and flips of training images."""

from __future__ import annotations

import math

import numpy as np
from pydantic import Field

from plait.ops.schema import Config
from plait.pipelines.data.batches import Batch
from plait.pipelines.data.types import IMAGE


class Augmentation(Config):
    """Each image is replaced by a random part of it, scaled back to its size (arXiv:1409.4842)."""

    min_area: float = Field(0.5, gt=0, le=1)
    """The least share of the image that the part has."""
    max_ratio: float = Field(4 / 3, ge=1, allow_inf_nan=False)
    """The most that one of its sides is longer than the other."""
    flip: bool = True
    """Whether half the images are mirrored left to right."""

    def __call__(self, image: np.ndarray, random: np.random.Generator) -> np.ndarray:
        """`image` is uint8 [channels, height, width]."""
        from PIL import Image

        _, height, width = image.shape
        area = random.uniform(self.min_area, 1)
        # A part of this area fits in the image only up to this ratio.
        most = math.log(min(self.max_ratio, 1 / area))
        ratio = math.exp(random.uniform(-most, most))
        across = width * min(1, math.sqrt(area * ratio))
        down = height * min(1, math.sqrt(area / ratio))
        left, top = random.uniform(0, width - across), random.uniform(0, height - down)
        box = (left, top, min(left + across, width), min(top + down, height))
        planes = (Image.fromarray(plane) for plane in image)
        scaled = (plane.resize((width, height), Image.Resampling.BILINEAR, box) for plane in planes)
        part = np.stack([np.asarray(plane) for plane in scaled])
        return part[..., ::-1] if self.flip and random.random() < 0.5 else part


def augmented(
    batch: Batch, augment: Augmentation | None, seed: int, update: int, rows: np.ndarray
) -> Batch:
    """`rows` are its places in the update's whole batch, so that how that is split has no say."""
    if augment is None:
        return batch
    generators = (np.random.default_rng([seed, update, row]) for row in rows)
    return batch | {IMAGE: np.stack(list(map(augment, batch[IMAGE], generators)))}
