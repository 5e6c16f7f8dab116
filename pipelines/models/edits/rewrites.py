"""Edits as a model's type stores them. Each is applied anew whenever the graph is built.

They hold exact paths, not patterns, so that a later edit cannot change what an earlier one means.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, TypeAlias, TypeVar

from plait.errors import InputError
from plait.ops import ZEROS, Init, Value, parameter, scope
from plait.ops import tensor as T
from plait.ops.catalogue.probability import dropout
from plait.ops.catalogue.projection import linear
from plait.ops.graph import Site, flatten, members
from plait.ops.namespace import Namespace
from plait.ops.schema import Config
from plait.ops.sizes import larger, show
from plait.ops.spec import ModelSpec
from plait.ops.tracing import Proceed, Rewrite, named, tracer
from plait.pipelines.models.templates import settings_of

LORA_A, LORA_B = "lora_a", "lora_b"
X = TypeVar("X", bound=Any)


class LowRank(Config):
    """The edit that adds a LoRA to linear layers."""

    kind: Literal["lora"] = "lora"
    targets: dict[str, tuple[str, ...]]
    """Linear layers, each with the outputs to adapt if it is fused and not adapted as a whole."""
    rank: int
    alpha: float
    dropout: float
    froze: tuple[str, ...]
    """The parameters that merging makes trainable again."""

    def rewrite(self, names: Namespace, site: Site, proceed: Proceed) -> Any:
        result = proceed(site)
        x = dropout(site.inputs["x"], p=self.dropout)
        if isinstance(result, Value):
            return result + self._change(x, result)
        outputs = members(result)
        if not self.targets[site.path]:
            whole = T.concat(list(outputs.values()))
            widths = [part.shape[-1] for part in outputs.values()]
            return type(result)(*T.split(whole + self._change(x, whole), widths))
        for part in self.targets[site.path]:
            with scope(part):
                outputs[part] = outputs[part] + self._change(x, outputs[part])
        return type(result)(**outputs)

    def _change(self, x: Value, y: Value) -> Value:
        low = linear.at(LORA_A)(x, out_features=self.rank, bias=False) * (self.alpha / self.rank)
        return linear.at(LORA_B)(low, out_features=y.shape[-1], bias=False, init=ZEROS)


class Bottleneck(Config):
    """The edit that adds a residual adapter after nodes."""

    kind: Literal["adapter"] = "adapter"
    targets: tuple[str, ...]
    name: str
    reduction: int
    activation: str

    def rewrite(self, names: Namespace, site: Site, proceed: Proceed) -> Any:
        return _with_main(proceed(site), partial(self._adapt, names))

    def _adapt(self, names: Namespace, h: Value) -> Value:
        width = h.shape[-1]
        with scope(self.name):
            narrow = larger(width // self.reduction, 1)
            low = linear.at("down")(h, out_features=narrow, init=Init.fan_in(width))
            low = names.subgraph(self.activation)(low)
            return h + linear.at("up")(low, out_features=width, init=ZEROS)


class Splice(Config):
    """A subgraph put before, after or instead of a node."""

    kind: Literal["splice"] = "splice"
    targets: tuple[str, ...]
    position: Literal["before", "after", "instead"]
    name: str
    graph: Any

    def rewrite(self, names: Namespace, site: Site, proceed: Proceed) -> Any:
        if self.position == "instead":
            return self._build(names, *(x for x in site.inputs.values() if x is not None))
        if self.position == "after":
            return _with_main(proceed(site), partial(self._build, names))
        if not isinstance(first := next(iter(site.inputs.values()), None), Value):
            raise InputError("has no input to put anything before")
        changed = {next(iter(site.inputs)): self._build(names, first)}
        return proceed(replace(site, inputs={**site.inputs, **changed}))

    def _build(self, names: Namespace, *values: Value) -> Any:
        inputs = {str(position): value for position, value in enumerate(values)}
        body = names.subgraph(self.graph)
        return named(self.name, "", inputs, {}, lambda site: body(*site.inputs.values()))


class Removal(Config):
    """The edit that takes nodes out."""

    kind: Literal["removal"] = "removal"
    targets: dict[str, tuple[str, ...]]
    """Nodes, with the names of their outputs, for which their inputs stand in order."""

    def rewrite(self, names: Namespace, site: Site, proceed: Proceed) -> Any:
        joined = dict(zip(self.targets[site.path], flatten(site.inputs).values(), strict=False))
        return joined.get("", joined)


class Donor(Config):
    """Another model, which runs beside this one on the same inputs, as far as its node `at`."""

    spec: ModelSpec
    sizes: dict[str, int | None]
    edits: tuple[Edit, ...]
    at: str

    def output(self) -> Value:
        current = tracer()
        prefix = current.qualify("")
        if lacking := self.spec.inputs.keys() - current.inputs.keys():
            raise InputError(f"the donor needs an input {min(lacking)!r}, which the model lacks")
        ties = {prefix + a: prefix + b for a, b in self.spec.tie.items() if b}
        names = Namespace(self.spec.definitions, settings_of(self.spec, self.sizes))
        own = [partial(_below, prefix, rewrite) for rewrite in rewrites_of(self.edits, names)]
        with current.within(
            training=False, ties={**current.ties, **ties}, rewrites=[*current.rewrites, *own]
        ):
            names.build(self.spec.graph, {name: current.inputs[name] for name in self.spec.inputs})
        outputs = current.sites[prefix + self.at].outputs
        return outputs[_main(outputs)]


class Blend(Config):
    """A node's output, mixed with a donor's or with a stored tensor."""

    kind: Literal["blend"] = "blend"
    targets: tuple[str, ...]
    name: str
    mode: Literal["copy", "add"]
    strength: float
    donor: Donor | None = None
    shape: tuple[int, ...] = ()
    """The tensor's, if there is no donor."""

    def rewrite(self, names: Namespace, site: Site, proceed: Proceed) -> Any:
        return _with_main(proceed(site), self._blend)

    def _blend(self, own: Value) -> Value:
        with scope(self.name):
            other = self.donor.output() if self.donor else parameter("tensor", self.shape, ZEROS)
        if other.shape != own.shape[0 if self.donor else own.ndim - other.ndim :]:
            raise InputError(f"is {show(own.shape)}, but the graft is {show(other.shape)}")
        return blended(own, other, self.mode, self.strength)


