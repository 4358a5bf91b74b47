"""The functions that ask about a value's type or take constants, which are answered when compiling."""

from collections.abc import Callable
from enum import Enum
from functools import partial

import numpy as np

from tilewright.frontend.python import lists
from tilewright.frontend.python.arithmetic import logical_not
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import fold_call, truth
from tilewright.frontend.python.mixed_types import as_one_type, type_conditions
from tilewright.frontend.python.registry import ATTRIBUTES, FUNCTIONS, handles
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.tables import HashTable
from tilewright.frontend.python.values import (
    GrowingList,
    Iteration,
    Scalar,
    Value,
    View,
    cases_of,
    describe,
    is_known,
    is_mixed,
    is_number,
    number,
    type_of,
)
from tilewright.ir.arguments import PYTHON_TYPES
from tilewright.ir.expr import TRUE, conjunction, disjunction
from tilewright.ir.index import Expr


def _examples(builder: Builder, value: Value) -> list[tuple[Expr, object]]:
    """Returns an object of each class that a value may have, with the condition under which it has that."""
    if lists.is_list(builder, value) or isinstance(value, GrowingList):
        return [(TRUE, [])]
    if isinstance(value, HashTable):
        return [(TRUE, getattr({}, value.view)() if value.view else value.kind())]
    if isinstance(value, Scalar):
        types = [(case.condition, type_of(case.value)) for case in cases_of(value)]
        return [(test, (PYTHON_TYPES[own.dtype.name] if own.python else own.dtype.type)(0)) for test, own in types]
    if isinstance(value, View):
        return [(test, np.empty((0,) * value.rank, dtype)) for dtype, test in type_conditions(value).items()]
    if isinstance(value, Iteration) and value.reusable:
        return [(TRUE, range(0))]
    if not (is_known(value) or isinstance(value, tuple)):
        raise Refusal(f"cannot tell the class of {describe(value)}")
    return [(TRUE, value)]


def _test(function: Callable[..., bool], builder: Builder, value: Value, /, *others: Value) -> Value:
    others = tuple(map(_known, others))
    return number(disjunction(test for test, own in _examples(builder, value) if fold_call(function, own, *others)))


@handles(type)
def _type(builder: Builder, value: Value, /) -> type:
    kinds = {type(own) for _, own in _examples(builder, value)}
    if len(kinds) > 1:
        raise Refusal(f"this is {describe(value)}, so its type is not known", "Test it with isinstance.")
    return kinds.pop()


def is_identical(builder: Builder, first: Value, second: Value) -> Value:
    """Translates `first is second`, where one is an object that exists only once, such as True or a class."""
    for one, other in (first, second), (second, first):
        if isinstance(one, bool) and is_number(other):
            cases = (case for case in cases_of(other) if type_of(case.value) == type_of(one))
            tests = (
                conjunction([case.condition, truth(case.value if one else logical_not(case.value))]) for case in cases
            )
            return number(disjunction(tests))
        if isinstance(one, bool | type | Enum) or callable(one):
            return one is other
    raise Refusal(f"cannot tell whether {describe(first)} is {describe(second)}", "Compare them with ==.")


def _known(value: Value) -> Value:
    if not is_known(value):
        raise Refusal(f"this must be known when the kernel is compiled, but it is {describe(value)}")
    return value


def of_constants(function: Callable[..., Value], _: Builder, /, *args: Value) -> Value:
    """Calls a function now, and refuses arguments that are known only at run time."""
    if not all(map(is_known, args)):
        raise Refusal(f"the arguments of {function.__name__} must be known when the kernel is compiled")
    return fold_call(function, *args)


@handles(np.result_type)
def _result_type(builder: Builder, /, *operands: Value) -> Value:
    def sample(operand: Value) -> Value:
        operand = as_one_type(operand, "an operand of np.result_type") if is_mixed(operand) else operand
        if not isinstance(operand, View | Scalar):
            return operand
        is_python = isinstance(operand, Scalar) and operand.python
        return PYTHON_TYPES[operand.dtype.name](0) if is_python else ATTRIBUTES["dtype"](builder, operand)

    return of_constants(np.result_type, builder, *map(sample, operands))


_TESTS: list[Value] = [isinstance, hasattr, np.isscalar]
_FOLDED: list[Value] = [str, ord, chr, np.issubdtype, np.can_cast, np.promote_types]
FUNCTIONS.update({function: partial(_test, function) for function in _TESTS})
FUNCTIONS.update({function: partial(of_constants, function) for function in _FOLDED})
