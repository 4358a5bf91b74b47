"""The statement by which firmware calls on its chip."""

from tilewright.ir.expr import Load
from tilewright.ir.index import Expr
from tilewright.ir.interning import immutable
from tilewright.ir.stmt import Stmt


@immutable
class ChipCall(Stmt):
    """Runs one of the templates of a chip's description."""

    label: str
    """What the template is for, and where it belongs in the description."""
    template: str
    """It is empty if the description has none."""
    words: tuple[tuple[str, str], ...] = ()
    """The placeholders that stand for a name, each with that."""
    names: tuple[str, ...] = ()
    """The other placeholders: first those for `addresses`, then those for `values`."""
    addresses: tuple[Load, ...] = ()
    values: tuple[Expr, ...] = ()
