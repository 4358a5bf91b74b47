"""Covers an instruction's box with calls of a template, and with loops along the axes that a call cannot take.

A call takes up to three axes. Along each, all addresses must be evenly spaced, and the conditions must be bounds. An
axis that crosses the tiles of a memory, or the rows of an image, is first split in two for which that holds.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import permutations

from tilewright.ir.bounds import Ranges, interval, ranges_of, simplify
from tilewright.ir.conditions import unproven, without_division
from tilewright.ir.dtypes import is_integer
from tilewright.ir.expr import FALSE, Cast, Constraint, Load, conjunction, in_range, less
from tilewright.ir.index import ONE, ZERO, Expr, Index, ceil_div, index
from tilewright.ir.nests import nest
from tilewright.ir.node import find
from tilewright.ir.stmt import Axis, Body, variables_of
from tilewright.ir.substitute import substitute
from tilewright.lower.accelerator.boxes import box_bounds
from tilewright.lower.firmware.nodes import ChipCall
from tilewright.lower.flatten import when
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.templates import LEVELS, placeholders

_MAX_SPLITS = 6


@dataclass(frozen=True)
class Form:
    """Describes one way to do an instruction's work with a template."""

    label: str
    template: str
    operands: Mapping[str, Expr]
    """The element, with a flat index, for each placeholder of an address, and perhaps a `value`."""
    operation: str = ""
    reduces: bool = False
    """Whether it folds each row into one element of `to`."""

    @property
    def arrays(self) -> dict[str, Load]:
        """Returns the operands that a call takes by their addresses."""
        return {name: each for name, each in self.operands.items() if name != "value" and isinstance(each, Load)}


@dataclass(frozen=True)
class _Box:
    """Holds the points at which an instruction works, and its operands at each."""

    extents: Mapping[str, int]
    conditions: tuple[Expr, ...]
    operands: Mapping[str, Expr]
    outer: Ranges

    @property
    def axes(self) -> list[Axis]:
        return [Axis(name, ZERO, index(extent)) for name, extent in self.extents.items()]

    @property
    def ranges(self) -> Ranges:
        return {**self.outer, **ranges_of(self.axes)}

    def step(self, operand: str, axis: str) -> int | None:
        """Returns by how many elements an address moves along an axis, or by how much a value grows, if evenly."""
        value = self.operands[operand]
        place = value if operand == "value" or not isinstance(value, Load) else value.indices[0]
        if isinstance(place, Cast) and is_integer(place.dtype):
            place = place.value
        return place.coefficient(axis) if isinstance(place, Index) else None if axis in place.variables else 0

    def rewritten(self, extents: Mapping[str, int], values: Mapping[str, Index], *more: Expr) -> "_Box":
        """Returns the same box in terms of other axes, of which those with one point are dropped."""
        box = replace(self, extents={name: extent for name, extent in extents.items() if extent != 1})
        single = {name: ZERO for name in extents if name not in box.extents}

        def tidy(value: Expr) -> Expr:
            return simplify(substitute(value, single), box.ranges)

        operands = {name: tidy(substitute(value, values)) for name, value in self.operands.items()}
        conditions = map(tidy, (*(substitute(each, values) for each in self.conditions), *more))
        return replace(box, operands=operands, conditions=unproven(conditions, box.ranges))


def box_calls(
    forms: Sequence[Form], axes: Sequence[Axis], conditions: Sequence[Expr], outer: Ranges, target: Accelerator
) -> Body:
    """Returns the calls that do the work where some constraints hold, in the form that needs the fewest."""
    plans = []
    for form in forms:
        whole = _Box({}, tuple(conditions), form.operands, outer).rewritten({a.name: a.stop.offset for a in axes}, {})
        box = _merged(_split(whole))
        if FALSE in box.conditions:
            return ()
        for inner in _inner_axes(form, box, target):
            calls = math.prod(extent for name, extent in box.extents.items() if name not in inner)
            plans.append(((calls, len(inner)), form, box, inner))
    return _calls(*min(plans, key=lambda plan: plan[0])[1:], target)


