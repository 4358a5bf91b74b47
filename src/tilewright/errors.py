"""The exceptions that users see."""


class Error(Exception):
    """Signals that a program, its arguments or the environment cannot be used. All of our errors derive from it."""


class ScheduleError(Error):
    """Signals a schedule step that is malformed or would change the program's results."""


class BoundsError(Error, IndexError):
    """Signals an index outside its array."""


class RangeError(Error, OverflowError, ValueError):
    """Signals a number that does not fit its type. Python raises either base class for that."""


class DivisionError(Error, ZeroDivisionError):
    """Signals the division of a Python integer by zero."""


class AllocationError(Error, MemoryError, ValueError):
    """Signals an array that is too large for the memory. NumPy raises either base class for that."""


class CapacityError(Error):
    """Signals that no tiles of a kernel fit an accelerator's memories. `memory` names the full one, if known.

    `buffers` counts those that it would have to hold.
    """

    def __init__(self, text: str, memory: str | None = None, buffers: int = 0) -> None:
        super().__init__(text)
        self.memory = memory
        self.buffers = buffers


class KernelRefused(Error):
    """Signals that a device's own tools would not accept a kernel that we have generated for it."""


class KernelAssertionError(Error, AssertionError):
    """Signals that an `assert` in a kernel failed."""


def require(condition: object, problem: str) -> None:
    """Raises an `Error` with the text `problem` unless the condition holds."""
    if not condition:
        raise Error(problem)
