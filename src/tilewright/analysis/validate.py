"""Checks the rules that every block program must obey, whoever wrote it."""

from tilewright.analysis.bindings import instance_problem
from tilewright.analysis.bounds_checks import check_bounds, check_claim
from tilewright.analysis.dependences import differ, primes_of
from tilewright.analysis.kinds import CONCURRENT, concurrency_conflict, kind_conflict
from tilewright.analysis.messages import conflict_text, message
from tilewright.analysis.operands import intrinsic_problem
from tilewright.analysis.proofs import holds, range_conditions
from tilewright.analysis.uninitialized import unwritten_read
from tilewright.errors import Error
from tilewright.ir.accesses import contexts, program_context
from tilewright.ir.bounds import coordinate_ranges, size_ranges
from tilewright.ir.buffer import GLOBAL, SHARED, Buffer
from tilewright.ir.callees import callee_problem, is_concurrent
from tilewright.ir.calls import HostCall
from tilewright.ir.declared_regions import Declared
from tilewright.ir.expr import at_least, conjunction, equal
from tilewright.ir.expr_printer import index_text
from tilewright.ir.index import Index, has_data, index, product
from tilewright.ir.inits import from_anchor, reducing_variables
from tilewright.ir.nests import axes_of, has_data_bounds
from tilewright.ir.node import find
from tilewright.ir.program import Program, ScalarParameter
from tilewright.ir.reductions import reduction_of
from tilewright.ir.sites import Site, sites
from tilewright.ir.stmt import (
    Block,
    Loop,
    Measure,
    jumps_out,
    read_by,
    statements,
    temporaries_of,
    variables_of,
    written_by,
)
from tilewright.ir.substitute import substitute
from tilewright.polyhedra.sets import solve

THREAD_AXES = (*(f"{level}.{axis}" for level in ("blockIdx", "threadIdx") for axis in "xyz"), "core")
MAX_UNROLLED = 4096
"""How many copies of a statement unrolling may make."""
_MAX_RANK = 64
"""NumPy's arrays have no more axes."""


def validate(program: Program, declared: Declared | None = None) -> None:
    """Raises an error that names the first broken rule."""
    for name, buffer in program.buffers.items():
        if problem := buffer_problem(program, buffer):
            raise Error(message(f"the buffer {name} {problem}", program.origin))
    for block in sites(program, Block):
        if problem := instance_problem(block) or _kind_problem(block.node) or init_problem(block):
            raise Error(message(f"block {block.node.name} {problem}", block.node.origin))
        if problem := intrinsic_problem(block):
            raise Error(message(f"block {block.node.name} cannot run on its intrinsic", block.node.origin, problem))
        if signature := (declared or {}).get(block.node.name):
            check_claim(program, block.node, signature.reads, write=False)
            check_claim(program, block.node, signature.writes, write=True)
    for call in find(HostCall, program):
        if problem := call_problem(call):
            raise Error(message(f"cannot call {call.function}, since {problem}", call.origin))
    check_bounds(program)
    for node, context in contexts(program.body, program_context(program)) if program.measured else ():
        if isinstance(node, Measure) and not holds(at_least(node.value, 0), context.ranges, context.conditions):
            raise Error(message(f"the size {node.size} may be negative", node.origin, "Check it with tw.within(...)."))
    for loop in sites(program, Loop):
        if problem := loop_problem(loop):
            raise Error(message(f"loop {loop.node.name} cannot be {loop.node.kind}", loop.node.origin, problem))
    if problem := unwritten_read(program, program.buffers):
        raise Error(problem)


def buffer_problem(program: Program, buffer: Buffer) -> str | None:
    """Describes what is wrong with a buffer's shape, layout or memory, if anything is."""
    if buffer in program.arguments:
        scalars = [parameter.buffer for parameter in program.parameters if isinstance(parameter, ScalarParameter)]
        if buffer in scalars and buffer.name in written_by(program):
            return "is a scalar parameter, which cannot be written"
        if buffer.layout or buffer.alignment or buffer.memory != GLOBAL:
            return "belongs to the caller, so it cannot have a layout, an alignment or a memory of its own"
        if buffer.strides is not None and buffer not in program.inputs:
            return "is a result, which is always dense"
    elif buffer.strides is not None:
        return "is a temporary, which takes an alignment rather than strides"
    if (buffer.swizzle or buffer.stages) and (buffer.memory != SHARED or min(buffer.swizzle, buffer.stages) < 0):
        return "has a swizzle or stages, which are positive numbers for a temporary in shared memory"
    if buffer.swizzle % 128 and buffer.swizzle not in (32, 64):
        return "has swizzled rows, which must have 32, 64 or a multiple of 128 bytes"
    if variables_of(buffer.shape).difference(program.hints) or any(map(has_data, buffer.shape)):
        return "has a shape that depends on more than the sizes"
    return _layout_problem(program, buffer) if buffer.layout else None


def _layout_problem(program: Program, buffer: Buffer) -> str | None:
    assert buffer.layout
    box = coordinate_ranges(buffer)
    ranges = size_ranges(program) | box
    stored = buffer.layout.indices
    if not holds(conjunction(at_least(value, 0) for value in stored), ranges):
        return "has a layout with a negative coordinate"
    primes = primes_of(box)
    inside = range_conditions(ranges)
    same = [equal(value, substitute(value, primes)) for value in stored]
    distinct = differ(list(map(index, box)), list(primes.values()))
    if (point := solve([distinct, *same, *inside, *(substitute(c, primes) for c in inside)])) is None:
        return None
    first, second = ([point.get(name + mark, 0) for name in box] for mark in ("", "'"))
    return f"has a layout that stores {buffer.name}{first} and {buffer.name}{second} in one place"


