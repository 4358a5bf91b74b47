"""Prints programs and statements in the block dialect, which `dialect/parser.py` reads back exactly.

A lowered program prints too, but only for people to read.
"""

from collections.abc import Iterable, Sequence
from itertools import takewhile

from tilewright.ir.arguments import scalar_type
from tilewright.ir.bounds import Ranges, size_ranges
from tilewright.ir.buffer import GLOBAL, Buffer, Layout, coordinate
from tilewright.ir.calls import HostCall, Operand
from tilewright.ir.expr import Junction, Op, constant_value
from tilewright.ir.expr_printer import (
    INFIX,
    expr_text,
    failure_text,
    index_text,
    node_text,
    python_text,
    tuple_text,
    value_text,
)
from tilewright.ir.footprint import Region, signature
from tilewright.ir.index import ZERO, Expr, Index, index
from tilewright.ir.interleaved import as_passed
from tilewright.ir.names import Namespace
from tilewright.ir.program import (
    ArrayParameter,
    FixedParameter,
    GeneratorParameter,
    Parameter,
    Program,
    Result,
    ScalarParameter,
    dialect_text,
)
from tilewright.ir.spelling import LOOPS, identifier, quoted
from tilewright.ir.stmt import Axis, Block, Body, Fail, If, Iterator, Leave, Loop, Measure, Stmt, Store, While, read_by
from tilewright.ir.substitute import substitute

_INDENT = "    "
_WIDTH = 100
"""A block's header that is longer, not counting its indentation, gets a line for each argument."""


@dialect_text.register
def program_text(program: Program) -> str:
    """Prints a whole program."""
    fresh_results = program.arguments[len(program.inputs) :]
    lines = [
        *(["tw.strict()"] if program.strict else []),
        *(["tw.fastmath()"] if program.fastmath else []),
        *(["tw.flush_bfloat16()"] if program.flushes else []),
        *(f"{identifier(size.name)} = tw.size({size.hint})" for size in program.sizes),
        *(f"{identifier(name)} = tw.measured()" for name in program.measured),
        *filter(None, map(_parameter, program.parameters)),
        *(f"tw.require({expr_text(r.condition)}, {failure_text(r.failure)})" for r in program.requirements),
        *(_declaration("tw.result", buffer) for buffer in fresh_results),
        *allocation_lines(program.temporaries),
        *_body(program.body, size_ranges(program)),
    ]
    results = [_result(result) for result in program.results]
    if results or program.returns_tuple:
        lines.append(f"return {tuple_text(results) if program.returns_tuple else results[0]}")
    header = f"def {identifier(program.name)}({', '.join(_formals(program.parameters))}):"
    return "\n".join(["@tw.blocks", header, *_indented(lines)]) + "\n"


def statement_text(statement: Stmt) -> str:
    """Prints one statement and those inside it."""
    return "\n".join(_statement(statement, {}))


def region_text(region: Region) -> str:
    """Prints a box of a buffer as a subscript with slices."""
    axes = [
        index_text(span.low) if span.low == span.high else f"{index_text(span.low)}:{index_text(span.high + 1)}"
        for span in region.spans
    ]
    return identifier(region.buffer.name) + (f"[{', '.join(axes)}]" if axes else "")


def _indented(lines: Sequence[str]) -> list[str]:
    return [_INDENT + line for line in lines or ["pass"]]


def _formals(parameters: Sequence[Parameter]) -> list[str]:
    """Prints the parameters, with the trailing defaults that are plain literals."""
    literal = (bool, int, float, str, type(None))
    optional = list(takewhile(lambda parameter: type(parameter.default) in literal, reversed(parameters)))
    return [identifier(p.name) + (f"={python_text(p.default)}" if p in optional else "") for p in parameters]


def _parameter(parameter: Parameter) -> str | None:
    """Prints a parameter's declaration. That of a size parameter is among the sizes."""
    match parameter:
        case ArrayParameter(name, buffer) if buffer.name != name:
            return f"{identifier(name)} = tw.same({identifier(buffer.name)})"
        case ArrayParameter(_, buffer):
            return _declaration("tw.array", buffer)
        case ScalarParameter(name, buffer, python):
            kind = scalar_type(parameter).__name__ if python else quoted(as_passed(buffer).dtype.name)
            return f"{identifier(name)} = tw.scalar({', '.join([kind, *_storage(as_passed(buffer))])})"
        case FixedParameter(name, value):
            return f"{identifier(name)} = tw.fixed({python_text(value)})"
        case GeneratorParameter(name, kind):
            return f"{identifier(name)} = tw.generator({quoted(kind)})"
    return None


