"""What the files of a model's weights, and of an optimizer's state, are called.

model.safetensors              all of a model that fits one shard
model.index.json               for any other: where each tensor is
model-00002-00001.safetensors  a shard, by the worker that wrote it and its number
base-DIGEST.safetensors        a file of another model, some of whose tensors are this one's too
"""

from __future__ import annotations

import re
from pathlib import PurePosixPath
from typing import Literal, TypeAlias

Stem: TypeAlias = Literal["model", "optimizer"]
INDEX_SUFFIX = ".index.json"


def single_name(stem: Stem) -> str:
    return f"{stem}.safetensors"


def index_name(stem: Stem) -> str:
    return stem + INDEX_SUFFIX


def shard_name(stem: Stem, rank: int, number: int) -> str:
    return f"{stem}-{rank:05d}-{number:05d}.safetensors"


def base_name(digest: str) -> str:
    return f"base-{digest}.safetensors"


def base_digest(path: str) -> str | None:
    found = re.fullmatch(r"base-([0-9a-f]{64})\.safetensors", PurePosixPath(path).name)
    return found[1] if found else None


def writer_of(path: str) -> int:
    """The rank of the worker that wrote a file of a checkpoint."""
    found = re.search(r"-(\d{5})-\d{5}\.safetensors$", path)
    return int(found[1]) if found else 0


def belongs_to(stem: Stem, name: str) -> bool:
    """`name` is that of a file in the model's own folder."""
    own = re.fullmatch(rf"{stem}(\.index\.json|(-\d{{5}}-\d{{5}})?\.safetensors)", name)
    return bool(own or (stem == "model" and "/" not in name and base_digest(name)))
