"""WAV files as recorders, converters and pipes write them."""

import struct

import numpy as np
import pytest

from plait.errors import InputError
from plait.pipelines.data.media import decoding
from plait.pipelines.data.media.audio import LoadAudio

TONE = 0.5 * np.sin(2 * np.pi * 440 * np.arange(800) / 8000)
PCM = (TONE * 2**15).astype("<i2").tobytes()
PCM_24 = (TONE * 2**31).astype("<i4").view("u1").reshape(-1, 4)[:, 1:].tobytes()
_PCM_GUID = bytes.fromhex("0100000000001000800000aa00389b71")


def wav(data, bits=16, channels=1, kind=1, rate=8000, sizes=None, before=b"", after=b""):
    """By the RIFF specification. `sizes` replace those of the whole and of the data."""
    frame = channels * bits // 8
    format = struct.pack("<HHIIHH", kind, channels, rate, rate * frame, frame, bits)
    if kind == 0xFFFE:
        format += struct.pack("<HHI", 22, bits, 4) + _PCM_GUID
    start = b"WAVEfmt " + struct.pack("<I", len(format)) + format + before + b"data"
    whole, size = sizes or (len(start) + 4 + len(data) + len(after), len(data))
    return b"RIFF" + struct.pack("<I", whole) + start + struct.pack("<I", size) + data + after


def floats(samples):
    samples = np.asarray(samples, "<f4")
    return wav(samples.tobytes(), 32, samples[0].size, kind=3)


def decoded(file, **config):
    step = LoadAudio(**{"path": ".", "sample_rate": 8000, "seconds": 0.1, **config})
    return decoding.decoded(file, step.media())


NOTE = b"LIST" + struct.pack("<I", 5) + b"INFOx\0"
READ = {
    "piped, sizes at their most": (wav(PCM, sizes=(2**32 - 1, 2**32 - 1), before=NOTE), 2**-15),
    "piped, sizes just under 2 GiB": (wav(PCM, sizes=(0x7FFFF024, 0x7FFFF000)), 2**-15),
    "piped, sizes of 2 GiB": (wav(PCM, sizes=(2**31 + 36, 2**31)), 2**-15),
    "piped, sizes of 0": (wav(PCM, sizes=(0, 0)), 2**-15),
    "piped, header of an empty file": (wav(PCM, sizes=(36, 0)), 2**-15),
    "piped, ended inside a sample": (wav(PCM_24 + b"\1", 24, sizes=(2**32 - 1, 2**32 - 1)), 2**-22),
    "extensible": (wav(PCM_24, 24, kind=0xFFFE), 2**-22),
    "32-bit": (wav((TONE * 2**31).astype("<i4").tobytes(), 32), 1e-7),
    "metadata at both ends": (wav(PCM, before=NOTE, after=NOTE), 2**-15),
    "six channels": (floats(np.outer(TONE, [2, 0, 1, 1, 1.5, 0.5])), 1e-7),
}


@pytest.mark.parametrize("file, tolerance", READ.values(), ids=READ)
def test_the_samples_are_the_tones(file, tolerance):
    assert abs(decoded(file) - TONE).max() <= tolerance


REFUSED = {
    "floats on the scale of 16 bits": (floats(TONE * 2**15), "full scale is 1"),
    "opposite phases": (floats(np.outer(TONE, [1, -1])), "opposite phase"),
    "cut short": (wav(PCM)[:-400], "Reached EOF"),
    "empty, with metadata": (wav(b"", after=NOTE), "no samples"),
    "a header that ends early": (wav(PCM, sizes=(4, len(PCM))), "no data chunk"),
    "mu-law": (wav(PCM, 8, kind=7), "MULAW"),
}


@pytest.mark.parametrize("file, match", REFUSED.values(), ids=REFUSED)
def test_what_would_be_misread_is_refused(file, match):
    with pytest.raises(InputError, match=match):
        decoded(file)


def test_samples_stay_within_full_scale():
    assert decoded(floats(2.1 * TONE)) == pytest.approx((2.1 * TONE).clip(-1, 1), abs=1e-6)
    assert abs(decoded(floats(np.sign(TONE)), sample_rate=11025)).max() == 1


def test_a_damaged_header_is_read_or_refused():
    draw = np.random.default_rng(0)
    for file, _ in [*READ.values()] * 60:
        damaged = bytearray(file)
        damaged[draw.integers(64)] = draw.choice([0, 1, 3, 255, draw.integers(256)])
        try:
            assert abs(decoded(bytes(damaged), truncate=True)).max() <= 1
        except InputError:
            continue
