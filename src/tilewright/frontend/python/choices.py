"""Values that are different things on different paths, such as two arrays, or an array and None.

Such a value is a `Choice`. No operation takes one: a statement that meets it is translated once for each side, under a
branch on its condition. So nothing is copied, and each array keeps its shape, its type and its other names.
"""

import ast
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace

from tilewright.frontend.python.arrays import box
from tilewright.frontend.python.builder import Builder, OpenBody
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    Choice,
    Container,
    Iteration,
    ListLiteral,
    Method,
    Value,
    View,
    like,
    positions,
)
from tilewright.ir.accesses import Context
from tilewright.ir.dtypes import INT64
from tilewright.ir.expr import Load, Within, conjunction, in_range, is_affine, negation
from tilewright.ir.index import ZERO, Expr, Index, data_index, has_data, index
from tilewright.ir.stmt import read_by, variables_of
from tilewright.ir.substitute import substitute


class Undecided(Exception):
    """Interrupts a statement, because one of its expressions has turned out to be a choice."""

    def __init__(self, node: ast.expr, choice: Choice) -> None:
        super().__init__()
        self.node = node
        self.choice = choice


def lasting(builder: Builder, condition: Expr) -> Expr:
    """Evaluates a condition here, so that later stores cannot change it."""
    return condition if is_affine(condition) else builder.keep_optional(condition)


def first_of(conditions: Sequence[Expr], values: Sequence[Value]) -> Value:
    """Returns the choice of the first value whose condition holds. The last condition is not tested."""
    return Choice(conditions[0], values[0], first_of(conditions[1:], values[1:])) if len(values) > 1 else values[0]


def resolved(builder: Builder, value: Value, facts: Collection[Expr]) -> Value:
    """Takes a choice apart as far as the facts and the enclosing affine conditions decide it."""
    if not isinstance(value, Choice):
        return value
    for given, side in (value.condition, value.then), (negation(value.condition), value.otherwise):
        if given in facts or (is_affine(given) and builder.counterexample(given) is None):
            return resolved(builder, side, facts)
    return value


def may_be_alike(builder: Builder, first: View, second: View) -> bool:
    """Tells whether two arrays have one shape at the hints of the sizes."""
    gaps = (a - b for a, b in zip(first.shape, second.shape, strict=False))
    return first.rank == second.rank and all(builder.hint(gap) == 0 for gap in gaps)


def parts_of(value: Value) -> Iterator[Value]:
    """Yields the items of nested tuples and the sides of choices."""
    if isinstance(value, tuple | Choice):
        for part in value if isinstance(value, tuple) else (value.then, value.otherwise):
            yield from parts_of(part)
    else:
        yield value


def memory_of(value: Value) -> Iterator[Hashable]:
    """Yields the names of the arrays and lists that a value refers to. A written list has its site for a name."""
    if isinstance(value, tuple | Choice):
        if isinstance(value, ListLiteral):
            yield value.site
        for part in value if isinstance(value, tuple) else (value.then, value.otherwise):
            yield from memory_of(part)
    elif isinstance(value, View | Container):
        yield value.buffer.name if isinstance(value, View) else value.name


@dataclass(frozen=True)
class CallSite:
    """Describes the place of a call, where the result of each `return` must be usable."""

    builder: Builder
    scope: OpenBody
    context: Context
    temporaries: Collection[str]
    """Those that exist there."""

    def receive(self, value: Value) -> Value:
        """Frees the arrays in a result from the loops and the conditions around its `return`."""
        builder = self.builder
        loops = builder.context.names[len(self.context.names) :]
        if isinstance(value, tuple):
            return like(value, map(self.receive, value))
        if isinstance(value, Iteration | Method) and loops:
            raise Refusal("only numbers and arrays can be returned from inside a loop", "Return it after the loop.")
        if isinstance(value, Container):
            for name in sorted(set(value.temporaries).difference(self.temporaries)):
                builder.move_declaration(name, self.scope)
        if not isinstance(value, View) or not isinstance(load := value.value, Load):
            return value
        parts = [load, *value.shape, *filter(None, [value.mask]), *(condition for condition, _ in value.types)]
        sizes = variables_of([*parts, *load.buffer.shape]).intersection(builder.measured)
        for name in sorted((read_by(*parts) | sizes).difference(self.temporaries)):
            builder.move_declaration(name, self.scope)
        last = {}
        for name in sorted(variables_of(parts).intersection(loops)):
            builder.store(kept := Load(builder.allocate(f"last_{name}", INT64, scope=self.scope), ()), index(name))
            last[name] = data_index(kept)
        indices = (self._checked(value, *pair, loops) for pair in zip(load.indices, load.buffer.shape, strict=True))
        return replace(value, value=Load(load.buffer, tuple(indices))).with_parts(lambda part: substitute(part, last))

    def _checked(self, view: View, place: Index, extent: Index, loops: Collection[str]) -> Index:
        """Checks an index at run time, if the proof that it is in range may not hold at the call."""
        builder = self.builder
        if variables_of([place, *view.shape]).isdisjoint(loops):
            with builder.nested(self.context.counting(box(positions(view.rank), view.shape))):
                is_plain = not any(map(has_data, (place, *view.shape)))
                if not is_plain or builder.counterexample(conjunction(in_range(place, 0, extent))) is None:
                    return place
        return data_index(Within(place, ZERO, extent - 1, builder.failure("index", "an index is out of range")))
