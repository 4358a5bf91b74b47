"""Liveness analysis of Python source: which variables carry a value out of each loop and branch."""

import ast
from collections.abc import Sequence
from functools import lru_cache

Names = frozenset[str]
NONE: Names = frozenset()


@lru_cache(maxsize=1 << 12)
def names_in(node: ast.AST, context: type) -> Names:
    """Returns the variables that a piece of syntax reads (`context` is `ast.Load`) or assigns (`ast.Store`)."""
    if isinstance(node, ast.Name):
        return frozenset({node.id}) if isinstance(node.ctx, context) else NONE
    if isinstance(node, ast.GeneratorExp | ast.ListComp | ast.SetComp | ast.DictComp):  # its variables are its own
        parts = (node.key, node.value) if isinstance(node, ast.DictComp) else (node.elt,)
        names = NONE.union(*(names_in(part, context) for part in parts))
        for clause in reversed(node.generators):
            names = names.union(*(names_in(test, context) for test in clause.ifs)) - names_in(clause.target, ast.Store)
            names |= names_in(clause.iter, context)
        return names
    if isinstance(node, ast.FunctionDef | ast.Lambda):
        if context is ast.Store:
            return frozenset({node.name}) if isinstance(node, ast.FunctionDef) else NONE
        read = NONE.union(*(names_in(part, context) for part in _parts(node)))
        return (read - own_names(node)) | names_in(node.args, context)
    return NONE.union(*(names_in(child, context) for child in ast.iter_child_nodes(node)))


def _parts(node: ast.FunctionDef | ast.Lambda) -> Sequence[ast.AST]:
    return node.body if isinstance(node, ast.FunctionDef) else [node.body]


def own_names(node: ast.FunctionDef | ast.Lambda) -> Names:
    """Returns the local variables of a function."""
    formals = (each.arg for each in ast.walk(node.args) if isinstance(each, ast.arg))
    return frozenset(formals).union(*(names_in(part, ast.Store) for part in _parts(node)))


def changed_names(body: Sequence[ast.stmt]) -> Names:
    """Returns the variables whose items are assigned to."""
    found = set()
    for node in (node for statement in body for node in ast.walk(statement)):
        if isinstance(node, ast.Subscript) and isinstance(node.ctx, ast.Store):
            while isinstance(node, ast.Subscript):
                node = node.value
            if isinstance(node, ast.Name):
                found.add(node.id)
    return frozenset(found)


def carried_variables(body: Sequence[ast.stmt]) -> dict[ast.stmt, Names]:
    """Returns the variables that each statement assigns, and that a later iteration or statement may read."""
    liveness = _Liveness(body)
    liveness.before(body, NONE, (NONE, NONE), True)
    return liveness.carried


def live_variables(body: Sequence[ast.stmt]) -> dict[ast.stmt, Names]:
    """Returns the variables that may be read after each statement, or inside it if it has a body."""
    liveness = _Liveness(body)
    liveness.before(body, NONE, (NONE, NONE), True)
    return liveness.live


def live_before(body: Sequence[ast.stmt], live: Names) -> Names:
    """Returns the variables that are live before some statements, given those that are `live` after them."""
    return _Liveness(body).before(body, live, (NONE, NONE), False)


class _Liveness:
    """Propagates the live variables backwards through a function's body."""

    def __init__(self, body: Sequence[ast.stmt]) -> None:
        self.carried: dict[ast.stmt, Names] = {}
        self.live: dict[ast.stmt, Names] = {}
        self._closures: dict[str, Names] = {}
        """The variables that each inner function reads. A use of the function counts as a read of these."""
        for node in (node for statement in body for node in ast.walk(statement)):
            if isinstance(node, ast.FunctionDef) or (
                isinstance(node, ast.Assign) and isinstance(node.value, ast.Lambda)
            ):
                for name in names_in(node, ast.Store):
                    self._closures[name] = self._closures.get(name, NONE) | names_in(node, ast.Load)

    def _read(self, node: ast.AST) -> Names:
        names = names_in(node, ast.Load)
        while (more := names.union(*(self._closures.get(name, NONE) for name in names))) != names:
            names = more
        return names

    def before(self, nodes: Sequence[ast.stmt], live: Names, exits: tuple[Names, Names], records: bool) -> Names:
        """Returns the variables that are live before some statements, given those that are `live` after them.

        `exits` has the variables that are live after a `break` and after a `continue`. With `records`, the results are
        stored in `carried`.
        """
        for node in reversed(nodes):
            written = names_in(node, ast.Store)
            if records:
                self.carried[node] = live & written
                self.live[node] = live if isinstance(node, ast.Expr | ast.Assign) else live | self._read(node)
            match node:
                case ast.If(test, then, otherwise):
                    live = self._read(test).union(
                        *(self.before(side, live, exits, records) for side in (then, otherwise))
                    )
                case ast.For(iter=header) | ast.While(test=header):
                    targets = names_in(node.target, ast.Store) if isinstance(node, ast.For) else NONE
                    head = live if isinstance(node, ast.For) else live | self._read(header)
                    head |= self.before(node.body, head, (live, head), False) - targets
                    if records:
                        self.carried[node] = head & written
                        self.before(node.body, head, (live, head), True)
                    live = head | self._read(header)
                case ast.Break() | ast.Continue():
                    live = exits[isinstance(node, ast.Continue)]
                case ast.Return():
                    live = self._read(node)
                case ast.AugAssign():
                    live = live | written | self._read(node)
                case ast.FunctionDef(args=formals) | ast.Assign(value=ast.Lambda(args=formals)):
                    live = live - written | self._read(formals)
                case ast.Assign() | ast.AnnAssign(value=ast.expr()):
                    live = live - written | self._read(node)
                case _:
                    live |= self._read(node)
        return live
