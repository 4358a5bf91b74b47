"""Counts the requests to isl that failed for reasons that may not recur. Importing this module does not load isl."""

_problems: list[str] = []


def note_lost_answer(problem: str) -> None:
    """Counts one such request."""
    _problems.append(problem)


def lost_answers() -> int:
    """Returns the count. What was decided while it grew must not be cached."""
    return len(_problems)
