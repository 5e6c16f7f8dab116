"""`xla` holds neither all the scores of attention nor all the logits."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F

from plait.backends.call import trace_call
from plait.backends.functional import random_key
from plait.backends.interface import Gradient
from plait.backends.parity import Case, differences
from plait.ops.passes import select
from plait.ops.registry import find_op
from tests.backends.devices import host
from tests.templates import model_of

jax = pytest.importorskip("jax")
RNG = np.random.default_rng(0)


def attention_case(name, *inputs, **config):
    graph, arrays, _ = trace_call(find_op(f"attention.{name}"), inputs, config, training=True)
    return Case(name, graph, arrays, Gradient("", ("q", "k", "v")))


def qkv(queries, keys, depth=4):
    shapes = (2, 4, queries, depth), (2, 2, keys, depth), (2, 2, keys, depth)
    return [RNG.normal(size=shape).astype(np.float32) for shape in shapes]


@pytest.fixture
def blocks_of_three(monkeypatch):
    monkeypatch.setattr(
        "plait.backends.jax.attention.query_blocks", lambda q, _: (-(-q[2] // 3), 3)
    )


@pytest.mark.usefixtures("blocks_of_three")
@pytest.mark.parametrize("mask", [RNG.random((2, 1, 1, 8)) > 0.3, RNG.normal(size=(4, 7, 8))])
def test_xla_attends_in_blocks_as_pytorch_does_at_once(mask):
    mask = mask if mask.dtype == bool else mask.astype(np.float32)
    segments, inputs = np.array([[1] * 8, [1, 1, 1, 2, 2, 2, 2, 3]]), qkv(7, 8)
    allowed = np.tri(7, 8, 1, bool) & (segments[:, None, 1:, None] == segments[:, None, None])
    dense = allowed & mask if mask.dtype == bool else np.where(allowed, mask, -np.inf)
    leaves = [torch.tensor(x, requires_grad=True) for x in inputs]
    y = F.scaled_dot_product_attention(*leaves, torch.tensor(dense), enable_gqa=True)
    gradients = zip("qkv", torch.autograd.grad(y.sum(), leaves), strict=True)
    expected = {"output": y.detach().numpy()} | {
        f"gradient of {n}": g.numpy() for n, g in gradients
    }
    case = attention_case("gqa", *inputs, mask, segments, causal=True)
    assert not list(differences(case.observe(host("xla")), expected))


@pytest.mark.usefixtures("blocks_of_three")
def test_xla_drops_other_weights_in_each_block_and_the_same_in_the_backward_pass():
    q, v = np.zeros((1, 1, 6, 1), np.float32), np.eye(400, dtype=np.float32)[None, None]
    found = attention_case("sdpa", q, v[..., :1], v, dropout=0.25).observe(host("xla"))
    weights = found["output"][0, 0]
    np.testing.assert_allclose(np.unique(weights), [0, 1 / 300], rtol=1e-6)
    assert 0.2 < (weights == 0).mean() < 0.3 and len(np.unique(weights, axis=0)) == 6
    np.testing.assert_allclose(found["gradient of v"][0, 0, :, 0], weights.sum(0), rtol=1e-6)


def scratch_bytes(graph, gradient, shapes):
    """By XLA's own account of the compiled program, which is never run."""
    backend = host("xla")
    pure = backend.pure(backend.traits.lower(graph), gradient)
    sources = graph.sources.items()
    arrays = {n: jax.ShapeDtypeStruct(shapes.get(n, v.shape), v.dtype) for n, v in sources}
    with backend.settings():
        compiled = jax.jit(pure).lower(arrays, random_key(0)).compile()
    return compiled.memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "settings", [{}, pytest.param({"window": 512, "dropout": 0.1}, marks=pytest.mark.long)]
)
def test_xla_trains_on_a_long_row_in_less_than_one_layers_scores_or_the_logits(settings):
    length = vocab = 16384
    model = model_of("llama", layers=3, width=8, heads=2, kv_heads=1, vocab=vocab, **settings)
    graph = select(model.graph(training=True), ["loss.sum"])
    shapes = dict.fromkeys(graph.inputs, (1, length))
    needed = scratch_bytes(graph, Gradient("loss.sum", graph.trainable), shapes)
    assert needed < 4 * length * vocab / 4
