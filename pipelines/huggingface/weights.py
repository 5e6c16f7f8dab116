"""A family's name map, applied in both directions."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping, Set
from functools import partial

import numpy as np

from plait.errors import InputError
from plait.ops.graph import Graph
from plait.ops.lazy import Derived, Weight, Weights, is_half, rows_of, widened
from plait.ops.sizes import show
from plait.ops.types import is_float
from plait.pipelines.data.types import TAG_IDS, TARGETS
from plait.pipelines.huggingface.families.family import Family
from plait.pipelines.models.heads import HEAD, POOLER
from plait.pipelines.models.tensors import listed, renamed

_LM_HEAD = "lm_head"
_EXPERT = "#"
_FUSED = re.compile(r"(.*)\{(.*)}(.*)")
_BUFFERS = re.compile(
    r".*\.(attn\.(masked_)?bias|position_ids|token_type_ids|inv_freq|num_batches_tracked)"
)
"""Constants that older checkpoints stored, and a count that batch norm keeps and does not use."""
_PRETRAINING = re.compile(
    r"(cls\.(predictions|seq_relationship)|vocab_(transform|layer_norm|projector)|pooler)\..*"
)
"""The heads that the encoders were pretrained with."""


def their_name(family: Family, graph: Graph, name: str) -> str:
    """What transformers calls one of the graph's parameters or layers."""
    heads = family.classifier
    if TARGETS in graph.inputs or TAG_IDS in graph.inputs:
        heads = {HEAD: _LM_HEAD if TARGETS in graph.inputs else family.tagger}
    in_body = renamed(family.renumber(graph, name) if family.renumber else name, family.names)
    if HEAD not in graph.sites and in_body:  # RoBERTa has one pooler with a head, and one without.
        return in_body
    return renamed(name, heads) or f"{family.body}.{in_body}"


def to_checkpoint(family: Family, graph: Graph, arrays: Weights) -> Weights:
    stored: Weights = {}
    for name, array in arrays.items():
        theirs = their_name(family, graph, name)
        if _EXPERT in theirs:
            for index in range(array.shape[0]):
                expert = Derived(array.shape[1:], array.dtype, partial(_expert, array, index))
                stored[theirs.replace(_EXPERT, str(index))] = expert
        elif len(parts := _unfused(theirs)) > 1:
            rows = array.shape[0] // len(parts)
            for index, part in enumerate(parts):
                stored[part] = rows_of(array, range(index * rows, (index + 1) * rows))
        elif name in family.batched:
            stored[theirs] = _reshaped(array, (1, *array.shape))
        else:
            stored[theirs] = _turned(family, name, array)
        if theirs.endswith(".running_mean"):
            stored[theirs.replace("running_mean", "num_batches_tracked")] = np.zeros((), np.int64)
    return stored


def from_checkpoint(
    family: Family, graph: Graph, stored: Mapping[str, Weight], new: Set[str]
) -> tuple[Weights, list[str]]:
    """The graph's parameters, and the names of the tensors of any other head.

    The nodes of a `new` head are not read. The pooler may be absent, unless a stored head reads
    it. Another head is refused, unless it served only for pretraining or a new one replaces it.
    """
    keeps_head = HEAD in graph.sites and not new
    wanted = [name for name in graph.variables if name.split(".")[0] not in new]
    arrays, lacking, unread = _matched(family, graph, stored, wanted)
    for name, array in arrays.items():
        if array.shape != (shape := graph.variables[name].value.shape):
            theirs = _usual(family, their_name(family, graph, name))
            found = f"{theirs} is {show(array.shape)}"
            raise InputError(f"{found}, but the config implies {show(shape)}")
    needed = (name for name in lacking if keeps_head or name.split(".")[0] != POOLER)
    if absent := [part for name in needed for part in lacking[name]]:
        raise InputError(f"the weights lack {listed(absent)}")
    if keeps_head and (copy := unread.pop(f"{_LM_HEAD}.weight", None)):
        _check_tied(stored[copy], arrays["embed.weight"])
    scopes = [theirs for ours, theirs in family.names.items() if ours != POOLER]
    body = tuple(f"{scope.split('.')[0]}." for scope in scopes)
    if stray := [name for usual, name in unread.items() if usual.startswith(body)]:
        raise InputError(f"the config has no place for the weights {listed(stray)}")
    other = [name for usual, name in unread.items() if not _served_pretraining(family, usual)]
    if other and not new:
        raise InputError(
            f"the weights {listed(other)} belong to a head that config.json does not name",
            hint="name its class under `architectures`. To train a new head on this body, give "
            "labelled data to experiment=classify",
        )
    return arrays, list(unread.values())


