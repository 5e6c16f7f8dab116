"""One optimizer update, as two graphs: what each micro-batch adds up, and what the sums move."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from pydantic import ConfigDict, Field

from plait.errors import InputError, located
from plait.ops import tensor as T
from plait.ops.catalogue.optimizers import STATE
from plait.ops.graph import Graph, Origin, calls, flatten, nodes
from plait.ops.matrices import hidden_matrices
from plait.ops.mixing import mixer
from plait.ops.passes import select
from plait.ops.patterns import covered
from plait.ops.registry import Op, find_op
from plait.ops.schema import Config, validate
from plait.ops.sizes import Shape, Symbolic, show, symbol
from plait.ops.tracing import Tracer, scope, tracer
from plait.ops.types import Precision, TensorType
from plait.ops.value import Value

LOSS_SUM, LOSS_COUNT = "loss.sum", "loss.count"


class Group(Config):
    """Parameters chosen by name and by number of axes. Other keys change the rule's config."""

    model_config = ConfigDict(extra="allow")

    match: str | tuple[str, ...] = "**"
    ndim: tuple[int, ...] | None = None
    op: str | None = None
    """Another rule, which starts from its own defaults and the optimizer's `lr`."""


class OptimizerSpec(Config):
    """A rule and, as the other keys, its config. A parameter follows its last matching group."""

    model_config = ConfigDict(extra="allow")

    op: str = "train.optimizer.adamw"
    groups: dict[str, Group | None] = Field(default_factory=dict)


@dataclass(frozen=True)
class Rule:
    """An optimizer op with its whole config."""

    op: Op[..., Any]
    config: Mapping[str, Any]

    @property
    def name(self) -> str:
        return self.op.id.rpartition(".")[2]


@dataclass(frozen=True)
class Update:
    """The totals of an update are the outputs of `measured` and a `gradient.NAME` of the loss sum
    for each of `differentiated`, all added up over the micro-batches.

    `graph` takes the totals, the weights and `lr`. It outputs the new weights under their names,
    and `gradient_norm` from before clipping. With a `search`, it instead takes flat `weights` and
    `gradient`, and outputs a `direction` and the `step` to try along it.
    """

    graph: Graph
    measured: Graph
    differentiated: tuple[str, ...]
    rules: Mapping[str, Rule]
    lr: float
    """The peak rate. A rule with another rate keeps its ratio to this one through the schedule."""
    clip: float | None
    search: Rule | None = None
    """A rule that evaluates the model several times in one update."""


def build_update(
    model: Graph, spec: OptimizerSpec, clip: float | None = None, precision: Precision = "fp32"
) -> Update:
    if not model.trainable:
        raise InputError("the model has no trainable parameters")
    main = _rule(spec.op, spec.model_extra or {}, STATE)
    if not (peak := main.config["lr"]) > 0:
        raise InputError(f"should be greater than 0, got {peak}", place=f"{STATE}.lr")
    rules = _rules(model, spec, main)
    differentiated = tuple(name for name, rule in rules.items() if not rule.op.activations)
    search = main if main.op.direction else None
    # Mixed precision is for the model. Sums of activity and the rules' own products stay float32.
    full: Precision = "fp64" if precision == "fp64" else "fp32"

    with Tracer(precision=full, origin=Origin(STATE)).active() as recording:
        totals = {name: model.outputs[name].sum() for name in (LOSS_SUM, LOSS_COUNT)}
        for name, rule in rules.items():
            if rule.op.activations:
                sums = rule.op.activations.sums(*_activations(model, name, rule), **rule.config)
                totals |= flatten(sums, f"activity.{name}")
    measured = select(replace(model, body=(*model.body, *recording.body), outputs=totals), totals)

    with Tracer(training=True, precision=full, origin=Origin(STATE)).active() as recording:
        if search:
            _refuse_unsearchable(search, measured, spec, clip, precision)
            outputs = _search_direction(model, search)
        else:
            outputs = _moved(measured, rules, differentiated, peak, clip)
        return Update(
            recording.finish(outputs), measured, differentiated, rules, peak, clip, search
        )


