"""Inferring the shapes of a region's arrays from its subscripts, and the sizes to expect."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.source import Refusal
from tilewright.ir.accesses import Access, accesses, by_buffer, program_context
from tilewright.ir.bounds import ranges_of, simplify, size_ranges, symbolic_bound
from tilewright.ir.buffer import Buffer
from tilewright.ir.conditions import variable_bounds
from tilewright.ir.expr import (
    FALSE,
    Constraint,
    Junction,
    Load,
    conjunction,
    conjuncts,
    equal,
    in_range,
    is_affine,
    negation,
)
from tilewright.ir.index import ONE, ZERO, Expr, Index, greatest, has_data, index, least, of_atom, product
from tilewright.ir.program import ArrayParameter, Program, Size
from tilewright.ir.substitute import replace_accesses, substitute
from tilewright.polyhedra.sets import project, solve

_LARGE_STRIDE = 8
_ARRAY_HINT = 1000
_COUNT_HINT = 100
"""What a size is expected to be if it bounds a subscript, and if it only counts repetitions."""


def _factors(value: Index, loops: Sequence[str]) -> list[tuple[Index, Index]]:
    """Splits a subscript into a sum of (stride, part), where each stride is a product of sizes and a number."""
    parts = [(ONE, index(value.offset))]
    for atom, factor in value.terms:
        members = [of_atom(atom)] if isinstance(atom, str) or atom.form != "*" else atom.indices
        moving = [member for member in members if not member.variables.isdisjoint(loops)]
        stride = product(member for member in members if member not in moving)
        parts.append((stride * abs(factor), product(moving) * (1 if factor > 0 else -1)))
    return parts


def _strides(found: Sequence[Access]) -> list[Index]:
    """Returns the strides of a flat array's rows, largest first, or nothing unless each divides the one before."""
    terms = (term for access in found for term in _factors(access.indices[0], access.context.names))
    strides = {stride for stride, part in terms if part.terms and (stride.terms or stride.offset >= _LARGE_STRIDE)}
    ordered = sorted(strides, key=lambda stride: (len(_members(stride)[0]), _members(stride)[1]), reverse=True)
    return ordered if all(_quotient(a, b) for a, b in pairwise(ordered)) else []


def _members(monomial: Index) -> tuple[list[Index], int]:
    if not monomial.terms:
        return [], monomial.offset
    ((atom, factor),) = monomial.terms
    return [of_atom(atom)] if isinstance(atom, str) or atom.form != "*" else list(atom.indices), factor


