"""A model's weights in its folder. Only what is new is written.

A tensor that another model already has stays in that model's file, which the folder links to. One
that is still as it was drawn is its seed and name. An index says which is where.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
from safetensors import SafetensorError

from plait.errors import InputError, StepError
from plait.ops.graph import Variable
from plait.ops.initial import Drawn, Init
from plait.ops.lazy import Weight, Weights
from plait.ops.sizes import show
from plait.pipelines.files import link_or_copy, write_tensors
from plait.pipelines.models.stored import Piece, Stored, TensorFile
from plait.pipelines.store.formats import Damaged, read_json, write_json
from plait.pipelines.store.weight_names import (
    Stem,
    base_digest,
    base_name,
    belongs_to,
    index_name,
    shard_name,
    single_name,
)

SHARD_BYTES = 2**30
"""A file ends before the tensor that would take it past this. It is in memory while written."""

Places: TypeAlias = dict[str, list[tuple[str, str, tuple[int, ...]]]]
"""For each tensor, the file, the key in it and the start of each piece."""
Blocks: TypeAlias = Mapping[str, Sequence[tuple[tuple[int, ...], Weight]]]
"""For each tensor, the start and the values of each piece."""


def open_weights(
    folder: Path,
    variables: Mapping[str, Variable] | None = None,
    stem: Stem = "model",
    *,
    shared: bool = False,
) -> Weights:
    """No tensor is read. One that is missing, extra or misshapen for `variables` is an error.

    `shared` says that the folder is a store's, whose files are never changed in place.
    """
    single, index = folder / single_name(stem), folder / index_name(stem)
    if not index.exists():
        file = TensorFile(single, shared)
        weights: Weights = {key: file.tensor(key) for key in file.header}
    elif single.exists():
        raise InputError(f"{folder} has both {single.name} and {index.name}", hint="remove one")
    else:
        weights = _indexed(index, stem, shared)
    if variables is not None:
        _check_against(variables, weights, index if index.exists() else single)
    return weights


def write_weights(folder: Path, weights: Mapping[str, Weight], stem: Stem = "model") -> None:
    drawn = {name: weight for name, weight in weights.items() if isinstance(weight, Drawn)}
    places = link_bases(folder, weights)
    known = {*places, *drawn}
    new = {n: [((0,) * len(w.shape), w)] for n, w in weights.items() if n not in known}
    places |= write_blocks(folder, stem, new, rank=0 if places or drawn else None)
    write_index(folder, stem, places, drawn)


def link_bases(folder: Path, weights: Mapping[str, Weight]) -> Places:
    """Link to the files that hold these weights, except those that are mostly of other use."""
    stored = {name: weight for name, weight in weights.items() if isinstance(weight, Stored)}
    used = Counter[TensorFile]()
    for piece in {piece for weight in stored.values() for piece in weight.pieces}:
        used[piece.file] += piece.size
    bases = {file for file, size in used.items() if file.shared and 2 * size >= _size(file)}
    places: Places = {}
    for name, weight in stored.items():
        if all(piece.file in bases for piece in weight.pieces):
            places[name] = [(_linked(folder, p.file), p.key, p.start) for p in weight.pieces]
    return places


def write_blocks(folder: Path, stem: Stem, blocks: Blocks, rank: int | None) -> Places:
    """One worker's shards. `rank` is None if they are all that the folder is to have."""
    keyed = {
        f"{name}@{index}" if index else name: (name, start, values)
        for name, pieces in blocks.items()
        for index, (start, values) in enumerate(pieces)
    }
    shards = in_shards({key: values for key, (_, _, values) in keyed.items()})
    single = rank is None and len(shards) <= 1
    places: Places = {}
    for number, shard in enumerate(shards or [{}] * single):
        file = single_name(stem) if single else shard_name(stem, rank or 0, number)
        write_arrays(folder / file, shard)
        for key in shard:
            name, start, _ = keyed[key]
            places.setdefault(name, []).append((file, key, start))
    return places


def write_index(
    folder: Path, stem: Stem, places: Places, drawn: Mapping[str, Drawn] | None = None
) -> None:
    if not (folder / single_name(stem)).exists():
        recipes = {name: _recipe(weight) for name, weight in sorted((drawn or {}).items())}
        fields = {"stored": dict(sorted(places.items())), "drawn": recipes}
        write_json(folder / index_name(stem), fields)


def in_shards(weights: Mapping[str, Weight]) -> list[Weights]:
    shards: list[Weights] = []
    room = 0
    for name, weight in weights.items():
        if not shards or weight.nbytes > room:
            shards.append({})
            room = SHARD_BYTES
        shards[-1][name] = weight
        room -= weight.nbytes
    return shards


def weight_files(names: Iterable[str], stem: Stem = "model") -> list[str]:
    """Those among the names of a model's files that hold its weights."""
    return sorted(name for name in names if belongs_to(stem, name))


def write_arrays(path: Path, arrays: Mapping[str, Weight]) -> None:
    # safetensors writes an array's memory as it lies, whatever its strides.
    contiguous = {name: np.asarray(array, order="C") for name, array in arrays.items()}
    try:
        write_tensors(path, contiguous, {"plait_format": "1"})
    except SafetensorError as error:
        raise StepError(f"cannot write {path}: {error}") from None


def _size(file: TensorFile) -> int:
    return sum(int(np.prod(shape)) for shape, _ in file.header.values())


def _linked(folder: Path, file: TensorFile) -> str:
    if not (target := folder / base_name(file.digest)).exists():
        link_or_copy(file.path, target)
    return target.name


def _recipe(drawn: Drawn) -> dict[str, Any]:
    return vars(drawn) | {"dtype": drawn.dtype.name, "init": drawn.init.model_dump()}


def _indexed(index: Path, stem: Stem, shared: bool) -> Weights:
    fields, weights = read_json(index), Weights()
    try:
        names = {file for pieces in fields["stored"].values() for file, _, _ in pieces}
        files = {
            name: TensorFile(index.with_name(name), shared or bool(base_digest(name)))
            for name in weight_files(names, stem)
        }
        for name, pieces in fields["stored"].items():
            weights[name] = Stored.of([Piece(files[f], key, tuple(at)) for f, key, at in pieces])
        for name, recipe in fields["drawn"].items():
            typed = {"dtype": np.dtype(recipe["dtype"]), "init": Init(**recipe["init"])}
            weights[name] = Drawn(**recipe | typed | {"shape": tuple(recipe["shape"])})
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, AttributeError) as error:
        raise Damaged(f"{index} is damaged ({error!r})") from None
    return weights


def _check_against(variables: Mapping[str, Variable], weights: Weights, path: Path) -> None:
    faults = [f"lacks {name}" for name in variables if name not in weights]
    faults += [f"has {name}, which is not used" for name in weights if name not in variables]
    faults += [
        f"has {name} as {show(weights[name].shape)}, not {show(variable.value.shape)}"
        for name, variable in variables.items()
        if name in weights and weights[name].shape != variable.value.shape
    ]
    if faults:
        more = f"; and {len(faults) - 8} more" if len(faults) > 8 else ""
        raise InputError(f"{path} {'; '.join(faults[:8])}{more}")