def _split(box: _Box) -> _Box:
    """Splits the axes that are divided somewhere into the quotient and the remainder."""
    for _ in range(_MAX_SPLITS):
        if not (found := next(_divided_axes(box), None)):
            break
        name, period, shift = found
        phase = simplify(shift - shift // period * period, box.ranges)
        extent = box.extents[name]
        high, low = f"{name}_high", f"{name}_low"
        latest = period - 1 if phase.terms else phase.offset
        parts = {high: ceil_div(index(extent + latest), period).offset, low: period}
        extents = {own: n for own, n in box.extents.items() if own != name} | parts
        value = index(high) * period + index(low) - phase
        box = box.rewritten(extents, {name: value}, *in_range(value, 0, extent))
    return box


def _divided_axes(box: _Box) -> Iterator[tuple[str, int, Index]]:
    """Yields each axis that some index divides, its steps from one quotient to the next, and what is added to it."""
    for value in find(Index, *box.operands.values(), *map(without_division, box.conditions)):
        for dividend, divisor in (atom.indices for atom in value.compounds if atom.form in ("//", "%")):
            factors = {name: factor for name in box.extents if (factor := dividend.coefficient(name) or 0) > 0}
            if factors and divisor.constant:
                name = min(factors, key=factors.__getitem__)
                if divisor.offset % (factor := factors[name]) == 0 and not name.endswith("_low" * 2):
                    yield name, divisor.offset // factor, (dividend - index(name) * factor) // factor


def _merged(box: _Box) -> _Box:
    """Joins the pairs of axes along which all operands go on evenly from one row to the next."""
    for high, low in permutations(box.extents, 2):
        length = box.extents[low]
        steps = [(box.step(name, high), box.step(name, low)) for name in box.operands]
        if low not in variables_of(box.conditions) and all(b is not None and a == b * length for a, b in steps):
            extents = {name: n * length if name == high else n for name, n in box.extents.items() if name != low}
            row = index(high) // length
            joined = box.rewritten(extents, {high: row, low: index(high) - row * length})
            if all(_is_bound(each, list(extents)) for each in joined.conditions if high in each.variables):
                return _merged(joined)
    return box


def _is_bound(condition: Expr, inner: Sequence[str | None]) -> bool:
    """Tells whether a condition bounds at most one of some axes, and does nothing else with them."""
    plain = without_division(condition)
    own = condition.variables.intersection(filter(None, inner))
    return not own or (len(own) == 1 and isinstance(plain, Constraint) and bool(plain.index.coefficient(*own)))


def _inner_axes(form: Form, box: _Box, target: Accelerator) -> list[tuple[str | None, ...]]:
    """Returns each choice of axes that one call can take, from the innermost. None stands for an extent of 1."""
    known = placeholders(form.template)

    def implied_step(name: str, level: str) -> float | None:
        """Returns the step that a template which names none takes for granted."""
        if name not in form.arrays:
            return 0
        if level == "rows":
            return target.memory(form.arrays[name].buffer.memory).row_bytes / form.arrays[name].dtype.itemsize
        return int(not (form.reduces and name == "to")) if level == "count" else None

    def fits(axis: str, level: str) -> bool:
        steps = {name: box.step(name, axis) for name in form.operands}
        if (steps["to"] == 0) != (form.reduces and level == "count") or (level != "count" and level not in known):
            return False
        return all(
            step is not None and step >= 0 and (f"{name}_{LEVELS[level]}" in known or step == implied_step(name, level))
            for name, step in steps.items()
        )

    choices: list[tuple[str | None, ...]] = [()]
    for level in LEVELS:
        axes = [axis for axis in reversed([*box.extents]) if fits(axis, level)]
        choices = [(*own, axis) for own in choices for axis in (*axes, None) if axis is None or axis not in own]
    return [choice for choice in choices if all(_is_bound(condition, choice) for condition in box.conditions)]


def _calls(form: Form, box: _Box, inner: Sequence[str | None], target: Accelerator) -> Body:
    """Returns the call along the inner axes, in loops over the others. It is skipped where it would be empty."""
    outer = [axis for axis in box.axes if axis.name not in inner]
    ranges = {**box.outer, **ranges_of(outer)}
    own = box_bounds([axis for axis in box.axes if axis.name in inner], box.conditions)
    loops = box_bounds(outer, own.guards)
    extents = {axis.name: simplify(axis.extent, ranges) for axis in own.axes}
    if any(interval(extent, ranges)[1] < 1 for extent in extents.values()):
        return ()
    corner = {axis.name: axis.start for axis in own.axes}
    first = replace(form, operands={n: simplify(substitute(x, corner), ranges) for n, x in box.operands.items()})
    numbers: dict[str, Index] = {}
    for (level, word), axis in zip(LEVELS.items(), inner, strict=True):
        numbers[level] = extents[axis] if axis else ONE
        for name in form.operands:
            size = form.arrays[name].dtype.itemsize if name in form.arrays else 1
            step = box.step(name, axis) if axis else int(level == "count" and name in form.arrays)
            numbers[f"{name}_{word}"] = index(size * (step or 0))
    has_points = unproven((less(0, extent) for extent in extents.values()), ranges)
    call = when(conjunction([*loops.mask, *has_points]), (_call(first, numbers, target),))
    return when(conjunction(loops.guards), nest(loops.axes, *call))


def _call(form: Form, numbers: Mapping[str, Index], target: Accelerator) -> ChipCall:
    """Returns the call of a template on the box that starts at its operands, given its extents and steps."""
    arrays = form.arrays
    dtype = next(arrays[name] for name in ("b", "a", "to") if name in arrays).dtype
    words = {"op": form.operation, "type": dtype.name}
    for name, element in arrays.items():
        words |= {f"{name}_memory": target.named(element.buffer.memory), f"{name}_type": element.dtype.name}
    known = {**numbers, **form.operands, "bytes": numbers["count"] * dtype.itemsize, "size": index(dtype.itemsize)}
    values = {name: known[name] for name in placeholders(form.template) if name in known and name not in arrays}
    names = *arrays, *values
    return ChipCall(form.label, form.template, (*words.items(),), names, (*arrays.values(),), (*values.values(),))
