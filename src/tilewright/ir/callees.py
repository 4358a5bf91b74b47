"""Lists the functions that a program may call out to, how a kernel enters each, and what each means in Python.

A program names a function only by its key here, so no saved program can reach any other.
"""

import ctypes
import math
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import cache, partial
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np

from tilewright.ir.calls import Callee


class Route(IntEnum):
    """Says how a kernel enters a function. The extension has the same numbers. Only the first takes the GIL."""

    PYTHON = 0
    SORT = 1
    ARGSORT = 2
    UFUNC = 3
    DRAW = 4


_SORTING: dict[str, Callable[..., Any]] = {
    "sort": np.ndarray.sort,
    "argsort": np.ndarray.argsort,
    "partition": np.ndarray.partition,
    "argpartition": np.ndarray.argpartition,
    "lexsort": lambda *keys, axis=-1: np.lexsort(keys, axis),
}
_SORTING_ROUTES = {("sort", "update"): Route.SORT, ("argsort", "read", "write"): Route.ARGSORT}


class Ufunc(NamedTuple):
    """Describes one of NumPy's generalized ufuncs, whose inner loop a kernel calls on one item or on a row of them."""

    problem: str = ""
    """The text of its `LinAlgError`, if it can fail."""
    lesser: int = 0
    """Unless it is 0, which of its core dimensions must be the lesser of the first two."""
    filled: int = 0
    """Unless it is 0, which of them must not be empty."""


_NO_QR = "Incorrect argument found while performing QR factorization"
_UFUNC_MODULES = {"linalg": "numpy.linalg._umath_linalg", "fft": "numpy.fft._pocketfft_umath"}
UFUNCS = {
    f"{module}.{name}": ufunc
    for module, names, ufunc in (
        ("linalg", "solve solve1 inv", Ufunc("Singular matrix")),
        ("linalg", "det slogdet", Ufunc()),
        ("linalg", "cholesky_lo cholesky_up", Ufunc("Matrix is not positive definite")),
        ("linalg", "eig eigvals eigh_lo eigh_up eigvalsh_lo eigvalsh_up", Ufunc("Eigenvalues did not converge")),
        ("linalg", "svd svd_s svd_f", Ufunc("SVD did not converge", lesser=2)),
        ("linalg", "qr_r_raw qr_reduced", Ufunc(_NO_QR, lesser=2)),
        ("linalg", "qr_complete", Ufunc(_NO_QR, lesser=1)),
        ("linalg", "lstsq", Ufunc("SVD did not converge in Linear Least Squares", lesser=3)),
        ("fft", "fft ifft rfft_n_even rfft_n_odd irfft", Ufunc(filled=1)),
    )
    for name in names.split()
}

DRAWS = {
    **dict.fromkeys(("random_standard_uniform_f", "random_standard_normal_f", "random_standard_exponential_f"), "f"),
    **{f"random_standard_{name}": "d" for name in ("uniform", "normal", "exponential", "cauchy")},
    **{f"random_{name}": "dd" for name in ("standard_gamma", "standard_t", "exponential", "chisquare", "rayleigh")},
    **{f"random_{name}": "dd" for name in ("pareto", "weibull", "power")},
    **{f"random_{name}": "ddd" for name in ("uniform", "gamma", "beta", "f", "lognormal", "wald")},
    **{f"random_{name}": "ddd" for name in ("laplace", "gumbel", "logistic", "vonmises")},
    **{f"random_{name}": "dq" for name in ("poisson", "geometric", "zipf", "logseries")},
    "random_triangular": "dddd",
    "random_binomial": "dqPq",
    "random_bounded_uint64": "qqq?q",
    **dict.fromkeys(("legacy_gauss", "legacy_exponential", "python_gauss"), "d"),
    "legacy_gamma": "dd",
    **dict.fromkeys(("masked_interval", "python_bits", "python_below"), "qq"),
}
"""The C functions that draw one number, each with the types of its parameters after the generator, and then of its
result. `P` is scratch memory. NumPy exports those that start with `random`, and `generators.c` has the others."""

