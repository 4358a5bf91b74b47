"""The lowering passes for an accelerator, in order."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from tilewright.analysis.messages import message
from tilewright.errors import Error
from tilewright.ir.accesses import Context
from tilewright.ir.bounds import ranges_of
from tilewright.ir.buffer import GLOBAL, Buffer
from tilewright.ir.expr import is_affine
from tilewright.ir.inits import separate_inits
from tilewright.ir.names import Names
from tilewright.ir.nests import axes_of, has_data_bounds
from tilewright.ir.node import contains, find, rewrite
from tilewright.ir.program import Program
from tilewright.ir.stmt import Body, If, Loop, Stmt, read_by, statements, touched_by
from tilewright.ir.substitute import substitute
from tilewright.lower.accelerator.allocation import allocate_buffers, plan_buffers
from tilewright.lower.accelerator.flags import with_flags
from tilewright.lower.accelerator.instructions import InstructionSelector
from tilewright.lower.accelerator.nodes import CoreTasks, Instruction
from tilewright.lower.accelerator.three_address import three_address_code
from tilewright.targets.accelerator import CORE_AXIS, Accelerator, VectorUnit


def lower_for_accelerator(
    program: Program, target: Accelerator, selector: type[InstructionSelector] = InstructionSelector
) -> Program:
    """Lowers a scheduled program to tasks for the cores, inside loops and branches that the host runs."""
    if program.sizes:
        problem = f"{target.name} needs to know all sizes, so {program.name} cannot be dynamic"
        raise Error(message(problem, program.origin))
    for loop in find(Loop, program):
        if loop.thread not in (None, CORE_AXIS):
            problem = f"loop {loop.name} is bound to {loop.thread}, but {target.name} has cores"
            raise Error(message(problem, loop.origin, f'Bind it to "{CORE_AXIS}" instead.'))
    program = separate_inits(program, Names(program), keep_intrinsics=True)
    builder = _TaskBuilder(selector(program, target))
    body = builder.body(program.body, program.temporaries, Context())
    return rewrite(replace(program, body=body, temporaries=tuple(builder.arrays)), _without_single_loop)


def _without_single_loop(node: Stmt) -> Stmt | Body:
    if isinstance(node, Loop) and not node.temporaries and all(axis.extent.constant == 1 for axis in node.axes):
        return tuple(substitute(child, {axis.name: axis.start for axis in node.axes}) for child in node.body)
    return node


def has_open_branch(node: Stmt) -> bool:
    """Tells whether a statement is a branch on data that lies in no block, or plain loops around one.

    Nothing on the chip may pass between the branch and the other statements of these loops.
    """
    if isinstance(node, Loop) and not node.thread and not has_data_bounds(node) and contains(If, node):
        groups = _statement_groups(node.body, [buffer for buffer in node.temporaries if buffer.memory != GLOBAL])
        return any(len(group) == 1 and has_open_branch(group[0]) for group in groups)
    return isinstance(node, If) and not is_affine(node.condition)


def _is_for_host(node: Stmt, target: Accelerator) -> bool:
    """Tells whether the host runs a statement: one with a loop over cores, or with a choice between nests."""
    if target.language == "pipes" and has_open_branch(node):
        return True
    is_open = isinstance(node, If) or (isinstance(node, Loop) and not has_data_bounds(node))
    return is_open and target.cores > 1 and any(isinstance(n, Loop) and n.thread for n in statements(node))


class _TaskBuilder:
    """Divides a program into the host's control flow and tasks, and lowers each task."""

    def __init__(self, selector: InstructionSelector) -> None:
        self.target = selector.target
        self.selector = selector
        self.arrays: list[Buffer] = []
        """The temporaries in the main memory that outlive a task."""

    def body(self, body: Body, temporaries: Sequence[Buffer], context: Context) -> Body:
        self.arrays += [buffer for buffer in temporaries if buffer.memory == GLOBAL]
        own = [buffer for buffer in temporaries if buffer.memory != GLOBAL]
        return tuple(
            self.run(run, [b for b in own if b.name in touched_by(*run)], context)
            for run in _statement_groups(body, own)
        )

    def run(self, run: Body, own: Sequence[Buffer], context: Context) -> Stmt:
        if not (outer := [node for node in run if _is_for_host(node, self.target)]):
            return self.tasks(CoreTasks((), run), own, context)
        is_branch = (
            len(run) == 1 and isinstance(run[0], If) and read_by(run[0].condition).isdisjoint(b.name for b in own)
        )
        if own and not is_branch:
            problem = f"{own[0].name} is in one core's {own[0].memory}, so it must be declared in the loop over cores"
            raise Error(message(problem, outer[0].origin))
        match node := outer[0]:
            case If(_, then, otherwise):
                return replace(node, then=self.body(then, own, context), otherwise=self.body(otherwise, own, context))
            case Loop(axes, body, thread=str()):
                return self.tasks(CoreTasks(axes, body), node.temporaries, context.counting(axes))
        assert isinstance(node, Loop)
        return replace(node, body=self.body(node.body, node.temporaries, context.counting(node.axes)), temporaries=())

    def tasks(self, tasks: CoreTasks, own: Sequence[Buffer], context: Context) -> CoreTasks:
        target = self.target
        tasks = replace(tasks, body=self.selector.body(tasks.body, context.declaring(own)))
        if target.language == "pipes":
            tasks = rewrite(tasks, self.operations)
        places = plan_buffers(tasks, own, context, target)
        if target.language == "pipes":
            tasks = replace(tasks, body=with_flags(tasks.body, places, context, target.flag_ids))
        return allocate_buffers(tasks, places, {**context.ranges, **ranges_of(axes_of(find(Loop, tasks)))}, target)

    def operations(self, node: Stmt) -> Stmt | Body:
        if isinstance(node, Instruction) and isinstance(node.place, VectorUnit):
            return three_address_code(node, node.place, self.selector.scalars)
        return node


def _statement_groups(body: Body, own: Sequence[Buffer]) -> Iterator[Body]:
    """Divides a body into the shortest groups of statements that keep all users of each buffer together."""
    names = {buffer.name for buffer in own}
    start = 0
    for stop in range(1, len(body) + 1):
        if not names or not names & touched_by(*body[:stop]) & touched_by(*body[stop:]):
            yield body[start:stop]
            start = stop
