"""Builds the graph that a model's YAML describes."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from plait.errors import InputError, located, suggest
from plait.ops.expressions import mentioned, resolve
from plait.ops.findings import UNKNOWN, Findings
from plait.ops.graph import Graph, Origin
from plait.ops.namespace import Namespace
from plait.ops.sizes import Size, symbol
from plait.ops.spec import InputSpec, ModelSpec
from plait.ops.tracing import Rewrite, Tracer, tracer
from plait.ops.types import Precision, TensorType, is_float


def build_graph(
    spec: ModelSpec,
    sizes: Mapping[str, Size] | None = None,
    *,
    training: bool = False,
    precision: Precision = "fp32",
    rewrites: Sequence[Rewrite] = (),
    place: str = "model",
) -> Graph:
    """Check and expand `spec`. The error that refuses it lists all its mistakes.

    `sizes` gives values to input axes such as `batch`, and to settings that the spec leaves null,
    such as `vocab`. Input axes that it does not name stay symbolic.
    """
    recording = Tracer(training, precision, rewrites=rewrites, origin=Origin(root=place))
    graph, findings = assemble(spec, sizes or {}, recording)
    findings.refuse_faults()
    return graph


def assemble(
    spec: ModelSpec, sizes: Mapping[str, Size], recording: Tracer
) -> tuple[Graph, Findings]:
    """All of the graph that depends on no mistake. It is fit to run only if there is none."""
    place, findings = recording.origin.root, Findings()
    given = {name: size for name, size in sizes.items() if spec.settings.get(name) is None}
    names = Namespace(spec.definitions, {**spec.settings, **given}, findings=findings)
    with findings.attempt(f"{place}.tie"):
        recording.ties = {name: to for name, to in resolve(spec.tie, names.settings).items() if to}
    values: dict[str, Any] = dict.fromkeys(spec.inputs, UNKNOWN)
    outputs = {}
    with recording.active():
        for name, declared in spec.inputs.items():
            with findings.attempt(f"{place}.inputs.{name}", name):
                values[name] = recording.input(name, _input_type(declared, names.settings, sizes))
        names.build(spec.graph, values)
        for name, reference in spec.outputs.items():
            with findings.attempt(f"{place}.outputs.{name}"):
                outputs[name] = names.dereference(reference, values)
    # A node with a mistake may not have come to its parameters.
    for name in () if findings.faults else (*recording.ties, *recording.ties.values()):
        with findings.attempt(f"{place}.tie"):
            if name not in recording.claimed:
                hint = suggest(name, recording.claimed)
                raise InputError(f"there is no parameter {name!r}", hint=hint)
    with located(place):
        return recording.finish(outputs), findings


def refuse_unused_settings(spec: ModelSpec, place: str, allowed: Sequence[str] = ()) -> None:
    """A setting that nothing reads is a misspelling, and would otherwise do nothing."""
    whole = spec.model_dump()
    used = mentioned(whole) | set(_slots(whole)) | set(allowed)
    findings = Findings()
    for name, value in spec.settings.items():
        if name not in used and value is not None:
            with findings.attempt(f"{place}.{name}"):
                hint = suggest(name, used | ModelSpec.model_fields.keys())
                raise InputError("nothing in the model uses this", hint=hint)
    findings.refuse_faults()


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