def _quotient(monomial: Index, divisor: Index) -> Index | None:
    (rest, factor), (needed, scale) = _members(monomial), _members(divisor)
    for member in needed:
        if member not in rest:
            return None
        rest.remove(member)
    return product(rest) * (factor // scale) if factor % scale == 0 else None


def _coordinates(value: Index, strides: Sequence[Index]) -> tuple[Index, ...]:
    """Splits a flat subscript into one for each stride.

    Each term goes to the largest stride that divides it, and the constant to the nearest multiple of a stride.
    """
    coordinates = [ZERO] * len(strides)
    offset = value.offset
    for term in (Index((term,), 0) for term in value.terms):
        axis = next(n for n, stride in enumerate(strides) if _quotient(term, stride))
        coordinates[axis] += _quotient(term, strides[axis]) or ZERO
    for axis, stride in enumerate(strides):
        if stride.constant:
            steps = (2 * offset + stride.offset) // (2 * stride.offset) if stride != ONE else offset
            coordinates[axis] += steps
            offset -= steps * stride.offset
    return tuple(coordinates)


def delinearized(program: Program, builder: Builder, sizes: dict[str, str]) -> Program:
    """Turns `A[i * n + j]` into `A[i, j]`. The address stays the same, and `require_bounds` ensures `j < n`."""
    for name, found in by_buffer(accesses(program.body, program_context(program))).items():
        flat = found[0].buffer
        if flat not in program.inputs or len(flat.shape) != 1 or any(has_data(a.indices[0]) for a in found):
            continue
        strides = [*_strides(found), ONE]
        extents = [_quotient(a, b) or ONE for a, b in pairwise(strides)]
        split = [(access, _coordinates(access.indices[0], strides)) for access in found]
        if not extents or not all(is_affine(value) for _, values in split for value in values):
            continue
        if all(is_affine(access.indices[0]) for access in found):
            claims = (
                (a, c)
                for a, values in split
                for v, n in zip(values[1:], extents, strict=True)
                for c in in_range(v, 0, n)
            )
            if any(not _holds_at_small_sizes(access, claim) for access, claim in claims):
                continue
        rows = builder.name(f"{name}_rows")
        sizes[rows] = ""
        builder.sizes.append(Size(rows, 0))
        shaped = Buffer(name, flat.dtype, (index(rows), *extents))
        program = replace_accesses(program, name, lambda at, b=shaped, s=strides: Load(b, _coordinates(at[0], s)))  # type: ignore[misc]
        parameters = tuple(ArrayParameter(name, shaped) if p.name == name else p for p in program.parameters)
        program = replace(program, parameters=parameters, sizes=tuple(builder.sizes))
    return program


def _holds_at_small_sizes(access: Access, claim: Expr) -> bool:
    """Tells whether a claim holds for all instances of an access when the sizes are small."""
    sizes = dict.fromkeys(access.context.sizes, index(_LARGE_STRIDE // 2))
    return solve(substitute(condition, sizes) for condition in (negation(claim), *access.context.constraints)) is None


def require_bounds(program: Program, builder: Builder) -> Program:
    """Requires sizes that keep each subscript inside its extent. For other sizes the original loops run."""
    for access in accesses(program.body, program_context(program)):
        builder.context = replace(access.context, certain=True)
        builder.origin = access.context.origin or builder.origin
        for value, extent in zip(access.indices, access.buffer.shape, strict=True):
            if _depends_on_data(access, value):
                continue
            claim = conjunction(in_range(value, 0, extent))
            subject = f"a subscript of {access.buffer.name}"
            try:
                if not builder.demand(claim, "index", f"{subject} is out of range"):
                    raise Refusal(f"{subject} is not affine")
            except Refusal as refusal:
                raise refusal.at(builder.origin) from None
    return replace(program, requirements=tuple(builder.requirements.values()))


def _depends_on_data(access: Access, value: Index) -> bool:
    unknown = (axis.name for axis in access.context.axes if has_data(axis.start) or has_data(axis.stop))
    return has_data(value) or not value.variables.isdisjoint(unknown)


def rows_reached(found: Sequence[Access], program: Program) -> Index:
    """Returns how many rows of an array the accesses reach, in terms of the sizes."""
    ends: list[Index] = []
    for access in found:
        value = access.indices[0]
        context = access.context
        if _depends_on_data(access, value):
            refusal = Refusal(f"cannot tell how far the pointer {access.buffer.name} reaches, so it may overlap others")
            raise refusal.at(context.origin) if context.origin else refusal
        rows = project([equal(index("row'"), value), *context.constraints], ["row'", *program.hints], exact=False)
        if rows == FALSE:
            continue
        pieces = rows.operands if isinstance(rows, Junction) and rows.word == "or" else (rows,)
        for piece in pieces:
            limits = [c for c in conjuncts(piece) if isinstance(c, Constraint)]
            sides = [*(c.index for c in limits), *(-c.index for c in limits if c.equality)]
            _, stops = variable_bounds(sides, "row'")
            hull = symbolic_bound(value, ranges_of(context.axes), size_ranges(program), True)
            ends.append(least(*stops, *([hull + 1] if hull else [])))
    return simplify(greatest(0, *ends), size_ranges(program))


def expected_sizes(program: Program, declared: Mapping[str, int]) -> dict[str, int]:
    """Guesses each size to be as large as the arrays allow. `declared` has the rows that pointers claim to have."""
    limits: dict[str, list[int]] = {}
    for access in accesses(program.body, program_context(program)):
        for axis, (value, extent) in enumerate(zip(access.indices, access.buffer.shape, strict=True)):
            room = extent.constant or (declared.get(access.buffer.name) if axis == 0 else None)
            top = symbolic_bound(value, ranges_of(access.context.axes), size_ranges(program), True) or ZERO
            for size in top.variables | extent.variables:
                factor = top.coefficient(size) or 0
                limits.setdefault(size, [])
                if room and factor > 0 and len(top.terms) == 1:
                    limits[size].append(max((room - 1 - top.offset) // factor, 1))
    return {name: min(limits[name], default=_ARRAY_HINT) if name in limits else _COUNT_HINT for name in program.hints}
