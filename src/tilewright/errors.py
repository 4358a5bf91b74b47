"""The exceptions that users see."""


class Error(Exception):
    """A refusal: the program, its arguments or the environment cannot be used as they are."""


class ScheduleError(Error):
    """A schedule step that is malformed or would change the program's results."""


class BoundsError(Error, IndexError):
    """An index outside its array."""


class RangeError(Error, OverflowError, ValueError):
    """A number that its type cannot hold; Python raises either base class for one."""


class DivisionError(Error, ZeroDivisionError):
    """A Python integer is divided by zero."""


class KernelAssertionError(Error, AssertionError):
    """An `assert` in a kernel that does not hold."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise Error(problem)
