"""Builds the graph that a model's YAML describes."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from plait.errors import InputError, located, suggest
from plait.ops.expressions import mentioned, resolve
from plait.ops.graph import Graph, Origin, Site, members
from plait.ops.registry import Op, Subgraph, bind_inputs, find_op
from plait.ops.schema import validate
from plait.ops.sizes import Size, symbol
from plait.ops.spec import Definition, InputSpec, ModelSpec, NodeSpec, in_order, merged
from plait.ops.tracing import Rewrite, Tracer, named, tracer
from plait.ops.types import Precision, TensorType, is_float

_DETAILS = {"eps", "bias"}
"""Settings that a template hands to a slot only if its op takes them. Any other key, such as
`causal`, says what the part is to do, and must not be lost without a word."""


def build_graph(
    spec: ModelSpec,
    sizes: Mapping[str, Size] | None = None,
    *,
    training: bool = False,
    precision: Precision = "fp32",
    rewrites: Sequence[Rewrite] = (),
    place: str = "model",
) -> Graph:
    """Check and expand `spec`.

    `sizes` gives values to input axes such as `batch`, and to settings that the spec leaves null,
    such as `vocab`. Input axes that it does not name stay symbolic.
    """
    sizes = sizes or {}
    given = {name: size for name, size in sizes.items() if spec.settings.get(name) is None}
    scope = Namespace(spec.definitions, {**spec.settings, **given})
    with located(f"{place}.tie"):
        ties = {name: to for name, to in resolve(spec.tie, scope.settings).items() if to}
    recording = Tracer(training, precision, ties, rewrites, Origin(root=place))
    with recording.active(), located(place):
        values: dict[str, Any] = {}
        for name, declared in spec.inputs.items():
            with located(f"{place}.inputs.{name}"):
                values[name] = recording.input(name, _input_type(declared, scope.settings, sizes))
        scope.build(spec.graph, values)
        with located(f"{place}.outputs"):
            outputs = scope.dereference(spec.outputs, values)
        graph = recording.finish(outputs)
    for name in (*ties, *ties.values()):
        if name not in recording.claimed:
            hint = suggest(name, recording.claimed)
            raise InputError(f"there is no parameter {name!r}", place=f"{place}.tie", hint=hint)
    return graph


def refuse_unused_settings(spec: ModelSpec, place: str, allowed: Sequence[str] = ()) -> None:
    """A setting that nothing reads is a misspelling, and would otherwise do nothing."""
    whole = spec.model_dump()
    used = mentioned(whole) | set(_slots(whole)) | set(allowed)
    for name, value in spec.settings.items():
        if name not in used and value is not None:
            hint = suggest(name, used | ModelSpec.model_fields.keys())
            raise InputError("nothing in the model uses this", place=f"{place}.{name}", hint=hint)


def _slots(data: object) -> Iterator[str]:
    if isinstance(data, Mapping):
        if isinstance(data.get("slot"), str):
            yield data["slot"]
        for part in data.values():
            yield from _slots(part)


def _input_type(
    declared: InputSpec, settings: Mapping[str, Any], sizes: Mapping[str, Size]
) -> TensorType:
    shape = []
    for size in resolve(declared.shape, settings):
        if isinstance(size, str) and size.isidentifier():
            size = sizes.get(size, symbol(size))
        if not isinstance(size, Size) or (isinstance(size, int) and size < 0):
            raise InputError(f"{size!r} is not a size")
        shape.append(size)
    return TensorType(tracer().float if is_float(declared.dtype) else declared.dtype, tuple(shape))


@dataclass(frozen=True)
class Namespace:
    """The definitions and settings that a piece of YAML can see."""

    definitions: Mapping[str, Definition]
    settings: Mapping[str, Any]
    outer: Namespace | None = None
    """The model's own namespace, which is what a named definition starts from."""

    def build(self, graph: Mapping[str, NodeSpec], values: dict[str, Any]) -> None:
        """Add each node's result to `values`, which holds the inputs at first."""
        if clash := graph.keys() & values.keys():
            raise InputError(f"{min(clash)!r} names both an input and a node")
        needs = {name: list(self._sources(node.inputs)) for name, node in graph.items()}
        for name in in_order(needs):
            with located(str(replace(tracer().origin, path=tracer().qualify(name), op=""))):
                values[name] = self._node(name, graph[name], values, list(graph))

    def dereference(self, data: Any, values: Mapping[str, Any], known: Sequence[str] = ()) -> Any:
        """`data` with each `node` or `node.output` replaced by its tensors."""
        data = resolve(data, self.settings)
        if isinstance(data, Mapping):
            return {key: self.dereference(part, values, known) for key, part in data.items()}
        if isinstance(data, list):
            return [self.dereference(part, values, known) for part in data]
        if not isinstance(data, str):
            return data
        name, *path = data.split(".")
        if name not in values:
            raise InputError(f"unknown node {name!r}", hint=suggest(name, {*values, *known}))
        result = values[name]
        for key in path:
            parts = members(result)
            by_position = {str(i): part for i, part in enumerate(parts.values())}
            if key not in parts and key not in by_position:
                raise InputError(f"{name} has no output {key!r}", hint=suggest(key, parts))
            result = {**by_position, **parts}[key]
        return result

    def subgraph(self, body: Any) -> Subgraph:
        """A definition or op by name, an `{op, config}` mapping, or an inline definition."""
        if isinstance(body, Mapping) and "graph" in body:
            inline = validate(Definition, dict(body))
            return lambda *args: self._expand(inline, _bind(inline, args, {}), inline.config)
        node = validate(NodeSpec, {"op": body} if isinstance(body, str) else body)
        op, config = self._op_and_config(node)

        def apply(*args: Any) -> Any:
            if op not in self.definitions:
                return find_op(op, list(self.definitions))(*args, **config)
            definition = self.definitions[op]
            inputs = _bind(definition, args, {})
            return (self.outer or self)._expand(definition, inputs, _settings(definition, config))

        return apply

    def _sources(self, data: Any) -> Iterator[str]:
        data = resolve(data, self.settings)
        if isinstance(data, str):
            yield data.split(".")[0]
        for part in members(data).values():
            yield from self._sources(part)

    def _node(self, name: str, node: NodeSpec, values: Mapping[str, Any], known: list[str]) -> Any:
        given = self.dereference(node.inputs, values, known)
        keywords = given if isinstance(given, dict) else {}
        args = [] if isinstance(given, dict) else given if isinstance(given, list) else [given]
        if not resolve(node.when, self.settings):
            return next(iter([*args, *keywords.values()]), None)
        op, config = self._op_and_config(node)
        if op not in self.definitions:
            declared = find_op(op, list(self.definitions))
            if declared.kind != "tensor":
                raise InputError(f"{op} is an {declared.kind}, and cannot be a node of a model")
            return declared.at(name)(*args, **keywords, **config)

        definition = self.definitions[op]

        def expand(site: Site) -> Any:
            return (self.outer or self)._expand(definition, site.inputs, site.config)

        inputs = _bind(definition, args, keywords)
        return named(name, op, inputs, _settings(definition, config), expand)

    def _op_and_config(self, node: NodeSpec) -> tuple[str, dict[str, Any]]:
        if node.slot:
            if node.slot not in self.settings:
                hint = suggest(node.slot, self.settings)
                raise InputError(f"unknown slot {node.slot!r}", hint=hint)
            filler = self.settings[node.slot]
            filler = {"op": filler} if isinstance(filler, str) else filler
            filled = validate(NodeSpec, filler, f"{tracer().origin.root}.{node.slot}")
            config = self._taken_by(filled, merged(node.config, filled.config), node.slot)
            node = filled.model_copy(update={"config": config})
        op = str(resolve(node.op, self.settings))
        base = resolve(node.base, self.settings) or {}
        if not isinstance(base, Mapping):
            raise InputError(f"base must be a mapping, got {base!r}")
        graphs = () if op in self.definitions else _graph_keys(find_op(op, list(self.definitions)))
        config = {}
        for key, value in merged(base, node.config).items():
            # A graph's own expressions wait until it is expanded, in its own namespace.
            if not (key in graphs and isinstance(value, Mapping)):
                value = resolve(value, self.settings)
            if value is not None:  # Null leaves the op's default.
                config[key] = self.subgraph(value) if key in graphs else value
        return op, config

    def _taken_by(self, filler: NodeSpec, config: Mapping[str, Any], slot: str) -> dict[str, Any]:
        """A slot's config, less the template's details that the op in it has no key for."""
        op = str(resolve(filler.op, self.settings))
        if op in self.definitions:
            keys = {*self.definitions[op].config}
        else:
            declared = find_op(op, list(self.definitions))
            keys = {*declared.signature.parameters}
        details = {key for key in _DETAILS - keys if mentioned(config.get(key))}
        kept = {key: value for key, value in config.items() if key not in details}
        unknown = [k for k in kept if k not in keys and resolve(kept[k], self.settings) is not None]
        if unknown:
            place = f"{tracer().origin.root}.{slot}"
            nulls = " ".join(f"++{place}.config.{key}=null" for key in unknown)
            close = suggest(unknown[0], keys) if len(unknown) == 1 else ""
            raise InputError(
                f"{', '.join(unknown)}: unknown key of {op}",
                place=f"{place}.config",
                hint=close
                if close.startswith("did you mean")
                else f"give the op that key or, if it does without, set {nulls}",
            )
        return kept

    def _expand(
        self, definition: Definition, inputs: Mapping[str, Any], config: Mapping[str, Any]
    ) -> Any:
        inner = Namespace(self.definitions, {**self.settings, **config}, self.outer or self)
        values = dict(inputs)
        inner.build(definition.graph, values)
        return inner.dereference(definition.output or list(definition.graph)[-1], values)


def _graph_keys(declared: Op[..., Any]) -> list[str]:
    fields = declared.schema.model_fields
    return [key for key, field in fields.items() if field.annotation in (Subgraph, Subgraph | None)]


def _bind(
    definition: Definition, args: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    try:
        declared = [inspect.Parameter(name, kind) for name in definition.inputs]
    except ValueError as error:
        raise InputError(f"a definition's input needs another name: {error}") from None
    return bind_inputs(declared, args, keywords)


def _settings(definition: Definition, config: Mapping[str, Any]) -> dict[str, Any]:
    for key in config:
        if key not in definition.config:
            raise InputError(f"{key}: unknown key", hint=suggest(key, definition.config))
    return {**definition.config, **config}
