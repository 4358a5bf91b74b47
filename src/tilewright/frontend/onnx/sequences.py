"""ONNX's operators on sequences of tensors. They rearrange a tuple while compiling, so a graph holds only tensors."""

from collections.abc import Sequence

import onnx

from tilewright.arrays import indexing, movement
from tilewright.arrays.lazy import LazyArray
from tilewright.arrays.shapes import axis_of, fixed, is_one
from tilewright.errors import Error, require
from tilewright.frontend.onnx.control import Subgraph
from tilewright.frontend.onnx.registry import (
    Operand,
    Stacked,
    TensorSequence,
    check_count,
    converts,
    element_type,
    numbers,
    one_of,
    single,
)
from tilewright.graph.loops import MAX_UNROLLED
from tilewright.graph.values import as_value, current_graph
from tilewright.ir.dtypes import DType
from tilewright.ir.index import ZERO

_SEQUENCE_FIRST = {
    "ConcatFromSequence",
    "SequenceAt",
    "SequenceErase",
    "SequenceInsert",
    "SequenceLength",
    "SequenceMap",
}
"""The operators whose first input is a sequence."""
_EITHER_FROM = {"Identity": 0, "Loop": 2, "SequenceMap": 1}
"""The operators that take both tensors and sequences, each with the first input for which that holds."""


def check_operands(node: onnx.NodeProto, inputs: Sequence[Operand | None]) -> None:
    """Refuses a sequence where an operator takes a tensor, and the reverse."""
    for n, given in enumerate(inputs[: _EITHER_FROM.get(node.op_type)]):
        if n == 0 and node.op_type in _SEQUENCE_FIRST:
            require(given is not None, "its first input is left out, but it must be a sequence")
            require(
                isinstance(given, TensorSequence), f"its input {node.input[n]} is a tensor, but it must be a sequence"
            )
        elif isinstance(given, TensorSequence):
            raise Error(f"its input {node.input[n]} is a sequence, but it must be a tensor")


def _sequence_of(tensors: Sequence[LazyArray], dtype: DType | None = None) -> TensorSequence:
    """Makes a sequence, whose type is that of its first tensor unless it is given."""
    if dtype is None and tensors:
        dtype = tensors[0].dtype
    for x in tensors:
        require(x.dtype == dtype, f"a sequence of {dtype} cannot hold a tensor of {x.dtype}")
    return TensorSequence(tuple(tensors), dtype)


def _check_integers(subject: str, given: LazyArray) -> None:
    require(given.dtype.kind == "i", f"its {subject} must be of a signed integer type, but it is {given.dtype}")


def _position(given: LazyArray, length: int, last: int) -> int:
    """Compiles in a position, which may count from the end, and counts it from the start."""
    _check_integers("position", given)
    position = int(single(given))
    require(-length <= position <= last, f"the position {position} is outside a sequence of length {length}")
    return position + length if position < 0 else position


@converts("SequenceEmpty")
def _empty(*, dtype: int = onnx.TensorProto.FLOAT) -> TensorSequence:
    return TensorSequence((), element_type(dtype))


@converts("SequenceConstruct")
def _construct(*tensors: LazyArray) -> TensorSequence:
    return _sequence_of(tensors)


@converts("SequenceInsert")
def _insert(sequence: TensorSequence, x: LazyArray, position: LazyArray | None = None) -> TensorSequence:
    if position is None:
        return TensorSequence((*sequence.parts, x), _sequence_of([x], sequence.dtype).dtype)
    tensors = list(sequence.tensors)
    tensors.insert(_position(position, len(tensors), len(tensors)), x)
    return _sequence_of(tensors, sequence.dtype)


@converts("SequenceErase")
def _erase(sequence: TensorSequence, position: LazyArray | None = None) -> TensorSequence:
    tensors = list(sequence.tensors)
    require(tensors, "its sequence is empty")
    del tensors[-1 if position is None else _position(position, len(tensors), len(tensors) - 1)]
    return TensorSequence(tuple(tensors), sequence.dtype)


