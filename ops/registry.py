"""`@op`: the one declaration from which an op's schema, builder, docs and tests all come."""

from __future__ import annotations

import importlib
import inspect
import pkgutil
from collections import ChainMap
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from typing import Any, Generic, Literal, ParamSpec, TypeAlias, TypeVar, get_type_hints

from pydantic import create_model

from plait.errors import InputError, located, suggest
from plait.ops.graph import Call, Node, OnSequences, flatten
from plait.ops.primitives.sources import constant, full_precision, matmul_precision
from plait.ops.schema import Config, validate
from plait.ops.tracing import named, tracer
from plait.ops.value import Value

P = ParamSpec("P")
R = TypeVar("R")

Subgraph: TypeAlias = Callable[..., Any]
"""The type of a config key that holds a graph. In YAML it is a definition's name, or inline."""

_OPS: dict[str, Op[..., Any]] = {}


@dataclass(frozen=True)
class Scope:
    """What some top-level modules declare, which is known only inside `scoped`."""

    modules: frozenset[str]
    registries: dict[str, dict[str, Any]] = field(default_factory=dict)

    def holds(self, module: str) -> bool:
        return module.partition(".")[0] in self.modules


_scope: ContextVar[Scope | None] = ContextVar("scope", default=None)


@dataclass(frozen=True)
class Activations:
    """How an optimizer moves a linear layer's weight by what the layer saw, with no gradient."""

    sums: Callable[..., Mapping[str, Value]]
    """Takes inputs [rows, in], outputs [rows, out] and the config. Micro-batches' are added up."""
    learn: Callable[..., Value]
    """Takes the weight, those sums and the config, and gives the new weight."""


