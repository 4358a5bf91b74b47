"""Resolves the names, numbers and indices that are passed to a primitive, and words its refusals."""

import ast
import operator
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Any, Self

from tilewright.analysis.messages import message
from tilewright.analysis.uninitialized import unwritten_read
from tilewright.dialect.expressions import index_of
from tilewright.dialect.scope import Scope
from tilewright.dialect.syntax import ParseError, items
from tilewright.errors import ScheduleError
from tilewright.ir.buffer import Buffer, coordinate
from tilewright.ir.index import Index, has_data
from tilewright.ir.nests import has_data_bounds
from tilewright.ir.program import Program
from tilewright.ir.sites import Site, named, sites
from tilewright.ir.stmt import Block, Loop, Stmt, jumps_out


class MalformedStep(ScheduleError):
    """A step names something that does not exist, or has an argument of the wrong kind.

    Unlike an illegal step, this is always its caller's mistake, so no automatic rule may catch it.
    """


@dataclass(frozen=True)
class IndexMap:
    """A function from a buffer's coordinates to indices, as `transform_layout` takes it."""

    parameters: tuple[str, ...]
    indices: tuple[Index, ...]

    @classmethod
    def of_coordinates(cls, rank: int, indices: Sequence[Index]) -> Self:
        """Builds the map whose indices are written in terms of `ir.buffer.coordinate`."""
        return cls(tuple(str(coordinate(axis).name) for axis in range(rank)), tuple(indices))


def refusal(action: str, site: Site[Stmt], *details: str) -> ScheduleError:
    """Builds the error "cannot `action` of the program", with the user's line for the first statement at the site."""
    inner = [block.node for block in site.below(Block)]
    origin = next((node.origin for node in (*inner, site.node) if node.origin), None)
    return ScheduleError(message(f"cannot {action} of {site.program.name}", origin, *details))


def find_loop(program: Program, name: str) -> Site[Loop]:
    """Finds the loop that has a variable of this name, or raises an error that lists the loops."""
    if isinstance(name, str) and (site := named(program, Loop, name)):
        return site
    known = ", ".join(site.node.name for site in sites(program, Loop)) or "none"
    raise MalformedStep(f"{program.name} has no loop {name!r}. Its loops are: {known}.")


def find_block(program: Program, name: str) -> Site[Block]:
    """Finds the block of this name, or raises an error that lists the blocks."""
    if isinstance(name, str) and (site := named(program, Block, name)):
        return site
    known = ", ".join(site.node.name for site in sites(program, Block)) or "none"
    raise MalformedStep(f"{program.name} has no block {name!r}. Its blocks are: {known}.")


def find_buffer(program: Program, name: str) -> Buffer:
    """Finds the buffer of this name, or raises an error that lists the buffers."""
    if not isinstance(name, str) or name not in program.buffers:
        raise MalformedStep(f"{program.name} has no buffer {name!r}. Its buffers are: {', '.join(program.buffers)}.")
    return program.buffers[name]


def find_temporary(program: Program, name: str) -> Buffer:
    """Finds a buffer, and refuses one that belongs to the program's caller."""
    if (buffer := find_buffer(program, name)) in program.arguments:
        advice = "Stage it with s.cache_read or s.cache_write, and change the copy."
        raise ScheduleError(f"the storage of {name} belongs to the caller of {program.name}. {advice}")
    return buffer


def movable_loop(program: Program, name: str, action: str) -> Site[Loop]:
    """Finds a loop, and refuses one whose iterations cannot be rearranged."""
    site = find_loop(program, name)
    require_movable(site, action)
    return site


def require_movable(site: Site[Stmt], action: str) -> None:
    """Refuses a statement that a jump leaves, or that lies in loops whose bounds depend on data."""
    if jumps_out(site.node):
        raise refusal(action, site, "A break, continue or return jumps out of it.")
    if any(isinstance(outer.node, Loop) and has_data_bounds(outer.node) for outer in site.scope):
        raise refusal(action, site, "Its bounds, or those of a loop around it, depend on data.")


def require_initialized(
    program: Program, buffers: Collection[str], site: Site[Stmt], action: str, *advice: str
) -> None:
    """Refuses a step after which the program reads an element of some buffers before writing it."""
    if problem := unwritten_read(program, buffers):
        raise refusal(action, site, f"Afterwards, {problem}", *advice)


def region_of(block: Site[Block], at: str | None, action: str) -> Site[Stmt]:
    """Returns the statement directly inside the loop `at` that holds a block, or else the block's whole nest."""
    branches = [n for n, site in enumerate(block.scope[:-1]) if not isinstance(site.node, Loop)]
    nest = block.scope[branches[-1] + 1 :] if branches else block.scope
    if at is not None:
        position = next((n for n, s in enumerate(nest) if isinstance(s.node, Loop) and at in s.node.names), None)
        if position is None:
            find_loop(block.program, at)
            around = ", ".join(site.node.name for site in nest if isinstance(site.node, Loop)) or "none"
            raise refusal(action, block, f"Loop {at} is not one of the loops around the block, which are: {around}.")
        nest = nest[position + 1 :]
    require_movable(block, action)
    require_movable(nest[0], action)
    return nest[0]


def integer(value: Any, role: str, least: int | None = None) -> int:
    """Checks that an argument is an integer of a sensible size. `role` names it in the error."""
    try:
        number = operator.index(value)
    except TypeError:
        raise MalformedStep(f"{role} must be an integer, but it is {value!r}") from None
    if (least is not None and number < least) or abs(number) >= 1 << 40:
        raise MalformedStep(
            f"{role} must be from {-(1 << 40) if least is None else least} to 2**40, but it is {number}"
        )
    return number


def parse_indices(program: Program, text: Any, variables: Collection[str]) -> tuple[Sequence[str], list[Index]]:
    """Reads a step's argument as index expressions. Those of a map or a lambda come back with its parameters."""
    if isinstance(text, IndexMap):
        return text.parameters, parse_indices(program, text.indices, (*variables, *text.parameters))[1]
    if isinstance(text, Index):
        if unknown := text.variables.difference(variables, program.hints):
            raise MalformedStep(f"an index uses {', '.join(sorted(unknown))}, which cannot be used here.")
        if has_data(text):
            raise ScheduleError("an index depends on data.")
        return (), [text]
    if isinstance(text, list | tuple):
        return (), [value for item in text for value in parse_indices(program, item, variables)[1]]
    try:
        node = ast.parse(text if isinstance(text, str) else str(integer(text, "an index")), mode="eval").body
        formals = [formal.arg for formal in node.args.args] if isinstance(node, ast.Lambda) else []
        scope = Scope(sizes=frozenset(program.hints), variables=frozenset((*variables, *formals)))
        values = [index_of(item, scope) for item in items(node.body if isinstance(node, ast.Lambda) else node)]
    except (SyntaxError, ValueError, ParseError) as error:
        known = ", ".join((*variables, *program.hints)) or "none"
        raise MalformedStep(f"cannot read the index {text!r}: {error}. The variables here are: {known}.") from None
    if any(map(has_data, values)):
        raise ScheduleError(f"{text!r} is not an index: use +, -, *, //, %, min and max")
    return formals, values
