"""What a backend declares without importing its framework, so that planning can read it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from importlib.util import find_spec
from itertools import compress
from pathlib import Path
from typing import TypeVar

from plait.errors import InputError, located
from plait.ops.fused_head import FUSED_HEAD, fuse_heads
from plait.ops.graph import Call, Graph, Node, nodes
from plait.ops.module_call import refuse_module
from plait.ops.passes import lower
from plait.ops.primitives.declaration import Costed, Retains, keeps_inputs, per_output
from plait.ops.registry import find_op
from plait.ops.sizes import Size
from plait.ops.types import is_float
from plait.ops.update import Update

X = TypeVar("X")
_NOT_FLOATS = ("mask", "segments")


def one_float_type(call: Call) -> str | None:
    dtypes = {value.dtype for name, value in call.tensors.items() if name not in _NOT_FLOATS}
    if len(dtypes) > 1 or not is_float(dtypes.pop()):
        return "the inputs are not all of one float type"
    return None


@dataclass(frozen=True, eq=False)
class Kernel(Costed):
    """A framework's own implementation of a composite.

    It is called with `tensors` in order (None where absent), and with `config` by keyword. The
    composite's checks still run beside it, so it must not crash on values that they refuse.
    """

    name: str
    """The id of the op that it stands in for."""
    tensors: tuple[str, ...]
    config: tuple[str, ...] = ()
    """May include `random`: whether the expansion draws random numbers."""
    settled: tuple[str, ...] = ()
    """Config that only decides which tensors there are. Any other must be at its default."""
    fixed: Mapping[str, object] = field(default_factory=dict)
    """Further keywords, which tell it from another kernel for the same op."""
    guard: Callable[[Call], str | None] = one_float_type
    """The reason why the kernel cannot take this call, if there is one."""
    tolerance: float = 1e-5
    """How far it may be from the expansion, in float32."""
    retains: Retains = field(default=keeps_inputs, kw_only=True)
    random: bool = False

    def objection(self, call: Call) -> str | None:
        if extra := call.tensors.keys() - set(self.tensors):
            return f"the kernel takes no {min(extra)}"
        for key, declared in find_op(call.op).schema.model_fields.items():
            if key not in (*self.config, *self.settled) and call.config[key] != declared.default:
                return f"the kernel has no {key}"
        return self.guard(call)

    def node(self, call: Call) -> Node:
        random = any(node.random for node in nodes(call.body))
        given = {**call.config, "random": random}
        attributes = {key: given[key] for key in self.config if key in given} | dict(self.fixed)
        attributes["present"] = tuple(name in call.tensors for name in self.tensors)
        return Node(
            replace(self, random=True) if random else self,
            tuple(call.tensors[name] for name in self.tensors if name in call.tensors),
            attributes,
            tuple(replace(value, id=-value.id) for value in call.outputs),
            call.origin,
        )


def attention_flops(node: Node) -> Size:
    q, k = node.inputs[:2]
    return 2 * k.shape[2] * (q.type.size + node.outputs[0].type.size)


def named_inputs(node: Node, each: Sequence[X]) -> dict[str, X]:
    """`each` has one item for each input of a kernel's node. Here they are by the inputs' names."""
    assert isinstance(node.operation, Kernel)
    names = compress(node.operation.tensors, node.attributes["present"])
    return dict(zip(names, each, strict=True))


def _head_guard(call: Call) -> str | None:
    floats = dict(call.tensors)
    if floats.pop("target").dtype != "int64":
        return "the targets are not int64 class ids"
    return None if all(is_float(x.dtype) for x in floats.values()) else "an input is not a float"


def _head_products(node: Node) -> dict[str, Size]:
    """The FLOPs of one product for each factor, which are also those of its gradient."""
    given = named_inputs(node, node.inputs)
    logits = given["target"].type.size * given["weight"].shape[0]
    factors = given.keys() - {"target", "bias"}
    return {name: 2 * logits * given[name].shape[-1] for name in factors}


def _head_flops(node: Node) -> Size:
    products = _head_products(node)
    return products["x"] + products.get("low", 0)


def _head_backward_flops(node: Node, needed: Sequence[bool]) -> Size:
    wanted = named_inputs(node, needed)
    gradients = sum(flops for name, flops in _head_products(node).items() if wanted[name])
    return gradients if node.attributes.get("summed") else gradients + _head_flops(node)


HEAD_KERNEL = Kernel(
    FUSED_HEAD,
    ("x", "weight", "target", "bias", "low", "low_weight"),
    ("ignore_index", "label_smoothing", "predicts", "summed"),
    guard=_head_guard,
    converts_inputs=True,
    matmul_flops=_head_flops,
    backward_flops=_head_backward_flops,
    elementwise=lambda node: per_output(node) * node.inputs[1].shape[0],
)
"""A backend that has this kernel gets heads fused with their losses: see `ops.fused_head`.

