"""Attention, masks and positions."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import special

from plait import call
from plait.backends.call import trace_call
from plait.backends.interface import Gradient
from plait.ops.graph import nodes
from plait.ops.passes import lower
from plait.ops.registry import find_op
from tests.backends.devices import CPU, host
from tests.ops.catalogue.twins import close, normal, refused, same_as


def qkv(queries, keys, shared=4, depth=3):
    return (
        normal(2, 4, queries, 4),
        normal(2, shared, keys, 4, seed=1),
        normal(2, shared, keys, depth, seed=2),
    )


def textbook(causal=False, window=None, scale=None, block_size=None):
    def attend(q, k, v, mask=None):
        queries, keys = q.shape[2], k.shape[2]
        behind = torch.arange(keys - queries, keys)[:, None] - torch.arange(keys)
        allowed = (behind.abs() < (window or 99)) & ((behind >= 0) | (not causal))
        if mask is not None:
            allowed = (
                allowed & mask if mask.dtype == torch.bool else mask.masked_fill(~allowed, -np.inf)
            )
        k, v = (x.repeat_interleave(4 // x.shape[1], 1) for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, allowed, scale=scale)

    return attend


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("queries, keys", [(7, 7), (2, 7), (5, 3)])
@pytest.mark.parametrize(
    "name, shared, config",
    [
        ("sdpa", 4, {}),
        ("gqa", 2, {"scale": 0.3}),
        ("mqa", 1, {}),
        ("flash", 4, {"block_size": 3}),
        ("flash", 2, {}),
        ("sliding_window", 2, {"window": 2, "block_size": 2}),
        ("sliding_window", 4, {"window": 20}),
    ],
)
def test_attention_with_every_kind_of_mask(name, shared, config, queries, keys, causal):
    config, id = {**config, "causal": causal}, f"attention.{name}"
    length = "L" if queries == keys else "S"
    vary = ["B.L", f"B.{length}", f"B.{length}"]
    same_as(textbook(**config), id, *qkv(queries, keys, shared, depth=4), vary=vary, **config)
    padding = np.arange(keys) >= np.array([2, keys]).reshape(2, 1, 1, 1)  # The second row is blind.
    for mask, axes in ((padding, f"B..{length}"), (normal(4, queries, keys), f".L{length}")):
        inputs = (*qkv(queries, keys, shared), mask)
        same_as(textbook(**config), id, *inputs, vary=[*vary, axes], **config)


def test_sdpa_by_hand_and_with_cached_keys():
    q, k, v = qkv(5, 5)
    scores = q @ k.swapaxes(2, 3) / 2 + np.triu(np.full((5, 5), -np.inf), 1)
    whole = special.softmax(scores, -1) @ v
    close(call("attention.sdpa", q, k, v, causal=True), whole)
    close(
        call("attention.sdpa", q[:, :, 2:4], k[:, :, :4], v[:, :, :4], causal=True),
        whole[:, :, 2:4],
    )
    close(call("attention.sliding_window", q, k, v, window=1), v)


@pytest.mark.parametrize("name", ["sdpa", "gqa", "flash", "sliding_window"])
def test_edges(name):
    id, (q, k, v) = f"attention.{name}", map(np.float32, qkv(3, 3))
    assert not call(id, q, k, v, np.zeros((3, 3), bool)).any()
    assert np.isfinite(call(id, q * 1e4, k * 1e4, v)).all()
    assert call(id, q[:, :, :0], k, v).shape == (2, 4, 0, 3)
    close(call(id, q, k[:, :, :0], v[:, :, :0], causal=True), np.zeros((2, 4, 3, 3)))
    close(call(id, q, k, v, dropout=0.5), call(id, q, k, v), 1e-5)
    assert not np.allclose(call(id, q, k, v, dropout=0.5, training=True), call(id, q, k, v))
    refused(id, q, k, v, np.ones((2, 3), bool), match="masking.padding")
    refused(id, q, k, v[:, :, :2], match="do not fit together")


def test_heads_that_cannot_be_shared():
    q, k = normal(1, 6, 2, 2), normal(1, 4, 2, 2)
    refused(
        "attention.gqa", q, k, k, match="(?s)6 query heads cannot share 4 key-value.*1, 2, 3, 6"
    )
    refused("attention.mqa", q, k, k, match="takes 1 key-value head")


def long_graph(name, length, **config):
    x = np.float32(normal(1, 1, length, 4))
    return trace_call(find_op(f"attention.{name}"), [x, x, x], {"block_size": 16, **config})[:2]


@pytest.mark.parametrize("name, config", [("flash", {}), ("sliding_window", {"window": 256})])
def test_the_backward_pass_is_not_left_all_the_scores(name, config):
    graph, arrays = long_graph(name, 512, **config)
    gradient = Gradient("", ("q", "k", "v"))
    for run in (CPU.compile(graph, gradient), CPU.load(lower(graph), gradient)):
        kept = {}

        def keep(x, kept=kept):
            kept[x.untyped_storage().data_ptr()] = x.untyped_storage().nbytes()
            return x

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda x: x):
            run(CPU.feed(graph, arrays), 0)
        assert 0 < sum(kept.values()) < 512 * 512 * 4 / 16


def test_blocks_run_on_xla_and_neither_unroll_nor_grow_with_the_length():
    def shape_of_work(length):
        top = list(nodes(lower(long_graph("sliding_window", length, window=8)[0]).body))
        (loop,) = (node for node in top if node.blocks)
        return len(top), max(n.outputs[0].type.size for n in nodes(loop.blocks["body"].body))

    assert shape_of_work(128) == shape_of_work(4096)
    graph, arrays = long_graph("sliding_window", 100, window=8)
    close(host("xla").run(graph, arrays)[""] + 9, CPU.run(graph, arrays)[""] + 9, 1e-6)


def test_masks():
    scores = normal(2, 3, 5)
    causal = np.triu(np.full((3, 5), -np.inf), 5 - 3 + 1)
    close(call("masking.causal", scores), causal)
    close(call("masking.causal", q_len=3, k_len=5), causal)
    close(call("masking.apply", scores, causal), scores + causal)
    close(call("masking.apply", scores, causal == 0), scores + causal)
    assert call("masking.padding", [[1, 0]]).tolist() == [[[[True, False]]]]
    refused("masking.causal", match="needs scores or q_len")


@pytest.mark.parametrize(
    "exponents", [[1, 2, 3, 4, 5, 6, 7, 8], [2, 4, 6, 8, 1, 3], [8], [4, 8, 2]]
)
def test_alibi(exponents):
    scores, slopes = normal(1, len(exponents), 2, 4), 0.5 ** np.array(exponents)[:, None, None]
    behind = np.array([[2, 1, 0, -1], [3, 2, 1, 0]])
    close(call("positional.alibi", scores, causal=False), scores - slopes * abs(behind))
    expected = np.where(behind < 0, -np.inf, scores - 3 * slopes * behind)
    close(call("positional.alibi", scores, 3 * slopes.ravel()), expected)


def rotated(x, angles):
    turned = (x[..., ::2] + 1j * x[..., 1::2]) * np.exp(1j * angles)
    return np.stack([turned.real, turned.imag], -1).reshape(x.shape)


def test_rope_multiplies_by_a_phase():
    x, theta = normal(2, 3, 4, 6), 100 ** (-np.arange(3) / 3)
    angles = np.outer(np.arange(5, 9), theta)
    close(call("positional.rope", x, base=100, offset=5), rotated(x, angles))
    close(call("positional.rope", x, cos=np.cos(angles), sin=np.sin(angles)), rotated(x, angles))
    halves = [0, 2, 4, 1, 3, 5]
    y = call("positional.rope", x[..., halves], np.arange(5, 9), base=100, layout="half")
    close(y, rotated(x, angles)[..., halves])
    positions = np.array([[0, 1, 2, 3], [7, 7, 0, 90]])
    y = call("positional.rope", x, positions, base=100, scaling={"factor": 4})
    close(y, rotated(x, positions[:, None, :, None] * theta / 4))
    refused("positional.rope", x[..., :5], match="cannot be split into pairs")
    refused("positional.rope", x, cos=np.cos(angles), match="both cos and sin")


def test_rope_scaling_keeps_fast_pairs_and_slows_slow_ones():
    # The pairs turn about 8, 2 and 0.5 times within the context.
    x, context = normal(1, 1, 3, 6), 50
    turns = context / (2 * np.pi) / np.array([1, 4, 16])
    blend = (turns[1] - 1) / 3
    theta = np.array([1, (blend + (1 - blend) / 8) / 4, 1 / 16 / 8])
    scaling = {"factor": 8, "low": 1, "high": 4, "context": context}
    close(
        call("positional.rope", x, base=64, scaling=scaling), rotated(x, np.outer(range(3), theta))
    )


def test_waves():
    x, angles = normal(2, 3, 4), np.outer(range(3), [1, 0.01])
    sin, cos = np.sin(angles), np.cos(angles)
    close(call("positional.sinusoidal", x), x + np.stack([sin, cos], -1).reshape(3, 4))
    close(call("positional.sinusoidal", x, layout="half"), x + np.hstack([sin, cos]))
    close(call("embedding.timestep", np.arange(3.0), d_model=4), np.hstack([cos, sin]))
    same_as(lambda x, weight: x + weight[:3], "positional.learned", x, vary=["BL"], context=5)
    refused("positional.learned", x, context=2, match="between 0 and 1")
