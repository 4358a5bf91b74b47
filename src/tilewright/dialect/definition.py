"""Parsing a whole `def`: its parameters, sizes, requirements, statements and results."""

import ast
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import cast

import numpy as np

from tilewright.dialect.buffers import STORAGE_OPTIONS, buffer_of, with_storage
from tilewright.dialect.expressions import condition_of, element_of
from tilewright.dialect.literals import dtype_of, failure_of, literal, python_value, typed_constant
from tilewright.dialect.scope import Scope
from tilewright.dialect.statements import StatementParser
from tilewright.dialect.syntax import ParseError, arguments, items, new_name
from tilewright.errors import Error
from tilewright.ir.arguments import GENERATOR_MODULES, PYTHON_TYPES
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import BOOL, COMPLEX64, COMPLEX128, INT64
from tilewright.ir.expr import Failure
from tilewright.ir.index import Expr
from tilewright.ir.interleaved import as_passed, interleaved
from tilewright.ir.program import (
    MAX_SIZE,
    REQUIRED,
    ArrayParameter,
    FixedParameter,
    GeneratorParameter,
    Parameter,
    Program,
    Requirement,
    Result,
    ScalarParameter,
    Size,
    SizeParameter,
)
from tilewright.ir.spelling import name_of

DEFAULT_HINT = 256
"""What a size without a hint is expected to be."""

_MAX_GEOMETRY = 2 + 2 * 64
_PARAMETERS = ("tw.array", "tw.scalar", "tw.fixed", "tw.same", "tw.generator")


def program_of(
    node: ast.FunctionDef, parser: StatementParser, scope: Scope, defaults: Mapping[str, object] | None
) -> Program:
    """Parses a `def` into a program.

    `defaults` are the default arguments, if Python has evaluated them already. With None, they are parsed too.
    """
    formals = _formals(node)
    if defaults is None:
        pairs = zip(reversed(formals), reversed(node.args.defaults), strict=False)
        defaults = {name: python_value(default, scope) for name, default in pairs}
    empty = Program(name_of(node.name), (), (), origin=parser.source.origin(node.lineno))
    definition = _FunctionParser(parser, scope, formals, empty)
    *lines, last = node.body
    for line in lines:
        definition.read(line)
    if isinstance(last, ast.Return):
        definition.read_results(last.value)
    else:
        definition.read(last)
    return definition.finished(defaults)


def _formals(node: ast.FunctionDef) -> dict[str, ast.arg]:
    if node.args.vararg or node.args.kwarg or node.args.kwonlyargs or node.args.posonlyargs:
        raise ParseError(node, "a block program has only plain parameters, without *, ** or /")
    formals = {name_of(formal.arg): formal for formal in node.args.args}
    if len(formals) < len(node.args.args):
        raise ParseError(node, "a parameter is named twice")
    return formals