@converts("SequenceAt")
def _at(sequence: TensorSequence, position: LazyArray) -> LazyArray:
    """Converts `SequenceAt`. A position that comes from data is read in each run, if the tensors have one shape."""
    require(sequence.length != ZERO, "its sequence is empty")
    is_open = sequence.length.terms or not current_graph().is_discrete(as_value(position))
    shapes = {part.rows.shape[1:] if isinstance(part, Stacked) else part.shape for part in sequence.parts}
    if is_open and is_one(position.size) and len(shapes) == 1:
        _check_integers("position", position)
        return indexing.take(_concat(sequence, axis=0, new_axis=1), movement.reshape(position, ()), 0)
    tensors = sequence.tensors
    return tensors[_position(position, len(tensors), len(tensors) - 1)]


@converts("SequenceLength")
def _length(sequence: TensorSequence) -> LazyArray:
    return current_graph().of_sizes((), [sequence.length])


@converts("SplitToSequence")
def _split(x: LazyArray, split: LazyArray | None = None, *, axis: int = 0, keepdims: int = 1) -> TensorSequence:
    """Converts `SplitToSequence`. `keepdims` counts only if `split` is left out or is the scalar 1.

    ONNX's text ignores it with any `split`. But PyTorch exports `unbind` with that scalar, and relies on ONNX Runtime
    removing the axis.
    """
    axis = axis_of(axis, x.rank)
    if not keepdims and (split is None or (split.rank == 0 and split.dtype.kind == "i" and single(split) == 1)):
        return TensorSequence((Stacked(movement.move_axes(x, [axis], [0])),), x.dtype)
    return _sequence_of(movement.split(x, axis, _part_lengths(fixed(x.shape[axis]), split)), x.dtype)


def _part_lengths(extent: int, split: LazyArray | None) -> list[int]:
    """Returns the length of each part. A vector lists them, and a scalar is that of all but a shorter last one."""
    if split is not None:
        _check_integers("split", split)
        require(split.rank <= 1, f"its split must be a scalar or a vector, but it has {split.rank} axes")
    if split is not None and split.rank == 1:
        check_count(fixed(split.size))
        return numbers(split)
    size = 1 if split is None else single(split)
    require(size > 0, f"its split is {size}, but a scalar one must be positive")
    starts = range(0, extent, size)
    check_count(len(starts))
    return [min(size, extent - start) for start in starts]


@converts("ConcatFromSequence")
def _concat(sequence: TensorSequence, *, axis: int, new_axis: int = 0) -> LazyArray:
    require(sequence.length != ZERO, "its sequence is empty, so the result has no shape")
    stacks = one_of("new_axis", new_axis, 0, 1)

    def joined(part: LazyArray | Stacked) -> LazyArray:
        if not isinstance(part, Stacked):
            return movement.unsqueeze(part, [axis]) if stacks else part
        own = axis_of(axis, part.rows.rank - (not stacks))
        moved = movement.move_axes(part.rows, [0], [own])
        if stacks:
            return moved
        count, extent, *rest = moved.shape[own:]
        return movement.reshape(moved, (*moved.shape[:own], count * extent, *rest))

    return movement.concatenate(list(map(joined, sequence.parts)), axis)


@converts("SequenceMap")
def _map(sequence: TensorSequence, *others: Operand, body: Subgraph) -> list[TensorSequence]:
    """Converts `SequenceMap`, by building its body once for each position. Each one gets the whole of a tensor."""
    count = len(sequence.tensors)
    require(count <= MAX_UNROLLED, f"it has more than {MAX_UNROLLED} iterations, all of which are unrolled")
    columns = [x.tensors if isinstance(x, TensorSequence) else (x,) * count for x in (sequence, *others)]
    for column in columns:
        require(len(column) == count, f"its sequences differ in length: {count} and {len(column)}")
    rows = [body(*inputs) for inputs in zip(*columns, strict=True)]
    return [_sequence_of([row[n] for row in rows]) for n in range(len(body.outputs))]
