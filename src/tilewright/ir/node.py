"""Defines the base class of all IR nodes, and the traversals, which follow from the nodes' fields."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, Self, TypeVar, cast

from tilewright.ir.interning import Immutable
from tilewright.ir.memoization import lazy_property, memoized, remembered

T = TypeVar("T")
N = TypeVar("N", bound="Node")

_EMPTY: frozenset[Any] = frozenset()
_FEW = 8


class Node(Immutable):
    """A value that traversals enter. Buffers and intrinsics are not nodes, so traversals stop at them."""

    __slots__ = ()

    def children(self) -> tuple["Node", ...]:
        """Returns the nodes in this one's fields, in order."""
        return self._children

    @lazy_property
    def _children(self) -> tuple["Node", ...]:
        found: list[Node] = []
        for value in type(self)._values(self):
            if type(value) is tuple:
                if value and isinstance(value[0], Node):
                    found += value
            elif isinstance(value, Node):
                found.append(value)
        return tuple(found)

    def map(self, change: Callable[[Any], Any]) -> Self:
        """Returns this node with `change` applied to each child. A child in a tuple may become a tuple of nodes."""
        kind = type(self)
        values = []
        is_same = True
        for old in kind._values(self):
            if type(old) is tuple:
                new = splice(old, change) if old and isinstance(old[0], Node) else old
            else:
                new = change(old) if isinstance(old, Node) else old
            if new is not old:
                is_same = False
            values.append(new)
        if is_same:
            return self
        return kind(*values, **{name: getattr(self, name) for name in kind._notes}) if kind._notes else kind(*values)

    @lazy_property
    def variables(self) -> frozenset[str]:
        """The names of the loop variables, iterators and sizes that this node uses but does not bind."""
        return self._find_variables()

    def _find_variables(self) -> frozenset[str]:
        return union([child.variables for child in self._children])

    @lazy_property
    def _found(self) -> dict[type, list[Any]]:
        """What `find` has found under this node, by class."""
        return {}

    @lazy_property
    def _classes(self) -> frozenset[type]:
        """The classes of this node and of those under it, with their bases."""
        return union([_with_bases(type(self)), *[child._classes for child in self._children]])


@memoized
def _with_bases(kind: type) -> frozenset[type]:
    return frozenset(kind.__mro__)


def union(sets: Sequence[frozenset[T]]) -> frozenset[T]:
    """Returns the union of some sets. It is one of them where possible, which saves time and memory."""
    if len(sets) > _FEW:
        return frozenset().union(*sets)
    total = _EMPTY
    for each in sets:
        if not each <= total:
            total = each if total <= each else total | each
    return total


@remembered
def node_count(root: Node) -> int:
    """Counts the nodes that a traversal visits, which visits a shared one each time."""
    return 1 + sum(map(node_count, root.children()))


@remembered
def height(root: Node) -> int:
    """Measures how deep a traversal recurses."""
    return 1 + max(map(height, root.children()), default=0)


def splice(nodes: tuple[T, ...], change: Callable[[T], T | tuple[T, ...]]) -> tuple[T, ...]:
    """Replaces each node by one node or several. Returns `nodes` itself if none changed."""
    result: list[Any] = []
    is_same = True
    for old in nodes:
        new = change(old)
        if new is not old:
            is_same = False
        if type(new) is tuple:
            result += new
        else:
            result.append(new)
    return nodes if is_same else tuple(result)


def walk(*roots: Node) -> Iterator[Node]:
    """Yields every node at or under the roots, parents first, in program order."""
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        yield node
        pending += node._children[::-1]


def find(kind: type[T], *roots: Node) -> list[T]:
    """Lists the nodes of one class in the order of `walk`. It does not enter subtrees that have none."""
    found: list[T] = []
    for root in roots:
        if kind in root._classes:
            if isinstance(root, kind):
                found.append(root)
            if (below := root._found.get(kind)) is None:
                below = root._found[kind] = find(kind, *root._children)
            found += below
    return found


def contains(kind: type, root: Node) -> bool:
    """Tells whether a node of one class is at or under the root."""
    return kind in root._classes


def rewrite(root: N, change: Callable[[Any], Any]) -> N:
    """Applies `change` to every node, children first."""
    return cast(N, change(root.map(partial(rewrite, change=change)) if root._children else root))
