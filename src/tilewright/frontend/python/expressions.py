"""Evaluating Python expressions."""

import ast
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from types import FunctionType
from typing import Protocol, cast

import numpy as np

from tilewright.arrays.indexing import checked_index
from tilewright.arrays.terms import Term
from tilewright.dialect.python_operators import OPERATOR_NAMES
from tilewright.frontend.python import containers, growing, library, list_methods, lists
from tilewright.frontend.python.arithmetic import as_integer, logical_not, operate
from tilewright.frontend.python.arrays import element_type, fixed_index, in_memory, only_element
from tilewright.frontend.python.broadcasting import bounded, operator
from tilewright.frontend.python.builder import OpenBody
from tilewright.frontend.python.choices import Undecided, first_of, lasting, parts_of, resolved
from tilewright.frontend.python.complex_calls import check_complex_call
from tilewright.frontend.python.comprehensions import FOLDS, Comprehension, comprehension_loop
from tilewright.frontend.python.conversions import as_index, fold_call, truth
from tilewright.frontend.python.demanded_bits import kept_bits
from tilewright.frontend.python.generators import method_of
from tilewright.frontend.python.inspection import is_identical
from tilewright.frontend.python.item_by_item import ITEM_BY_ITEM
from tilewright.frontend.python.iterations import iteration, range_part
from tilewright.frontend.python.messages import f_string
from tilewright.frontend.python.mixed_types import (
    Outcome,
    as_one_type,
    conditional_value,
    one_of,
    snapshot_cases,
    storage_for,
    to_storage,
)
from tilewright.frontend.python.numba_names import THREAD_COUNT, counts_threads, is_numbas
from tilewright.frontend.python.parameters import Parameters
from tilewright.frontend.python.registry import FUNCTIONS, INLINED_METHODS
from tilewright.frontend.python.signatures import signatures_of
from tilewright.frontend.python.source import Raises, Refusal
from tilewright.frontend.python.tables import HashTable
from tilewright.frontend.python.values import (
    Choice,
    Closure,
    Container,
    GrowingList,
    Iteration,
    ListLiteral,
    Method,
    RandomGenerator,
    Scalar,
    Value,
    View,
    describe,
    has_complex,
    is_known,
    is_mixed,
    is_number,
    like,
    number,
    scalar,
)
from tilewright.frontend.python.variables import Bindings, Variables, same_value, snapshot
from tilewright.frontend.python.vectorized import call_vectorized
from tilewright.frontend.python.views import subscript
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Const, Load, Op, conjunction, const, disjunction, equal, negation
from tilewright.ir.index import Expr, Index, has_data, index
from tilewright.ir.node import find
from tilewright.ir.stmt import If, Store
from tilewright.runtime.captures import Place
from tilewright.runtime.tuples import is_named

Thunk = Callable[[], Value]


class EnclosingFrame(containers.Caller, Protocol):
    """Declares what expressions and assignments need of the `Frame` that runs them."""

    parameters: Parameters
    variables: Variables

    def lookup(self, name: str) -> Value: ...
    def closure(self, node: ast.Lambda) -> Closure: ...
    def reduce_generator(self, call: ast.AST, function: object, terms: Comprehension, given: Bindings) -> Value: ...
    def item(self, target: ast.expr, value: Value, label: Hashable, compute: Thunk) -> Value: ...


@dataclass
class CurrentStatement:
    """Keeps the values of a statement's expressions, so that it can go on from there with each side of a choice."""

    scope: OpenBody
    path: tuple[Hashable, ...]
    given: Mapping[ast.expr, Value] = field(default_factory=dict)
    """The values from before it was interrupted."""
    found: dict[ast.expr, Value] = field(default_factory=dict)