def _result(result: Result | Expr) -> str:
    if not isinstance(result, Result):
        return python_text(constant_value(result))
    others = "".join(f"{_result(other)} if {identifier(flag.name)}[()] else " for flag, other in result.alternatives)
    if result.geometry:
        return f"{others}tw.view({identifier(result.buffer.name)}, {identifier(result.geometry.name)})"
    return others + identifier(result.buffer.name) + {"array": "", "numpy": "[()]", "python": ".item()"}[result.form]


def allocation_lines(buffers: Iterable[Buffer]) -> list[str]:
    """Prints the declarations of some temporaries."""
    return [_declaration("tw.alloc", buffer) for buffer in buffers]


def _declaration(function: str, buffer: Buffer) -> str:
    arguments = [_indices(buffer.shape), quoted(buffer.dtype.name), *_storage(buffer)]
    return f"{identifier(buffer.name)} = {function}({', '.join(arguments)})"


def _indices(values: Iterable[Index]) -> str:
    return tuple_text([index_text(value) for value in values])


def _storage(buffer: Buffer) -> list[str]:
    options = []
    if buffer.memory != GLOBAL:
        options.append(f"memory={quoted(buffer.memory)}")
    if buffer.layout:
        options.append(f"layout={_layout(buffer.layout, len(buffer.shape))}")
    if buffer.strides is not None:
        options.append(f"strides={_indices(buffer.strides)}")
    if buffer.alignment:
        options.append(f"alignment={python_text(buffer.alignment)}")
    if buffer.swizzle:
        options.append(f"swizzle={buffer.swizzle}")
    if buffer.stages:
        options.append(f"stages={buffer.stages}")
    if buffer.is_complex:
        options.append("complex=True")
    return options


def _layout(layout: Layout, rank: int) -> str:
    stored = [
        index_text(value) if role == "memory" else f"tw.{role}({index_text(value)})"
        for value, role in zip(layout.indices, layout.roles, strict=True)
    ]
    logical = ", ".join(index_text(coordinate(axis)) for axis in range(rank))
    return f"{f'lambda {logical}'.rstrip()}: {tuple_text(stored)}"


def _body(body: Body, sizes: Ranges) -> list[str]:
    return [line for statement in body for line in _statement(statement, sizes)]


def _statement(statement: Stmt, sizes: Ranges) -> list[str]:
    match statement:
        case Store() if type(statement) is not Store:
            return [node_text(statement)]
        case Store(_, _, Op(name, (first, term))) if name in INFIX and first == statement.target:
            return [f"{expr_text(first)} {INFIX[name][0]}= {value_text(term)}"]
        case Store(_, _, value):
            return [f"{expr_text(statement.target)} = {value_text(value)}"]
        case Loop():
            inside = [*loop_preamble(statement), *_body(statement.body, sizes)]
            return [loop_heading(statement), *_indented(inside)]
        case Block():
            return [*_block_header(statement), *_indented(_block_body(statement, sizes))]
        case If(condition, then, otherwise):
            return [f"if {expr_text(condition)}:", *_indented(_body(then, sizes)), *_otherwise(otherwise, sizes)]
        case While(condition, body):
            return [f"while {expr_text(condition)}:", *_indented(_body(body, sizes))]
        case Measure(size, value):
            return [f"tw.measure({identifier(size)}, {index_text(value)}, {statement.hint})"]
        case Leave(block):
            return [f"tw.leave({quoted(block)})"]
        case Fail(failure):
            return [f"raise {failure_text(failure)}"]
        case HostCall():
            return ["tw.call(", *_indented([f"{argument}," for argument in _call_arguments(statement)]), ")"]
    inside = _body(getattr(statement, "body", ()), sizes)
    return [f"{node_text(statement)}:", *_indented(inside)] if inside else [node_text(statement)]


