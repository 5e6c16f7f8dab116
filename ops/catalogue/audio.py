"""Features of sound."""

from __future__ import annotations

from typing import Annotated, Any

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt

from plait.errors import InputError
from plait.ops import Value, op
from plait.ops import tensor as T
from plait.ops.sizes import larger


def _mel_filters(bins: NDArray[Any], count: int, low: float, high: float) -> NDArray[Any]:
    """[bins, count]: triangles of height 1, evenly spaced on HTK's mel scale."""
    edges = np.geomspace(700 + low, 700 + high, count + 2) - 700
    return np.stack([np.interp(bins, edges[m : m + 3], [0, 1, 0]) for m in range(count)], 1)


@op(
    "audio.log_mel",
    formula="log(max(mel_filters @ abs(fft(hann * frame))^2, floor))",
    refs=["doi:10.1109/TASSP.1980.1163420"],
    example="normal(2, 40), sample_rate=800, n_fft=16, hop=8, n_mels=3",
    numerics="full",
)
def log_mel(
    waveform: Value,
    *,
    sample_rate: PositiveInt = 16_000,
    n_fft: Annotated[int, Field(ge=2, le=1 << 16)] = 400,
    hop: PositiveInt = 160,
    n_mels: Annotated[int, Field(ge=1, le=1024)] = 64,
    f_min: NonNegativeFloat = 0.0,
    f_max: PositiveFloat | None = None,
    floor: PositiveFloat = 1e-10,
) -> Value:
    """Turns samples [..., T] into log-mel power [..., n_mels, frames].

    Frames of `n_fft` samples start `hop` apart, from the first sample, and only whole ones count.
    """
    T.expect_axes(waveform, "waveform", "..., T")
    f_max = f_max or sample_rate / 2
    if not f_min < f_max <= sample_rate / 2:
        raise InputError(f"needs f_min < f_max <= {sample_rate / 2:g}, half of the sample_rate")
    filters = _mel_filters(np.fft.rfftfreq(n_fft, 1 / sample_rate), n_mels, f_min, f_max)
    if not filters.any(0).all():
        raise InputError(
            f"some of the {n_mels} mel bands hold no frequency of a {n_fft}-sample frame",
            hint="lower n_mels, or raise n_fft",
        )
    length = waveform.shape[-1]
    T.check(T.constant(length) >= n_fft, f"the waveform is less than one frame of {n_fft} samples")
    starts = T.arange(larger((length - n_fft) // hop, 0) + 1) * hop
    padded = T.pad(T.to_float(waveform), -1, 0, larger(n_fft - length, 0))
    samples = T.take(padded, starts[:, None] + T.arange(n_fft), -1)
    spectrum = T.fft(samples * T.constant(np.hanning(n_fft + 1)[:-1]))[..., : len(filters)]
    power = T.real(spectrum) ** 2 + T.imag(spectrum) ** 2
    return T.log(T.clamp(power @ T.constant(filters), floor)).swap()
