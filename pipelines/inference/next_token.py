"""A language model's graph as far as its logits, and how to give its tokens other places."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from plait.errors import InputError, located
from plait.ops import Size, Value
from plait.ops import tensor as T
from plait.ops.catalogue.attention import gqa
from plait.ops.graph import Arrays, Graph, Site
from plait.ops.mixing import mixer
from plait.ops.passes import select
from plait.ops.registry import known_op
from plait.ops.segments import POSITIONAL
from plait.ops.sizes import symbol
from plait.ops.spec import InputSpec, NodeSpec
from plait.ops.tracing import Proceed, tracer
from plait.ops.types import Precision, TensorType
from plait.pipelines.data.types import TOKENS
from plait.pipelines.models.edits.rewrites import LowRank
from plait.pipelines.models.model import Model
from plait.pipelines.models.preference import logits_in
from plait.pipelines.models.templates import up_to

LOGITS = "result"
PICKS, POSITIONS = "next-token-picks", "next-token-positions"
"""Inputs: which of the given tokens to predict from, and where each stands in its text."""
_PICKED = "next-token-picked"

_ATTENTION = [f"attention.{kind}" for kind in ("sdpa", "gqa", "mqa", "flash", "sliding_window")]


@dataclass(frozen=True)
class NextToken:
    """The part of a model that turns tokens [batch, time] into `LOGITS` [batch, time, vocab]."""

    model: Model
    batch: Size
    time: Size

    @staticmethod
    def of(model: Model) -> NextToken:
        model, logits = model.plain(), logits_in(model.spec, model.settings())
        if not logits or model.has_head:
            kind = f"has the head of the task {model.task!r}"
            kind = "is a classifier" if "classes" in model.sizes else kind
            kind = kind if model.has_head else "has no output `logits`"
            raise InputError(f"the model {kind}, so it cannot generate text")
        model = model.model_copy(update={"spec": up_to(model.spec, {LOGITS: logits})})
        inputs = {column: name for name, column in model.columns.items()}
        if TOKENS not in inputs or inputs.keys() - {TOKENS, "mask"}:
            raise InputError(
                f"generating needs a model of tokens alone, not of {', '.join(inputs)}"
            )
        shape = model.spec.inputs[inputs[TOKENS]].shape
        if len(shape) != 2 or not all(str(axis).isidentifier() for axis in shape):
            raise InputError("generating needs tokens of the shape [batch, time], neither fixed")
        with located("model.outputs.logits"):
            T.expect_axes(model.graph().outputs[LOGITS], "to generate, it", "batch, time, vocab")
        return NextToken(model, symbol(str(shape[0])), symbol(str(shape[1])))

    def picked(self) -> NextToken:
        """With logits [batch, picks, vocab]. No other position goes through a linear head."""
        logits = self.model.spec.outputs[LOGITS]
        head = self.model.spec.graph.get(logits)
        edited = any(logits in e.targets for e in self.model.edits if not isinstance(e, LowRank))
        if head and head.op == "projection.linear" and isinstance(head.inputs, str) and not edited:
            nodes = {
                _PICKED: _pick(head.inputs),
                logits: head.model_copy(update={"inputs": _PICKED}),
            }
        else:
            nodes, logits = {_PICKED: _pick(logits)}, _PICKED
        picks = InputSpec(shape=("picks",), dtype="int64")
        return self.extended({PICKS: picks}, nodes, {LOGITS: logits})

    def extended(
        self,
        inputs: Mapping[str, InputSpec],
        nodes: Mapping[str, NodeSpec],
        outputs: Mapping[str, str],
    ) -> NextToken:
        """With further inputs and nodes, and these outputs in place of its own."""
        spec = self.model.spec
        changes = {"inputs": {**spec.inputs, **inputs}, "graph": {**spec.graph, **nodes}}
        spec = spec.model_copy(update={**changes, "outputs": dict(outputs)})
        return replace(self, model=self.model.model_copy(update={"spec": spec}))

    def of_one_row(self, precision: Precision = "fp32", placing: Placing | None = None) -> Graph:
        sizes, rewrites = {str(self.batch): 1}, [placing] if placing else []
        graph = self.model.graph(precision=precision, sizes=sizes, rewrites=rewrites)
        return select(graph, self.model.spec.outputs)

    def inputs(self, tokens: Sequence[Sequence[int]]) -> Arrays:
        """The model's own, for rows of one length."""
        columns = {TOKENS: np.array(tokens), "mask": np.ones(np.shape(tokens), bool)}
        return {name: columns[key] for name, key in self.model.columns.items() if key in columns}


def _pick(reference: str) -> NodeSpec:
    return NodeSpec(op="shape.take", inputs=[reference, PICKS], config={"dim": 1})


@dataclass
class Placing:
    """A rewrite that tells positional ops where tokens stand, and attention what each may see.

    What it does not recognise it leaves alone, for `obstacle` to find.
    """

    batch: Size
    time: Size
    _handled: set[str] = field(default_factory=lambda: {_PICKED})

    def visible(self, site: Site) -> tuple[Value, Value, Value, Value]:
        """An attention's keys and values, their positions [batch, keys], and a boolean mask."""
        raise NotImplementedError

    def __call__(self, site: Site, proceed: Proceed) -> Any:
        given = {name: value for name, value in site.inputs.items() if value is not None}
        declared = known_op(site.op)
        if site.op in POSITIONAL and given.keys() == {"x"}:
            if self._spans(given["x"], POSITIONAL[site.op]):
                self._handled.add(site.path)
                positions = self.positions() + site.config.get("offset", 0)
                return proceed(replace(site, inputs={**given, "positions": positions}))
        elif site.op in _ATTENTION and site.config["causal"] and given.keys() == {"q", "k", "v"}:
            if all(self._spans(value, 4) for value in given.values()):
                self._handled.add(site.path)
                return self._attend(site)
        elif declared and declared.on_sequences == "tokenwise":
            self._handled.add(site.path)
        return proceed(site)

    def obstacle(self, graph: Graph) -> str | None:
        """Why the rewritten graph would not compute what the model does, if it would not."""
        if culprit := mixer(graph, self.time, self._handled):
            return f"{culprit} looks across positions"
        if not isinstance(self.batch, int) and (culprit := mixer(graph, self.batch, self._handled)):
            return f"{culprit} looks across rows"
        return None

    def positions(self) -> Value:
        return self.input(POSITIONS, self.batch, self.time)

    def input(self, name: str, *shape: Size) -> Value:
        current = tracer()
        if name not in current.inputs:
            current.input(name, TensorType("int64", shape))
        return current.inputs[name]

    def _attend(self, site: Site) -> Value:
        keys, values, positions, allowed = self.visible(site)
        if "window" in site.config:
            behind = self.positions()[:, None, :, None] - positions[:, None, None, :]
            allowed = allowed & (behind < site.config["window"])
        return gqa(site.inputs["q"], keys, values, allowed, scale=site.config["scale"])

    def _spans(self, x: object, axes: int) -> bool:
        if not (isinstance(x, Value) and x.ndim == axes):
            return False
        return (x.shape[0], x.shape[-2]) == (self.batch, self.time)
