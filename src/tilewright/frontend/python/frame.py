"""Translating the statements of one call. Calls of helpers are inlined, each with a frame of its own."""

import ast
import builtins
import inspect
import math
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cache, cached_property, partial
from types import FunctionType
from typing import cast

from tilewright.frontend.python import containers
from tilewright.frontend.python.arithmetic import extremum
from tilewright.frontend.python.assignments import Assignments, check_no_closure
from tilewright.frontend.python.builder import Builder, Restart
from tilewright.frontend.python.carried_arrays import CarriedArrays
from tilewright.frontend.python.choices import (
    CallSite,
    Undecided,
    first_of,
    lasting,
    may_be_alike,
    memory_of,
    parts_of,
)
from tilewright.frontend.python.comprehensions import TOTAL, Comprehension, reduction_statements
from tilewright.frontend.python.demanded_bits import shifted_out
from tilewright.frontend.python.expressions import CurrentStatement, ExpressionTranslator
from tilewright.frontend.python.iterations import iteration
from tilewright.frontend.python.liveness import carried_variables, live_variables, names_in, own_names
from tilewright.frontend.python.messages import message_of, raised
from tilewright.frontend.python.parameters import Parameters
from tilewright.frontend.python.recursion import as_loop, calls_itself, known_part
from tilewright.frontend.python.signatures import Signature, call_as_declared
from tilewright.frontend.python.source import FunctionSource, Raises, Refusal, source_of
from tilewright.frontend.python.unrolling import items_of, unrolled_if_refused
from tilewright.frontend.python.values import (
    Choice,
    Closure,
    GrowingList,
    Iteration,
    Value,
    View,
    cases_of,
    describe,
    is_mixed,
    is_number,
    type_of,
)
from tilewright.frontend.python.variables import Bindings, Fork, VariableHome, Variables, same_value, snapshot
from tilewright.ir.dtypes import INT64, is_integer
from tilewright.ir.expr import FALSE, TRUE, Const, Load, Op, at_least, disjunction, is_affine, less, negation
from tilewright.ir.index import ONE, ZERO, Expr, Index, ceil_div, index
from tilewright.ir.stmt import Axis, Block, Body, If, Leave, Loop, Origin, Stmt, While
from tilewright.runtime.captures import Place

_MAX_CALL_DEPTH = 24
_MAX_VERSIONED = 2
"""A loop that reads up to this many choices is translated for each combination, so that it tests none inside."""


@dataclass
class JumpTarget:
    """Stands for the place where a `break`, `continue` or `return` goes, which is the end of a block."""

    stem: str
    name: str | None = None
    """The block's name. It is None, and there is no block, until something jumps there."""
    paths: list[Bindings] = field(default_factory=list)
    """The variables at each jump."""
    carrier: CarriedArrays | None = None
    number: Load | None = None
    """The variable that says which jump was taken, if any."""

    def fork(self, live: Collection[str]) -> Fork | None:
        """Tells apart the paths of its jumps, and any that come after them."""
        if (number := self.number) is None:
            return None
        return Fork(live, lambda: [Op("eq", (number, index(n))) for n in range(len(self.paths) + 1)])

    def around(self, body: Sequence[Stmt]) -> Body:
        """Wraps statements in the block, if anything jumps to its end."""
        return (Block(self.name, (), tuple(body), origin=body[0].origin),) if self.name else tuple(body)


@dataclass(frozen=True)
class InnerFunction:
    """Describes a function that is defined inside another."""

    name: str
    source: FunctionSource
    signature: inspect.Signature
    own: frozenset[str]
    """Its local variables."""
    outside: Callable[[str], Value]
    """Looks up a name in the enclosing function."""


