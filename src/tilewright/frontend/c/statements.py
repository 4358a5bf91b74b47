"""Translating a region's statements into flat loops. Arrays keep their declared shapes until `shapes.py` runs."""

from collections import ChainMap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from pycparser import c_ast

from tilewright.frontend.c.arithmetic import CValue, binary, call, common_type, conditional, constant, converted
from tilewright.frontend.c.declarations import CVariable, EnclosingScopes, walk
from tilewright.frontend.c.preprocess import TranslationUnit
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.source import Refusal
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import DTYPES, INT32, is_float, is_integer
from tilewright.ir.expr import Load, Op, cast_to, conjunction, disjunction, negation
from tilewright.ir.index import ZERO, Index, ceil_div, greatest, has_data, index, least
from tilewright.ir.program import Size
from tilewright.ir.stmt import Axis, If, Loop, Origin, read_by, written_by

_STEPS = {"++": "+", "p++": "+", "--": "-", "p--": "-"}
_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<="}


@dataclass(frozen=True)
class OuterVariable:
    """Describes a variable that is declared outside the region, with its buffer unless it is a size."""

    variable: CVariable
    buffer: Buffer | None


def _assigned(root: Any) -> Iterator[str]:
    for node in walk(root):
        is_step = isinstance(node, c_ast.UnaryOp) and node.op in _STEPS
        target = node.lvalue if isinstance(node, c_ast.Assignment) else node.expr if is_step else None
        if isinstance(target, c_ast.ID):
            yield target.name


def _indexing(root: Any) -> Iterator[str]:
    """Yields the names in subscripts, bounds, conditions, and the initializers that these may use."""
    for node in walk(root):
        for part in (getattr(node, name, None) for name in ("subscript", "init", "cond", "dim")):
            yield from (inner.name for inner in (walk(part) if part else ()) if isinstance(inner, c_ast.ID))


