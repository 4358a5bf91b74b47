"""Replaces a program's calls by generated code, for exported C and for devices, which have no NumPy to call."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from tilewright.analysis.messages import message
from tilewright.arrays.sorting import arrange, is_before
from tilewright.errors import Error
from tilewright.frontend.translate import translate_routine
from tilewright.ir.arguments import Array
from tilewright.ir.calls import HostCall, Operand
from tilewright.ir.expr import Load, negation
from tilewright.ir.index import ONE, ZERO, Index, index
from tilewright.ir.names import Names
from tilewright.ir.nests import renamed_copy
from tilewright.ir.node import contains, rewrite
from tilewright.ir.program import Program
from tilewright.ir.stmt import Axis, Block, Fail, If, Loop, Stmt, Store
from tilewright.ir.substitute import substitute
from tilewright.ir.tensor import Tensor


def _sort(keys: Array) -> None:
    arrange(keys, None, len(keys), 0, len(keys), is_before)


def _sort_stably(keys: Array) -> None:
    arrange(keys, np.arange(len(keys)), len(keys), 0, len(keys), is_before)


def _argsort(keys: Array, order: Array) -> None:
    places = np.arange(len(keys))
    arrange(keys.copy(), places, len(keys), 0, len(keys), is_before)
    for n in range(len(order)):
        order[n] = places[n]


def _wanted(kth: Array, count: int) -> tuple[int, int]:
    """Returns the range that holds the positions at which to partition."""
    if np.any(kth < -count) or np.any(kth >= count):
        raise ValueError("kth is out of bounds")
    return (0, count) if kth.ndim else (int(kth[()]) % count, int(kth[()]) % count + 1)


def _partition(keys: Array, kth: Array) -> None:
    for at in np.ndindex(keys.shape[:-1]):
        arrange(keys[at], None, keys.shape[-1], *_wanted(kth, keys.shape[-1]), is_before)


def _argpartition(keys: Array, kth: Array, order: Array) -> None:
    for at in np.ndindex(keys.shape[:-1]):
        places = np.arange(keys.shape[-1])
        arrange(keys[at].copy(), places, len(places), *_wanted(kth, len(places)), is_before)
        for n in range(order.shape[-1]):
            order[at][n] = places[n]


_ROUTINES: dict[str, Callable[..., None]] = {
    "sort": _sort,
    "argsort": _argsort,
    "partition": _partition,
    "argpartition": _argpartition,
}


def without_calls(program: Program, where: str) -> Program:
    """Inlines a routine for each call that sorts, and refuses any other call. `where` says what cannot make it."""
    if program.generators:
        raise Error(f"{where} cannot use a generator of random numbers. Draw them outside, and pass them in an array.")
    if not contains(HostCall, program):
        return program
    names = Names(program)

    def visit(node: Any) -> Any:
        if not isinstance(node, HostCall):
            return node
        if node.function not in _ROUTINES or any(each.is_complex for each in node.operands):
            advice = "Call it outside the function, and pass its result."
            raise Error(message(f"{where} cannot call NumPy's {node.function}", node.origin, advice))
        return _inlined(node, names)

    return rewrite(program, visit)


def _inlined(call: HostCall, names: Names) -> Stmt:
    is_stable = call.function == "sort" and ("kind", "stable") in call.options
    tensors = [Tensor((64,) * len(each.shape), each.element.dtype) for each in call.operands]
    axes = [range(len(each.shape)) for each in call.operands]
    routine = translate_routine(_sort_stably if is_stable else _ROUTINES[call.function], tensors, axes)
    operands = dict(zip(routine.inputs, call.operands, strict=True))
    symbols = {str(n.name): (own, axis) for buffer, own in operands.items() for axis, n in enumerate(buffer.shape)}
    sizes = {name: own.shape[axis] for name, (own, axis) in symbols.items()}
    rooms = {name: _room(own, axis) for name, (own, axis) in symbols.items()}

    def placed(buffer: Any) -> Any:
        return replace(buffer, shape=tuple(substitute(extent, rooms) for extent in buffer.shape))

    def visit(node: Any) -> Any:
        if isinstance(node, Loop | Block):
            node = replace(node, temporaries=tuple(map(placed, node.temporaries)))
        if isinstance(node, Load | Store):
            element = Load(placed(node.buffer), node.indices)
            if own := operands.get(node.buffer):
                element = substitute(own.element, dict(zip(own.subscripts, node.indices, strict=True)))  # type: ignore[assignment]
            node = element if isinstance(node, Load) else replace(node, buffer=element.buffer, indices=element.indices)
        return replace(node, origin=call.origin) if isinstance(node, Stmt) else node

    checks = tuple(If(negation(each.condition), (Fail(each.failure),)) for each in routine.requirements)
    whole = Loop((Axis("once", ZERO, ONE),), checks + routine.body, temporaries=routine.temporaries)
    (block,) = renamed_copy((whole,), names, call.function)
    # The sizes take names of their own first, since an operand may use the caller's sizes of the same names.
    primed = {name: index(f"{name}'") for name in sizes}
    return substitute(rewrite(substitute(block, primed), visit), {f"{name}'": value for name, value in sizes.items()})


def _room(operand: Operand, axis: int) -> Index:
    """Bounds an extent of an operand by one that depends only on the sizes."""
    element, name = operand.element, operand.subscripts[axis]
    sides = zip(element.indices, element.buffer.shape, strict=True) if isinstance(element, Load) else ()
    return next((extent for value, extent in sides if value.coefficient(name)), operand.shape[axis])
