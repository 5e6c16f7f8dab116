"""Runs graphs with JAX: each is traced once for each shape of its inputs, and compiled by XLA."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.sharding import Mesh, NamedSharding, PartitionSpec
from numpy.typing import NDArray

from plait.backends.functional import FunctionalBackend, Pure, random_key
from plait.backends.interface import Executable, Gradient, Result, Shard, Span
from plait.backends.interpreter import Frame, bind_sizes
from plait.backends.jax.learner import StackedLearner
from plait.backends.jax.pieces import in_pieces
from plait.backends.jax.program import stacked_program
from plait.backends.jax.stacks import Member, as_stacked, is_stack, taken
from plait.backends.learner import Learner
from plait.backends.traits import Traits
from plait.errors import InputError
from plait.ops.graph import Graph
from plait.ops.lazy import Weight
from plait.ops.sizes import Symbolic
from plait.ops.update import Update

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
        self.devices = [self.target]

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

    def fetch(self, array: Array | Member) -> NDArray[Any]:
        array = taken(array)
        return np.array(array, np.float32 if array.dtype == jnp.bfloat16 else None)

    def capacity(self) -> int:
        if self.traits.host_memory:
            return super().capacity()
        return sum(device.memory_stats()["bytes_limit"] for device in self.devices)

    def watch_peak(self) -> Callable[[], int]:
        if self.traits.host_memory:
            return super().watch_peak()
        return lambda: sum(device.memory_stats()["peak_bytes_in_use"] for device in self.devices)

    @contextmanager
    def profile(self, file: Path) -> Iterator[Span]:
        options = jax.profiler.ProfileOptions()
        options.python_tracer_level = 0  # It would record every call, and slow the host.
        with TemporaryDirectory(dir=file.parent) as folder:
            with jax.profiler.trace(folder, create_perfetto_trace=True, profiler_options=options):
                yield jax.profiler.TraceAnnotation
            next(Path(folder).rglob("perfetto_trace.json.gz")).rename(file)

    def stage(
        self, function: Callable[..., Any], *, donate: bool = False, compiled: bool = True
    ) -> Callable[..., Any]:
        # Excess precision would let XLA drop a rounding that the graph asks for.
        exact = {"xla_allow_excess_precision": False}
        jitted = jax.jit(function, donate_argnums=(0,) if donate else (), compiler_options=exact)
        return self.settings()(jitted)

    def load(self, lowered: Graph, gradient: Gradient | None = None) -> Executable:
        """Its arrays may be members of stacks, as a learner's `state` is."""
        pieces = None if gradient else in_pieces(lowered, self.stage)
        whole, names = super().load(lowered, gradient), tuple(lowered.sources)

        def execute(arrays: Mapping[str, Any], seed: int) -> Result:
            if not pieces:
                return whole(arrays, seed)
            frame = Frame(bind_sizes(lowered.inputs, arrays), key=self.place(random_key(seed)))
            results = pieces(frame, *[arrays[name] for name in names])
            return Result.of(lowered, [taken(array) for array in results])

        return execute

    def open_learner(
        self, update: Update, arrays: Mapping[str, Weight], **options: bool
    ) -> Learner:
        if update.search:  # It reads and writes every weight by name.
            return super().open_learner(update, arrays, **options)
        learner = StackedLearner(self, update, arrays, **options)
        learner.stack(self.stage(self._stacked))
        return learner

    def _stacked(self, members: Sequence[Array]) -> Array:
        return jnp.stack(members)

    def memory_of(self, staged: Callable[..., Any], *arguments: Any) -> int:
        with self.settings():
            sizes = vars(staged)["__wrapped__"].lower(*arguments).compile().memory_analysis()
        held = sizes.argument_size_in_bytes + sizes.output_size_in_bytes - sizes.alias_size_in_bytes
        return (held + sizes.temp_size_in_bytes) * len(self.devices)

    def pure(self, lowered: Graph, gradient: Gradient | None = None) -> Pure:
        wrt, recompute = (gradient.wrt, gradient.recompute) if gradient else ((), False)
        run = stacked_program(lowered, wrt, recompute=recompute)
        if gradient is None:
            return lambda arrays, key: run(as_stacked(arrays), key)

        def differentiate(given: Mapping[str, Array], key: Array) -> Result:
            def total(leaves: dict[str, Array]) -> tuple[Array, Result]:
                result = run(arrays | leaves, key)
                return result.outputs[gradient.of].sum(), result

            arrays = as_stacked(given)
            names = dict.fromkeys(map(arrays.layout.holder, wrt))
            found, result = jax.grad(total, has_aux=True)({n: arrays.held[n] for n in names})
            # For a complex input, JAX's gradient is the conjugate of PyTorch's.
            return result._replace(gradients={name: found[name].conj() for name in names})

        return differentiate


