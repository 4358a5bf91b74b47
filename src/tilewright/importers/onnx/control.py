"""ONNX's If, Loop and Scan. They are unrolled while compiling."""

from collections.abc import Callable, Sequence
from contextlib import suppress

from tilewright.errors import Error, require
from tilewright.graph.operators.shapes import full, move_axis, pick, reshape, stack
from tilewright.graph.terms import where
from tilewright.graph.values import Value, constant, current_graph
from tilewright.importers.onnx.registry import converts, numbers, single
from tilewright.ir.dtypes import INT64

Body = Callable[..., list[Value]]

MAX_ITERATIONS = 1000


@converts("If")
def branch(condition: Value, *, then_branch: Body, else_branch: Body) -> list[Value]:
    """Unless the condition is worth compiling in, or the branches differ in shape, both of them run."""
    if not current_graph().is_discrete(condition):
        with suppress(Error):
            pairs = list(zip(then_branch(), else_branch(), strict=True))
            if all(a.shape == b.shape for a, b in pairs):
                return [where(reshape(condition, ()), *pair) for pair in pairs]
    return (then_branch if single(condition) else else_branch)()


def _stacked(rows: Sequence[Sequence[Value]]) -> list[Value]:
    return [stack(column, 0) for column in zip(*rows, strict=True)]


@converts("Loop")
def loop(
    count: Value | None = None, condition: Value | None = None, *state: Value, body: Body, outputs: int
) -> list[Value]:
    limit, rows = None if count is None else single(count), list[list[Value]]()
    goes = constant(True) if condition is None else condition
    while (limit is None or len(rows) < limit) and (condition is None or single(goes)):
        require(len(rows) < MAX_ITERATIONS, f"it has more than {MAX_ITERATIONS} iterations, all of which are unrolled")
        goes, *results = body(constant(len(rows), INT64), goes, *state)
        state = tuple(results[: len(state)])
        rows.append(results[len(state) :])
    if not rows and outputs > len(state):
        unused = body(constant(0, INT64), goes, *state)[1 + len(state) :]
        return [*state, *(full((0, *value.shape), 0, value.dtype) for value in unused)]
    return [*state, *_stacked(rows)]


@converts("Scan")
def scan(
    *inputs: Value,
    body: Body,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> list[Value]:
    state, scanned = list(inputs[:-num_scan_inputs]), inputs[-num_scan_inputs:]
    axes, backward = (numbers(given, [0] * len(scanned)) for given in (scan_input_axes, scan_input_directions))
    sequences, rows = [move_axis(x, axis, 0) for x, axis in zip(scanned, axes, strict=True)], []
    count = sequences[0].shape[0]
    require(all(x.shape[0] == count for x in sequences), "its sequences differ in length")
    require(0 < count <= MAX_ITERATIONS, f"it has {count} iterations, but from 1 to {MAX_ITERATIONS} can be unrolled")
    for n in range(count):
        results = body(
            *state, *(pick(x, 0, count - 1 - n if b else n) for x, b in zip(sequences, backward, strict=True))
        )
        state = results[: len(state)]
        rows.append(results[len(state) :])
    axes, backward = (numbers(given, [0] * len(rows[0])) for given in (scan_output_axes, scan_output_directions))
    columns = zip(zip(*rows, strict=True), axes, backward, strict=True)
    return [*state, *(stack(column[:: -1 if b else 1], axis) for column, axis, b in columns)]
