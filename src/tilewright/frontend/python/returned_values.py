"""Takes the value that a kernel returns apart, into the results of its program and the form that holds them."""

from collections.abc import Collection

from tilewright.frontend.python import growing
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.choices import resolved
from tilewright.frontend.python.results import result_of
from tilewright.frontend.python.tables import HashTable
from tilewright.frontend.python.values import Choice, ListLiteral, Value, is_known, is_number, number
from tilewright.ir.expr import negation
from tilewright.ir.index import Expr
from tilewright.ir.program import Result
from tilewright.ir.stmt import If
from tilewright.runtime.result_forms import Constant, Either, Group, ResultForm, Returned


def results_of(builder: Builder, value: Value) -> tuple[tuple[Result, ...], ResultForm | None]:
    """Returns the program's results, and their form unless that is nothing, one result or a flat tuple of them."""
    results: list[Result] = []

    def form_of(value: Value, facts: Collection[Expr]) -> ResultForm:
        value = resolved(builder, value, facts)
        if isinstance(value, tuple):
            kind = list if isinstance(value, ListLiteral) else type(value)
            return Group(kind, tuple(form_of(item, facts) for item in value))
        if isinstance(value, Choice):
            condition = form_of(number(value.condition), facts)
            forms, bodies = [], []
            for given, side in (value.condition, value.then), (negation(value.condition), value.otherwise):
                with builder.nested(builder.context.given(given), branch=True) as scope:
                    forms.append(form_of(side, [*facts, given]))
                bodies.append(tuple(scope.body))
            if any(bodies):
                builder.emit(If(value.condition, *bodies))
            return Either(condition, *forms)
        if isinstance(value, growing.StoredList):
            return value.returned(("returned", value.key), returned)
        if isinstance(value, HashTable):
            return value.returned(returned)
        if builder.list_type(value):
            return growing.returned_numbers(builder, value, returned)
        if is_known(value) and not is_number(value):
            return Constant(value)
        return returned(value)

    def returned(value: Value) -> ResultForm:
        results.append(result_of(builder, value))
        return Returned(len(results) - 1)

    form = form_of(value, ())
    is_flat = form in (Constant(None), Returned(0), Group(tuple, tuple(map(Returned, range(len(results))))))
    return tuple(results), None if is_flat else form
