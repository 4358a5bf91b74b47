"""ONNX's Loop and Scan. They run natively where one body serves all iterations, and are otherwise unrolled."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import count as counting

from tilewright.arrays.lazy import LazyArray, constant
from tilewright.arrays.movement import concatenate, flip, full, move_axes, pick, unsqueeze
from tilewright.arrays.shapes import as_shape, axis_of, decide, fixed, same_extent
from tilewright.errors import Error, require
from tilewright.frontend.onnx.control import Subgraph, tensor
from tilewright.frontend.onnx.registry import (
    Operand,
    Stacked,
    TensorSequence,
    converts,
    element_type,
    extent,
    numbers,
    single,
)
from tilewright.graph.loops import MAX_UNROLLED, Iteration, native_loop
from tilewright.graph.values import current_graph
from tilewright.ir.expr import less
from tilewright.ir.index import ZERO, Index, index
from tilewright.ir.program import MAX_SIZE

Step = Callable[[Index, Sequence[Operand]], tuple[LazyArray | None, Sequence[Operand], Sequence[LazyArray]]]
"""Builds a body for an iteration's number and state. Returns whether the loop goes on, its state, and its rows."""


@converts("Loop")
def _loop(
    count: LazyArray | None = None, condition: LazyArray | None = None, *state: Operand, body: Subgraph
) -> list[Operand]:
    """Converts `Loop`. As in ONNX Runtime, the body's condition counts even if the node has none."""

    def step(number: Index, carried: Sequence[Operand]) -> tuple[LazyArray, list[Operand], list[LazyArray]]:
        goes, *results = body.build(current_graph().of_sizes((), [number]), constant(True), *carried)
        return tensor(goes), results[: len(state)], list(map(tensor, results[len(state) :]))

    limit = None if count is None else extent(count)
    is_endless = limit is None or limit.offset > MAX_SIZE
    return _repeated(step, None if is_endless else limit, condition, state, body, 1 + len(state))


@converts("Scan")
def scan(
    *inputs: LazyArray,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] | None = None,
    scan_input_directions: Sequence[int] | None = None,
    scan_output_axes: Sequence[int] | None = None,
    scan_output_directions: Sequence[int] | None = None,
) -> list[LazyArray]:
    """Converts `Scan`."""
    state, scanned = inputs[:-num_scan_inputs], inputs[-num_scan_inputs:]
    axes, backward = (numbers(given, [0] * len(scanned)) for given in (scan_input_axes, scan_input_directions))
    moved = (move_axes(x, [axis], [0]) for x, axis in zip(scanned, axes, strict=True))
    sequences = [flip(x, [0]) if is_backward else x for x, is_backward in zip(moved, backward, strict=True)]
    length = sequences[0].shape[0]
    for x in sequences:
        same_extent(length, x.shape[0], "its sequences differ in length")

    def step(number: Index, carried: Sequence[Operand]) -> tuple[None, list[LazyArray], list[LazyArray]]:
        results = body(*map(tensor, carried), *(pick(x, 0, number) for x in sequences))
        return None, results[: len(state)], results[len(state) :]

    results = list(map(tensor, _repeated(step, length, None, state, body, len(state))))
    stacks = results[len(state) :]
    axes, backward = (numbers(given, [0] * len(stacks)) for given in (scan_output_axes, scan_output_directions))
    turned = (flip(y, [0]) if is_backward else y for y, is_backward in zip(stacks, backward, strict=True))
    return [
        *results[: len(state)],
        *(move_axes(y, [0], [axis_of(n, y.rank)]) for y, n in zip(turned, axes, strict=True)),
    ]


