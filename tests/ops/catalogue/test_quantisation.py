import numpy as np
import pytest

from plait import call
from tests.ops.catalogue.twins import close, normal, refused


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int64", "uint64"])
def test_pospop_counts_each_bit(dtype):
    limits = np.iinfo(dtype)
    x = np.random.default_rng(0).integers(limits.min, limits.max, (2, 300), dtype, endpoint=True)
    expected = [[sum(v >> b & 1 for v in row) for b in range(limits.bits)] for row in x.tolist()]
    assert call("pospop.count", x).tolist() == expected
    assert call("pospop.count", x[:, 7:], call("pospop.count", x[:, :7])).tolist() == expected


def test_pospop_of_text_lists_and_nothing():
    assert call("pospop.count", [1, 3, 128], width=8).tolist() == [2, 1, 0, 0, 0, 0, 0, 1]
    assert call("pospop.count", "é").tolist() == [2, 1, 0, 1, 0, 1, 1, 2]  # C3 A9
    assert call("pospop.count", b"", np.arange(8)).tolist() == list(range(8))
    refused("pospop.count", [256], width=8, match="wider than 8 bits")
    refused("pospop.count", [1.5], match="must be integers")


def test_known_codes():
    assert call("quant.int8", [0.5, 1.5, 300, -np.inf], 1, 0).q.tolist() == [0, 2, 127, -128]
    assert call("dequant.int8", np.int8([-128]), 1, 127).tolist() == [-255]
    assert call("quant.int4", [7, -1, -8], 1, 0).q.tolist() == [0xF7, 0x08]
    assert call("dequant.int4", np.uint8([0xF7, 0x08]), 1, count=3).tolist() == [7, -1, -8]
    every = np.arange(256, dtype=np.uint8)
    assert (call("quant.int4", call("dequant.int4", every, 0.3), 0.3).q == every).all()


@pytest.mark.parametrize("bits, top", [(8, 127), (4, 7)])
@pytest.mark.parametrize("symmetric", [True, False])
@pytest.mark.parametrize("layout", [{}, {"axis": 0}, {"axis": -1}, {"group_size": 3}])
def test_scales_and_round_trips(bits, top, symmetric, layout):
    x = normal(2, 7) + 1
    x[0, 1] = 0
    rows, columns = np.indices(x.shape)
    groups = {None: 0 * rows, 0: rows, -1: columns}[layout.get("axis")]
    groups = 3 * rows + columns // 3 if "group_size" in layout else groups
    members = [np.append(x[groups == g], 0) for g in np.unique(groups)]
    scales = np.array(
        [abs(m).max() / top if symmetric else np.ptp(m) / (2 * top + 1) for m in members]
    )
    zeros = [
        0 if symmetric else -top - 1 - round(m.min() / s)
        for m, s in zip(members, scales, strict=True)
    ]

    q, scale, zero_point = call(f"quant.int{bits}", x, symmetric=symmetric, **layout)
    close(scale.ravel(), scales)
    assert zero_point.ravel().tolist() == zeros
    count = {"count": 7} if bits == 4 else {}
    back = call(f"dequant.int{bits}", q, scale, zero_point, dtype="float64", **count, **layout)
    assert (abs(back - x) <= scales[groups] / 2 + 1e-12).all() and back[0, 1] == 0
    assert (call(f"quant.int{bits}", back, scale, zero_point, **layout).q == q).all()


def test_zeros_and_nothing_take_a_scale_of_one():
    assert call("quant.int8", np.zeros(3)).scale == call("quant.int4", np.zeros(0)).scale == 1


def test_bad_input():
    refused("quant.int8", [1.0, np.nan], match="finite")
    refused("quant.int8", [1.0], 0, match="scale must be positive")
    refused("quant.int4", [1.0], 1, 8, match="from -8 to 7")
    refused("quant.int8", normal(2, 2), [1.0, 2.0], match="without axis or group_size")
    refused("quant.int8", normal(2, 2), axis=0, group_size=2, match="not both")
    refused("dequant.int8", [200], 1, match="int8 cannot")
    refused("dequant.int4", np.uint8([1]), 1, count=3, match="only 2 values")
