"""Defines `narrow_indices`, which keeps positions in 32 bits for a unit that has no more."""

from dataclasses import replace
from typing import Any

from tilewright.errors import ScheduleError
from tilewright.ir.bounds import Ranges, interval, ranges_of
from tilewright.ir.calls import HostCall
from tilewright.ir.dtypes import INT32, INT64, limits
from tilewright.ir.expr import Cast, Load, Op, Select, cast_to, const, is_affine
from tilewright.ir.index import Expr, Index
from tilewright.ir.node import find, rewrite, walk
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Store, touched_by
from tilewright.ir.substitute import replace_declaration
from tilewright.schedule.handles import find_temporary
from tilewright.schedule.steps import ScheduleState, primitive

_LOWEST, _LARGEST = limits(INT32)
_NONE = const(limits(INT64)[1], INT64)
"""What a search for the first position starts from."""


def narrow_indices(program: Program, buffer: str) -> tuple[Program, None]:
    """Stores a temporary of int64 in int32, if it only holds choices among indices that fit, as that of an argmax does.

    The largest int32 stands for the largest int64. Other blocks must convert it to another type where they read it.

    Before:
        T = np.empty(1, np.int64)
        T[0] = 99
        for i in range(8):
            T[0] = min(T[0], i if X[i] > 0 else 99)
        Y[0] = np.float32(T[0])

    After s.narrow_indices("T"):
        T = tw.alloc((1,), "int32")
        ...min(T[0], np.int32(i) if X[i] > 0.0 else 99)...
    """
    old = find_temporary(program, buffer)
    new = replace(old, dtype=INT32)
    problem = f"{buffer} must be of int64, and hold only minima, maxima and choices of indices that fit int32"
    if old.dtype != INT64 or buffer in touched_by(*find(HostCall, program)):
        raise ScheduleError(problem)

    def narrow(value: Expr, ranges: Ranges) -> Expr:
        match value:
            case Load(source, indices) if source == old:
                return Load(new, indices)
            case Op("min" | "max" | "minimum" | "maximum" as name, operands):
                return Op(name, tuple(narrow(operand, ranges) for operand in operands))
            case Select(condition, then, otherwise):
                return Select(condition, narrow(then, ranges), narrow(otherwise, ranges))
            case Index() if value == _NONE:
                return const(_LARGEST, INT32)
            case Index() if is_affine(value) and all(_LOWEST <= end < _LARGEST for end in interval(value, ranges)):
                return cast_to(INT32, value)
        raise ScheduleError(problem)

    def storing(node: Any) -> Any:
        if not isinstance(node, Block) or not node.store or node.store.buffer != old:
            return node
        ranges = ranges_of(node.iterators)
        init, store = (
            each and replace(each, buffer=new, value=narrow(each.value, ranges)) for each in (node.init, node.store)
        )
        assert store
        return replace(node, init=init, body=(store,))

    def reading(node: Any) -> Any:
        match node:
            case Cast(dtype, Load(source, indices)) if source == old:
                own = Load(new, indices)
                return Select(Op("eq", (own, const(_LARGEST, INT32))), cast_to(dtype, _NONE), cast_to(dtype, own))
        return node

    changed = rewrite(rewrite(program, storing), reading)
    if any(node.buffer == old for node in walk(changed) if isinstance(node, Load | Store)):
        raise ScheduleError(f"{buffer} must be written by plain blocks, and converted wherever else it is read")
    return replace_declaration(changed, buffer, new), None


class NarrowingSteps(ScheduleState):
    """The methods of `Schedule` that give a temporary a narrower type."""

    narrow_indices = primitive(narrow_indices)
