"""What must hold after every step, whichever primitive took it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar

from tilewright.analysis.kinds import with_kinds
from tilewright.analysis.operands import intrinsic_problem
from tilewright.analysis.validate import init_problem, loop_problem
from tilewright.ir.inits import reducing_variables
from tilewright.ir.node import Node, remembered
from tilewright.ir.program import Program
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block, Body, Loop, Stmt, bodies, header, map_bodies, statements, touched_by
from tilewright.schedule.handles import refusal
from tilewright.schedule.reshape import decomposed

R = TypeVar("R")

_KINDS = {
    "parallel": "parallelize loop {}",
    "vector": "vectorize loop {}",
    "unrolled": "unroll loop {}",
    "thread": "bind loop {}",
}


def take_step(program: Program, step: Callable[[Program], tuple[Program, R]]) -> tuple[Program, R]:
    """Takes a step and checks its outcome. An init that the step would disturb becomes a block of its own first."""
    changed, result = step(program)
    undisturbed = _undisturbed(program, changed)

    def is_new(node: Stmt) -> bool:
        return id(node) not in undisturbed

    changed = _with_kinds(changed, undisturbed | {id(site.node) for site in sites(program, Stmt, enters=is_new)})
    for site in sites(changed, Block, enters=is_new):
        block = site.node
        if problem := init_problem(site):
            if inits := {node.name for node in statements(program) if isinstance(node, Block) and node.init}:
                return take_step(
                    _with_kinds(decomposed(program, [block.name] if block.name in inits else sorted(inits)), set()),
                    step,
                )
            raise refusal(f"change block {block.name}", site, f"Afterwards it {problem}.")
        if problem := intrinsic_problem(site):
            raise refusal(f"change the tensorized block {block.name}", site, problem)
    for loop in sites(changed, Loop, lambda node: node.kind != "serial", is_new):
        if problem := loop_problem(loop):
            raise refusal(_KINDS[loop.node.kind].format(loop.node.name), loop, problem)
    return changed, result


def _undisturbed(before: Node, after: Node, redeclared: frozenset[str] = frozenset()) -> set[int]:
    """The identities of the statements that a step has left as they were, inside the same loops and declarations."""
    found: set[int] = set()
    for old, new in zip(bodies(before), bodies(after), strict=True):
        kept = set(map(id, old)).intersection(map(id, new))
        found |= (
            kept.difference(id(node) for node in new if not redeclared.isdisjoint(touched_by(node)))
            if redeclared
            else kept
        )
        if len(old) == len(new) == len(kept) + 1:
            first, second = (next(node for node in body if id(node) not in kept) for body in (old, new))
            if _frame(first) == _frame(second) and not _is_anchor(second):
                found |= _undisturbed(first, second, redeclared | _redeclared(first, second))
    return found


def _frame(node: Stmt) -> Stmt:
    return replace(node, body=(), temporaries=()) if isinstance(node, Loop | Block) else header(node)


def _redeclared(first: Stmt, second: Stmt) -> set[str]:
    """The temporaries that only one of the two declares."""
    old, new = ({id(buffer): buffer for buffer in getattr(node, "temporaries", ())} for node in (first, second))
    return {(old | new)[key].name for key in old.keys() ^ new.keys()}


def _is_anchor(node: Stmt) -> bool:
    """Whether an init runs before this loop, so that it depends on every statement inside."""
    return isinstance(node, Loop) and not _reducing(node).isdisjoint(node.names)


@remembered
def _reducing(node: Stmt) -> frozenset[str]:
    own = reducing_variables(node) if isinstance(node, Block) and node.init else frozenset()
    return own.union(*(_reducing(inner) for body in bodies(node) for inner in body))


def _with_kinds(node: Any, unchanged: set[int]) -> Any:
    def visit(body: Body) -> Body:
        return tuple([child if id(child) in unchanged else _with_kinds(child, unchanged) for child in body])

    node = map_bodies(node, visit)
    return with_kinds(node) if isinstance(node, Block) else node
