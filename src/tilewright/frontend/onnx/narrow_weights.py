"""ONNX Runtime's operators on weights of a few bits, which have a scale and a zero point for each block."""

from tilewright.arrays.contract import matmul
from tilewright.arrays.elementwise import saturated
from tilewright.arrays.indexing import take
from tilewright.arrays.lazy import LazyArray, compute, current_builder, reduced
from tilewright.arrays.movement import full, reshape
from tilewright.arrays.normalization import affine
from tilewright.arrays.shapes import Indices, axis_of, replaced, same_extent, shape_text
from tilewright.arrays.terms import Term, inside, number, where
from tilewright.errors import require
from tilewright.frontend.onnx.quantized import dequantize
from tilewright.frontend.onnx.registry import converts_contrib, one_of
from tilewright.frontend.onnx.small_conversions import dequantize_small, packed, unpacked
from tilewright.graph.narrow import halved_if_exact
from tilewright.ir.dtypes import DTYPES, FLOAT32, INT32, is_float
from tilewright.ir.index import Index, ceil_div, index
from tilewright.targets.cpu import Cpu

_INT8, _UINT8 = DTYPES["int8"], DTYPES["uint8"]
_INT8_LEVEL = 4
"""The `accuracy_level` that permits rounding the other factor to 8 bits."""
_LEAST_BLOCK = 16
_LARGEST_EXACT_BLOCK = 512
"""Up to this size, the sum of a block's integer products is exact in float32."""


def _check_block_size(size: int) -> None:
    is_power = size >= _LEAST_BLOCK and size.bit_count() == 1
    require(is_power, f"block_size is {size}, but it must be a power of two from {_LEAST_BLOCK} on")


def _spread_bits(x: LazyArray, extent: Index, bits: int) -> LazyArray:
    """Gives a byte to each of the first numbers that are packed along the last axis."""
    return compute([*x.shape[:-1], extent], lambda at: unpacked(x, at, x.rank - 1, bits).astype(_UINT8))


@converts_contrib("GatherBlockQuantized")
def _gather_block_quantized(
    data: LazyArray,
    indices: LazyArray,
    scales: LazyArray,
    zero_points: LazyArray | None = None,
    *,
    bits: int = 4,
    block_size: int = 128,
    gather_axis: int = 0,
    quantize_axis: int = 1,
) -> LazyArray:
    _check_block_size(block_size)
    axis = axis_of(quantize_axis, data.rank)
    is_packed = data.dtype == _UINT8
    per_byte = 8 // one_of("bits", bits, 2, 4, 8) if is_packed else 1
    require(not is_packed or axis == data.rank - 1, "quantize_axis must be the last one for data of type uint8")
    blocks = replaced(data.shape, axis, ceil_div(data.shape[axis] * per_byte, block_size))
    require(scales.shape == blocks, f"its scales must have the shape {shape_text(blocks)}")
    if zero_points is not None:
        wanted = replaced(blocks, axis, ceil_div(blocks[axis], per_byte))
        require(zero_points.shape == wanted, f"its zero points must have the shape {shape_text(wanted)}")
    if is_packed:
        data = _spread_bits(data, data.shape[-1] * per_byte, bits)
        zero_points = zero_points and _spread_bits(zero_points, blocks[-1], bits)
        zero_points = zero_points or full(blocks, 2 ** (bits - 1), _UINT8)
    convert = dequantize if is_packed else dequantize_small
    table = convert(data, scales, zero_points, axis=axis, block_size=block_size)
    return take(table, indices, axis_of(gather_axis, data.rank))