class ExpressionTranslator:
    """Evaluates the expressions of one frame to symbolic values, and emits any statements that they need."""

    def __init__(self, caller: EnclosingFrame) -> None:
        self.caller = caller
        self.builder = caller.builder
        self.statement = CurrentStatement(self.builder.scope, caller.path)
        self._as_lists: set[ast.expr] = set()
        """The arguments that are used up at once, so that a list can stand in for a generator."""

    def value(self, node: ast.expr) -> Value:
        """Evaluates an expression. One that is a choice interrupts the statement."""
        statement = self.statement
        value = statement.given[node] if node in statement.given else self._made(node)
        is_unconditional = self.builder.scope is statement.scope and self.caller.path == statement.path
        if isinstance(value := resolved(self.builder, value, ()), Choice):
            if is_unconditional:
                raise Undecided(node, value)
            problem = f"{ast.unparse(node)} is {describe(value)}, depending on the path taken"
            raise Refusal(problem, "Assign it to a variable in a statement of its own.")
        if is_unconditional and not isinstance(node, ast.Name):
            statement.found[node] = value
        return value

    def _made(self, node: ast.expr) -> Value:
        value = self._evaluate(node)
        return value if isinstance(node, ast.Name) else growing.made_at(self.builder, (self.caller.path, node), value)

    def _evaluate(self, node: ast.expr) -> Value:
        match node:
            case ast.Constant(value):
                return value
            case ast.Name(name):
                return self.caller.lookup(name)
            case ast.Tuple(items):
                return tuple(self.values(items))
            case ast.List(items):
                return ListLiteral(self.values(items))
            case ast.ListComp() | ast.GeneratorExp() if isinstance(node, ast.ListComp) or node in self._as_lists:
                return self._comprehension(node, True)
            case ast.Set(items):
                return containers.table_of(self.caller, node, set, tuple(self.values(items)))
            case ast.Dict(keys, values) if all(keys):
                pairs = [ast.Tuple([cast(ast.expr, key), value]) for key, value in zip(keys, values, strict=True)]
                return containers.table_of(self.caller, node, dict, tuple(self.values(pairs)))
            case ast.SetComp() | ast.DictComp():
                return self.caller.reduce_generator(node, set if isinstance(node, ast.SetComp) else dict, node, {})
            case ast.Lambda():
                return self.caller.closure(node)
            case ast.Attribute(owner, name):
                return self._attribute(self.value(owner), name, ast.unparse(node))
            case ast.Subscript(ast.Attribute(_, "flat") as owner, key):  # a slice of it is a copy
                part = self._subscript(node, *self.values([owner, key]))
                return replace(part, is_stored=False) if isinstance(part, View) else part
            case ast.Subscript(owner, key):
                return self._subscript(node, *self.values([owner, key]))
            case ast.Slice(start, stop, step):
                return slice(*self.values([part or ast.Constant(None) for part in (start, stop, step)]))
            case ast.BinOp(ast.Call(ast.Name("sum")) as left, op, ast.Constant(mask)):
                outer = self.builder.used_bits
                self.builder.used_bits = kept_bits(op, mask)
                total = self.value(left)
                self.builder.used_bits = outer
                return self._binary(node, op, total, mask)
            case ast.BinOp(left, op, right):
                return self._binary(node, op, *self.values([left, right]))
            case ast.UnaryOp(ast.Not(), operand):
                return logical_not(number(self.condition(operand)))
            case ast.UnaryOp(ast.UAdd(), operand):
                if has_complex(value := self.value(operand)):  # a product would turn an infinity into NaN
                    return self.operate(ast.USub(), self.operate(ast.USub(), value))
                return self.operate(ast.Mult(), value, 1)
            case ast.UnaryOp(op, operand):
                return self.operate(op, self.value(operand))
            case ast.Compare():
                return self._comparisons(node)
            case ast.BoolOp(op, operands):
                return self._short_circuit(isinstance(op, ast.And), [self._thunk(operand) for operand in operands])
            case ast.IfExp(test, then, otherwise):
                return self._conditional(self.condition(test), self._side(then), self._side(otherwise))
            case ast.Call():
                return self._call(node)
            case ast.JoinedStr():
                return f_string(self.builder, node, self.value)
            case ast.NamedExpr(ast.Name(name), inner) if self.builder.scope is self.statement.scope:
                self.caller.variables.assign(name, self.value(inner))
                return self.caller.variables.read(name)
        raise Refusal(f"{ast.unparse(node)} is not supported in a kernel", "Write it with loops, numbers and arrays.")

    def condition(self, node: ast.expr) -> Expr:
        """Evaluates an expression of which only the truth value is needed."""
        if isinstance(node, ast.BoolOp):
            tests = [lambda operand=operand: number(self.condition(operand)) for operand in node.values]
            return truth(self._short_circuit(isinstance(node.op, ast.And), tests))
        value = self.value(node)
        if self._is_array(value):
            value = only_element(self.builder, value)
        elif isinstance(value, View | tuple | Container) or (isinstance(value, Iteration) and value.reusable):
            value = FUNCTIONS[len](self.builder, value)
        return self.builder.decided(truth(value))

    def values(self, nodes: Sequence[ast.expr], earlier: Sequence[Value] = (), reads_only: bool = False) -> list[Value]:
        """Evaluates expressions from left to right, and returns their values after the `earlier` ones.

        If one of them calls a helper that writes to an array, the values before it are read before that call. With
        `reads_only`, the values are arguments of a function that only reads them.
        """
        values = list(earlier)
        body = self.builder.scope.body
        for node in nodes:
            mark = len(body)
            stores = len(self.builder.updated)
            if reads_only and isinstance(node, ast.GeneratorExp | ast.ListComp):
                value = self._comprehension(node, False)
            else:
                value = self.value(node.value if isinstance(node, ast.Starred) else node)
            if len(self.builder.updated) > stores:
                effects = body[mark:]
                del body[mark:]
                values = [snapshot(self.builder, "operand", item) for item in values]
                body += effects
            values += self.items(value) if isinstance(node, ast.Starred) else [value]
        return values

    def items(self, value: Value, count: int | None = None) -> tuple[Value, ...]:
        """Unpacks a tuple, or a range, a list or an array whose length is known or must be `count`."""
        is_sized = isinstance(value, GrowingList) or (isinstance(value, View) and value.shape)
        if is_sized or (isinstance(value, Iteration) and value.reusable):
            length = as_index(self.builder, FUNCTIONS[len](self.builder, value))
            if length.constant is None and count is not None:
                self.builder.check(equal(length, count), "range", f"this cannot be unpacked into {count} names")
            if (count := count if length.constant is None else length.constant) is not None:
                return tuple(self._item(value, n) for n in range(count))
        if value is None:
            raise Raises("cannot unpack None")
        if not isinstance(value, tuple):
            raise Refusal(f"cannot unpack {describe(value)}")
        return value

    def _binary(self, node: ast.expr, op: ast.operator, first: Value, second: Value) -> Value:
        builder = self.builder
        key = self.caller.path, node
        if isinstance(first, HashTable) or isinstance(second, HashTable):
            return containers.operation(self.caller, node, op, first, second)
        items, other = (first, second) if growing.is_any_list(builder, first) else (second, first)
        if not growing.is_any_list(builder, items) or self._is_array(other) or not isinstance(op, ast.Add | ast.Mult):
            return self.operate(op, first, second)
        if isinstance(op, ast.Add) and not growing.is_any_list(builder, other):
            raise Refusal("only a list can be added to a list", "For arithmetic on its items, use np.array.")
        if key in builder.findings.growing or any(isinstance(each, GrowingList) for each in (first, second)):
            if isinstance(op, ast.Add):
                return growing.new_list(builder, key, first, second)
            return containers.inlined(self.caller, node, list_methods.repeated, items, other)
        with growing.growing_if_refused(builder, key):
            if isinstance(op, ast.Add):
                return lists.joined(builder, key, first, second)
            return lists.repeated(builder, key, items, other)

    def _is_array(self, value: Value) -> bool:
        return isinstance(value, View) and not lists.is_list(self.builder, value)

    def operate(self, op: ast.AST, *operands: Value) -> Value:
        """Applies an operator to numbers, arrays or tuples."""
        if any(each is None for each in operands) and not isinstance(op, ast.Eq | ast.NotEq):
            raise Raises("an operand is None")
        if any(growing.is_any_list(self.builder, each) for each in operands):
            if not any(map(self._is_array, operands)):
                raise Refusal("this operator is not supported for a list", "Convert the list with np.array.")
            operands = lists.as_operand(self.builder, operands)
        if isinstance(op, ast.MatMult):
            return FUNCTIONS[np.matmul](self.builder, *operands)
        if type(op) not in OPERATOR_NAMES:
            raise Refusal("this operator is not supported in a kernel", "Write it as loops.")
        if isinstance(op, ast.Add) and all(isinstance(operand, tuple) for operand in operands):
            return operands[0] + operands[1]
        if isinstance(op, ast.Mult) and (items := next((each for each in operands if type(each) is tuple), None)):
            other = operands[operands[0] is items]
            if not isinstance(other, View):
                return fold_call(items.__mul__, fixed_index(self.builder, other, "a count").constant)
        if any(isinstance(operand, View) for operand in operands):
            return operator(self.builder, OPERATOR_NAMES[type(op)], *operands)
        numbers = (bounded(self.builder, operand) for operand in operands)
        return operate(self.builder, OPERATOR_NAMES[type(op)], *numbers)

    def _thunk(self, node: ast.expr) -> Thunk:
        return lambda: self.value(node)

    def _side(self, node: ast.expr) -> Thunk:
        return lambda: resolved(self.builder, self._made(node), ())

    def _attribute(self, owner: Value, name: str, label: str) -> Value:
        if owner is None:
            raise Raises(f"None has no attribute {name}", "AttributeError")
        if growing.is_any_list(self.builder, owner) or isinstance(owner, HashTable):
            return containers.method(self.caller, owner, name)
        if isinstance(owner, RandomGenerator):
            return method_of(owner, name)
        if isinstance(owner, View) and name in INLINED_METHODS:
            return Method(owner, name)
        if is_number(owner) and name in ("real", "imag", "conjugate"):
            return library.attribute(self.builder, owner, name)
        if is_mixed(owner):
            owner = as_one_type(owner, label.rpartition(".")[0])
        if isinstance(owner, View | np.ufunc) or (isinstance(owner, Scalar) and not owner.python):
            return library.attribute(self.builder, owner, name)
        if is_named(owner) and name in owner._fields:
            return getattr(owner, name)
        if not is_known(owner) or not hasattr(owner, name):
            raise Refusal(f"{describe(owner)} has no attribute {name} that a kernel can use")
        if isinstance(owner, np.dtype | np.generic | np.finfo | np.iinfo | tuple | str | slice):
            return getattr(owner, name)
        return self.caller.parameters.capture(Place(owner, name), label)

    def _subscript(self, node: ast.expr, owner: Value, key: Value) -> Value:
        owner, key = containers.entry(self.caller, node, owner, key)
        if isinstance(owner, growing.StoredList) and isinstance(key, slice):
            return growing.new_list(self.builder, (self.caller.path, node), owner.sliced(key))
        if not self.builder.list_type(owner):
            return self._item(owner, key)
        part = lists.part(self.builder, owner, key)
        return containers.listed(self.caller, node, part) if isinstance(key, slice) else part

    def _item(self, owner: Value, key: Value) -> Value:
        if isinstance(owner, growing.StoredList):
            return owner.item(as_integer(self.builder, key))
        if isinstance(owner, View):
            return subscript(self.builder, owner, key)
        if isinstance(owner, Iteration) and owner.reusable:
            return range_part(self.builder, owner, key)
        if owner is np.mgrid or owner is np.ogrid:
            return FUNCTIONS[owner](self.builder, key)
        if isinstance(owner, type) and issubclass(owner, np.generic):  # Numba's name for a type of arrays
            return np.ndarray
        if owner is None:
            raise Raises("cannot index None")
        if not isinstance(owner, tuple):
            raise Refusal(f"cannot index {describe(owner)}")
        if isinstance(key, slice):
            items = fold_call(owner.__getitem__, key)
            return ListLiteral(items) if isinstance(owner, ListLiteral) else items
        key = as_integer(self.builder, key)
        position = as_index(self.builder, key)
        if position.constant is not None:
            if not -len(owner) <= position.offset < len(owner):
                raise Raises(f"index {position.offset} is out of range for {len(owner)} items", "index")
            return owner[position.offset]
        if not all(map(is_number, parts_of(owner))):
            place = checked_index(Term(position), index(len(owner)), "an index is out of range for a tuple")
            kept = place if not has_data(place) else self.builder.keep("position", place)
            tests = [
                equal(kept, n) if isinstance(kept, Index) else Op("eq", (kept, index(n))) for n in range(len(owner))
            ]
            return first_of(tests, owner)
        if owner and all(isinstance(row, tuple) and len(row) == len(owner[0]) for row in owner):
            return like(owner[0], (self._item(column, key) for column in zip(*owner, strict=True)))
        return lists.item_at(self.builder, owner or [None], key)

    def _comprehension(self, node: ast.GeneratorExp | ast.ListComp, as_list: bool) -> Value:
        """Evaluates a comprehension. Without `as_list`, it is an argument of a function that only reads it."""
        site = self.caller.path, node
        if len(node.generators) > 1 or node.generators[0].ifs or site in self.builder.findings.growing:
            return self.caller.reduce_generator(node, list, node, {})
        with growing.growing_if_refused(self.builder, site, in_loop=True):
            return self._fixed_comprehension(node, as_list)

    def _fixed_comprehension(self, node: ast.GeneratorExp | ast.ListComp, as_list: bool) -> Value:
        caller = self.caller
        clause = node.generators[0]

        def item(value: Value, number: int | None = None) -> Value:
            result = caller.item(clause.target, value, (node, number), self._thunk(node.elt))
            is_row = as_list and number is None and lists.is_list(self.builder, result)
            if is_row and not is_fresh(node.elt, len(lists.shape_of(result))):
                raise Refusal("the rows of this list would be shared", "Make each anew, as in [0] * n.")
            return result

        if isinstance(over := containers.iterable(caller, clause, self.value(clause.iter)), tuple):
            return ListLiteral(item(value, n) for n, value in enumerate(snapshot(self.builder, "item", over)))
        return comprehension_loop(self.builder, (caller.path, node), iteration(self.builder, over), item, as_list)

    def _comparisons(self, node: ast.Compare) -> Value:
        match node:
            case ast.Compare(left, [ast.In() | ast.NotIn() as op], [ast.Set(items)]):
                return self._compare(op, *self.values([left, ast.Tuple(items)]))
        operands = self.values([node.left, node.comparators[0]])

        def link(n: int) -> Value:
            if n:
                operands[n:] = self.values([node.comparators[n]], operands[n : n + 1])
            op, pair = node.ops[n], operands[n : n + 2]
            if isinstance(op, ast.In | ast.NotIn) and isinstance(pair[1], View | Iteration | Container):
                found = containers.membership(self.caller, node, *pair)
                return found if isinstance(op, ast.In) else logical_not(found)
            are_lists = all(growing.is_any_list(self.builder, each) for each in pair)
            has_table = any(isinstance(each, HashTable) for each in pair) and not isinstance(op, ast.Is | ast.IsNot)
            if has_table or (are_lists and not all(isinstance(each, tuple) for each in pair)):
                return containers.operation(self.caller, node, op, *pair)
            return self._compare(op, *pair)

        return self._short_circuit(True, [partial(link, n) for n in range(len(node.ops))])

    def _compare(self, op: ast.cmpop, left: Value, right: Value) -> Value:
        match op:
            case ast.Is() | ast.IsNot() if left is None or right is None:
                return (left is right) == isinstance(op, ast.Is)
            case ast.Is() | ast.IsNot():
                same = is_identical(self.builder, left, right)
                return same if isinstance(op, ast.Is) else logical_not(same)
            case ast.In() | ast.NotIn() if isinstance(right, str):
                return fold_call(right.__contains__, left) == isinstance(op, ast.In)
            case ast.Eq() | ast.NotEq() if _are_unlike(left, right) or _are_unlike(right, left):
                return isinstance(op, ast.NotEq)
            case ast.Lt() | ast.LtE() | ast.Gt() | ast.GtE() if isinstance(left, tuple) and isinstance(right, tuple):
                if not (left and right):
                    return self._compare(op, len(left), len(right))
                sides = partial(self._compare, op, left[1:], right[1:]), partial(self._compare, op, left[0], right[0])
                return self._conditional(truth(self._compare(ast.Eq(), left[0], right[0])), *sides)
            case ast.In() | ast.NotIn() if isinstance(right, tuple):
                found = number(disjunction(truth(self._compare(ast.Eq(), left, item)) for item in right))
                return found if isinstance(op, ast.In) else logical_not(found)
            case ast.Eq() | ast.NotEq() if isinstance(left, tuple) and isinstance(right, tuple):
                if isinstance(left, ListLiteral) != isinstance(right, ListLiteral):
                    return isinstance(op, ast.NotEq)
                pairs = (truth(self._compare(ast.Eq(), a, b)) for a, b in zip(left, right, strict=True))
                same = len(left) == len(right) and number(conjunction(pairs))
                return same if isinstance(op, ast.Eq) else logical_not(same)
        return self.operate(op, left, right)

    def _short_circuit(self, is_and: bool, operands: Sequence[Thunk]) -> Value:
        """Evaluates `and` or `or`, each operand only if those before it have not decided the result."""
        first = operands[0]()
        if len(operands) == 1:
            return first
        sides = [lambda: self._short_circuit(is_and, operands[1:]), lambda: first]
        return self._conditional(self.builder.decided(truth(first)), *(sides if is_and else sides[::-1]))

    def _conditional(self, condition: Expr, then: Thunk, otherwise: Thunk) -> Value:
        """Evaluates a conditional expression. At run time, only the side that the condition picks is computed."""
        if isinstance(condition, Const):
            return then() if condition.value else otherwise()
        builder = self.builder
        builder.tests.append(condition)
        sides: list[tuple[Value, OpenBody]] = []
        for given, thunk in (condition, then), (negation(condition), otherwise):
            with builder.nested(builder.context.given(given)) as scope:
                try:
                    sides.append((thunk(), scope))
                except Raises as error:
                    builder.fail(error)
                    sides.append((error, scope))
        (first, _), (second, _) = sides
        if not any(scope.body for _, scope in sides) and _are_alike(first, second):
            return self._select(condition, first, second)
        if not (is_number(first) and is_number(second)):
            taken = lasting(builder, condition)
            if any(scope.body for _, scope in sides):
                builder.emit(If(condition, *(tuple(scope.body) for _, scope in sides)))
            if isinstance(first, Raises) and isinstance(second, Raises):
                raise second
            if isinstance(first, Raises) or isinstance(second, Raises):
                return second if isinstance(first, Raises) else first
            self.caller.parameters.specialize([condition])
            return Choice(taken, first, second)
        storage = storage_for(builder, [first, second])
        result = Load(builder.allocate("chosen", storage.dtype), ())
        stored = Scalar(result, storage.python)
        taken = lasting(builder, condition)
        outcomes = []
        for given, (value, scope) in zip((taken, negation(taken)), sides, strict=True):
            with builder.nested(builder.context) as ending:
                builder.store(result, to_storage(builder, value, storage.dtype))
                outcomes.append(Outcome(given, snapshot_cases(builder, value, stored)))
            scope.body += ending.body
            for part in find(Store, *ending.body[1:]):  # later code may read those of both sides
                builder.emit(Store(part.buffer, (), const(0, part.buffer.dtype)))
        builder.emit(If(condition, *(tuple(scope.body) for _, scope in sides)))
        return one_of(builder, stored, outcomes)

    def _select(self, condition: Expr, first: Value, second: Value) -> Value:
        if isinstance(first, tuple) and isinstance(second, tuple) and len(first) == len(second):
            return like(first, (self._select(condition, a, b) for a, b in zip(first, second, strict=True)))
        if not is_number(first):
            return first
        then, otherwise = scalar(first), scalar(second)
        if then.dtype == otherwise.dtype == BOOL and condition in (then.expr, otherwise.expr):
            join = conjunction if otherwise.expr == condition else disjunction
            other = then if otherwise.expr == condition else otherwise
            stored = Scalar(join([condition, other.expr]), then.python and otherwise.python)
            return one_of(self.builder, stored, [Outcome(condition, first), Outcome(negation(condition), second)])
        return conditional_value(self.builder, condition, first, second)

    def _call(self, node: ast.Call) -> Value:
        caller, builder = self.caller, self.builder
        function = self.value(node.func)
        if counts_threads(function):
            return caller.parameters.capture(Place(THREAD_COUNT, "value"), "Numba's number of threads")
        is_fold = any(function is own for own in FOLDS) and len(node.args) == 1 and not node.keywords
        if is_fold and isinstance(terms := node.args[0], ast.GeneratorExp | ast.ListComp):
            return caller.reduce_generator(node, function, terms, {})
        handler = library.handler_of(function)
        helper = library.helper_of(function)
        collects = any(function is kind for kind in (list, tuple, set, dict))
        if not (handler or helper or is_fold or collects or isinstance(function, Closure)):
            raise Refusal(f"cannot compile a call of {ast.unparse(node.func)}", library.advice_on(function))
        names = [keyword.arg or "**" for keyword in node.keywords]
        reads_only = bool(handler)
        if (
            collects
            or function is sorted
            or function is np.fromiter
            or (isinstance(function, Closure) and function.name in ("extend", "update"))
        ):
            self._as_lists.update(node.args[:1])
        function, *values = self.values([*node.args, *(each.value for each in node.keywords)], [function], reads_only)
        handler = library.handler_of(function)
        args = values[: len(values) - len(names)]
        keywords = dict(zip(names, values[len(args) :], strict=True))
        check_complex_call(function, values)
        if is_fold and not (function is sum and self._is_array(args[0])):
            return caller.reduce_generator(node, function, _each_item(node), {_ITEMS: args[0]})
        if collects and keywords:
            raise Refusal(f"{function.__name__} takes no keywords in a kernel", "For named values, use a named tuple.")
        if function is set or function is dict:
            return containers.table_of(caller, node, function, *args)
        if any(function is own for own in (enumerate, zip, reversed)):
            args = [containers.iterable(caller, node, each) for each in args]
        elif args and isinstance(args[0], HashTable) and any(function is own for own in (sorted, max, min, sum)):
            args[0] = containers.listed(caller, node, args[0])
        if function is tuple:
            return tuple(self.items(*args))
        if function is list:
            return containers.listed(self.caller, node, *args)
        if args and isinstance(args[0], GrowingList):
            is_conversion = function is np.array or function is np.asarray
            if is_conversion and len(values) == 1:
                builder.from_lists.add((array := in_memory(builder, args[0].as_array())).buffer.name)
                return array
            if is_conversion and (dtype := args[1] if args[1:] else keywords.get("dtype")):
                args[0] = args[0].as_array(element_type(dtype))
            own = (ours for theirs, ours in list_methods.OF_GROWING_LISTS.items() if theirs is function)
            helper = cast(FunctionType | None, next(own, helper))
        in_turn = next((ours for theirs, ours in ITEM_BY_ITEM.items() if theirs is function), None)
        if in_turn and args and lists.has_several_types(builder, args[0]):
            helper = cast(FunctionType, in_turn)
        if isinstance(function, Closure):
            return function.run(caller, node, args, keywords)
        if helper and is_numbas(function, "DUFunc"):
            operands = lists.as_operand(builder, (*args, *keywords.values()))
            return call_vectorized(builder, function, operands, lambda each: caller.call(node, helper, each, {}))
        if helper:
            args = [function.owner, *args] if isinstance(function, Method) else args
            return caller.call(node, helper, args, keywords, signatures_of(function))
        assert handler
        is_numpys = getattr(function, "__module__", None) not in ("builtins", "itertools")
        if is_numpys and not hasattr(function, "_fields") and not hasattr(function, "takes_lists"):
            args = lists.as_operand(builder, tuple(args))
            keywords = {name: lists.as_operand(builder, value) for name, value in keywords.items()}
        if isinstance(result := library.call(builder, handler, args, keywords), partial):
            return caller.call(node, cast(FunctionType, result.func), result.args, result.keywords)
        return result


