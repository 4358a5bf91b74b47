"""Describes what is tuned, and derives the keys under which its records are kept."""

import hashlib
from dataclasses import dataclass, replace
from functools import cached_property

from tilewright.auto.options import Options
from tilewright.ir.expr import Failure
from tilewright.ir.node import Node, rewrite
from tilewright.ir.program import FixedParameter, Program
from tilewright.ir.stmt import Block, statements
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.gpu import Gpu
from tilewright.targets.host import host_target, processor_name


@dataclass(frozen=True)
class Task:
    """Holds a normalized program with all that its schedule depends on."""

    program: Program
    """Unscheduled."""
    target: Target
    frozen: frozenset[str]
    options: Options

    @cached_property
    def text(self) -> str:
        """Prints the program without what changes when its file is edited elsewhere, or its sizes get other hints."""

        def unplaced(node: Node) -> Node:
            failure = getattr(node, "failure", None)
            return replace(node, failure=Failure(failure.kind, "")) if failure else node  # type: ignore[type-var]

        program = self.portable().program
        return str(rewrite(replace(program, sizes=tuple(replace(size, hint=1) for size in program.sizes)), unplaced))

    @cached_property
    def key(self) -> str:
        """Returns the digest that identifies the task in the records."""
        intrinsics = [(each.name, each.code) for each in self.target.intrinsics]
        settings = [self.options.fusion, *vars(self.options.tiles).values()]
        return _digest([self.text, sorted(self.frozen), intrinsics, settings])

    @cached_property
    def family(self) -> str:
        """Returns a digest that is the same for programs that differ only in their sizes."""
        stores = (node.store for node in statements(self.program) if isinstance(node, Block) and node.store)
        return _digest([self.program.name, [(s.buffer.name, s.buffer.dtype.name, len(s.indices)) for s in stores]])

    def portable(self) -> "Task":
        """Returns the task without the user's own objects, which another process may be unable to load."""
        parameters = (
            FixedParameter(p.name, None, default=None) if isinstance(p, FixedParameter) else replace(p, default=None)
            for p in self.program.parameters
        )
        return Task(replace(self.program, parameters=tuple(parameters)), self.target, self.frozen, self.options)


def _digest(facts: object) -> str:
    return hashlib.sha256(ascii(facts).encode()).hexdigest()[:32]


def hardware(target: Target | None = None) -> str:
    """Describes a machine. Schedules that are tuned on one are used on all with the same description."""
    if isinstance(target, Accelerator):
        parts = target.memories, target.links, target.units, target.cores, target.flag_ids
        return f"{target.name}{', simulated' if target.simulated else ''}; {_digest(parts)[:8]}"
    if isinstance(target, Gpu):
        return f"{target.name}; {target.architecture} {' '.join(target.features[1:])}; {target.multiprocessors} SMs"
    target = host_target()
    caches = "/".join(f"{size >> 10}K" for size in target.caches[:2])
    return f"{processor_name()}; {' '.join(target.features) or target.name}; caches {caches}; {target.threads} threads"
