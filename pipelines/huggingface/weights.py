"""A family's name map, applied in both directions."""

from __future__ import annotations

import re
from collections.abc import Mapping, Set
from functools import partial

import numpy as np

from plait.errors import InputError
from plait.ops.graph import Graph
from plait.ops.lazy import Derived, Weight, Weights, is_half, widened
from plait.ops.sizes import show
from plait.ops.types import is_float
from plait.pipelines.data.types import TARGETS
from plait.pipelines.huggingface.families.family import Family
from plait.pipelines.models.heads import HEAD, POOLER
from plait.pipelines.models.tensors import listed, renamed

_LM_HEAD = "lm_head"
_EXPERT = "#"
_BUFFERS = re.compile(r".*\.(attn\.(masked_)?bias|position_ids|token_type_ids|inv_freq)")
"""Constants that older checkpoints stored."""
_PRETRAINING = re.compile(
    r"(cls\.(predictions|seq_relationship)|vocab_(transform|layer_norm|projector))\..*"
)
"""The heads that BERT and DistilBERT were pretrained with."""


def their_name(family: Family, graph: Graph, name: str) -> str:
    """What transformers calls one of the graph's parameters or layers."""
    heads = {HEAD: _LM_HEAD} if TARGETS in graph.inputs else family.classifier
    body = f"{family.body}." if HEAD in graph.sites else ""
    return renamed(name, heads) or f"{body}{renamed(name, family.names)}"


def to_checkpoint(family: Family, graph: Graph, arrays: Weights) -> Weights:
    stored: Weights = {}
    for name, array in arrays.items():
        theirs = their_name(family, graph, name)
        if _EXPERT in theirs:
            for index in range(array.shape[0]):
                expert = Derived(array.shape[1:], array.dtype, partial(_expert, array, index))
                stored[theirs.replace(_EXPERT, str(index))] = expert
        else:
            stored[theirs] = _turned(family, name, array)
    return stored


def from_checkpoint(
    family: Family, graph: Graph, stored: Mapping[str, Weight], new: Set[str]
) -> tuple[Weights, list[str]]:
    """The graph's parameters, and the names of the tensors of any other head.

    The nodes of a `new` head are not read. The pooler may be absent, unless a stored head reads
    it. Another head is refused, unless it served only for pretraining or a new one replaces it.
    """
    unread = {_usual(family, name): name for name in stored if not _BUFFERS.fullmatch(name)}
    keeps_head = HEAD in graph.sites and not new
    arrays, absent = {}, []
    for name, variable in graph.parameters.items():
        scope = name.split(".")[0]
        if scope in new:
            continue
        theirs = _usual(family, their_name(family, graph, name))
        experts = range(int(variable.value.shape[0]) if _EXPERT in theirs else 1)
        parts = [theirs.replace(_EXPERT, str(index)) for index in experts]
        if lacking := [part for part in parts if part not in unread]:
            absent += [] if scope == POOLER and not keeps_head else lacking
            continue
        found = [_floats(stored, unread.pop(part)) for part in parts]
        array = _stacked(found) if _EXPERT in theirs else _turned(family, name, found[0])
        if array.shape != variable.value.shape:
            raise InputError(
                f"{theirs} is {show(array.shape)}, but the config implies "
                f"{show(variable.value.shape)}"
            )
        arrays[name] = array
    if absent:
        raise InputError(f"the weights lack {listed(absent)}")
    if keeps_head and (copy := unread.pop(f"{_LM_HEAD}.weight", None)):
        _check_tied(stored[copy], arrays["embed.weight"])
    scopes = [theirs for ours, theirs in family.names.items() if not (new and ours == POOLER)]
    body = tuple(f"{scope.split('.')[0]}." for scope in scopes)
    if stray := [name for usual, name in unread.items() if usual.startswith(body)]:
        raise InputError(f"the config has no place for the weights {listed(stray)}")
    other = [name for usual, name in unread.items() if not _PRETRAINING.fullmatch(usual)]
    if other and not new:
        raise InputError(
            f"the weights {listed(other)} belong to a head that config.json does not name",
            hint="name its class under `architectures`. To train a new head on this body, give "
            "labelled data to experiment=classify",
        )
    return arrays, list(unread.values())


def _usual(family: Family, name: str) -> str:
    """The name without the body's prefix, which is optional, or an old name for a norm's part."""
    name = name.removeprefix(f"{family.body}.")
    return name.replace("Norm.gamma", "Norm.weight").replace("Norm.beta", "Norm.bias")


def _turned(family: Family, name: str, array: Weight) -> Weight:
    if not (family.transposed and name.startswith("layers.")):
        return array
    return Derived(array.shape[::-1], array.dtype, lambda: np.asarray(array).T)


def _stacked(experts: list[Weight]) -> Weight:
    if len(shapes := {expert.shape for expert in experts}) > 1:
        raise InputError(f"the experts of one layer are {' and '.join(map(show, shapes))}")
    dtypes = {expert.dtype for expert in experts}
    dtype = dtypes.pop() if len(dtypes) == 1 else np.dtype("float32")
    shape = (len(experts), *experts[0].shape)
    return Derived(shape, dtype, lambda: np.stack([np.asarray(each, dtype) for each in experts]))


def _expert(experts: Weight, index: int) -> Weight:
    return experts[index : index + 1][0]


def _floats(stored: Mapping[str, Weight], name: str) -> Weight:
    if not is_float((array := stored[name]).dtype.name):
        raise InputError(f"{name} is {array.dtype}", hint="use the unquantised model")
    return at_most_single(array)


def at_most_single(array: Weight) -> Weight:
    """In float32, unless it is in half precision."""
    if is_half(array.dtype.name) or array.dtype == "float32":
        return array
    return Derived(array.shape, np.dtype("float32"), lambda: array)


def _check_tied(head: Weight, embedding: Weight) -> None:
    if not np.array_equal(widened(head), widened(embedding)):
        raise InputError(
            f"the config ties {_LM_HEAD}.weight to the embedding, but their values differ",
            hint="set tie_word_embeddings to false in config.json",
        )
