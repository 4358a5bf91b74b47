"""What each name means at a point in a block program."""

import ast
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from types import ModuleType

from tilewright.dialect.syntax import Located, Refusal
from tilewright.ir.buffer import Buffer
from tilewright.ir.spelling import name_of

_MODULES = {"tilewright": "tw", "numpy": "np", "ml_dtypes": "tw"}


@dataclass(frozen=True)
class Scope:
    constants: Mapping[str, object] = field(default_factory=dict)
    """Captured Python values and fixed parameters. Any other name hides them."""
    sizes: frozenset[str] = frozenset()
    variables: frozenset[str] = frozenset()
    """The loop variables and iterators that can be used here."""
    hidden: Mapping[str, str] = field(default_factory=dict)
    """Those around this point that cannot, each with the reason."""
    buffers: Mapping[str, Buffer] = field(default_factory=dict)
    blocks: tuple[str, ...] = ()

    def with_variables(self, names: Iterable[str]) -> "Scope":
        return replace(self, variables=self.variables.union(names))

    def with_buffer(self, name: str, buffer: Buffer) -> "Scope":
        return replace(self, buffers={**self.buffers, name: buffer})

    def hiding(self, names: Iterable[str], reason: str) -> "Scope":
        reasons = dict.fromkeys(names, reason)
        return replace(self, variables=self.variables.difference(reasons), hidden={**self.hidden, **reasons})

    def is_index(self, node: ast.Name) -> bool:
        return name_of(node.id) in self.variables | self.sizes

    def is_buffer(self, node: ast.expr) -> bool:
        return isinstance(node, ast.Name) and name_of(node.id) in self.buffers

    def is_constant(self, node: ast.expr) -> bool:
        if not isinstance(node, ast.Name) or self.is_index(node) or self.is_buffer(node):
            return False
        return name_of(node.id) in self.constants and name_of(node.id) not in self.hidden

    def buffer(self, node: ast.expr) -> Buffer:
        if isinstance(node, ast.Name) and self.is_buffer(node):
            return self.buffers[name_of(node.id)]
        advice = 'Declare a temporary first, as in t = tw.alloc((), "float32").'
        raise Refusal(node, f"{ast.unparse(node)} is not a buffer here", advice)

    def unknown(self, node: ast.Name) -> Refusal:
        if reason := self.hidden.get(name_of(node.id)):
            return Refusal(node, f"{node.id} cannot be used here", reason)
        return Refusal(node, f"{node.id} is not defined here")

    def require_free(self, name: str, node: Located) -> None:
        """Refuses to let a new name hide a buffer or a size."""
        if name in self.buffers or name in self.sizes:
            raise Refusal(node, f"{name} is already the name of a {'size' if name in self.sizes else 'buffer'}")

    def qualified(self, node: ast.expr) -> str:
        """The dialect's name for a function or an attribute, such as `range` or `tw.block`; empty if it has none.

        A program's own names are never called and have none of these attributes, so they may be anything.
        """
        match node:
            case ast.Name(name):
                return name
            case ast.Attribute(ast.Name(prefix), attribute):
                module = self.constants.get(prefix)
                return (
                    f"{_MODULES.get(module.__name__, prefix) if isinstance(module, ModuleType) else prefix}.{attribute}"
                )
        return ""

    def called(self, node: ast.expr) -> str:
        """The qualified name of the function, if this is a call."""
        return self.qualified(node.func) if isinstance(node, ast.Call) else ""
