"""Describes blocks to isl as a static control part (SCoP), and returns its schedules and dataflow as plain data."""

import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tilewright.ir.accesses import Access, Context
from tilewright.ir.expr import Const, Constraint, Junction, Op, is_affine, negation
from tilewright.ir.index import ZERO, Atom, Expr, Index, index
from tilewright.polyhedra.remote import Limits, ask

_LARGE = 16
"""A constant beyond this is taken for a size."""
_NEAR = 4
"""Large constants this close to each other are taken for the same size."""


@dataclass(frozen=True)
class Statement:
    """A block as isl sees it: its instances, their order and their accesses."""

    name: str
    context: Context
    """That of the block's body. Its first `outer` axes, which all statements share, are parameters."""
    accesses: Sequence[Access]
    relaxed: bool = False
    """Whether its accumulations may change their order."""


@dataclass(frozen=True)
class Dataflow:
    """Relations in isl's notation, between the instances of blocks or from those to elements."""

    flow: str
    """From a write to each read that gets its value."""
    anti: str
    """From a read to the next write of its element."""
    output: str
    """From a write to the next write of its element."""
    live_in: str
    """The reads of values that come from outside."""
    live_out: str
    """The writes that nothing overwrites."""


class _ScopText:
    """The text of a problem for isl.

    isl reserves many names, so everything gets a number. With `generalize`, large constants become symbolic sizes, on
    which its scheduler is far faster.
    """

    def __init__(self, statements: Sequence[Statement], outer: int, generalize: bool) -> None:
        self.statements = statements
        self.outer = outer
        self.generalize = generalize
        self.parameters: dict[str | int, str] = {}
        self.symbols: dict[str, str] = {}
        self.buffers: dict[str, str] = {}

    def variables(self, statement: Statement) -> list[str]:
        return [axis.name for axis in statement.context.axes[self.outer :] if axis.extent.constant != 1]

    def request(self) -> dict[str, Any]:
        parts: dict[str, list[str]] = {
            key: [] for key in ("domain", "order", "reads", "writes", "kills", "accumulations", "others", "reductions")
        }
        length = max(len(statement.context.time) for statement in self.statements)
        for number, statement in enumerate(self.statements):
            context = statement.context
            own = self.variables(statement)
            self._enter(context, own)
            name = f"S{number}[{', '.join(self.symbols[variable] for variable in own)}]"
            parts["domain"].append(f"{name} : {self._conditions(context.constraints)}")
            time = [*context.time, *[ZERO] * (length - len(context.time))]
            parts["order"].append(f"{name} -> [{', '.join(map(self._index, time))}]")
            if statement.relaxed:
                parts["reductions"].append(f"{name} -> S{number}[{', '.join(f'w{n}' for n in range(len(own)))}]")
            for access in statement.accesses:
                relation = f"{name} -> {self._access(access, context, own)}"
                parts["writes" if access.write else "reads"].append(relation)
                parts["accumulations" if statement.relaxed and access.accumulates else "others"].append(relation)
                if access.write and access.exact:
                    parts["kills"].append(relation)
        heading = f"[{', '.join(self.parameters.values())}] -> "
        sizes = self.statements[0].context.sizes
        large = [f"{p} >= {_LARGE}" for key, p in self.parameters.items() if isinstance(key, int) or key in sizes]
        texts = {key: f"{heading}{{ {'; '.join(dict.fromkeys(items))} }}" for key, items in parts.items()}
        return texts | {
            "context": f"{heading}{{ : {' and '.join(large)} }}",
            "parameters": list(self.parameters.values()),
        }

    def _enter(self, context: Context, own: Sequence[str]) -> None:
        self.symbols = {name: f"v{n}" for n, name in enumerate(own)}
        for axis in context.axes[self.outer :]:
            if axis.extent.constant == 1 and axis.name not in own:
                self.symbols[axis.name] = f"({self._index(axis.start)})"

    def _access(self, access: Access, context: Context, own: Sequence[str]) -> str:
        inner = access.context.names[len(context.axes) :]
        self._enter(context, [*own, *inner])
        private = [index(axis.name) for axis in access.private_axes[self.outer :]]
        subscripts = [*private, *access.indices]
        known = [f"e{n} = {self._index(value)}" for n, value in enumerate(subscripts) if is_affine(value)]
        conditions = " and ".join([*known, self._conditions(access.context.constraints)])
        if inner:
            conditions = f"exists ({', '.join(self.symbols[name] for name in inner)} : {conditions})"
        buffer = self.buffers.setdefault(access.buffer.name, f"B{len(self.buffers)}")
        return f"{buffer}[{', '.join(f'e{n}' for n in range(len(subscripts)))}] : {conditions}"

    def _conditions(self, conditions: Iterable[Expr]) -> str:
        """Prints conditions, without those on parameters alone. Leaving them out only adds instances."""
        own = (condition for condition in conditions if not condition.variables.isdisjoint(self.symbols))
        return " and ".join(map(self._condition, own)) or "0 = 0"

    def _condition(self, condition: Expr) -> str:
        match condition:
            case Constraint(value, equality):
                return f"{self._index(value)} {'=' if equality else '>='} 0"
            case Junction(word, operands):
                return f"({f' {word} '.join(map(self._condition, operands))})"
            case Op("not", (Constraint(value, True),)):
                return f"{self._index(value)} != 0"
            case Op("not", (inner,)):
                return self._condition(negation(inner))
        return "0 = 1" if condition == Const(False, condition.dtype) else "0 = 0"

    def _index(self, value: Index) -> str:
        terms = [f"{factor}*{self._atom(atom)}" for atom, factor in value.terms]
        offset = value.offset
        if self.generalize and abs(offset) > _LARGE:
            near = (key for key in self.parameters if isinstance(key, int) and abs(key - abs(offset)) <= _NEAR)
            size = next(near, abs(offset))
            sign = 1 if offset > 0 else -1
            terms.append(f"{sign}*{self._parameter(size)}")
            offset -= sign * size
        return " + ".join([*terms, str(offset)])

    def _parameter(self, key: str | int) -> str:
        return self.parameters.setdefault(key, f"P{len(self.parameters)}")

    def _atom(self, atom: Atom) -> str:
        if isinstance(atom, str):
            return self.symbols.get(atom) or self._parameter(atom)
        if atom.form in ("min", "max"):
            return f"({atom.form}({', '.join(map(self._index, atom.indices))}))"
        value = self._index(atom.indices[0])
        divisor = atom.indices[1].offset
        return f"floor(({value})/{divisor})" if atom.form == "//" else f"(({value}) mod {divisor})"


