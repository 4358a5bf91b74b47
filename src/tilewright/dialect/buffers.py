"""Parsing the declarations of buffers, and the regions in `tw.reads` and `tw.writes`."""

import ast
from collections.abc import Mapping
from dataclasses import replace

from tilewright.dialect.expressions import index_of, subscripted
from tilewright.dialect.literals import dtype_of, literal, python_value
from tilewright.dialect.scope import Scope
from tilewright.dialect.syntax import ParseError, arguments, items
from tilewright.ir.buffer import GLOBAL, AxisRole, Buffer, Layout, coordinate
from tilewright.ir.declared_regions import DeclaredRegion
from tilewright.ir.dtypes import FLOAT32, FLOAT64
from tilewright.ir.index import ONE, ZERO, Index, has_data, index
from tilewright.ir.spelling import name_of
from tilewright.ir.substitute import substitute

STORAGE_OPTIONS = ("memory", "layout", "strides", "alignment", "swizzle", "stages", "complex")
_LANES: dict[str, AxisRole] = {"tw.vector": "vector", "tw.warp": "warp"}


def buffer_of(name: str, call: ast.Call, scope: Scope) -> Buffer:
    """Parses the buffer that `tw.array`, `tw.alloc` or `tw.result` declares."""
    given = arguments(call, ["shape", "dtype"], STORAGE_OPTIONS)
    shape = indices_of(given["shape"], scope)
    if any(extent.constant is not None and extent.constant < 0 for extent in shape):
        raise ParseError(given["shape"], f"the shape of {name} has a negative extent")
    return with_storage(Buffer(name, dtype_of(given["dtype"], scope), shape), given, scope)


def with_storage(buffer: Buffer, given: Mapping[str, ast.expr], scope: Scope) -> Buffer:
    """Applies those of the `STORAGE_OPTIONS` options that are given to a buffer."""
    layout = _layout(given["layout"], len(buffer.shape), scope) if "layout" in given else None
    rank = len(layout.indices if layout else buffer.shape)
    strides = indices_of(given["strides"], scope) if "strides" in given else None
    if strides is not None and len(strides) != rank:
        raise ParseError(given["strides"], f"{buffer.name} needs {rank} strides, one for each stored axis")
    is_complex = "complex" in given and literal(given["complex"], scope, bool)
    has_pairs = buffer.shape[-1:] == (index(2),) and buffer.dtype in (FLOAT32, FLOAT64) and not layout
    are_adjacent = not strides or (strides[-1] == ONE and all(stride % 2 == ZERO for stride in strides[:-1]))
    if is_complex and not (has_pairs and are_adjacent):
        raise ParseError(given["complex"], f"to be complex, {buffer.name} needs a last axis of two adjacent floats")
    return replace(
        buffer,
        is_complex=is_complex,
        memory=literal(given["memory"], scope, str) if "memory" in given else GLOBAL,
        layout=layout,
        strides=strides,
        alignment=_alignment(given["alignment"], rank, scope) if "alignment" in given else (),
        swizzle=literal(given["swizzle"], scope, int) if "swizzle" in given else 0,
        stages=literal(given["stages"], scope, int) if "stages" in given else 0,
    )


def indices_of(node: ast.expr, scope: Scope) -> tuple[Index, ...]:
    """Parses a shape, or any other tuple of indices."""
    if isinstance(node, ast.Attribute) and node.attr == "shape":
        return scope.buffer(node.value).shape
    if scope.is_constant(node) and isinstance(numbers := python_value(node, scope), tuple):
        if any(type(number) is not int for number in numbers):
            raise ParseError(node, f"{ast.unparse(node)} is not a tuple of ints")
        return tuple(map(index, numbers))
    return tuple(index_of(item, scope) for item in items(node))


def _layout(node: ast.expr, rank: int, scope: Scope) -> Layout:
    if not isinstance(node, ast.Lambda) or len({formal.arg for formal in node.args.args}) != rank:
        advice = "For a matrix in panels of 16 columns, write layout=lambda i, j: (j // 16, i, j % 16)."
        raise ParseError(node, f"this layout must be a lambda of {rank} coordinates", advice)
    logical = {name_of(formal.arg): coordinate(axis) for axis, formal in enumerate(node.args.args)}
    inside = scope.hiding(scope.variables, "A layout sees only its coordinates and the sizes.").with_variables(logical)
    indices: list[Index] = []
    roles: list[AxisRole] = []
    for item in items(node.body):
        roles.append(_LANES.get(scope.called(item), "memory"))
        stored = arguments(item, ["index"])["index"] if isinstance(item, ast.Call) and roles[-1] != "memory" else item
        indices.append(substitute(index_of(stored, inside), logical))
        if has_data(indices[-1]):
            raise ParseError(item, "a layout cannot depend on data")
    return Layout(tuple(indices), tuple(roles))


def _alignment(node: ast.expr, rank: int, scope: Scope) -> tuple[tuple[int, int, int], ...]:
    rules = []
    for rule in literal(node, scope, tuple):
        match rule:
            case (int(axis), int(factor), int(offset)) if 0 <= axis < rank and 0 <= offset < factor:
                rules.append((axis, factor, offset))
            case _:
                advice = "Write alignment=((axis, factor, offset), ...) with a stored axis and 0 <= offset < factor."
                raise ParseError(node, f"{rule!r} is not an alignment", advice)
    return tuple(rules)


def region_of(node: ast.expr, scope: Scope) -> DeclaredRegion:
    """Parses a region: a buffer with an index or a slice for each axis, or a bare name for the whole buffer."""
    if isinstance(node, ast.Name):
        return DeclaredRegion(scope.buffer(node), tuple((ZERO, extent) for extent in scope.buffer(node).shape))
    buffer, subscripts = subscripted(node, scope)
    return DeclaredRegion(buffer, tuple(_span(*pair, scope) for pair in zip(subscripts, buffer.shape, strict=True)))


def _span(node: ast.expr, extent: Index, scope: Scope) -> tuple[Index, Index]:
    if not isinstance(node, ast.Slice):
        point = index_of(node, scope)
        return point, point + 1
    if node.step:
        raise ParseError(node, "a region is a box, so its slices have no step")
    return index_of(node.lower, scope) if node.lower else ZERO, index_of(node.upper, scope) if node.upper else extent
