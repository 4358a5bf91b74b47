"""What must hold after every step, whichever primitive took it."""

from collections.abc import Callable
from typing import Any, TypeVar

from tilewright.analysis.kinds import with_kinds
from tilewright.analysis.operands import intrinsic_problem
from tilewright.analysis.validate import init_problem, loop_problem
from tilewright.ir.program import Program
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block, Loop, Stmt, map_bodies, statements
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
    old, kept = set(map(id, program.body)), set(map(id, changed.body))
    replaced = statements(*(nest for nest in program.body if id(nest) not in kept))
    changed = _with_kinds(changed, {*old, *map(id, replaced)})

    def is_new(nest: Stmt) -> bool:
        return id(nest) not in old

    for site in sites(changed, Block, nests=is_new):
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


def _with_kinds(node: Any, unchanged: set[int]) -> Any:
    if id(node) in unchanged:
        return node
    node = map_bodies(node, lambda body: tuple(_with_kinds(child, unchanged) for child in body))
    return with_kinds(node) if isinstance(node, Block) else node
