"""CPython is the reference: a compiled kernel must do what its function does."""

import copy
import itertools
import linecache
import math
import textwrap
import warnings
from functools import partial

import numpy as np

import tilewright as tw
from tilewright.ir.dtypes import is_float
from tilewright.ir.interleaved import as_stored
from tilewright.ir.interpreter import interpret

generator = np.random.default_rng(0)
_files = itertools.count()


def floats(*shape, dtype=np.float32):
    return generator.standard_normal(shape).astype(dtype)


def complexes(*shape, dtype=np.complex128):
    return (floats(*shape, dtype=np.float64) + 1j * floats(*shape, dtype=np.float64)).astype(dtype)


def integers(dtype, *shape, low=None, high=None):
    info = np.iinfo(dtype)
    return generator.integers(
        info.min if low is None else low, info.max if high is None else high, shape, dtype, endpoint=True
    )


def define(source, **names):
    """The last function in some source text, which Tilewright can read like that of a notebook cell."""
    source, file = textwrap.dedent(source), f"<example {next(_files)}>"
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    scope = {"np": np, "math": math, "tw": tw, **names}
    exec(compile(source, file, "exec"), scope)
    return [value for name, value in scope.items() if name != "__builtins__"][-1]


def assert_same(got, expected, exact=False):
    if isinstance(expected, dict):
        got, expected = list(got.items()), list(expected.items())
    if isinstance(expected, list):
        assert isinstance(got, list)
    if isinstance(expected, tuple | list):
        assert len(got) == len(expected)
        for mine, theirs in zip(got, expected, strict=True):
            assert_same(mine, theirs, exact)
        return
    if not isinstance(expected, np.ndarray | np.generic | int | float | complex):
        assert got == expected
        return
    got, expected = np.asarray(got), np.asarray(expected)
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    got, expected = as_stored(got), as_stored(expected)
    if not is_float(expected.dtype):
        np.testing.assert_array_equal(got, expected)
        return
    tolerance = 0 if exact else {2: 2e-2, 4: 1e-4, 8: 1e-11}[expected.itemsize]
    with np.errstate(invalid="ignore"):
        got, expected = got.astype(np.float64), expected.astype(np.float64)
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance * scale)


def reference(function, *args):
    """The arguments after CPython has run the function on copies of them, and its result."""
    after = copy.deepcopy(args)
    with np.errstate(all="ignore"), warnings.catch_warnings(action="ignore"):
        return after, function(*after)


def check(compiled, function, *args, exact=False):
    after, result = reference(function, *args)
    got = compiled(*args)
    assert_same((*args, got), (*after, result), exact)


def same(function, *args, exact=False, **options):
    """Checks the function under `tw.jit`, and returns its kernel."""
    kernel = tw.jit(function, **options).compile(*args)
    check(kernel, function, *args, exact=exact)
    return kernel


def interpreted(function, *args, exact=False, **options):
    """Checks the function's program in the reference interpreter, after printing it and reading it back."""
    program = tw.program(function, *args, **options)
    parsed = tw.parse(str(program))
    assert str(parsed) == str(program)
    check(partial(interpret, parsed), function, *args, exact=exact)
