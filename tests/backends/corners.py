"""Small graphs that together use every primitive, at the values where frameworks differ."""

import numpy as np

from plait.backends.parity import Case
from plait.ops import tensor as T
from plait.ops.tracing import trace
from plait.ops.types import TensorType

rng = np.random.default_rng(0)
NAN, INF = np.nan, np.inf


def floats(*values):
    return np.array(values, np.float32)


def normal(*shape):
    return np.asarray(rng.normal(size=shape), np.float32)


def case(name, function, *arrays, differentiable=True, precision="fp32"):
    inputs = {f"x{i}": np.asarray(array) for i, array in enumerate(arrays)}
    types = {key: TensorType(array.dtype.name, array.shape) for key, array in inputs.items()}
    graph = trace(function, types, training=True, precision=precision)
    return Case.of(name, graph, inputs, differentiable=differentiable)


def each(*functions):
    return lambda *xs: [function(*xs) for function in functions]


def convolution(x, weight, **geometry):
    return case(
        f"conv {geometry}", lambda x, w: T.conv(x, w, **geometry), normal(*x), normal(*weight)
    )


def recurrence(recompute):
    def run(h, xs, w, ids):
        def step(carry, x):
            h = T.tanh(carry[0] @ w + T.take(x[0], (x[1] + carry[1]) % 3))
            return (h, carry[1] + 1), (h * 2, T.argmax(h))

        return T.scan(step, (h, T.constant(0)), (xs, ids), recompute=recompute)

    ids = rng.integers(3, size=(4, 3))
    return case(f"scan {recompute=}", run, normal(3), normal(4, 3), normal(3, 3), ids)


def halve_until_small(x):
    (small,) = T.while_loop(lambda c: abs(c[0]).max() > 0.1, lambda c: [c[0] / 2], [x])
    return small * x


def spectrum(re, im):
    z = T.fft(T.to_complex(re, im))
    return z * z / (z + 9), -z, T.real(z), T.imag(z), T.fft(re), z.sum(), z.to("float32")


def moved(x):
    return (
        x.permute(2, 0, 1).reshape(4, 6), T.broadcast(x[:, :1], (5, 2, 3, 4)), x[:, 1:, ::3],
        x[:, 3:], T.concat([x, x[:, :0], x * 2], 1), *T.split(x, (1, 0, 3)), T.stop_gradient(x) * x,
        T.flip(x), T.pad(x, 1, 2, 1, 7),
    )  # fmt: skip


def indexed(x, index):
    return (
        T.take(x, index), T.take(x, index[0, 0], 1), T.take(x[0], index), T.take_along(x, index),
        T.scatter_add(x, index, x[:, :2] * 2), T.scatter_add(index, index % 2, index, 0),
        T.put(x, T.constant([3, 0]), x[:, 1:3] * 3, 1), T.put(index, T.constant([1]), index[:1]),
        T.take_along(x, T.argsort(x)), T.take(x, (abs(x) % 3).to("int64")),
        T.take(x, (x > 0).to("int64")), T.take(x, T.argmax(x, 0)), T.take(x > 0, index),
    )  # fmt: skip


def reduced(x):
    return [f(x, dim) for dim in (0, (0, 1)) for f in (T.reduce_sum, T.reduce_prod, *EXTREMES)]


def emptied(x, ids):
    return (
        x.sum(0), x.sum(1), T.reduce_prod(x, 0), x.swap() @ x, x @ T.full((3, 2), 1.0), T.exp(x),
        T.cumsum(x, 0), T.argsort(x, 0), T.argmax(x), x.max(1), T.take(x.sum(0), ids),
        T.take_along(x, ids[:, None]), T.scatter_add(T.full((2,), 1.0), ids, x[:, 0]),
        T.scan(lambda c, row: ([c[0] + row[0]], row), [x.sum(0)], [x]),
    )  # fmt: skip


EXTREMES = (T.reduce_max, T.reduce_min)
ARITHMETIC = (T.add, T.subtract, T.multiply, T.maximum, T.minimum, T.equal, T.less, T.less_equal)
BITS = (T.bitwise_and, T.bitwise_or, T.bitwise_xor)
STEPS = (T.absolute, T.sign, T.floor, T.round_even, T.negative)
SMOOTH = (T.exp, T.expm1, T.sin, T.cos, T.tanh, T.sigmoid, T.erf)
ORDER = (T.argmax, T.argsort, T.cumsum)
TIED = floats([1, 3, 3, 0], [1, 0, 3, 0], [2, 0, -1, 5])
SPECIAL = floats(NAN, INF, -INF, 0, -0.0, 1, -1, 200, -200)
SIGNED = np.array([-7, 7, -8, 0, 2**40 + 1, -(2**62)]), np.array([2, -2, -3, 5, 3, 7])
NARROW = ("bool", "uint8", "int8", "int32", "int64", "float16", "bfloat16")

