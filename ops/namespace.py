"""Expands the nodes of a model's YAML, with the definitions and settings that they can see."""

from __future__ import annotations

import inspect
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any

from plait.errors import InputError, suggest
from plait.ops.expressions import mentioned, resolve
from plait.ops.findings import UNKNOWN, Blocked, Findings, is_known
from plait.ops.graph import Site, members
from plait.ops.registry import Op, Subgraph, bind_inputs, find_op
from plait.ops.schema import validate
from plait.ops.spec import Definition, NodeSpec, cycle_in, in_order, merged
from plait.ops.tracing import named, scope, tracer

_DETAILS = {"eps", "bias"}
"""Settings that a template hands to a slot only if its op takes them. Any other key, such as
`causal`, says what the part is to do, and must not be lost without a word."""


@dataclass(frozen=True)
class Namespace:
    """The definitions and settings that a piece of YAML can see."""

    definitions: Mapping[str, Definition]
    settings: Mapping[str, Any]
    outer: Namespace | None = None
    """The model's own namespace, which is what a named definition starts from."""
    findings: Findings = field(default_factory=lambda: Findings(goes_on=False))

    def build(self, graph: Mapping[str, NodeSpec], values: dict[str, Any]) -> None:
        """Add each node's result to `values`, which holds the inputs at first."""
        needs = {}
        for name, node in graph.items():
            with self._attempt(name, node):
                if name in values:
                    raise InputError(f"{name!r} names both an input and a node")
                values[name] = UNKNOWN
                needs[name] = list(self._sources(node.inputs))
        while cycle := cycle_in(needs):
            del needs[cycle[0]]
            with self._attempt(cycle[0], graph[cycle[0]]):
                raise InputError(f"these nodes form a cycle: {' -> '.join(cycle)}")
        for name in in_order(needs):
            if self.findings.gave_up:
                break
            with self._attempt(name, graph[name]):
                try:
                    values[name] = self._node(name, graph[name], values)
                except Blocked as blocked:
                    values[name] = blocked.result
        self.findings.results |= {tracer().qualify(name): x for name, x in values.items()}

    def dereference(self, data: Any, values: Mapping[str, Any]) -> Any:
        """`data` with each `node` or `node.output` replaced by its tensors."""
        data = resolve(data, self.settings)
        if isinstance(data, Mapping):
            return {key: self.dereference(part, values) for key, part in data.items()}
        if isinstance(data, list):
            return [self.dereference(part, values) for part in data]
        if not isinstance(data, str):
            return data
        name, *path = data.split(".")
        if name not in values:
            raise InputError(f"unknown node {name!r}", hint=suggest(name, values))
        result = values[name]
        for key in path:
            if result is UNKNOWN:
                break
            parts = members(result)
            by_position = {str(i): part for i, part in enumerate(parts.values())}
            if key not in parts and key not in by_position:
                raise InputError(f"{name} has no output {key!r}", hint=suggest(key, parts))
            result = {**by_position, **parts}[key]
        return result

    def subgraph(self, body: Any) -> Body:
        """A definition or op by name, an `{op, config}` mapping, or an inline definition."""
        if isinstance(body, Mapping) and "graph" in body:
            inline = validate(Definition, dict(body))
            return Body(self, "", inline, inline.config)
        node = validate(NodeSpec, {"op": body} if isinstance(body, str) else body)
        op, config = self._op_and_config(node)
        if definition := self.definitions.get(op):
            return Body(self.outer or self, op, definition, _settings(definition, config))
        return Body(self, op, None, config)

    def expand(
        self, definition: Definition, inputs: Mapping[str, Any], config: Mapping[str, Any]
    ) -> Any:
        inner = replace(self, settings={**self.settings, **config}, outer=self.outer or self)
        values = dict(inputs)
        inner.build(definition.graph, values)
        return inner.dereference(definition.output or list(definition.graph)[-1], values)

    def is_known(self, result: object) -> bool:
        return not self.findings.faults or is_known(result)

    def _attempt(self, name: str, node: NodeSpec) -> AbstractContextManager[None]:
        origin = replace(tracer().origin, path=tracer().qualify(name), op="")
        return self.findings.attempt(str(origin), origin.path, (name, node))

    def _sources(self, data: Any) -> Iterator[str]:
        data = resolve(data, self.settings)
        if isinstance(data, str):
            yield data.split(".")[0]
        for part in members(data).values():
            yield from self._sources(part)

    def _node(self, name: str, node: NodeSpec, values: Mapping[str, Any]) -> Any:
        path, enabled = tracer().qualify(name), resolve(node.when, self.settings)
        given = self.dereference(node.inputs, values)
        keywords = given if isinstance(given, dict) else {}
        args = [] if isinstance(given, dict) else given if isinstance(given, list) else [given]
        if not enabled:
            self.findings.bypassed.add(path)
            return next(iter([*args, *keywords.values()]), None)
        op, config = self.findings.ops[path] = self._op_and_config(node)
        if op in self.definitions:
            return self._use(name, op, _bind(self.definitions[op], args, keywords), config)
        declared = find_op(op, list(self.definitions))
        if declared.kind != "tensor":
            raise InputError(f"{op} is an {declared.kind}, and cannot be a node of a model")
        # Merging cannot delete, so a null takes out an input that a parent template gave.
        keywords = {key: value for key, value in keywords.items() if value is not None}
        if self.is_known(given):
            return declared.at(name)(*args, **keywords, **config)
        with scope(name, op):  # Its config may have a mistake of its own.
            declared.bind(args, {**keywords, **config})
            for body in config.values():
                if isinstance(body, Body):
                    body.check()
        return UNKNOWN

    def _use(self, name: str, op: str, inputs: Mapping[str, Any], config: Mapping[str, Any]) -> Any:
        """The node `name`, whose op is a definition."""
        definition, names = self.definitions[op], self.outer or self
        config = _settings(definition, config)
        if not self.is_known(inputs):
            with scope(name, op):
                return names.expand(definition, inputs, config)

        def expand(site: Site) -> Any:
            result = names.expand(definition, site.inputs, site.config)
            if not self.is_known(result):
                raise Blocked(result)
            return result

        return named(name, op, inputs, config, expand)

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


@dataclass(frozen=True, eq=False)
class Body:
    """A graph in an op's config, such as the one that `control.repeat` repeats."""

    names: Namespace
    op: str
    """Empty for a definition that is written in place."""
    definition: Definition | None
    config: Mapping[str, Any]

    def __call__(self, *args: Any) -> Any:
        if not self.definition:
            return find_op(self.op, list(self.names.definitions))(*args, **self.config)
        result = self.names.expand(self.definition, _bind(self.definition, args, {}), self.config)
        if not self.names.is_known(result):
            raise Blocked
        return result

    def check(self) -> None:
        """Find those of its mistakes that do not depend on its inputs."""
        if self.definition:
            unknown = dict.fromkeys(self.definition.inputs, UNKNOWN)
            self.names.expand(self.definition, unknown, self.config)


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
    given = {key: x for key, x in keywords.items() if x is not None or key in definition.inputs}
    return bind_inputs(declared, args, given)


def _settings(definition: Definition, config: Mapping[str, Any]) -> dict[str, Any]:
    for key in config:
        if key not in definition.config:
            raise InputError(f"{key}: unknown key", hint=suggest(key, definition.config))
    return {**definition.config, **config}
