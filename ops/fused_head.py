"""Finds each output head whose logits only a cross-entropy reads, and makes one call of the two.

The call is one of `train.loss.linear_cross_entropy`, for which a backend may have a kernel that
works in chunks of rows. Its config also says whether the losses are `summed`: every loss that is
not ignored then gets the same gradient, so a kernel can make its inputs' gradients with each
chunk's loss, and scale them later. If not, its backward pass must compute the logits again.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace

from plait.ops.graph import Call, Graph, Node, calls, nodes
from plait.ops.passes import live_nodes
from plait.ops.types import is_float, promote
from plait.ops.value import Value

FUSED_HEAD = "train.loss.linear_cross_entropy"


def fuse_heads(graph: Graph, fewest_classes: int) -> Graph:
    """The same computation. The heads' own nodes stay, and are dead once a kernel is chosen."""
    losses = [call for call in calls(graph.body) if _is_large_loss(call, fewest_classes)]
    if not losses:
        return graph
    flow = _DataFlow(graph)
    changes: dict[Node | Call, Call | None] = {}
    for loss in losses:
        if loss.outputs[0] in flow.makers and (fused := _fused(loss, flow)):
            changes |= {**dict.fromkeys(fused.body), loss: fused}
    return replace(graph, body=tuple(_replaced(graph.body, changes)))


class _DataFlow:
    """What makes and what reads each value that the results need."""

    def __init__(self, graph: Graph) -> None:
        live = live_nodes(list(nodes(graph.body)), graph.results)
        self.results = set(graph.results)
        self.order = {node: index for index, node in enumerate(live)}
        self.makers = {value: node for node in live for value in node.outputs}
        self.linears = {c.outputs[0]: c for c in calls(graph.body) if c.op == "projection.linear"}
        self.readers: defaultdict[Value, list[Node]] = defaultdict(list)
        for node in live:
            for value in node.inputs:
                self.readers[value].append(node)

    def operands(self, operation: str, value: Value) -> tuple[Value, ...]:
        """Empty unless that operation made the value."""
        maker = self.makers.get(value)
        return maker.inputs if maker and maker.operation.name == operation else ()

    def before_cast(self, value: Value) -> Value:
        return next((x for x in self.operands("cast", value) if is_float(x.dtype)), value)

    def same(self, a: Value, b: Value) -> bool:
        """Whether they are computed alike from the same values and numbers."""
        first, second = self.makers.get(a), self.makers.get(b)
        if a is b or not (first and second):
            return a is b
        return (
            first.operation is second.operation
            and first.operation.name in ("scalar", "equal", "bitwise_xor")
            and first.attributes == second.attributes
            and all(map(self.same, first.inputs, second.inputs))
        )


def _is_large_loss(call: Call, fewest_classes: int) -> bool:
    if call.op != "train.loss.cross_entropy" or call.config["reduction"] != "none":
        return False
    classes = call.tensors["logits"].shape[-1]
    large = isinstance(classes, int) and classes >= fewest_classes
    return large and not is_float(call.tensors["target"].dtype)


def _fused(loss: Call, flow: _DataFlow) -> Call | None:
    wide, (losses,) = loss.tensors["logits"], loss.outputs
    logits = flow.before_cast(wide)
    terms = (logits,) if logits in flow.linears else flow.operands("add", logits)
    if not terms or not all(x in flow.linears and x.type == logits.type for x in terms):
        return None
    head, *lora = (flow.linears[term].tensors for term in terms)
    narrowed = wide.dtype != promote(logits.dtype, "float32") or head["x"].dtype != logits.dtype
    if narrowed or any("bias" in each for each in lora):
        return None

    predictions = [
        node
        for node in flow.readers[logits]
        if node.operation.name == "argmax"
        and node.attributes["dim"] == logits.ndim - 1
        and flow.order[node] > flow.order[flow.makers[losses]]
    ][:1]
    inside = {*nodes(loss.body), *predictions, flow.makers[logits], flow.makers[wide]}
    if any(x in flow.results or set(flow.readers[x]) - inside for x in (*terms, logits, wide)):
        return None

    tensors = {**head, "target": loss.tensors["target"]}
    for each in lora:
        tensors |= {"low": each["x"], "low_weight": each["weight"]}
    # The kernel casts these itself, so that it can add up their gradients in their own type.
    for name in tensors.keys() & {"weight", "bias", "low_weight"}:
        tensors[name] = flow.before_cast(tensors[name])
    config = {
        "ignore_index": loss.config["ignore_index"],
        "label_smoothing": loss.config["label_smoothing"],
        "predicts": bool(predictions),
        "summed": _is_summed(losses, flow),
    }
    outputs = (losses, *(node.outputs[0] for node in predictions))
    return Call(FUSED_HEAD, tensors, config, outputs, (loss, *predictions), loss.origin, None)


def _is_summed(losses: Value, flow: _DataFlow) -> bool:
    """Whether they are only added up, after at most masking those that are ignored anyway."""
    counted = flow.makers[losses].inputs[0]

    def only_added(value: Value) -> bool:
        return value.ndim == 0 or all(
            (node.operation.name in ("sum", "add") or masks(node)) and only_added(node.outputs[0])
            for node in flow.readers[value]
        )

    def masks(node: Node) -> bool:
        if node.operation.name != "where":
            return False
        condition, kept, otherwise = node.inputs
        return kept is losses and not otherwise.ndim and flow.same(condition, counted)

    return only_added(losses)


def _replaced(
    body: Iterable[Node | Call], changes: Mapping[Node | Call, Call | None]
) -> Iterator[Node | Call]:
    for item in body:
        if item in changes:
            yield from filter(None, [changes[item]])
        elif isinstance(item, Call):
            yield replace(item, body=tuple(_replaced(item.body, changes)))
        else:
            yield item
