"""Declares what each kind of target tells the driver that schedules contractions.

A `Tensorizer` offers instructions and ranks the ways to use them. Each way is a `TilePlan`, which says how loops are
split, where operands are staged, and how the copies and the parallel loops run.
"""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.analysis.matching import FlatNest
from tilewright.auto.context import Planner
from tilewright.auto.contraction.direct import DirectPlan
from tilewright.auto.contraction.mappings import LoopMapping, MappedOperand
from tilewright.targets.intrinsics.families import Family


@dataclass
class TiledNest:
    """A contraction while it is being scheduled. Its lists of loops go from the outermost to the innermost."""

    block: str
    depth: int
    """How many of the loops around the block are not its own."""
    borders: Sequence[str]
    """The copies that add a border to its inputs."""
    outer: list[str] = field(default_factory=list)
    """The loops that stay as they are, as far out as a copy can go: up to the nearest branch."""
    tasks: list[str] = field(default_factory=list)
    """The loops whose iterations may run at the same time. At first, these are the block's loops of one iteration."""
    passes: list[str] = field(default_factory=list)
    """The loops of a task in which results are loaded and stored again."""
    tiles: list[str] = field(default_factory=list)
    """The loops over a task's tiles of results."""
    steps: list[str] = field(default_factory=list)
    """The reducing loops during which a tile stays in its accumulators."""
    points: dict[str, str] = field(default_factory=dict)
    """The loops inside a tile, by the instruction's loop that each runs along."""
    copies: dict[MappedOperand, str] = field(default_factory=dict)
    """The temporary of each staged operand. The block that fills it has the same name."""
    store: str = ""
    """The block that takes results out of the accumulators."""
    epilogue: str = ""
    """The last block whose work the instruction does, if it has an epilogue. There are no accumulators then."""

    def innermost(self, *further: Sequence[str]) -> str | None:
        """Returns the last of the loops down to `passes`, followed by some further ones."""
        loops = [*self.outer, *self.tasks, *self.passes, *(name for part in further for name in part)]
        return loops[-1] if loops else None


@dataclass(frozen=True)
class Staging:
    """Where and in which form an operand is copied."""

    at: str | None
    """The loop in each iteration of which the copy is made. None is before all loops."""
    axes: Sequence[str]
    memory: str
    is_partial: bool = False
    """Whether accumulators start from zero, and are added to the results afterwards."""


class TilePlan(ABC):
    """One way to run a mapping in tiles. The driver calls these methods in the order in which they stand."""

    def __init__(self, planner: Planner, mapping: LoopMapping, label: str, cycles: float) -> None:
        self.planner = planner
        self.mapping = mapping
        self.label = label
        self.cycles = cycles

    @abstractmethod
    def split(self, nest: TiledNest) -> None:
        """Splits the mapping's loops, and enters the parts in the nest's lists. The driver then reorders them."""

    def before_staging(self, nest: TiledNest) -> None:  # noqa: B027
        """Takes the steps that need the loops in their final order, and no copies between them."""

    @abstractmethod
    def staging(self, nest: TiledNest, operand: MappedOperand) -> Staging:
        """Says where an operand's copy goes."""

    def in_place(self) -> Sequence[MappedOperand]:
        """Lists the inputs that get no copy, unless padding turns out to need one."""
        return ()

    def unpadded(self) -> Sequence[str]:
        """Lists the instruction's loops along which a partial tile may stay partial."""
        return ()

    def before_epilogue(self, nest: TiledNest) -> None:  # noqa: B027
        """For an instruction with an epilogue, makes each iteration of the last of `nest.tiles` one call."""

    def fuse_epilogue(self, nest: TiledNest) -> None:  # noqa: B027
        """Moves the elementwise consumers of the results into the tiles, unless the instruction has an epilogue."""

    @abstractmethod
    def compute(self, nest: TiledNest) -> None:
        """Runs the loops inside a tile on the instruction."""

    @abstractmethod
    def schedule_copies(self, nest: TiledNest) -> None:
        """Schedules the loops of the blocks that fill the copies and store the results."""

    @abstractmethod
    def parallelize(self, nest: TiledNest) -> None:
        """Hands the tasks to threads, blocks of threads or cores."""

    @abstractmethod
    def describe(self) -> tuple[str, str]:
        """Returns, for the report, what the block runs on and a sentence about its tiles or operands."""


class Tensorizer(ABC):
    """One kind of instruction of one kind of target, such as a GPU's Tensor Cores."""

    where: str
    """How the report ends the sentence "The block does not run ..."."""
    knob: str | None = None
    """The name of the choice by which the tuner can turn it off."""
    takes_any_blocks = False
    """Whether its instructions may do other things than one reduction."""
    factors_sums = False
    """Whether a sum that it cannot take is tried without its sign and its scales."""
    strip_sizes: Sequence[int] = (128,)
    """The numbers of rows or columns into which a triangular factor may be cut. Most tiles should divide them."""
    keeps_sparse_branches = False
    """Whether plain loops beat its tiles where a mask is seldom true."""
    versions_whole = False
    """Whether the version of a nest for unusual data includes its epilogue, and is left to the other rules."""
    is_normalized = False
    """Whether an earlier rule has normalized the nests that it gets."""

    def __init__(self, planner: Planner) -> None:
        self.planner = planner

    @abstractmethod
    def families(self, nest: FlatNest) -> Sequence[Family]:
        """Lists the instructions that might compute a nest."""

    @abstractmethod
    def accepts(self, mapping: LoopMapping) -> bool:
        """Says whether a mapping can be run and is worth an estimate."""

    def schedule_transposes(self, copies: Sequence[str]) -> None:  # noqa: B027
        """Schedules the blocks that reorder the axes of whole operands, unless later rules do that as well."""

    def add_borders(self, block: str, loops: Sequence[str]) -> list[str]:
        """Gives inputs a copy with a border, if tiles cannot add it themselves. Returns the copies."""
        return []

    def prepare(self, block: str, loops: list[str]) -> tuple[str, list[str]]:
        """Moves work into nests before and after a normalized one. Returns the block that is left, and its loops."""
        return block, loops

    @abstractmethod
    def plans(self, block: str, mappings: Sequence[LoopMapping]) -> Sequence[TilePlan | DirectPlan]:
        """Lists the ways to run a block, in the order in which to try them. The tuner's decisions apply here."""