def _are_unlike(first: Value, second: Value) -> bool:
    """Tells whether a number meets None or a string, which it never equals."""
    return isinstance(first, Scalar) and isinstance(second, str | None)


def _are_alike(first: Value, second: Value) -> bool:
    """Tells whether two values differ only in their numbers."""
    if isinstance(first, tuple) and type(first) is type(second) and len(first) == len(second):
        return all(map(_are_alike, first, second))
    return (is_number(first) and is_number(second)) or same_value(first, second)


_ITEMS = "items'"


def _each_item(place: ast.AST) -> Comprehension:
    clause = ast.comprehension(ast.Name("item", ast.Store()), ast.Name(_ITEMS, ast.Load()), [], 0)
    return ast.copy_location(ast.GeneratorExp(ast.Name("item", ast.Load()), [clause]), place)


def is_fresh(node: ast.expr, depth: int) -> bool:
    """Tells whether an expression makes a list that nothing else refers to, down to `depth` levels of nesting."""
    match node:
        case _ if not depth:
            return True
        case ast.List(items):
            return all(is_fresh(item, depth - 1) for item in items)
        case ast.ListComp(item):
            return is_fresh(item, depth - 1)
        case ast.Subscript(_, ast.Slice()) | ast.BinOp() | ast.Call(ast.Name("list") | ast.Attribute(_, "copy")):
            return depth == 1
    return False
