"""How PyTorch's attention is called for shared heads, windows and segments, against the formula."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import flex_attention

from plait.backends.call import trace_call
from plait.backends.torch import flex
from plait.backends.torch.attention import attention, sliding_window
from plait.backends.torch.costs import Attention
from plait.backends.torch.internals import trace_flat
from plait.backends.torch.traits import torch_traits
from plait.ops.registry import find_op
from plait.pipelines.data.task import find_task
from tests.backends.devices import CPU, TORCH_DEVICE
from tests.templates import model_of


def qkv(queries, keys, dtype=torch.float32, depth=16):
    torch.manual_seed(0)
    shapes = (2, 4, queries, depth), (2, 2, keys, depth), (2, 2, keys, depth)
    return [torch.randn(shape).to(TORCH_DEVICE, dtype).requires_grad_() for shape in shapes]


def packed(length):
    """One row has short texts and a long one. The other's numbers are not in order."""
    at = torch.arange(length, device=TORCH_DEVICE)
    return torch.stack([(at > 2).long() + (at > 9) + (at > length - 4), 5 - at // 140 % 2])


def allowed(queries, keys, causal, window=None, segments=None, mask=True):
    at = torch.arange(keys, device=TORCH_DEVICE)
    behind = at[keys - queries :, None] - at
    near = (behind.abs() < (window or keys + 1)) & ((behind >= 0) | (not causal)) & mask
    return (
        near if segments is None else near & (segments[:, None, :, None] == segments[:, None, None])
    )


def assert_is_attention(found, inputs, where, tolerance=1e-5):
    q, k, v = (x.double().repeat_interleave(4 // x.shape[1], 1) for x in inputs)
    weights = (q @ k.mT / q.shape[3] ** 0.5).exp() * where
    expected = weights / weights.sum(-1, True).clamp(min=1e-300) @ v
    pairs = [(found, expected)]
    if found.requires_grad:
        probe = torch.randn_like(found, dtype=torch.float32)
        pairs += zip(
            *(torch.autograd.grad((y * probe).sum(), inputs) for y in pairs[0]), strict=True
        )
    for got, wanted in pairs:
        assert (got - wanted).abs().max() <= tolerance * max(1, wanted.abs().max())


@pytest.fixture
def calls(monkeypatch):
    """The key-value heads of each call to PyTorch, and whether it had a mask."""
    seen, real = [], F.scaled_dot_product_attention

    def spy(q, k, v, mask, *rest, **options):
        seen.append((k.shape[1], mask is not None))
        return real(q, k, v, mask, *rest, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    return seen


@pytest.mark.parametrize(
    ("queries", "dtype", "causal", "padded", "call"),
    [
        (6, torch.bfloat16, True, False, (2, False)),
        (6, torch.float32, False, True, (2, True)),
        (1, torch.float32, True, False, (2, False)),
        (1, torch.bfloat16, True, True, (2, True)),
        (6, torch.float32, True, False, (4, False)),
        (6, torch.bfloat16, True, True, (4, True)),
    ],
)
def test_on_cuda_keys_are_copied_only_where_no_kernel_shares_them(
    queries, dtype, causal, padded, call, calls, monkeypatch
):
    monkeypatch.setattr("plait.backends.torch.attention.Attention", lambda _: Attention("cuda"))
    inputs = qkv(queries, 6, dtype)
    mask = (torch.arange(6) < torch.tensor([4, 6]).reshape(2, 1, 1, 1)).to(TORCH_DEVICE)
    found = attention(*inputs, mask if padded else None, causal=causal, scale=None)
    assert calls == [call]
    where = allowed(queries, 6, causal, mask=mask if padded else True)
    assert_is_attention(found, inputs, where, 1e-5 if dtype == torch.float32 else 2**-6)


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("given", ["", "segments", "mask", "mask and segments"])
@pytest.mark.parametrize(("length", "window"), [(100, 1), (100, 33), (96, 40), (20, 20), (21, 20)])
def test_a_window_is_one_call(length, window, given, causal, calls):
    inputs, segments = qkv(length, length), packed(length) if "segments" in given else None
    mask = torch.rand(2, 1, 1, length, device=TORCH_DEVICE) > 0.3 if "mask" in given else None
    found = sliding_window(*inputs, mask, segments, window=window, causal=causal, scale=None)
    assert [masked for _, masked in calls] == [bool(given) or length > window]
    where = allowed(length, length, causal, window, segments, True if mask is None else mask)
    assert_is_attention(found, inputs, where)


@pytest.mark.parametrize("case", ["gpt", "llama with shared heads", "mixtral"])
def test_a_decoders_padded_rows_keep_the_causal_kernel(case):
    for model in (model_of(case), model_of(case).with_head(find_task("classify"))):
        lowered = CPU.traits.lower(model.graph(training=True))
        found = [node for node in lowered.body if node.operation.name.startswith("attention.")]
        assert [(len(node.inputs), node.attributes["causal"]) for node in found] == [(3, True)] * 2


@pytest.mark.parametrize("is_packed", [False, True])
@pytest.mark.parametrize(("causal", "window"), [(True, None), (True, 260), (False, 129)])
@pytest.mark.parametrize("length", [512, 700])
def test_flex_attention_skips_the_blocks_that_pytorch_would(length, causal, window, is_packed):
    at = torch.arange(length, device=TORCH_DEVICE)
    segments = torch.stack([at // n for n in (300, 128)]) if is_packed else None
    farthest = window - 1 if window else length
    found = flex.block_mask(length, 0 if causal else -farthest, farthest, segments, TORCH_DEVICE)
    where = allowed(length, length, causal, window, segments).expand(
        -1 if is_packed else 1, 1, -1, -1
    )
    rows = len(where)
    expected = flex_attention.create_block_mask(
        lambda b, h, i, j: where[b, 0, i, j], rows, 1, length, length, TORCH_DEVICE
    )
    assert torch.equal(
        flex_attention.create_mask(found.mask_mod, rows, 1, length, length, TORCH_DEVICE), where
    )
    for name in ("kv", "full_kv", "q", "full_q"):
        for part in (f"{name}_num_blocks", f"{name}_indices"):
            assert torch.equal(getattr(found, part), getattr(expected, part)), part


def test_flex_attention_is_chosen_only_when_it_is_asked_for():
    q, segments = np.zeros((2, 2, 8, 16), np.float32), np.zeros((2, 8), np.int64)

    def is_flex(op, asked=True, **keywords):
        graph, _, _ = trace_call(find_op(f"attention.{op}"), [q, q, q], keywords, training=True)
        lowered = torch_traits("cuda", flex_attention=asked).lower(graph)
        return any(node.attributes.get("flex") for node in lowered.body)

    assert is_flex("sliding_window") and is_flex("gqa", segments=segments, causal=True)
    assert not is_flex("sliding_window", asked=False) and not is_flex("gqa", causal=True)
    assert not is_flex("sdpa", segments=segments, dropout=0.1)


@pytest.mark.long
@pytest.mark.parametrize("window", [None, 150])
def test_flex_attentions_kernel(window):
    """On a CPU it has only a forward pass."""
    inputs, segments = [x.requires_grad_(x.is_cuda) for x in qkv(300, 300)], packed(300)
    found = flex.block_sparse_attention(*inputs, segments, True, window, None)
    assert_is_attention(found, inputs, allowed(300, 300, True, window, segments))


@pytest.mark.long
def test_flex_attention_in_a_traced_graph_has_its_gradients(monkeypatch):
    """PyTorch has a backward kernel only for GPUs, so its reference for that one runs here."""
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    inputs, segments = qkv(20, 20), packed(20)

    def layer(q, k, v, segments):
        return attention(q, k, v, None, segments, causal=True, scale=None, flex=True)

    flat = trace_flat(layer, [*inputs, segments])
    found = torch.compile(flat, backend="aot_eager", fullgraph=True)(*inputs, segments)
    assert_is_attention(found, inputs, allowed(20, 20, True, None, segments))


@pytest.mark.long
def test_a_window_compiles():
    inputs, segments = qkv(70, 70), packed(70)

    def layer(q, k, v, segments):
        return sliding_window(q, k, v, None, segments, window=9, causal=True, scale=None)

    flat = trace_flat(layer, [*inputs, segments])
    found = torch.compile(flat, fullgraph=True)(*inputs, segments)
    assert_is_attention(found, inputs, allowed(70, 70, True, 9, segments))
