"""The methods of NumPy's and Python's generators of random numbers, as kernels that give the same streams.

Where its parameters are plainly valid, a method draws each number by a C function. Anything else goes to the method
itself, through Python, which also raises its errors.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from tilewright.arrays.shapes import broadcast_shape
from tilewright.frontend.numpy.calls import emit_call, refuse
from tilewright.frontend.python.arrays import as_array, is_row_major
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import convert
from tilewright.frontend.python.registry import GENERATOR_METHODS, for_kernels
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import RandomGenerator, Scalar, Value, is_number, number
from tilewright.ir.callees import DRAWS, MAKERS, METHODS
from tilewright.ir.expr import Load

_MAX_RATE = 1e18
"""NumPy's Poisson distribution takes a little more."""


@for_kernels
def _draw(builder: Builder, own: RandomGenerator, function: str, *parameters: Value) -> Scalar:
    """Draws a number by one of the `DRAWS`."""
    *types, dtype = (np.dtype(code) for code in DRAWS[function] if code != "P")
    given = (Scalar(convert(builder, *pair), False) for pair in zip(parameters, types, strict=True))
    result = Scalar(Load(builder.allocate("drawn", dtype), ()), dtype.itemsize == 8)
    emit_call(builder, function, [*(("read", each, "") for each in given), ("write", result, "")], {}, own.name)
    return result


@for_kernels
def _ask(builder: Builder, own: RandomGenerator, method: str, result: Value, *given: Value, **keywords: Value) -> Value:
    """Calls a method through Python, and returns the array that has received its result, if there is one."""
    writes = [] if result is None else [result]
    operands: Any = [*(("read", each, "") for each in given), *(("write", each, "") for each in writes)]
    emit_call(builder, f"{own.kind}.{method}", operands, keywords, own.name)
    return result


@for_kernels
def _common_shape(builder: Builder, values: Value) -> Value:
    """Returns the shape to which some parameters broadcast."""
    return tuple(
        map(number, broadcast_shape(*(as_array(builder, each).shape for each in values if not is_number(each))))
    )


def _asked(own: Any, method: str, parameters: Any, size: Any, dtype: Any) -> Any:
    """Draws through Python, with a result of any shape."""
    result = np.empty(_common_shape(parameters) if size is None else size, dtype)
    _ask(own, method, result, *parameters, size=size)
    return result if size is not None or result.ndim else result.item()


def _sample(own: Any, method: str, draw: Any, is_valid: Any, parameters: Any, size: Any, dtype: Any) -> Any:
    if draw is None or len(_common_shape(parameters)):
        return _asked(own, method, parameters, size, dtype)
    if size is None:
        return draw(own, parameters) if is_valid(*parameters) else _asked(own, method, parameters, None, dtype)
    result = np.empty(size, dtype)
    if is_valid(*parameters):
        for at in np.ndindex(result.shape):
            result[at] = draw(own, parameters)
    else:
        _ask(own, method, result, *parameters, size=size)
    return result


def _by(function: str) -> Callable[..., Any]:
    def draw(own: Any, parameters: Any) -> Any:
        return _draw(own, function, *parameters)

    return draw


def _positive(a: Any = 1, b: Any = 1) -> Any:
    return a > 0 and b > 0


def _scaled(_: Any, scale: Any) -> Any:
    return not np.signbit(float(scale))


_DISTRIBUTIONS: dict[str, tuple[str, Any]] = {
    "standard_cauchy": ("", _positive),
    **dict.fromkeys(("normal", "laplace", "gumbel", "logistic"), ("loc=0.0 scale=1.0", _scaled)),
    **dict.fromkeys(("exponential", "rayleigh"), ("scale=1.0", _positive)),
    **dict.fromkeys(("chisquare", "standard_t"), ("df", _positive)),
    **dict.fromkeys(("pareto", "weibull", "power"), ("a", _positive)),
    "lognormal": ("mean=0.0 sigma=1.0", _scaled),
    "vonmises": ("mu kappa", _scaled),
    "standard_gamma": ("shape", _positive),
    "gamma": ("shape scale=1.0", _positive),
    "beta": ("a b", _positive),
    "f": ("dfnum dfden", _positive),
    "wald": ("mean scale", _positive),
    "uniform": ("low=0.0 high=1.0", lambda low, high: 0 < float(high) - float(low) < np.inf),
    "triangular": ("left mode right", lambda a, b, c: float(a) <= float(b) <= float(c) and float(a) < float(c)),
    "poisson": ("lam=1.0", lambda rate: _scaled(0, rate) and rate < _MAX_RATE),
    "binomial": ("n p", lambda n, p: n >= 0 and 0 <= p <= 1),
    "geometric": ("p", lambda p: 0 < p <= 1),
    "logseries": ("p", lambda p: 0 < p < 1),
    "zipf": ("a", lambda a: a > 1),
    "negative_binomial": ("n p", None),
    "hypergeometric": ("ngood nbad nsample", None),
    "noncentral_chisquare": ("df nonc", None),
    "noncentral_f": ("dfnum dfden nonc", None),
}
"""The parameters of each distribution, and a test of those for which its C function may be called, if it has one."""
_DISCRETE = "poisson", "binomial", "geometric", "logseries", "zipf", "negative_binomial", "hypergeometric"