It converts its other float inputs to the type of `x`. It gives the losses, in float32 at least,
and then the predictions if it `predicts`. `summed` is False where it is not given.
"""


@dataclass(frozen=True, kw_only=True)
class Traits:
    """What one backend can do on one kind of device. Ask these, and never test its name."""

    name: str
    device: str
    """`cpu`, `gpu` or `tpu`."""
    library: str
    """The framework's distribution, whose version is in the keys of steps."""
    version: int
    """Raised when the backend's results change for the same graph, so that steps run again."""

    require: Callable[[], object]
    """Refuses a machine that lacks the framework or the device."""
    before_import: Callable[[], None] = lambda: None
    backend_class: str
    """As `module:name`, since importing it imports the framework."""
    process_group_class: str | None = None
    """Likewise. Without one, it runs on one worker only."""

    host_memory: bool
    """Whether it computes in the host's memory."""
    probe_capacity: Callable[[], int | None] = lambda: None
    """The bytes of an accelerator, if asking for them takes none of it from the workers."""
    limit_memory: Callable[[float], None] | None = None
    """Holds this process to a share of its GPU. Call it before the backend is opened."""
    nccl: bool = False
    """Whether workers need PyTorch's NCCL group to be set up for them."""
    compiler_shards: bool = False
    """Whether `fsdp` runs the whole batch as one program. If not, workers keep in step, and
    each gives its shard of the weights to the optimizer."""
    recomputes: bool = True
    """Whether it has activation checkpointing."""
    profiles: bool = True
    """Whether its framework has a profiler, for `Backend.profile`."""
    runs_modules: bool = False
    """Whether it can run a user's `nn.Module`."""
    always_compiled: bool = False
    compile_break_even: float | None = None
    """Compiling takes time for each node, and saves time on each element outside native kernels.
    These are the elements a node at which the two are even, if that is known."""
    compiler_modules: Sequence[str] = ()
    """What must be installed for it to compile."""

    kernels: Sequence[Kernel] = ()
    fused_head_classes: int = 4096
    """The fewest classes at which a head is fused with its loss, given `HEAD_KERNEL`."""
    missing_dtypes: Mapping[str, str] = field(default_factory=dict)
    """Each with the way out."""
    missing_for: Mapping[str, Collection[str]] = field(default_factory=dict)
    """For a type that it does have, the primitives that cannot take it."""
    eager_only: Callable[[Node], bool] = lambda node: False
    """Whether a node reads values on the host as it runs, so that no compiler can trace it."""
    tf32: bool = False
    """Whether float32 products may round their inputs to TF32."""
    captures: bool = False
    """Whether each update is a replay of the kernels of an earlier one."""
    update_batch: int | None = None
    """If a rule that it does not fuse moves like weights together: the most elements at once."""
    updates_in_place: Callable[[Update], bool] = lambda update: False
    """Whether new weights and optimizer state take the very memory of the old."""

    def kernel_for(self, call: Call) -> Kernel | None:
        fitting = (k for k in self.kernels if k.name == call.op and not k.objection(call))
        return next(fitting, None)

    def lower(self, graph: Graph) -> Graph:
        """The nodes that this backend runs for `graph`."""
        return lower(self.with_fused_heads(graph), self._fuse)

    def with_fused_heads(self, graph: Graph) -> Graph:
        if all(kernel.name != FUSED_HEAD for kernel in self.kernels):
            return graph
        return fuse_heads(graph, self.fused_head_classes)

    def _fuse(self, call: Call) -> Node | None:
        kernel = self.kernel_for(call)
        return kernel.node(call) if kernel else None

    def refuse_unsupported(self, graph: Graph, *, compiled: bool = False) -> None:
        if not self.runs_modules:
            what, hint = f"the {self.name} backend cannot run", "use backend=cpu or backend=cuda"
            refuse_module(graph, what, place="backend", hint=hint)
        for node in nodes(self.lower(graph).body, in_loops=True):
            name, backend = node.operation.name, f"the {self.name} backend"
            with located(str(node.origin)):
                for dtype in (value.dtype for value in (*node.inputs, *node.outputs)):
                    if dtype in self.missing_dtypes:
                        way_out = self.missing_dtypes[dtype]
                        raise InputError(f"{backend} has no {dtype}", hint=way_out)
                    if name in self.missing_for.get(dtype, ()):
                        way_out = "convert it to int64 first"
                        raise InputError(f"{backend} has no {name} for {dtype}", hint=way_out)
                if compiled and self.eager_only(node):
                    way_out = "set train.compile=false, or use backend=xla"
                    raise InputError(f"{backend} cannot compile {name}", hint=way_out)


def require_module(name: str, cause: str, way_out: str) -> Path:
    """Its folder, found without importing it."""
    if (spec := find_spec(name)) is None:
        raise InputError(cause, place="backend", hint=way_out)
    return Path(spec.origin or "").parent
