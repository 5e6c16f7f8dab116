"""The step that reads sound."""

from __future__ import annotations

from pydantic import Field

from plait.pipelines.data.media.loading import LoadMedia
from plait.pipelines.data.media.wav import RATES
from plait.pipelines.data.readers.rows import Selector
from plait.pipelines.data.types import Media
from plait.pipelines.step import step


@step("data.audio")
class LoadAudio(LoadMedia):
    """Read a folder of WAV files, or a Parquet column of them, as float32 samples from -1 to 1.

    Each is mixed down to one channel, resampled, and filled up with silence to `seconds`.
    """

    version = 3
    libraries = ("pyarrow", "scipy")
    medium = "audio"
    suffixes = (".wav", ".wave")
    form_fields = ("sample_rate", "seconds", "truncate")

    audio: Selector = "audio"
    """The column of a table that holds the WAV files."""
    sample_rate: int = Field(16_000, ge=RATES[0], le=RATES[-1])
    seconds: float = Field(1.0, ge=0.001, le=600)
    """The length of every stored clip."""
    truncate: bool = False
    """Whether a longer clip loses its end, rather than being an error."""

    def media(self) -> Media:
        shape, rate = (round(self.seconds * self.sample_rate),), self.sample_rate
        return Media(column=self.medium, shape=shape, sample_rate=rate, truncate=self.truncate)