CORNERS = [
    case("smooth", each(*SMOOTH), floats(-3, -0.5, 0, 1e-6, 0.7, 4)),
    case("saturated", each(T.tanh, T.sigmoid, T.erf), floats(-200, -30, 30, 200)),
    case("positive", each(T.log, T.log1p, T.sqrt), floats(0.01, 0.5, 1, 300)),
    case("near zero", lambda x: (T.expm1(x) / x, T.log1p(x) / x), floats(1e-9, -1e-6), differentiable=False),
    case("kinks", each(*STEPS), floats(-2.5, -1, -0.5, 0, 0.5, 1.5, 2.5)),
    case("ties", each(*ARITHMETIC, T.divide, T.remainder), TIED, floats(1, 3, 3, 2)),
    case("power", T.power, floats(0, 0, 0, 2, 0.5), floats(0, 1, 2, 0, -1.5)),
    case("negative base", lambda x: x**4, floats(-2, 0, 3)),
    case("atan2", T.atan2, floats(0, 0, 1, -1, 2), floats(0, -1, 0, -2, 3)),
    case("infinite slope not taken", lambda x: (T.sqrt(T.where(x > 0, x, 0)), T.sqrt(T.maximum(x, 0))), floats(-1, 4)),
    case("where", lambda c, a, b: T.where(c, a, b), TIED > 1, normal(4), normal(3, 1)),
    case("special values", each(*STEPS, *SMOOTH[:2], *SMOOTH[4:], T.log, T.log1p, T.sqrt), SPECIAL, differentiable=False),
    case("special pairs", each(*ARITHMETIC, T.divide), SPECIAL, SPECIAL[:, None], differentiable=False),
    case("special order", each(T.argmax, T.argsort, *EXTREMES), floats(1, NAN, INF, NAN, -INF), differentiable=False),
    case("integers", each(*ARITHMETIC, *BITS, T.floor_divide, T.remainder), *SIGNED),
    case("signs", each(T.absolute, T.sign, T.negative, *ORDER), SIGNED[0]),
    case("bytes", each(*ARITHMETIC, *BITS, T.floor_divide), np.uint8([0, 200, 255]), np.uint8([1, 100, 7])),
    case("shifts", each(T.shift_left, T.shift_right), SIGNED[0], np.array([[0], [3], [63], [64]])),
    case("byte shifts", each(T.shift_left, T.shift_right), np.uint8([1, 255]), np.uint8([[1], [8]])),
    case("booleans", each(*BITS, T.equal, T.add), TIED > 1, TIED[0] > 0),
    case("casts", lambda x: [x.to(t).to("float32") for t in NARROW], floats(-2.7, -0.3, 0, 1.001, 99.9)),
    case("wrapping", lambda x: [x.to(t) for t in NARROW[:4]], SIGNED[0]),
    case("sources", lambda: (T.arange(3), T.constant(2**40), T.constant([[0.1, 2]]), T.constant([2**40]), T.constant(1j))),
    case("movement", moved, normal(2, 3, 4)),
    case("indexing", indexed, normal(3, 4), np.array([[0, 0], [2, 1], [1, 1]])),
    case("reductions", reduced, TIED),
    case("integer reductions", reduced, TIED.astype(np.int32)),
    case("order", each(*ORDER, lambda x: T.argmax(x, 0), lambda x: T.cumsum(x, 0)), TIED),
    case("stable sort", T.argsort, rng.integers(3, size=100)),
    case("empty", emptied, normal(0, 3), np.zeros(0, np.int64)),
    case("matmul", lambda a, b: (a @ b, a.swap() @ a, a @ b[0, :, 0]), normal(2, 1, 3, 4), normal(5, 4, 2)),
    case("solve", T.solve, floats([0, 2, 1], [1, 0, 0], [3, 1, 4]), normal(2, 3, 2)),
    case("fft", spectrum, normal(2, 6), normal(6)),
    case("complex input", lambda z: z * z, (normal(3) + 1j * normal(3)).astype(np.complex64)),
    case("grouped", T.grouped_matmul, normal(9, 3), normal(4, 2, 3), np.array([0, 0, 0, 0, 2, 3, 3, 3, 3])),
    convolution((2, 4, 9), (6, 2, 3), stride=[2], padding=[3], dilation=[2], groups=2),
    convolution((1, 4, 6, 5), (4, 1, 3, 2), stride=[2, 1], padding=[1, 0], dilation=[1, 2], groups=4),
    convolution((2, 2, 7, 6), (3, 2, 2, 3), stride=[3, 2], padding=[0, 2], dilation=[2, 1]),
    convolution((1, 2, 3, 4, 3), (4, 1, 2, 2, 2), stride=[1, 2, 1], padding=[1, 0, 0], dilation=[1, 1, 2], groups=2),
    convolution((2, 4, 5), (4, 3, 2), stride=[3], padding=[2], dilation=[1], groups=2, output_padding=[1]),
    convolution((1, 2, 3, 4), (2, 3, 3, 2), stride=[2, 1], padding=[1, 0], dilation=[1, 2], output_padding=[1, 0]),
    recurrence(recompute=False),
    recurrence(recompute=True),
    case("while", halve_until_small, normal(3)),
    case("draws", lambda x: (T.uniform((3,)) * x, T.normal((2, 3))), normal(3)),
]  # fmt: skip
