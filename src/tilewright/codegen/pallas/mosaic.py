"""Checks a lowered Pallas kernel against the rules of Mosaic, the TPU's compiler, which the interpreter skips.

It reads the MLIR that `jax.export` hands to Mosaic, and knows nothing of how that was printed. Each rule names the
place in JAX's repository that states it. Mosaic's layout passes were last public in November 2025.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from tilewright.targets.accelerator import Memory

SPILLED_VALUES = 2
"""VMEM must have room for so many values of a kernel's largest size. That is our estimate of what Mosaic spills."""
_SMEM_BYTES = 16 << 10
"""From tpu_info.py. An array there takes whole KiB."""
_BITS = {"i1": 1, "i8": 8, "i16": 16, "bf16": 16, "i32": 32, "f32": 32, "index": 32}
"""The types of docs/pallas/tpu/details.rst."""
_MOVES = {"load", "vector_load", "vector_store", "shape_cast", "matmul", "extf", "extsi", "extui", "truncf", "trunci"}
"""The operations that take vectors of fewer than 32 bits."""

Problems = Iterator[str]


def broken_rules(module: Any, memory: Memory) -> Iterator[tuple[str, Any]]:
    """Yields each problem of a Mosaic module with its operation, given the tiles and the capacity of VMEM."""
    checker = _Checker(memory)
    for op in _operations(module.operation):
        rule = getattr(checker, _name(op), None)
        yield from ((problem, op) for problem in (*_types(op), *(rule(op) if rule else ())))


def _operations(root: Any) -> Iterator[Any]:
    for op in (view.operation for region in root.regions for block in region for view in block):
        yield op
        yield from _operations(op)


def _name(op: Any) -> str:
    return str(op.name).rpartition(".")[2]


def _maker(value: Any) -> str:
    """Returns the name of the operation whose result a value is."""
    return _name(value.owner.operation) if hasattr(value.owner, "operation") else ""


def _element(value: Any) -> str:
    return str(getattr(value.type, "element_type", value.type))


def _shape(value: Any) -> list[int]:
    return list(getattr(value.type, "shape", ()))


def _is_vector(value: Any) -> bool:
    return str(value.type).startswith("vector")


def _is_semaphore(value: Any) -> bool:
    return "semaphore" in _element(value)


def _constant(value: Any) -> int | None:
    if _maker(value) == "index_cast":
        return _constant(value.owner.operands[0])
    return int(value.owner.attributes["value"].value) if _maker(value) == "constant" else None


def _is_multiple(value: Any, side: int) -> bool:
    """Tells whether Mosaic can prove that an index is a multiple of a number."""
    match _maker(value):
        case "constant":
            return (_constant(value) or 0) % side == 0
        case "assume_multiple":
            return int(value.owner.attributes["multiple"].value) % side == 0
        case "index_cast" | "muli":
            return any(_is_multiple(operand, side) for operand in value.owner.operands)
    return side == 1


def _types(op: Any) -> Problems:
    """Checks types. These TPUs compute in 32 bits, and only load, store and convert narrower numbers."""
    for value in (value for value in (*op.operands, *op.results) if not _is_semaphore(value)):
        bits = _BITS.get(_element(value))
        if bits is None:
            yield f"a TPU has no {_element(value)}"
        elif bits in (8, 16) and not ("memref" in str(value.type) or (_is_vector(value) and _name(op) in _MOVES)):
            yield "it must compute in 32 bits"


