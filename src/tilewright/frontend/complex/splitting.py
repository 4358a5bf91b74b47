"""Replaces each complex value of a flat program by its real and its imaginary part."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cache
from typing import Any, cast

import numpy as np

from tilewright.arrays.terms import Term, number
from tilewright.frontend.complex.arithmetic import Pair, either
from tilewright.frontend.complex.elementary import FORMULAS
from tilewright.frontend.complex.expressions import ComplexOp, Part
from tilewright.frontend.complex.products import with_real_products
from tilewright.frontend.complex.storage import PartStorage, aliased_elements
from tilewright.ir.buffer import Buffer
from tilewright.ir.calls import Operand, subscripts
from tilewright.ir.dtypes import BOOL, is_complex, part_type
from tilewright.ir.expr import (
    TRUE,
    Cast,
    Const,
    Junction,
    Load,
    Op,
    Select,
    cast_to,
    conjunction,
    const,
    equal,
    is_affine,
    negation,
    select,
)
from tilewright.ir.index import ONE, ZERO, Expr, index
from tilewright.ir.interleaved import interleaved
from tilewright.ir.memoization import remembered
from tilewright.ir.names import Names
from tilewright.ir.node import Node, find, splice
from tilewright.ir.operators import OPERATORS
from tilewright.ir.program import ArrayParameter, Program, Result, ScalarParameter
from tilewright.ir.reductions import update_of
from tilewright.ir.stmt import Body, Loop, Stmt, Store, While, bodies, header, with_body
from tilewright.ir.substitute import fold
from tilewright.normalize.scalars import without_scalars


def without_complex(program: Program, strict: bool) -> Program:
    """Returns an equal program on real numbers. Its arguments and results are interleaved where they were complex."""
    if not any(is_complex(buffer.dtype) for buffer in program.buffers.values()) and not _has_complex(program):
        return program
    has_aliased_scalar = any(len(load.indices) == 1 for load in aliased_elements(program))
    if not has_aliased_scalar and not program.measured:  # so that a product's factors and total are array elements
        program = without_scalars(program)
    names = Names(program)
    if not strict:
        program = with_real_products(program, names)
    splitter = _Splitter(program, names)
    body = splice(program.body, splitter.statement)
    parameters = (
        replace(each, buffer=interleaved(each.buffer)) if isinstance(each, ArrayParameter | ScalarParameter) else each
        for each in program.parameters
    )
    return replace(
        program,
        parameters=tuple(parameters),
        body=body,
        temporaries=(*splitter.storage.buffers(program.temporaries), *splitter.variables),
        results=tuple(map(_result, program.results)),
    )


def _result(result: Result) -> Result:
    others = tuple((flag, _result(own) if isinstance(own, Result) else own) for flag, own in result.alternatives)
    return replace(result, buffer=interleaved(result.buffer), alternatives=others)


@remembered
def _has_complex(node: Node) -> bool:
    own = node.target if isinstance(node, Store) else node
    if isinstance(own, Expr) and (is_complex(own.dtype) or (isinstance(own, Load) and own.buffer.is_complex)):
        return True
    return any(map(_has_complex, node.children()))


class _Splitter:
    """Rewrites statements one by one, and puts the terms that a formula repeats into variables before them."""

    def __init__(self, program: Program, names: Names) -> None:
        self._names = names
        self.storage = PartStorage(program, names)
        self.variables: list[Buffer] = []
        """The new variables of the loop that is being rewritten."""
        self._definitions: list[Store] = []
        """The stores that the current statement needs before it."""
        self._guard: Expr = TRUE
        """The condition under which the current statement evaluates the current expression."""
        self._shares = True
        """Whether repeated terms get variables."""
        self._known: dict[tuple[Expr, Expr], Load] = {}
        """The variable that the current statement has for a guard and a value."""

    def statement(self, node: Stmt) -> Body:
        """Rewrites a statement and those inside it."""
        self._definitions, self._known = [], {}
        own: Sequence[Stmt] = self._stores(node) if isinstance(node, Store) else [header(node).map(self._real)]
        before = tuple(replace(each, origin=node.origin) for each in self._definitions)
        if isinstance(node, Store):
            return *before, *own
        new, outer = own[0], self.variables
        if isinstance(node, Loop):
            self.variables = []
        for branch, body in enumerate(bodies(node)):
            if body := splice(body, self.statement) + (before if isinstance(node, While) else ()):
                new = with_body(new, branch, body)
        if isinstance(new, Loop):
            new = replace(new, temporaries=(*self.storage.buffers(new.temporaries), *self.variables))
        self.variables = outer
        return *before, new

    def _stores(self, store: Store) -> list[Store]:
        def stored(target: Expr, value: Expr) -> Store:
            return replace(store, buffer=cast(Load, target).buffer, indices=cast(Load, target).indices, value=value)

        if not is_complex(store.buffer.dtype):
            return [stored(self._real(store.target), self._real(store.value))]
        target, value = self._pair(store.target), self._pair(store.value)
        real, imag = stored(target.real.expr, value.real.expr), stored(target.imag.expr, value.imag.expr)
        if any(_may_be(load, real.target) for load in find(Load, *imag.indices)):
            imag = replace(imag, indices=tuple(Term(self._kept(each)).as_index() for each in imag.indices))
        if any(_may_be(load, real.target) for load in find(Load, imag.value)):
            update = update_of(imag)
            kept = self._kept(update.term if update else imag.value)
            imag = replace(imag, value=Op(update.combiner, (imag.target, kept)) if update else kept)
        return [real, imag]

    def _real(self, node: Any) -> Any:
        """Rewrites an expression that is not complex itself, or a loop's axis."""
        if not _has_complex(node):
            return node
        match node:
            case Operand(_, shape, Load(buffer, indices)) if is_complex(buffer.dtype):
                part = index(subscripts(len(shape) + 1)[-1])
                element = self.storage.part(buffer.name, list(map(self._real, indices)), part)
                return replace(node, shape=(*map(self._real, shape), index(2)), element=element, is_complex=True)
            case Load(buffer, indices) if buffer.is_complex:
                *at, part = map(self._real, indices)
                return self.storage.part(buffer.name, at, part)
            case Cast(dtype, value) if is_complex(value.dtype):
                pair = self._pair(value)
                return (~pair.is_zero).expr if dtype == BOOL else cast_to(dtype, pair.real.expr)
            case Op(name, operands) | ComplexOp(name, operands) if is_complex(operands[0].dtype):
                return self._applied(name, operands).expr
            case Part(value, which):
                self._shares = False
                pair = self._pair(value)
                self._shares = True
                return select(equal(which, 0), pair.real.expr, pair.imag.expr)
            case Select(condition, then, otherwise):
                return select(*self._sides(condition, then, otherwise))
            case Junction(word, (first, *others)):
                condition = self._condition(first)
                with self._given(condition if word == "and" else negation(condition)):
                    return fold(Junction(word, (condition, self._real(fold(Junction(word, tuple(others)))))))
        return node.map(self._real)

    def _pair(self, expr: Expr) -> Pair:
        """Rewrites a complex expression."""
        own = part_type(expr.dtype)
        match expr:
            case Const(value):
                return Pair(number(value.real, own), number(value.imag, own))
            case Load(buffer, indices):
                at = [self._real(each) for each in indices]
                return Pair(*(Term(self.storage.part(buffer.name, at, part)) for part in (ZERO, ONE)))
            case Cast(_, value) if is_complex(value.dtype):
                pair = self._pair(value)
                return Pair(pair.real.astype(own), pair.imag.astype(own))
            case Cast(_, value):
                return Pair(Term(self._real(value)).widened().astype(own), number(0, own))
            case Select(condition, then, otherwise):
                test, first, second = self._sides(condition, then, otherwise)
                return either(Term(test), first, second)
        assert isinstance(expr, Op | ComplexOp)
        return cast(Pair, self._applied(expr.name, expr.operands))

    def _any(self, expr: Expr) -> Any:
        return self._pair(expr) if is_complex(expr.dtype) else self._real(expr)

    def _sides(self, condition: Expr, then: Expr, otherwise: Expr) -> tuple[Expr, Any, Any]:
        test = self._condition(condition)
        with self._given(test):
            first = self._any(then)
        with self._given(negation(test)):
            return test, first, self._any(otherwise)

    def _condition(self, condition: Expr) -> Expr:
        return condition if is_affine(condition) or _is_plain(condition) else self._kept(self._real(condition))

    @contextmanager
    def _given(self, condition: Expr) -> Iterator[None]:
        outer = self._guard
        self._guard = conjunction([outer, condition])
        yield
        self._guard = outer

    def _applied(self, name: str, operands: Sequence[Expr]) -> Any:
        """Applies a formula, folds its constants, and computes each of its terms only once."""
        given = [self._pair(each) if is_complex(each.dtype) else Term(self._real(each)) for each in operands]
        leaves = {expr for each in given for expr in _parts(each)}
        result = FORMULAS[name](*given)

        @cache
        def folded(expr: Expr) -> Expr:
            return expr if expr in leaves else _folded(expr.map(folded))

        roots = list(map(folded, _parts(result)))
        uses = Counter(roots)
        pending = list(uses)
        while pending:
            if (expr := pending.pop()) not in leaves:
                children = cast(Sequence[Expr], expr.children())
                pending += set(children) - uses.keys()
                uses.update(children)

        @cache
        def shared(expr: Expr) -> Expr:
            new = expr if expr in leaves else expr.map(shared)
            return self._kept(new) if self._shares and uses[expr] > 1 and not _is_plain(new) else new

        terms = [Term(shared(root)) for root in roots]
        return Pair(*terms) if isinstance(result, Pair) else terms[0]

    def _kept(self, value: Expr) -> Expr:
        """Computes a value into a variable before the statement, where the statement would compute it."""
        if isinstance(value, Const):
            return value
        if (key := (self._guard, value)) not in self._known:
            self.variables.append(buffer := Buffer(self._names.value("part"), value.dtype, ()))
            self._definitions.append(Store(buffer, (), select(self._guard, value, const(0, value.dtype))))
            self._known[key] = Load(buffer, ())
        return self._known[key]


