"""Numba's signatures, such as "i4(f8[:], f8)", which convert the numbers that a function takes and returns."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from tilewright.errors import Error
from tilewright.frontend.python.arithmetic import to_type
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.numba_names import is_numbas
from tilewright.frontend.python.values import Value, View, cases_of, is_number, like, type_of
from tilewright.frontend.python.variables import Bindings, snapshot
from tilewright.ir.dtypes import BOOL, DTYPES, FLOAT64, INT64, DType, is_float, is_integer, is_supported

_SPELLINGS = {"boolean": "bool", "byte": "uint8"}


@dataclass(frozen=True)
class Signature:
    """Holds the declared type of each number or array's elements, and None for anything else."""

    arguments: tuple[DType | None, ...]
    result: DType | None = None


def is_signature(value: object) -> bool:
    """Tells whether the first argument of a decorator declares types, and so is not the function."""
    return isinstance(value, str | list | tuple) or is_numbas(value, "Signature")


def parse_signatures(given: Any) -> tuple[Signature, ...]:
    """Reads a signature or a list of them, each as text, as an object of Numba's, or as a tuple of its types."""
    return tuple(map(_parsed, given if isinstance(given, list) else [given]))


def _parsed(given: Any) -> Signature:
    if isinstance(given, tuple):
        return Signature(tuple(map(_of_object, given)))
    if is_numbas(given, "Signature"):
        return Signature(tuple(map(_of_object, given.args)), _of_object(given.return_type))
    try:
        tree = ast.parse(given.strip(), mode="eval").body
    except (SyntaxError, AttributeError):
        raise Error(f"expected a signature such as 'float64(float64[:], int64)', but got {given!r}") from None
    if isinstance(tree, ast.Call):
        return Signature(tuple(map(_of_syntax, tree.args)), _of_syntax(tree.func))
    return Signature(tuple(map(_of_syntax, tree.elts if isinstance(tree, ast.Tuple) else [tree])))


def _of_object(kind: Any) -> DType | None:
    return _named(str(kind.dtype if is_numbas(kind, "Array") else kind))


def _of_syntax(node: ast.expr) -> DType | None:
    return _named(ast.unparse(node.value if isinstance(node, ast.Subscript) else node))


def _named(name: str) -> DType | None:
    try:
        dtype = np.dtype(_SPELLINGS.get(name, name))
    except (TypeError, ValueError, SyntaxError):
        return None
    return dtype if is_supported(dtype) else None


def signatures_of(function: Value) -> tuple[Signature, ...]:
    """Returns the signatures that a function's decorator was given."""
    if is_numbas(function, "Dispatcher") and not function._can_compile:
        return parse_signatures(function.nopython_signatures)
    return getattr(function, "__tilewright_signatures__", ())


def call_as_declared(
    builder: Builder, signatures: Sequence[Signature], bindings: Bindings, run: Callable[[Bindings], Value]
) -> Value:
    """Runs a function under the signature that fits its arguments best. If none fits, nothing is converted."""
    values = list(bindings.values())
    fitting = [each for each in signatures if _fits(each, values)]
    if not fitting:
        return run(bindings)
    chosen = min(fitting, key=lambda each: sorted(map(_loss, values, each.arguments), reverse=True))
    converted = (_converted(builder, *pair) for pair in zip(values, chosen.arguments, strict=True))
    result = run({name: snapshot(builder, name, value) for name, value in zip(bindings, converted, strict=True)})
    return _converted(builder, result, chosen.result)


def _fits(signature: Signature, values: Sequence[Value]) -> bool:
    pairs = zip(values, signature.arguments, strict=False)
    return len(values) == len(signature.arguments) and all(
        dtype is None or not isinstance(value, View) or value.dtype == dtype for value, dtype in pairs
    )


def _loss(value: Value, dtype: DType | None) -> int:
    """Ranks the conversion of a number: none at all, one that keeps every value, one within its kind, or any other."""
    if dtype is None or not is_number(value):
        return 0
    return sum(not np.can_cast(type_of(value).dtype, dtype, rule) for rule in ("no", "safe", "same_kind"))


def as_declared(builder: Builder, value: Value, kind: Value) -> Value:
    """Converts a number to a NumPy type, or a tuple to a tuple of types. Any other `kind` leaves a value alone."""
    if isinstance(kind, tuple) and isinstance(value, tuple) and len(kind) == len(value):
        return like(value, map(partial(as_declared, builder), value, kind))
    is_number_type = isinstance(kind, type) and issubclass(kind, np.generic) and is_supported(np.dtype(kind))
    return _converted(builder, value, np.dtype(kind) if is_number_type else None)


def _converted(builder: Builder, value: Value, dtype: DType | None) -> Value:
    """Converts a number of another type as C does. It becomes Python's, whose arithmetic is as wide as Numba's."""
    if dtype is None or not is_number(value) or all(type_of(case.value).dtype == dtype for case in cases_of(value)):
        return value
    if is_integer(dtype) and dtype != INT64 and all(type_of(case.value).python for case in cases_of(value)):
        value = to_type(builder, value, INT64, False)  # NumPy's integers wrap around, where Python's must fit
    value = to_type(builder, value, dtype, False)
    if dtype == DTYPES["uint64"]:
        return value
    return to_type(builder, value, FLOAT64 if is_float(dtype) else INT64 if is_integer(dtype) else BOOL, True)
