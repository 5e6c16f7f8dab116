"""What PyTorch's kernels compute, keep and borrow, where that is more than their inputs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from plait.backends.traits import named_inputs
from plait.ops.graph import Node
from plait.ops.primitives.declaration import intermediate
from plait.ops.sizes import Size, larger, smaller
from plait.ops.types import DType, itemsize, promote
from plait.ops.value import Value

Needed = Sequence[bool]


def layernorm_retains(node: Node, needed: Needed) -> Sequence[Value]:
    x = node.inputs[0]
    return *node.inputs, intermediate(x.dtype, 2, *x.shape[:-1])


def groupnorm_retains(node: Node, needed: Needed) -> Sequence[Value]:
    x = node.inputs[0]
    return *node.inputs[:2], intermediate(x.dtype, 2, x.shape[0], node.attributes["groups"])


def batchnorm_retains(node: Node, needed: Needed) -> Sequence[Value]:
    x = node.inputs[0]
    return *node.inputs[:2], intermediate(x.dtype, 2, x.shape[1])


def max_pool_retains(node: Node, needed: Needed) -> Sequence[Value]:
    return node.inputs[0], intermediate("int64", *node.outputs[0].shape)


def cross_entropy_retains(node: Node, needed: Needed) -> Sequence[Value]:
    """The log-probabilities, and the targets once they are clamped."""
    return [intermediate(value.dtype, *value.shape) for value in node.inputs]


def cross_entropy_scratch(node: Node, needed: Needed) -> Size:
    """The gradient of the log-probabilities."""
    return node.inputs[0].type.nbytes


def cross_entropy_forward_scratch(node: Node, needed: Needed) -> Size:
    """The log-probabilities, unless they are retained."""
    return 0 if any(needed) else node.inputs[0].type.nbytes


def has_grouped_kernel(dtype: str, *widths: Size) -> bool:
    """`grouped_mm` can be traced only in bfloat16, and needs rows of a multiple of 16 bytes."""
    return dtype == "bfloat16" and all(isinstance(n, int) and n and n % 8 == 0 for n in widths)


@dataclass(frozen=True)
class Head:
    """The fused head works on one chunk of rows at a time."""

    device: str

    def chunk_rows(self, classes: int) -> int:
        """Enough that the matmuls outweigh reading the weight and its gradient for each chunk."""
        fewest, logits = (1024, 2**28) if self.device == "cuda" else (512, 2**22)
        return max(fewest, logits // max(classes, 1) // fewest * fewest)

    def padding(self, classes: int, element_bytes: int) -> int:
        """A GPU's fastest half-precision matmuls need rows that are a multiple of 16 bytes."""
        return -classes % 64 if self.device == "cuda" and element_bytes == 2 and classes % 8 else 0

    def retains(self, node: Node, needed: Needed) -> Sequence[Value]:
        if not node.attributes.get("summed"):
            return node.inputs
        wanted = (x for x, wants in zip(node.inputs, needed, strict=True) if wants)
        return node.inputs[2], *(intermediate(x.dtype, *x.shape) for x in wanted)

    def forward_scratch(self, node: Node, needed: Needed) -> Size:
        return self._chunk(node, needed[1] and node.attributes.get("summed", False))

    def scratch(self, node: Node, needed: Needed) -> Size:
        return 0 if node.attributes.get("summed") else self._chunk(node, needed[1])

    def _chunk(self, node: Node, trains_weight: bool) -> Size:
        given = named_inputs(node, node.inputs)
        x, weight = given["x"], given["weight"]
        own, wide = itemsize(x.dtype), itemsize(promote(x.dtype, "float32"))
        classes = weight.shape[0]
        if not isinstance(classes, int):
            return 0
        logits = classes * smaller(self.chunk_rows(classes), given["target"].type.size)
        copied = weight.dtype != x.dtype or self.padding(classes, own) > 0
        held = copied * own * weight.type.size + own * logits
        if own == wide:
            return held + wide * logits
        # A chunk's product is then made apart from the sum, and the CPU widens it to add it.
        product = trains_weight * weight.type.size * (own if self.device == "cuda" else own + wide)
        return held + larger(2 * wide * logits, product)


@dataclass(frozen=True)
class RmsNorm:
    """CUDA has one kernel for it. On the CPU it is a chain of elementwise ones."""

    device: str

    def retains(self, node: Node, needed: Needed) -> Sequence[Value]:
        x = node.inputs[0]
        scale = intermediate(x.dtype, *x.shape[:-1])
        if self.device == "cuda":
            return *node.inputs, scale
        for_input = [x, scale] if needed[0] else []
        for_weight = [intermediate(x.dtype, *x.shape)] if any(needed[1:]) else []
        return for_input + for_weight

    def scratch(self, node: Node, needed: Needed) -> Size:
        return 0 if self.device == "cuda" else 2 * node.inputs[0].type.nbytes


