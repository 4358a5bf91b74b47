"""Parsing statements: stores, loops, blocks and control flow."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import takewhile

from tilewright.dialect.buffers import buffer_of, region_of
from tilewright.dialect.calls import call_of
from tilewright.dialect.expressions import condition_of, conditions_of, element_of, index_of, value_as
from tilewright.dialect.headers import IntrinsicLookup, block_header, loop_header
from tilewright.dialect.literals import failure_of, literal
from tilewright.dialect.scope import Scope
from tilewright.dialect.syntax import Located, ParseError, SourceText, arguments, new_name, positional
from tilewright.ir.buffer import Buffer
from tilewright.ir.declared_regions import Claim, DeclaredSignature
from tilewright.ir.expr import Failure, negation
from tilewright.ir.measures import size_variable
from tilewright.ir.program import MAX_SIZE
from tilewright.ir.stmt import Block, Body, Fail, If, Leave, Loop, Measure, Stmt, Store, While

_ALLOWED_WHERE = {
    "tw.prefetch": "at the start of a loop",
    "tw.alloc": "directly in a loop, a block or the function",
    **dict.fromkeys(("tw.domain", "tw.reads", "tw.writes", "tw.init"), "at the start of a block"),
    **dict.fromkeys(
        (
            "tw.array",
            "tw.scalar",
            "tw.fixed",
            "tw.same",
            "tw.generator",
            "tw.size",
            "tw.measured",
            "tw.result",
            "tw.require",
            "tw.strict",
            "tw.fastmath",
            "tw.flush_bfloat16",
        ),
        "directly in the function",
    ),
}
"""Where each part of the dialect that is not a statement belongs."""


@dataclass
class StatementParser:
    """Parses the statements of one program, and keeps track of the names that they declare."""

    source: SourceText
    lookup: IntrinsicLookup
    declared: dict[str, DeclaredSignature] = field(default_factory=dict)
    """The regions that each block claims to read and write."""
    values: dict[str, int] = field(default_factory=dict)
    """The line that declares each size, buffer and loop."""
    blocks: dict[str, int] = field(default_factory=dict)
    """The line that declares each block."""
    measured: dict[str, ast.stmt] = field(default_factory=dict)
    """The declarations of the sizes that depend on data."""

    def reserve(self, name: str, node: Located, taken: dict[str, int]) -> None:
        """Records a name in `taken`, and refuses one that is there already."""
        if name in taken:
            problem = f"the name {name} is taken by line {self.source.origin(taken[name]).line}"
            raise ParseError(node, problem, "Schedules find loops, blocks and buffers by name, so each needs its own.")
        taken[name] = node.lineno

    def declare(self, node: ast.Assign, scope: Scope) -> str:
        """Reserves the name on the left of a declaration."""
        if len(node.targets) > 1:
            raise ParseError(node, "a declaration has one name")
        name = new_name(node.targets[0])
        self.reserve(name, node, self.values)
        if name in scope.variables:
            raise ParseError(node, f"{name} is already the name of an iterator")
        return name

    def allocation(self, node: ast.stmt, scope: Scope) -> Buffer | None:
        """Returns the temporary that a `tw.alloc` statement declares, or None for any other statement."""
        match node:
            case ast.Assign(_, ast.Call() as call) if scope.called(call) == "tw.alloc":
                return buffer_of(self.declare(node, scope), call, scope)
        return None

    def body(self, nodes: Sequence[ast.stmt], scope: Scope) -> Body:
        """Parses a list of statements that may not declare temporaries."""
        return tuple(self.statement(node, scope) for node in nodes if not is_blank(node))

    def body_with_temporaries(self, nodes: Sequence[ast.stmt], scope: Scope) -> tuple[Body, tuple[Buffer, ...]]:
        """Parses the body of a loop or a block, and returns its statements and its temporaries."""
        body: list[Stmt] = []
        temporaries: list[Buffer] = []
        for node in nodes:
            if buffer := self.allocation(node, scope):
                temporaries.append(buffer)
                scope = scope.with_buffer(buffer.name, buffer)
            else:
                body += self.body([node], scope)
        return tuple(body), tuple(temporaries)

    def statement(self, node: ast.stmt, scope: Scope) -> Stmt:
        """Parses one statement, and records the line that it comes from."""
        function = _called_in(node, scope)
        if function in _ALLOWED_WHERE:
            raise ParseError(node, f"{function} cannot be used like this", _usage(function))
        return replace(self._statement(node, scope), origin=self.source.origin(node.lineno))

    def _statement(self, node: ast.stmt, scope: Scope) -> Stmt:
        match node:
            case ast.Assign([target], value):
                return _store(target, value, scope)
            case ast.AugAssign(target, op, value):
                return _store(target, ast.copy_location(ast.BinOp(target, op, value), node), scope)
            case ast.For(orelse=[]):
                return self._loop(node, scope)
            case ast.With([ast.withitem(ast.Call() as call)]) if scope.called(call) == "tw.block":
                return self._block(node, call, scope)
            case ast.If(test, then, otherwise):
                return If(condition_of(test, scope), self.body(then, scope), self.body(otherwise, scope))
            case ast.While(test, body, []):
                return While(condition_of(test, scope), self.body(body, scope))
            case ast.Expr(ast.Call() as call) if scope.called(call) == "tw.leave":
                return _leave(call, scope)
            case ast.Expr(ast.Call() as call) if scope.called(call) == "tw.call":
                return call_of(call, scope)
            case ast.Expr(ast.Call() as call) if scope.called(call) == "tw.measure":
                return self._measure(call, scope)
            case ast.Raise(ast.expr() as exception, None):
                return Fail(failure_of(exception, scope))
            case ast.Assert(test, message):
                failure = Failure("assert", literal(message, scope, str) if message else ast.unparse(node))
                fail = Fail(failure, origin=self.source.origin(node.lineno))
                return If(negation(condition_of(test, scope)), (fail,))
            case ast.Break() | ast.Continue() | ast.Return():
                advice = (
                    'Put a block around what is skipped, and write tw.leave("its name"). Only the last line returns.'
                )
                raise ParseError(node, "the block dialect cannot jump like this", advice)
        raise ParseError(node, "this is not a statement of the block dialect")

    def _measure(self, call: ast.Call, scope: Scope) -> Measure:
        given = arguments(call, ["size", "value"], ["hint"])
        variable = scope.buffer(given["size"])
        if variable.name not in self.measured or variable != size_variable(variable.name) or scope.hidden:
            advice = (
                'Declare it with tw.measured() and tw.alloc((), "int64"), and measure outside blocks with iterators.'
            )
            raise ParseError(call, f"{variable.name} cannot be measured here", advice)
        hint = literal(given["hint"], scope, int) if "hint" in given else 0
        return Measure(variable.name, index_of(given["value"], scope), hint=min(max(hint, 0), MAX_SIZE))

    def _loop(self, node: ast.For, scope: Scope) -> Loop:
        loop = loop_header(node, scope)
        for name in loop.names:
            self.reserve(name, node, self.values)
            if name in scope.variables:
                raise ParseError(node, f"{name} is already the name of an iterator")
        hints = list(takewhile(lambda line: _called_in(line, scope) == "tw.prefetch", node.body))
        body, temporaries = self.body_with_temporaries(node.body[len(hints) :], scope.with_variables(loop.names))
        return replace(loop, body=body, temporaries=temporaries, prefetches=tuple(_prefetch(h, scope) for h in hints))

    def _block(self, node: ast.With, call: ast.Call, scope: Scope) -> Block:
        block = block_header(node, call, scope, self.lookup)
        self.reserve(block.name, node, self.blocks)
        if block.iterators:
            reason = f"Block {block.name} sees only its own iterators and the sizes. Bind an iterator to it."
            scope = scope.hiding(scope.variables, reason).with_variables(block.bindings)
        scope = replace(scope, blocks=(*scope.blocks, block.name))
        rest = [inner for inner in node.body if not is_blank(inner)]
        while rest and (extended := self._preamble(block, rest[0], scope)):
            block = extended
            rest = rest[1:]
            scope = replace(scope, buffers={**scope.buffers, **{buffer.name: buffer for buffer in block.temporaries}})
        body, temporaries = self.body_with_temporaries(rest, scope)
        return replace(block, body=body, temporaries=block.temporaries + temporaries)

    def _preamble(self, block: Block, node: ast.stmt, scope: Scope) -> Block | None:
        """Adds a declaration, domain, region or init to a block. Returns None for any other line."""
        if buffer := self.allocation(node, scope):
            return replace(block, temporaries=(*block.temporaries, buffer))
        match node, _called_in(node, scope):
            case ast.Expr(ast.Call() as call), "tw.domain":
                conditions = (c for argument in positional(call) for c in conditions_of(argument, scope))
                return replace(block, domain=(*block.domain, *conditions))
            case ast.Expr(ast.Call() as call), "tw.reads" | "tw.writes":
                self._claim(block.name, call, scope)
                return block
            case ast.With([ast.withitem(ast.Call() as call, None)], body), "tw.init":
                arguments(call, [])
                return replace(block, init=self._init(block, body, scope))
        return None

    def _claim(self, block: str, call: ast.Call, scope: Scope) -> None:
        old = self.declared.get(block, DeclaredSignature())
        reads = scope.called(call) == "tw.reads"
        if old.reads if reads else old.writes:
            raise ParseError(call, f"block {block} has a second {scope.called(call)}", "List all the regions in one.")
        claim = Claim(tuple(region_of(region, scope) for region in positional(call)), self.source.origin(call.lineno))
        self.declared[block] = replace(old, reads=claim) if reads else replace(old, writes=claim)

    def _init(self, block: Block, nodes: Sequence[ast.stmt], scope: Scope) -> Store:
        reducing = [iterator.name for iterator in block.iterators if iterator.kind == "reduce"]
        match self.body(nodes, scope.hiding(reducing, "An init runs once for all values of the reducing iterators.")):
            case [Store() as store] if not block.init:
                return store
        raise ParseError(nodes[0], "a block has at most one init, which is a single store")


def is_blank(node: ast.stmt) -> bool:
    """Tells whether a statement is `pass` or a docstring."""
    match node:
        case ast.Pass() | ast.Expr(ast.Constant(str())):
            return True
    return False


def _called_in(node: ast.stmt, scope: Scope) -> str:
    """Returns the name of the function that a statement calls, alone, on its right side or after `with`."""
    match node:
        case ast.Expr(value) | ast.Assign(_, value) | ast.With([ast.withitem(value)]):
            return scope.called(value)
    return ""


def _usage(function: str) -> str:
    if function == "tw.init":
        form = "with tw.init():"
    elif function in ("tw.prefetch", "tw.domain", "tw.reads", "tw.writes", "tw.require", "tw.strict", "tw.fastmath"):
        form = f"{function}(...)"
    else:
        form = f"name = {function}(...)"
    return f"Write `{form}` {_ALLOWED_WHERE[function]}."


def _store(target: ast.expr, value: ast.expr, scope: Scope) -> Store:
    element = element_of(target, scope)
    return Store(element.buffer, element.indices, value_as(value, scope, element.dtype))


def _prefetch(node: ast.stmt, scope: Scope) -> tuple[str, int]:
    if not isinstance(node, ast.Expr) or not isinstance(node.value, ast.Call):
        raise ParseError(node, "tw.prefetch cannot be used like this", _usage("tw.prefetch"))
    given = arguments(node.value, ["array", "distance"])
    return scope.buffer(given["array"]).name, literal(given["distance"], scope, int)


def _leave(call: ast.Call, scope: Scope) -> Leave:
    name = literal(arguments(call, ["block"])["block"], scope, str)
    if name not in scope.blocks:
        raise ParseError(call, f"no block around this line is named {name}")
    return Leave(name)