class RegionTranslator:
    """Translates the statements of a region into a `Builder`, and collects the outer variables that they use."""

    def __init__(self, builder: Builder, unit: TranslationUnit, surroundings: EnclosingScopes, body: Any) -> None:
        self.builder, self.unit, self.surroundings = builder, unit, surroundings
        self.assigned = set(_assigned(body))
        self.indexing = set(_indexing(body))
        self.outside: dict[str, OuterVariable] = {}
        self.sizes: dict[str, str] = {}
        """The C expression for each size. It is empty for the number of rows behind a pointer."""
        self.scope: ChainMap[str, CValue | Buffer] = ChainMap()
        builder.names.taken.update(node.name for node in walk(body) if isinstance(node, c_ast.ID))
        self._loop_names: set[str] = set()

    def statement(self, node: Any) -> None:
        """Translates one statement, and adds its line to any refusal."""
        if node.coord and 0 < node.coord.line <= len(self.unit.lines):
            line = node.coord.line
            self.builder.origin = Origin(str(self.unit.path), line, self.unit.lines[line - 1].strip())
        origin = self.builder.origin
        try:
            self.builder.count_statement()
            self._statement(node)
        except Refusal as refusal:
            raise refusal.at(origin) from None

    def _statement(self, node: Any) -> None:
        builder = self.builder
        match node:
            case c_ast.Compound():
                self.scope = self.scope.new_child()
                for inner in node.block_items or ():
                    self.statement(inner)
                self.scope = self.scope.parents
            case c_ast.For():
                self._loop(node)
            case c_ast.If():
                condition = self.value(node.cond).truth
                origin = builder.origin
                sides = []
                for given, side in (condition, node.iftrue), (negation(condition), node.iffalse):
                    with builder.nested(replace(builder.context.given(given), certain=True)) as scope:
                        self.statement(side or c_ast.EmptyStatement())
                    sides.append(tuple(scope.body))
                builder.emit(If(condition, *sides, origin=origin))
            case c_ast.Decl():
                self._declare(node)
            case c_ast.Assignment():
                self._assign(node)
            case c_ast.UnaryOp() if node.op in _STEPS:
                self._assign(c_ast.Assignment(f"{_STEPS[node.op]}=", node.expr, c_ast.Constant("int", "1")))
            case c_ast.ExprList():
                for inner in node.exprs:
                    self._statement(inner)
            case c_ast.FuncCall():
                self.value(node)
            case c_ast.EmptyStatement():
                pass
            case _:
                advice = "A region holds for loops, if statements, declarations and assignments."
                raise Refusal("this statement cannot be modelled", advice)

    def _declare(self, node: Any) -> None:
        kind = self.surroundings.type_of(node.type)
        if kind.is_pointer or {"static", "extern"}.intersection(node.storage) or (kind.extents and node.init):
            raise Refusal(f"the declaration of {node.name} cannot be modelled", "Declare it before the region.")
        value = converted(self.builder, self.value(node.init), kind.dtype) if node.init else None
        if value and value.index is not None and node.name not in self.assigned:
            self.scope[node.name] = value
            return
        shape = tuple(self.value(extent).position for extent in kind.extents)
        if any(has_data(n) or not n.variables <= self.sizes.keys() for n in shape):
            raise Refusal(f"the extents of {node.name} change inside the region")
        self.scope[node.name] = buffer = self.builder.allocate(node.name, kind.dtype, shape)
        if value:
            self.builder.store(Load(buffer, ()), value.exact)

    def _assign(self, node: Any) -> CValue:
        value = self._assign(node.rvalue) if isinstance(node.rvalue, c_ast.Assignment) else self.value(node.rvalue)
        target = self._element(node.lvalue)
        if not isinstance(target, Load):
            raise Refusal("a loop's variable cannot be assigned inside the loop")
        if node.op != "=":
            value = binary(self.builder, node.op[:-1], CValue(target, target.dtype), value)
        if target.buffer.name in read_by(*target.indices):
            raise Refusal("a subscript that reads the array that it assigns to cannot be modelled")
        self.builder.store(target, converted(self.builder, value, target.dtype).exact)
        return CValue(target, target.dtype)

    def _loop(self, node: Any) -> None:
        builder, origin = self.builder, self.builder.origin
        match node.init:
            case c_ast.DeclList(decls=[c_ast.Decl(name=name, init=first) as declaration]) if first:
                dtype = self.surroundings.type_of(declaration.type).dtype
                final = None
            case c_ast.Assignment(op="=", lvalue=c_ast.ID(name=name), rvalue=first) if isinstance(
                final := self._element(node.init.lvalue), Load
            ):
                dtype = final.dtype
            case _:
                raise Refusal("a loop must start by setting one integer variable of its own")
        if not is_integer(dtype) or dtype.itemsize < 4:
            raise Refusal("a loop's variable must be an integer at least as wide as int")
        step = self._step(node.next, name)
        start = converted(builder, self.value(first), dtype).position
        stop = self._stop(node.cond, name, step, dtype.kind == "u")
        count = ceil_div((stop - start) * (1 if step > 0 else -1), abs(step))
        axis = Axis(
            builder.name(name) if name in self._loop_names or final else name,
            *((start, stop) if step == 1 else (ZERO, count)),
        )
        self._loop_names.add(name)
        self.scope = self.scope.new_child(
            {name: CValue(index(axis.name) * step + (ZERO if step == 1 else start), dtype)}
        )
        with builder.nested(replace(builder.context.counting([axis]), certain=True), own_temporaries=True) as scope:
            self.statement(node.stmt)
        self.scope = self.scope.parents
        if read_by(start, stop) & written_by(*scope.body):
            raise Refusal("the loop changes what its bounds depend on")
        builder.emit(Loop((axis,), tuple(scope.body), temporaries=tuple(scope.temporaries), origin=origin))
        if isinstance(final, Load):
            builder.origin = origin
            builder.store(final, cast_to(dtype, start + greatest(count, 0) * step))

    def _step(self, node: Any, name: str) -> int:
        match node:
            case c_ast.UnaryOp(op=op, expr=c_ast.ID(name=own)) if own == name and op in _STEPS:
                return 1 if _STEPS[op] == "+" else -1
            case c_ast.Assignment(op="=", rvalue=c_ast.BinaryOp(op="+" | "-" as op, left=c_ast.ID(name=own))) if (
                own == name
            ):
                return self._step(c_ast.Assignment(f"{op}=", node.lvalue, node.rvalue.right), name)
            case c_ast.Assignment(op="+=" | "-=" as op, lvalue=c_ast.ID(name=own)) if own == name:
                if amount := self.value(node.rvalue).position.constant:
                    return amount if op == "+=" else -amount
        raise Refusal(f"a loop must add a constant to {name}, or subtract one")

    def _stop(self, node: Any, name: str, step: int, is_unsigned: bool) -> Index:
        """Returns the first value that the loop's variable would not take if it moved by one."""
        match node:
            case c_ast.BinaryOp(op="&&"):
                ends = (self._stop(side, name, step, is_unsigned) for side in (node.left, node.right))
                return least(*ends) if step > 0 else greatest(*ends)
            case c_ast.BinaryOp(op=op, right=c_ast.ID(name=own)) if (
                own == name and op in _MIRRORED and not _mentions(node.left, name)
            ):
                return self._stop(c_ast.BinaryOp(_MIRRORED[op], node.right, node.left), name, step, is_unsigned)
            case c_ast.BinaryOp(op=op, left=c_ast.ID(name=own)) if (
                own == name and op[0] == ("<" if step > 0 else ">") and op in _MIRRORED
            ):
                limit = self.value(node.right) if not _mentions(node.right, name) else None
                if limit and is_unsigned:
                    limit = converted(
                        self.builder, limit, DTYPES["uint64"] if limit.dtype.itemsize == 8 else DTYPES["uint32"]
                    )
                if limit and not (is_unsigned and step < 0 and (op, step) != (">", -1)):
                    return limit.position + ((1 if step > 0 else -1) if op.endswith("=") else 0)
        raise Refusal(f"a loop's condition must compare {name} with a bound that it moves towards")

    def value(self, node: Any) -> CValue:
        """Translates an expression without side effects."""
        builder = self.builder
        match node:
            case c_ast.Constant():
                return constant(node.type, node.value)
            case c_ast.ID() | c_ast.ArrayRef() | c_ast.UnaryOp(op="*"):
                element = self._element(node)
                return CValue(element, element.dtype) if isinstance(element, Load) else element
            case c_ast.Cast() if not (kind := self.surroundings.type_of(node.to_type)).extents:
                return converted(builder, self.value(node.expr), kind.dtype)
            case c_ast.BinaryOp(op="&&" | "||"):
                join = conjunction if node.op == "&&" else disjunction
                return CValue(join([self.value(node.left).truth, self.value(node.right).truth]), INT32)
            case c_ast.BinaryOp():
                return binary(builder, node.op, self.value(node.left), self.value(node.right))
            case c_ast.UnaryOp(op="!"):
                return CValue(negation(self.value(node.expr).truth), INT32)
            case c_ast.UnaryOp(op="+" | "-" | "~"):
                operand = self.value(node.expr)
                operand = converted(builder, operand, common_type(operand))
                if node.op == "-" and is_float(operand.dtype):
                    return CValue(Op("neg", (operand.expr,)), operand.dtype)
                if node.op == "+":
                    return operand
                return binary(builder, "-", CValue(index(-1 if node.op == "~" else 0), INT32), operand)
            case c_ast.TernaryOp():
                return conditional(
                    builder, self.value(node.cond).truth, self.value(node.iftrue), self.value(node.iffalse)
                )
            case c_ast.FuncCall(name=c_ast.ID(name=name)):
                return call(builder, name, [self.value(arg) for arg in (node.args.exprs if node.args else ())])
        raise Refusal(
            "this expression cannot be modelled", "It may not take addresses, use structs or have side effects."
        )

    def _element(self, node: Any, subscripts: Sequence[Index] = ()) -> Load | CValue:
        match node:
            case c_ast.ArrayRef():
                return self._element(node.name, (self.value(node.subscript).position, *subscripts))
            case c_ast.UnaryOp(op="*"):
                return self._element(node.expr, (ZERO, *subscripts))
            case c_ast.ID(name=name):
                found = self.scope[name] if name in self.scope else self._import(name)
                if len(subscripts) != (len(found.shape) if isinstance(found, Buffer) else 0):
                    raise Refusal(f"{name} needs exactly one subscript for each of its dimensions")
                return Load(found, tuple(subscripts)) if isinstance(found, Buffer) else found
        raise Refusal("only variables and elements of arrays can be modelled")

    def _import(self, name: str) -> CValue | Buffer:
        variable = self.surroundings.variable(name)
        kind = variable.type
        found = self.scope.maps[-1]
        if not kind.extents and is_integer(kind.dtype) and name in self.indexing - self.assigned:
            found[name] = CValue(self._size(name, name), kind.dtype)
            self.outside[name] = OuterVariable(variable, None)
            return found[name]
        shape = tuple(self._extent(name, variable, axis) for axis in range(len(kind.extents)))
        found[name] = buffer = Buffer(name, kind.dtype, shape)
        self.outside[name] = OuterVariable(variable, buffer)
        return buffer

    def _size(self, name: str, expression: str) -> Index:
        self.sizes[name] = expression
        self.builder.sizes.append(Size(name, 0))
        return index(name)

    def _extent(self, name: str, variable: CVariable, axis: int) -> Index:
        if axis == 0 and variable.type.is_pointer:
            return self._size(self.builder.name(f"{name}_rows"), "")
        if (number := self.constant_extent(variable.type.extents[axis])) is not None:
            return index(number)
        row = name + "[0]" * axis
        return self._size(self.builder.name(f"{name}_{axis}"), f"sizeof {row} / sizeof {row}[0]")

    def constant_extent(self, node: Any) -> int | None:
        """Returns the value of an array's declared extent, or None if it is not a plain constant."""
        if node is None or any(
            isinstance(inner, c_ast.ID) or getattr(inner, "op", "") == "sizeof" for inner in walk(node)
        ):
            return None
        return self.value(node).position.constant


def _mentions(root: Any, name: str) -> bool:
    return any(isinstance(node, c_ast.ID) and node.name == name for node in walk(root))