def affine_times(
    statements: Sequence[Statement], outer: int, options: Mapping[str, int], simplify: bool, limits: Limits
) -> dict[str, list[Index]]:
    """Asks isl's scheduler for a time for each statement. That holds only for large sizes, so it has to be checked."""
    problem = _ScopText(statements, outer, generalize=True)
    rows = ask(problem.request() | {"task": "schedule", "options": options, "simplify": simplify}, limits)
    times = {}
    for number, statement in enumerate(statements):
        values = [*map(index, problem.variables(statement)), *map(index, problem.parameters), index(1)]
        own = rows.get(f"S{number}", [])
        times[statement.name] = [sum((v * n for v, n in zip(values, row, strict=True)), ZERO) for row in own]
    return times


def exact_dataflow(statements: Sequence[Statement], limits: Limits) -> Dataflow:
    """Asks isl for the exact dataflow between some statements."""
    problem = _ScopText(statements, 0, generalize=False)
    relations = ask(problem.request() | {"task": "dataflow"}, limits)
    names = {f"S{n}": statement.name for n, statement in enumerate(statements)}
    names |= {symbol: str(key) for table in (problem.parameters, problem.buffers) for key, symbol in table.items()}
    return Dataflow(
        **{key: re.sub(r"(?<![a-z])[SPB]\d+", lambda m: names[m[0]], text) for key, text in relations.items()}
    )
