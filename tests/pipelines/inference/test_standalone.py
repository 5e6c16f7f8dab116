"""The exported source is run, and held to what Plait's own backend computes."""

import ast
import runpy
import subprocess
import sys

import numpy as np
import pytest
import torch

from plait.backends.call import trace_call
from plait.backends.torch.export.source import export_source
from plait.cli import main
from plait.errors import InputError
from plait.ops.examples import examples
from plait.ops.graph import nodes
from plait.ops.passes import lower, select
from plait.ops.registry import all_ops
from plait.ops.spec import ModelSpec
from plait.pipelines.inference.standalone import standalone
from plait.pipelines.models.folder import WEIGHTS_FILE, write_model
from plait.pipelines.models.model import Model
from plait.pipelines.models.weights import write_arrays
from tests.ops.costs.truth import CPU, random_inputs
from tests.templates import CASES, model_of, small_batch

REFUSED = {"scan", "while", "uniform", "normal"}
OPS = {id: op for id, op in all_ops().items() if op.function.__module__.startswith("plait.")}


def moved_weights(graph):
    """Off their start, where a zero bias or a unit variance would hide a fault."""
    rng = np.random.default_rng(0)
    return {
        name: np.asarray(x + rng.uniform(0, 0.05, x.shape), x.dtype)
        for name, x in graph.initial_arrays(0).items()
    }


def loaded(export, folder):
    (folder / "model.py").write_text(export.source)
    write_arrays(folder / WEIGHTS_FILE, export.arrays)
    return runpy.run_path(str(folder / "model.py"))["load"]()


def assert_same_outputs(module, graph, arrays):
    expected = CPU.run(graph, arrays)
    fed = CPU.feed(graph, arrays)
    with torch.no_grad():
        found = module(*(fed[name] for name in graph.inputs))
    found = list(found.values()) if isinstance(found, dict) else [found]
    for ours, theirs in zip(expected.values(), map(CPU.fetch, found), strict=True):
        assert (theirs.dtype, theirs.shape) == (ours.dtype, ours.shape)
        scale = np.abs(ours[np.isfinite(ours)].astype(complex)).max(initial=1)
        np.testing.assert_allclose(theirs, ours, rtol=0, atol=1e-5 * scale)


def assert_model_exports(model, folder):
    graph = model.graph()
    graph = select(graph, ["logits"]) if "logits" in graph.outputs else graph
    arrays = moved_weights(graph)
    export = standalone(model, arrays)
    module = loaded(export, folder)
    assert_same_outputs(module, graph, arrays | random_inputs(graph, small_batch(graph, 3)))
    return export, module


@pytest.mark.parametrize("case", CASES)
def test_a_template_gives_the_same_outputs_or_is_refused_by_name(case, tmp_path):
    model = model_of(case)
    if case in ("denoiser", "hawkes"):
        with pytest.raises(InputError, match=r"model\.(noised|likelihood) \(.*the primitive `"):
            standalone(model, model.graph().initial_arrays(0))
        return
    _, module = assert_model_exports(model, tmp_path)
    count = sum(variable.value.type.size for variable in model.graph().parameters.values())
    assert sum(weight.numel() for weight in module.parameters()) == count


@pytest.mark.parametrize("id", [id for id, op in OPS.items() if op.kind == "tensor"])
def test_every_op_exports_or_is_refused_by_name(id, tmp_path):
    for example in examples(OPS[id]):
        graph, inputs, _ = trace_call(OPS[id], example.args, example.keywords)
        arrays = moved_weights(graph)
        try:
            export = export_source(graph, arrays, WEIGHTS_FILE)
        except InputError as error:
            lacking = REFUSED & {node.operation.name for node in nodes(lower(graph).body)}
            named = [f"`{name}`" for name in lacking] + [
                f"changes {name}" for name in graph.updates
            ]
            assert not graph.inputs or any(name in str(error) for name in named)
        else:
            assert_same_outputs(loaded(export, tmp_path), graph, arrays | inputs)


def test_the_source_has_named_layers_and_one_loop(tmp_path):
    export, module = assert_model_exports(model_of("gpt", layers=5), tmp_path)
    assert isinstance(module.layers[4].mlp.up, torch.nn.Linear)
    assert module.head.weight is module.embed.weight
    assert "nn.ModuleList(Layer() for _ in range(5))" in export.source
    assert sum(isinstance(node, ast.For) for node in ast.walk(ast.parse(export.source))) == 1
    with pytest.raises(IndexError):
        module(torch.zeros((1, 65), dtype=torch.int64))


def test_shared_weights_and_awkward_names(tmp_path):
    def linear(source):
        return {"op": "projection.linear", "in": source, "config": {"out_features": 4}}

    body = {"graph": {"forward": linear("x"), "class": linear("forward")}}
    repeat = {"count": 3, "body": body, "share_weights": True}
    graph = {
        "torch": linear("self"),
        "2-nd": {"op": "control.repeat", "in": "torch", "config": repeat},
        "batch": {"op": "shape.flatten", "in": "2-nd"},
        "import": {"op": "shape.take", "in": ["batch", "ids"], "config": {"dim": 1}},
    }
    inputs = {"self": {"shape": ["batch", 2, 4]}, "ids": {"shape": [2], "dtype": "int64"}}
    spec = {"inputs": inputs, "graph": graph, "outputs": {"a-b": "import", "y": "torch"}}
    _, module = assert_model_exports(Model(spec=ModelSpec.model_validate(spec)), tmp_path)
    assert len(list(module.parameters())) == 6
    with pytest.raises(ValueError, match="must lie between 0 and 7"):
        module(torch.zeros(1, 2, 4), torch.tensor([0, 8]))


def test_the_command_writes_a_folder_that_runs_without_plait(tmp_path):
    model, out = model_of("llama", layers=1), tmp_path / "out"
    graph = select(model.graph(), ["logits"])
    arrays = moved_weights(graph)
    (tmp_path / "saved").mkdir()
    write_model(tmp_path / "saved", model, arrays, None)
    assert main(["export", str(tmp_path / "saved"), "--format", "torch", "--out", str(out)]) == 0
    script = (
        "import sys; sys.modules['plait'] = None; import model, torch;"
        "print(model.load()(torch.tensor([[5, 7, 9]]))[0, -1].tolist())"
    )
    printed = subprocess.check_output([sys.executable, "-c", script], cwd=out, text=True)
    expected = CPU.run(graph, arrays | {"tokens": np.array([[5, 7, 9]])})["logits"][0, -1]
    np.testing.assert_allclose(ast.literal_eval(printed), expected, atol=1e-5)
