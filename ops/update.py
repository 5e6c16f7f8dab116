"""The graph of one optimizer update: scale and clip the gradients, then apply each rule."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from pydantic import ConfigDict, Field

from plait.errors import InputError, located
from plait.ops import tensor as T
from plait.ops.graph import Graph, Origin
from plait.ops.patterns import covered
from plait.ops.registry import Op, find_op
from plait.ops.schema import Config, validate
from plait.ops.tracing import Tracer, scope
from plait.ops.types import Precision, TensorType

STATE = "optimizer"
"""A rule's state is called `optimizer.PARAMETER.SLOT`, on every backend and in checkpoints."""


class Group(Config):
    """Parameters chosen by name and by number of axes. Other keys change the rule's config."""

    model_config = ConfigDict(extra="allow")

    match: str | tuple[str, ...] = "**"
    ndim: tuple[int, ...] | None = None


class OptimizerSpec(Config):
    """A rule and, as the other keys, its config. A parameter follows its last matching group."""

    model_config = ConfigDict(extra="allow")

    op: str = "train.optimizer.adamw"
    groups: dict[str, Group | None] = Field(default_factory=dict)


@dataclass(frozen=True)
class Rule:
    op: Op[..., Any]
    config: Mapping[str, Any]


@dataclass(frozen=True)
class Update:
    """`graph` takes each weight and its `gradient.NAME`, the `count` that divides them, and `lr`.

    It outputs the new weights under their names, and `gradient_norm` from before clipping.
    """

    graph: Graph
    rules: Mapping[str, Rule]
    lr: float
    """The peak rate. A rule with another rate keeps its ratio to this one through the schedule."""
    clip: float | None


def build_update(
    model: Graph, spec: OptimizerSpec, clip: float | None = None, precision: Precision = "fp32"
) -> Update:
    if not model.trainable:
        raise InputError("the model has no trainable parameters")
    peak = _rule(spec.op, spec.model_extra or {}, STATE).config["lr"]
    if not peak > 0:
        raise InputError(f"should be greater than 0, got {peak}", place=f"{STATE}.lr")
    rules = _rules(model, spec)

    with Tracer(training=True, precision=precision, origin=Origin(STATE)).active() as recording:
        scalar = TensorType(recording.float, ())
        lr, count = recording.input("lr", scalar), recording.input("count", scalar)
        types = {name: model.parameters[name].value.type for name in rules}
        weights = {name: recording.input(name, type) for name, type in types.items()}
        sums = {name: recording.input(f"gradient.{name}", type) for name, type in types.items()}

        count = T.where(count > 0, count, 1)
        norm = T.sqrt(T.stack([(g * g).sum() for g in sums.values()]).sum()) / count
        scale = 1 / count if clip is None else T.minimum(clip / (norm + 1e-6), 1) / count
        outputs = {"gradient_norm": norm}
        for name, rule in rules.items():
            with scope(name, rule.op.id):
                rate = lr if rule.config["lr"] == peak else lr * (rule.config["lr"] / peak)
                outputs[name] = rule.op(
                    weights[name], sums[name] * scale, **{**rule.config, "lr": rate}
                )
        return Update(recording.finish(outputs), rules, peak, clip)


def _rules(model: Graph, spec: OptimizerSpec) -> dict[str, Rule]:
    shared = spec.model_extra or {}
    rules = dict.fromkeys(model.trainable, _rule(spec.op, shared, STATE))
    for key, group in spec.groups.items():
        if group is None:
            continue
        place = f"{STATE}.groups.{key}"
        rule = _rule(spec.op, {**shared, **(group.model_extra or {})}, place)
        with located(place):
            for name in covered(group.match, rules):
                if group.ndim is None or model.parameters[name].value.ndim in group.ndim:
                    rules[name] = rule
    return rules


def _rule(id: str, config: Mapping[str, Any], place: str) -> Rule:
    with located(f"{place}.op"):
        declared = find_op(id)
        if declared.kind != "optimizer":
            raise InputError(f"{id} is not an optimizer")
    return Rule(declared, dict(validate(declared.schema, dict(config), place)))
