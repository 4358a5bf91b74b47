"""Quotients and remainders of integers, in vectors and by prepared divisors, against NumPy."""

import numpy as np
import pytest

import tilewright as tw

from oracle import same


def edge_values(dtype):
    """Both ends of the type, what lies around each power of two, and random numbers of every size."""
    info, generator = np.iinfo(dtype), np.random.default_rng(0)
    near = [sign * (1 << bits) + step for bits in range(info.bits + 1) for sign in (1, -1) for step in (-1, 0, 1)]
    random = generator.integers(info.min, info.max, 150, dtype) >> generator.integers(0, info.bits, 150).astype(dtype)
    return np.append(np.array([n for n in near if info.min <= n <= info.max], dtype), random)


def divided(x, out):
    for k in range(len(x)):
        for i in range(len(x)):
            out[0, k, i] = x[i] // x[k]
            out[1, k, i] = x[i] % x[k]
    for k in range(len(x)):
        for i in range(len(x)):
            out[2, k, i] = x[k] // x[i]
            out[3, k, i] = x[k] % x[i]
    out[4, :4] = np.stack((x // 7, x % 7, x // 8, x % 8))


@pytest.mark.parametrize(
    "dtype, isa",
    [*((name, "") for name in ("int8", "uint16", "int32", "uint32", "int64", "uint64")), ("int64", "portable")],
)
def test_all_pairs_of_edge_values(dtype, isa, monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_ISA", isa)
    x = edge_values(dtype)
    out = np.zeros((5, len(x), len(x)), dtype)
    tw.jit(divided)(x, out)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(out[:2], np.divmod(x, x[:, None]))
        np.testing.assert_array_equal(out[2:4], np.divmod(x[:, None], x))
        np.testing.assert_array_equal(out[4, :4], [x // 7, x % 7, x // 8, x % 8])


def scrambled(x, out):
    total = x[0]
    for k in range(len(x)):
        for i in range(len(x)):
            total = total // x[k] + x[i] % x[k] + x[i]
        out[k] = total


@pytest.mark.parametrize("dtype", ["int16", "int64", "uint64"])
def test_a_recurrence_uses_a_prepared_divisor(dtype):
    x = edge_values(dtype)
    assert "tw_divisor" in same(scrambled, x, np.zeros_like(x)).source


def test_python_integers_still_raise_only_where_they_divide_by_zero():
    def digest(x, modulus):
        total = 0
        for value in x:
            if value > 5:
                total = (total * 31 + int(value)) % modulus
        return total

    kernel, x = tw.jit(digest), np.arange(40)
    assert [kernel(x, modulus) for modulus in (1009, -17, 1)] == [digest(x, modulus) for modulus in (1009, -17, 1)]
    assert kernel(x * 0, 0) == 0
    with pytest.raises(ZeroDivisionError):
        kernel(x, 0)


def test_periodic_indices_with_a_symbolic_size():
    def strided(x, out):
        for i in range(len(out)):
            out[i] = x[(i * 7 - 30) % len(x)]

    for count in 1, 13:
        same(strided, np.arange(float(count)), np.zeros(50), dynamic=True)
