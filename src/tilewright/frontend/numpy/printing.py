"""The built-in `print`, as a call out of the kernel."""

from collections.abc import Iterator

from tilewright.frontend.numpy.calls import emit_call, ordering_variable
from tilewright.frontend.python.builder import Builder
from tilewright.frontend.python.conversions import fold_call
from tilewright.frontend.python.registry import handles
from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import (
    Field,
    ListLiteral,
    Template,
    Value,
    View,
    describe,
    is_known,
    is_number,
    type_of,
)
from tilewright.ir.callees import formatted


@handles(print)
def _print(builder: Builder, /, *values: Value, sep: Value = " ", end: Value = "\n", flush: Value = False) -> None:
    if not (isinstance(sep, str) and isinstance(end, str)):
        raise Refusal("the sep and the end of print must be strings")
    texts, fields = [""], []
    for part in *_joined(builder, values, sep, "!s"), end:
        if isinstance(part, str):
            texts[-1] += part
        else:
            fields.append(part)
            texts.append("")
    types = tuple(type_of(each.value).dtype.name if _is_numpy_scalar(each.value) else "" for each in fields)
    options = {"texts": tuple(texts), "forms": tuple(each.form for each in fields), "types": types}
    order = View("the output", (), ordering_variable(builder), is_stored=True)
    emit_call(builder, "print", [("update", order, ""), *(("read", each.value, "") for each in fields)], options)


def _is_numpy_scalar(value: Value) -> bool:
    return is_number(value) and not type_of(value).python


def _joined(builder: Builder, values: tuple[Value, ...], separator: str, form: str) -> Iterator[str | Field]:
    for n, value in enumerate(values):
        yield separator if n else ""
        yield from _parts(builder, Field(value, form))


def _parts(builder: Builder, field: Field) -> Iterator[str | Field]:
    """Yields the texts, the numbers and the arrays that make up a printed value."""
    value = field.value
    if isinstance(value, Template):
        for part in value.parts:
            yield from [part] if isinstance(part, str) else _parts(builder, part)
    elif is_known(value) and not isinstance(value, ListLiteral):
        yield fold_call(formatted, value, field.form)
    elif type(value) in (tuple, ListLiteral):
        start, stop = "[]" if isinstance(value, ListLiteral) else ("(", ",)" if len(value) == 1 else ")")
        yield from (start, *_joined(builder, value, ", ", "!r"), stop)
    elif is_number(value) or (isinstance(value, View) and not builder.list_type(value)):
        yield field
    else:
        raise Refusal(f"cannot print {describe(value)}", "Print numbers, arrays, strings and tuples of these.")