Edit: TypeAlias = LowRank | Bottleneck | Splice | Removal | Blend


def rewrites_of(edits: Sequence[Edit], names: Namespace) -> list[Rewrite]:
    def at_targets(edit: Edit, site: Site, proceed: Proceed) -> Any:
        return edit.rewrite(names, site, proceed) if site.path in edit.targets else proceed(site)

    return [partial(at_targets, edit) for edit in edits]


def blended(own: X, other: X, mode: str, strength: float) -> X:
    return (own if mode == "add" else own * (1 - strength)) + other * strength


def _below(prefix: str, rewrite: Rewrite, site: Site, proceed: Proceed) -> Any:
    local = replace(site, path=site.path.removeprefix(prefix))
    return rewrite(local, lambda changed: proceed(replace(changed, path=site.path)))


def _main(outputs: Mapping[str, Any]) -> str:
    """Which output is meant: the only one that is not a scalar, such as a side loss."""
    wide = [key for key, value in outputs.items() if not isinstance(value, Value) or value.ndim]
    if len(wide) != 1 or not isinstance(outputs[wide[0]], Value):
        raise InputError(
            f"has the outputs {', '.join(outputs)}", hint="choose a node with a single output"
        )
    return wide[0]


def _with_main(result: Any, change: Callable[[Value], Value]) -> Any:
    if isinstance(result, Value):
        return change(result)
    outputs = members(result)
    return {**outputs, _main(outputs): change(outputs[_main(outputs)])}
