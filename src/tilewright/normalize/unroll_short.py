"""Unrolls short loops, as over x, y and z, so that the long loop around them becomes the innermost one."""

from dataclasses import replace
from typing import Any

from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Load
from tilewright.ir.names import Names
from tilewright.ir.nests import renamed_copy
from tilewright.ir.node import find, rewrite, splice
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Body, Loop, Stmt, Store, While, map_bodies, statements
from tilewright.ir.substitute import replace_accesses, substitute

_SHORT = 4
_LONG = 32


def without_short_loops(flat: Program) -> Program:
    """Unrolls the short loops inside each long one that has variables, which keep the two from being interchanged."""
    names = Names(flat)

    def visit(node: Any) -> Any:
        if not isinstance(node, Loop) or not node.temporaries or (node.axes[0].extent.constant or _LONG) < _LONG:
            return node
        inner = [each for each in statements(*node.body) if isinstance(each, Loop | While | Block)]
        if not inner or not all(map(_is_short, inner)):
            return node
        temporaries = list(node.temporaries)

        def written_out(each: Stmt) -> Stmt | Body:
            if not isinstance(each, Loop):
                return map_bodies(each, lambda inner: splice(inner, written_out))
            (axis,) = each.axes
            body = list[Stmt]()
            for number in range(axis.extent.offset):
                (own,) = renamed_copy((each,), names, str(number))
                assert isinstance(own, Loop)
                temporaries.extend(own.temporaries)
                body += (substitute(child, {own.name: axis.start + number}) for child in own.body)
            return tuple(body)

        body = splice(node.body, written_out)
        return _in_scalars(replace(node, body=body, temporaries=tuple(temporaries)), names)

    return rewrite(flat, visit)


def _is_short(node: Stmt) -> bool:
    if not isinstance(node, Loop) or not 0 < (node.axes[0].extent.constant or 0) <= _SHORT:
        return False
    return not any(isinstance(each, Loop) for each in statements(*node.body))


def _in_scalars(loop: Loop, names: Names) -> Loop:
    """Replaces each small array whose indices are all constants by a variable for each element."""
    for buffer in [buffer for buffer in loop.temporaries if buffer.shape]:
        elements = [*find(Load, loop), *(node.target for node in statements(loop) if isinstance(node, Store))]
        places = dict.fromkeys(element.indices for element in elements if element.buffer == buffer)
        if all(value.constant is not None for place in places for value in place):
            own = {place: Load(Buffer(names.value(buffer.name), buffer.dtype, ()), ()) for place in places}
            others = (other for other in loop.temporaries if other != buffer)
            loop = replace_accesses(loop, buffer.name, own.__getitem__)
            loop = replace(loop, temporaries=(*others, *(element.buffer for element in own.values())))
    return loop
