"""Holds the functions that a Pallas source defines if it needs them, for what Mosaic has no operation."""

import re

from tilewright.codegen.c.elementary.coefficients import ERFC_SERIES
from tilewright.ir.dtypes import FLOAT32

_TEXT = f'''
def padded(x, shape, dtype):
    """Pads an array to whole tiles."""
    x = jnp.atleast_2d(x).astype(dtype)
    return jnp.pad(x, [(0, whole - own) for whole, own in zip(shape, x.shape)])


def rolled(x, shift, axis):
    """Rotates an array toward higher indices."""
    shift = shift % x.shape[axis]
    return x if isinstance(shift, int) and not shift else pltpu.roll(x, shift, axis)


def take(x, *cuts):
    """Slices an array. A cut is (axis, start, size, step), and its start may be unknown until run time."""
    for axis, start, size, step in cuts:
        x, run = rolled(x, -start, axis), 1
        while step > 1 and run < size:  # each round joins two runs of the wanted elements
            stays = lax.rem(lax.broadcasted_iota(jnp.int32, x.shape, axis), 2 * run * step) < run
            x, run = jnp.where(stays, x, rolled(x, run - run * step, axis)), 2 * run
        x = lax.slice_in_dim(x, 0, size, axis=axis)
    return x


def put(old, x, cut, *others):
    """Returns an array with `x` in place of the slice that `take` gives."""
    axis, start, size, step = cut
    x = put(take(old, cut), x, *others) if others else x
    x = jnp.pad(x, [(0, whole - own) for whole, own in zip(old.shape, x.shape)])
    place = lax.broadcasted_iota(jnp.int32, x.shape, axis)
    for run in [1 << n for n in reversed(range((size - 1).bit_length())) if step > 1]:
        x = jnp.where(lax.rem(place, 2 * run * step) < run * step, x, rolled(x, run * step - run, axis))
    inside = (place >= start) & (place < start + size * step)
    return jnp.where(inside & (lax.rem(place - start, step) == 0) if step > 1 else inside, rolled(x, start, axis), old)


def in_rows(x, shape):
    """Broadcasts along sublanes, in a way that is never merged with a later broadcast along lanes."""
    return jnp.where(lax.broadcasted_iota(jnp.int32, shape, len(shape) - 2) < shape[-2], x, 0)


def fold(x, axis, combine):
    """Reduces an axis to one element, by halves."""
    size = x.shape[axis]
    if size == 1:
        return x
    low, high = (lax.slice_in_dim(x, n, n + size // 2, axis=axis) for n in (0, size // 2))
    total = fold(combine(low, high), axis, combine)
    return combine(total, lax.slice_in_dim(x, size - 1, size, axis=axis)) if size % 2 else total


def as_float16(x):
    """Rounds a float32 to the nearest one that float16 holds."""
    bits, size = lax.bitcast_convert_type(x, jnp.int32), jnp.abs(x)
    large = jnp.clip(lax.bitcast_convert_type(bits & 0x7F800000, jnp.float32), 2.0**-14, 2.0**16) * 8192
    size = jnp.where(size >= 65520, jnp.inf, (size + large) - large)
    return lax.bitcast_convert_type(lax.bitcast_convert_type(size, jnp.int32) | (bits & -(2**31)), jnp.float32)


def erfc(x):
    """Computes the complementary error function."""
    size = jnp.minimum(jnp.abs(x), 10.5)
    ratio, factor = (size - 2) / (size + 2), 0.0
    for coefficient in {ERFC_SERIES[FLOAT32][::-1]}:
        factor = factor * ratio + coefficient
    small = jnp.exp(-size * size) * factor / (size + 2)
    return jnp.where(x < 0, 2 - small, small)
'''

FUNCTIONS = {text[len("def ") : text.index("(")]: text for text in _TEXT.strip().split("\n\n\n")}
"""The definition of each function. One calls only itself and earlier ones."""


def definitions_for(code: str) -> list[str]:
    """Returns the definitions of the functions that some code calls, directly or not."""
    found: list[str] = []
    for name, text in reversed(FUNCTIONS.items()):
        if re.search(rf"(?<![\w.]){name}\(", "\n".join([code, *found])):
            found.insert(0, text)
    return found