def under_our_names(
    family: Family, graph: Graph, stored: Mapping[str, Weight], wanted: Iterable[str]
) -> Weights:
    """For any graph: those of `wanted` that are stored, and what is left under its own names.

    What served only for pretraining is left out, and so is a copy of a tied head.
    """
    arrays, _, unread = _matched(family, graph, stored, wanted)
    if TARGETS in graph.inputs and "embed.weight" in arrays and f"{_LM_HEAD}.weight" in unread:
        _check_tied(stored[unread.pop(f"{_LM_HEAD}.weight")], arrays["embed.weight"])
    left = (name for usual, name in unread.items() if not _served_pretraining(family, usual))
    return arrays | {name: stored[name] for name in left}


def _matched(
    family: Family, graph: Graph, stored: Mapping[str, Weight], wanted: Iterable[str]
) -> tuple[Weights, dict[str, list[str]], dict[str, str]]:
    """The variables that are stored, the tensors that the others lack, and those left unread."""
    unread = {_usual(family, name): name for name in stored if not _BUFFERS.fullmatch(name)}
    arrays, lacking = {}, {}
    for name in wanted:
        theirs = _usual(family, their_name(family, graph, name))
        experts = range(int(graph.variables[name].value.shape[0]) if _EXPERT in theirs else 1)
        parts = [part.replace(_EXPERT, str(n)) for part in _unfused(theirs) for n in experts]
        if absent := [part for part in parts if part not in unread]:
            lacking[name] = absent
        else:
            found = [_floats(stored, unread.pop(part)) for part in parts]
            arrays[name] = _joined(family, name, theirs, found)
    return arrays, lacking, unread


def _served_pretraining(family: Family, name: str) -> bool:
    """RoBERTa's head has the name of a decoder's, whose every tensor counts."""
    of_masked_words = name.startswith(f"{_LM_HEAD}.") and not family.language_model
    return of_masked_words or bool(_PRETRAINING.fullmatch(name))


def _usual(family: Family, name: str) -> str:
    """The name without the body's prefix, which is optional, or an old name for a norm's part."""
    name = name.removeprefix(f"{family.body}.")
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _unfused(theirs: str) -> list[str]:
    found = _FUSED.fullmatch(theirs)
    return [found[1] + part + found[3] for part in found[2].split(",")] if found else [theirs]


def _joined(family: Family, name: str, theirs: str, parts: list[Weight]) -> Weight:
    """One of our variables, from the tensors that it is stored as."""
    first = parts[0]
    if len(shapes := {part.shape for part in parts}) > 1:
        raise InputError(f"the parts of {theirs} are {' and '.join(map(show, shapes))}")
    if _EXPERT in theirs:
        return _stacked(parts)
    if len(parts) > 1:
        return _reshaped(_stacked(parts), (len(parts) * first.shape[0], *first.shape[1:]))
    if name in family.batched and first.shape[:1] == (1,):
        return _reshaped(first, first.shape[1:])
    return _turned(family, name, first)


def _reshaped(array: Weight, shape: tuple[int, ...]) -> Weight:
    return Derived(shape, array.dtype, lambda: np.asarray(array).reshape(shape))


def _turned(family: Family, name: str, array: Weight) -> Weight:
    if not (family.transposed and name.startswith("layers.")):
        return array
    return Derived(array.shape[::-1], array.dtype, lambda: np.asarray(array).T)


def _stacked(parts: list[Weight]) -> Weight:
    dtypes = {part.dtype for part in parts}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype("float32")
    shape = (len(parts), *parts[0].shape)
    return Derived(shape, dtype, lambda: np.stack([np.asarray(each, dtype) for each in parts]))


def _expert(experts: Weight, index: int) -> Weight:
    return experts[index : index + 1][0]


def _floats(stored: Mapping[str, Weight], name: str) -> Weight:
    if not is_float((array := stored[name]).dtype.name):
        raise InputError(f"{name} is {array.dtype}", hint="use the unquantised model")
    return at_most_single(array)


def at_most_single(array: Weight) -> Weight:
    """In float32, unless it is in half precision, or a count."""
    if is_half(array.dtype.name) or array.dtype in ("float32", "int64"):
        return array
    return Derived(array.shape, np.dtype("float32"), lambda: array)


def _check_tied(head: Weight, embedding: Weight) -> None:
    if not np.array_equal(widened(head), widened(embedding)):
        raise InputError(
            f"the config ties {_LM_HEAD}.weight to the embedding, but their values differ",
            hint="set tie_word_embeddings to false in config.json",
        )