@dataclass(frozen=True, eq=False)
class Op(Generic[P, R]):
    """A composite. Its function's positional arguments are tensors; the keyword-only are config.

    A keyword-only `Value | None` is a tensor too, so that one can follow `*inputs`.
    """

    id: str
    function: Callable[P, R]
    kind: Literal["tensor", "optimizer"]
    formula: str
    refs: tuple[str, ...]
    examples: tuple[str, ...]
    aliases: tuple[str, ...]
    differentiable: bool
    numerics: str
    accepts: tuple[str, ...] = ()
    on_sequences: OnSequences | None = None
    elementwise: bool = False
    activations: Activations | None = None
    direction: Callable[..., tuple[Value, Value]] | None = None
    outer_config: Callable[..., Mapping[str, Any]] | None = None

    @cached_property
    def signature(self) -> inspect.Signature:
        return inspect.signature(self.function)

    @cached_property
    def inputs(self) -> tuple[inspect.Parameter, ...]:
        return tuple(
            p
            for p in self.signature.parameters.values()
            if p.kind != p.KEYWORD_ONLY or p.annotation in ("Value | None", Value | None)
        )

    @cached_property
    def schema(self) -> type[Config]:
        hints = get_type_hints(self.function, include_extras=True)
        fields: dict[str, Any] = {
            p.name: (hints.get(p.name, Any), ... if p.default is p.empty else p.default)
            for p in self.signature.parameters.values()
            if p not in self.inputs
        }
        return create_model(self.id, __base__=Config, **fields)

    def bind(
        self, args: Sequence[Any], keywords: Mapping[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        """The inputs by name, and the whole config, validated."""
        names = {p.name for p in self.inputs}
        config = {key: value for key, value in keywords.items() if key not in names}
        given = {key: value for key, value in keywords.items() if key in names}
        inputs = bind_inputs(self.inputs, args, given)
        for p in self.inputs:
            if p.annotation in ("Value", Value) and p.name in inputs and inputs[p.name] is None:
                raise InputError(f"input {p.name} is null", hint="give it a node or a number")
        return inputs, dict(validate(self.schema, config))

    def apply(self, inputs: Mapping[str, Any], config: Mapping[str, Any]) -> R:
        """Expand the op on what `bind` gave, and record the call."""
        current = tracer()
        origin = current.origin if current.origin.op else replace(current.origin, op=self.id)
        numerics = self.numerics if current.numerics != "full" else "full"
        body: list[Node | Call] = []
        learned: dict[str, Value] = {}
        with current.within(origin=origin, numerics=numerics), located(str(origin)):
            inputs = self._tensors(inputs)
            bound = inspect.Signature(self.inputs).bind_partial()
            bound.arguments.update(inputs)
            bound.apply_defaults()
            with current.within(body=body, learned=learned):
                result = self.function(*bound.args, **bound.kwargs, **config)
            outputs = tuple(flatten(result).values())
            if not outputs:
                raise InputError(f"returned {result!r} where tensors were expected")
        tensors = {**flatten(inputs), **learned}
        call = Call(self.id, tensors, config, outputs, tuple(body), origin, self.on_sequences)
        current.body.append(call)
        return result

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        with located(str(tracer().origin) or self.id):
            return self.apply(*self.bind(args, kwargs))

    def at(self, name: str) -> Callable[P, R]:
        """The op as a named node: its parameters go under `name`, and model edits can find it."""

        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            origin = tracer().origin
            with located(str(replace(origin, path=tracer().qualify(name), op=self.id))):
                inputs, config = self.bind(args, kwargs)
            return named(name, self.id, inputs, config, lambda s: self.apply(s.inputs, s.config))

        return call

    def _tensors(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """Numbers and lists become constants, and mixed precision has its say."""
        wide = any(v.dtype in ("float64", "complex128") for v in flatten(inputs).values())

        def convert(name: str, given: Any) -> Any:
            if given is None:
                return None
            if isinstance(given, str | Mapping) or flatten(given).keys() - {""}:
                raise InputError(f"input {name} must be one tensor", hint=_pick_hint(given))
            if not isinstance(given, Value):
                with tracer().within(precision="fp64" if wide else tracer().precision):
                    given = constant(given)
            if self.numerics:
                return matmul_precision(given) if self.numerics == "low" else full_precision(given)
            return given

        spread = {p.name for p in self.inputs if p.kind == p.VAR_POSITIONAL}
        return {
            name: tuple(convert(name, v) for v in given) if name in spread else convert(name, given)
            for name, given in inputs.items()
        }


def _pick_hint(given: object) -> str:
    parts = list(flatten(given))
    return f"pick one of its outputs with a dot: {', '.join(parts)}" if parts else ""


def bind_inputs(
    declared: Sequence[inspect.Parameter], args: Sequence[Any], keywords: Mapping[str, Any]
) -> dict[str, Any]:
    signature = inspect.Signature([p.replace(annotation=p.empty) for p in declared])
    # YAML gives inputs all by position or all by name, so `*inputs` can be named too, as a list.
    spread = {
        p.name: tuple(given) if isinstance(given := keywords[p.name], list | tuple) else (given,)
        for p in declared
        if p.kind == p.VAR_POSITIONAL and p.name in keywords and not args
    }
    try:
        rest = {name: given for name, given in keywords.items() if name not in spread}
        return {**signature.bind(*args, **rest).arguments, **spread}
    except TypeError as error:
        raise InputError(f"wrong inputs: {error}", hint=f"it takes {signature}") from None


def op(
    id: str,
    *,
    formula: str = "",
    refs: Sequence[str] = (),
    example: str | Sequence[str] = (),
    aliases: Sequence[str] = (),
    differentiable: bool = True,
    numerics: Literal["", "low", "full"] = "",
    kind: Literal["tensor", "optimizer"] = "tensor",
    accepts: Sequence[str] = (),
    on_sequences: OnSequences | None = None,
    elementwise: bool = False,
    activations: Activations | None = None,
    direction: Callable[..., tuple[Value, Value]] | None = None,
    outer_config: Callable[..., Mapping[str, Any]] | None = None,
) -> Callable[[Callable[P, R]], Op[P, R]]:
    """Register a composite under the id that manifests use.

    `example` holds the arguments of a call, such as "normal(2, 3), dim=0" (see `ops.examples`).
    Under mixed precision, `numerics="low"` casts the op's inputs and parameters to bfloat16, and
    "full" keeps all of it in float32. `accepts` lists the fingerprints of earlier forms of the op,
    whose saved models may be opened with this one. `on_sequences` vouches for what its primitives
    cannot show: that it `attends`, with the inputs and `causal` of `attention.sdpa`, or that it is
    `tokenwise`, and treats each token by itself.

    The rest are for optimizers. One that is `elementwise` can be given a shard of a weight. One
    with `activations` gets those in place of a gradient. One with a `direction(w, g, **config)`
    moves all weights together, by a line search. `outer_config(**config)` gives the keys that
    differ for a model's embeddings and output head.
    """

    def declare(function: Callable[P, R]) -> Op[P, R]:
        examples = (example,) if isinstance(example, str) else tuple(example)
        declared = Op(
            id, function, kind, formula, tuple(refs), examples, tuple(aliases), differentiable,
            numerics, tuple(accepts), on_sequences, elementwise, activations, direction,
            outer_config,
        )  # fmt: skip
        register(declared)
        return declared

    return declare


def register(declared: Op[..., Any]) -> None:
    module = declared.function.__module__
    if not module.startswith("plait."):
        _load_catalogue()  # So that a clash is reported at the user's declaration.
    known = registry_of("ops", _OPS, module)
    for name in (declared.id, *declared.aliases):
        if name in known and (other := known[name].function.__module__) != module:
            raise InputError(f"op {name!r} is already declared in {other}")
        known[name] = declared


@contextmanager
def scoped(scope: Scope) -> Iterator[None]:
    token = _scope.set(scope)
    try:
        yield
    finally:
        _scope.reset(token)


def is_scoped(module: str) -> bool:
    return bool((scope := _scope.get()) and scope.holds(module))


def registry_of(kind: str, usual: dict[str, R], module: str | None = None) -> dict[str, R]:
    """The scope's own registry of that kind, if there is a scope and it holds `module`."""
    if (scope := _scope.get()) and (module is None or scope.holds(module)):
        return scope.registries.setdefault(kind, {})
    return usual


def _known() -> Mapping[str, Op[..., Any]]:
    return ChainMap(registry_of("ops", _OPS), _OPS)


@cache
def _load_catalogue() -> None:
    catalogue = importlib.import_module("plait.ops.catalogue")
    for module in pkgutil.walk_packages(catalogue.__path__, f"{catalogue.__name__}."):
        importlib.import_module(module.name)


def all_ops() -> dict[str, Op[..., Any]]:
    """Every op by id, without aliases."""
    _load_catalogue()
    return {name: declared for name, declared in sorted(_OPS.items()) if name == declared.id}


def user_ops() -> list[Op[..., Any]]:
    """The ops that were declared outside Plait."""
    return [o for o in _known().values() if not o.function.__module__.startswith("plait.")]


def known_op(id: str) -> Op[..., Any] | None:
    """Among those declared so far, which include any that a graph has called."""
    return _known().get(id)


def find_op(id: str, also_known: Sequence[str] = ()) -> Op[..., Any]:
    _load_catalogue()
    if id not in (known := _known()):
        hint = suggest(id, [*known, *also_known])
        raise InputError(
            f"unknown op {id!r}",
            hint=hint or "`plait ops` lists them; name your own op's module under `imports`",
        )
    return known[id]
