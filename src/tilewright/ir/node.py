"""The base of all IR nodes, and the one traversal derived from their fields."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import wraps
from typing import Any, ClassVar, Self, TypeVar, cast, dataclass_transform

T = TypeVar("T")
N = TypeVar("N", bound="Node")


class Record:
    """An immutable value, compared by its positional fields. Keyword-only fields are notes."""

    __slots__ = ("_hash",)
    __match_args__: ClassVar[tuple[str, ...]] = ()
    _hash: int

    def identity(self) -> tuple[object, ...]:
        return tuple([getattr(self, name) for name in self.__match_args__])

    def __hash__(self) -> int:
        try:
            return self._hash
        except AttributeError:
            object.__setattr__(self, "_hash", hash((type(self), self.identity())))
            return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (
            type(other) is type(self) and hash(self) == hash(other) and self.identity() == other.identity()
        )


class Node(Record):
    """A record that traversals enter. Buffers and intrinsics are plain records, so they are leaves."""

    __slots__ = ("_facts", "_variables")
    _facts: dict[object, Any]
    _variables: frozenset[str]

    def children(self) -> list["Node"]:
        found: list[Node] = []
        for name in self.__match_args__:
            value = getattr(self, name)
            if isinstance(value, Node):
                found.append(value)
            elif type(value) is tuple and value and isinstance(value[0], Node):
                found += value
        return found

    def map(self, change: Callable[[Any], Any]) -> Self:
        """This node with `change` applied to each child. A child in a tuple may become a tuple of nodes."""
        changed: dict[str, object] = {}
        for name in self.__match_args__:
            old = getattr(self, name)
            if isinstance(old, Node):
                if (new := change(old)) is not old:
                    changed[name] = new
            elif type(old) is tuple and old and isinstance(old[0], Node):
                items = splice(old, change)
                if items is not old:
                    changed[name] = items
        return cast(Self, replace(cast(Any, self), **changed)) if changed else self

    @property
    def variables(self) -> frozenset[str]:
        """The names of the loop variables, iterators and sizes that this node uses but does not bind."""
        try:
            return self._variables
        except AttributeError:
            object.__setattr__(self, "_variables", self._find_variables())
            return self._variables

    def _find_variables(self) -> frozenset[str]:
        return frozenset().union(*(child.variables for child in self.children()))


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
def record(cls: type[T]) -> type[T]:
    """Declares a subclass of `Record`."""
    return dataclass(frozen=True, slots=True, eq=False)(cls)


def remembered(function: Callable[[N], T]) -> Callable[[N], T]:
    """Computes a fact once for each node. Most nodes outlive many steps of a schedule."""

    @wraps(function)
    def known(node: N) -> T:
        try:
            facts = node._facts
        except AttributeError:
            object.__setattr__(node, "_facts", facts := {})
        if function not in facts:
            facts[function] = function(node)
        fact: T = facts[function]
        return fact

    return known


@remembered
def node_count(root: Node) -> int:
    """How many nodes a traversal visits, which counts a shared one each time."""
    return 1 + sum(map(node_count, root.children()))


@remembered
def height(root: Node) -> int:
    """How deep a traversal recurses."""
    return 1 + max(map(height, root.children()), default=0)


def splice(nodes: tuple[T, ...], change: Callable[[T], T | tuple[T, ...]]) -> tuple[T, ...]:
    """Replaces each node by one node or several; returns `nodes` itself if none changed."""
    result: list[T] = []
    same = True
    for old in nodes:
        new = change(old)
        same = same and new is old
        if isinstance(new, tuple):
            result.extend(new)
        else:
            result.append(new)
    return nodes if same else tuple(result)


def walk(*roots: Node) -> Iterator[Node]:
    """Every node under the roots, parents first, in program order."""
    pending = list(reversed(roots))
    while pending:
        node = pending.pop()
        yield node
        pending.extend(reversed(node.children()))


def find(kind: type[T], *roots: Node) -> list[T]:
    return [node for node in walk(*roots) if isinstance(node, kind)]


def rewrite(root: N, change: Callable[[Any], Any]) -> N:
    """Applies `change` to every node, children first."""
    return cast(N, change(root.map(lambda child: rewrite(child, change))))
