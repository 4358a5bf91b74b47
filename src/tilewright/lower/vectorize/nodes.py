"""Defines the IR nodes of vector code.

`Op` and `Cast` work on vectors too, lane by lane, and all their operands then have one shape. A mask is a vector of
bools. All operands of a vector expression are always evaluated.
"""

from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import BOOL, INT64, DType
from tilewright.ir.expr import Cast, Load, Op, Select
from tilewright.ir.index import ONE, ZERO, Expr, Index
from tilewright.ir.interning import Interned, immutable
from tilewright.ir.memoization import remembered
from tilewright.ir.stmt import Axis, Body, If, Stmt, Store, variables_of


@immutable
class VectorShape(Interned):
    """Describes how a vector lies in registers: it fills `count` of them, which have `lanes` lanes each."""

    lanes: int
    count: int
    lane_bytes: int
    """The size of the widest type in the loop, which is also that of a lane of a mask."""

    @property
    def width(self) -> int:
        """Returns the number of lanes in all its registers."""
        return self.lanes * self.count

    def __str__(self) -> str:
        return f"{self.count}x{self.lanes}"


# Vectors


@immutable
class VectorValue(Expr):
    """Serves as the base of the vectors that state their own shape and element type."""

    shape: VectorShape
    type: DType

    @property
    def dtype(self) -> DType:
        return self.type


@immutable
class Broadcast(VectorValue):
    """Holds one scalar in every lane."""

    value: Expr


@immutable
class Ramp(VectorValue):
    """Holds the integer `start + step * lane` in each lane."""

    start: Index
    step: int


@immutable
class FirstLanes(VectorValue):
    """Holds true in the lanes whose number is less than `count`, which may be any integer."""

    count: Index


@immutable
class FromLanes(VectorValue):
    """Holds a scalar expression of its own in each lane."""

    values: tuple[Expr, ...]


@immutable
class VectorVariable(VectorValue):
    """Reads a variable that `Define` has declared. With a smaller shape, it stands for the first registers."""

    name: str


@immutable
class Blend(VectorValue):
    """Takes each lane from `then` where the mask holds, and from `otherwise` elsewhere."""

    mask: Expr
    then: Expr
    otherwise: Expr


@immutable
class VectorLoad(Load):
    """Loads elements that are `stride` apart, from the one at `indices` on. The stride 1 is dense, and -1 reversed.

    A lane outside the mask touches no memory, and holds zero.
    """

    shape: VectorShape
    stride: Index
    mask: Expr | None


@immutable
class Gather(Load):
    """Loads the elements that lie an int64 vector of `offsets` after the one at `indices`, in all lanes."""

    shape: VectorShape
    offsets: Expr


@remembered
def shape_of(expr: Expr) -> VectorShape | None:
    """Returns the shape of a vector, and None for a scalar."""
    if isinstance(expr, VectorValue | VectorLoad | Gather):
        return expr.shape
    if isinstance(expr, Op):
        return shape_of(expr.operands[0])
    if isinstance(expr, Select):
        return shape_of(expr.then)
    return shape_of(expr.value) if isinstance(expr, Cast) else None


def broadcast(value: Expr, shape: VectorShape) -> Broadcast:
    """Returns the vector that has a scalar in every lane."""
    return Broadcast(shape, value.dtype, value)


# Scalars that are made from vectors


@immutable
class Lane(Expr):
    """Extracts one lane of a vector."""

    vector: Expr
    number: int

    @property
    def dtype(self) -> DType:
        return self.vector.dtype


@immutable
class AnyLane(Expr):
    """Tests whether a mask holds in some lane."""

    mask: Expr

    @property
    def dtype(self) -> DType:
        return BOOL


@immutable
class HorizontalReduction(Expr):
    """Combines the lanes of a vector with an operator, in no particular order."""

    combiner: str
    vector: Expr

    @property
    def dtype(self) -> DType:
        return self.vector.dtype


@immutable
class Misalignment(Expr):
    """Counts the elements by which one lies past the last address at which a vector of `lanes` is aligned."""

    element: Load
    lanes: int

    @property
    def dtype(self) -> DType:
        return INT64


# Statements


@immutable
class Assign(Stmt):
    """Sets a vector variable."""

    variable: VectorVariable
    value: Expr


@immutable
class Define(Assign):
    """Declares a vector variable for the rest of the body that this statement is in, and sets it."""


@immutable
class VectorStore(Store):
    """Stores the lanes of a mask to the elements that a `VectorLoad` with the same stride would load."""

    stride: Index = ONE
    mask: Expr | None = None


@immutable
class InterleavedStore(VectorStore):
    """Also stores the lanes of `others` behind those of `value`, so that each lane fills a pair or 32 bits."""

    others: tuple[Expr, ...] = ()


@immutable
class Scatter(Store):
    """Stores the lanes of a mask to the elements that a `Gather` would load. Of two at one offset, the later wins."""

    offsets: Expr = ZERO
    mask: Expr | None = None


@immutable
class Prefetch(Stmt):
    """Asks for the cache line at an offset from the start of an array, which may lie outside it."""

    buffer: Buffer
    offset: Index


@immutable
class SteppedLoop(Stmt):
    """Runs its body for `range(start, stop, step)`. The variable is that of `axis`, and stays inside its bounds."""

    axis: Axis
    start: Index
    stop: Index
    step: int
    body: Body

    @property
    def runs_once(self) -> bool:
        """Tells whether it has exactly one iteration."""
        return (self.stop - self.start).constant in range(1, self.step + 1)

    def _find_variables(self) -> frozenset[str]:
        return variables_of(self.children()) - {self.axis.name}


@immutable
class Let(Stmt):
    """Evaluates an index once, and gives it a name that the body can use as a variable."""

    name: str
    value: Index
    body: Body

    def _find_variables(self) -> frozenset[str]:
        return variables_of(self.children()) - {self.name}


@immutable
class Replayed(If):
    """Runs `otherwise` also after `then` has failed. Scalar code then finds the failure that comes first."""


@immutable
class LikelyIf(If):
    """Branches on a condition that usually holds."""
