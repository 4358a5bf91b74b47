"""Defines the primitives that change where and how a temporary is stored."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from tilewright.analysis.dependences import Pair, precedes
from tilewright.analysis.messages import instance_text
from tilewright.analysis.validate import buffer_problem
from tilewright.errors import ScheduleError
from tilewright.ir.accesses import Access
from tilewright.ir.bounds import coordinate_ranges, size_ranges, symbolic_bound
from tilewright.ir.buffer import GLOBAL, LOCAL, REGISTER, SHARED, Buffer, Layout, addresses, coordinate
from tilewright.ir.calls import HostCall
from tilewright.ir.dtypes import DType
from tilewright.ir.expr import Cast, Load, equal, less
from tilewright.ir.index import has_data, index
from tilewright.ir.node import find, rewrite
from tilewright.ir.program import Program
from tilewright.ir.sites import accesses_to, sites
from tilewright.ir.stmt import Block, Loop, Store, touched_by, written_by
from tilewright.ir.substitute import (
    redeclare,
    replace_accesses,
    replace_declaration,
    replace_loads,
    substitute,
    transposed,
)
from tilewright.schedule.edits import decompose_inits, sink_declaration
from tilewright.schedule.handles import find_temporary, integer, movable_loop, parse_indices, refusal
from tilewright.schedule.steps import ScheduleState, primitive

MEMORIES = (GLOBAL, SHARED, LOCAL, REGISTER)
_MAX_ROLLED = 64


def checked_memory(memory: str) -> str:
    """Returns the name of a memory, or refuses one that no target can have."""
    if memory not in MEMORIES and not (isinstance(memory, str) and memory.isidentifier() and memory[0].isupper()):
        known = f"{', '.join(MEMORIES)}, and an accelerator's own, which start with a capital letter"
        raise ScheduleError(f"there is no memory {memory!r}. The memories are: {known}.")
    return memory


def _changed(program: Program, buffer: Buffer) -> tuple[Program, None]:
    if problem := buffer_problem(program, buffer):
        raise ScheduleError(f"cannot change {buffer.name} of {program.name}: afterwards it {problem}")
    return redeclare(program, buffer), None


def _axis(buffer: Buffer, axis: int, rank: int) -> int:
    if not -rank <= integer(axis, "an axis") < rank:
        raise ScheduleError(f"{buffer.name} has {rank} axes, so it has no axis {axis}")
    return axis % rank


def set_scope(program: Program, buffer: str, memory: str) -> tuple[Program, None]:
    """Puts a temporary in a memory: "global", "shared", "local", "register", or one of an accelerator such as "UB".

    On a CPU a small local temporary is on the stack. A register one is held in variables if, after unrolling and
    vectorizing, all its indices are constants.

    Before:
        T = np.empty(4, np.float32)
        for i in range(4):
            T[i] = X[i]
            Y[i] = T[i]

    After s.set_scope("T", "local"):
        T = tw.alloc((4,), "float32", memory="local")
        for i in range(4):
            T[i] = X[i]  # T
            Y[i] = T[i]  # Y
    """
    return _changed(program, replace(find_temporary(program, buffer), memory=checked_memory(memory)))


def storage_align(program: Program, buffer: str, axis: int, factor: int, offset: int = 0) -> tuple[Program, None]:
    """Pads a temporary until the stride of a stored axis leaves `offset` when divided by `factor`.

    Before:
        T = np.empty((4, 8), np.float32)
        for i in range(4):
            T[i, 0] = X[i]
            Y[i] = T[i, 0]

    After s.storage_align("T", 0, 8, 1):
        T = tw.alloc((4, 8), "float32", alignment=((0, 8, 1),))
        for i in range(4):
            T[i, 0] = X[i]  # T
            Y[i] = T[i, 0]  # Y
    """
    old = find_temporary(program, buffer)
    axis = _axis(old, axis, len(old.layout.indices if old.layout else old.shape))
    factor = integer(factor, "a factor", 1)
    rules = (
        *(rule for rule in old.alignment if rule[0] != axis),
        (axis, factor, integer(offset, "an offset", 0) % factor),
    )
    return _changed(program, replace(old, alignment=tuple(sorted(rules))))


def transform_layout(
    program: Program, buffer: str, layout: Any, lanes: int | None = None, swizzled: bool = False
) -> tuple[Program, None]:
    """Stores a temporary in another order. `layout` is a lambda, or its text, from coordinates to stored ones.

    No two elements may get the same place. Places that no element gets are padding. The stored axis `lanes` runs
    along the lanes of a warp, as the fragments of Tensor Cores need. If a temporary in shared memory is `swizzled`,
    a GPU reorders the 16-byte runs along its last stored axis, so that the runs of a column lie in different banks.

    Before:
        T = np.empty((4, 8), np.float32)
        for j in range(8):
            T[0, j] = X[j]
            Y[j] = T[0, j]

    After s.transform_layout("T", lambda i, j: (j // 4, i, j % 4)):
        T = tw.alloc((4, 8), "float32", layout=lambda a0, a1: (a1 // 4, a0, a1 % 4))
        for j in range(8):
            T[0, j] = X[j]  # T
            Y[j] = T[0, j]  # Y
    """
    old = find_temporary(program, buffer)
    formals, values = parse_indices(program, layout, ())
    if len(set(formals)) != len(old.shape):
        raise ScheduleError(f"the layout of {buffer} must be a lambda of {len(old.shape)} coordinates")
    indices = tuple(substitute(value, {name: coordinate(n) for n, name in enumerate(formals)}) for value in values)
    roles = list(addresses(len(indices)))
    if lanes is not None:
        roles[_axis(old, lanes, len(indices))] = "warp"
    new = replace(old, layout=Layout(indices, tuple(roles)), alignment=(), swizzle=0)
    if swizzled:
        row = symbolic_bound(indices[-1], coordinate_ranges(old), size_ranges(program), True) if indices else None
        if row is None or row.terms:
            raise ScheduleError(f"the last stored axis of {buffer} must have a constant extent to be swizzled")
        new = replace(new, swizzle=(row.offset + 1) * old.dtype.itemsize)
    return _changed(program, new)


def produce_ahead(program: Program, buffer: str, stages: int) -> tuple[Program, None]:
    """Has a Hopper GPU fill a temporary in shared memory up to `stages` iterations of its loop before it is used.

    A further warpgroup, the producer, runs the blocks that fill it. They must come first among those that use it, and
    read only arrays that the kernel does not write. Other targets run them in their place.

    Before:
        for i in range(8):
            Y[i] = X[i] + 1

    After s.split("i", 2); s.reindex("Y", "X", at="i_outer", memory="shared"); s.produce_ahead("X_packed", 3):
        for i_outer in range(4):
            X_packed = tw.alloc((2,), "float32", memory="shared", stages=3)
            for X_packed_0 in range(2):
                X_packed[X_packed_0] = X[2 * i_outer + X_packed_0]  # X_packed
            for i_inner in range(2):
                Y[2 * i_outer + i_inner] = X_packed[i_inner] + 1.0  # Y
    """
    return _changed(
        program, replace(find_temporary(program, buffer), stages=integer(stages, "the number of stages", 1))
    )


def transpose(program: Program, buffer: str, order: Sequence[int]) -> tuple[Program, None]:
    """Puts the axes of a temporary in another order, in its shape and in all its subscripts.

    Before:
        T = np.empty((4, 8), np.float32)
        for j in range(8):
            T[0, j] = X[j]
            Y[j] = T[0, j]

    After s.transpose("T", [1, 0]):
        T = tw.alloc((8, 4), "float32")
        for j in range(8):
            T[j, 0] = X[j]  # T
            Y[j] = T[j, 0]  # Y
    """
    old = find_temporary(program, buffer)
    axes = [integer(axis, "an axis") for axis in order] if isinstance(order, list | tuple) else None
    if axes is None or sorted(axes) != list(range(len(old.shape))) or old.layout or old.alignment or old.strides:
        raise ScheduleError(f"{order!r} is not an order of the axes of {buffer}, or that has a layout already")
    return transposed(program, buffer, axes), None


def defer_cast(program: Program, buffer: str) -> tuple[Program, None]:
    """Stores a temporary in the type that all its values are converted from, and converts them where they are read.

    Before:
        T = np.empty(4, np.float32)
        for i in range(4):
            T[i] = np.float32(np.float16(X[i]))
            Y[i] = T[i] * T[i]

    After s.defer_cast("T"):
        T = tw.alloc((4,), "float16")
        for i in range(4):
            T[i] = np.float16(X[i])  # T
            Y[i] = np.float32(T[i]) * np.float32(T[i])  # Y
    """
    old = find_temporary(program, buffer)
    if (dtype := source_type(program, buffer)) is None or old.swizzle:
        raise ScheduleError(f"not all values of {buffer} are converted from one type, or it is swizzled")
    new = replace(old, dtype=dtype)

    def without_cast(node: Any) -> Any:
        if isinstance(node, Store) and node.buffer.name == buffer and isinstance(node.value, Cast):
            return replace(node, buffer=new, value=node.value.value)
        return node

    changed = replace_loads(rewrite(program, without_cast), buffer, lambda at: Cast(old.dtype, Load(new, at.indices)))
    return replace_declaration(changed, buffer, new), None


def source_type(program: Program, buffer: str) -> DType | None:
    """Returns the type from which all values that are stored into a buffer are converted, if there is one."""
    values = [store.value for store in find(Store, program) if store.buffer.name == buffer]
    types = {value.value.dtype if isinstance(value, Cast) else None for value in values}
    is_result = buffer in written_by(*find(HostCall, program))
    return types.pop() if len(types) == 1 and not is_result else None


def privatize(program: Program, buffer: str, loop: str) -> tuple[Program, None]:
    """Declares a temporary in a loop, so that it takes only the room that one iteration needs.

    Each iteration must write whatever it reads of it.

    Before:
        T = np.empty(4, np.float32)
        for i in range(8):
            for j in range(4):
                T[j] = X[i, j]
            Y[i] = T[0] + T[3]

    After s.privatize("T", "i"):
        for i in range(8):
            T = tw.alloc((4,), "float32")
            for j in range(4):
                T[j] = X[i, j]  # T
            Y[i] = T[0] + T[3]  # Y
    """
    action = f"declare {buffer} in loop {loop}"
    site = movable_loop(program, loop, action)
    find_temporary(program, buffer)
    if (changed := sink_declaration(program, buffer, loop)) is None:
        raise refusal(action, site, f"{buffer} is used outside the loop, or carries values between its iterations.")
    return changed, None


def hoist(program: Program, buffer: str) -> tuple[Program, None]:
    """Declares a loop's temporary around that loop, whose iterations then share it.

    Before:
        for i in range(8):
            T = np.empty(4, np.float32)
            for j in range(4):
                T[j] = X[i, j]
            Y[i] = T[0] + T[3]

    After s.hoist("T"):
        T = tw.alloc((4,), "float32")
        for i in range(8):
            for j in range(4):
                T[j] = X[i, j]  # T
            Y[i] = T[0] + T[3]  # Y
    """
    own = find_temporary(program, buffer)
    if not (owners := sites(program, Loop, lambda loop: own in loop.temporaries)):
        raise ScheduleError(f"cannot hoist {buffer} of {program.name}: no loop declares it")
    site = owners[0]
    if site.node.kind != "serial":
        raise refusal(f"hoist {buffer}", site, f"Loop {site.node.name} is not serial.")
    bare = replace(site.node, temporaries=tuple(other for other in site.node.temporaries if other != own))
    return site.replaced(bare, declaring=(own,)), None


def roll(program: Program, buffer: str, axis: int, size: int | None = None) -> tuple[Program, int]:
    """Makes one axis of a temporary a ring of `size` elements, by default the smallest that works. Returns the size.

    Before:
        T = np.empty(8, np.float32)
        for i in range(8):
            T[i] = X[i] * X[i]
            if i >= 2:
                Y[i] = T[i] - T[i - 2]

    After s.roll("T", 0):
        T = tw.alloc((3,), "float32")
        for i in range(8):
            T[i % 3] = X[i] * X[i]  # T
            if i >= 2:
                Y[i] = T[i % 3] - T[(i + 1) % 3]  # Y
    """
    old = find_temporary(program, buffer)
    axis = _axis(old, axis, len(old.shape))
    program = decompose_inits(
        program, [s.node.name for s in sites(program, Block) if s.node.init and buffer in touched_by(s.node)]
    )
    found = accesses_to(program, old.name)
    if old.layout or any(has_data(value) for access in found for value in access.indices):
        raise ScheduleError(f"cannot roll {buffer} of {program.name}: it has a layout, or its indices depend on data")
    for length in range(1, _MAX_ROLLED + 1) if size is None else [integer(size, "the size of a ring", 1)]:
        if not (problem := _overwritten(found, axis, length, -1) and _overwritten(found, axis, length, 1)):
            break
    else:
        raise ScheduleError(f"cannot roll axis {axis} of {buffer} in {program.name}\n{problem}")
    ring = replace(old, shape=(*old.shape[:axis], index(length), *old.shape[axis + 1 :]))
    program = replace_accesses(program, buffer, lambda at: Load(ring, (*at[:axis], at[axis] % length, *at[axis + 1 :])))
    return redeclare(program, ring), length


def _overwritten(found: Sequence[Access], axis: int, length: int, direction: int) -> str:
    """Describes a use of an element after a later one along the axis has taken its place, if there is one."""
    for write in (access for access in found if access.write):
        for use in found:
            pair = Pair(write, use, 0, same_element=False)
            new = write.indices
            old = pair.primed_time(use.indices)
            gap = (new[axis] - old[axis]) * direction
            others = (equal(a, b) for n, (a, b) in enumerate(zip(new, old, strict=True)) if n != axis)
            order = precedes(write.context.time, pair.primed_time(use.context.time))
            if conflict := pair.conflict(less(0, gap), equal(gap % length, 0), *others, order):
                where = instance_text(use.context, conflict.second_point)
                element = f"{write.buffer.name}{list(conflict.element or ())}"
                return f"In a ring of {length}, {element} takes the place of an element that is still used at {where}."
    return ""


class StorageSteps(ScheduleState):
    """The methods of `Schedule` that change how a temporary is stored."""

    set_scope = primitive(set_scope)
    storage_align = primitive(storage_align)
    transform_layout = primitive(transform_layout)
    produce_ahead = primitive(produce_ahead)
    transpose = primitive(transpose)
    defer_cast = primitive(defer_cast)
    privatize = primitive(privatize)
    hoist = primitive(hoist)
    roll = primitive(roll)
