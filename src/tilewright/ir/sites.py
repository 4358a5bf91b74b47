"""Finds statements in a program, and puts others in their place."""

from collections.abc import Callable, Iterator, Set
from dataclasses import dataclass, field, replace
from itertools import compress, count
from typing import Any, Generic, TypeVar

from tilewright.ir.accesses import (
    Access,
    Context,
    accesses_of,
    block_context,
    contexts_of,
    inner_contexts,
    own_accesses,
    program_context,
)
from tilewright.ir.buffer import Buffer
from tilewright.ir.memoization import lazy_property, remembered
from tilewright.ir.node import Node, contains
from tilewright.ir.program import Program
from tilewright.ir.stmt import Axis, Block, Body, Loop, Measure, Stmt, bodies, touched_by, with_body

S = TypeVar("S", bound=Stmt, covariant=True)
T = TypeVar("T", bound=Stmt)

Label = tuple[type[Stmt], str]
"""`(Loop, name)` for a loop variable, and `(Block, name)` for a block."""


@dataclass(frozen=True, eq=False)
class Site(Generic[S]):
    """A cursor into a program: one statement, with the path that leads to it."""

    program: Program
    node: S
    parent: "Site[Stmt] | None"
    branch: int
    """Which of the parent's bodies holds it."""
    position: int
    _children: dict[tuple[int, int], "Site[Stmt]"] = field(default_factory=dict, init=False, repr=False)
    """The child sites that have been asked for, kept for what they have cached."""

    @property
    def siblings(self) -> Body:
        """The list of statements that holds it."""
        return bodies(self.parent.node if self.parent else self.program)[self.branch]

    @lazy_property
    def path(self) -> tuple["Site[Stmt]", ...]:
        """The statements around it, outermost first, and then itself."""
        return (*(self.parent.path if self.parent else ()), self)

    @lazy_property
    def scope(self) -> tuple["Site[Stmt]", ...]:
        """The part of `path` inside the nearest enclosing block that has iterators, or statement that measures."""
        outer = self.parent
        closed = outer is None or (isinstance(outer.node, Block) and bool(outer.node.iterators)) or outer._is_outline
        return (self,) if closed or outer is None else (*outer.scope, self)

    @property
    def _is_outline(self) -> bool:
        return contains(Measure, self.node)

    @property
    def loops(self) -> list[Loop]:
        """The loops around it in its scope."""
        return [site.node for site in self.scope[:-1] if isinstance(site.node, Loop)]

    @property
    def private_loops(self) -> list[Loop]:
        """The innermost loops around it that hold nothing else."""
        outer = self.parent
        if outer and isinstance(outer.node, Loop) and len(self.siblings) == 1:
            return [*outer.private_loops, outer.node]
        return []

    @lazy_property
    def context(self) -> Context:
        """Its context, in terms of the loops of its `scope` and the iterators of the block around these."""
        outer = self.parent._inner_contexts[self.branch] if self.parent else program_context(self.program)
        return outer.at(self.position)

    @lazy_property
    def _inner_contexts(self) -> list[Context]:
        if self._is_outline:
            return [program_context(self.program)] * len(bodies(self.node))
        if isinstance(self.node, Block) and self.node.iterators:
            return [block_context(self.node, program_context(self.program))]
        return [context for _, context in inner_contexts(self.node, self.context)]

    @lazy_property
    def inside(self: "Site[Loop | Block]") -> Context:
        """The context of a loop's or a block's body, in terms of the same loops as `context`."""
        return self.context.inside(self.node)

    @property
    def axes(self) -> list[Axis]:
        """The variables that it can use besides the sizes: those of `context`, without the counters of `while`s."""
        return [axis for axis in self.context.axes if not axis.name.endswith("'")]

    @lazy_property
    def accesses(self) -> list[Access]:
        """The accesses of the statement and of those under it."""
        return accesses_of(self.node, self.context)

    def uses(self, buffers: Set[str]) -> list[Access]:
        """Lists its accesses to some buffers. The statements that have none cost no time."""

        def enters(node: Stmt) -> bool:
            return not buffers.isdisjoint(touched_by(node))

        users = contexts_of(self.node, self.context, enters) if enters(self.node) else ()
        return [access for user in users for access in own_accesses(*user, only=buffers)]

    def children(self, test: Callable[[Stmt], bool] = bool) -> Iterator["Site[Stmt]"]:
        """Yields the statements directly inside it that pass a test."""
        for branch, body in enumerate(bodies(self.node)):
            for position in compress(count(), map(test, body)):
                yield self.child(branch, position)

    def child(self, branch: int, position: int) -> "Site[Stmt]":
        """Returns the statement at a position in one of its bodies."""
        if (child := self._children.get((branch, position))) is None:
            node = bodies(self.node)[branch][position]
            child = self._children[branch, position] = Site(self.program, node, self, branch, position)
        return child

    def below(self, kind: type[T], enters: Callable[[Stmt], bool] = bool) -> list["Site[T]"]:
        """Lists the statements of a class at or under this one, in program order. It skips what `enters` rejects."""
        found: list[Any] = [self] if isinstance(self.node, kind) else []
        for branch, body in enumerate(bodies(self.node)):
            for position, node in enumerate(body):
                if enters(node):
                    found += self.child(branch, position).below(kind, enters)
        return found

    def sibling(self, position: int) -> "Site[Stmt]":
        """Returns the statement at another position of the same body."""
        return self.parent.child(self.branch, position) if self.parent else top_site(self.program, position)

    def through(self, last: "Site[Stmt]") -> list["Site[Stmt]"]:
        """Lists the statements of its body from itself to a later one."""
        return [self.sibling(position) for position in range(self.position, last.position + 1)]

    def replaced(self, *new: Stmt, declaring: tuple[Buffer, ...] = (), count: int = 1) -> Program:
        """Returns the program with `count` statements from here replaced.

        New temporaries go to the nearest loop or block around them.
        """
        body = (*self.siblings[: self.position], *new, *self.siblings[self.position + count :])
        if self.parent is None:
            return replace(self.program, body=body, temporaries=self.program.temporaries + declaring)
        owner = self.parent.node
        if isinstance(owner, Loop | Block):
            return self.parent.replaced(replace(owner, body=body, temporaries=owner.temporaries + declaring))
        return self.parent.replaced(with_body(owner, self.branch, body), declaring=declaring)

    def removed(self) -> Program:
        """Returns the program without this statement, and without the loops that held nothing else."""
        if self.parent and isinstance(self.parent.node, Loop) and len(self.siblings) == 1:
            return self.parent.removed()
        return self.replaced()


