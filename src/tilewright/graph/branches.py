"""Branches on a condition that is known only when a model runs.

A value that is made in a branch has a guard, and a run skips each kernel whose guard does not hold.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tilewright.arrays.lazy import LazyArray, compute, measured
from tilewright.arrays.movement import pad
from tilewright.arrays.terms import Term, where
from tilewright.errors import Error, require
from tilewright.graph.values import Graph, Routine, Value, current_graph, is_within
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import BOOL, INT32
from tilewright.ir.expr import FALSE, Failure, const
from tilewright.ir.index import Index
from tilewright.ir.program import ArrayParameter, Program, Requirement
from tilewright.ir.stmt import Store

Branch = Callable[[], list[LazyArray]]


class NeedsOutcome(Exception):
    """Says that a branch can be compiled only once it is known to be taken, as when it has a size from data."""


@dataclass(frozen=True)
class _BranchResult:
    """Holds what a branch gives, or why it cannot be compiled."""

    results: list[LazyArray]
    error: Error | None = None


def branched(condition: Value, then: Branch, otherwise: Branch) -> list[LazyArray] | None:
    """Returns the results of the branch that a run takes, or None if their ranks depend on which that is.

    A branch that cannot be compiled for these inputs is an error only in a run that takes it.
    """
    require(condition.dtype == BOOL and not condition.axes, "its condition must be one bool")
    graph = current_graph()
    undo = graph.checkpoint()
    try:
        first, second = _attempt(condition, True, then), _attempt(condition, False, otherwise)
    except NeedsOutcome:
        undo()
        return None
    if first.error and second.error:
        raise first.error
    if first.error or second.error:
        return first.results or second.results
    if [value.rank for value in first.results] != [value.rank for value in second.results]:
        undo()
        return None
    return [_merged(condition, *pair) for pair in zip(first.results, second.results, strict=True)]


def _attempt(condition: Value, wanted: bool, branch: Branch) -> _BranchResult:
    graph = current_graph()
    outer = graph.guard
    undo = graph.checkpoint()
    graph.guard = (*outer, (condition, wanted))
    try:
        return _BranchResult(branch())
    except Error as error:
        if any(value.array is None for value in graph.shape_inputs):
            raise  # a stand-in is at fault, and a run would get an array
        undo()
        if graph.sizes.hints:
            raise NeedsOutcome from error  # it might work for other sizes
        graph.checks.append(_failing(error))
        return _BranchResult([], error)
    finally:
        graph.guard = outer


def _failing(error: Error) -> Value:
    """Adds a kernel that only reports an error. Each target checks a program's requirements."""
    graph = current_graph()
    result = Buffer("Y", INT32, ())
    failure = Failure("assert", f"the node {graph.label} takes a branch that cannot run: {error}")
    body = (Store(result, (), const(0, INT32)),)
    program = Program("fail", (ArrayParameter("Y", result),), body, requirements=(Requirement(FALSE, failure),))
    routine = Routine(program, [], [])
    routine.outputs.append(graph.add(None, (), INT32, routine=routine))
    return routine.outputs[0]


def _merged(condition: Value, first: LazyArray, second: LazyArray) -> LazyArray:
    """Chooses one of two values. Where their extents differ, that of the result is measured."""
    test = condition[[0] * condition.rank]

    def chosen(one: Index, other: Index) -> Index:
        return one if one == other else measured(compute((), lambda _: where(test, Term(one), Term(other))))

    shape = list(map(chosen, first.shape, second.shape))
    first, second = (
        pad(x, widths) if (widths := {n: (0, m - x.shape[n]) for n, m in enumerate(shape) if m != x.shape[n]}) else x
        for x in (first, second)
    )
    return compute(shape, lambda at: where(test, first[at], second[at]))


def stored_for_branches(graph: Graph, outputs: Sequence[Value]) -> list[Value]:
    """Returns the values that must be a kernel's result: checks, conditions, and what leaves a branch."""
    kept = list(graph.checks)
    while True:
        live = graph.behind([*outputs, *kept])
        conditions = dict.fromkeys(condition for value in live for condition, _ in value.guard if not condition.loop)
        kept += conditions
        if conditions.keys() <= set(live):
            break
    kept += (read for value in live for read in graph.inputs_of(value) if not is_within(value.guard, read.guard))
    return list(dict.fromkeys(kept))
