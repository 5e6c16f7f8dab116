"""Data that needs no file or download, named `builtin:<name>`."""

from __future__ import annotations

import io
import wave
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from itertools import product
from typing import Any

import numpy as np

Contents = str | Sequence[Mapping[str, Any]]
"""A document, or rows whose values are strings, numbers, NumPy arrays or files as bytes."""


def _python_docs() -> str:
    """Each paragraph once. Some topics quote others whole, and held-out text must be new."""
    from pydoc_data.topics import topics

    paragraphs = (text for name in sorted(topics) for text in topics[name].split("\n\n"))
    return "\n\n".join(dict.fromkeys(filter(None, (text.strip("\n") for text in paragraphs))))


@cache
def _digits() -> Contents:
    """UCI's handwritten digits as scikit-learn ships them, with 0 to 16 stretched to 0 to 255."""
    from sklearn.datasets import load_digits

    digits = load_digits()
    images = np.ascontiguousarray((digits.images * (255 / 16)).round(), np.uint8)
    return [{"image": x, "label": int(y)} for x, y in zip(images, digits.target, strict=True)]


@cache
def _whistles() -> Contents:
    """Half-second WAV clips of a whistle in noise, labelled by how its pitch moves."""
    rate, rng = 8000, np.random.default_rng(0)
    time = np.linspace(-1, 1, rate // 2)
    contours = {
        "level": 0 * time,
        "rising": time,
        "falling": -time,
        "arch": 1 - 2 * time**2,
        "dip": 2 * time**2 - 1,
        "trill": np.sin(4 * np.pi * time),
    }
    rows = []
    for label, contour in [*contours.items()] * 200:
        pitch = rng.uniform(400, 2400) * 2 ** (rng.uniform(0.15, 0.5) * contour)
        sound = rng.uniform(0.05, 0.3) * np.sin(2 * np.pi * pitch.cumsum() / rate)
        sound += rng.normal(0, 0.1, len(time))
        with wave.open(clip := io.BytesIO(), "wb") as file:
            file.setparams((1, 2, rate, len(time), "NONE", ""))
            file.writeframes((sound.clip(-1, 1) * 32767).astype(np.int16).tobytes())
        rows.append({"audio": clip.getvalue(), "label": label})
    return rows


@cache
def _sums() -> Contents:
    """Sums up to 20 + 20, each as an instruction, a preference pair and a choice of four."""
    rng, rows = np.random.default_rng(0), []
    for a, b in product(range(1, 21), repeat=2):
        near = [n for n in range(max(a + b - 4, 0), a + b + 5) if n != a + b]
        right, *wrong = (f" {n}" for n in (a + b, *rng.choice(near, 3, replace=False)))
        label = int(rng.integers(4))
        pair = {"prompt": f"{a} + {b} =", "response": right, "chosen": right, "rejected": wrong[0]}
        rows.append({**pair, "choices": [*wrong[:label], right, *wrong[label:]], "label": label})
    return rows


BUILT_IN: dict[str, Callable[[], Contents]] = {
    "python-docs": _python_docs,
    "digits": _digits,
    "whistles": _whistles,
    "sums": _sums,
}
