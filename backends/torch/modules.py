"""A lowered graph as an `nn.Module` tree, with a submodule for each repeated layer."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from functools import partial

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from plait.backends.interpreter import Frame, Instruction, Routine, instruction
from plait.backends.layers import LayerSpan, hoisted_spans
from plait.backends.torch.compiling import Run, compiled
from plait.backends.torch.kernels import KERNELS
from plait.backends.torch.module_call import ModuleRunner
from plait.backends.torch.primitives import PRIMITIVES
from plait.ops.graph import Graph, Node, nodes
from plait.ops.module_call import MODULE
from plait.ops.value import Value

LOWERINGS = {**PRIMITIVES, **KERNELS, MODULE.name: ModuleRunner}


class Span:
    """Runs consecutive nodes that hold no layer: the unit of compiling."""

    def __init__(self, part: LayerSpan) -> None:
        self.part = part
        instructions = [instruction(node, LOWERINGS) for node in part.body]
        self.routine: Run = Routine(part.arguments, instructions, part.results)

    def __call__(self, frame: Frame, *arguments: Tensor) -> tuple[Tensor, ...]:
        return self.routine(frame, *arguments)


class LayerModule(nn.Module):
    """Runs the nodes under one path, so that FSDP or checkpointing can wrap just those.

    It holds the parameters that are used inside it and nowhere else; a tied weight therefore
    belongs to the module that holds all its uses. Everything else comes in as an argument.
    """

    arguments: tuple[Value, ...]
    compiled = False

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
        self.spans: list[Span] = []
        inner = {layer for layer in layers if layer.startswith(f"{path}." if path else "")}
        kept = dict(parameters)
        instructions = []
        for part in hoisted_spans(body, results, inner):
            if part.layer is None:
                self.spans.append(Span(part))
                instructions.append(Instruction(self.spans[-1], part.arguments, part.results))
                continue
            given = {v: kept.pop(v) for v in list(kept) if v in part.private}
            child = LayerModule(part.layer, part.body, part.results, layers, given)
            self.layers.append(child)
            instructions.append(Instruction(child, child.arguments, part.results))

        self.names = tuple(name for name, _ in kept.values())
        self.weights = nn.ParameterList(weight for _, weight in kept.values())
        known = {*kept, *(value for item in instructions for value in item.outputs)}
        read = (*(value for item in instructions for value in item.inputs), *results)
        self.arguments = tuple(value for value in dict.fromkeys(read) if value not in known)
        self.routine: Run = Routine((*self.arguments, *kept), instructions, results)

    def forward(self, frame: Frame, *arguments: Tensor) -> tuple[Tensor, ...]:
        return self.routine(frame, *arguments, *self.weights.parameters(recurse=False))


def build_module(lowered: Graph, parameters: Mapping[str, nn.Parameter]) -> LayerModule:
    """The root module. Parameters that are not given here are arguments of each call."""
    held = {lowered.parameters[n].value: (n, weight) for n, weight in parameters.items()}
    return LayerModule("", list(nodes(lowered.body)), lowered.results, lowered.layers, held)


def recompute_layers(root: LayerModule) -> LayerModule:
    """In place, after any compiling. PyTorch replays the random stream, so a layer draws alike."""
    for layer in root.layers:
        assert isinstance(layer, LayerModule)
        # Stopping early raises an exception, which compiled code does not survive.
        early = not root.compiled
        layer.routine = partial(checkpoint, layer.routine, use_reentrant=False, early_stop=early)
    return root


def compile_layers(root: LayerModule) -> LayerModule:
    """In place, with one program for all equal layers. Hooks around a module still run."""
    root.compiled = True
    programs: dict[Hashable, Run] = {}
    for module in root.modules():
        for span in module.spans if isinstance(module, LayerModule) else ():
            program = programs.setdefault(span.part.structure, compiled(span.routine))
            around_layers = module is root and root.layers
            span.routine = partial(_by_device, span.routine, program) if around_layers else program
    return root


def _by_device(eager: Run, program: Run, frame: Frame, *tensors: Tensor) -> tuple[Tensor, ...]:
    """On a CPU, the embeddings and the head take as long to compile as a layer, for no gain."""
    return (eager if frame.device.type == "cpu" else program)(frame, *tensors)