def for_shards(update: Update, shapes: Mapping[str, Shape]) -> Update:
    """The same rules, without clipping, for parts of the weights that have these shapes."""
    parameters = dict(update.measured.parameters)
    for name, shape in shapes.items():
        whole = parameters[name].value
        part = replace(whole, type=TensorType(whole.dtype, shape))
        parameters[name] = replace(parameters[name], value=part)
    measured = replace(update.measured, parameters=parameters)
    full: Precision = "fp64" if update.graph.inputs["lr"].dtype == "float64" else "fp32"
    with Tracer(training=True, precision=full, origin=Origin(STATE)).active() as recording:
        outputs = _moved(measured, update.rules, update.differentiated, update.lr, None)
        return replace(update, graph=recording.finish(outputs), clip=None)


def for_one_weight(update: Update, name: str) -> Graph:
    """The part of `update.graph` that moves it. `gradient_scale` makes the mean, and clips it."""
    inputs, scalar = update.graph.inputs, update.graph.inputs["lr"].type
    own = (
        name,
        f"gradient.{name}",
        *(key for key in inputs if key.startswith(f"activity.{name}.")),
    )
    full: Precision = "fp64" if scalar.dtype == "float64" else "fp32"
    with Tracer(training=True, precision=full, origin=Origin(STATE)).active() as recording:
        recording.input("lr", scalar)
        scale = recording.input("gradient_scale", scalar)
        for key in filter(inputs.__contains__, own):
            recording.input(key, inputs[key].type)
        moved = _move(name, update.rules[name], recording.inputs, update.lr, scale)
        return recording.finish({name: moved})


def row_mixer(update: Update) -> Origin | None:
    """A rule that lets the rows of a weight affect each other, and so cannot move a shard."""
    rows = symbol("rows")
    weights = {name: update.measured.parameters[name].value for name in update.rules}
    shapes = {name: (rows, *w.shape[1:]) for name, w in weights.items() if w.ndim}
    graph = for_shards(update, shapes).graph
    moved = {name: graph.outputs[name] for name in weights}
    return mixer(replace(graph, outputs=moved | dict(graph.updates)), rows, trusted=())


def _moved(
    measured: Graph,
    rules: Mapping[str, Rule],
    differentiated: tuple[str, ...],
    peak: float,
    clip: float | None,
) -> dict[str, Value]:
    given = tracer().input
    lr = given("lr", TensorType(tracer().float, ()))
    totals = {name: given(name, value.type) for name, value in measured.outputs.items()}
    weights = {name: given(name, measured.parameters[name].value.type) for name in rules}
    sums = {name: given(f"gradient.{name}", weights[name].type) for name in differentiated}

    count = T.where(totals[LOSS_COUNT] > 0, totals[LOSS_COUNT], 1).to(lr.dtype)
    squares = [(g * g).sum() for g in sums.values()] or [T.constant(0.0)]
    norm = T.sqrt(T.stack(squares).sum()) / count
    scale = 1 / count if clip is None else T.minimum(clip / (norm + 1e-6), 1) / count
    outputs = {"gradient_norm": norm}
    for name, rule in rules.items():
        outputs[name] = _move(name, rule, tracer().inputs, peak, scale)
    return outputs


def _move(name: str, rule: Rule, given: Mapping[str, Value], peak: float, scale: Value) -> Value:
    with scope(name, rule.op.id):
        lr = given["lr"]
        rate = lr if rule.config["lr"] == peak else lr * (rule.config["lr"] / peak)
        config: dict[str, Any] = {**rule.config, "lr": rate}
        if not rule.op.activations:
            return rule.op(given[name], given[f"gradient.{name}"] * scale, **config)
        prefix = f"activity.{name}."
        seen = {key.removeprefix(prefix): x for key, x in given.items() if key.startswith(prefix)}
        return rule.op.activations.learn(given[name], seen, **config)


