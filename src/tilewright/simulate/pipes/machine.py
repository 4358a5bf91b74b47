"""Running a program's tasks, each on the asynchronous pipes of a core."""

from collections import Counter, deque
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from tilewright.analysis.messages import message
from tilewright.codegen.pipes import PipesModule
from tilewright.ir.arguments import Array, allocate
from tilewright.ir.index import evaluate
from tilewright.ir.interpreter import Interpreter
from tilewright.ir.node import find
from tilewright.ir.stmt import Axis, Body, If, Loop, Stmt, statements, touched_by, written_by
from tilewright.lower.accelerator.instructions import scalars_of
from tilewright.lower.accelerator.nodes import CoreTasks, Flag, Instruction, PipeBarrier, ScalarCode
from tilewright.runtime.accelerator import AcceleratorKernel
from tilewright.simulate.pipes.checks import check_allocations, check_instruction, cycles
from tilewright.simulate.pipes.execution import Decoded, Execution, decode
from tilewright.simulate.pipes.memory import AcceleratorFault, LogicalTime, TrackedBuffer
from tilewright.targets.accelerator import Accelerator, Link

Values = Mapping[str, int]


@dataclass(frozen=True)
class TimelineEvent:
    """Records when one instruction kept a pipe busy."""

    core: int
    pipe: str
    name: str
    buffer: str
    start: int
    cycles: int


class SimulatedAccelerator(AcceleratorKernel):
    """Runs a compiled program on the simulator. `counts` and `events` describe the latest call."""

    def __init__(self, module: PipesModule) -> None:
        super().__init__(module.program, module.target, module.tilings)
        self._work = module.work
        self.counts: dict[str, float] = {}
        self.events: list[TimelineEvent] = []

    def compute(self, arrays: Mapping[str, Array]) -> None:
        """Checks the program against the machine's description, and runs it on these arrays."""
        call = _Simulation(self.target)
        program = self.program
        written = written_by(program)
        scalars = frozenset(buffer.name for buffer in scalars_of(program))
        for buffer in *program.arguments, *program.temporaries:
            data = arrays[buffer.name] if buffer.name in arrays else allocate(buffer, {})
            is_given = buffer in program.inputs
            call.storage[buffer.name] = TrackedBuffer(buffer.name, data, is_given, can_race=buffer.name in written)
        for tasks in find(CoreTasks, program):
            check_allocations(tasks, self.target)
        for instruction in find(Instruction, program):
            check_instruction(instruction, scalars, self.target)
            call.decoded[id(instruction)] = decode(instruction)
        with np.errstate(all="ignore"):
            for node, values in call.unrolled(program.body, {}):
                call.run(cast(CoreTasks, node), values)
        busy = Counter[tuple[int, str]]()
        for event in call.events:
            busy[event.core, event.pipe] += event.cycles
        loads = {f"{pipe} busy": max(n for (_, own), n in busy.items() if own == pipe) for _, pipe in busy}
        ran = {event.name for event in call.events}
        work = [each for each in self._work if each.intrinsic in ran]
        self.counts = {
            "cycles": call.time,
            "multiply-adds": sum(each.multiply_adds for each in work),
            "share of peak": sum(each.cycles for each in work) / max(call.time * self.target.cores, 1),
            **loads,
            **+call.moved,
        }
        self.events = call.events

    def seconds(self) -> float:
        """Returns the simulated time of the latest call."""
        return max(self.counts["cycles"], 1) / self.target.gigahertz / 1e9

    def timeline(self) -> dict[str, Any]:
        """Returns the latest call in Chrome's trace event format.

        Each core is a process, each pipe is a thread, and a cycle is shown as a microsecond.
        """
        pipes = self.target.pipes
        cores = sorted({event.core for event in self.events})
        names = [("process_name", core, 0, f"core {core}") for core in cores]
        names += [("thread_name", core, n, pipe) for core in cores for n, pipe in enumerate(pipes, 1)]
        labels = ({"ph": "M", "name": kind, "pid": p + 1, "tid": t, "args": {"name": n}} for kind, p, t, n in names)
        spans = (
            {"ph": "X", "name": f"{e.name} {e.buffer}", "pid": e.core + 1, "tid": pipes.index(e.pipe) + 1}
            | {"ts": e.start, "dur": e.cycles}
            for e in self.events
        )
        return {"traceEvents": [*labels, *spans]}


