"""Slots: memory that several assignments share, for a variable of a loop or a branch or for the items of a list.

If a slot is assigned numbers of several types, each case gets a flag, and also a buffer of its own unless the storage
type holds it exactly. These are optional temporaries, which remain only if something needs to tell the cases apart. A
variable's flag is an integer as wide as its storage type, so that both fill a vector alike.
"""

from collections.abc import Collection, Hashable, Mapping
from dataclasses import dataclass

import numpy as np

from tilewright.frontend.python.builder import Builder, SlotTypes
from tilewright.frontend.python.conversions import convert
from tilewright.frontend.python.exactness import Exactness
from tilewright.frontend.python.mixed_types import from_storage, is_stored_exactly, to_storage, widened, with_cases
from tilewright.frontend.python.values import (
    Case,
    Scalar,
    Type,
    Value,
    Variant,
    cases_of,
    is_known,
    scalar,
    type_of,
)
from tilewright.ir.dtypes import is_float, is_integer, is_storage_only, part_type
from tilewright.ir.expr import Load, Op, can_fail, conjunction, conjuncts, const, disjunction, select
from tilewright.ir.index import Expr
from tilewright.ir.stmt import read_by

_MAX_CONSTANTS = 3
"""How many constants of one type a slot tells apart. Each may take another translation to find."""


def record_types(builder: Builder, key: Hashable, value: Value) -> Type:
    """Records the types of a number that is assigned to a slot, and returns the slot's storage type."""
    findings = builder.findings
    cases = cases_of(value)
    contents = findings.contents.setdefault(key, SlotTypes(type_of(cases[0].value)))
    if new := {type_of(case.value) for case in cases} - contents.types:
        contents.types |= new
        contents.forget_cases()
        if len(contents.types) > 1:
            findings.has_new_types = builder.is_outdated = True
    if len(contents.types) == 1:
        return contents.storage
    before = contents.storage, dict(contents.variants)
    for case in cases:
        variant = _variant(case, contents.variants)
        contents.variants.setdefault(variant, True)
        contents.storage = _storage(builder, contents, value, case)
        contents.variants[variant] &= is_stored_exactly(builder, case, value, contents.storage.dtype)
    if contents.storage != before[0]:
        contents.variants = dict.fromkeys(contents.variants, True)
    builder.is_outdated |= (contents.storage, contents.variants) != before
    return contents.storage


def _variant(case: Case, known: Collection[Variant]) -> Variant:
    return Variant.of(case.value).among(known, _MAX_CONSTANTS)


def _storage(builder: Builder, contents: SlotTypes, owner: Value, case: Case) -> Type:
    """Returns the storage type that a slot needs for another case.

    Integers that a float would round are stored as integers, if the only floats are constant starting values such as
    `inf`.
    """
    storage = contents.storage
    own = type_of(case.value)
    if is_stored_exactly(builder, case, owner, storage.dtype):
        return storage
    has_floats = any(is_float(each.dtype) and not each.python for each in contents.types) or any(
        is_float(variant.type.dtype) and not variant.is_constant for variant in contents.variants
    )
    if is_float(storage.dtype) and is_integer(own.dtype) and not is_known(case.value) and not has_floats:
        return Type(own.dtype, storage.python)
    return widened(builder, storage, case.value)


