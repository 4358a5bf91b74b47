"""Holds the options `strict` and `fastmath`, which every front end takes."""

from dataclasses import dataclass, replace

from tilewright.errors import Error
from tilewright.ir.program import Program


@dataclass(frozen=True)
class FloatMode:
    """The options that say how far floating-point results may depart from those of the user's own program."""

    strict: bool = False
    fastmath: bool = False

    def __post_init__(self) -> None:
        for option, value in vars(self).items():
            if not isinstance(value, bool):
                raise Error(f"{option} must be True or False, but it is {value!r}")
        if self.strict and self.fastmath:
            raise Error("strict=True keeps every rounding and fastmath=True gives some up, so only one can be given")

    def applied_to(self, program: Program) -> Program:
        """Returns a program with these options."""
        return replace(program, strict=self.strict, fastmath=self.fastmath)


DEFAULT_MODE = FloatMode()
