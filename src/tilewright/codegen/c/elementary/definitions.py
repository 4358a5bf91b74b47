"""Defines the C helpers for the math functions, on vectors and on single numbers.

A helper takes several vectors and does each step for all of them before the next, which hides the steps' latency.
"""

from collections.abc import Callable
from functools import partial

from tilewright.codegen.c.elementary import circular, exponentials, logarithms, remainders, special
from tilewright.codegen.c.elementary.steps import Steps, Vector
from tilewright.codegen.c.instructions import Instructions
from tilewright.codegen.c.names import c_type, short_name
from tilewright.codegen.c.prelude import INLINE, OUT_OF_LINE, Prelude
from tilewright.ir.dtypes import DType, is_float
from tilewright.ir.expr import Op
from tilewright.ir.node import find
from tilewright.ir.operators import OPERATORS
from tilewright.ir.program import Program
from tilewright.lower.vectorize.nodes import shape_of

FUNCTIONS: dict[str, Callable[..., Vector]] = {
    **{name: getattr(exponentials, name) for name in ("exp", "exp2", "expm1", "sigmoid", "tanh")},
    "sinh": partial(exponentials.hyperbolic, True),
    "cosh": partial(exponentials.hyperbolic, False),
    **{name: getattr(logarithms, name) for name in ("log", "log1p", "arcsinh", "arccosh", "arctanh", "cbrt")},
    "log2": partial(logarithms.log_to_base, exponentials.LOG_2),
    "log10": partial(logarithms.log_to_base, logarithms.LOG_10),
    "pow": logarithms.power,
    **{name: partial(circular.circular, name) for name in ("sin", "cos", "tan")},
    **{name: getattr(circular, name) for name in ("arcsin", "arccos", "arctan", "arctan2", "hypot")},
    **{name: partial(remainders.division, name) for name in ("fmod", "mod", "floordiv")},
    **{name: getattr(special, name) for name in ("erf", "erfc", "gamma", "lgamma")},
}

_FASTER_ALONE = ("expm1", "log1p", "sinh", "tanh", "arctanh", "tan", "arctan2", "gamma", "fmod", "mod", "floordiv")
"""The functions that clearly beat the C library's even on one number, if the processor has a fused multiply-add."""

_MAX_INLINED = 192
"""Copies of one function in a kernel, each of which takes the C compiler some milliseconds. Further uses call it."""


def elementary(vectors: Instructions, name: str, dtype: DType, count: int) -> str:
    """Returns a helper for `count` vectors. It takes a pointer to the result and the operands of each."""
    operands = "xy"[: OPERATORS[name].arity]

    def body() -> str:
        steps = Steps(vectors, dtype)
        result = FUNCTIONS[name](steps, *(Vector(steps, dtype, f"{x}_@") for x in operands))
        lines = [*steps.lines, f"*result_@ = {result.text};"]
        return "\n  ".join(line.replace("@", str(n)) for line in lines for n in range(count))

    parameters = ", ".join(f"V *result_{n}, {', '.join(f'V {x}_{n}' for x in operands)}" for n in range(count))
    vectors.prelude.calls[name] += count
    if vectors.prelude.calls[name] > _MAX_INLINED:
        return vectors.function(f"{name}{count}_called", dtype, f"void ({parameters})", body, OUT_OF_LINE)
    return vectors.function(f"{name}{count}", dtype, f"void ({parameters})", body, INLINE)


def _scalar_form(prelude: Prelude, name: str, dtype: DType) -> str:
    vectors = Instructions(prelude, 16 // dtype.itemsize)
    kind = c_type(dtype)
    function = f"tw_{name}_{short_name(dtype)}_scalar"
    operands = "xy"[: OPERATORS[name].arity]
    parameters = ", ".join(f"{kind} {x}" for x in operands)
    arguments = ", ".join(vectors.splat(dtype, x) for x in operands)
    text = f"""static __attribute__((const, noinline)) {kind} {function}({parameters}) {{
  {vectors.type(dtype)} result;
  {elementary(vectors, name, dtype, 1)}(&result, {arguments});
  return result[0];
}}"""
    return prelude.define(function, lambda: text)


def scalar_forms(prelude: Prelude, program: Program) -> dict[tuple[str, DType], Callable[[], str]]:
    """Returns a way to define each function on one number, unless that is left to the C library.

    It is not if the function is also used on vectors, since a value that is computed twice must have the same bits.
    """
    calls = (op for op in find(Op, program) if op.name in FUNCTIONS and is_float(op.dtype))
    faster = _FASTER_ALONE if prelude.target.has_fma and not program.strict else ()
    own = {(op.name, op.dtype) for op in calls if shape_of(op) or op.name in faster}
    return {key: partial(_scalar_form, prelude, *key) for key in own}