def _parts(value: Pair | Term) -> tuple[Expr, ...]:
    return (value.real.expr, value.imag.expr) if isinstance(value, Pair) else (value.expr,)


def _is_plain(value: Expr) -> bool:
    """Tells whether evaluating a value again costs no more than a load."""
    return isinstance(value, Load) and not any(each.compounds for each in value.indices)


def _may_be(load: Load, other: Load) -> bool:
    gaps = (a - b for a, b in zip(load.indices, other.indices, strict=True))
    return load.buffer == other.buffer and not any(gap.constant for gap in gaps)


def _folded(expr: Expr) -> Expr:
    """Simplifies an expression whose operands are simplified, in ways that keep all its bits."""
    match expr:
        case Op(name, operands) if all(isinstance(each, Const) for each in operands):
            with np.errstate(all="ignore"):
                values = (each.dtype.type(cast(Const, each).value) for each in operands)
                return const(OPERATORS[name].meaning(*values), expr.dtype)
        case Op("mul", (Const(1), other) | (other, Const(1))):
            return other
        case Op("bitand" | "bitor" as name, (Const(holds), other) | (other, Const(holds))) if expr.dtype == BOOL:
            return other if holds == (name == "bitand") else const(holds, BOOL)
        case Cast(dtype, value):
            return cast_to(dtype, value)
    return cast(Expr, fold(expr))
