"""Runs graphs with JAX: each is traced once for each shape of its inputs, and compiled by XLA."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from plait.backends.interface import Backend, Executable, Gradient, Result
from plait.backends.interpreter import program
from plait.backends.jax.primitives import PRIMITIVES
from plait.backends.jax.traits import jax_traits
from plait.errors import InputError
from plait.ops.graph import Graph

Pure = Callable[[Mapping[str, Array], Array], Result]
"""Takes the arrays and a random key."""


class JaxBackend(Backend):
    def __init__(self, kind: str) -> None:
        try:
            self.target = jax.local_devices(backend=kind)[0]
        except RuntimeError as error:
            raise InputError(
                f"JAX finds no {kind}: {error}",
                place="backend.device",
                hint="check the driver and JAX_PLATFORMS, or set backend.device=cpu",
            ) from None
        self.traits = jax_traits(kind)
        self.device = self.target.device_kind

    @contextmanager
    def settings(self) -> Iterator[None]:
        """64-bit types, full float32 products and this device, for Plait's own calls alone."""
        precision = jax.default_matmul_precision("highest")
        with jax.enable_x64(True), precision, jax.default_device(self.target):
            yield

    def place(self, array: NDArray[Any], dtype: str | None = None) -> Array:
        with self.settings():
            return jax.device_put(np.array(array, dtype and jnp.dtype(dtype)), self.target)

    def fetch(self, array: Array) -> NDArray[Any]:
        return np.array(array, np.float32 if array.dtype == jnp.bfloat16 else None)

    def jit(self, function: Callable[..., Any], **options: Any) -> Callable[..., Any]:
        # Excess precision would let XLA drop a rounding that the graph asks for.
        exact = {"xla_allow_excess_precision": False}
        return self.settings()(jax.jit(function, compiler_options=exact, **options))

    def load(self, lowered: Graph, gradient: Gradient | None = None) -> Executable:
        function = pure(lowered, gradient)
        jitted = self.jit(lambda arrays, seed: function(arrays, jax.random.key(seed)))
        names = tuple(lowered.sources)

        def execute(arrays: Mapping[str, Array], seed: int) -> Result:
            result = jitted({n: arrays[n] for n in names if n in arrays}, np.uint64(seed))
            # JAX gives dictionaries back sorted.
            return result._replace(outputs={n: result.outputs[n] for n in lowered.outputs})

        return execute

    def bucket(self, length: int) -> int:
        """The next of 16, 24, 32, 48, 64, 96 and so on: two compilations for each doubling."""
        power = 1 << max(length - 1, 15).bit_length()
        return power * 3 // 4 if 16 < length <= power * 3 // 4 else power


def pure(lowered: Graph, gradient: Gradient | None = None) -> Pure:
    """The graph as a function that JAX can transform."""
    run = program(lowered, PRIMITIVES)
    if gradient is None:
        return lambda arrays, key: Result.of(lowered, run(arrays, key))

    def differentiate(arrays: Mapping[str, Array], key: Array) -> Result:
        def total(leaves: dict[str, Array]) -> tuple[Array, Result]:
            result = Result.of(lowered, run({**arrays, **leaves}, key))
            return result.outputs[gradient.of].sum(), result

        found, result = jax.grad(total, has_aux=True)({n: arrays[n] for n in gradient.wrt})
        # For a complex input, JAX's gradient is the conjugate of PyTorch's.
        return result._replace(gradients={name: found[name].conj() for name in gradient.wrt})

    return differentiate
