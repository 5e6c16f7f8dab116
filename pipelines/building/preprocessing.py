"""The step that finds out how a model wants its images, so that data.images can read them so."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from pydantic import Field

from plait.errors import InputError
from plait.pipelines.building.build import Build
from plait.pipelines.building.locating import locate
from plait.pipelines.context import Context, Setting
from plait.pipelines.data.media.images import Preprocessing
from plait.pipelines.data.types import IMAGE
from plait.pipelines.huggingface.image_processor import PROCESSOR_FILE
from plait.pipelines.step import Step, step


@step("image.preprocessing")
class FindPreprocessing(Step):
    """Read the size and the resizing of a model's images. No weights are read."""

    seeded = False
    runs = ("source",)

    source: str | None = Field(None, min_length=1)
    """As for model.build. With none, data.images goes by its own keys."""
    revision: str = "main"

    def check(self, setting: Setting) -> Preprocessing:
        if not self.source:
            return Preprocessing()
        media = locate(self.source, self.revision).model(new_head=True).media
        if not (media and media.column == IMAGE):
            raise InputError(
                f"{self.source} does not say how images are prepared for it",
                place="model.source",
                hint=f"name a model that was trained on images here, or has a {PROCESSOR_FILE}",
            )
        return Preprocessing(media=media)

    def identity(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        return self.check(Setting()).canonical()

    def reads(self) -> list[Path]:
        return Build(source=self.source).reads()

    def run(self, context: Context) -> Preprocessing:
        return self.check(context)
