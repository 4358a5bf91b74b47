"""Checks and restores what must hold after every step, whichever primitive took it."""

import operator
from collections.abc import Callable
from dataclasses import replace
from itertools import compress, count
from typing import Any, TypeVar

from tilewright.analysis.kinds import with_kinds
from tilewright.analysis.operands import intrinsic_problem
from tilewright.analysis.validate import call_problem, init_problem, loop_problem
from tilewright.ir.calls import HostCall
from tilewright.ir.inits import reducing_variables
from tilewright.ir.memoization import remembered
from tilewright.ir.node import N, Node, find
from tilewright.ir.program import Program
from tilewright.ir.sites import Site, top_site
from tilewright.ir.stmt import Block, Body, Loop, Stmt, bodies, header, map_bodies, statements, touched_by, with_body
from tilewright.schedule.edits import decompose_inits
from tilewright.schedule.handles import refusal

R = TypeVar("R")

_Changes = dict[tuple[int, int], "_Changes"]
"""The changed statements in a node by their branch and position, each with the changes inside it."""

_KINDS = {
    "parallel": "parallelize loop {}",
    "vector": "vectorize loop {}",
    "unrolled": "unroll loop {}",
    "thread": "bind loop {}",
}


def take_step(program: Program, step: Callable[[Program], tuple[Program, R]]) -> tuple[Program, R]:
    """Takes a step, and checks the statements that it has changed.

    An init that the step would disturb becomes a block of its own first.
    """
    changed, result = step(program)
    if gone := {buffer.name for buffer in program.temporaries} - {buffer.name for buffer in changed.temporaries}:
        changed = _without_prefetches(changed, gone)
    changes = _changes(program, changed)
    changed = _with_kinds(changed, changes)
    new = [site for (_, n), inner in changes.items() for site in _changed_sites(top_site(changed, n), inner)]
    for site in [site for site in new if isinstance(site.node, Block)]:
        block = site.node
        if problem := init_problem(site):
            if inits := {node.name for node in statements(program) if isinstance(node, Block) and node.init}:
                separate = decompose_inits(program, [block.name] if block.name in inits else sorted(inits))
                return take_step(_with_kinds(separate, _everything(separate)), step)
            raise refusal(f"change block {block.name}", site, f"Afterwards it {problem}.")
        if problem := intrinsic_problem(site):
            raise refusal(f"change the tensorized block {block.name}", site, problem)
    for site in [site for site in new if isinstance(site.node, HostCall)]:
        if problem := call_problem(site.node):
            raise refusal(f"change the call of {site.node.function}", site, f"Afterwards it fails, since {problem}.")
    for site in [site for site in new if isinstance(site.node, Loop)]:
        if problem := loop_problem(site):
            raise refusal(_KINDS[site.node.kind].format(site.node.name), site, problem)
    return changed, result


def _without_prefetches(node: N, buffers: set[str]) -> N:
    """Drops the hints for some buffers, which a step has removed or moved into a loop."""
    if not any(loop.prefetches for loop in find(Loop, node)):
        return node
    node = map_bodies(node, lambda body: tuple(_without_prefetches(child, buffers) for child in body))
    if isinstance(node, Loop):
        return replace(node, prefetches=tuple(hint for hint in node.prefetches if hint[0] not in buffers))
    return node


def _changes(before: Node, after: Node, redeclared: frozenset[str] = frozenset()) -> _Changes:
    """Finds the statements that a step has not left as they were, inside the same loops and declarations."""
    found: _Changes = {}
    for branch, (old, new) in enumerate(zip(bodies(before), bodies(after), strict=True)):
        places = _new_positions(old, new)
        # If one statement has replaced one with the same heading, only parts of it may have changed.
        edited = places[0] if len(old) == len(new) and len(places) == 1 else None
        if redeclared:
            places = sorted({*places, *(n for n, node in enumerate(new) if redeclared & touched_by(node))})
        for position in places:
            first = old[position] if position == edited else None
            second = new[position]
            if first and _frame(first) == _frame(second) and not _is_anchor(second):
                found[branch, position] = _changes(first, second, redeclared | _redeclared(first, second))
            else:
                found[branch, position] = _everything(second)
    return found


def _new_positions(old: Body, new: Body) -> list[int]:
    """Finds where a body has statements that the old one lacks."""
    start = _common_start(old, new)
    end = _common_start(old[start:][::-1], new[start:][::-1])
    places = range(start, len(new) - end)
    others = old[start : len(old) - end]
    kept = set(others) if len(others) > 1 else ()
    return [n for n in places if new[n] not in kept]


def _common_start(first: Body, second: Body) -> int:
    return next(compress(count(), map(operator.is_not, first, second)), min(len(first), len(second)))


@remembered
def _everything(node: Node) -> _Changes:
    """Counts every statement in a node as changed."""
    inside = enumerate(bodies(node))
    return {(branch, n): _everything(child) for branch, body in inside for n, child in enumerate(body)}


def _changed_sites(site: Site[Stmt], changes: _Changes) -> list[Site[Any]]:
    found = [site]
    for place, inner in changes.items():
        found += _changed_sites(site.child(*place), inner)
    return found


def _frame(node: Stmt) -> Stmt:
    """Returns what a statement means to those inside it, except for its declarations."""
    return replace(node, body=(), temporaries=()) if isinstance(node, Loop | Block) else header(node)


def _redeclared(first: Stmt, second: Stmt) -> set[str]:
    """Returns the temporaries that only one of two statements declares."""
    old, new = (set(getattr(node, "temporaries", ())) for node in (first, second))
    return {buffer.name for buffer in old ^ new}


def _is_anchor(node: Stmt) -> bool:
    """Tells whether an init runs before this loop, so that it depends on every statement inside."""
    return isinstance(node, Loop) and not _reducing(node).isdisjoint(node.names)


@remembered
def _reducing(node: Stmt) -> frozenset[str]:
    own = reducing_variables(node) if isinstance(node, Block) and node.init else frozenset()
    return own.union(*(_reducing(inner) for body in bodies(node) for inner in body))


def _with_kinds(node: Any, changes: _Changes) -> Any:
    """Derives the kinds of the changed blocks' iterators again."""
    for (branch, position), inner in changes.items():
        body = bodies(node)[branch]
        if (child := _with_kinds(body[position], inner)) is not body[position]:
            node = with_body(node, branch, (*body[:position], child, *body[position + 1 :]))
    return with_kinds(node) if isinstance(node, Block) else node
