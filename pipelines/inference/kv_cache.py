"""A language model's graph, rewritten to give the next tokens' logits from a key-value cache."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from plait.ops import Value
from plait.ops import tensor as T
from plait.ops.graph import Graph, Site
from plait.ops.passes import select
from plait.ops.sizes import symbol
from plait.ops.tracing import tracer
from plait.ops.types import TensorType
from plait.pipelines.inference.next_token import LOGITS, NextToken, Placing
from plait.pipelines.models.model import Model

FILLED = "kv-cache-filled"
"""An input: the cache's positions 0, 1, ..., at least as far as any row has come."""
_CAPACITY = symbol("capacity")


@dataclass(frozen=True)
class Decoding:
    """The graph that gives each row's next token, and how it is fed."""

    model: NextToken
    graph: Graph
    """It gives `LOGITS` [batch, time, vocab], and each cache again."""
    caches: tuple[str, ...] = ()
    """Inputs [batch, capacity, heads, depth], which a call may overwrite."""
    obstacle: str | None = None
    """Why there is no cache, if so. The graph then takes one whole window, and `PICKS`."""

    @property
    def bytes_per_token(self) -> int:
        caches = (self.graph.inputs[name] for name in self.caches)
        return sum(int(TensorType(cache.dtype, cache.shape[2:]).nbytes) for cache in caches)


def decoding(model: Model) -> Decoding:
    next_token = NextToken.of(model)
    caching = _Caching(next_token.batch, next_token.time)
    graph = next_token.model.graph(rewrites=[caching])
    graph = replace(graph, outputs={LOGITS: graph.outputs[LOGITS], **caching.written})
    graph = select(graph, graph.outputs)
    if obstacle := caching.obstacle(graph):
        return Decoding(next_token, next_token.picked().of_one_row(), obstacle=obstacle)
    return Decoding(next_token, graph, tuple(caching.written))


@dataclass
class _Caching(Placing):
    """Each row has its own positions, and attends to its own row of the cache."""

    written: dict[str, Value] = field(default_factory=dict)

    def visible(self, site: Site) -> tuple[Value, Value, Value, Value]:
        filled = self.input(FILLED, symbol("filled"))
        caches = (self._write(f"{site.path}:{name}", site.inputs[name]) for name in "kv")
        keys, values = (T.narrow(cache, 1, 0, filled.shape[0]).swap(1, 2) for cache in caches)
        return keys, values, filled[None], filled <= self.positions()[:, None, :, None]

    def _write(self, name: str, new: Value) -> Value:
        batch, heads, time, depth = new.shape
        cache = tracer().input(name, TensorType(new.dtype, (batch, _CAPACITY, heads, depth)))
        slots = T.arange(batch)[:, None] * T.constant(_CAPACITY) + self.positions()
        self.written[name] = T.put(
            cache.reshape(batch * _CAPACITY, heads, depth),
            slots.reshape(batch * time),
            new.swap(1, 2).reshape(batch * time, heads, depth),
            donate=True,
        ).reshape(*cache.shape)
        return self.written[name]
