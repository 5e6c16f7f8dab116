"""Runs graphs with MLX, on an Apple GPU or, when asked, on the host."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from importlib.metadata import version
from typing import Any

import mlx.core as mx
import numpy as np
from numpy.typing import NDArray

from plait.backends.functional import FunctionalBackend, Pure
from plait.backends.interface import Gradient, Result
from plait.backends.interpreter import program
from plait.backends.mlx.kernels import KERNELS
from plait.backends.mlx.primitives import PRIMITIVES, mlx_dtype
from plait.backends.traits import Traits
from plait.errors import InputError
from plait.ops.graph import Graph
from plait.ops.lazy import widened


class MlxBackend(FunctionalBackend):
    """The `metal` backend."""

    framework = f"MLX {version('mlx')}"

    def __init__(self, traits: Traits) -> None:
        on_gpu = traits.device == "gpu"
        if on_gpu and not mx.metal.is_available():
            raise InputError(
                "MLX finds no Metal GPU", place="backend", hint="set backend.device=cpu"
            )
        self.target = mx.Device(mx.gpu if on_gpu else mx.cpu)
        self.traits = traits
        self.device = str(mx.device_info(self.target)["device_name"]) if on_gpu else "cpu"

    def place(self, array: NDArray[Any], dtype: str | None = None) -> mx.array:
        wide = np.asarray(widened(array), order="C")  # MLX takes no bfloat16 from NumPy.
        with mx.stream(self.target):
            return mx.array(wide, mlx_dtype(dtype or array.dtype.name))

    def full(self, shape: tuple[int, ...], value: complex, dtype: str) -> mx.array:
        with mx.stream(self.target):
            return mx.full(shape, mx.array(value, mlx_dtype(dtype)))

    def fetch(self, array: mx.array) -> NDArray[Any]:
        with mx.stream(self.target):
            return np.array(array.astype(mx.float32) if array.dtype == mx.bfloat16 else array)

    def watch_peak(self) -> Callable[[], int]:
        mx.reset_peak_memory()
        return mx.get_peak_memory

    def stage(
        self, function: Callable[..., Any], *, donate: bool = False, compiled: bool = False
    ) -> Callable[..., Any]:
        run = mx.compile(function) if compiled else function

        def staged(*arguments: Any) -> Any:
            with mx.stream(self.target):
                results = run(*arguments)
                # MLX is lazy: without this, the pending work of a loop would grow without end.
                mx.async_eval(*results)
                return results

        return staged

    def pure(self, lowered: Graph, gradient: Gradient | None = None) -> Pure:
        run = program(lowered, {**PRIMITIVES, **KERNELS})
        if not (gradient and gradient.wrt):
            return lambda arrays, key: Result.of(lowered, run(arrays, key))

        def differentiate(arrays: Mapping[str, mx.array], key: mx.array) -> Result:
            def total(leaves: dict[str, mx.array]) -> tuple[mx.array, ...]:
                results = run({**arrays, **leaves}, key)
                return Result.of(lowered, results).outputs[gradient.of].sum(), *results

            (_, *results), found = mx.value_and_grad(total)({n: arrays[n] for n in gradient.wrt})
            return Result.of(lowered, results)._replace(gradients=found)

        return differentiate