def _repeated(
    step: Step, limit: Index | None, goes: LazyArray | None, state: Sequence[Operand], body: Subgraph, first_row: int
) -> list[Operand]:
    """Returns a loop's last state and its stacked rows. Those are the body's outputs from `first_row` on.

    The first iteration often differs from the others in its shapes, so the loop may also be native from the second.
    """
    parts: list[Sequence[LazyArray]] = []
    obstacle = ""
    for number in counting():
        if limit is not None and number > 1:
            limit = index(fixed(limit))
        if number <= 1 and (limit is None or current_graph().sizes.hint(limit) > number):
            try:
                if rest := _natively(step, number, limit, goes, state):
                    state, rows = rest
                    parts.append(rows)
                    break
            except Error as error:  # if the body itself is wrong, unrolling reports that
                obstacle = str(error)
        if (limit is not None and not decide(less(number, limit))) or (goes is not None and not single(goes)):
            break
        require(number < MAX_UNROLLED, f"it has more than {MAX_UNROLLED} iterations, and is unrolled: {obstacle}")
        goes, state, row = step(index(number), state)
        parts.append([unsqueeze(x, [0]) for x in row])
    if not parts and len(body.outputs) > first_row:
        return [*state, *_no_rows(step, state, body, first_row)]
    return [*state, *(concatenate(column, 0) for column in zip(*parts, strict=True))]


def _natively(
    step: Step, first: int, limit: Index | None, goes: LazyArray | None, state: Sequence[Operand]
) -> tuple[list[Operand], list[LazyArray]] | None:
    """Builds the iterations from the `first` on as a native loop. Returns its last state and its stacked rows.

    The body may append one tensor to each sequence that it carries, which the loop collects like a row.
    """
    sequences = {n: x for n, x in enumerate(state) if isinstance(x, TensorSequence)}
    earlier = {n: Stacked(None) for n in sequences}
    appended: list[int] = []

    def iteration(number: Index, carried: Sequence[LazyArray]) -> Iteration:
        tensors = iter(carried)
        given = [replace(sequences[n], parts=(earlier[n],)) if n in sequences else next(tensors) for n in range(count)]
        continues, following, rows = step(number + first, given)
        added = {n: _appended(following[n], earlier[n]) for n in sequences}
        appended[:] = (n for n in sequences if added[n])
        rest = [tensor(x) for n, x in enumerate(following) if n not in sequences]
        return Iteration(continues, rest, [*(added[n][0] for n in appended), *rows])

    count = len(state)
    tensors = [x for x in state if isinstance(x, LazyArray)]
    if (found := native_loop(iteration, None if limit is None else limit - first, goes, tensors)) is None:
        return None
    results = iter(found)
    last: list[Operand] = [sequences[n] if n in sequences else next(results) for n in range(count)]
    for n, rows in zip(appended, results, strict=False):
        last[n] = TensorSequence((*sequences[n].parts, Stacked(rows)), rows.dtype)
    return last, list(results)


def _appended(result: Operand, earlier: Stacked) -> list[LazyArray]:
    """Returns the tensor that a body has appended to a sequence, if any. It must have done nothing else to that."""
    match result:
        case TensorSequence((first,)) if first is earlier:
            return []
        case TensorSequence((first, LazyArray() as x)) if first is earlier:
            return [x]
    raise Error("it does more to a sequence than append a tensor")


def _no_rows(step: Step, state: Sequence[Operand], body: Subgraph, first_row: int) -> list[LazyArray]:
    """Returns what a loop without iterations collects. If its body fails on these inputs, the declared types count."""
    undo = current_graph().checkpoint()
    known = set(current_graph().sizes.hints)
    try:
        *_, row = step(ZERO, state)
        require(all(x.size.variables <= known for x in row), "its rows have no shape")
        kinds = [(value.shape, value.dtype) for value in row]
    except Error:
        declared = (info.type.tensor_type for info in body.outputs[first_row:])
        kinds = [(as_shape(n.dim_value for n in own.shape.dim), element_type(own.elem_type)) for own in declared]
    undo()
    return [full((0, *shape), 0, dtype) for shape, dtype in kinds]
