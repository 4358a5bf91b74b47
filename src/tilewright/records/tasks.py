"""Describes what is tuned, and derives the keys under which its records are kept."""

import hashlib
import re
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

_LATER_FIELDS = re.compile(
    r", (?:is_ordered|is_array_sum|is_cuda|is_complex|fastmath=False, flushes)=False|, (?:swizzle|stages)=0|, grain=1\b"
    r"|, geometry=None|, extents=\(\), setup='', release=''|, (?:c|fill|clear)=''|, c=\(\)"
)
"""Matches the fields that the IR has gained since version 1 of the records, whose keys have to stay as they are."""
_STORED_DIGESTS = {"12316bd7": "7865b0b0", "e6577e10": "39b6d872"}
"""Maps the built-in TPUs' digests to those in version 1, whose descriptions listed other operations as lacking."""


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
    return hashlib.sha256(_LATER_FIELDS.sub("", ascii(facts)).encode()).hexdigest()[:32]


def _design_digest(target: Accelerator) -> str:
    """Tells apart the accelerators that share a name, such as a built-in one and a variant with larger memories."""
    digest = _digest((target.memories, target.links, target.units, target.cores, target.flag_ids))[:8]
    return _STORED_DIGESTS.get(digest, digest)


def hardware(target: Target | None = None) -> str:
    """Describes a machine. Schedules that are tuned on one are used on all with the same description."""
    if isinstance(target, Accelerator):
        return f"{target.name}{', simulated' if target.simulated else ''}; {_design_digest(target)}"
    if isinstance(target, Gpu):
        options = "tf32" if "tf32" in target.features else ""
        return f"{target.name}; sm_{target.capability} {options}; {target.multiprocessors} SMs"
    target = host_target()
    caches = "/".join(f"{size >> 10}K" for size in target.caches[:2])
    return f"{processor_name()}; {' '.join(target.features) or target.name}; caches {caches}; {target.threads} threads"
