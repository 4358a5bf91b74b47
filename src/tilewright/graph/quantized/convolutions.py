"""Gives 3 x 3 convolutions of bytes fewer multiplications, on a target that has to widen the bytes anyway."""

from tilewright.arrays.terms import Term, inside, where
from tilewright.arrays.winograd import convolve_bytes_in_tiles
from tilewright.graph.quantized.forms import Forms, is_byte
from tilewright.graph.values import Readers
from tilewright.ir.dtypes import INT32
from tilewright.ir.expr import Cast, Op, Select, conjunction, select
from tilewright.ir.index import ZERO, Index, index
from tilewright.ir.substitute import substitute
from tilewright.targets.intrinsics.dot_products import PRODUCTS


def tile_convolutions(forms: Forms, _: Readers) -> None:
    """Rewrites a sum over channels and 3 x 3 taps in Winograd's tiles, if the target has only 16-bit products."""
    graph, value = forms.graph, forms.owner
    match value.formula:
        case Op("mul", (Cast(_, pixel), Cast(_, weight))) if is_byte(pixel.dtype) and is_byte(weight.dtype):
            assert graph.target
        case _:
            return
    factors = {row.first for row in PRODUCTS.values() if row.feature in graph.target.features}
    if factors != {"int16"} or (value.combiner, value.dtype, value.rank) != ("add", INT32, 4):
        return
    if value.depths[1:] != (index(3), index(3)) or not weight.variables <= {"i1", "k0", "k1", "k2"}:
        return
    if any(extent.terms for extent in value.shape[1:]):  # the products could not take all rows of tiles at once
        return

    def at(n: Index, channel: Index, y: Index, z: Index) -> Term:
        return Term(substitute(pixel, {"i0": n, "k0": channel, "i2": y, "i3": z, "k1": ZERO, "k2": ZERO}))

    def image(n: Index, channel: Index, y: Index, z: Index) -> Term:
        """Pixels beyond the last window may have any value."""
        is_used = inside((y, 0, value.shape[2] + 2), (z, 0, value.shape[3] + 2))
        match at(n, channel, y, z).expr:
            case Select(condition, then, otherwise) if not otherwise.variables:
                return Term(select(conjunction([is_used.expr, condition]), then, otherwise))
            case other:
                return where(is_used, Term(other), 0)

    sliding = at(index("i0"), index("k0"), index("i2") + index("k1"), index("i3") + index("k2")).expr
    if sliding != pixel or "i1" in pixel.variables:
        return
    axes = {"i1": index("i0"), "k0": index("i1"), "k1": index("i2"), "k2": index("i3")}
    weights = graph.define((value.shape[1], *value.depths), substitute(weight, axes))
    if (total := convolve_bytes_in_tiles(image, weights, value.shape)) is not None:
        value.formula = total[value.own].expr
        value.combiner = None
        value.depths = ()
