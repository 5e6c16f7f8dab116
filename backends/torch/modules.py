"""A lowered graph as an `nn.Module` tree, with a submodule for each repeated layer."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from itertools import groupby

from torch import Tensor, nn

from plait.backends.interpreter import Frame, Instruction, Routine, instruction
from plait.backends.torch.kernels import KERNELS
from plait.backends.torch.primitives import PRIMITIVES
from plait.ops.graph import Graph, Node, nodes
from plait.ops.value import Value

_LOWERINGS = {**PRIMITIVES, **KERNELS}


class Scope(nn.Module):
    """Runs the nodes under one path, so that FSDP or checkpointing can wrap just those.

    It holds the parameters that are used inside it and nowhere else; a tied weight therefore
    belongs to the scope that holds all its uses. Everything else comes in as an argument.
    """

    def __init__(
        self,
        path: str,
        body: Sequence[Node],
        results: Sequence[Value],
        layers: Sequence[str],
        parameters: Mapping[Value, tuple[str, nn.Parameter]],
    ) -> None:
        super().__init__()
        self.path = path
        self.layers = nn.ModuleList()
        inner = {layer for layer in layers if layer.startswith(f"{path}." if path else "")}
        runs = [(key, list(run)) for key, run in groupby(body, lambda n: _layer_of(n, inner))]
        users: dict[Value, set[int]] = {value: {-1} for value in results}
        for index, (_, run) in enumerate(runs):
            for value in (value for node in run for value in node.inputs):
                users.setdefault(value, set()).add(index)

        kept = dict(parameters)
        instructions = []
        for index, (layer, run) in enumerate(runs):
            if layer is None:
                instructions += [instruction(node, _LOWERINGS) for node in run]
                continue
            made = [v for node in run for v in node.outputs if users.get(v, set()) - {index}]
            given = {v: kept.pop(v) for v in list(kept) if users.get(v) == {index}}
            self.layers.append(child := Scope(layer, run, made, layers, given))
            instructions.append(Instruction(child, child.arguments, tuple(made)))

        self.names = tuple(name for name, _ in kept.values())
        self.weights = nn.ParameterList(weight for _, weight in kept.values())
        known = {*kept, *(value for item in instructions for value in item.outputs)}
        read = (*(value for item in instructions for value in item.inputs), *results)
        self.arguments = tuple(value for value in dict.fromkeys(read) if value not in known)
        self.routine: Callable[..., tuple[Tensor, ...]] = Routine(
            (*self.arguments, *kept), instructions, results
        )

    def forward(self, frame: Frame, *arguments: Tensor) -> tuple[Tensor, ...]:
        return self.routine(frame, *arguments, *(self.weights if self.names else ()))


def build_module(lowered: Graph, parameters: Mapping[str, nn.Parameter] | None = None) -> Scope:
    """The root scope. Parameters that are not given here are arguments of each call."""
    held = {lowered.parameters[n].value: (n, weight) for n, weight in (parameters or {}).items()}
    return Scope("", list(nodes(lowered.body)), lowered.results, lowered.layers, held)


def _layer_of(node: Node, layers: set[str]) -> str | None:
    """The outermost of the layers that holds the node."""
    segments = node.origin.path.split(".")
    prefixes = (".".join(segments[: n + 1]) for n in range(len(segments)))
    return next((prefix for prefix in prefixes if prefix in layers), None)
