"""Words errors and conflicts in the terms of the user's program."""

from tilewright.analysis.dependences import Conflict
from tilewright.ir.accesses import Access, Context
from tilewright.ir.index import evaluate, has_data
from tilewright.ir.stmt import Origin


def message(problem: str, origin: Origin | None, *details: str) -> str:
    """Joins a problem, the user's line, and a line for each detail."""
    heading = [f"{problem} ({origin})", f"    {origin.text}"] if origin else [problem]
    return "\n".join([*heading, *filter(None, details)])


def instance_text(context: Context, point: dict[str, int]) -> str:
    """Names an instance by its block's iterators, which are the user's loops however these have been split."""
    point = dict.fromkeys((*context.names, *context.sizes), 0) | point
    values = {name: evaluate(value, point) for name, value in context.bindings if not has_data(value)}
    inner = [name for loop in context.loops for name in loop.names] if values else context.names
    values |= {name: point[name] for name in inner}
    return ", ".join(f"{name}={value}" for name, value in values.items()) or "its only instance"


def element_text(name: str, element: tuple[int, ...] | None) -> str:
    """Names an element of a buffer, as the subject and the verb of a sentence."""
    return f"one element of {name} may be" if element is None else f"{name}{list(element) if element else ''} is"


def conflict_text(conflict: Conflict) -> str:
    """Says which element two instances touch, and how."""
    first = conflict.first
    second = conflict.second

    def side(access: Access, point: dict[str, int]) -> str:
        origin = access.context.origin
        line = f" (line {origin.line})" if origin and first.context.origin != second.context.origin else ""
        return f"{'written' if access.write else 'read'} at {instance_text(access.context, point)}{line}"

    subject = element_text(first.buffer.name, conflict.element)
    return f"{subject} {side(first, conflict.first_point)} and {side(second, conflict.second_point)}"


def reversal_text(conflict: Conflict) -> str:
    """Says what a new order would do to a dependence."""
    verb = "write" if conflict.second.write else "read"
    outcome = "swap the writes" if conflict.first.write and conflict.second.write else f"{verb} it first"
    return f"{conflict_text(conflict)}; the new order would {outcome}."
