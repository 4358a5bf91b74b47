"""The options with which a user steers the automatic scheduler."""

from dataclasses import dataclass, field

from tilewright.errors import Error

FUSIONS = ("auto", "none", "maximal", "parallel", "tiles")
SHAPES = ("auto", "none", "rectangular", "wavefront", "diamond", "overlapped")
BOUNDS = ("tight", "separate", "plain")


def _check_choice(option: str, value: object, choices: tuple[str, ...]) -> None:
    if value not in choices:
        raise Error(f"{option} must be one of {', '.join(map(repr, choices))}, but it is {value!r}")


@dataclass(frozen=True)
class Tiles:
    """Says how loops are tiled. What it leaves open is derived from the footprints and the target's caches."""

    shape: str = "auto"
    sizes: tuple[int, ...] = ()
    """The tile size of each loop of a band, from the outermost. The last one also stands for any further loops."""
    inner_sizes: tuple[int, ...] = ()
    """The sizes of a second level of tiles, inside those."""
    bounds: str = "tight"
    """`separate` gives full tiles loops of their own. `plain` also keeps min and max out of the partial ones."""
    unroll: int | None = None
    """How many iterations of the loop around a vector loop are unrolled into it."""

    def __post_init__(self) -> None:
        _check_choice("the shape of tiles", self.shape, SHAPES)
        _check_choice("bounds", self.bounds, BOUNDS)
        for name in "sizes", "inner_sizes":
            sizes = getattr(self, name)
            if not isinstance(sizes, list | tuple) or not all(
                type(size) is int and 0 < size < 1 << 30 for size in sizes
            ):
                raise Error(f"{name} must be a tuple of positive integers, but it is {sizes!r}")
            object.__setattr__(self, name, tuple(sizes))
        if self.unroll is not None and (type(self.unroll) is not int or not 0 < self.unroll <= 64):
            raise Error(f"unroll must be an integer from 1 to 64, but it is {self.unroll!r}")

    @property
    def is_demanded(self) -> bool:
        """Whether the user asks for tiles, so that they are made even where they would not pay."""
        return self.shape not in ("auto", "none") or (self.shape == "auto" and bool(self.sizes))


@dataclass(frozen=True)
class Options:
    """The options of one kernel, as the rules see them."""

    fusion: str = "auto"
    tiles: Tiles = field(default_factory=Tiles)
    as_written: bool = False
    """Whether the loops are to stay as they are, with no rule applied."""

    def __post_init__(self) -> None:
        _check_choice("fusion", self.fusion, FUSIONS)

    @property
    def fuses_freely(self) -> bool:
        """Says whether the user leaves it to the fusion policy which loops are shared."""
        return self.fusion == "auto" and not self.tiles.is_demanded


DEFAULTS = Options()
