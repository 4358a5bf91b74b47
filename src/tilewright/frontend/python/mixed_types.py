"""Numbers whose type depends on the path taken, such as `max(x, 0)`, which is Python's 0 or has the type of `x`.

Such a `Scalar` lists its *cases*, each with a condition and a value in its own type. Its `expr` is always the value of
the case that holds, converted to one *storage type*. An operation is translated once for each case, and once on the
storage type. The result on the storage type stands for all cases in which it provably gives the same number, which is
usually all of them. Only the other cases test their conditions at run time.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import reduce
from itertools import compress, islice, product
from typing import NamedTuple

import numpy as np

from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.exactness import Exactness, nearest
from tilewright.frontend.python.single_precision import in_float32
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    Case,
    Scalar,
    Type,
    Value,
    Variant,
    View,
    cases_of,
    common_type,
    is_known,
    is_mixed,
    is_narrow,
    is_number,
    number,
    scalar,
    type_of,
)
from tilewright.ir.dtypes import (
    FLOAT32,
    FLOAT64,
    INT64,
    DType,
    is_complex,
    is_float,
    is_integer,
    is_storage_only,
    limits,
    part_type,
)
from tilewright.ir.expr import (
    FALSE,
    TRUE,
    can_fail,
    cast_to,
    conjunction,
    conjuncts,
    const,
    disjunction,
    is_affine,
    negation,
    select,
)
from tilewright.ir.index import Expr, Index
from tilewright.ir.node import walk

_MAX_CONSTANTS = 12
"""How many constants of one type are told apart among the cases of a number."""

_LARGE = 64
"""An expression of a case with more nodes than this gets a temporary, since each further operation would repeat it."""


class Outcome(NamedTuple):
    """Pairs a possible value of a number with the condition under which it has that value."""

    condition: Expr
    value: Value
    """A number, which may have cases of its own."""


def without_cases(value: Value) -> Value:
    """Returns a number as a plain value of its storage type."""
    return Scalar(value.expr, value.python) if is_mixed(value) else value


def storage_for(builder: Builder, values: Sequence[Value]) -> Type:
    """Returns a storage type for a number that may be any of these values."""
    cases = [case.value for value in values for case in cases_of(value)]
    if len(types := set(map(type_of, cases))) == 1:
        return types.pop()
    return reduce(lambda storage, value: widened(builder, storage, value), cases, common_type(values))


def widened(builder: Builder, storage: Type, value: Value) -> Type:
    """Widens an integer storage type until it also holds the integer `value`, if any type does."""
    if not is_integer(storage.dtype) or is_float(part_type(type_of(value).dtype)):
        return storage
    if not is_known(value) and value.python and not Exactness(builder).holds(storage.dtype, value):
        builder.narrow(value.expr, storage.dtype)
    bounds = (int(value),) if is_known(value) else builder.interval(value.expr)
    for dtype in storage.dtype, *map(np.dtype, (np.int16, np.int32, np.int64)):
        room = np.iinfo(dtype)
        if np.can_cast(storage.dtype, dtype) and all(room.min <= bound <= room.max for bound in bounds):
            return Type(dtype, storage.python)
    return storage


def to_storage(builder: Builder, value: Value, dtype: DType) -> Expr:
    """Converts a number to a storage type. Nothing is checked, since a case that does not fit keeps its own value."""
    if is_mixed(value):
        if value.dtype == dtype:
            return scalar(value).expr
        return convert_by_cases(builder, lambda each: to_storage(builder, each, dtype), value)
    if is_known(value) and is_number(value):
        return const(nearest(value, dtype), dtype)
    expr, python = scalar(value).expr, scalar(value).python
    if python and (expr.dtype, dtype) == (FLOAT64, FLOAT32):
        return in_float32(builder, expr)
    if is_complex(expr.dtype) and not is_complex(dtype):
        expr = cast_to(part_type(expr.dtype), expr)
    if is_storage_only(expr.dtype) and dtype != expr.dtype:
        expr = cast_to(FLOAT32, expr)
    if python and is_integer(expr.dtype) and is_float(dtype) and max(map(abs, builder.interval(expr))) > 1 << 53:
        expr = cast_to(FLOAT64, expr)  # NumPy rounds a Python integer twice
    return cast_to(dtype, expr)


def from_storage(stored: Scalar, own: Type) -> Scalar:
    """Converts a stored number back to the type of a case that the storage type holds exactly."""
    expr = stored.expr
    if is_complex(expr.dtype) and not is_float(part_type(own.dtype)):
        expr = cast_to(part_type(expr.dtype), expr)
    return Scalar(cast_to(own.dtype, expr), own.python)


def one_of(builder: Builder, stored: Scalar, outcomes: Iterable[Outcome]) -> Value:
    """Returns the number that is one of the outcomes, of which exactly one holds.

    `stored` is that number in the storage type.
    """
    cases = [
        Case(condition, case.value, is_stored_exactly(builder, case, outcome.value, stored.dtype))
        for outcome in outcomes
        for case in cases_of(outcome.value)
        if (condition := conjunction([outcome.condition, case.condition])) != FALSE
    ]
    if len(types := {type_of(case.value) for case in cases}) == 1:
        own = types.pop()
        if own.dtype == stored.dtype:
            for case in cases:
                scalar(case.value)  # which refuses an integer of over 64 bits
            return number(stored.expr, own.python)
    groups: dict[Variant, list[Case]] = {}
    for case in cases:
        groups.setdefault(Variant.of(case.value).among(groups, _MAX_CONSTANTS), []).append(case)
    merged = [_merged(builder, stored, variant, group) for variant, group in groups.items()]
    return with_cases(stored, merged)


def with_cases(stored: Scalar, cases: Sequence[Case]) -> Scalar:
    """Attaches cases to a stored number.

    The case that is most like the storage type comes last, and holds where no other does.
    """
    *others, last = sorted(cases, key=lambda case: (not is_known(case.value), type_of(case.value) == stored.type))
    if not others and not is_known(last.value) and last.value.type == stored.type:
        return Scalar(stored.expr, stored.python)
    rest = negation(disjunction(case.condition for case in others))
    return Scalar(stored.expr, stored.python, (*others, Case(rest, last.value, last.is_exact)))


def is_stored_exactly(builder: Builder, case: Case, owner: Value, dtype: DType) -> bool:
    """Tells whether a storage type holds a case of the number `owner` exactly."""
    stays = is_mixed(owner) and owner.dtype == dtype and case.is_exact
    return stays or Exactness(builder).holds(dtype, case.value)


def _merged(builder: Builder, stored: Scalar, variant: Variant, group: Sequence[Case]) -> Case:
    """Merges cases of the same variant into one."""
    condition = _spilled_if_large(builder, disjunction(case.condition for case in group))
    is_exact = all(case.is_exact for case in group)
    if variant.is_constant or (len(group) == 1 and is_known(group[0].value)):
        return Case(condition, group[0].value, is_exact)
    if is_exact and (len(group) > 1 or _is_large(group[0].value.expr)):
        return Case(condition, from_storage(stored, variant.type), True)
    value = _selected([(case.condition, scalar(case.value).expr) for case in group])
    return Case(condition, Scalar(_spilled_if_large(builder, value, condition), variant.type.python), is_exact)


def _is_large(expr: Expr) -> bool:
    return next(islice(walk(expr), _LARGE, None), None) is not None


def _spilled_if_large(builder: Builder, expr: Expr, condition: Expr = TRUE) -> Expr:
    is_here = (expr.variables | condition.variables) <= builder.ranges.keys()
    return builder.keep_optional(guarded(condition, expr)) if is_here and _is_large(expr) else expr


def guarded(condition: Expr, value: Expr) -> Expr:
    """Makes the value of a case safe to evaluate where the case does not hold."""
    return select(condition, value, const(0, value.dtype)) if can_fail(value) else value


def _selected(choices: Sequence[tuple[Expr, Expr]]) -> Expr:
    """Builds nested selects from (condition, value) pairs. The last condition is not tested."""
    return reduce(lambda rest, choice: select(choice[0], choice[1], rest), choices[-2::-1], choices[-1][1])


def snapshot_cases(builder: Builder, value: Value, stored: Scalar) -> Value:
    """Returns a number that has just been put into `stored`, with cases that later stores cannot change."""
    cases = []
    for case in cases_of(value):
        own = case.value
        is_exact = is_stored_exactly(builder, case, value, stored.dtype)
        if not is_known(own) and not own.pure:
            kept = None if is_exact else builder.keep_optional(guarded(case.condition, own.expr))
            own = Scalar(kept, own.python) if kept else from_storage(stored, own.type)
        condition = case.condition if is_affine(case.condition) else builder.keep_optional(case.condition)
        cases.append(Case(condition, own, is_exact))
    return with_cases(stored, cases)


def conditional_value(builder: Builder, condition: Expr, then: Value, otherwise: Value) -> Value:
    """Translates `then if condition else otherwise` for two numbers."""
    storage = storage_for(builder, [then, otherwise])
    expr = select(condition, *(to_storage(builder, side, storage.dtype) for side in (then, otherwise)))
    outcomes = Outcome(condition, then), Outcome(negation(condition), otherwise)
    return one_of(builder, Scalar(expr, storage.python), outcomes)


def as_one_type(value: Value, role: str) -> Value:
    """Gives a number a single type, for uses that need the type itself, such as `.dtype`.

    It is refused if that could change its value. `role` names it in the error.
    """
    if not is_mixed(value):
        return value
    types = [type_of(case.value) for case in value.cases]
    if len(set(types)) == 1:
        return value.cases[0].value if len(types) == 1 else from_storage(value, types[0])
    wraps_early = any(is_narrow(own.dtype) for own in types)
    if wraps_early or not all(case.is_exact for case in value.cases):
        raise mixed_type_refusal(role, types)
    return without_cases(value)


def array_of(builder: Builder, shape: tuple[Index, ...], element: Value) -> View:
    """Returns the array whose elements are the formula `element`.

    The conditions of its cases must be the same for all elements.
    """
    cases = cases_of(element)
    dtypes = list(dict.fromkeys(type_of(case.value).dtype for case in cases))
    widest = reduce(Type.join, (Type(dtype, False) for dtype in dtypes)).dtype
    if len(dtypes) == 1:
        return View("the result", shape, to_storage(builder, element, widest))
    if not all(is_stored_exactly(builder, case, element, widest) for case in cases):
        raise mixed_type_refusal("this array", [Type(dtype, False) for dtype in dtypes], widest)
    conditions = (disjunction(case.condition for case in cases if type_of(case.value).dtype == own) for own in dtypes)
    kept = (condition if is_affine(condition) else builder.keep_optional(condition) for condition in conditions)
    return View("the result", shape, to_storage(builder, element, widest), types=tuple(zip(kept, dtypes, strict=True)))


def type_conditions(value: Value) -> dict[DType, Expr]:
    """Returns the types that a number or an array may have, each with the condition under which it does."""
    if isinstance(value, View):
        return {dtype: condition for condition, dtype in value.types} or {value.dtype: TRUE}
    found: dict[DType, list[Expr]] = {}
    for case in cases_of(value):
        found.setdefault(type_of(case.value).dtype, []).append(case.condition)
    return {dtype: disjunction(conditions) if len(found) > 1 else TRUE for dtype, conditions in found.items()}


def promotion(
    builder: Builder, role: str, items: Sequence[Value], presence: Mapping[DType, Expr]
) -> tuple[DType, tuple[tuple[Expr, DType], ...]]:
    """Returns the storage type and the `View.types` of a new array, by NumPy's promotion of its items' types.

    `presence` has the condition under which some item has each type. An array of floats counts as float64 where all its
    items happen to be Python integer constants.
    """
    found: dict[DType, list[Expr]] = {}
    for flags in product((True, False), repeat=len(presence)):
        tests = (test if flag else negation(test) for test, flag in zip(presence.values(), flags, strict=True))
        if any(flags) and (condition := conjunction(tests)) != FALSE:
            own = reduce(Type.join, (Type(dtype, False) for dtype in compress(presence, flags))).dtype
            found.setdefault(own, []).append(condition)
    widest = reduce(Type.join, (Type(dtype, False) for dtype in found)).dtype
    if len(found) == 1:
        return widest, ()
    elements = [typed_element(item, item.value) if isinstance(item, View) else item for item in items]
    cases = [(case, element) for element in elements for case in cases_of(element)]
    if not all(is_stored_exactly(builder, case, element, widest) for case, element in cases):
        raise mixed_type_refusal(role, [type_of(case.value) for case, _ in cases], widest)
    integers = [case.value for case, _ in cases if type_of(case.value).dtype == INT64]
    if widest == FLOAT64 and INT64 in found and all(type(each) is int for each in integers):
        found[FLOAT64] += found.pop(INT64)
    conditions = map(disjunction, found.values())
    kept = (condition if is_affine(condition) else builder.keep_optional(condition) for condition in conditions)
    return widest, tuple(zip(kept, found, strict=True))


def typed_element(view: View, element: Expr) -> Scalar:
    """Returns an element of an array as a number, with a case for each type that the array may have."""
    stored = Scalar(element, False)
    cases = [Case(condition, from_storage(stored, Type(dtype, False))) for condition, dtype in view.types]
    return with_cases(stored, cases) if cases else stored


def mixed_type_refusal(role: str, types: Sequence[Type], wanted: DType | None = None) -> Refusal:
    """Returns the refusal for a value that must have one type, but may have any of `types`."""
    names = sorted(set(map(str, types)))
    integers = [own for own in types if is_integer(own.dtype) and not own.python]
    cast = (reduce(Type.join, integers or types).dtype if wanted is None else wanted).name
    advice = f"Give its numbers one type on every path, as in np.{cast}(...)."
    if wanted is None and integers and any(is_float(own.dtype) for own in types):
        advice += f" A search through integers can start from np.{cast}(np.iinfo(np.{cast}).max)."
    return Refusal(f"the type of {role} is {' or '.join(names)}, depending on the path taken", advice)


# Operations


def convert_by_cases(builder: Builder, function: Callable[[Value], Expr], value: Value) -> Expr:
    """Applies a conversion to one type to each case of a number, and returns the resulting expression."""
    return scalar(by_cases(builder, lambda each: number(function(each), False), value)).expr


def by_cases(builder: Builder, function: Callable[..., Value], *operands: Value) -> Value:
    """Applies a function on numbers of one type to numbers that may have several.

    The function is called repeatedly, so it must have no side effects.
    """
    if not any(map(is_mixed, operands)):
        return function(*operands)
    whole = _attempted(function, [without_cases(each) for each in operands])
    combinations = _combinations(builder, operands)
    outcomes = [
        Outcome(condition, _applied(function, [case.value for case in cases])) for condition, cases in combinations
    ]
    if len(outcomes) == 1 and is_known(outcomes[0].value):
        return outcomes[0].value
    own_storage = storage_for(builder, [outcome.value for outcome in outcomes])
    if whole is not None:
        storage = type_of(whole)
        differing: list[Outcome] = []
        agreeing: list[Outcome] = []
        for outcome, (_, cases) in zip(outcomes, combinations, strict=True):
            agrees = _agrees_in_storage(
                builder, function, operands, cases, to_storage(builder, outcome.value, storage.dtype)
            )
            (agreeing if agrees else differing).append(outcome)
        is_needed = not differing or not all(is_known(outcome.value) for outcome in agreeing)
        if is_needed and _is_suitable(builder, storage, outcomes):
            return _combined(builder, storage, [*differing, Outcome(TRUE, without_cases(whole))], outcomes)
    return _combined(builder, own_storage, outcomes, outcomes)


def _is_suitable(builder: Builder, storage: Type, outcomes: Sequence[Outcome]) -> bool:
    """Tells whether a storage type may be used. If all outcomes have one type, it must hold them exactly."""
    cases = [(case, outcome.value) for outcome in outcomes for case in cases_of(outcome.value)]
    if len({type_of(case.value) for case, _ in cases}) > 1:
        return True
    return all(is_stored_exactly(builder, case, owner, storage.dtype) for case, owner in cases)


def _combined(builder: Builder, storage: Type, tested: Sequence[Outcome], outcomes: Sequence[Outcome]) -> Value:
    stored = _selected([(condition, to_storage(builder, value, storage.dtype)) for condition, value in tested])
    return one_of(builder, Scalar(stored, storage.python), outcomes)


def _combinations(builder: Builder, operands: Sequence[Value]) -> list[tuple[Expr, tuple[Case, ...]]]:
    """Returns the combinations of the operands' cases that can hold together, each with its condition."""

    def is_possible(condition: Expr) -> bool:
        parts = conjuncts(condition)
        if condition == FALSE or any(negation(part) in parts for part in parts):
            return False
        known = conjunction(filter(is_affine, parts))
        return known == TRUE or builder.counterexample(negation(known)) is not None

    found = [(conjunction(case.condition for case in cases), cases) for cases in product(*map(cases_of, operands))]
    return [each for each in found if is_possible(each[0])] or found[-1:]


