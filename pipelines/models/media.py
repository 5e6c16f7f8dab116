"""Holds a model of images or sound to the form of input that it was built for and trained on."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from plait.errors import InputError
from plait.ops.graph import Graph, calls
from plait.pipelines.data.types import Dataset, Media
from plait.pipelines.models.model import Model


def with_media_of(model: Model, data: Dataset) -> Model:
    """The model as training on `data` leaves it. It can learn a new size, but keeps its rate."""
    known = model.media or data.media
    if not known or known.column not in data.columns:
        return model
    latest = data.media if data.media and data.media.column == known.column else known
    changes = {"shape": data.columns[known.column].shape, "sample_rate": known.sample_rate}
    media = latest.model_copy(update=changes)
    return model.model_copy(update={"media": media})


def check_media(model: Model, graph: Graph, data: Dataset) -> None:
    """Refuse data whose images or clips `graph` could read, but would misread."""
    inputs = {model.columns[name]: value for name, value in graph.inputs.items()}
    own, given = model.media, data.media
    if own and own.column in inputs and own.column in data.columns:
        if given and given.column == own.column:
            check_rate(own, given.sample_rate, "data.sample_rate")
        if (shape := data.columns[own.column].shape) != own.shape:
            raise InputError(
                f"the model was trained on {own.column} of shape {list(own.shape)}, but the data "
                f"has {list(shape)}",
                hint=f"set {_settings_for(own)}, or fine-tune the model on this data",
            )
        if given and given.column == own.column and given.resize != own.resize:
            raise InputError(
                "the data's images are scaled and cut in another way than the model's were",
                hint="use experiment=classify_images, which follows model.source",
            )
    if given and given.sample_rate and given.column in inputs:
        for call in calls(graph.body):
            rate = call.config.get("sample_rate", given.sample_rate)
            reads_clips = any(value is inputs[given.column] for value in call.tensors.values())
            if reads_clips and rate != given.sample_rate:
                raise InputError(
                    f"takes sound at {rate} Hz, but the data is at {given.sample_rate} Hz",
                    place=str(call.origin),
                    hint=f"set data.sample_rate={rate} or, for a new model, its own sample_rate",
                )


def check_rate(media: Media, rate: int | None, place: str) -> None:
    if rate is not None and media.sample_rate not in (None, rate):
        raise InputError(
            f"is {rate}, but the model was trained on sound at {media.sample_rate} Hz",
            place=place,
            hint=f"clips must be resampled to that rate, as {_settings_for(media)} does",
        )


def check_samples(media: Media | None, columns: Mapping[str, np.ndarray]) -> None:
    """Refuse a served model's clips if they are on another scale, such as that of 16-bit PCM."""
    if media and media.sample_rate and media.column in columns:
        peak = np.abs(columns[media.column]).max(initial=0)
        if not peak <= 1:
            raise InputError(
                f"has a sample of {peak:g}, but the model was trained on samples from -1 to 1",
                place=media.column,
                hint="divide integer samples by their full scale, which is 32768 for 16 bits",
            )


def _settings_for(media: Media) -> str:
    """The overrides that read files into this form."""
    if media.sample_rate:
        seconds = (media.shape[0] or 0) / media.sample_rate
        return f"data.sample_rate={media.sample_rate} data.seconds={seconds:.9g}"
    return f"data.channels={media.shape[0]} data.size={media.shape[-1]}"
