"""Whether each element that is read has been written before."""

from collections.abc import Collection, Sequence

from tilewright.analysis.dependences import precedes
from tilewright.analysis.messages import element_text, instance_text, message
from tilewright.ir.accesses import Access, accesses, by_buffer, program_context
from tilewright.ir.expr import Constraint, conjunction, equal, is_affine, negation
from tilewright.ir.index import Expr, Index, evaluate, has_data, index
from tilewright.ir.program import Program
from tilewright.ir.substitute import substitute
from tilewright.polyhedra.sets import solve, uncovered


def unwritten_read(program: Program, names: Collection[str]) -> str | None:
    """Describes a read of one of these buffers that certainly comes before any write, at the hinted sizes."""
    if not names:
        return None
    sizes = {name: index(hint) for name, hint in program.hints.items()}
    for name, group in by_buffer(accesses(program.body, program_context(program))).items():
        writes = [access for access in group if access.write]
        for read in (access for access in group if name in names and not access.write and access.exact):
            if (point := first_use(read, writes, sizes)) is not None:
                element = tuple(evaluate(value, point | program.hints) for value in read.indices)
                instance = instance_text(read.context, point | program.hints)
                problem = f"{element_text(name, element)} read at {instance} before anything has written it"
                return message(problem, read.context.origin)
    return None


def first_use(read: Access, writes: Sequence[Access], sizes: dict[str, Index], depth: int = 0) -> dict[str, int] | None:
    """An instance of `read` that none of the writes can come before, in one iteration of the first `depth` axes.

    Sizes that `sizes` gives no value are left open.
    """
    needed = [substitute(condition, sizes) for condition in read.context.constraints]
    covers = [[substitute(condition, sizes) for condition in cover(read, write, depth)] for write in writes]
    guesses = [
        substitute(conjunction(_guess(own, write, read)), sizes) for own, write in zip(covers, writes, strict=True)
    ]
    if solve([*needed, *(negation(guess) for guess in guesses if is_affine(guess))]) is None:
        return None
    return uncovered(needed, covers, [*read.context.names, *(name for name in read.context.sizes if name not in sizes)])


def cover(read: Access, write: Access, depth: int) -> list[Expr]:
    """When an instance of the write, with its own variables primed, comes before the read and hits its element."""
    primes = {name: index(name + "'") for name in write.context.names[max(len(write.shared_axes), depth) :]}
    subscripts = zip(read.indices, write.indices, strict=True)
    return [
        *(equal(a, substitute(b, primes)) for a, b in subscripts if not has_data(b)),
        *(substitute(condition, primes) for condition in write.context.constraints),
        precedes([substitute(value, primes) for value in write.context.time], read.context.time),
    ]


def _guess(conditions: list[Expr], write: Access, read: Access) -> list[Expr]:
    """The cover for one likely instance of the write, which leaves no variable to eliminate."""
    primed = [name + "'" for name in write.context.names]
    for axis, name in zip(write.context.axes, primed, strict=True):
        gaps = [c.index for c in conditions if isinstance(c, Constraint) and c.equality]
        deciding = [(gap, gap.coefficient(name)) for gap in gaps if gap.variables.intersection(primed) == {name}]
        solutions = [index(name) - gap * factor for gap, factor in deciding if factor in (1, -1)]
        value = solutions[0] if solutions else index(axis.name) if axis in read.context.axes else axis.start
        conditions = [substitute(condition, {name: value}) for condition in conditions]
    return conditions