def call_problem(call: HostCall) -> str | None:
    """Says why a call cannot be made, if it cannot."""
    if not all(operand.is_strided and len(operand.shape) <= _MAX_RANK for operand in call.operands):
        return "each of its arrays must be a part of a buffer that strides describe"
    if call.generator and [(each.role, each.shape) for each in call.operands[:1]] != [("update", ())]:
        return "its first operand must update a variable, which keeps the draws in order"
    return callee_problem(call.callee)


def _kind_problem(block: Block) -> str | None:
    for iterator in block.iterators:
        if conflict := kind_conflict(block, iterator.name, iterator.kind):
            return f"declares {iterator.name} as {iterator.kind}, but {conflict_text(conflict)}"
    return None


def init_problem(site: Site[Block]) -> str | None:
    """Says why a block's init cannot be thought of as running just before the first step of each reduction."""
    block = site.node
    if not block.init:
        return None
    store = block.store
    if not store or not (reduction := reduction_of(store)) or store.target != block.init.target:
        return "has an init, so its body must be one store that accumulates into the element that the init sets"
    if store.buffer.name in read_by(reduction.term):
        return "has an init, so what it accumulates cannot read the target"
    others = variables_of(iterator.binding for iterator in block.iterators if iterator.kind != "reduce")
    spatial = variables_of(iterator.binding for iterator in block.iterators if iterator.kind == "spatial")
    reducing = reducing_variables(block).difference(site.context.sizes)
    skipped = from_anchor(block, site.loops)
    if reducing & others:
        return f"has an init, but {min(reducing & others)} feeds both a reducing iterator and another"
    if not skipped:
        return None
    anchor = next(outer for outer in site.scope if outer.node is skipped[0])
    names = {axis.name for axis in axes_of(skipped)}
    between = site.scope[site.scope.index(anchor) : -1]
    if not all(isinstance(outer.node, Loop) for outer in between) or jumps_out(anchor.node):
        return "has an init, but a branch or a jump lies inside its reduction"
    if idle := [a.name for a in axes_of(skipped) if a.name not in reducing | spatial and a.extent.constant != 1]:
        return f"has an init, but loop {idle[0]} inside its reduction neither reduces nor is spatial"
    if any(axis.variables & reducing & names for axis in axes_of(skipped) if axis.name not in reducing):
        return "has an init, but a spatial loop's bounds depend on a reducing one"
    inputs = read_by(block.init)
    if any(buffer.name in inputs or buffer == store.buffer for buffer in temporaries_of(anchor.node)):
        return "has an init that uses a temporary declared inside its reduction"
    for access in anchor.uses(inputs | {store.buffer.name}):
        foreign = access.context.block is not block
        if foreign and (access.buffer == store.buffer or (access.write and access.buffer.name in inputs)):
            return f"has an init, but another statement inside its reduction uses {access.buffer.name}"
    return None


def loop_problem(site: Site[Loop]) -> str | None:
    """Says why a loop cannot be of its kind, such as parallel, or returns None if it can."""
    loop = site.node
    if loop.kind == "unrolled":
        copies = 1
        for axis in axes_of(s.node for s in site.path if isinstance(s.node, Loop) and s.node.kind == "unrolled"):
            if axis.extent.constant is None or has_data_bounds(loop):
                return f"Its extent, {index_text(axis.extent)}, is not a constant. Split it, and unroll the inner loop."
            copies *= axis.extent.offset
        return f"That would make {copies} copies of its body. Split it first." if copies > MAX_UNROLLED else None
    if loop.kind not in CONCURRENT:
        return None
    if jumps_out(loop):
        return "An iteration can break out of it."
    if serial := [call.function for call in find(HostCall, loop) if not is_concurrent(call.callee)]:
        return f"It calls {serial[0]}, which runs on one thread only."
    if conflict := concurrency_conflict(loop, site.context, site.program.strict):
        problem = f"{conflict_text(conflict)}, which would run at the same time."
        if conflict.first.accumulates and conflict.second.accumulates and not site.program.strict:
            problem += f'\nTry s.rfactor("{loop.name}"), which gives each iteration its own partial result.'
        return problem
    return _thread_problem(site) if loop.kind == "thread" else None


def _thread_problem(site: Site[Loop]) -> str | None:
    loop = site.node
    if loop.thread is None or loop.thread not in THREAD_AXES:
        return f"{loop.thread!r} is not one of {', '.join(THREAD_AXES)}."
    around = [outer.node for outer in site.path[:-1] if isinstance(outer.node, Loop) and outer.node.thread]
    for outer in around:
        if outer.thread == loop.thread or (str(outer.thread).startswith("thread") and loop.thread.startswith("block")):
            return f"It lies inside loop {outer.name}, which is bound to {outer.thread}."
    for other in statements(*around[:1]):
        if isinstance(other, Loop) and other.thread == loop.thread and _extents(other) != _extents(loop):
            return f"Loop {other.name} of the same launch is bound to {loop.thread} with another extent."
    return None


def _extents(loop: Loop) -> Index:
    return product(axis.extent for axis in loop.axes)
