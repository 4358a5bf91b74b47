"""Holds the options `strict` and `fastmath`, which every front end takes, and a model's `precision`."""

from dataclasses import dataclass, replace

from tilewright.errors import Error
from tilewright.ir.program import Program


@dataclass(frozen=True)
class FloatMode:
    """The options that say how far floating-point results may depart from those of the user's own program."""

    strict: bool = False
    fastmath: bool = False
    precision: str = "float32"
    """The type of the factors in a float32 model's products."""
    flushes: bool = False
    """Whether bfloat16 products may take subnormal numbers for zero, as their instructions do."""

    def __post_init__(self) -> None:
        for option, value in ("strict", self.strict), ("fastmath", self.fastmath):
            if not isinstance(value, bool):
                raise Error(f"{option} must be True or False, but it is {value!r}")
        if self.strict and self.fastmath:
            raise Error("strict=True keeps every rounding and fastmath=True gives some up, so only one can be given")
        if not isinstance(self.precision, str) or self.precision not in ("float32", "bfloat16"):
            raise Error(f"precision must be 'float32' or 'bfloat16', but it is {self.precision!r}")
        if self.strict and self.precision != "float32":
            raise Error("strict=True keeps every rounding and precision='bfloat16' adds some, so only one can be given")

    def applied_to(self, program: Program) -> Program:
        """Returns a program with these options."""
        return replace(program, strict=self.strict, fastmath=self.fastmath)


DEFAULT_MODE = FloatMode()