_IN_BOTH: dict[str, Any] = {
    "uniform": lambda own, p: _draw(own, "random_uniform", p[0], float(p[1]) - float(p[0])),
    "binomial": lambda own, p: _draw(own, "random_binomial", p[1], p[0]),
    **{name: _by(f"random_{name}") for name in ("laplace", "gumbel", "logistic", "triangular", "poisson")},
}
_NEW: dict[str, Any] = {"normal": lambda own, p: float(p[0]) + float(p[1]) * _draw(own, "random_standard_normal")}
_LEGACY: dict[str, Any] = {
    "normal": lambda own, p: float(p[0]) + float(p[1]) * _draw(own, "legacy_gauss"),
    "lognormal": lambda own, p: math.exp(float(p[0]) + float(p[1]) * _draw(own, "legacy_gauss")),
    "exponential": lambda own, p: float(p[0]) * _draw(own, "legacy_exponential"),
    "standard_gamma": _by("legacy_gamma"),
    "gamma": lambda own, p: float(p[1]) * _draw(own, "legacy_gamma", p[0]),
    "chisquare": lambda own, p: 2.0 * _draw(own, "legacy_gamma", float(p[0]) / 2.0),
    "beta": lambda own, p: _share(_draw(own, "legacy_gamma", p[0]), _draw(own, "legacy_gamma", p[1])),
}
"""How a `RandomState` draws, which is not as a `Generator` does."""
_LEGACY_TESTS = {
    "beta": lambda a, b: _positive(a, b) and (a > 1 or b > 1),
    "binomial": lambda n, p: n > 0 and 0 < p < 1 and min(float(p), 1.0 - float(p)) * int(n) <= 30,
}


def _share(part: Any, rest: Any) -> Any:
    return part / (part + rest)


def _distribution(method: str, _: Builder, own: RandomGenerator, /, *args: Value, **keywords: Value) -> Value:
    spelled, is_valid = _DISTRIBUTIONS[method]
    formals = [each.partition("=") for each in spelled.split()]
    names = [*(name for name, _, _ in formals), "size"]
    given = dict(zip(names, args, strict=False))
    values = {"size": None} | {name: float(default) for name, _, default in formals if default} | given | keywords
    if len(args) > len(names) or given.keys() & keywords.keys() or values.keys() != set(names):
        raise Refusal(f"in a kernel, {method} takes {', '.join(names)}")
    draw = (_IN_BOTH | _NEW).get(method, is_valid and _by(f"random_{method}"))
    if own.kind == "RandomState":
        draw, is_valid = (_IN_BOTH | _LEGACY).get(method), _LEGACY_TESTS.get(method, is_valid)
    parameters = tuple(values[name] for name in names[:-1])
    dtype = np.int64 if method in _DISCRETE else np.float64
    return partial(_sample, own, method, draw, is_valid, parameters, values["size"], dtype)


def _standard(function: str) -> Callable[..., Any]:
    """Returns a method without parameters. That of a `Generator` also takes a type, and an array to fill."""

    def sample(own: Any, size: Any = None, dtype: Any = np.float64, *, out: Any = None) -> Any:
        if np.dtype(dtype) not in (np.float32, np.float64) or (out is not None and out.dtype != dtype):
            refuse("the dtype of these draws must be float32 or float64, and that of the array that they fill")
        name = function if np.dtype(dtype) == np.float64 else f"{function}_f"
        if size is None and out is None:
            return float(_draw(own, name))
        result = np.empty(size, dtype) if out is None else _row_major(out)
        for at in np.ndindex(result.shape):
            result[at] = _draw(own, name)
        return result

    return sample


@for_kernels
def _row_major(builder: Builder, out: Value) -> Value:
    """Refuses an array that NumPy might fill in another order."""
    if not is_row_major(builder, out):
        raise Refusal("in a kernel, only a row-major array can be filled with draws", "Assign the draws to it.")
    return out


def _with_extents(sample: Any, _: Builder, own: RandomGenerator, /, *extents: Value) -> Value:
    return partial(sample, own, extents or None)


@for_kernels
def _kind(_: Builder, own: RandomGenerator) -> str:
    return own.kind


