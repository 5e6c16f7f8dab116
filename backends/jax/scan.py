"""Makes one `lax.scan` of consecutive equal layers, so that XLA compiles one of them."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

import jax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from plait.backends.interpreter import Frame, Instruction, Routine, instruction
from plait.backends.jax.kernels import LOWERINGS
from plait.backends.layers import LayerSpan, hoisted_spans
from plait.ops.graph import Graph, Node, nodes
from plait.ops.value import Value

Column: TypeAlias = tuple[Value, ...]
"""The same value in each of several equal layers."""
Role: TypeAlias = Literal["shared", "own"] | int
"""Of a layer's argument. A number says which result of the layer before it is."""

_COSTLY = {"matmul", "grouped_matmul", "conv", "conv_transpose", "solve", "fft", "argsort"}
_KEPT = "kept"


@dataclass
class Run:
    """Consecutive layers that are equal and wired alike, or else one span."""

    spans: list[LayerSpan]
    roles: tuple[Role, ...] = ()
    made: set[Value] = field(default_factory=set)

    @property
    def columns(self) -> list[Column]:
        """The arguments of which each layer has its own, such as weights."""
        own = [i for i, role in enumerate(self.roles) if role == "own"]
        return [tuple(span.arguments[i] for span in self.spans) for i in own]

    def roles_of(self, span: LayerSpan, trained: Collection[Value]) -> tuple[Role, ...] | None:
        """If it can be the next layer. A frozen layer is unlike one that is trained."""
        last = self.spans[-1]
        if not (span.layer and last.layer and span.structure == last.structure):
            return None
        roles: list[Role] = []
        for before, value in zip(last.arguments, span.arguments, strict=True):
            if value in last.results:
                roles.append(last.results.index(value))
            elif value in self.made or (value in trained) != (before in trained):
                return None
            else:
                roles.append("shared" if value is before else "own")
        return tuple(roles) if self.roles in ((), tuple(roles)) else None


def runs(lowered: Graph, wrt: Collection[str]) -> list[Run]:
    sources = lowered.sources
    trained = {sources[name] for name in wrt}
    found: list[Run] = []
    for span in hoisted_spans(nodes(lowered.body), lowered.results, lowered.layers):
        if found and (roles := found[-1].roles_of(span, trained)):
            found[-1].spans.append(span)
            found[-1].roles = roles
        else:
            found.append(Run([span]))
        found[-1].made.update(span.results)
    return found


def scanned(run: Run, *, recompute: bool) -> Instruction:
    """Gives the last layer's results, and then each result's column. XLA drops those unread."""
    first, roles = run.spans[0], run.roles
    # Nothing is fused across a loop's edge, so it would otherwise keep every intermediate value.
    policy = None if recompute else jax.checkpoint_policies.save_only_these_names(_KEPT)
    layer = checkpointed(first, policy=policy, prevent_cse=False)
    columns = iter(run.columns)
    inputs = [
        next(columns) if role == "own" else value
        for role, value in zip(roles, first.arguments, strict=True)
    ]
    carried = {i: role for i, role in enumerate(roles) if isinstance(role, int)}

    def function(frame: Frame, *arguments: Array) -> list[Array]:
        def step(state: Any, own: dict[int, Array]) -> Any:
            inner = replace(frame, key=state[0])
            results = layer(inner, *(dict(enumerate(arguments)) | state[1] | own).values())
            return (inner.key, {i: results[role] for i, role in carried.items()}), results

        start = {i: arguments[i] for i in carried}
        stacks = {i: arguments[i] for i, role in enumerate(roles) if role == "own"}
        (frame.key, carry), ys = lax.scan(step, (frame.key, start), stacks, len(run.spans))
        return [*carry.values(), *ys]

    last = [run.spans[-1].results[role] for role in carried.values()]
    results = zip(*(span.results for span in run.spans), strict=True)
    return Instruction(function, tuple(inputs), (*last, *results))


def checkpointed(span: LayerSpan, **options: Any) -> Callable[..., tuple[Array, ...]]:
    """The span, computed again for the backward pass. `options` are `jax.checkpoint`'s."""
    layer = Routine(span.arguments, [_named(node) for node in span.body], span.results)

    def run(frame: Frame, *arguments: Array) -> tuple[Array, ...]:
        def pure(key: Array, *given: Array) -> tuple[Array, tuple[Array, ...]]:
            inner = replace(frame, key=key)
            results = layer(inner, *given)
            return inner.key, results

        frame.key, results = jax.checkpoint(pure, **options)(frame.key, *arguments)
        return tuple(results)

    return run


def _named(node: Node) -> Instruction:
    """What is costly to compute again gets a name, by which a policy can keep it."""
    plain, name = instruction(node, LOWERINGS), node.operation.name
    if not (name in _COSTLY or name.startswith("attention.") or node.blocks or node.random):
        return plain

    def function(frame: Frame, *inputs: Array) -> Sequence[Array] | Array:
        return checkpoint_name(plain.function(frame, *inputs), _KEPT)

    return replace(plain, function=function)
