"""Describes accelerators, which have scratchpads, links between them and several units."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, get_args

from tilewright.errors import Error
from tilewright.ir.buffer import GLOBAL
from tilewright.ir.dtypes import TYPE_NAMES
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.operators import OPERATORS
from tilewright.targets.base import Core, MemoryLevel, Target
from tilewright.targets.templates import check_box_template, check_template, check_vector_template, placeholders

CORE_AXIS = "core"
"""What a loop is bound to if its iterations run on different cores."""
_TILE_CYCLES = 64
"""What starting the instructions of a tile is taken to cost."""


def _require(condition: bool, problem: str) -> None:
    if not condition:
        raise Error(f"cannot describe the accelerator: {problem}")


def _check(part: Any, names: Sequence[str] = (), counts: Sequence[str] = ()) -> None:
    """Checks that some fields of a part are identifiers, and that others are positive integers."""
    kind = "Target" if isinstance(part, Target) else type(part).__name__
    for name, value in ((name, getattr(part, name)) for name in names):
        _require(isinstance(value, str) and value.isidentifier(), f"the {name} of a {kind} is {value!r}, not a name")
    for name, value in ((name, getattr(part, name)) for name in counts):
        _require(type(value) is int and value > 0, f"the {name} of a {kind} is {value!r}, not a positive integer")
    latency = getattr(part, "latency", 0)
    _require(type(latency) is int and latency >= 0, f"the latency of a {kind} is {latency!r}, not a number of cycles")


def _hold(part: Any, name: str, kinds: Any) -> None:
    """Keeps a field as a tuple."""
    items = getattr(part, name)
    is_right = isinstance(items, list | tuple) and all(isinstance(item, kinds) for item in items)
    wanted = " or ".join(kind.__name__ for kind in get_args(kinds) or [kinds])
    _require(is_right, f"{name} must be a list of {wanted}, but it is {items!r}")
    object.__setattr__(part, name, tuple(items))


@dataclass(frozen=True)
class Memory:
    """Describes a memory, whose name starts with a capital letter. Each core has its own, except of the main one."""

    name: str
    capacity: int = 1 << 40
    _: KW_ONLY
    alignment: int = 1
    """Buffers start at multiples of this many bytes."""
    rows: int = 1
    row_bytes: int = 1
    """A buffer's last two axes are stored in whole tiles of `rows` by `row_bytes`."""
    c: str = ""
    """The address at which the control core sees the memory, which scalar code needs."""

    def __post_init__(self) -> None:
        _check(self, ["name"], ["capacity", "alignment", "rows", "row_bytes"])
        _require(self.name[0].isupper(), f"the name of the memory {self.name} must start with a capital letter")
        check_template(f"the address of {self.name}", self.c, ())

    def tile(self, itemsize: int) -> tuple[int, int]:
        """Returns the rows and the columns of the tiles in which elements of some size are stored."""
        return self.rows, max(self.row_bytes // itemsize, 1)

    def room(self, shape: Sequence[int], itemsize: int) -> int:
        """Returns the bytes that a buffer takes."""
        *outer, rows, columns = 1, 1, *shape
        whole = (-(-extent // side) * side for extent, side in zip((rows, columns), self.tile(itemsize), strict=True))
        unit = math.lcm(self.alignment, itemsize)
        return -(-math.prod((*outer, *whole, itemsize)) // unit) * unit


@dataclass(frozen=True)
class Copy:
    """Describes an instruction of a link. Any can move a box of one buffer to a box of another, in its layout."""

    name: str = "copy"
    _: KW_ONLY
    strides: bool = False
    """Whether it can step and transpose."""
    pads: bool = False
    """Whether it can put a constant around what it reads."""
    windows: bool = False
    """Whether it can gather the patches of an image into a matrix: img2col."""
    c: str = ""
    fill: str = ""
    """The C templates that copy a box, and that write its padding."""

    def __post_init__(self) -> None:
        _check(self, ["name"])
        check_box_template(f"Copy({self.name!r})", self.c, ["to", "from"])
        check_box_template(f"the padding of Copy({self.name!r})", self.fill, ["to", "value"])


@dataclass(frozen=True)
class Link:
    """Describes a path along which data can be copied from one memory to another."""

    source: str
    target: str
    _: KW_ONLY
    pipe: str
    """Each pipe runs its instructions in order, and apart from the other pipes."""
    bytes_per_cycle: int
    latency: int = 0
    """The further cycles until a result can be used, during which the pipe goes on."""
    burst: int = 1
    """A run of consecutive elements takes the time of a multiple of this many bytes."""
    copies: Sequence[Copy] = (Copy(),)

    def __post_init__(self) -> None:
        _check(self, ["source", "target", "pipe"], ["bytes_per_cycle", "burst"])
        _hold(self, "copies", Copy)
        _require(self.source != self.target and bool(self.copies), f"{self} needs two memories and an instruction")

    def __str__(self) -> str:
        return f"{self.source}->{self.target}"

    def copy(self, needs: frozenset[str]) -> Copy | None:
        """Returns the first of its instructions that has some abilities, by the names of `Copy`'s fields."""
        return next((copy for copy in self.copies if all(getattr(copy, need) for need in needs)), None)


@dataclass(frozen=True)
class VectorUnit:
    """Describes the unit that does one elementwise operation or reduction at a time, on boxes in one memory."""

    name: str
    _: KW_ONLY
    pipe: str
    memory: str
    bytes_per_cycle: int
    dtypes: Sequence[str]
    lacks: Sequence[str] = ()
    """Operations that it cannot do, such as `exp`."""
    latency: int = 0
    c: Mapping[str, str] | Sequence[tuple[str, str]] = ()
    """The C template of each operation. Operations that share one may share a key, with spaces between them."""

    def __post_init__(self) -> None:
        _check(self, ["name", "pipe", "memory"], ["bytes_per_cycle"])
        pairs = tuple(self.c.items()) if isinstance(self.c, Mapping) else self.c
        _require(isinstance(pairs, tuple), f"the c of {self.name} must be a dictionary, but it is {self.c!r}")
        object.__setattr__(self, "c", tuple((name, text) for key, text in pairs for name in str(key).split()))
        for name, template in dict(self.c).items():
            check_vector_template(name, template)
        _hold(self, "dtypes", str)
        _hold(self, "lacks", str)
        _require(set(self.dtypes) <= set(TYPE_NAMES), f"the dtypes of {self.name} must be among {TYPE_NAMES}")
        for name in self.lacks:
            _require(name in OPERATORS, f"{self.name} lacks {name!r}, which is none of: {', '.join(OPERATORS)}")

    def template(self, operation: str) -> str:
        """Returns the C template of an operation, which is empty if there is none."""
        return dict(self.c).get(operation, "")


@dataclass(frozen=True)
class MatrixUnit:
    """Describes a unit whose intrinsics accumulate products. Each operand names its memory, and has that layout."""

    name: str
    _: KW_ONLY
    pipe: str
    intrinsics: Sequence[Intrinsic]
    latency: int = 0
    clear: str = ""
    """The C template that sets a box of sums to their first value."""

    def __post_init__(self) -> None:
        _check(self, ["name", "pipe"])
        check_box_template(f"the clearing of {self.name}", self.clear, ["to", "value"])
        _hold(self, "intrinsics", Intrinsic)
        own = (
            replace(each, operands=tuple(replace(o, contiguous=0) for o in each.operands)) for each in self.intrinsics
        )
        object.__setattr__(self, "intrinsics", tuple(replace(each, scope="unit") for each in own))


@dataclass(frozen=True)
class ScalarUnit:
    """Describes the unit that runs any statement, an element at a time."""

    name: str
    _: KW_ONLY
    pipe: str
    memories: Sequence[str]
    cycles_per_access: int = 8

    def __post_init__(self) -> None:
        _check(self, ["name", "pipe"], ["cycles_per_access"])
        _hold(self, "memories", str)


Unit = VectorUnit | MatrixUnit | ScalarUnit


@dataclass(frozen=True, kw_only=True)
class Firmware:
    """Holds the headers and the C templates by which a chip's control core orders its pipes and starts its cores."""

    include: Sequence[str] = ()
    set_flag: str = ""
    wait_flag: str = ""
    barrier: str = ""
    """Returns when all pipes of the core are done."""
    launch: str = ""
    """Calls `$task($argument, core)` on each core, and returns when all are done. A single core needs none."""

    def __post_init__(self) -> None:
        _hold(self, "include", str)
        for name in self.include:
            _require(bool(re.fullmatch(r"[\w./+-]+|<[\w./+-]+>", name)), f"{name!r} is not the name of a header")
        for word in "set_flag", "wait_flag":
            check_template(word, getattr(self, word), ["source", "target"], ["id"])
        check_template("barrier", self.barrier, ())
        check_template("launch", self.launch, ["task", "argument"], ["cores"])


@dataclass(frozen=True)
class Accelerator(Target):
    """Describes a machine whose units compute only in memories of their own. The first memory is the main one.

    Its code is a listing of instructions for the simulator, or with `language="pallas"` a kernel for JAX.
    """

    vector_bytes: int = field(init=False, repr=False)
    registers: int = field(default=0, init=False, repr=False)
    core: Core = field(init=False, repr=False)
    levels: tuple[MemoryLevel, ...] = field(init=False, repr=False)
    """These four follow from the vector unit and the links that feed it."""
    _: KW_ONLY
    memories: Sequence[Memory]
    links: Sequence[Link]
    units: Sequence[Unit]
    cores: int = 1
    flag_ids: int = 8
    """How many flags each pipe has toward each other one."""
    gigahertz: float = 1.0
    language: Literal["pipes", "pallas"] = "pipes"
    firmware: Firmware = Firmware()
    simulated: bool = False

    def __post_init__(self) -> None:
        _check(self, counts=["cores", "flag_ids"])
        _require(isinstance(self.firmware, Firmware), f"its firmware is {self.firmware!r}, not a tw.Firmware")
        flags = self.firmware.set_flag, self.firmware.wait_flag
        has_ids = all("id" in placeholders(template) for template in flags if template)
        _require(has_ids or self.flag_ids == 1, "the templates for flags need $id, unless flag_ids is 1")
        _require(isinstance(self.name, str) and self.name.isprintable(), f"its name is {self.name!r}")
        _require(isinstance(self.gigahertz, int | float) and self.gigahertz > 0, "gigahertz must be positive")
        for name, kinds in ("memories", Memory), ("links", Link), ("units", Unit):
            _hold(self, name, kinds)
        own = (each for unit in self.units if isinstance(unit, MatrixUnit) for each in unit.intrinsics)
        object.__setattr__(self, "intrinsics", tuple(own))
        names = [memory.name for memory in self.memories]
        for words in names, list(map(str, self.links)), [each.name for each in self.intrinsics]:
            twice = [word for word in words if words.count(word) > 1]
            _require(not twice, f"it has {min(twice, default='')} twice")
        scalars = [unit for unit in self.units if isinstance(unit, ScalarUnit)]
        _require(
            sum(isinstance(unit, VectorUnit) for unit in self.units) == 1 and len(scalars) <= 1,
            "it needs one vector unit, and at most one scalar unit",
        )
        operands = [self.vector.memory, *(operand.memory for each in self.intrinsics for operand in each.operands)]
        for each in self.intrinsics:
            for operand in each.operands:
                _require(operand.memory != GLOBAL, f"{each.name} needs tw.Operand(memory=...) for {operand.name}")
        ends = (end for link in self.links for end in (link.source, link.target))
        for name in *operands, *ends, *(name for unit in scalars for name in unit.memories):
            _require(name in names, f"{name} is not one of its memories, which are: {', '.join(names)}")
        _require(names[0] not in operands, f"only a scalar unit can compute in the main memory, {names[0]}")
        for source, target in (names[0], self.vector.memory), (self.vector.memory, names[0]):
            _require(bool(self.route(source, target)), f"no links lead from {source} to {target}")
        is_plain = self.cores == 1 and len(names) == 2 and not scalars
        _require(self.language == "pipes" or (self.language == "pallas" and is_plain), _LANGUAGES)
        self._derive_rates()

    def _derive_rates(self) -> None:
        unit = self.vector
        main = self.memories[0]
        route = self.route(main.name, unit.memory)
        latency = sum(link.latency for link in route)
        near = MemoryLevel(unit.memory, self.memory(unit.memory).capacity, unit.bytes_per_cycle, unit.latency)
        far = MemoryLevel(main.name, main.capacity, min(link.bytes_per_cycle for link in route), latency)
        object.__setattr__(self, "vector_bytes", unit.bytes_per_cycle)
        object.__setattr__(self, "core", Core(latency=unit.latency, fork_cycles=latency, task_cycles=_TILE_CYCLES))
        object.__setattr__(self, "levels", (near, far))

    @property
    def workers(self) -> int:
        return self.cores

    @cached_property
    def vector(self) -> VectorUnit:
        """Returns its vector unit."""
        return next(unit for unit in self.units if isinstance(unit, VectorUnit))

    @cached_property
    def scalar(self) -> ScalarUnit | None:
        """Returns its scalar unit, if it has one."""
        return next((unit for unit in self.units if isinstance(unit, ScalarUnit)), None)

    @cached_property
    def pipes(self) -> tuple[str, ...]:
        """Returns the names of its pipes."""
        return tuple(dict.fromkeys(part.pipe for part in (*self.links, *self.units)))

    def matrix_unit(self, intrinsic: Intrinsic) -> MatrixUnit | None:
        """Returns the unit that runs an intrinsic, if it has one."""
        return next((u for u in self.units if isinstance(u, MatrixUnit) and intrinsic in u.intrinsics), None)

    def named(self, scope: str) -> str:
        """Returns the name of a program's memory. A program calls the main one `global`."""
        return self.memories[0].name if scope == GLOBAL else scope

    def scope(self, name: str) -> str:
        """Returns what a program calls one of its memories."""
        return GLOBAL if name == self.memories[0].name else name

    def memory(self, scope: str) -> Memory:
        """Returns a memory by either of its names."""
        if found := next((memory for memory in self.memories if memory.name == self.named(scope)), None):
            return found
        raise Error(f"{self.name} has no memory {scope}. It has: {', '.join(each.name for each in self.memories)}.")

    def link(self, source: str, target: str) -> Link | None:
        """Returns the direct link between two memories, if there is one."""
        ends = self.named(source), self.named(target)
        return next((link for link in self.links if (link.source, link.target) == ends), None)

    def route(self, source: str, target: str) -> tuple[Link, ...]:
        """Returns the fewest links from one memory to another, or none if there is no way."""
        routes: dict[str, tuple[Link, ...]] = {self.named(source): ()}
        for _ in self.memories:
            for link in [link for link in self.links if link.source in routes]:
                routes.setdefault(link.target, (*routes[link.source], link))
        return routes.get(self.named(target), ())


_LANGUAGES = "its language must be 'pipes', or 'pallas' with one core, two memories and no scalar unit"
