"""A model's preprocessor_config.json, read and written. Its graph does the normalising."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any, Literal, get_args

from pydantic import Field, PositiveFloat, PositiveInt

from plait.errors import InputError
from plait.ops.expressions import resolve
from plait.ops.schema import Config, validate
from plait.pipelines.data.types import IMAGE, Media, Resample, Resize
from plait.pipelines.huggingface.config_keys import not_implemented
from plait.pipelines.huggingface.families.family import Family
from plait.pipelines.models.model import Model
from plait.pipelines.models.templates import amended

PROCESSOR_FILE = "preprocessor_config.json"

_HALVES = {"image_mean": 0.5, "image_std": 0.5}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "ViT": {**_HALVES, "size": 224, "resample": 2, "default_to_square": True},
    "ConvNext": {**_HALVES, "size": 384, "resample": 3, "crop_pct": 0.875},
    "Bit": {"size": 224, "resample": 3, "do_center_crop": True, "crop_size": 224},
}
_HARMLESS = (
    "image_processor_type", "feature_extractor_type", "processor_class", "_valid_processor_keys",
    "do_convert_rgb", "data_format", "input_data_format", "device", "return_tensors",
    "disable_grouping",
)  # fmt: skip
_CONVNEXT_STRETCHES_FROM = 384
_SQUARE = ["height", "width"]


class _Processor(Config):
    """The keys that change an image."""

    size: PositiveInt | dict[str, PositiveInt | None]
    default_to_square: bool = False
    resample: int = Field(ge=0, le=5)
    crop_pct: float | None = Field(None, gt=0, le=1)
    do_resize: Literal[True] = True
    do_pad: Literal[False] = False
    do_center_crop: bool = False
    crop_size: PositiveInt | dict[str, PositiveInt | None] | None = None
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: list[float] | float
    image_std: list[PositiveFloat] | PositiveFloat


def with_processor(model: Model, family: Family, config: Mapping[str, Any]) -> Model:
    """The model with the size, the resizing and the normalising that `config` describes."""
    named = config.get("image_processor_type") or config.get("feature_extractor_type")
    kind = re.sub("(ImageProcessor|FeatureExtractor).*", "", str(named or family.image_processor))
    if kind not in _DEFAULTS:
        raise not_implemented("image_processor_type", named, f"these are: {', '.join(_DEFAULTS)}")
    given = {k: value for k, value in config.items() if value is not None and k not in _HARMLESS}
    processor = validate(_Processor, _DEFAULTS[kind] | given)
    size, resize = _geometry(processor, kind)
    settings = model.spec.settings
    if "image_size" in family.settings and size != settings["image_size"]:
        raise InputError(
            f"gives {size} pixels a side, but the model takes {settings['image_size']}"
        )
    mean, std = (processor.image_mean, processor.image_std) if processor.do_normalize else (0, 1)
    changes = {
        "image_size": size,
        "white": round(1 / processor.rescale_factor, 9) if processor.do_rescale else 1,
        "pixel_mean": mean if isinstance(mean, list) else [mean],
        "pixel_std": std if isinstance(std, list) else [std],
    }
    media = Media(column=IMAGE, shape=(settings["channels"], size, size), resize=resize)
    return model.model_copy(update={"spec": amended(model.spec, changes), "media": media})


def processor_of(model: Model) -> dict[str, Any]:
    """The config of a processor that prepares images as the model's own were."""
    settings = model.settings()
    usual = {
        "pixel_mean": [0.5],
        "pixel_std": [0.5],
        "white": 255,
        "image_size": 224,
        "channels": 3,
    }
    own = resolve({name: settings.get(name, value) for name, value in usual.items()}, settings)
    size, channels = own["image_size"], own["channels"]
    resize = (model.media and model.media.resize) or Resize(side=size)
    crops = resize.keep_aspect or resize.side != size
    mean, std = (own[name] * (channels // len(own[name])) for name in ("pixel_mean", "pixel_std"))
    config = {
        "image_processor_type": "BitImageProcessor" if crops else "ViTImageProcessor",
        "size": dict.fromkeys(["shortest_edge"] if resize.keep_aspect else _SQUARE, resize.side),
        "resample": get_args(Resample).index(resize.resample),
        "do_convert_rgb": channels == 3,
        "rescale_factor": 1 / own["white"],
        "image_mean": mean,
        "image_std": std,
    }
    if crops:
        config |= {"do_center_crop": True, "crop_size": dict.fromkeys(_SQUARE, size)}
    return config


def _geometry(processor: _Processor, kind: str) -> tuple[int, Resize]:
    """The side of the final square, and how an image is brought to it."""
    side, is_square = _side("size", processor.size, processor.default_to_square)
    size = side if is_square else None
    if kind == "ConvNext" and processor.crop_pct and not is_square:
        size, is_square = side, side >= _CONVNEXT_STRETCHES_FROM
        side = side if is_square else int(side / processor.crop_pct)
    if processor.do_center_crop and processor.crop_size:
        size = _side("crop_size", processor.crop_size, True)[0]
    if size is None or size > side:
        raise not_implemented("size", processor.size, "images must be resized or cut to a square")
    resample = get_args(Resample)[processor.resample]
    return size, Resize(side=side, keep_aspect=not is_square, resample=resample)


def _side(name: str, size: int | Mapping[str, int | None], square: bool) -> tuple[int, bool]:
    """A length, and whether both sides have it or only the shorter."""
    if isinstance(size, int):
        return size, square
    sides = {key: length for key, length in size.items() if length}
    if sorted(sides) not in (["shortest_edge"], _SQUARE) or len(set(sides.values())) > 1:
        raise not_implemented(name, size, "it should be a square, or a shortest_edge")
    return min(sides.values()), len(sides) == 2
