"""Puts a task's head on a model's body, which is all that its `body_outputs` need."""

from __future__ import annotations

from collections.abc import Mapping
from functools import reduce
from typing import Any

from yaml import YAMLError

from plait.errors import InputError
from plait.ops.expressions import resolve
from plait.ops.graph import members
from plait.ops.schema import validate
from plait.ops.spec import InputSpec, ModelSpec, NodeSpec, merged
from plait.pipelines.data.task import Task
from plait.pipelines.data.types import TOKEN_TYPES, TOKENS
from plait.pipelines.models.templates import names_in, parsed, up_to

HEAD = "head"
"""The node that gives a template's logits."""
POOLER = "pooler"
"""An encoder's last layer, which may be missing from a model that was only pretrained."""

SEGMENT = "segment"
"""The node of an encoder that embeds which text of a pair a token is from."""
_TYPES = "aligned_types"
_IDS = InputSpec(dtype="int64", shape=("batch", "time"))

# What `pooled` means on a body that declares only `hidden`.
_LAST_TOKEN = """
inputs: {mask: {dtype: bool, shape: [batch, time]}}
graph: {pooled: {op: pooling.sequence, in: [hidden, mask], config: {mode: last}}}
"""


def head_nodes(spec: ModelSpec) -> set[str]:
    """The nodes that are no part of the body."""
    if not spec.body_outputs:
        return spec.graph.keys() & {HEAD}
    return spec.graph.keys() - up_to(spec, spec.body_outputs).graph.keys()


def for_pairs(spec: ModelSpec, *, pairs: bool) -> ModelSpec:
    """With the input `token_types` if rows are pairs and the body has a use for it, or without."""
    if (
        SEGMENT not in spec.graph
        or (resolve(spec.settings.get("segments"), spec.settings) or 0) < 2
    ):
        return spec
    if pairs == (_TYPES in spec.graph):
        return spec
    inputs = {name: given for name, given in spec.inputs.items() if name != TOKEN_TYPES}
    graph = {name: node for name, node in spec.graph.items() if name != _TYPES}
    graph[SEGMENT] = graph[SEGMENT].model_copy(update={"inputs": f"{_TYPES}.ids" if pairs else 0})
    if pairs:
        inputs[TOKEN_TYPES] = _IDS
        aligning = {"op": "masking.left_align", "in": [TOKEN_TYPES, "mask"]}
        graph[_TYPES] = NodeSpec.model_validate(aligning)
    return spec.model_copy(update={"inputs": inputs, "graph": graph})


def without_feeds(spec: ModelSpec, task: Task) -> ModelSpec:
    """With the body reading its own inputs again, and not what the head of `task` fed it."""
    head = _head_for(spec, task) if task.head and spec.body_outputs else {}
    feeds = {node: name for name, node in head.get("feeds", {}).items()}
    graph = {
        name: node.model_copy(update={"inputs": _renamed(node.inputs, feeds)})
        for name, node in spec.graph.items()
        if feeds and name not in head["graph"]
    }
    inputs = {TOKENS: _IDS} if TOKENS in feeds.values() and TOKENS in head.get("inputs", ()) else {}
    return spec.model_copy(update={"graph": spec.graph | graph, "inputs": spec.inputs | inputs})