def _call_arguments(call: HostCall) -> list[str]:
    options = [*call.options, *([("generator", call.generator)] if call.generator else [])]
    keywords = (f"{keyword}={python_text(value)}" for keyword, value in options)
    return [quoted(call.function), *map(_operand, call.operands), *keywords, f"error={failure_text(call.failure)}"]


def _operand(operand: Operand) -> str:
    free = Namespace(operand.variables | read_by(operand))
    names = {subscript: free.new("e") for subscript in operand.subscripts}
    element = expr_text(substitute(operand.element, {old: index(new) for old, new in names.items()}))
    arguments = [f"lambda {', '.join(names.values())}: {element}", _indices(operand.shape)] if names else [element]
    if operand.keyword:
        arguments.append(f"keyword={quoted(operand.keyword)}")
    if operand.is_complex:
        arguments.append("complex=True")
    return f"tw.{operand.role}({', '.join(arguments)})"


def _otherwise(body: Body, sizes: Ranges) -> list[str]:
    lines = _body(body, sizes)
    if len(body) == 1 and isinstance(body[0], If):
        return [f"el{lines[0]}", *lines[1:]]
    return ["else:", *_indented(lines)] if body else []


def _bounds(axis: Axis | Iterator) -> str:
    return index_text(axis.stop) if axis.start == ZERO else f"{index_text(axis.start)}, {index_text(axis.stop)}"


def loop_preamble(loop: Loop) -> list[str]:
    """Prints the prefetches and the declarations with which a loop's body starts."""
    hints = [f"tw.prefetch({identifier(name)}, {distance})" for name, distance in loop.prefetches]
    return hints + allocation_lines(loop.temporaries)


def loop_heading(loop: Loop) -> str:
    """Prints a loop's `for` line."""
    return f"for {', '.join(map(identifier, loop.names))} in {_space(loop)}:"


def _space(loop: Loop) -> str:
    """Prints what a loop iterates over."""
    space = _bounds(loop.axes[0])
    if len(loop.axes) > 1:
        axes = (_bounds(axis) if axis.start == ZERO else f"range({_bounds(axis)})" for axis in loop.axes)
        space = f"tw.grid({', '.join(axes)})"
        if loop.kind == "serial":
            return space
    thread = f"{quoted(loop.thread)}, " if loop.thread is not None and loop.kind == "thread" else ""
    grain = f", grain={loop.grain}" if loop.kind == "parallel" and loop.grain > 1 else ""
    return f"{LOOPS[loop.kind]}({thread}{space}{grain})"


def _conditions(conditions: tuple[Expr, ...]) -> str:
    """Joins conditions by `and`, or lists them where that would merge them with one that is itself an `and`."""
    if any(isinstance(condition, Junction) and condition.word == "and" for condition in conditions):
        return f"[{', '.join(map(expr_text, conditions))}]"
    return expr_text(Junction("and", conditions) if len(conditions) > 1 else conditions[0])


def _block_header(block: Block) -> list[str]:
    arguments = [quoted(block.name)]
    arguments += [f"tw.{it.kind}({index_text(it.binding)}, {_bounds(it)})" for it in block.iterators]
    if block.predicate:
        arguments.append(f"where={_conditions(block.predicate)}")
    if block.copy:
        arguments.append("copy=True")
    if block.intrinsic:
        arguments.append(f"intrinsic={quoted(block.intrinsic.name)}")
    names = [identifier(iterator.name) for iterator in block.iterators]
    closing = f") as {names[0] if len(names) == 1 else tuple_text(names)}:" if names else "):"
    line = f"with tw.block({', '.join(arguments)}{closing}"
    return [line] if len(line) <= _WIDTH else ["with tw.block(", *_indented([f"{a}," for a in arguments]), closing]


def _block_body(block: Block, sizes: Ranges) -> list[str]:
    lines = [f"tw.domain({_conditions(block.domain)})"] if block.domain else []
    for function, regions in zip(("tw.reads", "tw.writes"), signature(block, sizes), strict=True):
        if regions:
            lines.append(f"{function}({', '.join(map(region_text, regions))})")
    lines += allocation_lines(block.temporaries)
    if block.init:
        lines += ["with tw.init():", *_indented(_statement(block.init, sizes))]
    return lines + _body(block.body, sizes)
