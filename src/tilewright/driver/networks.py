"""A graph, compiled: its kernels, their arena, and one call that runs them all."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np

from tilewright.api.kernel import Kernel
from tilewright.api.programs import signature_of
from tilewright.auto.offers import Offer, offers_of
from tilewright.auto.options import DEFAULTS, Options
from tilewright.codegen.c.bundle import Bundle, Step
from tilewright.codegen.c.module import Module
from tilewright.driver.backends import Compiled
from tilewright.driver.machine import Machine
from tilewright.driver.parallel import Builder, Errand, builders
from tilewright.driver.pipeline import automatic_job, task_of
from tilewright.graph.arena import lifetimes, plan_arena
from tilewright.graph.plan import Stored, plain, plan_steps
from tilewright.graph.programs import Call
from tilewright.graph.values import Graph, Value
from tilewright.ir.accesses import accesses
from tilewright.ir.calls import Array
from tilewright.ir.program import Program
from tilewright.normalize.blocks import normalize
from tilewright.records.tasks import Task
from tilewright.runtime.binary import cached
from tilewright.runtime.chains import ChainEntry, Slot, chained
from tilewright.runtime.interface import Interface
from tilewright.targets.base import Target
from tilewright.targets.cpu import Cpu

_SMALL = 1 << 11
"""Scheduling a kernel with fewer instances takes far longer than it could ever save."""
_WORTH_TUNING = 0.005


def _instances(program: Program) -> int:
    stores = (access for access in accesses(program.body) if access.write)
    return sum(math.prod(axis.extent.constant or 1 for axis in store.context.axes) for store in stores)


def _options(call: Call, machine: Machine) -> Options:
    return Options(as_written=True) if _instances(call.program) < _SMALL and machine.is_cpu else DEFAULTS


def _offers(flat: Program, target: Target, frozen: Sequence[str]) -> list[Offer[str]]:
    movable = [buffer.name for buffer in flat.arguments if buffer.name not in frozen]
    return cached(("offers", flat, target, frozen), lambda: offers_of(normalize(flat), target, frozen, movable))


def _survey(build: Builder, machine: Machine, calls: Sequence[Call]) -> list[list[Offer[str]]]:
    target, errands = machine.processor(()), {}
    for call in (call for call in calls if _instances(call.program) >= _SMALL and not machine.is_accelerator):
        arguments = call.program, target, sorted(call.frozen)
        errands[call.program] = Errand(("offers", *arguments), _offers, arguments, True)
    found = dict(zip(errands, build("choosing layouts", list(errands.values())), strict=True))

    def plain(call: Call) -> list[Offer[str]]:
        return [
            Offer(0, {n: tuple(range(len(value.axes))) for n, value in call.named.items() if not value.is_constant})
        ]

    return [found.get(call.program) or plain(call) for call in calls]


def _constant_for(graph: Graph, call: Call, parameter: str) -> Array:
    """A constant's elements in the type and the shape of its buffer, which may lack the axes of one element."""
    buffer = call.program.buffers[parameter]
    elements = np.require(graph.elements(call.named[parameter], buffer.dtype), requirements="C")
    return elements.reshape([extent.offset for extent in buffer.shape])


def _binary(*arguments: Any) -> Compiled:
    return automatic_job(*arguments).binary()


@dataclass(frozen=True)
class Stop:
    """One call of a kernel in a run."""

    label: str
    """The user's name for the node that does most of its work."""
    kernel: Kernel
    is_conversion: bool