def _activations(model: Graph, name: str, rule: Rule) -> tuple[Value, Value]:
    """The rows that go into, and come out of, every linear layer that has this weight."""
    weight = model.parameters[name].value
    casts = (n for n in nodes(model.body) if n.operation.name == "cast" and weight in n.inputs)
    forms = {weight, *(node.outputs[0] for node in casts)}
    linear = (call for call in calls(model.body) if call.op == "projection.linear")
    uses = [(c.tensors["x"], c.outputs[0]) for c in linear if c.tensors["weight"] in forms]
    if not uses:
        raise InputError(
            f"{rule.name} moves only the weights of linear layers, and {name} is not one",
            place=STATE,
            hint="remove it, freeze it, or give it another rule: "
            f"'+optimizer.groups.rest={{match: {name}, op: train.optimizer.adamw}}'",
        )
    for x, _ in uses:
        if any(isinstance(size, Symbolic) for size in x.shape[1:-1]):
            raise InputError(
                f"{name} reads {show(x.shape)}, where {rule.name} would take padding for activity",
                place=STATE,
                hint="use it on layers whose input is [batch, features]",
            )
    xs, ys = (
        [T.full_precision(v).reshape(-1, v.shape[-1]) for v in side]
        for side in zip(*uses, strict=True)
    )
    return T.concat(xs, 0), T.concat(ys, 0)


def _search_direction(model: Graph, search: Rule) -> dict[str, Value]:
    size = sum(model.parameters[name].value.type.size for name in model.trainable)
    flat = TensorType(tracer().float, (size,))
    weights, gradient = tracer().input("weights", flat), tracer().input("gradient", flat)
    assert search.op.direction
    with scope(search.name, search.op.id):
        direction, step = search.op.direction(weights, gradient, **search.config)
    return {"direction": direction, "step": step}


def _refuse_unsearchable(
    search: Rule, measured: Graph, spec: OptimizerSpec, clip: float | None, precision: Precision
) -> None:
    """A line search compares losses, so one set of weights must always give one exact loss."""

    def refusal(cause: str, way_out: str) -> InputError:
        return InputError(
            f"{search.name} {cause}", place=STATE, hint=f"{way_out}, or use another optimizer"
        )

    if random := next((node for node in nodes(measured.body) if node.random), None):
        cause = f"needs a loss that is not random, but {random.origin} draws random numbers"
        raise refusal(cause, "switch that off (a dropout of 0, say)")
    if measured.updates:
        cause = f"tries weights that it then rejects, which would change {min(measured.updates)}"
        raise refusal(cause, "use a layer that keeps no running statistics")
    if clip is not None:
        raise refusal("needs the true gradient, not a clipped one", "set train.clip=null")
    if precision == "bf16":
        raise refusal("cannot compare losses in bf16", "set train.precision=fp32")
    if groups := [key for key, group in spec.groups.items() if group]:
        raise refusal("moves all weights together", f"set optimizer.groups.{groups[0]}=null")


def _rules(model: Graph, spec: OptimizerSpec, main: Rule) -> dict[str, Rule]:
    rules = dict.fromkeys(model.trainable, main)
    places = {STATE: main}
    for key, group in spec.groups.items():
        if group is None:
            continue
        place, id = f"{STATE}.groups.{key}", group.op or spec.op
        inherited = main.config if id == spec.op else {"lr": main.config["lr"]}
        rule = places[place] = _rule(id, {**inherited, **(group.model_extra or {})}, place)
        with located(place):
            if rule.op.direction and main.op is not rule.op:
                raise InputError(
                    f"{rule.name} moves all weights together, so no group can choose it"
                )
            for name in covered(group.match, rules):
                if group.ndim is None or model.parameters[name].value.ndim in group.ndim:
                    rules[name] = rule
    for place, rule in places.items():
        with located(f"{place}.exclude"):
            covered(rule.config.get("exclude") or (), model.parameters)
    # A rule sees one tensor, and cannot tell from its shape what the model uses it for.
    if any(rule.op.outer_config for rule in rules.values()):
        for name in rules.keys() - hidden_matrices(model):
            op, config = rules[name].op, rules[name].config
            if op.outer_config:
                rules[name] = Rule(op, {**config, **op.outer_config(**config)})
    return rules


def _rule(id: str, config: Mapping[str, Any], place: str) -> Rule:
    with located(f"{place}.op"):
        declared = find_op(id)
        if declared.kind != "optimizer":
            raise InputError(f"{id} is not an optimizer")
    return Rule(declared, dict(validate(declared.schema, dict(config), place)))