class _ScalarView:
    """Lets the interpreter index a buffer for the scalar unit, and checks and counts each access."""

    def __init__(self, storage: TrackedBuffer, now: LogicalTime, counter: Counter[str]) -> None:
        self.storage, self.now, self.counter = storage, now, counter
        self.shape = storage.data.shape

    def __getitem__(self, place: tuple[int, ...]) -> Any:
        self.counter["accesses"] += 1
        return self.storage.read((*place, ...), self.now)[()]

    def __setitem__(self, place: tuple[int, ...], value: Any) -> None:
        self.counter["accesses"] += 1
        self.storage.write((*place, ...), value, self.now)


class _Simulation:
    """Holds the state of one simulated call: its buffers, its time, and what it has moved and run so far."""

    def __init__(self, target: Accelerator) -> None:
        self.target = target
        self.now = LogicalTime(target.pipes)
        self.storage: dict[str, TrackedBuffer] = {}
        self.decoded: dict[int, Decoded] = {}
        """The instructions, by their identities."""
        self.moved: Counter[str] = Counter()
        self.events: list[TimelineEvent] = []
        self.time = 0

    def unrolled(self, body: Body, values: Values) -> Iterator[tuple[Stmt, Values]]:
        for node in body:
            if isinstance(node, Loop):
                for inner in _points(node.axes, values):
                    yield from self.unrolled(node.body, inner)
            elif isinstance(node, If):
                arrays = {name: storage.data for name, storage in self.storage.items()}
                holds = Interpreter(arrays, {}, Counter()).value(node.condition, dict(values))
                yield from self.unrolled(node.then if holds else node.otherwise, values)
            else:
                yield node, values

    def run(self, tasks: CoreTasks, values: Values) -> None:
        times = [self.time] * self.target.cores
        self.now.floor = self.now.tick
        users = [node for node in statements(tasks) if isinstance(node, Instruction | ScalarCode)]
        pipes = {r.buffer: {node.pipe for node in users if r.buffer.name in touched_by(node)} for r in tasks.rooms}
        for number, inner in enumerate(_points(tasks.axes, values)):
            for buffer, own in pipes.items():
                self.storage[buffer.name] = TrackedBuffer(
                    buffer.name, allocate(buffer, {}), is_given=False, can_race=len(own) > 1, is_private=True
                )
            core = number % len(times)
            self.now.start = self.now.tick
            times[core] = _SimulatedCore(self, core, times[core]).run(list(self.unrolled(tasks.body, inner)))
        self.time = max(times)


def _points(axes: Sequence[Axis], values: Values) -> Iterator[Values]:
    if not axes:
        yield values
        return
    for number in range(evaluate(axes[0].start, values), evaluate(axes[0].stop, values)):
        yield from _points(axes[1:], {**values, axes[0].name: number})


