"""Prints the calls that a kernel makes to its host, which `runtime/native/calls.c` answers."""

from tilewright.codegen.c.names import c_type
from tilewright.codegen.c.scalar import bare
from tilewright.codegen.c.writer import Writer
from tilewright.ir.callees import DRAWS, SCRATCH_BYTES
from tilewright.ir.calls import Callee, HostCall, Operand
from tilewright.ir.expr import Load
from tilewright.ir.index import ZERO
from tilewright.ir.substitute import substitute

_C_TYPES = {"f": "float", "d": "double", "q": "int64_t", "?": "_Bool", "P": "void *"}


def write_call(writer: Writer, call: HostCall, callees: dict[Callee, int]) -> None:
    """Writes a call, and numbers its callee among those of the module."""
    number = callees.setdefault(call.callee, len(callees))
    if call.function in DRAWS:
        writer.line(_draw(writer, call, f"tw_pool->draws[{number}]"))
        return
    printer = writer.printer
    values = {f"tw_{n}": each for n, each in enumerate(call.passed) if each.is_uniform}
    with writer.braces():
        for name, operand in values.items():
            is_unset = operand.role == "write" and not operand.shape
            start = "" if is_unset else f" = {bare(printer.value(operand.element))}"
            writer.line(f"{c_type(operand.element.dtype)} {name}{start};")
        words = [word for n, each in enumerate(call.passed) for word in _words(writer, each, f"tw_{n}")]
        writer.line(f"const int64_t tw_operands[] = {{{', '.join(words or ['0'])}}};")
        writer.line(f"const int tw_status = tw_pool->call(tw_pool, {number}, tw_operands); // {call.function}")
        writer.line(f"if (tw_status < 0) return tw_status;\nif (tw_status) {printer.stop(call.failure)}")
        for name, operand in values.items():
            if operand.role != "read" and isinstance(operand.element, Load):
                writer.line(f"{printer.element(operand.element)} = {name};")


def _words(writer: Writer, operand: Operand, variable: str) -> list[str]:
    """Returns an operand's address, its extents, and its strides in bytes."""
    rank = len(operand.shape) - operand.is_complex
    extents = [writer.text(extent) for extent in operand.shape[:rank]]
    element = operand.element
    if operand.is_uniform or not isinstance(element, Load):
        return [f"(intptr_t)&{variable}", *extents, *["0"] * rank]
    first = substitute(element, dict.fromkeys(operand.subscripts, ZERO))
    axes = list(zip(element.indices, element.buffer.strides or (), strict=True))
    steps = (sum((step * (value.coefficient(name) or 0) for value, step in axes), ZERO) for name in operand.subscripts)
    strides = [writer.text(step * element.dtype.itemsize) for step in steps]
    return [f"(intptr_t){writer.printer.pointer(first)}", *extents, *strides[:rank]]


def _draw(writer: Writer, call: HostCall, entry: str) -> str:
    """Spells a direct call of a distribution's C function."""
    *types, result = (_C_TYPES[code] for code in DRAWS[call.function])
    given = [bare(writer.printer.value(each.element)) for each in call.passed[:-1]]
    if "P" in DRAWS[call.function]:
        given.append(f"(int64_t[{SCRATCH_BYTES // 8}]){{0}}")
    function = f"(({result} (*)({', '.join(['void *', *types])})){entry}.function)"
    arguments = ", ".join([f"{entry}.generator", *given])
    return f"{writer.printer.element(call.targets[-1])} = {function}({arguments}); // {call.function}"