def _applied(function: Callable[..., Value], values: Sequence[Value]) -> Value:
    """Applies a function to one combination of cases.

    If folding constants raises or exceeds 64 bits, the operation is left to run time, where it is an error only if that
    combination holds.
    """
    with suppress(Refusal):
        result = function(*values)
        if type(result) is not int or limits(INT64)[0] <= result <= limits(INT64)[1]:
            return result
    return function(*(scalar(value) if is_number(value) else value for value in values))


def _attempted(function: Callable[..., Value], values: Sequence[Value]) -> Value | None:
    try:
        return _applied(function, values)
    except Refusal:
        return None


def _agrees_in_storage(
    builder: Builder, function: Callable[..., Value], operands: Sequence[Value], cases: Sequence[Case], wanted: Expr
) -> bool:
    """Tells whether, in these cases, applying the function to the operands' storage types gives `wanted`."""
    given = []
    lossless = set()
    for operand, case in zip(operands, cases, strict=True):
        if not is_mixed(operand):
            given.append(operand)
        elif case.is_exact and not is_known(case.value) and case.value == from_storage(operand, case.value.type):
            given.append(without_cases(operand))
            lossless.add(case.value.expr)
        else:
            given.append(number(to_storage(builder, case.value, operand.dtype), operand.python))
    found = _attempted(function, given)
    if found is None or (is_known(found) and not Exactness(builder).holds(wanted.dtype, found)):
        return False
    return Exactness(builder, lossless).same(to_storage(builder, found, type_of(found).dtype), wanted)