class _SimulatedCore:
    """Runs one task on one core. Each pipe runs as far ahead as its flags allow."""

    def __init__(self, call: _Simulation, number: int, time: int) -> None:
        self.call = call
        self.number = number
        self.pipes = call.target.pipes
        self.clocks = np.full((len(self.pipes),) * 2, call.now.tick, np.int32)
        """A vector clock for each pipe: the tick up to which it knows each other pipe to be done."""
        self.free, self.done = [time] * len(self.pipes), [time] * len(self.pipes)
        """When each pipe can start an instruction, and when all that it has started is finished."""
        self.flags: dict[tuple[str, str, int], tuple[Array, int]] = {}
        self.cleared: dict[tuple[str, str, int], int] = {}

    def run(self, stream: Sequence[tuple[Stmt, Values]]) -> int:
        """Runs a task's instructions, and returns the time at which all pipes are done."""
        by_pipe = {pipe: deque[tuple[Stmt, Values]]() for pipe in self.pipes}
        for item in stream:
            for name in self.pipes if isinstance(item[0], PipeBarrier) else [cast(Flag, item[0]).pipe]:
                by_pipe[name].append(item)
        queues = list(by_pipe.values())
        while waiting := sum(map(len, queues)):
            for pipe, queue in enumerate(queues):
                while queue and self.step(pipe, *queue[0]):
                    queue.popleft()
            if all(queue and isinstance(queue[0][0], PipeBarrier) for queue in queues):
                self.clocks[:] = self.clocks.max(0)
                self.free = [max(self.done + self.free)] * len(queues)
                for queue in queues:
                    queue.popleft()
            if waiting == sum(map(len, queues)):
                flag = next(queue[0][0] for queue in queues if queue and isinstance(queue[0][0], Flag))
                raise AcceleratorFault(f"a deadlock: {flag.target} waits for a flag that {flag.source} never sets")
        for source, target, number in self.flags:
            raise AcceleratorFault(
                f"flag {number} from {source} to {target} is left set, which would mislead the next task"
            )
        return max(self.done + self.free)

    def step(self, pipe: int, node: Stmt, values: Values) -> bool:
        """Runs a pipe's next statement. Returns False if the pipe has to wait instead."""
        if isinstance(node, PipeBarrier):
            return False
        now = self.call.now
        now.pipe = pipe
        now.tick += 1
        now.clock = self.clocks[pipe]
        now.clock[pipe] = now.tick
        if isinstance(node, Flag):
            return self.signal(pipe, node, (node.source, node.target, evaluate(node.number, values)))
        try:
            if isinstance(node, ScalarCode):
                self.serial(node, values)
            else:
                self.execute(cast(Instruction, node), values)
        except AcceleratorFault as fault:
            raise AcceleratorFault(message(f"on core {self.number}, {fault}", node.origin)) from None
        return True

    def signal(self, pipe: int, node: Flag, key: tuple[str, str, int]) -> bool:
        if not 0 <= key[2] < self.call.target.flag_ids:
            raise AcceleratorFault(f"{self.call.target.name} has no flag {key[2]}")
        if node.word == "set":
            if key in self.flags or self.cleared.get(key, 0) > self.clocks[pipe, self.pipes.index(node.target)]:
                raise AcceleratorFault(
                    f"a hazard: {node.source} sets flag {key[2]} again before {node.target} has waited for it"
                )
            self.flags[key] = self.clocks[pipe].copy(), max(self.free[pipe], self.done[pipe])
        elif key in self.flags:
            clock, time = self.flags.pop(key)
            np.maximum(self.clocks[pipe], clock, out=self.clocks[pipe])
            self.free[pipe] = max(self.free[pipe], time)
            self.cleared[key] = self.call.now.tick
        else:
            return False
        return True

    def execute(self, node: Instruction, values: Values) -> None:
        call = self.call
        decoded = call.decoded[id(node)]
        if not (execution := Execution(node, decoded, values, call.storage, call.now)).is_empty:
            execution.run()
            if isinstance(node.place, Link):
                call.moved[str(node.place)] += execution.loaded
            if execution.extents not in decoded.cycles:
                decoded.cycles[execution.extents] = cycles(execution, call.target)
            self.spend(node.name, node.store.buffer.name, decoded.cycles[execution.extents], node.place.latency)

    def serial(self, node: ScalarCode, values: Values) -> None:
        call = self.call
        counter = Counter[str]()
        arrays: Any = {name: _ScalarView(storage, call.now, counter) for name, storage in call.storage.items()}
        Interpreter(arrays, {}, Counter()).run(node.body, dict(values))
        assert call.target.scalar
        self.spend(
            "scalar", ", ".join(sorted(written_by(node))), counter["accesses"] * call.target.scalar.cycles_per_access, 0
        )

    def spend(self, name: str, buffer: str, count: int, latency: int) -> None:
        pipe = self.call.now.pipe
        self.call.events.append(TimelineEvent(self.number, self.pipes[pipe], name, buffer, self.free[pipe], count))
        self.free[pipe] += count
        self.done[pipe] = max(self.done[pipe], self.free[pipe] + latency)