def with_head(spec: ModelSpec, task: Task) -> ModelSpec:
    """The body of `spec` under the task's head, in place of any that it had."""
    place = f"the head of the task {task.name!r}"
    fields = _head_for(spec, task)
    feeds = fields.pop("feeds", {})
    head = validate(ModelSpec, fields, place)
    read = {*names_in([node.inputs for node in head.graph.values()]), *names_in(head.outputs)}
    read -= head.graph.keys()
    body_outputs = {name: to for name, to in spec.body_outputs.items() if name in read}
    nodes = {
        name: node.model_copy(update={"inputs": _renamed(node.inputs, body_outputs)})
        for name, node in head.graph.items()
    }
    outputs = _renamed(head.outputs, body_outputs)
    body = _body(spec, body_outputs, head)
    for name, node in body.graph.items():
        if name not in nodes:
            nodes[name] = node.model_copy(update={"inputs": _renamed(node.inputs, feeds)})
        elif nodes[name] != node:
            raise InputError(f"the body has a node {name!r} too", place=place, hint="rename yours")
    graph = {name: nodes[name] for name in (*body.graph, *head.graph)}
    # A penalty on the body, such as on its experts' imbalance, goes on to the new loss.
    for name, node in spec.graph.items():
        if node.op == "objective.penalty" and spec.outputs.get("loss") == name:
            loss, (*_, penalty) = outputs.get("loss"), members(node.inputs).values()
            tally = members(loss) or {"sum": f"{loss}.sum", "count": f"{loss}.count"}
            inputs = [tally["sum"], tally["count"], penalty]
            graph["penalised"] = node.model_copy(update={"inputs": inputs})
            outputs["loss"] = "penalised"
    changes = {
        "inputs": {**body.inputs, **head.inputs},
        "graph": graph,
        "outputs": outputs,
        "definitions": {**body.definitions, **head.definitions},
        "tie": {**body.tie, **head.tie},
        "settings": {**head.settings, **body.settings},
    }
    return body.model_copy(update=changes)


def _body(spec: ModelSpec, read: Mapping[str, str], head: ModelSpec) -> ModelSpec:
    """An encoder's pooler that the head does not read is set to null, and so waits for another."""
    needed = up_to(spec, read)
    if spec.settings.get(POOLER, False) is False or "pooled" not in spec.body_outputs:
        return needed
    body = up_to(spec, {**read, "pooled": spec.body_outputs["pooled"]})
    if (body.graph.keys() - needed.graph.keys()) & head.graph.keys():
        return needed
    return body.model_copy(update={"settings": {**spec.settings, POOLER: "pooled" in read or None}})


def with_own_logits(spec: ModelSpec, logits: str | None) -> ModelSpec:
    """With `logits` in place of the head's last layer, and without all that is then unused."""
    names = {HEAD: logits} if logits and HEAD in spec.graph else {}
    graph = {
        name: node.model_copy(update={"inputs": _renamed(node.inputs, names)})
        for name, node in spec.graph.items()
    }
    spliced = spec.model_copy(update={"graph": graph} | ({"body_outputs": {}} if names else {}))
    return up_to(spliced, _renamed(spec.outputs, names))


def _head_for(spec: ModelSpec, task: Task) -> dict[str, Any]:
    heads = dict.fromkeys(spec.body_outputs, task.head) if isinstance(task.head, str) else task.head
    text = next((text for output, text in heads.items() if output in spec.body_outputs), None)
    if text is None:
        raise InputError(
            f"declares nothing that the head of the task {task.name!r} can read",
            place="model.body_outputs",
            hint="name the body's last node, as in body_outputs: {hidden: NODE}",
        )
    try:
        head: dict[str, Any] = reduce(
            merged, map(parsed, [text] if isinstance(text, str) else text)
        )
        nodes = head["graph"]
        read = [head.get("outputs"), *(node.get("in") for node in nodes.values())]
    except (YAMLError, AttributeError, KeyError, TypeError) as error:
        message = f"the head of the task {task.name!r} is not YAML with a `graph` of nodes"
        raise InputError(f"{message} ({error})") from None
    if "pooled" in names_in(read) and "pooled" not in {*nodes, *spec.body_outputs}:
        return merged(parsed(_LAST_TOKEN), head)
    return head


def _renamed(references: Any, names: Mapping[str, str]) -> Any:
    if isinstance(references, Mapping):
        return {key: _renamed(part, names) for key, part in references.items()}
    if isinstance(references, list | tuple):
        return [_renamed(part, names) for part in references]
    return names.get(references, references)