@dataclass
class _FunctionParser:
    """Builds a program from the top-level lines of its `def`, one at a time."""

    parser: StatementParser
    scope: Scope
    formals: Mapping[str, ast.arg]
    program: Program
    parameters: dict[str, Parameter] = field(default_factory=dict)
    unreturned: dict[str, ast.stmt] = field(default_factory=dict)
    """The declarations of the buffers that are to be returned."""

    def read(self, node: ast.stmt) -> None:
        program, scope = self.program, self.scope
        match node:
            case ast.Assign(_, ast.Call() as call) if scope.called(call) in _PARAMETERS:
                self._add_parameter(node, call)
            case ast.Assign(_, ast.Call() as call) if scope.called(call) == "tw.size":
                self._add_size(node, call)
            case ast.Assign([name], ast.Call() as call) if scope.called(call) == "tw.measured":
                arguments(call, [])
                scope.require_free(new_name(name), node)
                self.scope = replace(scope, sizes=scope.sizes | {new_name(name)})
                self.parser.measured[new_name(name)] = node
            case ast.Assign(_, ast.Call() as call) if scope.called(call) in ("tw.result", "tw.alloc"):
                self._add_buffer(node, call)
            case ast.Expr(ast.Call() as call) if scope.called(call) == "tw.require":
                self.program = replace(program, requirements=(*program.requirements, _requirement(call, scope)))
            case ast.Expr(ast.Call() as call) if scope.called(call) == "tw.strict":
                arguments(call, [])
                self.program = replace(program, strict=True, fastmath=False)
            case ast.Expr(ast.Call() as call) if scope.called(call) == "tw.fastmath":
                arguments(call, [])
                self.program = replace(program, fastmath=not program.strict)
            case ast.Expr(ast.Call() as call) if scope.called(call) == "tw.flush_bfloat16":
                arguments(call, [])
                self.program = replace(program, flushes=True)
            case _:
                self.program = replace(program, body=program.body + self.parser.body([node], scope))

    def _add_size(self, node: ast.Assign, call: ast.Call) -> None:
        name = self.parser.declare(node, self.scope)
        given = arguments(call, [], ["hint"])
        hint = literal(given["hint"], self.scope, int) if given else DEFAULT_HINT
        if not 0 <= hint <= MAX_SIZE:
            raise ParseError(call, f"a size is from 0 to {MAX_SIZE}, and so is its hint")
        if name in self.formals:
            self.parameters.setdefault(name, SizeParameter(name))
        self.program = replace(self.program, sizes=(*self.program.sizes, Size(name, hint)))
        self.scope = replace(self.scope, sizes=self.scope.sizes | {name})

    def _add_buffer(self, node: ast.Assign, call: ast.Call) -> None:
        buffer = buffer_of(self.parser.declare(node, self.scope), call, self.scope)
        if self.scope.called(call) == "tw.result":
            self.unreturned[buffer.name] = node
        else:
            self.program = replace(self.program, temporaries=(*self.program.temporaries, buffer))
        self.scope = self.scope.with_buffer(buffer.name, buffer)

    def _add_parameter(self, node: ast.Assign, call: ast.Call) -> None:
        function = self.scope.called(call)
        name = new_name(node.targets[0])
        if name not in self.formals:
            advice = "Add it to the def, or declare a temporary with tw.alloc."
            raise ParseError(node, f"{name} is not a parameter of {self.program.name}", advice)
        if name in self.parameters or len(node.targets) > 1:
            raise ParseError(node, f"the parameter {name} needs exactly one declaration of its own")
        if function == "tw.fixed":
            value = python_value(arguments(call, ["value"])["value"], self.scope)
            self.parameters[name] = FixedParameter(name, value)
            self.scope = replace(self.scope, constants={**self.scope.constants, name: value})
            return
        self.parser.declare(node, self.scope)
        if function == "tw.generator":
            if (kind := literal(arguments(call, ["kind"])["kind"], self.scope, str)) not in GENERATOR_MODULES:
                raise ParseError(call, f"the kind of a generator is one of {', '.join(GENERATOR_MODULES)}")
            self.parameters[name] = GeneratorParameter(name, kind)
            return
        parameter: ArrayParameter | ScalarParameter
        if function == "tw.scalar":
            parameter = _scalar(name, call, self.scope)
        else:
            buffer = self._aliased_buffer(name, call) if function == "tw.same" else buffer_of(name, call, self.scope)
            parameter = ArrayParameter(name, buffer)
        self.parameters[name] = parameter
        self.scope = self.scope.with_buffer(name, parameter.buffer)

    def _aliased_buffer(self, name: str, call: ast.Call) -> Buffer:
        buffer = self.scope.buffer(arguments(call, ["array"])["array"])
        order = list(self.formals)
        is_array = isinstance(self.parameters.get(buffer.name), ArrayParameter)
        if not is_array or order.index(buffer.name) > order.index(name):
            raise ParseError(call, f"tw.same takes an array parameter that comes before {name}")
        return buffer

    def read_results(self, node: ast.expr | None) -> None:
        if node is None or (isinstance(node, ast.Constant) and node.value is None):
            return
        results = tuple(_result(item, self.scope) for item in items(node))
        for buffer in (buffer for result in results for buffer in result.buffers):
            if buffer in self.program.temporaries:
                raise ParseError(node, f"the temporary {buffer.name} cannot be returned", "Declare it with tw.result.")
            self.unreturned.pop(buffer.name, None)
        self.program = replace(self.program, results=results, returns_tuple=isinstance(node, ast.Tuple))

    def finished(self, defaults: Mapping[str, object]) -> Program:
        for name, formal in self.formals.items():
            if name not in self.parameters:
                advice = f"Declare it with tw.size or one of {', '.join(_PARAMETERS)}."
                raise ParseError(formal, f"the parameter {name} is not declared", advice)
        for name, node in self.unreturned.items():
            raise ParseError(node, f"the result {name} is never returned", "Return it, or declare it with tw.alloc.")
        for name in self.parser.measured.keys() - self.program.measured.keys():
            raise ParseError(self.parser.measured[name], f"the size {name} is never measured", "Use tw.measure.")
        for result in self.program.results:
            for own in result, *(other for _, other in result.alternatives):
                if isinstance(own, Result) and not own.geometry and self.program.has_measured_shape(own.buffer):
                    raise Error(f"the result {own.buffer.name} has a measured shape, so it is returned by tw.view")
        parameters = (replace(self.parameters[name], default=defaults.get(name, REQUIRED)) for name in self.formals)
        return replace(self.program, parameters=tuple(parameters))


