"""How ResNet's settings and weights map onto Plait's."""

import re
from collections.abc import Mapping
from typing import Any

from plait.errors import InputError
from plait.ops.graph import Graph
from plait.pipelines.huggingface.families.family import ConfigKey, Family

_STAGES = 4
_EXPANSIONS = {"basic": 1, "bottleneck": 4}


def _depths(depths: Any) -> list[int]:
    is_list = isinstance(depths, list | tuple) and 1 <= len(depths) <= _STAGES
    if not (is_list and all(isinstance(depth, int) and depth > 0 for depth in depths)):
        raise InputError(f"depths should count the blocks of 1 to {_STAGES} stages")
    return [*depths, *[0] * (_STAGES - len(depths))]


def _block(kind: Any) -> str:
    if kind not in list(_EXPANSIONS):
        raise InputError(f"layer_type should be {' or '.join(_EXPANSIONS)}")
    return kind


def _hidden_sizes(settings: Mapping[str, Any]) -> list[int]:
    first = settings["width"] * _EXPANSIONS.get(settings["block"], 1)
    return [first * 2**stage for stage, depth in enumerate(settings["depths"]) if depth]


def _renumbered(graph: Graph, name: str) -> str:
    """transformers counts from 0 the stages, each one's blocks, and each block's units."""
    if not (found := re.fullmatch(r"stage(\d)\.(?:entry|rest\.(\d+))\.(\w+)\.(.+)", name)):
        return name
    stage, after_entry, unit, rest = found.groups()
    block = 0 if after_entry is None else int(after_entry) + 1
    units = [each for each in ("first", "middle", "last") if f"stage1.entry.{each}" in graph.sites]
    return f"{int(stage) - 1}.{block}.{unit if unit == 'skip' else units.index(unit)}.{rest}"


RESNET = Family(
    "resnet",
    "ResNet",
    template="resnet",
    settings={
        "channels": ConfigKey("num_channels", 3),
        "width": ConfigKey("embedding_size", 64),
        "depths": ConfigKey("depths", (3, 4, 6, 3), _depths, lambda each: [n for n in each if n]),
        "block": ConfigKey("layer_type", "bottleneck", _block),
    },
    implied={ConfigKey("hidden_sizes", (256, 512, 1024, 2048)): _hidden_sizes},
    body="resnet",
    renumber=_renumbered,
    names={
        "stem.conv": "embedder.embedder.convolution",
        "stem.norm": "embedder.embedder.normalization",
        "*.*.skip.conv": "encoder.stages.*.layers.*.shortcut.convolution",
        "*.*.skip.norm": "encoder.stages.*.layers.*.shortcut.normalization",
        "*.*.*.conv": "encoder.stages.*.layers.*.layer.*.convolution",
        "*.*.*.norm": "encoder.stages.*.layers.*.layer.*.normalization",
    },
    classifier={"head": "classifier.1"},
    language_model=None,
    image_processor="ConvNext",
    constants={"stem": 7, "image_size": 224},
    only={
        "hidden_act": "relu",
        "downsample_in_first_stage": False,
        "downsample_in_bottleneck": False,
        "is_decoder": False,
    },
    # The last three choose what it gives as another model's backbone.
    harmless=("tie_word_embeddings", "stage_names", "out_features", "out_indices"),
)