@converts_contrib("MatMulNBits")
def _matmul_n_bits(
    a: LazyArray,
    b: LazyArray,
    scales: LazyArray,
    zero_points: LazyArray | None = None,
    g_idx: LazyArray | None = None,
    bias: LazyArray | None = None,
    *,
    K: int,
    N: int,
    block_size: int,
    bits: int = 4,
    accuracy_level: int = 0,
) -> LazyArray:
    require(g_idx is None, "its input g_idx is not supported")
    per_byte = 8 // one_of("bits", bits, 2, 4, 8)
    _check_block_size(block_size)
    require(a.rank and b.dtype == _UINT8, "it needs a first factor with an axis, and a second of type uint8")
    same_extent(a.shape[-1], index(K), f"K is {K}, but its first factor has the shape {shape_text(a.shape)}")
    blocks = -(-K // block_size)
    codes, steps = reshape(b, [N, blocks, block_size // per_byte]), reshape(halved_if_exact(scales), [N, blocks])
    wide = a.widened().dtype
    if zero_points is None:
        zeros = None
    elif is_float(zero_points.dtype):
        zeros = reshape(zero_points, [N, blocks])
    else:
        pairs = reshape(zero_points, [N, -(-blocks // per_byte)])
        zeros = current_builder().stored(_spread_bits(pairs, index(blocks), bits))

    def weight(at: Indices) -> Term:
        depth, column = at
        block = depth // block_size
        zero = number(2 ** (bits - 1), wide) if zeros is None else zeros[column, block].astype(wide)
        code = unpacked(codes, (column, block, depth % block_size), 2, bits).astype(wide)
        return ((code - zero) * steps[column, block].astype(wide)).astype(a.dtype)

    builder = current_builder()
    is_whole = zeros is None or not is_float(zeros.dtype)
    may_round = accuracy_level == _INT8_LEVEL and not builder.mode.strict and wide == FLOAT32 and is_whole
    if may_round and isinstance(builder.target, Cpu) and block_size <= _LARGEST_EXACT_BLOCK:
        result = _integer_product(a.widened(), codes, steps, zeros, bits)
    else:
        result = matmul(a, compute([K, N], weight))
    return affine(result, None, bias).astype(a.dtype)


def _integer_product(x: LazyArray, codes: LazyArray, steps: LazyArray, zeros: LazyArray | None, bits: int) -> LazyArray:
    """Rounds each block of `x` to 8 bits, multiplies blocks as integers, and adds up their scaled sums."""
    if bits == 2:  # no instruction takes these
        codes = packed(_spread_bits(codes, codes.shape[-1] * 4, bits), 2, 4)
    columns, blocks, depth = codes.shape
    rows = x.shape[:-1]
    per_byte = 1 if bits == 8 else 2
    rounded, units = _rounded_blocks(x, blocks, per_byte, depth)
    sums = reduced(units.shape, "add", [per_byte, depth], lambda at, step: rounded[*at, *step].astype(INT32))
    sums = sums.astype(FLOAT32) * (2 ** (bits - 1) if zeros is None else 1)

    def products(at: Indices, step: Indices) -> Term:
        *row, column, block = at
        byte = codes[column, block, *step]
        parts = [byte] if per_byte == 1 else [byte.apply("bitand", 15), byte.apply("rshift", 4)]
        first, *rest = (rounded[*row, block, n, *step].astype(INT32) * w.astype(INT32) for n, w in enumerate(parts))
        return first + rest[0] if rest else first

    totals = reduced([*rows, columns, blocks], "add", [depth], products)

    def scaled(at: Indices, step: Indices) -> Term:
        *row, column = at
        offset = sums[*row, *step] if zeros is None else sums[*row, *step] * zeros[column, *step].astype(FLOAT32)
        return (totals[*at, *step].astype(FLOAT32) - offset) * (units[*row, *step] * steps[column, *step].widened())

    return reduced([*rows, columns], "add", [blocks], scaled)


def _rounded_blocks(x: LazyArray, blocks: Index, phases: int, depth: Index) -> tuple[LazyArray, LazyArray]:
    """Returns blocks of the last axis in int8, and the unit of each. Their neighbours go to different `phases`."""
    size = depth * phases

    def element(at: Indices, within: Index) -> Term:
        position = at[-1] * size + within
        return where(inside((position, 0, x.shape[-1])), x[*at[:-1], position], 0)

    shape = [*x.shape[:-1], blocks]
    units = reduced(shape, "maximum", [size], lambda at, step: abs(element(at, step[0])) * (1 / 127))

    def rounded(at: Indices) -> Term:
        *block, phase, step = at
        unit = units[block]
        return saturated((element(tuple(block), step * phases + phase) / where(unit > 0, unit, 1)).apply("rint"), _INT8)

    return compute([*shape, phases, depth], rounded), units
