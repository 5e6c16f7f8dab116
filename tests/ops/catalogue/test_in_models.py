"""Every tensor op is usable as a node of a model that is written in YAML."""

import json

import numpy as np
import pytest

from plait.backends.call import trace_call
from plait.backends.parity import differences
from plait.ops.assembly import build_graph
from plait.ops.examples import examples
from plait.ops.registry import all_ops
from plait.ops.spec import ModelSpec
from tests.backends.devices import CPU

OPS = [o for o in all_ops().values() if o.kind == "tensor" and "plait." in o.function.__module__]
# An example gives a graph as a Python function, and a model gives it by name.
IN_YAML = {
    "body": "math.sin",
    "denoiser": {"graph": {"y": {"op": "math.sin", "in": "x"}}, "inputs": ["x", "t"]},
}
IN_PYTHON = {"body": all_ops()["math.sin"], "denoiser": lambda x, t: all_ops()["math.sin"](x)}


@pytest.mark.parametrize("declared", OPS, ids=lambda declared: declared.id)
def test_a_node_gives_what_a_call_does(declared):
    for example in examples(declared):
        keywords = {key: IN_PYTHON.get(key, given) for key, given in example.keywords.items()}
        called, arrays, _ = trace_call(declared, example.args, keywords)
        named = {name: name.replace(".", "_") + "_in" for name in arrays}
        given, _ = declared.bind(example.args, keywords)
        wired = {}
        for name, part in given.items():
            spread = declared.signature.parameters[name].kind.name == "VAR_POSITIONAL"
            listed = [named[f"{name}.{i}"] for i in range(len(part))] if spread else None
            wired[name] = listed or named.get(name, part)
        node = {
            "op": declared.id,
            "in": wired,
            "config": {k: IN_YAML.get(k, v) for k, v in keywords.items() if k not in given},
        }
        inputs = {named[n]: {"dtype": x.dtype.name, "shape": x.shape} for n, x in arrays.items()}
        text = json.dumps({"inputs": inputs, "graph": {"n": node}, "outputs": {"y": "n"}})
        wide = any(x.dtype in (np.float64, np.complex128) for x in arrays.values())
        graph = build_graph(
            ModelSpec.model_validate_json(text), precision="fp64" if wide else "fp32"
        )

        start = called.initial_arrays(0)
        expected = CPU.run(called, arrays | start)
        sources = {named[n]: x for n, x in arrays.items()} | {f"n.{n}": x for n, x in start.items()}
        found = dict(zip(expected, CPU.run(graph, sources).values(), strict=True))
        assert not list(differences(found, expected)), example.source