@remembered
def _known_sites(program: Program) -> dict[int | Label, Site[Any] | None]:
    """Holds the sites that have been asked for, by their position at the top of a program or by their label."""
    return {}


def top_site(program: Program, position: int) -> Site[Stmt]:
    """Returns the statement at a position in a program's own body."""
    known = _known_sites(program)
    if (site := known.get(position)) is None:
        site = known[position] = Site(program, program.body[position], None, 0, position)
    return site


def top_sites(program: Program, test: Callable[[Stmt], bool] = bool) -> list[Site[Stmt]]:
    """Lists the statements of a program's own body that pass a test."""
    return [top_site(program, position) for position in compress(count(), map(test, program.body))]


def sites(
    program: Program, kind: type[T], test: Callable[[T], bool] | None = None, enters: Callable[[Stmt], bool] = bool
) -> list[Site[T]]:
    """Lists the statements of a class that pass a test. One that `enters` rejects is skipped with all that it holds."""
    found = (site for top in top_sites(program, enters) for site in top.below(kind, enters))
    return [site for site in found if test is None or test(site.node)]


@remembered
def _labels(node: Stmt) -> frozenset[Label]:
    """Collects the labels of the loops and blocks at or under a statement."""
    return frozenset(_own_labels(node)).union(*[_labels(child) for body in bodies(node) for child in body])


def _own_labels(node: Stmt) -> list[Label]:
    if isinstance(node, Loop):
        return [(Loop, name) for name in node.names]
    return [(Block, node.name)] if isinstance(node, Block) else []


def named(program: Program, kind: type[T], name: str) -> Site[T] | None:
    """Finds the block of this name, or the loop that has this variable."""
    label = kind, name
    known = _known_sites(program)
    if label not in known:
        place = _holder(program, label)
        site = place and top_site(program, place[1])
        while site and label not in _own_labels(site.node):
            place = _holder(site.node, label)
            site = place and site.child(*place)
        known[label] = site
    return known[label]


def _holder(node: Node, label: Label) -> tuple[int, int] | None:
    """Finds the branch and the position of the first statement in a node that has a label, or holds one that has."""
    for branch, body in enumerate(bodies(node)):
        for position, child in enumerate(body):
            if label in _labels(child):
                return branch, position
    return None


def accesses_to(program: Program, name: str) -> list[Access]:
    """Lists the accesses to one buffer, in program order."""
    return [access for top in top_sites(program, lambda node: name in touched_by(node)) for access in top.uses({name})]
