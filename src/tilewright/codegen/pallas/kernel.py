"""Prints the statements of a Pallas kernel: loops, DMAs, and assignments over boxes in VMEM."""

from collections.abc import Sequence
from textwrap import indent

from tilewright.codegen.pallas.layout import WORD, is_multiple, round_down, stored_type
from tilewright.codegen.pallas.operations import converted, held_type, operation, selection, type_text, word_type
from tilewright.codegen.pallas.staging import copied_ranges, ends_of, sides_of
from tilewright.codegen.pallas.values import BoxPrinter, numbers
from tilewright.ir.bounds import ranges_of, simplify
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.dtypes import FLOAT32, is_float
from tilewright.ir.expr import Load, Op, conjunction, less
from tilewright.ir.index import Expr, index
from tilewright.ir.node import find
from tilewright.ir.reductions import Reduction, reduction_of
from tilewright.ir.stmt import Body, If, Loop, Stmt, read_by, touched_by, written_by
from tilewright.ir.substitute import substitute
from tilewright.lower.accelerator.boxes import box_bounds
from tilewright.lower.accelerator.nodes import Instruction
from tilewright.targets.accelerator import Link, MatrixUnit

_REDUCTIONS = {"add": "sum", "maximum": "max", "minimum": "min", "max": "max", "min": "min"}
"""Those that Mosaic has, for float32 and int32."""


def nested(heading: str, lines: Sequence[str]) -> list[str]:
    """Indents some lines under a heading."""
    return [*heading.splitlines(), *(indent(line, "    ") for line in lines or ["pass"])]