class Frame:
    """Translates one call of a function, and holds its local variables.

    With `inner`, it translates that inner function of `function` instead. The methods for statements return whether
    control can reach the statement's end.
    """

    def __init__(
        self,
        function: FunctionType,
        bindings: Bindings,
        parameters: Parameters,
        path: tuple[Hashable, ...],
        inner: InnerFunction | None = None,
    ) -> None:
        self.function = function
        self.parameters = parameters
        self.builder: Builder = parameters.builder
        self.path = path
        """The calls and unrolled iterations that led here."""
        self._inner = inner
        self.source = inner.source if inner else source_of(function)
        self._name = inner.name if inner else function.__name__
        self._call = self.source.body[0], known_part(tuple(bindings.values()))
        self.source = replace(self.source, body=self._without_recursion())
        self.variables = Variables(self.builder, bindings)
        self.evaluator = ExpressionTranslator(self)
        self._assignments = Assignments(self, self.evaluator, self.source.body)
        self._carried = carried_variables(self.source.body)
        self._loops: list[tuple[JumpTarget, JumpTarget]] = []
        self._inherited = frozenset(self.builder.arrays)
        self._call_site = CallSite(
            self.builder, self.builder.scope, self.builder.context, self._inherited | self.builder.scalars
        )
        self._return = JumpTarget(self._name.strip("<>"))
        self._results: list[Value] = []
        self._home = VariableHome(self.builder, self.builder.scope, "result", (path, "return"))

    def _without_recursion(self) -> list[ast.stmt]:
        """Returns the function's body, or the loop for it. Restarts on finding that inlining it would not end."""
        body, loops = self.source.body, self.builder.findings.recursions
        is_endless = self._call in self.builder.calls or len(self.path) >= _MAX_CALL_DEPTH
        if is_endless and body[0] not in loops and calls_itself(self._name, *body):
            own = self._inner.signature if self._inner else inspect.signature(self.function, follow_wrapped=False)
            loops[body[0]] = as_loop(self._name, own, body)
            raise Restart
        return loops.get(body[0], body)

    def run(self) -> Value:
        """Translates the function's body, and returns its result."""
        builder = self.builder
        outer = builder.origin, builder.may_have_left
        builder.calls.append(self._call)
        with builder.nested(builder.context) as scope:
            if self._body(self.source.body):
                self._return_value(None, True)
        builder.calls.pop()
        builder.scope.body += self._return.around(scope.body)
        builder.origin, builder.may_have_left = outer
        if not self._results and builder.scope.branch_depth:
            raise Raises(f"{self._name} does not return")
        return self._joined_results()

    def _joined_results(self) -> Value:
        """Merges the values of all `return` statements. Those that differ in more than their numbers make a choice."""
        groups: dict[int, list[int]] = {}
        for n, result in enumerate(self._results):
            groups.setdefault(next((m for m in groups if same_value(self._results[m], result)), n), []).append(n)
        if len(self._results) < 2:
            return next(iter(self._results), None)
        values = [self._home.joined([self._results[n] for n in group])[0] for group in groups.values()]
        tests = [disjunction(Op("eq", (self._exit, index(n))) for n in group) for group in groups.values()]
        return first_of(tests, values)

    @cached_property
    def _exit(self) -> Load:
        """The variable that holds the number of the `return` that was taken."""
        buffer = self.builder.allocate("exit_number", INT64, scope=self._home.scope)
        self.builder.optional.add(buffer.name)
        return Load(buffer, ())

    # What expressions need

    def lookup(self, name: str, variables: Variables | None = None) -> Value:
        """Returns the value of a name: a local variable, a captured variable, a global or a built-in."""
        code = self.function.__code__
        variables = variables or self.variables
        local_names = self._inner.own if self._inner else code.co_varnames + code.co_cellvars
        if name in variables.bindings or name in local_names:
            return variables.read(name)
        if self._inner:
            return self._inner.outside(name)
        if (self.function.__module__ or "").startswith("tilewright."):  # what our own kernels capture never changes
            cells = dict(zip(code.co_freevars, self.function.__closure__ or (), strict=True))
            return cells[name].cell_contents if name in cells else (vars(builtins) | self.function.__globals__)[name]
        if name in code.co_freevars and self.function.__closure__:
            cell = self.function.__closure__[code.co_freevars.index(name)]
            return self.parameters.capture(Place(cell, "cell_contents"), name)
        value = self.parameters.capture(Place(self.function.__globals__, name), name)
        if name not in self.function.__globals__ and not hasattr(builtins, name):
            raise Refusal(f"the name {name} is not defined")
        return value if name in self.function.__globals__ else getattr(builtins, name)

    def call(
        self,
        node: ast.AST,
        function: FunctionType,
        args: Sequence[Value],
        kw: Mapping[str, Value],
        signatures: Sequence[Signature] = (),
    ) -> Value:
        """Inlines a call of a helper function, and returns its result."""
        bindings = self._bind_arguments(function.__name__, inspect.signature(function, follow_wrapped=False), args, kw)
        return run_function(function, bindings, self.parameters, (*self.path, node), signatures)

    def _bind_arguments(
        self, name: str, signature: inspect.Signature, args: Sequence[Value], kw: Mapping[str, Value]
    ) -> Bindings:
        if len(self.path) > _MAX_CALL_DEPTH:
            raise Refusal(f"{name} is called too deeply to be inlined", "A function may call itself only directly.")
        try:
            bound = signature.bind(*args, **kw)
        except TypeError as error:
            raise Refusal(f"cannot call {name}: {error}") from None
        bound.apply_defaults()
        return {name: snapshot(self.builder, name, value) for name, value in bound.arguments.items()}

    def closure(self, node: ast.FunctionDef | ast.Lambda) -> Closure:
        """Returns the value of an inner `def` or a lambda. Its body is inlined wherever it is called."""
        formals = node.args
        name = getattr(node, "name", "<lambda>")
        if formals.vararg or formals.kwarg or formals.kwonlyargs or getattr(node, "decorator_list", None):
            raise Refusal("a function inside a kernel takes plain parameters and no decorator", "Define it outside.")
        names = [each.arg for each in (*formals.posonlyargs, *formals.args)]
        given = snapshot(self.builder, "default", tuple(self.evaluator.values(formals.defaults)))
        defaults = [*[inspect.Parameter.empty] * (len(names) - len(given)), *given]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        signature = inspect.Signature(
            [inspect.Parameter(n, kind, default=d) for n, d in zip(names, defaults, strict=True)]
        )
        body: list[ast.stmt] = (
            node.body if isinstance(node, ast.FunctionDef) else [ast.copy_location(ast.Return(node.body), node)]
        )
        source = replace(self.source, line=node.lineno, body=self.builder.findings.bodies.setdefault(node, body))
        inner = InnerFunction(name, source, signature, own_names(node), partial(self.lookup, variables=self.variables))

        def run(caller: Frame, call: ast.AST, args: Sequence[Value], kw: Mapping[str, Value]) -> Value:
            bindings = caller._bind_arguments(name, signature, args, kw)
            return Frame(self.function, bindings, self.parameters, (*caller.path, call), inner).run()

        return Closure(name, run)

    def reduce_generator(self, call: ast.AST, function: object, terms: Comprehension, given: Bindings) -> Value:
        """Translates a comprehension or its `sum`, `any` or `all` as a loop. It can also see the `given` variables."""
        body = self.builder.findings.bodies.setdefault(call, reduction_statements(function, terms))
        if function is list:
            self.builder.findings.growing.add((self.path, cast(ast.Assign, body[0]).value))
        self._carried |= carried_variables([*body, ast.Return(ast.Name(TOTAL, ast.Load()))])
        with self._scope(given):
            self._body(body)
            return self.variables.read(TOTAL)

    def item(self, target: ast.expr, value: Value, label: Hashable, compute: Callable[[], Value]) -> Value:
        """Computes one item of a comprehension, with `value` assigned to the comprehension's `target`."""
        outer = self.path
        self.path = (*outer[:-1], (outer[-1], label))
        try:
            with self._scope({}):
                self._assignments.assign(target, value)
                return snapshot(self.builder, "item", compute())
        finally:
            self.path = outer

    @contextmanager
    def _scope(self, given: Bindings) -> Iterator[None]:
        outer, origin = self.variables, self.builder.origin
        self.variables = Variables(self.builder, outer.bindings | given)
        try:
            yield
        finally:
            self.variables, self.builder.origin = outer, origin

    def _origin(self, line: int) -> Origin:
        """Returns the origin of a line.

        Lines of our own NumPy replacements count as the user's line that calls them.
        """
        return self.builder.origin if self._is_ours else self.source.origin(line)

    @property
    def _is_ours(self) -> bool:
        return (self.function.__module__ or "").startswith("tilewright.frontend.")

    # Statements

    def _body(self, nodes: Sequence[ast.stmt]) -> bool:
        return all(map(self._guarded, nodes))

    def _guarded(self, node: ast.stmt, given: Mapping[ast.expr, Value] = {}) -> bool:
        """Translates a statement, and gives its errors its line. Some of its expressions may be `given`."""
        builder = self.builder
        origin = builder.origin = self._origin(node.lineno)
        outer = self.evaluator.statement, builder.is_visible
        self.evaluator.statement = CurrentStatement(builder.scope, self.path, given)
        if not self._is_ours:  # Our kernels keep no name for what they put into a list.
            builder.is_visible = partial(self._is_visible, node)
        try:
            builder.count_statement()
            return self._by_choices(node)
        except Refusal as refusal:
            if isinstance(refusal, Raises) and (builder.scope.branch_depth or builder.may_have_left):
                builder.origin = origin
                builder.fail(refusal)
                return False
            builder.restart_if_outdated()
            if refusal in builder.copying_branches:
                self._make_choices(builder.copying_branches[refusal])
            raise refusal.at(origin) from None
        finally:
            self.evaluator.statement, builder.is_visible = outer

    def _is_visible(self, node: ast.stmt, memory: Hashable) -> bool:
        """Tells whether a variable may refer to an array or a list after a statement. See `memory_of`."""
        if isinstance(memory, tuple):
            is_own = memory[0][: len(self.path)] == self.path
        else:
            is_own = memory in self.builder.arrays and memory not in self._inherited
        bindings = self.variables.bindings
        live = bindings.keys() & self._live.get(node, bindings)
        return not is_own or any(memory in memory_of(bindings[name]) for name in live)

    @cached_property
    def _live(self) -> Mapping[ast.stmt, Iterable[str]]:
        return live_variables(self.source.body)

    def _by_choices(self, node: ast.stmt) -> bool:
        """Translates a statement once for each side of the choices that it meets."""
        statement = self.evaluator.statement
        stores = len(self.builder.updated)
        if choice := self._choice_in(node):
            return self._split(node, choice.condition, [statement.given] * 2)
        try:
            return self._statement(node)
        except Undecided as stop:
            is_whole = isinstance(node, ast.Assign | ast.Return | ast.Expr) and stop.node is node.value
            if len(self.builder.updated) > stores and not is_whole:
                problem = f"{ast.unparse(stop.node)} changes arrays, and is {describe(stop.choice)}"
                raise Refusal(problem, "Assign it to a variable in a statement of its own.") from None
            known = {**statement.given, **statement.found}
            sides = [known | {stop.node: side} for side in (stop.choice.then, stop.choice.otherwise)]
            return self._split(node, stop.choice.condition, sides)

    def _choice_in(self, node: ast.stmt) -> Choice | None:
        """Returns a choice among the variables that a statement needs decided before it starts."""
        if not any(isinstance(value, Choice) for value in self.variables.bindings.values()):
            return None

        def choices(names: Iterable[str]) -> list[Choice]:
            return [value for value in map(self.variables.peek, sorted(names)) if isinstance(value, Choice)]

        match node:
            case ast.If(test):
                found = choices(names_in(test, ast.Load))
            case ast.For(iter=header) | ast.While(test=header):
                read = choices(names_in(node, ast.Load) - names_in(node, ast.Store))
                found = choices(names_in(header, ast.Load) | self._carried[node])
                found += read if len({each.condition for each in read}) <= _MAX_VERSIONED else []
            case ast.AugAssign():
                found = choices(names_in(node, ast.Load) | names_in(node, ast.Store))
            case _:
                found = choices(names_in(node, ast.Load))
        return next(iter(found), None)

    def _split(self, node: ast.stmt, condition: Expr, sides: Sequence[Mapping[ast.expr, Value]]) -> bool:
        outer = self.path

        def run(n: int, given: Expr) -> bool:
            self.path = (*outer[:-1], (outer[-1], node, n))
            self.variables.assume(given, self._carried[node])
            is_reached = self._guarded(node, sides[n])
            self.path = outer
            return is_reached

        is_changing = self.variables.is_changing(condition)
        kept = cache(lambda: lasting(self.builder, condition) if is_changing else condition)
        return self._branch(node, condition, run, kept)

    def _statement(self, node: ast.stmt) -> bool:
        match node:
            case ast.Assign(targets, value):
                self._assignments.statement(targets, value)
            case ast.AnnAssign(target, _, ast.expr() as value):
                self._assignments.statement([target], value)
            case ast.AugAssign():
                self._assignments.update(node)
            case ast.If():
                return self._if(node)
            case ast.For():
                return self._for(node)
            case ast.While():
                return self._while(node)
            case ast.Break() | ast.Continue():
                after_loop, after_iteration = self._loops[-1]
                return self._leave(after_loop if isinstance(node, ast.Break) else after_iteration)
            case ast.Return(value):
                return self._return_value(self.evaluator.value(value) if value else None, node is self.source.body[-1])
            case ast.Assert(test, message):
                claim = self.evaluator.condition(test)
                self.builder.check(claim, "assert", message_of(message, self._text, "this assertion fails"))
            case ast.Raise():
                self.builder.check(FALSE, *raised(node, self._text))
                return False
            case ast.Delete(targets) if all(isinstance(target, ast.Name | ast.Subscript) for target in targets):
                for each in targets:
                    if isinstance(each, ast.Subscript):
                        containers.delete(self, each, *self.evaluator.values([each.value, each.slice]))
                    else:
                        self.variables.delete(ast.unparse(each))
            case ast.Expr(value):
                snapshot(self.builder, "unused", self.evaluator.value(value))
            case ast.FunctionDef(name):
                self.variables.assign(name, self.closure(node))
            case ast.Global(names) if all(names_in(each, ast.Store).isdisjoint(names) for each in self.source.body):
                pass
            case ast.Pass() | ast.AnnAssign():
                pass
            case _:
                raise Refusal("this statement is not supported in a kernel", _ADVICE.get(type(node), ""))
        return True

    def _text(self, node: ast.expr) -> Value:
        """Evaluates part of an error, and drops the statements that this takes."""
        with self.builder.nested(replace(self.builder.context, certain=False)):
            return self.evaluator.value(node)

    def _leave(self, exit: JumpTarget) -> bool:
        if exit.carrier:
            exit.carrier.copy_to_homes(self.variables.bindings)
        if exit.number:
            self.builder.store(exit.number, index(len(exit.paths)))
        exit.name = exit.name or self.builder.name(exit.stem)
        exit.paths.append(dict(self.variables.bindings))
        self.builder.emit(Leave(exit.name))
        self.builder.may_have_left = True
        return False

    def _leave_if(self, condition: Expr, exit: JumpTarget) -> None:
        with self.builder.nested(self.builder.context) as stop:
            self._leave(exit)
        self.builder.emit(If(condition, tuple(stop.body)))

    def _return_value(self, value: Value, last: bool) -> bool:
        check_no_closure(value)
        builder = self.builder
        certain = builder.scope.branch_depth == self._home.scope.branch_depth and not self._loops
        if not self._results and certain:
            self._results.append(snapshot(builder, "result", value))
            return False
        arrays = any(isinstance(part, View) for part in parts_of(value))
        value = self._home.put(snapshot(builder, "result", value) if arrays else value)
        builder.store(self._exit, index(len(self._results)))
        self._results.append(self._call_site.receive(value))
        return not (last and certain) and self._leave(self._return)

    def _if(self, node: ast.If) -> bool:
        if self._try_as_extremum(node):
            return True
        condition = self.evaluator.condition(node.test)
        if isinstance(condition, Const):
            return self._body(node.body if condition.value else node.orelse)
        self.builder.tests.append(condition)

        @cache
        def kept() -> Expr:
            self.parameters.specialize([condition])
            return lasting(self.builder, condition)

        return self._branch(node, condition, lambda n, _: self._body(node.orelse if n else node.body), kept)

    def _branch(
        self, node: ast.stmt, condition: Expr, run: Callable[[int, Expr], bool], kept: Callable[[], Expr]
    ) -> bool:
        """Emits a branch. `run` translates a side, given its number and its condition."""
        builder, variables = self.builder, self.variables
        origin = builder.origin
        sides = condition, negation(condition)
        with variables.pinning(self._carried[node], (self.path, node)):
            before = variables.bindings
            reached, bodies = {}, []
            carrier = self._carrier(node)
            for n, given in enumerate(sides):
                variables.bindings = dict(before)
                with builder.nested(builder.context.given(given), branch=True) as scope:
                    if run(n, given):
                        reached[given] = variables.bindings
                bodies.append(scope.body)
            builder.origin = origin
            paths = list(reached.values())
            if len(paths) == 2 and carrier.key not in builder.findings.choices:
                self._copy_to_homes(carrier, reached, bodies)
            variables.join(
                paths, Fork(self._carried[node], lambda: [kept(), TRUE], condition) if len(paths) == 2 else None
            )
            if any(map(variables.may_be_unset, self._carried[node])) and len(paths) == 2:
                self.parameters.specialize([condition])
        builder.emit(If(condition, *map(tuple, bodies), origin=origin))
        if len(paths) == 1:
            builder.context = builder.context.given(*reached)
        return bool(paths)

    def _copy_to_homes(self, carrier: CarriedArrays, paths: Mapping[Expr, Bindings], bodies: list[list[Stmt]]) -> None:
        """Ends both sides of a branch with the copies that give each variable one array. Restarts if they cannot."""
        builder = self.builder
        sealed = set(builder.sealed.values())
        for name in sorted(carrier.carried):
            arrays: list[Value] = [path.get(name) for path in paths.values()]
            is_unlike = all(isinstance(each, View) for each in arrays) and not may_be_alike(builder, *arrays)
            if is_unlike or (carrier.key, name) in builder.findings.growing:
                self._make_choices(carrier.key)
        try:
            if carrier.join(list(paths.values())):
                for (given, bindings), body in zip(paths.items(), bodies, strict=True):
                    with builder.nested(builder.context.given(given), branch=True) as scope:
                        carrier.copy_to_homes(bindings)
                    body += scope.body
        except Refusal:
            builder.restart_if_outdated()
            self._make_choices(carrier.key)
        builder.copying_branches |= dict.fromkeys(set(builder.sealed.values()) - sealed, carrier.key)

    def _make_choices(self, branch: Hashable) -> None:
        self.builder.findings.choices.add(branch)
        raise Restart

    def _try_as_extremum(self, node: ast.If) -> bool:
        """Translates `if x > best: best = x` as `best = max(best, x)`, if `best` has several types.

        The loop then stays a reduction. Returns whether the statement had that form.
        """
        match node:
            case ast.If(
                ast.Compare(left, [ast.Gt() | ast.Lt() as op], [right]), [ast.Assign([ast.Name(name)], new)], []
            ) if is_mixed(self.variables.bindings.get(name)) and name in self._carried[node]:
                sides = [ast.unparse(left), ast.unparse(right)]
                wanted = [ast.unparse(new), name]
                calls = (each.func for each in ast.walk(new) if isinstance(each, ast.Call))
                if wanted not in (sides, sides[::-1]) or any(ast.unparse(each) != "abs" for each in calls):
                    return False
                function = "max" if isinstance(op, ast.Gt) == (sides == wanted) else "min"
                with self.variables.pinning([name], (self.path, node)):
                    best = self.variables.read(name)
                    self.variables.assign(name, extremum(self.builder, function, best, self.evaluator.value(new)))
                return True
        return False

    def _for(self, node: ast.For) -> bool:
        builder, variables = self.builder, self.variables
        over = containers.iterable(self, node, self.evaluator.value(node.iter))
        if (self.path, node) in builder.findings.unrolled:
            over = items_of(iteration(builder, over))
        leaving = self._loop_exit(node)
        zeros = [name for name, value in variables.bindings.items() if type(value) in (int, float) and not value]
        with variables.pinning(self._carried[node], (self.path, node)):
            before = dict(variables.bindings)
            with builder.nested(builder.context) as scope:
                if isinstance(over, tuple):
                    paths = self._unrolled(node, snapshot(builder, "item", over), leaving)
                else:
                    over = over.iteration(True) if isinstance(over, GrowingList) else iteration(builder, over)
                    with unrolled_if_refused(builder, (self.path, node), over):
                        paths = self._loop_over(node, over, leaving, zeros)
            builder.scope.body += leaving.around(scope.body)
            variables.join([*leaving.paths, *paths], leaving.fork(self._carried[node]))
            if isinstance(over, Iteration) and not leaving.paths:
                is_skipped = disjunction(at_least(*bounds) for bounds in over.bounds)
                if is_affine(is_skipped) and len(paths) > 1 and (self.path, node) not in builder.findings.periods:
                    variables.end_loop((self.path, node), self._carried[node], before, is_skipped)
        return bool(paths or leaving.paths)

    def _unrolled(self, node: ast.For, items: Sequence[Value], leaving: JumpTarget) -> list[Bindings]:
        return self._in_turn(node, len(items), lambda n: self._run_with_item(node, leaving, items[n]), is_unrolled=True)

    def _in_turn(
        self, node: ast.stmt, count: int, run: Callable[[int], list[Bindings]], is_unrolled: bool = False
    ) -> list[Bindings]:
        """Translates some copies of a loop's body, each given its number."""
        if count == 1 and not is_unrolled:
            return run(0)
        outer = self.path
        for position in range(count):
            self.path = (*outer[:-1], (outer[-1], node, position))
            self.builder.origin = self._origin(node.lineno)
            paths = run(position)
            self.path = outer
            if not paths:
                return []
            self.variables.join(paths)
        return [self.variables.bindings]

    def _run_with_item(self, node: ast.For, leaving: JumpTarget, item: Value) -> list[Bindings]:
        self._assignments.assign(node.target, item)
        return self._iteration(node, leaving)

    def _carrier(self, node: ast.stmt) -> CarriedArrays:
        dead = names_in(node, ast.Store) - self._carried[node]
        return CarriedArrays(self.builder, (self.path, node), self._carried[node], dead, self._inherited)

    def _loop_over(self, node: ast.For, over: Iteration, leaving: JumpTarget, zeros: Sequence[str]) -> list[Bindings]:
        """Translates a `for` as a loop.

        One that swaps arrays is unrolled until each variable has its own array again.
        """
        leaving.carrier = carrier = self._carrier(node)
        (start, stop), *others = over.bounds or [(ZERO, ONE)]
        count = stop - start
        is_counted = not others and self.builder.can_know(count)
        is_entered = not others and self.builder.proves(less(start, stop))
        carrier.is_single = not others and not over.ends
        carrier.enter(self.variables.bindings, is_counted, zeros if is_entered else ())
        if not (period := self.builder.findings.periods.get(carrier.key)) or not (is_counted or leaving.number):
            return self._emit_loops(node, over, leaving, (), partial(self._run_with_item, node, leaving))

        def step(first: Index, n: int) -> list[Bindings]:
            if n:
                self._leave_if(at_least(first + n, count), leaving)
            return self._run_with_item(node, leaving, over.item(start + first + n))

        if leaving.number:
            rounds = Iteration(((ZERO, ceil_div(count, period)),), lambda n: n * period)
            return self._emit_loops(node, rounds, leaving, (), lambda n: self._in_turn(node, period, partial(step, n)))

        def run(first: Index, length: int) -> list[Bindings]:
            return self._unrolled(node, [over.item(start + first + n) for n in range(length)], leaving)

        periods, rest = self.builder.divide(count, period)
        whole = Iteration(((ZERO, periods),), lambda n: n)
        if not (paths := self._emit_loops(node, whole, leaving, (), lambda n: run(n * period, period))):
            return []
        self.variables.join(paths)
        return run(periods * period, rest)

    def _emit_loops(
        self,
        node: ast.For,
        over: Iteration,
        leaving: JumpTarget,
        counters: tuple[Index, ...],
        run: Callable[[Value], list[Bindings]],
    ) -> list[Bindings]:
        """Emits a loop for each range of `over` that has no variable in `counters` yet, with `run` as the body."""
        builder = self.builder
        assert leaving.carrier
        if len(counters) == len(over.bounds):
            key = self.path, node
            is_later = less(over.bounds[0][0], counters[0]) if len(counters) == 1 else FALSE
            is_later = is_later if is_affine(is_later) else FALSE
            self.variables.start_iteration(key, self._carried[node], leaving.carrier.homes, is_later)
            start_values = dict(self.variables.bindings)
            if over.ends:
                self._leave_if(over.ends(*counters), leaving)
            leaving.carrier.start_iteration(self.variables.bindings)
            paths = run(over.item(*counters))
            self.variables.end_iteration(key, self._carried[node], start_values, paths)
            return paths
        start, stop = over.bounds[len(counters)]
        before = dict(self.variables.bindings)
        origin = builder.origin
        if builder.proves(negation(less(start, stop))):
            return [before]
        stems = sorted(names_in(node.target, ast.Store), key=ast.unparse(node.target).index) or ["n"]
        axis = Axis(builder.name(stems[min(len(counters), len(stems) - 1)]), start, stop)
        if len(over.bounds) == 1 and (self.path, node) not in builder.findings.periods:
            builder.loop_keys[axis.name] = self.path, node
        with builder.nested(builder.context.counting([axis]), own_temporaries=True, branch=True) as scope:
            builder.trip_counts.append(builder.interval(stop - start)[1])
            paths = self._emit_loops(node, over, leaving, (*counters, index(axis.name)), run)
            builder.trip_counts.pop()
        builder.emit(Loop((axis,), tuple(scope.body), temporaries=tuple(scope.temporaries), origin=origin))
        self._check_carried(node, leaving, before, paths)
        return paths if builder.proves(less(start, stop)) else [*paths, before]

    def _check_carried(self, node: ast.stmt, leaving: JumpTarget, before: Bindings, paths: Sequence[Bindings]) -> None:
        """Restarts if a loop has changed what a variable holds in a way that it was not prepared for."""
        assert leaving.carrier
        optional = self.variables.optional(self._carried[node], [before, *paths, *leaving.paths])
        replace(leaving.carrier, carried=self._carried[node] - optional).check(before, paths, leaving.paths)

    def _while(self, node: ast.While) -> bool:
        builder, variables = self.builder, self.variables
        leaving = self._loop_exit(node)
        with variables.pinning(self._carried[node], (self.path, node)):
            leaving.carrier = carrier = self._carrier(node)
            carrier.enter(variables.bindings, can_unroll=False)
            variables.start_iteration(carrier.key, self._carried[node], carrier.homes, FALSE)
            before = dict(variables.bindings)
            origin = builder.origin
            with builder.nested(replace(builder.context, certain=False), branch=True) as scope:
                condition = self.evaluator.condition(node.test)
                if scope.body or leaving.number:  # The test takes statements of its own, so it moves into the body.
                    self._leave_if(negation(condition), leaving)
                    condition = TRUE
                carrier.start_iteration(variables.bindings)
                builder.trip_counts.append(self._max_trip_count(node))
                paths = self._in_turn(
                    node, builder.findings.periods.get(carrier.key, 1), partial(self._pass, node, leaving)
                )
                builder.trip_counts.pop()
            builder.scope.body += leaving.around([While(condition, tuple(scope.body), origin=origin)])
            variables.end_iteration(carrier.key, self._carried[node], before, paths)
            self._check_carried(node, leaving, before, paths)
            paths = [*leaving.paths, *([] if condition == TRUE else [before, *paths])]
            variables.join(paths, leaving.fork(self._carried[node]))
        return bool(paths)

    def _pass(self, node: ast.While, leaving: JumpTarget, position: int) -> list[Bindings]:
        """Translates one of the copies of a loop's body, of which all but the first start with the test."""
        if position:
            self._leave_if(negation(self.evaluator.condition(node.test)), leaving)
        return self._iteration(node, leaving)

    def _loop_exit(self, node: ast.stmt) -> JumpTarget:
        """Returns the end of a loop. If it swaps arrays, later code needs to know which way it was left."""
        if (self.path, node) not in self.builder.findings.ends_anywhere:
            return JumpTarget("loop")
        self.builder.store(number := Load(self.builder.allocate("exit_number", INT64), ()), -ONE)
        return JumpTarget("loop", number=number)

    def _max_trip_count(self, node: ast.While) -> float:
        value = self.variables.bindings.get(shifted_out(node) or "")
        dtypes = [type_of(case.value).dtype for case in cases_of(value)] if is_number(value) else []
        return max((8 * dtype.itemsize if is_integer(dtype) else math.inf for dtype in dtypes), default=math.inf)

    def _iteration(self, node: ast.For | ast.While, leaving: JumpTarget) -> list[Bindings]:
        """Translates a loop's body once, and returns the variables on each path that goes on to the next iteration."""
        builder = self.builder
        skipping = JumpTarget("step", carrier=leaving.carrier)
        self._loops.append((leaving, skipping))
        builder.loops.append((len(builder.updated), frozenset(builder.arrays)))
        outer = builder.may_have_left
        builder.may_have_left |= _can_stop(node.body)
        with builder.nested(builder.context) as scope:
            if (reached := self._body(node.body)) and leaving.carrier:
                builder.origin = self._origin(node.lineno)
                leaving.carrier.copy_to_homes(self.variables.bindings)
        builder.scope.body += skipping.around(scope.body)
        builder.may_have_left = outer or bool(self._return.name)
        self._loops.pop()
        builder.loops.pop()
        return [*skipping.paths, *([self.variables.bindings] if reached else [])]


def run_function(
    function: FunctionType,
    bindings: Bindings,
    parameters: Parameters,
    path: tuple[Hashable, ...],
    signatures: Sequence[Signature],
) -> Value:
    """Translates a call whose arguments are bound, and returns its result."""
    return call_as_declared(
        parameters.builder, signatures, bindings, lambda given: Frame(function, given, parameters, path).run()
    )


_ADVICE: dict[type[ast.stmt], str] = {
    ast.Import: "Import it outside the kernel.",
    ast.ImportFrom: "Import it outside the kernel.",
    ast.Global: "Return the value, or store it in an array.",
    ast.Nonlocal: "Return the value, or store it in an array.",
    ast.Try: "Test for the error with if, or catch it outside the kernel.",
}


def _can_stop(nodes: Sequence[ast.stmt], counts_break: bool = True) -> bool:
    """Tells whether a loop's body can end the loop early. A `break` in an inner loop does not count."""
    return any(
        _can_stop([*node.body, *node.orelse], counts_break and isinstance(node, ast.If))
        if isinstance(node, ast.If | ast.For | ast.While)
        else isinstance(node, ast.Return) or (counts_break and isinstance(node, ast.Break))
        for node in nodes
    )