_MEANINGS: dict[str, Callable[..., Any]] = {
    "random_standard_uniform": lambda own: own.random(),
    "masked_interval": lambda own, most: np.random.RandomState(own._bit_generator).randint(most + 1),
    "legacy_gauss": lambda own: own.standard_normal(),
    "legacy_exponential": lambda own: -math.log(1.0 - own.random()),
    "legacy_gamma": lambda own, shape: own.standard_gamma(shape),
    "python_gauss": lambda own: own.gauss(0.0, 1.0),
    "python_bits": lambda own, count: own.getrandbits(count),
    "python_below": lambda own, count: own.randrange(count),
}
"""What the draws mean that are not NumPy's C functions on a bit generator."""

_IN_BOTH = """beta binomial chisquare choice dirichlet exponential f gamma geometric gumbel hypergeometric laplace
    logistic lognormal logseries multinomial multivariate_normal negative_binomial noncentral_chisquare noncentral_f
    normal pareto poisson power rayleigh standard_cauchy standard_gamma standard_t triangular uniform vonmises wald
    weibull zipf"""
METHODS = {
    "Generator": (*_IN_BOTH.split(), "integers", "permuted"),
    "RandomState": (*_IN_BOTH.split(), "randint", "seed"),
    "Random": (
        "seed",
        "betavariate",
        "gammavariate",
        "triangular",
        "vonmisesvariate",
        "paretovariate",
        "weibullvariate",
    ),
}
"""The kinds of generators, NumPy's and Python's, each with the methods that may be called through Python."""
MAKERS = {"default_rng": "numpy.random", "RandomState": "numpy.random", "Random": "random"}
"""The functions that make a generator, each with its module."""

SCRATCH_BYTES = 256


def callee_problem(callee: Callee) -> str | None:
    """Says why a call cannot be made, if it cannot."""
    function = callee.function
    owner, _, name = function.rpartition(".")
    if function == "print" and not callee.generator:
        return None
    is_random = function in DRAWS or function in MAKERS or name in METHODS.get(owner, ())
    if not (is_random or function in _SORTING or function in UFUNCS):
        return "it is not one of the functions that a kernel can call"
    if is_random != bool(callee.generator):
        return "it needs a generator" if is_random else "it takes no generator"
    if function in DRAWS:
        *given, result = (np.dtype(code) for code in DRAWS[function] if code != "P")
        expected = (*(("read", dtype, 0, "") for dtype in given), ("write", result, 0, ""))
    elif function in UFUNCS:
        ufunc = ufunc_of(callee)
        if not _loops(callee):
            return f"its operands must have one of the types {', '.join(ufunc.types)}"
        roles = ["update" if name == "qr_r_raw" else "read"] * ufunc.nin + ["write"] * ufunc.nout
        ranks = [part.count(",") + bool(part) for part in ufunc.signature[1:-1].replace("->", ",").split("),(")]
        if callee.formals[0].rank > ranks[0]:  # a row of items, which may share the numbers that they read
            ranks = [rank + (rank > 0 or role != "read") for rank, role in zip(ranks, roles, strict=True)]
        expected = tuple((r, own.dtype, n, "") for r, own, n in zip(roles, callee.formals, ranks, strict=True))
    else:
        return None
    wanted = ", ".join(f"{role} {rank}-D {dtype}" for role, dtype, rank, _ in expected)
    return None if callee.formals == expected and not callee.options else f"it must {wanted}"


def route_of(callee: Callee) -> Route:
    """Returns the quickest way into a function."""
    if callee.function in DRAWS:
        return Route.DRAW
    if callee.function in UFUNCS:
        return Route.UFUNC
    route = _SORTING_ROUTES.get((callee.function, *(each.role for each in callee.formals)))
    if route is None or callee.options not in ((), (("kind", "stable"),)):
        return Route.PYTHON
    keys, *order = callee.formals
    is_plain = keys.dtype.kind in "biufc" and all(each.dtype == np.intp for each in order)
    return route if is_plain and all(each.rank == 1 for each in callee.formals) else Route.PYTHON


def is_concurrent(callee: Callee) -> bool:
    """Tells whether several threads may make a call at once."""
    return route_of(callee) not in (Route.PYTHON, Route.DRAW)


