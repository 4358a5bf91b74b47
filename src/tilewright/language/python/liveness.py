"""Which variables carry a value across each loop and branch."""

import ast
from collections.abc import Sequence
from functools import lru_cache

Names = frozenset[str]
NONE: Names = frozenset()


@lru_cache(maxsize=1 << 12)
def names_in(node: ast.AST, context: type) -> Names:
    if isinstance(node, ast.Name):
        return frozenset({node.id}) if isinstance(node.ctx, context) else NONE
    if isinstance(node, ast.GeneratorExp | ast.ListComp):  # its variables are its own
        names = names_in(node.elt, context)
        for clause in reversed(node.generators):
            names = names.union(*(names_in(test, context) for test in clause.ifs)) - names_in(clause.target, ast.Store)
            names |= names_in(clause.iter, context)
        return names
    return NONE.union(*(names_in(child, context) for child in ast.iter_child_nodes(node)))


def carried_variables(body: Sequence[ast.stmt]) -> dict[ast.stmt, Names]:
    """For each loop or `if`, the variables that it assigns and that a later iteration or statement may read."""
    carried: dict[ast.stmt, Names] = {}
    _before_all(body, NONE, (NONE, NONE), carried)
    return carried


def _before_all(
    nodes: Sequence[ast.stmt], live: Names, exits: tuple[Names, Names], carried: dict[ast.stmt, Names] | None
) -> Names:
    """What is live before some statements, given what is after them, after a `break` and after a `continue`."""
    for node in reversed(nodes):
        read, written = names_in(node, ast.Load), names_in(node, ast.Store)
        match node:
            case ast.If(test, then, otherwise):
                if carried is not None:
                    carried[node] = live & written
                sides = (_before_all(side, live, exits, carried) for side in (then, otherwise))
                live = names_in(test, ast.Load).union(*sides)
            case ast.For(iter=header) | ast.While(test=header):
                targets = names_in(node.target, ast.Store) if isinstance(node, ast.For) else NONE
                head = live if isinstance(node, ast.For) else live | names_in(header, ast.Load)
                head |= _before_all(node.body, head, (live, head), None) - targets
                if carried is not None:
                    carried[node] = head & written
                    _before_all(node.body, head, (live, head), carried)
                live = head | names_in(header, ast.Load)
            case ast.Break() | ast.Continue():
                live = exits[isinstance(node, ast.Continue)]
            case ast.Return():
                live = read
            case ast.AugAssign(target):
                live = live | names_in(target, ast.Store) | read
            case ast.Assign(targets=places):
                live = live.difference(*(names_in(place, ast.Store) for place in places)) | read
            case ast.AnnAssign(target, _, ast.expr()):
                live = live - names_in(target, ast.Store) | read
            case _:
                live |= read
    return live
