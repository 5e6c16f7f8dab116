import operator
import random

import pytest

from plait.errors import InputError
from plait.ops.sizes import evaluate, larger, may_equal, smaller, symbol

a, b = symbol("a"), symbol("b")
PAIRS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (lambda x, y: x // (y * y + 1),) * 2,
    (lambda x, y: x % 4 + y,) * 2,
    (smaller, min),
    (larger, max),
]


@pytest.mark.parametrize("seed", range(5))
def test_symbolic_arithmetic_agrees_with_integers(seed):
    rng = random.Random(seed)
    for _ in range(100):
        bound = {"a": rng.randint(0, 9), "b": rng.randint(1, 9)}
        pool = [(a, bound["a"]), (b, bound["b"]), (2, 2), (6, 6)]
        for _ in range(4):
            (x, m), (y, n) = rng.choices(pool, k=2)
            symbolic, plain = rng.choice(PAIRS)
            pool.append((symbolic(x, y), plain(m, n)))
        size, expected = pool[-1]
        assert evaluate(size, bound) == expected
        assert eval(str(size), dict(bound)) == expected


def test_equal_polynomials_are_equal():
    assert (a + b) * (a - b) == a * a - b * b
    assert (a * b * 8) // (b * 2) == 4 * a
    assert (a + 1) * b // (a + 1) == b
    assert a - a == 0
    assert not may_equal(a, b)


def test_a_symbolic_size_cannot_steer_python():
    with pytest.raises(InputError, match="symbolic size a"):
        bool(a > 3)