def _below(own: Any, count: Any) -> Any:
    """Draws an integer from 0 to below a count, each kind of generator in its way."""
    if _kind(own) == "Generator":
        return _draw(own, "random_bounded_uint64", 0, count - 1, 0, False)
    return _draw(own, "python_below", count) if _kind(own) == "Random" else _draw(own, "masked_interval", count - 1)


def _integers(method: str, own: Any, low: Any, high: Any, size: Any, dtype: Any, endpoint: Any) -> Any:
    bounds = (0, low) if high is None else (low, high)
    result = np.empty(_common_shape(bounds) if size is None else size, dtype)
    if len(_common_shape(bounds)) or result.dtype not in (np.int32, np.uint32, np.int64):
        is_plain: Any = False
    else:
        first = np.int64(int(bounds[0]))
        count = np.int64(int(bounds[1])) - first + np.int64(bool(endpoint))
        is_plain = np.iinfo(dtype).min <= first <= bounds[1] <= np.iinfo(dtype).max and count > 0
        if is_plain and size is None:
            result[()] = (first + _below(own, count)).astype(dtype)
        elif is_plain:
            for at in np.ndindex(result.shape):
                result[at] = (first + _below(own, count)).astype(dtype)
    if not is_plain:
        _ask(own, method, result, *bounds, size=size, dtype=result.dtype, endpoint=True if endpoint else None)
    return result if size is not None or result.ndim else result.item() if dtype in (int, bool) else result[()]


def integers(
    own: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = np.int64, endpoint: Any = False
) -> Any:
    """Stands in for a `Generator`'s `integers`."""
    return _integers("integers", own, low, high, size, dtype, endpoint)


def randint(own: Any, low: Any, high: Any = None, size: Any = None, dtype: Any = int) -> Any:
    """Stands in for `np.random.randint`."""
    return _integers("randint", own, low, high, size, dtype, False)


def shuffle(own: Any, x: Any, axis: Any = 0) -> None:
    """Stands in for the `shuffle` of any generator."""
    items = x if axis == 0 else np.swapaxes(x, 0, axis)
    for last in range(len(items) - 1, 0, -1):
        other = _draw(own, "python_below", last + 1) if _kind(own) == "Random" else _draw(own, "masked_interval", last)
        if np.ndim(items) == 1:
            items[last], items[other] = items[other], items[last]
        elif _kind(own) == "Random":
            refuse("random.shuffle would repeat the rows of an array", "Use np.random.shuffle.")
        else:
            items[last], items[other] = items[other].copy(), items[last].copy()


def permutation(own: Any, x: Any, axis: Any = 0) -> Any:
    """Stands in for `permutation`."""
    result = np.array(x) if np.ndim(x) else np.arange(x)
    shuffle(own, result, axis)
    return result


def choice(own: Any, a: Any, size: Any = None, replace: Any = True, p: Any = None) -> Any:
    """Stands in for NumPy's `choice`."""
    if _kind(own) == "RandomState" and np.ndim(a) > 1:
        raise ValueError("a must be 1-dimensional")
    count = len(np.asarray(a)) if np.ndim(a) else a
    places = np.empty(() if size is None else size, np.int64)
    if p is None and replace and count > 0:
        for at in np.ndindex(places.shape):
            places[at] = _below(own, count)
    elif p is None and _kind(own) == "RandomState" and 0 < places.size <= count:
        places[...] = permutation(own, count)[: places.size].reshape(places.shape)
    else:
        _ask(own, "choice", places, count, size=size, replace=replace, p=p)
    picked = places.item() if size is None else places
    if not np.ndim(a):
        return picked
    return np.asarray(a)[picked].copy() if size is None and np.ndim(a) > 1 else np.asarray(a)[picked]


def _of_vectors(method: str, dtype: Any) -> Callable[..., Any]:
    """Returns a method that draws vectors as long as its last parameter."""

    def sample(own: Any, parameters: Any, size: Any) -> Any:
        stack = () if size is None else np.empty(size).shape
        return _ask(own, method, np.empty((*stack, len(parameters[-1])), dtype), *parameters, size=size)

    return sample


def permuted(own: Any, x: Any, *, axis: Any = None) -> Any:
    """Stands in for a `Generator`'s `permuted`."""
    return _ask(own, "permuted", np.empty_like(x), x, axis=axis)


def seed(own: Any, seed: Any = None) -> None:
    """Stands in for `seed`."""
    _ask(own, "seed", None, *(() if seed is None else (seed,)))


def _make(function: str, builder: Builder, _: RandomGenerator, /, seed: Value = None) -> RandomGenerator:
    if isinstance(seed, RandomGenerator) and (function, seed.kind) == ("default_rng", "Generator"):
        return seed
    made = RandomGenerator(builder.name("generator"), "Generator" if function == "default_rng" else function)
    emit_call(builder, function, [] if seed is None else [("read", seed, "")], {}, made.name)
    return made


