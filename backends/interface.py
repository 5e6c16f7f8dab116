"""The little that a backend offers: move arrays, run and differentiate a graph, and train it."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import NDArray

from plait.backends.interpreter import Array
from plait.backends.memory import host_capacity, watch_host_peak
from plait.backends.process_group import ALONE, ProcessGroup
from plait.backends.traits import Traits
from plait.errors import CheckError
from plait.ops.graph import Arrays, Graph, Variable
from plait.ops.lazy import Weight
from plait.ops.narrowing import held_as_stored
from plait.ops.update import Update

if TYPE_CHECKING:  # A learner holds the backend that opened it.
    from plait.backends.learner import Learner


class Result(NamedTuple):
    """What a call gives. The arrays are on the device, and may not be computed yet."""

    outputs: dict[str, Array]
    updates: dict[str, Array]
    checks: tuple[Array, ...]
    """For each of the graph's checks, its verdict and then its details."""
    gradients: dict[str, Array]

    @staticmethod
    def of(graph: Graph, results: Sequence[Array]) -> Result:
        """From arrays in the order of `graph.results`."""
        rest = iter(results)
        outputs = {name: next(rest) for name in graph.outputs}
        return Result(outputs, {name: next(rest) for name in graph.updates}, tuple(rest), {})


@dataclass(frozen=True)
class Gradient:
    """Asks for the gradient of the sum of the output `of`, for the inputs or parameters `wrt`."""

    of: str
    wrt: tuple[str, ...]
    recompute: bool = False
    """Whether the backward pass computes each layer again, to save memory."""


class Shard(NamedTuple):
    """A block of an array, on the host."""

    start: tuple[int, ...]
    array: NDArray[Any]


Executable: TypeAlias = Callable[[Mapping[str, Array], int], Result]
"""Takes an array for each of `graph.sources` (others are ignored), and a seed for random ops."""
Span: TypeAlias = Callable[[str], AbstractContextManager[object]]
"""Gives a name to a stretch of a profiler's trace."""


class Backend(ABC):
    """A framework, opened on one device."""

    traits: Traits
    framework: str
    """Its name and version, in words."""
    device: str
    """The device really in use, in words."""
    target: Any
    """The framework's own object for that device."""

    group: ProcessGroup = ALONE
    """The workers that hold shards of its variables, and so must run each graph together."""

    @abstractmethod
    def place(self, array: NDArray[Any], dtype: str | None = None) -> Array:
        """A copy on the device, converted to `dtype` if that is given."""

    @abstractmethod
    def full(self, shape: tuple[int, ...], value: complex, dtype: str) -> Array:
        """A constant that is made on the device."""

    @abstractmethod
    def fetch(self, array: Array) -> NDArray[Any]:
        """A copy on the host. NumPy has no bfloat16, so that becomes float32."""

    @abstractmethod
    def load(self, lowered: Graph, gradient: Gradient | None = None) -> Executable:
        """Prepare a graph that has been through `passes.lower`."""

    @abstractmethod
    def open_learner(
        self, update: Update, arrays: Mapping[str, Weight], **options: bool
    ) -> Learner:
        """A learner for one process. `options` are those of `Learner`."""

    def own_shards(self, array: Array) -> list[Shard] | None:
        """Copies of what this worker has of an array, or None if it has the whole."""
        return None

    def settings(self) -> AbstractContextManager[object]:
        """What must hold while the framework computes for Plait."""
        return nullcontext()

    def capacity(self) -> int:
        """The device's memory, in bytes."""
        return self.traits.probe_capacity() or host_capacity()

    def watch_peak(self) -> Callable[[], int]:
        """A function that gives the most bytes in use at any time from now on."""
        return watch_host_peak()

    def profile(self, file: Path) -> AbstractContextManager[Span]:
        """Records what runs inside, and then writes it as gzipped JSON, which Perfetto opens."""
        raise NotImplementedError("only a backend that `profiles` has this")

    def compile(self, graph: Graph, gradient: Gradient | None = None) -> Executable:
        """Prepare a graph, with this backend's kernels wherever their guards allow."""
        self.traits.refuse_unsupported(graph)
        return self.load(self.traits.lower(graph), gradient)

    def bucket(self, length: int) -> int:
        """The length to pad a ragged batch to. A backend that compiles each shape rounds it up."""
        return coarse_length(length) if self.traits.always_compiled else length

    def limit_threads(self, most: int | None) -> int | None:
        """Gives how many the process now uses, or None if that has no bearing on results."""
        return None

    def feed(self, graph: Graph, arrays: Mapping[str, NDArray[Any]]) -> dict[str, Array]:
        """Place those of the arrays that the graph takes, in the types that it takes them in."""
        sources = graph.sources
        return {n: self.place(a, sources[n].dtype) for n, a in arrays.items() if n in sources}

    def hold(
        self, variables: Mapping[str, Variable], weights: Mapping[str, Weight]
    ) -> dict[str, Array]:
        """Place the variables. One at a time passes through the host."""
        return {name: self.hold_one(weights[name], v.dtype) for name, v in variables.items()}

    def hold_one(self, weight: Weight, dtype: str) -> Array:
        array = np.asarray(weight)
        if array.size > 1 and not any(array.strides):
            return self.full(array.shape, array.flat[0].item(), dtype)
        return self.place(array, dtype)

    def fitted(self, graph: Graph, weights: Mapping[str, Weight]) -> Graph:
        """For many small calls. Widening once is quicker than at each use, where there is room."""
        widened = sum(int(v.value.type.nbytes) for v in graph.variables.values())
        return graph if widened <= self.capacity() / 2 else held_as_stored(graph, weights)

    def verify(self, graph: Graph, checks: Sequence[Array]) -> None:
        """Raise the first check that failed in a call. It waits for the device."""
        rest = iter(checks)
        for check in graph.checks:
            holds, details = next(rest), [next(rest) for _ in check.details]
            if not self.fetch(holds):
                found = [self.fetch(detail).item() for detail in details]
                numbers = (f"{n:.7g}" if isinstance(n, float) else n for n in found)
                message = check.message.format(*numbers) if details else check.message
                raise CheckError(message, place=str(check.origin))

    def bind(self, graph: Graph, weights: Mapping[str, Weight]) -> Callable[[Arrays, int], Arrays]:
        """A function from host inputs and a seed to host outputs. `weights` are placed once."""
        execute, placed = self.compile(graph), self.hold(graph.variables, weights)

        def call(inputs: Arrays, seed: int) -> Arrays:
            result = execute({**placed, **self.feed(graph, inputs)}, seed)
            self.verify(graph, result.checks)
            return {name: self.fetch(array) for name, array in result.outputs.items()}

        return call

    def run(self, graph: Graph, arrays: Arrays, seed: int = 0) -> Arrays:
        """One call, from host arrays to host arrays."""
        return self.bind(graph, arrays)({n: arrays[n] for n in arrays.keys() & graph.inputs}, seed)


def coarse_length(length: int) -> int:
    """The next of 16, 24, 32, 48, 64, 96 and so on: two compilations for each doubling."""
    if length <= 16:
        return 16
    power = 2 ** math.ceil(math.log2(length))
    return power * 3 // 4 if length <= power * 3 // 4 else power


def derive_seed(*parts: int) -> int:
    """A 32-bit seed for one call, such as from the run's seed, the update and the micro-batch."""
    return int(np.random.SeedSequence([len(parts), *parts]).generate_state(1)[0])