def _scalar(name: str, call: ast.Call, scope: Scope) -> ScalarParameter:
    given = arguments(call, ["type"], STORAGE_OPTIONS)
    kind = python_value(given["type"], scope)
    is_pair = kind is complex or (isinstance(kind, str) and kind in (COMPLEX64.name, COMPLEX128.name))
    dtype = np.dtype(cast(str, kind)) if is_pair else dtype_of(given["type"], scope)
    buffer = interleaved(with_storage(Buffer(name, dtype, ()), given, scope))
    return ScalarParameter(name, buffer, any(kind is python for python in PYTHON_TYPES.values()))


def _requirement(call: ast.Call, scope: Scope) -> Requirement:
    given = arguments(call, ["condition"], ["error"])
    condition = condition_of(given["condition"], scope)
    error = given.get("error")
    if isinstance(error, ast.Call):
        return Requirement(condition, failure_of(error, scope))
    message = literal(error, scope, str) if error else f"{ast.unparse(given['condition'])} is required"
    return Requirement(condition, Failure("assert", message))


def _result(node: ast.expr, scope: Scope) -> Result:
    match node:
        case ast.Name():
            return Result(scope.buffer(node), "array")
        case ast.Subscript(_, ast.Tuple([])):
            return Result(_single(node.value, scope), "numpy")
        case ast.Call(ast.Attribute(ast.Name() as owner, "item"), [], []):
            return Result(_single(owner, scope), "python")
        case ast.Call(_, [array, integers], []) if scope.called(node) == "tw.view":
            geometry = scope.buffer(integers)
            count = geometry.shape[0].constant or 1 if len(geometry.shape) == 1 else 1
            if geometry.dtype == INT64 and count % 2 == 0 and count <= _MAX_GEOMETRY:
                return Result(scope.buffer(array), "array", geometry=geometry)
        case ast.IfExp(ast.Subscript(_, ast.Tuple([])) as test, then, otherwise):
            flag = element_of(test, scope).buffer
            rest = _result(otherwise, scope)
            if flag.dtype == BOOL:
                return replace(rest, alternatives=((flag, _alternative(then, scope)), *rest.alternatives))
    advice = "Return a buffer Y. If it has no axes, Y[()] returns a NumPy scalar and Y.item() a Python number."
    raise ParseError(node, f"{ast.unparse(node)} cannot be returned", advice)


def _single(node: ast.expr, scope: Scope) -> Buffer:
    if as_passed(buffer := scope.buffer(node)).shape:
        raise ParseError(node, f"{buffer.name} has axes, so it cannot be returned as a number")
    return buffer


def _alternative(node: ast.expr, scope: Scope) -> Result | Expr:
    if isinstance(node, ast.Name | ast.Subscript) or (isinstance(node, ast.Call) and len(node.args) != 1):
        return _result(node, scope)
    value = python_value(node, scope)
    if not isinstance(value, int | float) or isinstance(value, np.generic):
        raise ParseError(node, f"{ast.unparse(node)} cannot be returned", "Return a scalar or a Python number here.")
    return typed_constant(value, np.dtype(type(value)), node)
