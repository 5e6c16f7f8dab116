"""A manifest leaves batch and length open, so one graph must serve every size."""

import numpy as np
import pytest

from plait import call
from plait.ops.registry import find_op
from plait.ops.sizes import symbol
from plait.ops.tracing import trace
from plait.ops.types import TensorType
from tests.backends.devices import CPU
from tests.ops.catalogue.research.oracles import close

SIZES = {"b": 2, "n": 9, "q": 4}
DAG = [[0, 1], [0, 0]]
# A string is an input's axes: a letter is symbolic, and a digit fixed. The rest are constants.
CASES = [
    ("hawkes.intensity", ["bn", "bq", 1, 0.5, 2], {}),
    ("hawkes.kernel_matrix", ["bn", 0.5, 2], {}),
    ("hawkes.log_likelihood", ["bn", 20, 1, 0.5, 2], {}),
    ("block.hawkes.attention", ["b2n3", "b2n3", "b2n3", "bn"], {}),
    ("markov_blanket.mutual_information", ["bn2", "bn1"], {}),
    ("markov_blanket.flow_active", ["b2", "2", [[2, 1], [1, 2]], [0, 2]], {}),
    ("stencil.laplacian", ["bnq"], {"ndim": 2, "order": 4}),
    ("stencil.grad1d", ["bn"], {"boundary": "zero"}),
    ("spectral.ifft1d", ["bn"], {}),
    ("quantum.bohmian_velocity", ["bn"], {"boundary": "edge"}),
    ("causal.backdoor_adjustment", ["n", "n2", "bn1"], {"mode": "linear"}),
    ("causal.iv_estimate", ["bn2", "bn1", "bn", "bn1"], {}),
    ("causal.dag_markov_factorization", ["bn2", DAG], {}),
    ("block.causal.temporal", ["bn2", DAG, "322"], {}),
    ("vsa.permute", ["bn"], {}),
    ("block.vsa.bind_bundle_query", ["bqn", "bqn", "bn"], {"mode": "circular"}),
    ("block.memory.read_write", ["bn3", "b3", "b3", 0.5, "b3"], {}),
    ("active_inference.belief_update", ["bn", "n"], {}),
    ("predictive_coding.update_weights", ["32", "bn2", "bn3"], {}),
    ("block.predictive_coding.hierarchy", ["bn3"], {"sizes": [2], "steps": 2}),
]


@pytest.mark.parametrize(("id", "given", "config"), CASES, ids=[case[0] for case in CASES])
def test_a_graph_with_open_sizes_gives_what_a_fixed_one_does(id, given, config):
    rng, types, arrays = np.random.default_rng(0), {}, {}
    for name, axes in enumerate(given):
        if isinstance(axes, str):
            shape = tuple(int(n) if n.isdigit() else symbol(n) for n in axes)
            types[str(name)] = TensorType("float64", shape)
            arrays[str(name)] = rng.random([SIZES.get(str(n), n) for n in shape]).cumsum(-1)

    def arguments(tensors):
        return [tensors.get(str(name), constant) for name, constant in enumerate(given)]

    def build(*values):
        return find_op(id)(*arguments(dict(zip(types, values, strict=True))), **config)

    graph = trace(build, types, precision="fp64")
    found = CPU.run(graph, arrays | graph.initial_arrays(0))
    for actual, expected in zip(
        found.values(), leaves(call(id, *arguments(arrays), **config)), strict=True
    ):
        close(actual, expected)


def leaves(result):
    return [x for part in result for x in leaves(part)] if isinstance(result, tuple) else [result]
