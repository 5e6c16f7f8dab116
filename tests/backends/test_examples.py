"""Whatever is registered is tested here, from the examples at its declaration."""

from dataclasses import replace

import numpy as np
import pytest

from plait.backends.parity import PROBE, disagreements, example_case, example_cases
from plait.ops.examples import examples
from plait.ops.registry import all_ops
from tests.backends.devices import CPU, OTHERS

OPS = {id: op for id, op in all_ops().items() if op.function.__module__.startswith("plait.")}
# Their gradient is by design not the slope of their value: a straight-through estimate, say.
SURROGATE_GRADIENTS = set()


@pytest.mark.parametrize("id", OPS)
def test_values_and_gradients_agree_on_every_backend(id):
    problems = []
    for case in example_cases(OPS[id]):
        found = case.observe(CPU)
        for name, value in case.graph.outputs.items():
            if name != PROBE:
                array = found[f"output {name}".strip()]
                assert (array.dtype.name, array.shape) == (value.dtype, value.shape), case.name
        for label, backend in OTHERS.items():
            problems += [f"{case.name} on {label}: {p}" for p in disagreements(case, backend, CPU)]
    assert not problems


def doubled(given):
    is_single = isinstance(given, np.ndarray) and given.dtype in (np.float32, np.complex64)
    return given.astype(np.promote_types(given.dtype, np.float64)) if is_single else given


@pytest.mark.parametrize(
    "id", [id for id, op in OPS.items() if op.differentiable and id not in SURROGATE_GRADIENTS]
)
def test_gradients_match_finite_differences(id):
    rng, step = np.random.default_rng(0), 1e-6
    for example in examples(OPS[id]):
        keywords = {key: doubled(given) for key, given in example.keywords.items()}
        wide = replace(example, args=tuple(map(doubled, example.args)), keywords=keywords)
        case = example_case(OPS[id], wide, precision="fp64")
        if case.gradient is None:
            continue
        gradients, run = case.observe(CPU), CPU.compile(case.graph)
        for name in case.gradient.wrt:
            x = case.arrays[name]
            direction = rng.normal(size=x.shape)
            ahead, behind = (
                run(CPU.feed(case.graph, case.arrays | {name: x + h * direction}), 0).outputs[PROBE]
                for h in (step, -step)
            )
            slope = (gradients[f"gradient of {name}"].real * direction).sum()
            measured = (ahead - behind).item() / (2 * step)
            assert slope == pytest.approx(measured, rel=1e-5, abs=1e-6), f"{case.name}: {name}"
