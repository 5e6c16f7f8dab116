"""Runs graphs with JAX: each is traced once for each shape of its inputs, and compiled by XLA."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.typing import NDArray

from plait.backends.functional import FunctionalBackend, Pure
from plait.backends.interface import Gradient, Result, coarse_length
from plait.backends.interpreter import Frame, Routine, program
from plait.backends.jax.primitives import PRIMITIVES
from plait.backends.jax.traits import jax_traits
from plait.errors import InputError
from plait.ops.graph import Graph


class JaxBackend(FunctionalBackend):
    framework = f"JAX {jax.__version__}"

    def __init__(self, kind: str) -> None:
        try:
            self.target = jax.local_devices(backend=kind)[0]
        except RuntimeError as error:
            raise InputError(
                f"JAX finds no {kind}: {error}",
                place="backend.device",
                hint="check the driver and JAX_PLATFORMS, or set backend.device=cpu",
            ) from None
        self.kind, self.traits = kind, jax_traits(kind)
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

    def bucket(self, length: int) -> int:
        return coarse_length(length)

    def stage(
        self, function: Callable[..., Any], *, donate: bool = False, compiled: bool = True
    ) -> Callable[..., Any]:
        # Excess precision would let XLA drop a rounding that the graph asks for.
        exact = {"xla_allow_excess_precision": False}
        jitted = jax.jit(function, donate_argnums=(0,) if donate else (), compiler_options=exact)
        return self.settings()(jitted)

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


def _recomputed(layer: Routine) -> Callable[..., tuple[Array, ...]]:
    def run(frame: Frame, *arguments: Array) -> tuple[Array, ...]:
        def pure(key: Array, *given: Array) -> tuple[Array, tuple[Array, ...]]:
            results = layer(inner := replace(frame, key=key), *given)
            return inner.key, results

        frame.key, results = jax.checkpoint(pure)(frame.key, *arguments)
        return tuple(results)

    return run