@dataclass(frozen=True)
class Slot:
    """Reads and writes numbers at `place`, along with the flags and buffers that keep their cases."""

    builder: Builder
    key: Hashable
    place: Load

    @property
    def _contents(self) -> SlotTypes:
        return self.builder.findings.contents[self.key]

    @property
    def _stored(self) -> Scalar:
        return Scalar(self.place, self._contents.storage.python)

    def variants_of(self, *values: Value) -> set[Variant]:
        """Returns the variants of some numbers that have been assigned to this slot."""
        known = self._contents.variants
        return {_variant(case, known) for each in values for case in cases_of(each)} & known.keys()

    def repeated(self, loop: Hashable) -> set[Variant]:
        """Returns the variants that the slot is known to have at the end of some iteration of a loop."""
        return self._contents.repeated.setdefault(loop, set())

    def read(self, possible: Collection[Variant] | None = None, known: Mapping[Variant, Expr] | None = None) -> Scalar:
        """Returns the slot's number, which is one of the `possible` variants.

        `known` gives the conditions of some of them, which then need no flag.
        """
        variants = [each for each in self._contents.variants if possible is None or each in possible]
        if not variants:
            return self._stored
        cases = []
        for variant in variants:
            is_exact = self._contents.variants[variant]
            if variant.is_constant:
                value = variant.constant
            elif is_exact:
                value = from_storage(self._stored, variant.type)
            else:
                value = Scalar(self._companion(variant, is_flag=False), variant.type.python)
            condition = (known or {}).get(variant) or self._condition(variant, variants)
            cases.append(Case(condition, value, is_exact))
        return with_cases(self._stored, cases)

    def _condition(self, variant: Variant, variants: Collection[Variant]) -> Expr:
        """Returns the condition that the slot has a variant.

        A constant that no other case can equal, such as `inf` among integers, needs no flag.
        """
        constant = variant.constant
        holds = Exactness(self.builder).holds

        def may_equal(other: Variant) -> bool:
            return bool(other.constant == constant if other.is_constant else holds(other.type.dtype, constant))

        is_comparable = constant and constant == constant and not is_storage_only(self.place.dtype)
        are_exact = all(self._contents.variants[each] for each in variants)
        if is_comparable and are_exact and not any(may_equal(other) for other in variants if other != variant):
            return Op("eq", (self.place, const(constant, self.place.dtype)))
        return _is_set(self._companion(variant, is_flag=True))

    def _companion(self, variant: Variant, is_flag: bool) -> Load:
        role = f"is_{variant.type}" if is_flag else f"as_{variant.type}"
        width = 1 if self.place.indices else part_type(self.place.dtype).itemsize
        dtype = np.dtype(f"int{8 * width}") if is_flag else variant.type.dtype
        return Load(self.builder.companion(self.place.buffer, variant, role, dtype), self.place.indices)

    @property
    def flags(self) -> list[str]:
        return [self._companion(variant, is_flag=True).buffer.name for variant in self._contents.variants]

    def stored_value(self, value: Value) -> Expr:
        """Converts a number to the slot's storage type."""
        conversion = convert if len(self._contents.types) == 1 else to_storage
        return conversion(self.builder, value, self.place.dtype)

    def optional_stores(self, value: Value) -> list[tuple[Load, Expr]]:
        """Returns the stores to the flags and the buffers of the cases, for assigning a number."""
        if self.builder.is_outdated:
            return []
        stores = []
        variants = self._contents.variants
        for variant, is_exact in variants.items():
            own = [case for case in cases_of(value) if _variant(case, variants) == variant]
            flag = self._companion(variant, is_flag=True)
            stores.append((flag, _flag_value(flag, disjunction(case.condition for case in own))))
            if not is_exact and not variant.is_constant:
                expr = const(0, variant.type.dtype)
                for case in own:
                    expr = select(case.condition, scalar(case.value).expr, expr)
                stores.append((self._companion(variant, is_flag=False), expr))
        return stores

    def write(self, value: Value) -> None:
        """Emits the stores that assign a number. Everything is read before anything is written."""
        builder = self.builder
        stores = self.optional_stores(value)
        written = {self.place.buffer.name, *(target.buffer.name for target, _ in stores)}
        stores = [
            (target, builder.keep_optional(expr) if read_by(expr) & (written - {target.buffer.name}) else expr)
            for target, expr in stores
        ]
        builder.store(self.place, self.stored_value(value))
        for target, expr in stores:
            builder.store(target, expr)


def _is_set(flag: Load) -> Expr:
    return Op("ne", (flag, const(0, flag.dtype)))


def _flag_value(flag: Load, condition: Expr) -> Expr:
    """Returns the new value of a flag.

    `flag and test` becomes `min(flag, test)`, so that a search which clears the flag is still a reduction.
    """
    one, zero = const(1, flag.dtype), const(0, flag.dtype)
    tests = list(conjuncts(condition))
    if _is_set(flag) not in tests or can_fail(condition):
        return select(condition, one, zero)
    tests.remove(_is_set(flag))
    return Op("min", (flag, select(conjunction(tests), one, zero)))