class ShardedBackend(JaxBackend):
    """Several devices as one: all of a lone process's, or else one of each process.

    Weights, gradients and optimizer state are split along an axis, and a batch by its rows. XLA
    works out the collectives, so a graph means just what it does on one device. Every process
    makes the same calls with the same data.
    """

    def __init__(self, traits: Traits) -> None:
        super().__init__(traits)
        if jax.process_count(traits.device) > 1:
            self._mesh = worker_mesh(traits.device)
        else:
            self.devices = jax.local_devices(backend=traits.device)
            self._mesh = Mesh(np.array(self.devices), (_AXIS,))
            self.device = f"{len(self.devices)} x {self.device}"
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

    def own_shards(self, array: Array | Member) -> list[Shard] | None:
        whole = array.stack if isinstance(array, Member) else array
        if whole.is_fully_replicated or whole.is_fully_addressable:
            return None
        shards = []
        for shard in (shard for shard in whole.addressable_shards if shard.replica_id == 0):
            start = tuple(part.start or 0 for part in shard.index[-array.ndim :])
            own = Member(shard.data, array.layer) if isinstance(array, Member) else shard.data
            shards.append(Shard(start, super().fetch(own)))
        return shards

    def fetch(self, array: Array | Member) -> NDArray[Any]:
        if isinstance(array, Member) and array.stack.is_fully_replicated:
            # From this process's copy, since the others may not be fetching it.
            array = Member(array.stack.addressable_data(0), array.layer)
        with self.settings():
            whole = taken(array)
            return super().fetch(whole if whole.is_fully_replicated else self._gathered(whole))

    def load(self, lowered: Graph, gradient: Gradient | None = None) -> Executable:
        execute = super().load(lowered, gradient)
        split = self.stage(partial(jax.tree.map, self._by_rows))
        return lambda arrays, seed: execute({**arrays, **split(_batch(lowered, arrays))}, seed)

    def pure(self, lowered: Graph, gradient: Gradient | None = None) -> Pure:
        evaluate = super().pure(lowered, gradient)

        def sharded(arrays: Mapping[str, Array], key: Array) -> Result:
            rows = jax.tree.map(self._by_rows, _batch(lowered, arrays))
            outputs, updates, checks, gradients = evaluate(as_stacked(arrays) | rows, key)
            checks = tuple(map(self._split, checks))
            return Result(self._each(outputs), self._each(updates), checks, self._each(gradients))

        return sharded

    def _stacked(self, members: Sequence[Array]) -> Array:
        return self._split(jnp.stack(members), stack=True)

    def _each(self, arrays: Mapping[str, Array]) -> dict[str, Array]:
        return {name: self._split(x, stack=is_stack(name)) for name, x in arrays.items()}

    def _split(self, x: Array, *, stack: bool = False) -> Any:
        """A stack is split as each of its members is, since a scan reads one at a time."""
        member = jax.ShapeDtypeStruct(x.shape[stack:], x.dtype)
        spec = PartitionSpec(*[None] * stack, *self._sharding(member).spec)
        return lax.with_sharding_constraint(x, NamedSharding(self._mesh, spec))

    def _by_rows(self, x: Array) -> Any:
        """Whole if they do not divide: XLA aborts on a scatter of unevenly split int64 indices."""
        axis = None if len(x) % self._mesh.size else 0
        return lax.with_sharding_constraint(x, split_along(self._mesh, axis))

    def _sharding(self, array: Any) -> NamedSharding:
        """Floats are split along the first axis that divides evenly, if there is one."""
        axes = [axis for axis, size in enumerate(array.shape) if size % self._mesh.size == 0]
        split = axes and array.size and jnp.issubdtype(array.dtype, jnp.floating)
        return split_along(self._mesh, axes[0] if split else None)


def open_jax(traits: Traits) -> JaxBackend:
    """A lone process takes all the devices that it sees. A worker among others takes one."""
    single = JaxBackend(traits)
    alone = jax.process_count(traits.device) == 1
    return ShardedBackend(traits) if alone and jax.device_count(traits.device) > 1 else single


def _batch(graph: Graph, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """The inputs that have a row for each example."""
    first = {name: value.shape[0] for name, value in graph.inputs.items() if value.ndim}
    return {n: arrays[n] for n, size in first.items() if isinstance(size, Symbolic) and n in arrays}


def worker_mesh(kind: str) -> Mesh:
    devices = [jax.local_devices(rank, kind)[0] for rank in range(jax.process_count(kind))]
    return Mesh(np.array(devices), (_AXIS,))


def split_along(mesh: Mesh, axis: int | None) -> NamedSharding:
    spec = () if axis is None else (*[None] * axis, _AXIS)
    return NamedSharding(mesh, PartitionSpec(*spec))
