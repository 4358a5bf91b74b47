"""Calls out of a kernel, for the NumPy functions that are written as kernels around such calls."""

from collections.abc import Mapping, Sequence

from tilewright.frontend.python.arrays import as_array, assign, check_writable, copy_of, in_memory
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.registry import for_kernels
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Value, View, is_known, is_number, placed, scalar
from tilewright.ir.bounds import simplify
from tilewright.ir.callees import UFUNCS
from tilewright.ir.calls import HostCall, Operand, Role, subscripts
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import FALSE, Load
from tilewright.ir.failures import LINEAR_ALGEBRA
from tilewright.ir.index import ONE, index
from tilewright.ir.stmt import Store


@for_kernels
def refuse(_: Builder, problem: str, advice: str = "") -> None:
    """Refuses the user's line, if the translation of a kernel gets here."""
    raise Refusal(problem, advice)


@for_kernels
def call_out(
    builder: Builder,
    function: str,
    *read: Value,
    updates: Value = None,
    writes: Value = (),
    **named: Value,
) -> None:
    """Calls one of the functions in `ir/callees.py`, which gets the array that it `updates` first.

    Its results go into the new arrays that it `writes`.
    """
    operands: list[tuple[Role, Value, str]] = [] if updates is None else [("update", updates, "")]
    operands += (("read", each, "") for each in read)
    operands += (("write", each, "") for each in writes)
    emit_call(builder, function, operands, named)


def emit_call(
    builder: Builder,
    function: str,
    given: Sequence[tuple[Role, Value, str]],
    keywords: Mapping[str, Value] = {},
    generator: str | None = None,
) -> None:
    """Emits a call. Each operand comes with its role, and with its keyword if it has one."""
    options = tuple((name, value) for name, value in keywords.items() if is_known(value) and value is not None)
    given = [*given, *(("read", value, name) for name, value in keywords.items() if not is_known(value))]
    operands = [Operand("update", (), ordering_variable(builder))] if generator else []
    copies = []
    for role, value, keyword in given:
        if is_number(value):
            operands.append(Operand(role, (), scalar(value).expr, keyword))
            continue
        view = in_memory(builder, as_array(builder, value))
        if role == "update":
            check_writable(builder, view)
        operand = _operand(builder, role, view, keyword)
        if not operand.is_strided or (operand.is_uniform and view.size != ONE):
            operand = _operand(builder, role, copy := copy_of(builder, view), keyword)
            copies += [] if role == "read" else [(view, copy)]
        operands.append(operand)
    if function in UFUNCS:
        failure = builder.failure(LINEAR_ALGEBRA, UFUNCS[function].problem)
    else:
        failure = builder.failure("range", f"{function} is called here")
    builder.emit(HostCall(function, tuple(operands), failure, options, generator))
    for view, copy in copies:
        assign(builder, view, copy)


def _operand(builder: Builder, role: Role, view: View, keyword: str) -> Operand:
    element = placed(view.value, [index(name) for name in subscripts(view.rank)])
    return Operand(role, view.shape, simplify(element, builder.ranges), keyword)


def ordering_variable(builder: Builder) -> Load:
    """Returns the variable that keeps `print` and the calls of generators in order. Any two may be the same one."""
    if builder.draw_order is None:
        builder.draw_order = builder.allocate("draws", BOOL, scope=builder.outermost)
        builder.outermost.body.insert(0, Store(builder.draw_order, (), FALSE, origin=builder.origin))
    return Load(builder.draw_order, ())
