"""Rewrites a function that calls itself as one loop with a stack of its own.

The statements that hold a recursive call or a jump are cut into basic blocks, and a variable says which runs next.
A call pushes the variables that are live after it, assigns the parameters and goes to the first block. A `return` goes
to the block after the latest call, which pops them again.
"""

import ast
import builtins
import copy
import inspect
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, cast

from tilewright.frontend.python.growing import StoredList
from tilewright.frontend.python.liveness import live_before, names_in
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Scalar, Value, View, is_known

MAX_DEPTH = 1 << 22
_NEXT, _CALLERS, _RESULT = "block'", "callers'", "result'"
_ADVICE = "Give the call a statement of its own, or write the recursion as a loop."


def calls_itself(name: str, *nodes: ast.AST) -> bool:
    """Tells whether some syntax of the function `name` holds a call of that function."""
    return any(_is_call(name, node) for top in nodes for node in ast.walk(top))


def _is_call(name: str, node: ast.AST) -> bool:
    return isinstance(node, ast.Call) and isinstance(node.func, ast.Name) and node.func.id == name


def known_part(value: Value) -> Hashable:
    """Returns what is known of an argument when compiling. Inlining cannot end if a call repeats that for all."""
    if isinstance(value, tuple):
        return tuple(map(known_part, value))
    if isinstance(value, View):
        return tuple(extent.constant for extent in value.shape)
    if isinstance(value, StoredList):
        return repr(value.builder.findings.items.get(value.key))
    if isinstance(value, Scalar):
        return value.expr if value.pure else None
    return repr(value) if is_known(value) else None


def as_loop(name: str, signature: inspect.Signature, body: Sequence[ast.stmt]) -> list[ast.stmt]:
    """Returns statements that do what the body of the function `name` does, without calling it."""
    rewriter = _Rewriter(name, signature, body)
    rewriter.statements(body)
    rewriter.statement(ast.copy_location(ast.Return(None), body[-1]))
    return list(map(ast.fix_missing_locations, rewriter.finished()))


def _syntax(text: str, place: ast.AST, **parts: ast.expr | str) -> list[ast.stmt]:
    """Parses statements for the line of `place`. The `parts` replace names, by expressions or variables."""

    class Filler(ast.NodeTransformer):
        def visit_Name(self, node: ast.Name) -> ast.expr:
            part = {"NEXT": _NEXT, "CALLERS": _CALLERS, "RESULT": _RESULT, **parts}.get(node.id)
            if part is None:  # a built-in, which the function may have hidden
                part = ast.Constant(getattr(builtins, node.id))
            return ast.copy_location(ast.Name(part, node.ctx), place) if isinstance(part, str) else part

    tree = ast.parse(text)
    for node in ast.walk(tree):
        ast.copy_location(node, place)
    return list(Filler().visit(tree).body)


def _variables(names: Sequence[str], context: ast.expr_context, place: ast.AST) -> ast.expr:
    return ast.Tuple([ast.copy_location(ast.Name(name, context), place) for name in names], context)


@dataclass
class _BasicBlock:
    """Holds statements that run in turn, of which the last sets the next block."""

    body: list[ast.stmt] = field(default_factory=list)
    successors: list[int] = field(default_factory=list)
    """The blocks that can follow within the same call."""
    call: ast.Call | None = None
    """The recursive call that ends it, which is not yet among its statements."""