# Python's own


def randrange(own: Any, start: Any, stop: Any = None, step: Any = 1) -> Any:
    """Stands in for `random.randrange`."""
    if np.result_type(*[np.asarray(each).dtype for each in (start, 0 if stop is None else stop, step)]).kind == "f":
        refuse("the bounds and the step of random.randrange must be integers")
    first, distance = (0, int(start)) if stop is None else (int(start), int(stop) - int(start))
    count = -(-distance // int(step)) if step else 0
    if count <= 0:
        raise ValueError("empty range for randrange()")
    return first + int(step) * _below(own, count)


def _item(own: Any, seq: Any) -> Any:
    if not len(seq):
        raise IndexError("Cannot choose from an empty sequence")
    return seq[_below(own, len(seq))]


def getrandbits(own: Any, k: Any) -> Any:
    """Stands in for `random.getrandbits`."""
    if not 0 <= k < 64:
        raise ValueError("in a kernel, random.getrandbits gives from 0 to 63 bits")
    return _draw(own, "python_bits", k)


def normalvariate(own: Any, mu: Any = 0.0, sigma: Any = 1.0) -> Any:
    """Stands in for `random.normalvariate`, which uses the ratio of uniform numbers."""
    while True:
        u, v = _draw(own, "random_standard_uniform"), 1.0 - _draw(own, "random_standard_uniform")
        z = 4 * math.exp(-0.5) / math.sqrt(2.0) * (u - 0.5) / v
        if z * z / 4.0 <= -math.log(v):
            return mu + z * sigma


def _variate(method: str, _: Builder, own: RandomGenerator, /, *args: Value) -> Value:
    return partial(_asked, own, method, args, None, np.float64)


def _inlined(function: Any, _: Builder, /, *args: Value, **keywords: Value) -> Value:
    return partial(function, *args, **keywords)


_uniform = _standard("random_standard_uniform")
_gauss = _standard("legacy_gauss")
_dirichlet, _multinomial = _of_vectors("dirichlet", np.float64), _of_vectors("multinomial", np.int64)
_multivariate = _of_vectors("multivariate_normal", np.float64)
_NUMPYS: dict[str, Any] = {
    "random": _uniform,
    "shuffle": shuffle,
    "permutation": permutation,
    "choice": choice,
    "dirichlet": lambda own, alpha, size=None: _dirichlet(own, (alpha,), size),
    "multinomial": lambda own, n, pvals, size=None: _multinomial(own, (int(n), pvals), size),
    "multivariate_normal": lambda own, mean, cov, size=None: _multivariate(own, (mean, cov), size),
}
_KERNELS: dict[str, dict[str, Any]] = {
    "Generator": {
        **_NUMPYS,
        "standard_normal": _standard("random_standard_normal"),
        "standard_exponential": _standard("random_standard_exponential"),
        "integers": integers,
        "permuted": permuted,
    },
    "RandomState": {
        **_NUMPYS,
        **dict.fromkeys(("random_sample", "ranf", "sample"), _uniform),
        "standard_normal": _gauss,
        "standard_exponential": _standard("legacy_exponential"),
        "randint": randint,
        "seed": seed,
    },
    "Random": {
        "random": _uniform,
        "uniform": lambda own, a, b: a + (b - a) * _uniform(own),
        "gauss": lambda own, mu=0.0, sigma=1.0: mu + _draw(own, "python_gauss") * sigma,
        "normalvariate": normalvariate,
        "lognormvariate": lambda own, mu, sigma: math.exp(normalvariate(own, mu, sigma)),
        "expovariate": lambda own, lambd=1.0: _draw(own, "legacy_exponential") / lambd,
        "randrange": randrange,
        "randint": lambda own, a, b: randrange(own, a, b + 1),
        "getrandbits": getrandbits,
        "choice": _item,
        "shuffle": shuffle,
        "seed": seed,
    },
}

GENERATOR_METHODS.update(
    Generator={name: partial(_distribution, name) for name in _DISTRIBUTIONS},
    RandomState={name: partial(_distribution, name) for name in _DISTRIBUTIONS},
    Random={name: partial(_variate, name) for name in METHODS["Random"]},
    maker={name: partial(_make, name) for name in MAKERS},
)
GENERATOR_METHODS["RandomState"].update(rand=partial(_with_extents, _uniform), randn=partial(_with_extents, _gauss))
for _name, _own in _KERNELS.items():
    GENERATOR_METHODS[_name].update({name: partial(_inlined, function) for name, function in _own.items()})