class KernelWriter:
    """Prints the statements of a task, as lists of lines."""

    def __init__(self, values: BoxPrinter) -> None:
        self.values, self.names = values, values.names

    def body(self, body: Body) -> list[str]:
        """Prints some statements."""
        return [line for node in body for line in self._statement(node)]

    def _when(self, conditions: Sequence[Expr], lines: list[str]) -> list[str]:
        if not conditions:
            return lines
        return nested(f"@pl.when({self.values.value(conjunction(conditions))})\ndef _():", lines)

    def _statement(self, node: Stmt) -> list[str]:
        match node:
            case Loop():
                return self._loop(node)
            case If(condition, then):
                return self._when([condition], self.body(then))
            case Instruction(_, Link()):
                return self._transfer(node, "start", "wait")
        assert isinstance(node, Instruction)
        return self._compute(node)

    def _loop(self, node: Loop) -> list[str]:
        """Writes a loop. Copies into a double buffer are started an iteration early."""
        axis, *others = node.axes
        body = (Loop(tuple(others), node.body),) if others else node.body
        outer = self.values.ranges
        self.values.ranges = {**outer, **ranges_of([axis])}
        early = [each for each in body if isinstance(each, Instruction) and _can_start_early(each, node)]
        following = index(axis.name) + 1
        before: list[str] = []
        inside: list[str] = []
        for copy in early:
            first, later = (substitute(copy, {axis.name: value}) for value in (axis.start, following))
            runs = [less(axis.start, axis.stop)] if axis.variables or axis.extent.offset <= 0 else []
            before += self._when(runs, self._transfer(first, "start"))
            inside += self._when([less(following, axis.stop)], self._transfer(later, "start"))
        for child in body:
            if isinstance(child, Instruction) and child in early:
                inside += self._transfer(child, "wait")
            else:
                inside += self._statement(child)
        self.values.ranges = outer
        bounds = ", ".join(map(self.values.index, (axis.start, axis.stop)))
        return [*before, *nested(f"@pl.loop({bounds})\ndef _({self.names[axis.name]}):", inside)]

    def _transfer(self, node: Instruction, *verbs: str) -> list[str]:
        """Writes a DMA of the tiles that a copy touches."""
        far, near = ends_of(node)
        ends = (far, near) if near == node.store.target else (near, far)
        semaphore = f"{self.names[f'{near.buffer.name} ready']}.at[{self.values.index(near.indices[0])}]"
        lines = [f"dma = pltpu.make_async_copy({', '.join(self._tiles(node, end) for end in ends)}, {semaphore})"]
        bounds = box_bounds(node.axes, node.conditions)
        filled = (less(axis.start, axis.stop) for axis in bounds.axes if axis.variables or axis.extent.offset <= 0)
        return self._when([*bounds.guards, *filled], [*lines, *(f"dma.{verb}()" for verb in verbs)])

    def _tiles(self, node: Instruction, end: Load) -> str:
        """Spells the tiles that a copy touches at one end. Both ends take their sizes from the one in HBM."""
        values, sizes = self.values, []
        far = ends_of(node)[0]
        for (start, stop), side in zip(copied_ranges(node, far)[-2:], values.layout.tile(far.buffer)[-2:], strict=True):
            size = stop - round_down(start, side, values.ranges)
            size = size if is_multiple(size, side) else round_down(size + side - 1, side, values.ranges)
            sizes.append(simplify(size, values.ranges))
        ranges = copied_ranges(node, end)
        parts = [
            f"pl.ds({values.index(start)}, {values.index(stop - start)})" if own.axis else values.index(start)
            for (start, stop), own in zip(ranges[:-2], sides_of(node, end)[:-2], strict=True)
        ]
        for (start, _), size, side in zip(ranges[-2:], sizes, values.layout.tile(end.buffer)[-2:], strict=True):
            first = round_down(start, side, values.ranges)
            parts.append(f"pl.ds({values.multiple(first, side)}, {values.multiple(size, side)})")
        return f"{self.names[end.buffer.name]}.at[{', '.join(parts)}]"

    def _compute(self, node: Instruction) -> list[str]:
        values, store, target = self.values, node.store, node.store.target
        values.box = {axis.name: axis.extent.offset for axis in node.axes}
        mask = [condition for condition in node.conditions if not condition.variables.isdisjoint(node.names)]
        guards = [condition for condition in node.conditions if condition not in mask]
        if (reduction := reduction_of(store)) and not target.variables.issuperset(node.names):
            inner = [condition for condition in mask if not target.variables >= condition.variables & {*node.names}]
            is_product = isinstance(node.place, MatrixUnit) and not inner and reduction.combiner == "add"
            total = (is_product and self._product(reduction.term, target)) or self._reduced(reduction, target, inner)
            text = operation(reduction.combiner, target.dtype, [values.value(target), total])
            mask = [condition for condition in mask if condition not in inner]
        else:
            text = values.value(store.value)
        if mask:
            text = selection(values.value(conjunction(mask)), text, values.value(target), target.dtype)
        elif not node.axes or not store.value.variables.issuperset(node.names) or not find(Load, store.value):
            text = f"jnp.broadcast_to({text}, {numbers(values.shape(values.box))})"
        line = values.store(target, text)
        values.box = {}
        return self._when(guards, [line])

    def _reduced(self, reduction: Reduction, target: Load, mask: Sequence[Expr]) -> str:
        """Writes a reduction, an axis at a time. Afterwards the box has one element along those axes."""
        values, family, dtype = self.values, reduction.family, target.dtype
        word, identity = word_type(dtype), values.value(reduction.identity)
        text = values.value(reduction.term)
        if family in ("max", "min") and is_float(dtype):  # these pass over a NaN
            text = f"(lambda a: jnp.where(a == a, a, {identity}))({text})"
        if mask:
            text = selection(values.value(conjunction(mask)), text, identity, dtype)
        text = f"jnp.broadcast_to({converted(text, held_type(dtype), word)}, {numbers(values.shape(values.box))})"
        for name in [name for name in values.box if name not in target.variables]:
            if family in _REDUCTIONS and word.kind != "u":
                text = f"jnp.{_REDUCTIONS[family]}({text}, axis={values.position(name)}, keepdims=True)"
            else:
                text = f"fold({text}, {values.position(name)}, lambda a, b: {operation(family, word, 'ab')})"
            values.box[name] = 1
        return converted(text, word, held_type(dtype))

    def _product(self, term: Expr, target: Load) -> str | None:
        """Writes a term as a matrix product, if it is one. Afterwards the box has just the target's axes.

        The rows may have two axes, which are flattened if the inner one is made of whole tiles.
        """
        values = self.values
        kept = [name for name in values.box if name in target.variables]
        if not isinstance(term, Op) or term.name != "mul" or len(kept) != len(values.box) - 1 or len(kept) < 2:
            return None
        *rows, column = kept
        (summed,) = set(values.box) - target.variables
        left, right = sorted(find(Load, term), key=lambda load: column in load.variables)
        is_flat = len(rows) == 1 or values.box[rows[-1]] % values.layout.rows(WORD) == 0
        if not is_flat or not right.variables.isdisjoint(rows) or column in left.variables:
            return None
        factors, sums = [], []
        for load, wanted in (left, [*rows, summed] if rows[1:] else None), (right, None):
            text, order = values.words(load, wanted)
            text += f".reshape(-1, {values.box[summed]})" if wanted else ""
            factors.append(converted(text, word_type(load.dtype), stored_type(load.dtype)))
            sums.append(numbers([order[-2:].index(summed)]))
        del values.box[summed]
        precision = "precision=lax.Precision.HIGHEST, " if stored_type(left.dtype) == FLOAT32 else ""
        options = f"{precision}preferred_element_type={type_text(word_type(target.dtype))}"
        text = f"lax.dot_general({', '.join(factors)}, (({', '.join(sums)}), ((), ())), {options})"
        return f"{text}.reshape({numbers(values.shape(values.box))})" if rows[1:] else text


def _can_start_early(node: Instruction, loop: Loop) -> bool:
    if not isinstance(node.place, Link) or node.store.buffer.memory == GLOBAL:
        return False
    is_first = node is next(each for each in loop.body if node.store.buffer.name in touched_by(each))
    return (
        is_first and loop.axes[0].name in node.store.indices[0].variables and read_by(node).isdisjoint(written_by(loop))
    )