@dataclass(frozen=True)
class Attention:
    """A fused kernel keeps no scores, and works them out again. Otherwise all are stored."""

    device: str

    def shares_heads(self, element_bytes: int, depth: Size, v_depth: Size, masked: bool) -> bool:
        """Whether a fused kernel takes fewer key-value heads than query heads.

        On CUDA only FlashAttention does. Some GPUs' backward pass has no depth above 192.
        """
        flash = element_bytes == 2 and not masked and depth == v_depth
        return self.device != "cuda" or (flash and isinstance(depth, int) and depth <= 192)

    def backward_flops(self, node: Node, needed: Needed) -> Size:
        scoring, mixing = self._scoring(node), self._mixing(node)
        if self._fused(node, needed):
            return 3 * scoring + 2 * mixing
        through_scores = any((*needed[:2], *needed[3:]))
        return scoring * sum(needed[:2]) + mixing * (needed[2] + through_scores)

    def elementwise(self, node: Node) -> Size:
        return self._scores(node).type.size

    def retains(self, node: Node, needed: Needed) -> Sequence[Value]:
        q, k, v, *mask = node.inputs
        wide = self._wide(node)
        spread = [intermediate(wide, *q.shape[:2], *x.shape[2:]) for x in (q, k, v)]
        if not self._fused(node, needed):
            # The softmax, and with dropout also the noise and what is left of the weights.
            copies = 3 if node.attributes["random"] else 1
            return *spread, *(self._scores(node) for _ in range(copies))
        causal = node.attributes["causal"] and q.shape[2] != 1
        by_query = causal or any(x.shape[-3:-1] not in ((1,), (1, 1)) for x in mask)
        masked = bool(mask) or (causal and q.shape[2] != k.shape[2])
        shares = self.shares_heads(itemsize(q.dtype), q.shape[3], v.shape[3], masked)
        if q.shape[1] != k.shape[1] and by_query and not shares:
            k, v = (intermediate(q.dtype, *x.shape) for x in spread[1:])
        if causal and masked:
            mask = [
                intermediate(q.dtype, *(mask[0].shape[:-2] if mask else ()), q.shape[2], k.shape[2])
            ]
        added = [intermediate(q.dtype, *x.shape) if x.dtype == "bool" else x for x in mask]
        return q, k, v, *added, node.outputs[0], intermediate(wide, *q.shape[:3])

    def scratch(self, node: Node, needed: Needed) -> Size:
        return 0 if self._fused(node, needed) else self._scores(node).type.nbytes

    def _fused(self, node: Node, needed: Needed) -> bool:
        q, _, v = node.inputs[:3]
        if self.device == "cuda":
            return q.dtype != "float64"
        return q.shape[3] == v.shape[3] and not (node.attributes["random"] or any(needed[3:]))

    def _wide(self, node: Node) -> DType:
        return promote(node.inputs[0].dtype, "float32")

    def _scores(self, node: Node) -> Value:
        q, k = node.inputs[:2]
        return intermediate(self._wide(node), *q.shape[:3], k.shape[2])

    def _scoring(self, node: Node) -> Size:
        return 2 * node.inputs[1].shape[2] * node.inputs[0].type.size

    def _mixing(self, node: Node) -> Size:
        return 2 * node.inputs[1].shape[2] * node.outputs[0].type.size


def window_blocks(window: int, causal: bool) -> tuple[int, int, int]:
    """The queries in a block, and how many keys it reads before and after its own.

    A block is a quarter of the window, so about a fifth of the scores are wasted.
    """
    block = 16 * max(2, math.ceil(window / 64))
    reach = block * math.ceil((window - 1) / block)
    return block, reach, 0 if causal else reach


def _is_banded(node: Node) -> Size:
    """1 if a row is longer than the window, and else 0."""
    return smaller(larger(node.inputs[0].shape[2] - node.attributes["window"], 0), 1)


def window_scores(node: Node) -> Size:
    batch, heads, length, _ = node.inputs[0].shape
    block, before, after = window_blocks(node.attributes["window"], node.attributes["causal"])
    in_band = (length + block - 1) // block * block * (before + block + after)
    banded = _is_banded(node)
    return batch * heads * (banded * in_band + (1 - banded) * length * length)


def window_flops(node: Node) -> Size:
    return 4 * window_scores(node) * node.inputs[0].shape[3]


def window_backward_flops(node: Node, needed: Needed) -> Size:
    """A band is computed again first."""
    return (10 + 4 * _is_banded(node)) * window_scores(node) * node.inputs[0].shape[3]


def window_retains(node: Node, needed: Needed) -> Sequence[Value]:
    """A short row also keeps the output, but so does whatever reads that."""
    q, short = node.inputs[0], 1 - _is_banded(node)
    mask = intermediate(q.dtype, short * (len(node.inputs) > 3), q.shape[0], q.shape[2], q.shape[2])
    return *node.inputs, intermediate("float32", short, *q.shape[:3]), mask


def window_scratch(node: Node, needed: Needed) -> Size:
    """A band's mask, queries and output, and its keys and values with their gradients."""
    q, k = node.inputs[:2]
    block, before, after = window_blocks(node.attributes["window"], node.attributes["causal"])
    mask = window_scores(node) // q.shape[1] * itemsize(q.dtype)
    copies = (before + block + after) // block
    return _is_banded(node) * (mask + 3 * q.type.nbytes + 4 * copies * k.type.nbytes)


def flex_retains(node: Node, needed: Needed) -> Sequence[Value]:
    return *node.inputs, *node.outputs, intermediate("float32", *node.inputs[0].shape[:3])