def ufunc_of(callee: Callee) -> Any:
    """Returns the ufunc that a call names."""
    module, _, name = callee.function.partition(".")
    return getattr(import_module(_UFUNC_MODULES[module]), name)


def _loops(callee: Callee) -> list[int]:
    types = "".join(each.dtype.char for each in callee.formals)
    return [n for n, own in enumerate(ufunc_of(callee).types) if own.replace("->", "") == types]


def loop_of(callee: Callee) -> int:
    """Returns which of that ufunc's loops takes the operands' types."""
    return _loops(callee)[0]


@cache
def numpy_distribution(name: str) -> Any:
    """Returns one of the `DRAWS` that NumPy exports, as a function of `ctypes`."""
    *given, result = (ctypes.c_void_p if code == "P" else np.ctypeslib.as_ctypes_type(code) for code in DRAWS[name])
    library = ctypes.CDLL(import_module("numpy.random._generator").__file__)
    return ctypes.CFUNCTYPE(result, ctypes.c_void_p, *given)((name, library))


def in_python(callee: Callee) -> Callable[..., Any]:
    """Returns the meaning of a call: a function of its generator, or None, and of its operands.

    An operand that is read and has no axes is a Python number. Only a call that makes a generator returns anything.
    """
    if callee.function in UFUNCS:
        return partial(_run_ufunc, callee)
    function = _function(callee)
    formals = list(enumerate(callee.formals))
    positional = [n for n, each in formals if each.role != "write" and not each.keyword]
    named = [(each.keyword, n) for n, each in formals if each.role != "write" and each.keyword]
    results = [n for n, each in formals if each.role == "write"]

    def run(generator: Any, *operands: Any) -> Any:
        keywords = dict(callee.options)
        for keyword, n in named:
            keywords[keyword] = operands[n]
        value = function(generator, *[operands[n] for n in positional], **keywords)
        for n in results:
            operands[n][...] = value
        return value if callee.function in MAKERS else None

    return run


def _function(callee: Callee) -> Callable[..., Any]:
    """Returns the function that a call names, with a generator as a further, first parameter."""
    owner, _, name = callee.function.rpartition(".")
    if name == "print":
        return _print
    if name in DRAWS:
        return partial(_draw, name)
    if owner in METHODS:
        return lambda generator, *args, **keywords: getattr(generator, name)(*args, **keywords)
    plain = _SORTING.get(name) or getattr(import_module(MAKERS[name]), name)
    return lambda _, *args, **keywords: plain(*args, **keywords)


def formatted(value: object, form: str) -> str:
    """Returns the text of an f-string's field, whose `form` is a conversion such as `!r`, a format, or both."""
    conversion, _, spec = form.partition(":")
    return format({"!s": str, "!r": repr, "!a": ascii}[conversion](value) if conversion else value, spec)


def _print(
    _: object, __: object, *values: Any, texts: Sequence[str], forms: Sequence[str], types: Sequence[str]
) -> None:
    """Prints values between some texts. One that has a type is NumPy's number of that type."""
    typed = (np.dtype(name).type(value) if name else value for value, name in zip(values, types, strict=True))
    fields = map(formatted, typed, forms)
    print(texts[0], *(field + text for field, text in zip(fields, texts[1:], strict=True)), sep="", end="")


def _run_ufunc(callee: Callee, _: None, *operands: Any) -> None:
    ufunc = ufunc_of(callee)
    try:
        with np.errstate(all="ignore", invalid="raise" if UFUNCS[callee.function].problem else "ignore"):
            ufunc(*operands, signature=ufunc.types[loop_of(callee)])
    except FloatingPointError:
        raise callee.failure.exception() from None


def _draw(name: str, generator: Any, *args: Any) -> Any:
    if name in _MEANINGS:
        return _MEANINGS[name](generator, *args)
    scratch = [ctypes.create_string_buffer(SCRATCH_BYTES)] if "P" in DRAWS[name] else []
    return numpy_distribution(name)(generator._bit_generator.ctypes.bit_generator, *args, *scratch)
