"""Takes a stencil's neighbours along a row from the vectors at its centre, since most would straddle cache lines."""

from typing import Any

from tilewright.ir.index import ONE
from tilewright.ir.interning import immutable
from tilewright.ir.node import find, rewrite
from tilewright.ir.stmt import Body
from tilewright.lower.vectorize.nodes import VectorLoad
from tilewright.targets.base import LINE_BYTES


@immutable
class ShiftedLoad(VectorLoad):
    """Marks a load that lies `shift` elements after another, from whose registers all but one of its own are made."""

    shift: int


def with_shifted_loads(body: Body) -> Body:
    """Marks the loads in vector code that lie within a register of the middle one of their row."""
    loads = [load for load in dict.fromkeys(find(VectorLoad, *body)) if _fills_lines(load)]

    def visit(node: Any) -> Any:
        if node not in loads:
            return node
        row = (each for each in loads if (each.buffer, each.indices[:-1]) == (node.buffer, node.indices[:-1]))
        gaps = ((node.indices[-1] - each.indices[-1]).constant for each in row)
        near = sorted(gap for gap in gaps if gap is not None)
        shift = near[len(near) // 2]
        is_near = 0 < abs(shift) < node.shape.lanes
        return ShiftedLoad(node.buffer, node.indices, node.shape, ONE, None, shift) if is_near else node

    return tuple(rewrite(node, visit) for node in body)


def _fills_lines(load: VectorLoad) -> bool:
    strides = load.buffer.strides or ()
    is_dense = type(load) is VectorLoad and load.stride == ONE and not load.mask and strides[-1:] == (ONE,)
    return is_dense and load.dtype.itemsize >= 4 and load.shape.lanes * load.dtype.itemsize == LINE_BYTES
