"""Translating a region of C, which is called a static control part (SCoP), into a flat program."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, replace

from pycparser import c_ast, c_parser

from tilewright.frontend.c.declarations import CVariable, EnclosingScopes
from tilewright.frontend.c.preprocess import PragmaRegion, TranslationUnit
from tilewright.frontend.c.shapes import delinearized, expected_sizes, require_bounds, rows_reached
from tilewright.frontend.c.statements import RegionTranslator
from tilewright.frontend.python.builder import Builder, Findings
from tilewright.frontend.python.source import Refusal
from tilewright.ir.accesses import accesses, by_buffer, program_context
from tilewright.ir.index import Index, evaluate
from tilewright.ir.program import ArrayParameter, Program, Size
from tilewright.ir.stmt import Origin, touched_by, written_by
from tilewright.limits import TOO_DEEP, too_deep
from tilewright.normalize.liveness import with_private_scalars


@dataclass(frozen=True)
class Scop:
    """Holds a region's program, and what the C around it must pass in."""

    program: Program
    """The program, whose parameters are the C variables of the same names."""
    variables: Mapping[str, CVariable]
    """Every variable that is declared outside the region, including the sizes."""
    extents: Mapping[str, tuple[int | None, ...]]
    """The constant extents that the program takes each variable to have."""
    measured: Mapping[str, str]
    """The sizes that the calling C computes, each with its C expression."""
    derived: Mapping[str, Index]
    """The other sizes, which are the numbers of rows behind pointers, in terms of the measured ones."""


def read_scop(unit: TranslationUnit, region: PragmaRegion, hints: Mapping[str, int], strict: bool) -> Scop:
    """Translates a region. `hints` are the typical values that the user has given for sizes."""
    origin = Origin(str(unit.path), region.first_line, unit.lines[region.first_line - 1].strip())
    try:
        return _read(unit, region, Builder(Findings(), origin, strict), hints, strict)
    except Refusal as refusal:
        raise refusal.at(origin) from None
    except RecursionError:
        raise Refusal(TOO_DEEP).at(origin) from None
    except c_parser.ParseError as error:
        found = re.search(r":(\d+)(?::\d+)?: (.*)", str(error))
        line = min(max(int(found[1]), region.first_line), region.last_line) if found else region.first_line
        place = replace(origin, line=line, text=unit.lines[line - 1].strip())
        raise Refusal(f"cannot parse the region: {found[2] if found else error}").at(place) from None


def _read(
    unit: TranslationUnit, region: PragmaRegion, builder: Builder, hints: Mapping[str, int], strict: bool
) -> Scop:
    origin = builder.origin
    for number in range(region.first_line + 1, region.last_line):
        if re.match(r"\s*#(?!\s*pragma\b)", text := unit.lines[number - 1]):
            place = replace(origin, line=number, text=text.strip())
            raise Refusal("a region cannot hold preprocessor directives", "Move it outside.").at(place)
    surroundings = EnclosingScopes(unit, region)
    body = surroundings.parse_region(unit.tokens[region.start : region.stop])
    if too_deep([body], iter):
        raise Refusal(TOO_DEEP, "Keep parts of it in variables.")
    for node in body.block_items or ():
        if isinstance(node, c_ast.Decl) and node.name in surroundings.words[region.stop : surroundings.function.stop]:
            raise Refusal(f"{node.name} is declared in the region and used after it", "Declare it before the region.")
    reader = RegionTranslator(builder, unit, surroundings, body)
    reader.statement(body)
    variables = {name: outside.variable for name, outside in reader.outside.items()}
    parameters = tuple(
        ArrayParameter(name, outside.buffer) for name, outside in reader.outside.items() if outside.buffer
    )
    scope = builder.scope
    program = Program(
        f"line_{region.first_line}",
        parameters,
        tuple(scope.body),
        tuple(scope.temporaries),
        tuple(builder.sizes),
        strict=strict,
        origin=origin,
    )
    needed = {name for name, variable in variables.items() if not variable.is_local or surroundings.is_used_later(name)}
    program = with_private_scalars(program, needed)
    program = replace(program, parameters=tuple(p for p in parameters if p.name in touched_by(program)))
    if unaddressed := [name for name in written_by(program) if name in variables and not variables[name].has_address]:
        raise Refusal(f"{min(unaddressed)} is a register variable whose value is needed", "Remove the word register.")
    program = require_bounds(delinearized(program, builder, reader.sizes), builder)

    found = by_buffer(accesses(program.body, program_context(program)))
    rows = {
        str(b.shape[0].name): rows_reached(found[b.name], program)
        for b in program.inputs
        if b.shape and reader.sizes.get(b.shape[0].name or "") == ""
    }
    derived = {name: rows.get(name, Index((), 0)) for name, expression in reader.sizes.items() if not expression}
    declared = {name: tuple(map(reader.constant_extent, variable.type.extents)) for name, variable in variables.items()}
    claimed = {
        b.name: first
        for b in program.inputs
        if len(b.shape) == len(declared[b.name]) > 0 and (first := declared[b.name][0])
    }
    expected = expected_sizes(program, claimed) | {name: hints[name] for name in hints if name in reader.sizes}
    expected |= {name: evaluate(value, expected) for name, value in derived.items()}
    extents = {name: (None, *own[1:]) if variables[name].type.is_pointer else own for name, own in declared.items()}
    measured = {name: expression for name, expression in reader.sizes.items() if expression}
    return Scop(
        replace(program, sizes=tuple(Size(*item) for item in expected.items())), variables, extents, measured, derived
    )