class Network:
    """It takes the arrays of `inputs` in order, dense and of the right types and shapes."""

    def __init__(
        self,
        name: str,
        graph: Graph,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        machine: Machine,
        across: bool,
        progress: bool | None,
    ) -> None:
        self.name, self.inputs, self.outputs = name, inputs, outputs
        made = [value for value in dict.fromkeys(outputs) if not value.is_constant and value not in inputs]
        with builders(progress) as build:
            steps = plan_steps(graph, made, partial(_survey, build, machine), across)
            keys = [(step.call.program, step.call.frozen, _options(step.call, machine), machine) for step in steps]
            jobs = {key: automatic_job(*key) for key in dict.fromkeys(keys)}
            errands = [Errand(job.key, _binary, key, not key[2].as_written) for key, job in jobs.items()]
            binaries = dict(zip(jobs, build("compiling kernels", errands), strict=True))
        self._counts = Counter(key for key in keys if not key[2].as_written)
        bases = {plain(value): base for base, value in enumerate((*inputs, *made), 1)}
        uses = ([*step.operands, *(plain(condition) for condition, _ in step.guard)] for step in steps)
        inner = [[each for each in used if each not in bases and not each[0].is_constant] for used in uses]
        lives = lifetimes(inner)
        offsets, self.arena_bytes = plan_arena({each: each[0].size * each[0].dtype.itemsize for each in lives}, lives)

        def slot(stored: Stored) -> Slot:
            return (bases[stored], 0) if stored in bases else (0, offsets[stored])

        self._constants: list[Array | None] = [None]
        self.stops, links = list[Stop](), list[ChainEntry]()
        for step, key in zip(steps, keys, strict=True):
            call = step.call
            frozen = {name: _constant_for(graph, call, name) for name in call.frozen}
            kernel = jobs[key].load(binaries[key], Interface(signature_of(call.program)), frozen)
            self.stops.append(Stop(call.label, kernel, step.is_conversion))
            own = []
            for parameter, operand in zip(call.named, step.operands, strict=True):
                if parameter not in frozen:
                    own.append(slot(operand))
                elif parameter in binaries[key].reads:
                    self._constants.append(frozen[parameter])
                    own.append((len(bases) + len(self._constants), 0))
                else:
                    own.append((len(bases) + 1, 0))
            links.append(ChainEntry(own, [(slot(plain(condition)), wanted) for condition, wanted in step.guard]))
        libraries = [stop.kernel._executable.library for stop in self.stops]
        self._chain = chained(name, libraries, links, self.arena_bytes, range(len(inputs) + 1, len(bases) + 1))
        self._graph, self._calls, self._links = graph, [step.call for step in steps], links
        self._made = [(value.shape, value.dtype) for value in made]
        self._sources = [graph.elements(v) if v.is_constant else bases[plain(v)] - 1 for v in outputs]
        self._fresh = [value in made and value not in outputs[:n] for n, value in enumerate(outputs)]

    def run(self, inputs: Sequence[Array], seconds: Array | None = None) -> list[Array]:
        """`seconds` receives the time of each stop that runs."""
        arrays = [*inputs, *(np.empty(shape, dtype) for shape, dtype in self._made)]
        self._chain.run((*arrays, *self._constants), *([] if seconds is None else [seconds]))
        found = (arrays[source] if isinstance(source, int) else source for source in self._sources)
        return [array if is_fresh else array.copy() for array, is_fresh in zip(found, self._fresh, strict=True)]

    def export(self, bundle: Bundle, target: Cpu | None, inputs: Sequence[str], outputs: Sequence[str]) -> None:
        """Adds its steps. `inputs` and `outputs` are the function's pointers."""
        made = {
            source: own for source, own, is_fresh in zip(self._sources, outputs, self._fresh, strict=True) if is_fresh
        }
        bases = ["tw_arena", *inputs, *(made[len(inputs) + n] for n in range(len(self._made)))]
        modules: dict[object, Module] = {}
        stored = cache(lambda value, dtype: bundle.add_weights(self._graph.elements(value, dtype).tobytes()))

        def place(slot: Slot) -> str:
            return f"(char *){bases[slot[0]]} + {slot[1]}"

        for stop, call, link in zip(self.stops, self._calls, self._links, strict=True):
            key = call.program, call.frozen
            module = modules[key] = modules.get(key) or stop.kernel._job.module_for(target)
            constants = [
                stored(value, call.program.buffers[name].dtype) if name in call.frozen else "0"
                for name, value in call.named.items()
            ]
            places = [
                place(own) if known == "0" else known for known, own in zip(constants, link.arguments, strict=True)
            ]
            conditions = [f"*({place(own)}) {'!=' if wanted else '=='} 0" for own, wanted in link.conditions]
            bundle.steps.append(Step(module, places, constants, conditions=conditions))
        for source, own, value, is_fresh in zip(self._sources, outputs, self.outputs, self._fresh, strict=True):
            origin = bases[source + 1] if isinstance(source, int) else bundle.add_weights(source.tobytes())
            bundle.copies += [f"memcpy({own}, {origin}, {value.size * value.dtype.itemsize})"] * (not is_fresh)
        bundle.arena_bytes = self.arena_bytes

    def tasks(self) -> list[tuple[Task, int]]:
        """The kernels that do nearly all the work, each with the number of its calls in a run."""
        work = {key: count * _instances(key[0]) for key, count in self._counts.items()}
        return [(task_of(*key), self._counts[key]) for key in work if work[key] >= _WORTH_TUNING * sum(work.values())]
