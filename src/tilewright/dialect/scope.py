"""What each name means at a point in a block program."""

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType

from tilewright.dialect.syntax import Located, ParseError
from tilewright.ir.buffer import Buffer
from tilewright.ir.spelling import name_of

_MODULES = {"tilewright": "tw", "numpy": "np", "ml_dtypes": "tw"}


@dataclass(frozen=True)
class Scope:
    """Maps the names that are visible at one point to their meanings."""

    constants: Mapping[str, object] = field(default_factory=dict)
    """Captured Python values and fixed parameters. A size, variable or buffer of the same name shadows one."""
    sizes: frozenset[str] = frozenset()
    variables: frozenset[str] = frozenset()
    """The loop variables and iterators that can be used here."""
    hidden: Mapping[str, str] = field(default_factory=dict)
    """The variables of enclosing loops and blocks that cannot be used here, each with the reason."""
    buffers: Mapping[str, Buffer] = field(default_factory=dict)
    blocks: tuple[str, ...] = ()
    """The names of the enclosing blocks."""

    def with_variables(self, names: Iterable[str]) -> "Scope":
        """Returns a scope in which these loop variables or iterators are visible too."""
        return replace(self, variables=self.variables.union(names))

    def with_buffer(self, name: str, buffer: Buffer) -> "Scope":
        """Returns a scope in which `name` stands for a buffer."""
        return replace(self, buffers={**self.buffers, name: buffer})

    def hiding(self, names: Iterable[str], reason: str) -> "Scope":
        """Returns a scope in which using one of these variables is an error that gives `reason`."""
        reasons = dict.fromkeys(names, reason)
        return replace(self, variables=self.variables.difference(reasons), hidden={**self.hidden, **reasons})

    def is_index(self, node: ast.Name) -> bool:
        """Tells whether a name is a loop variable, an iterator or a size."""
        return name_of(node.id) in self.variables | self.sizes

    def is_buffer(self, node: ast.expr) -> bool:
        """Tells whether a node is the name of a buffer."""
        return isinstance(node, ast.Name) and name_of(node.id) in self.buffers

    def is_constant(self, node: ast.expr) -> bool:
        """Tells whether a node is the name of a constant that nothing shadows."""
        if not isinstance(node, ast.Name) or self.is_index(node) or self.is_buffer(node):
            return False
        return name_of(node.id) in self.constants and name_of(node.id) not in self.hidden

    def buffer(self, node: ast.expr) -> Buffer:
        """Returns the buffer that a node names, or raises."""
        if isinstance(node, ast.Name) and self.is_buffer(node):
            return self.buffers[name_of(node.id)]
        advice = 'Declare a temporary first, as in t = tw.alloc((), "float32").'
        raise ParseError(node, f"{ast.unparse(node)} is not a buffer here", advice)

    def unknown(self, node: ast.Name) -> ParseError:
        """Returns the error for a name that is undefined or hidden."""
        if reason := self.hidden.get(name_of(node.id)):
            return ParseError(node, f"{node.id} cannot be used here", reason)
        return ParseError(node, f"{node.id} is not defined here")

    def require_free(self, name: str, node: Located) -> None:
        """Refuses to let a new name hide a buffer or a size."""
        if name in self.buffers or name in self.sizes:
            raise ParseError(node, f"{name} is already the name of a {'size' if name in self.sizes else 'buffer'}")

    def qualified(self, node: ast.expr) -> str:
        """Returns the dialect's name for a function or an attribute, such as `range` or `tw.block`, or else "".

        The program's own names cannot be confused with these, since they are never called and have no such attributes.
        """
        match node:
            case ast.Name(name):
                return name
            case ast.Attribute(ast.Name(prefix), attribute):
                module = self.constants.get(prefix)
                if isinstance(module, ModuleType):
                    prefix = _MODULES.get(module.__name__, prefix)
                return f"{prefix}.{attribute}"
        return ""

    def called(self, node: ast.expr) -> str:
        """Returns the qualified name of the function that a node calls, or "" if the node is not a call."""
        return self.qualified(node.func) if isinstance(node, ast.Call) else ""
