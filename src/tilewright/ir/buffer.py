"""Defines buffers, which are typed arrays with a memory and a layout."""

from typing import Literal

from tilewright.ir.dtypes import DType
from tilewright.ir.index import Index, index
from tilewright.ir.interning import Interned, immutable

AxisRole = Literal["memory", "vector", "warp"]

GLOBAL = "global"
SHARED = "shared"
LOCAL = "local"
REGISTER = "register"


def coordinate(axis: int) -> Index:
    """Returns the variable that stands for a logical axis in a layout."""
    return index(f"a{axis}")


def addresses(count: int) -> tuple[AxisRole, ...]:
    """Returns the roles of some stored axes that are not lanes."""
    return tuple("memory" for _ in range(count))


@immutable
class Layout(Interned):
    """A one-to-one map from logical coordinates to stored ones, each of which is an address or a lane."""

    indices: tuple[Index, ...]
    roles: tuple[AxisRole, ...]


@immutable
class Buffer(Interned):
    """A typed array that a program reads or writes.

    Programs index it by its logical `shape`, and only lowering looks at the rest. `strides` are in elements, one for
    each stored axis. Without them storage is dense and row-major.
    """

    name: str
    dtype: DType
    shape: tuple[Index, ...]
    memory: str = GLOBAL
    layout: Layout | None = None
    strides: tuple[Index, ...] | None = None
    alignment: tuple[tuple[int, int, int], ...] = ()
    """(stored axis, factor, offset): that axis's stride is padded until `stride % factor == offset`."""
    swizzle: int = 0
    """If not zero, the bytes of a row. A GPU reorders each row's 16-byte runs by an exclusive or with its number."""
    stages: int = 0
    """If not zero, a GPU has room for so many of its private copies, and warps of their own fill these ahead of use."""
    is_complex: bool = False
    """Whether callers see its last axis, of two elements, as the parts of complex numbers. See `interleaved.py`."""
