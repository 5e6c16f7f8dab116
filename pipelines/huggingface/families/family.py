"""The model families: for each, a template, its settings in config.json, and a name map."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from plait.ops.graph import Graph


class ConfigKey(NamedTuple):
    """A field of config.json, with the value that transformers gives it when it is absent."""

    name: str
    default: Any = None
    read: Callable[[Any], Any] | None = None
    """Checks a value that is no number, and gives the setting for it."""
    write: Callable[[Any], Any] | None = None


@dataclass(frozen=True)
class Family:
    """How the models of one `model_type` in transformers map onto a template."""

    model_type: str
    title: str
    """How the names of its classes in transformers begin."""
    template: str
    settings: Mapping[str, ConfigKey]
    """Where each of the template's settings is. A null leaves it to the template."""
    body: str
    """The prefix of the body's weights, in a checkpoint that has a head."""
    names: Mapping[str, str]
    """Our scopes and theirs, below `body`. `*` is a layer's number, and `#` an expert's.
    `{a,b}` stands for layers that are fused here."""
    classifier: Mapping[str, str] = field(default_factory=lambda: {"head": "score"})
    tagger: str = "score"
    """The name of the layer that gives each token its tag."""
    language_model: str | None = "ForCausalLM"
    """How the name of its class that generates text ends, if it has one."""
    constants: Mapping[str, Any] = field(default_factory=dict)
    """Settings that are the same in all its models."""
    only: Mapping[str, Any] = field(default_factory=dict)
    """Fields that change the maths, with the one value that the template implements."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names that transformers takes for a field, each with the usual one."""
    harmless: tuple[str, ...] = ()
    """Fields of its own that change nothing in the body, nor in a head that is implemented."""
    pretraining: tuple[str, ...] = ()
    """How the names of its classes end whose head served only to pretrain the body."""
    transposed: bool = False
    """Whether the layers' matrices are stored as [in, out]."""
    batched: tuple[str, ...] = ()
    """Our parameters that are stored with one more axis, of size 1, in front."""
    renumber: Callable[[Graph, str], str] | None = None
    """Rewrites one of our names before `names` applies, where layers are counted in another way."""
    implied: Mapping[ConfigKey, Callable[[Mapping[str, Any]], Any]] = field(default_factory=dict)
    """Fields that the template works out from its settings, and so must be just that."""
    image_processor: str | None = None
    """For a family that reads images, how the name of its usual processor begins."""
