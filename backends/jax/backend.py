"""Runs graphs with JAX: each is traced once for each shape of its inputs, and compiled by XLA."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from plait.backends.functional import FunctionalBackend, Pure
from plait.backends.interface import Gradient, Result, Shard
from plait.backends.interpreter import Frame, Routine, program
from plait.backends.jax.primitives import PRIMITIVES
from plait.backends.traits import Traits
from plait.errors import InputError
from plait.ops.graph import Graph
from plait.ops.lazy import Weight
from plait.ops.sizes import Symbolic

_AXIS = "workers"


class JaxBackend(FunctionalBackend):
    """The `xla` backend, on one device."""

    framework = f"JAX {jax.__version__}"

    def __init__(self, traits: Traits) -> None:
        try:
            self.target = jax.local_devices(backend=traits.device)[0]
        except RuntimeError as error:
            raise InputError(
                f"JAX finds no {traits.device}: {error}",
                place="backend.device",
                hint="check the driver and JAX_PLATFORMS, or set backend.device=cpu",
            ) from None
        self.traits, self.device = traits, self.target.device_kind

    @contextmanager
    def settings(self) -> Iterator[None]:
        """64-bit types, full float32 products and this device, for Plait's own calls alone."""
        precision = jax.default_matmul_precision("highest")
        with jax.enable_x64(True), precision, jax.default_device(self.target):
            yield

    def place(self, array: NDArray[Any], dtype: str | None = None) -> Array:
        with self.settings():
            return jax.device_put(np.array(array, dtype and jnp.dtype(dtype)), self.target)

    def full(self, shape: tuple[int, ...], value: complex, dtype: str) -> Array:
        with self.settings():
            return jnp.full(shape, value, dtype, device=self.target)

    def fetch(self, array: Array) -> NDArray[Any]:
        return np.array(array, np.float32 if array.dtype == jnp.bfloat16 else None)

    def capacity(self) -> int:
        if self.traits.host_memory:
            return super().capacity()
        return self.target.memory_stats()["bytes_limit"]

    def watch_peak(self) -> Callable[[], int]:
        if self.traits.host_memory:
            return super().watch_peak()
        return lambda: self.target.memory_stats()["peak_bytes_in_use"]

    def stage(
        self, function: Callable[..., Any], *, donate: bool = False, compiled: bool = True
    ) -> Callable[..., Any]:
        # Excess precision would let XLA drop a rounding that the graph asks for.
        exact = {"xla_allow_excess_precision": False}
        jitted = jax.jit(function, donate_argnums=(0,) if donate else (), compiler_options=exact)
        return self.settings()(jitted)

    def memory_of(self, staged: Callable[..., Any], *arguments: Any) -> int:
        with self.settings():
            sizes = vars(staged)["__wrapped__"].lower(*arguments).compile().memory_analysis()
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return held + sizes.temp_size_in_bytes

    def pure(self, lowered: Graph, gradient: Gradient | None = None) -> Pure:
        run = program(lowered, PRIMITIVES, _recomputed if gradient and gradient.recompute else None)

        def evaluate(arrays: Mapping[str, Array], key: Array) -> Result:
            return Result.of(lowered, run(arrays, key))

        if gradient is None:
            return evaluate

        def differentiate(arrays: Mapping[str, Array], key: Array) -> Result:
            def total(leaves: dict[str, Array]) -> tuple[Array, Result]:
                result = evaluate({**arrays, **leaves}, key)
                return result.outputs[gradient.of].sum(), result

            found, result = jax.grad(total, has_aux=True)({n: arrays[n] for n in gradient.wrt})
            # For a complex input, JAX's gradient is the conjugate of PyTorch's.
            return result._replace(gradients={name: found[name].conj() for name in gradient.wrt})

        return differentiate


class ShardedBackend(JaxBackend):
    """One device of each process, as one. Every process makes the same calls with the same data.

    Weights, gradients and optimizer state are split along an axis, and a batch by its rows. XLA
    works out the collectives, so a graph means just what it does on one device.
    """

    def __init__(self, traits: Traits) -> None:
        super().__init__(traits)
        self._mesh = worker_mesh(traits.device)
        self._whole = split_along(self._mesh, None)
        self._gathered = jax.jit(lambda array: array, out_shardings=self._whole)

    def place(self, array: NDArray[Any], dtype: str | None = None) -> Array:
        return self.hold_one(array, dtype or array.dtype.name)

    def hold_one(self, weight: Weight, dtype: str) -> Array:
        with self.settings():
            sharding = self._sharding(jax.ShapeDtypeStruct(weight.shape, jnp.dtype(dtype)))
            return jax.make_array_from_callback(
                weight.shape,
                sharding,
                lambda index: np.array(weight[index or ()], jnp.dtype(dtype)),
            )

    def own_shards(self, array: Array) -> list[Shard] | None:
        if array.is_fully_replicated or array.is_fully_addressable:
            return None
        return [
            Shard(tuple(part.start or 0 for part in shard.index), self.fetch(shard.data))
            for shard in array.addressable_shards
            if shard.replica_id == 0
        ]

    def fetch(self, array: Array) -> NDArray[Any]:
        with self.settings():
            return super().fetch(array if array.is_fully_replicated else self._gathered(array))

    def pure(self, lowered: Graph, gradient: Gradient | None = None) -> Pure:
        evaluate = super().pure(lowered, gradient)
        batched = [
            name
            for name, value in lowered.inputs.items()
            if value.ndim and isinstance(value.shape[0], Symbolic)
        ]

        def sharded(arrays: Mapping[str, Array], key: Array) -> Result:
            rows = {name: self._by_rows(arrays[name]) for name in batched}
            result: Result = jax.tree.map(
                lambda x: lax.with_sharding_constraint(x, self._sharding(x)),
                evaluate({**arrays, **rows}, key),
            )
            return result

        return sharded

    def _by_rows(self, x: Array) -> Any:
        """Whole if they do not divide: XLA aborts on a scatter of unevenly split int64 indices."""
        axis = None if len(x) % self._mesh.size else 0
        return lax.with_sharding_constraint(x, split_along(self._mesh, axis))

    def _sharding(self, array: Any) -> NamedSharding:
        """Floats are split along the first axis that divides evenly, if there is one."""
        axes = [axis for axis, size in enumerate(array.shape) if size % self._mesh.size == 0]
        split = axes and array.size and jnp.issubdtype(array.dtype, jnp.floating)
        return split_along(self._mesh, axes[0] if split else None)


def worker_mesh(kind: str) -> Mesh:
    devices = [jax.local_devices(rank, kind)[0] for rank in range(jax.process_count(kind))]
    return Mesh(np.array(devices), (_AXIS,))


def split_along(mesh: Mesh, axis: int | None) -> NamedSharding:
    spec = () if axis is None else (*[None] * axis, _AXIS)
    return NamedSharding(mesh, PartitionSpec(*spec))


def _recomputed(layer: Routine) -> Callable[..., tuple[Array, ...]]:
    def run(frame: Frame, *arguments: Array) -> tuple[Array, ...]:
        def pure(key: Array, *given: Array) -> tuple[Array, tuple[Array, ...]]:
            inner = replace(frame, key=key)
            results = layer(inner, *given)
            return inner.key, results

        frame.key, results = jax.checkpoint(pure)(frame.key, *arguments)
        return tuple(results)

    return run