class _Rewriter:
    """Cuts one function into basic blocks."""

    def __init__(self, name: str, signature: inspect.Signature, body: Sequence[ast.stmt]) -> None:
        self.name = name
        self.signature = signature
        self._is_call = partial(_is_call, name)
        self._recurs = partial(calls_itself, name)
        self.place: ast.AST = body[0]
        self.blocks = [_BasicBlock(), _BasicBlock()]
        """The first starts the function, and the second stands for its end."""
        self.current: _BasicBlock | None = self.blocks[0]
        self.loops: list[tuple[int, int]] = []
        """The blocks that `continue` and `break` go to."""
        self.count = 0
        nodes = [node for top in body for node in ast.walk(top)]
        self.has_result = any(isinstance(node, ast.Return) and node.value for node in nodes)
        calls = [self._arguments(node) for node in nodes if isinstance(node, ast.Call) and self._is_call(node)]
        passed = {own for call in calls for own, given in call.items() if getattr(given, "id", None) != own}
        self.changing = passed.union(*(names_in(node, ast.Store) for node in body))
        """The variables that may differ between the calls."""

    def _arguments(self, call: ast.Call) -> dict[str, ast.expr]:
        try:
            bound = self.signature.bind(*call.args, **{str(each.arg): each.value for each in call.keywords})
        except TypeError as error:
            raise Refusal(f"cannot call {self.name}: {error}") from None
        bound.apply_defaults()
        return {name: own if isinstance(own, ast.expr) else ast.Constant(own) for name, own in bound.arguments.items()}

    # Blocks

    def _new_block(self) -> int:
        self.blocks.append(_BasicBlock())
        return len(self.blocks) - 1

    def _emit(self, text: str, **parts: ast.expr | str) -> None:
        if self.current:
            self.current.body += _syntax(text, self.place, **parts)

    def _go(self, target: int, test: ast.expr | None = None, otherwise: int = 0) -> None:
        """Ends the current block. With a test, the `target` follows only if it holds."""
        if self.current:
            self._emit(f"NEXT = {target} if TEST else {otherwise}", TEST=test or ast.Constant(True))
            self.current.successors += [target, otherwise] if test else [target]
        self.current = None

    def _start(self, block: int) -> None:
        self._go(block)
        self.current = self.blocks[block]

    def _temporary(self, value: ast.expr) -> ast.Name:
        self.count += 1
        self.changing.add(name := f"value_{self.count}'")
        self._emit("NAME = VALUE", NAME=name, VALUE=value)
        return ast.Name(name, ast.Load())

    # Statements

    def statements(self, nodes: Sequence[ast.stmt]) -> None:
        """Adds statements to the blocks."""
        for node in nodes:
            self.statement(node)

    def statement(self, node: ast.stmt) -> None:
        """Adds a statement to the blocks, whole unless it recurs or jumps."""
        if not self.current:
            return
        self.place = node
        match node:
            case _ if not self._recurs(node) and not _jumps(node):
                self.current.body.append(node)
            case ast.Return(ast.IfExp(test, then, otherwise)) | ast.Assign(_, ast.IfExp(test, then, otherwise)):
                sides: list[list[ast.stmt]] = [[_with_value(node, side)] for side in (then, otherwise)]
                self.statement(ast.copy_location(ast.If(test, *sides), node))
            case ast.Return(ast.Call() as call) if self._is_call(call):
                self._pass(self._with_operands(call))
                self._go(0)
            case ast.Return(value):
                if self.has_result:
                    self._emit("RESULT = VALUE", VALUE=self._hoisted(value or ast.Constant(None)))
                self._go(1)
            case ast.Break() | ast.Continue():
                self._go(self.loops[-1][isinstance(node, ast.Break)])
            case ast.If(test, then, otherwise):
                test = self._hoisted(test)
                first, second, after = (self._new_block() for _ in range(3))
                self._go(first, test, second)
                for block, side in (first, then), (second, otherwise):
                    self._start(block)
                    self.statements(side)
                    self._go(after)
                if any(after in block.successors for block in self.blocks):
                    self._start(after)
            case ast.While(test, body):
                self._loop(test, body)
            case ast.For():
                self._for(node)
            case ast.AugAssign(ast.Subscript(owner, key) as target, op, value):
                total = ast.BinOp(ast.Subscript(owner, key, ast.Load()), op, value)
                self.statement(ast.copy_location(ast.Assign([target], total, lineno=0), node))
            case ast.Assign(value=value) | ast.AugAssign(value=value) | ast.Expr(value):
                statement = _with_value(node, self._hoisted(value))
                self.current.body.append(statement)
            case _:
                raise Refusal(f"{self.name} cannot call itself in this statement", _ADVICE)

    def _loop(self, test: ast.expr, body: Sequence[ast.stmt]) -> None:
        self._start(head := self._new_block())
        test = self._hoisted(test)
        inside, after = self._new_block(), self._new_block()
        self._go(inside, test, after)
        self._start(inside)
        self.loops.append((head, after))
        self.statements(body)
        self.loops.pop()
        self._go(head)
        self._start(after)

    def _for(self, node: ast.For) -> None:
        """Adds a `for` as a `while` over a counter. A range is made anew each time, so that only numbers are pushed."""
        items = self._hoisted(node.iter)
        if isinstance(items, ast.Call) and ast.unparse(items.func).endswith("range"):
            items = ast.Call(items.func, [self._temporary(each) for each in items.args], [])
        elif not isinstance(items, ast.Name) or items.id in names_in(node, ast.Store):
            items = self._temporary(items)
        parts: dict[str, Any] = {"N": self._temporary(ast.Constant(0)).id, "ITEMS": items, "TARGET": node.target}
        test, *advance = _syntax("N < len(ITEMS); TARGET = ITEMS[N]; N += 1", node, **parts)
        assert isinstance(test, ast.Expr)
        self._loop(test.value, [*advance, *node.body])

    # Calls

    def _hoisted(self, node: ast.expr) -> ast.expr:
        """Makes the recursive calls in an expression, and returns what is left of it."""
        if not self._recurs(node):
            return node
        if isinstance(node, ast.IfExp | ast.BoolOp | ast.Lambda | ast.GeneratorExp | ast.ListComp) or (
            isinstance(node, ast.Compare) and len(node.ops) > 1
        ):
            raise Refusal(f"{self.name} cannot call itself in {ast.unparse(node)}", _ADVICE)
        node = cast(ast.expr, self._with_operands(node))
        if not (self.current and isinstance(node, ast.Call) and self._is_call(node)):
            return node
        self.current.call = ast.copy_location(node, self.place)
        self.current.successors.append(after := self._new_block())
        self.current = self.blocks[after]
        return self._temporary(ast.Name(_RESULT, ast.Load())) if self.has_result else ast.Constant(None)

    def _with_operands(self, node: Any) -> Any:
        """Makes the recursive calls in the operands of an expression, and first evaluates the operands before them."""
        operands = list(ast.iter_child_nodes(node))

        def evaluated(part: Any) -> Any:
            if isinstance(part, list):
                return list(map(evaluated, part))
            if isinstance(part, ast.keyword | ast.Slice | ast.Starred):
                return self._with_operands(part)
            if not isinstance(part, ast.expr) or (vars(node).get("func") is part and not self._recurs(part)):
                return part
            is_early = any(map(self._recurs, operands[operands.index(part) + 1 :]))
            part = self._hoisted(part)
            return self._temporary(part) if is_early and not isinstance(part, ast.Name | ast.Constant) else part

        return type(node)(**{name: evaluated(part) for name, part in ast.iter_fields(node)})

    def _pass(self, call: ast.Call) -> None:
        """Assigns the parameters for a call."""
        arguments = {name: given for name, given in self._arguments(call).items() if name in self.changing}
        targets = _variables(list(arguments), ast.Store(), self.place)
        self._emit("NAMES = VALUES", NAMES=targets, VALUES=ast.Tuple(list(arguments.values()), ast.Load()))

    def _live_variables(self) -> list[frozenset[str]]:
        """Returns the variables that are live at the start of each block."""
        live = [frozenset[str]()] * len(self.blocks)
        while True:
            before = list(live)
            for n, block in reversed(list(enumerate(self.blocks))):
                after = frozenset[str]().union(*(live[each] for each in block.successors))
                live[n] = live_before(block.body, after | names_in(block.call, ast.Load) if block.call else after)
            if live == before:
                return live

    def finished(self) -> list[ast.stmt]:
        """Adds the pushes and the pops, and returns the loop that runs the blocks."""
        start = _syntax("NEXT = 0; CALLERS = []", self.place)
        live = self._live_variables()
        for block in self.blocks:
            if call := block.call:
                (after,) = block.successors
                self.current, self.place = block, call
                if saved := sorted(live[after] & self.changing):
                    stack = f"saved_{after}'"
                    start += _syntax("STACK = []", call, STACK=stack)
                    self._emit("STACK.append(NAMES)", STACK=stack, NAMES=_variables(saved, ast.Load(), call))
                    names = _variables(saved, ast.Store(), call)
                    self.blocks[after].body[:0] = _syntax("NAMES = STACK.pop()", call, STACK=stack, NAMES=names)
                self._emit(f"if len(CALLERS) > {MAX_DEPTH}: raise RecursionError('the recursion is too deep')")
                self._pass(call)
                self._emit(f"CALLERS.append({after}); NEXT = 0")
        first, _, *others = enumerate(self.blocks)
        (loop,) = _syntax("while True: pass", self.place)
        assert isinstance(loop, ast.While)
        loop.body = []
        for n, block in first, *others:
            (test,) = _syntax(f"if NEXT == {n}: pass", self.place)
            assert isinstance(test, ast.If)
            test.body += block.body
            loop.body.append(test)
        loop.body += _syntax("if NEXT == 1:\n if not CALLERS: break\n NEXT = CALLERS.pop()", self.place)
        return [*start, loop, *_syntax("return RESULT" if self.has_result else "", self.place)]


def _with_value(node: ast.Return | ast.Assign | ast.AugAssign | ast.Expr, value: ast.expr) -> ast.stmt:
    node = copy.copy(node)
    node.value = value
    return node


def _jumps(node: ast.stmt, counts_break: bool = True) -> bool:
    """Tells whether a statement may return, or leave an iteration of a loop around it."""
    if isinstance(node, ast.If | ast.For | ast.While):
        return any(_jumps(each, counts_break and isinstance(node, ast.If)) for each in (*node.body, *node.orelse))
    return isinstance(node, ast.Return) or (counts_break and isinstance(node, ast.Break | ast.Continue))