class _Checker:
    """Holds the rules, each in a method with the name of its operation."""

    def __init__(self, memory: Memory) -> None:
        self._capacity = memory.capacity
        self._rows, self._lanes = memory.tile(4)

    def _tile(self, value: Any) -> tuple[int, int]:
        """Returns the tile of the last two axes, as `get_sublane_tiling` of tpu_info.py does."""
        return self._rows * (4 if _element(value) == "i8" else 1), self._lanes

    def _room(self, value: Any) -> int:
        *outer, rows, columns = 1, 1, *_shape(value)
        whole = (-(-extent // side) * side for extent, side in zip((rows, columns), self._tile(value), strict=True))
        return math.prod((*outer, *whole)) * (_BITS.get(_element(value), 32) // 8 or 4)

    def func(self, op: Any) -> Problems:
        """Checks that the numbers fit SMEM."""
        arrays = [value for value in op.regions[0].blocks[0].arguments if "smem" in str(value.type)]
        if sum(-(-math.prod(_shape(array)) // 256) for array in arrays) << 10 > _SMEM_BYTES:
            yield f"its numbers overflow the {_SMEM_BYTES} bytes of SMEM"

    def region(self, op: Any) -> Problems:
        """Checks that a scope's padded buffers and intermediate values fit VMEM."""
        results = [value for inner in _operations(op) for value in inner.results if not _is_semaphore(value)]
        buffers = sum(self._room(value) for value in results if _maker(value) == "alloca")
        values = (value for value in results if _is_vector(value) and _element(value) != "i8")
        spilled = SPILLED_VALUES * max(map(self._room, values), default=0)
        if buffers + spilled > self._capacity:
            yield f"buffers of {buffers} bytes and values of {spilled} overflow the {self._capacity} bytes of VMEM"

    def memref_slice(self, op: Any) -> Problems:
        """Checks that a DMA moves whole tiles, as `verifyOffsetAndSizeTileAlignment` of tpu_ops.cc does."""
        whole, *rest = op.operands
        if _is_semaphore(whole):
            return
        shape = _shape(op.result)
        if len(shape) < 2:
            yield "an array that is sliced needs two axes"
            return
        dynamic = iter(rest[len(shape) :])
        sizes = [next(dynamic) if extent < 0 else extent for extent in shape]
        for axis, side in zip((-2, -1), self._tile(whole), strict=True):
            size = sizes[axis]
            if not _is_multiple(rest[len(shape) + axis], side):
                yield f"a DMA must start at a multiple of {side} along axis {axis}"
            if not (
                size % side == 0 or size == _shape(whole)[axis] if isinstance(size, int) else _is_multiple(size, side)
            ):
                yield f"a DMA must move a multiple of {side} along axis {axis}, or all of it"

    def memref_squeeze(self, op: Any) -> Problems:
        """Checks that a reference keeps its tiled axes."""
        if not _is_semaphore(op.result) and _shape(op.operands[0])[-2:] != _shape(op.result)[-2:]:
            yield "a DMA must keep the last two axes"

    def _access(self, buffer: Any, indices: Sequence[Any], value: Any) -> Problems:
        """Checks a load or a store, as infer_vector_layout.cc and `vector_load_rule` of apply_vector_layout.cc do."""
        if len(_shape(value)) < 2:
            yield from ["a value needs two axes"] if _is_vector(value) else []
            return
        is_word = _BITS.get(_element(value)) == 32
        for axis, side in zip((-2, -1), self._tile(buffer), strict=True):
            start, size = indices[axis], _shape(value)[axis]
            is_free = _constant(start) is not None or (axis == -2 and _shape(buffer)[-1] == self._lanes)
            if not (_is_multiple(start, side) or (is_word and is_free)):
                yield f"an access must start at a multiple of {side} along axis {axis}"
            if not is_word and size % side and size != _shape(buffer)[axis]:
                yield f"an access of narrow numbers must take a multiple of {side} along axis {axis}"

    def load(self, op: Any) -> Problems:
        return self._access(op.operands[0], list(op.operands)[1:], op.result)

    vector_load = load

    def vector_store(self, op: Any) -> Problems:
        value, buffer, *indices = op.operands
        if any(step > 1 for step in op.attributes["strides"]):
            return self._strided(op, buffer, indices)
        return self._access(buffer, indices[: len(_shape(buffer))], value)

    def _strided(self, op: Any, buffer: Any, indices: Sequence[Any]) -> Problems:
        """Checks a strided access, as `strided_op_rule_impl` of apply_vector_layout.cc does."""
        if _BITS.get(_element(buffer)) != 32 or _shape(buffer)[-1] != self._lanes:
            yield f"a strided access needs a buffer of 32-bit numbers with {self._lanes} columns"
        if list(op.attributes["strides"])[-1] != 1 or _constant(indices[-1]) != 0:
            yield "a strided access must take consecutive lanes from the first"

    def strided_load(self, op: Any) -> Problems:
        return self._strided(op, op.operands[0], list(op.operands)[1:])

    def strided_store(self, op: Any) -> Problems:
        return self._strided(op, op.operands[1], list(op.operands)[2:])

    def shape_cast(self, op: Any) -> Problems:
        """Checks a reshape, as details.rst describes."""
        old, new = _shape(op.operands[0]), _shape(op.result)
        (*_, old_rows, old_columns), (*_, rows, columns) = (1, 1, *old), (1, 1, *new)
        keeps_rows = old_rows == rows or old_rows % self._rows == rows % self._rows == 0
        if not (keeps_rows and old_columns == columns) and _maker(op.operands[0]) != "multi_reduction":
            yield "a reshape must keep the tiles of the last two axes, or restore an axis that was just reduced"

    reshape = shape_cast

    def broadcast(self, op: Any) -> Problems:
        """Checks a broadcast, as `vector_broadcast_rule` of apply_vector_layout.cc does."""
        source = op.operands[0]
        while _maker(source) == "broadcast":  # these are merged
            source = source.owner.operands[0]
        is_splat = not _is_vector(source) or _maker(source) == "constant"
        if not is_splat and math.prod(_shape(source)[-2:]) == 1 and min([1, *_shape(op.result)][-2:]) > 1:
            yield "it cannot broadcast along sublanes and lanes at once"

    def transpose(self, op: Any) -> Problems:
        if _element(op.result) == "i1":
            yield "it cannot transpose masks"

    def select(self, op: Any) -> Problems:
        """Checks a choice, as `canonicalize_select` of canonicalize_mosaic.cc does."""
        if _is_vector(op.result) and _element(op.result) == "i1":
            yield "it cannot choose between masks"

    def dynamic_rotate(self, op: Any) -> Problems:
        """Checks a rotation, as `rotate_rule_impl` of apply_vector_layout.cc does."""
        value, shift = op.operands
        axis = int(op.attributes["dimension"].value) - len(_shape(value))
        if axis >= -2 and _constant(shift) is None and _shape(value)[axis] % self._tile(value)[axis]:
            yield "a rotation by a variable needs whole tiles"

    def multi_reduction(self, op: Any) -> Problems:
        """Checks a reduction, as infer_vector_layout.cc does."""
        rank, axes = len(_shape(op.operands[0])), set(op.attributes["reduction_dims"])
        if {rank - 2, rank - 1} <= axes and _shape(op.result)[-1:] != [1]:
            yield "it cannot reduce the last two axes at once"

    def matmul(self, op: Any) -> Problems:
        """Checks a product, for the types that details.rst and `is_matmul_supported` of tpu_info.py give."""
        left, right, _ = op.operands
        if (_element(left), _element(right), _element(op.result)) not in (("f32",) * 3, ("bf16", "bf16", "f32")):
            yield "the matrix unit takes two float32 or two bfloat16 factors, and gives float32"
        if len(_shape(left)) != 2 or len(_shape(right)) != 2:
            yield "the matrix unit takes factors with two axes"
