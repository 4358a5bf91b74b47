"""Checks the C templates of an accelerator's description, and fills in their placeholders."""

from collections.abc import Collection, Iterable, Mapping
from string import Template

from tilewright.errors import Error
from tilewright.ir.operators import OPERATORS

LEVELS = {"count": "step", "rows": "stride", "planes": "plane_stride"}
"""The placeholders for the extents of a box, from the innermost. Each has a word for the bytes between neighbours."""

SOURCES = ("a", "b", "c")
"""The placeholders for the operands of a vector operation."""

_ARITIES = {name: each.arity for name, each in OPERATORS.items()} | {"and": 2, "or": 2, "multiply_add": 2}
_ARITIES |= {"multiply_sub": 2, "select": 3, "cast": 1, "copy": 1}


def placeholders(template: str) -> list[str]:
    """Returns the names after the `$` signs of a template."""
    return Template(template).get_identifiers()


def filled(template: str, texts: Mapping[str, str]) -> str:
    """Replaces the placeholders of a template."""
    return Template(template).substitute(texts)


def check_template(what: str, template: object, required: Collection[str], optional: Iterable[str] = ()) -> None:
    """Refuses a template that lacks a placeholder or has an unknown one. An empty template is merely missing."""
    if not isinstance(template, str) or not Template(template).is_valid():
        problem = f"must be a string in which each $ starts a name, but it is {template!r}"
    elif unknown := [name for name in placeholders(template) if name not in (known := [*required, *optional])]:
        problem = f"has ${unknown[0]}. It can have: {' '.join(f'${name}' for name in known) or 'no placeholders'}"
    elif template and (lacking := [name for name in required if name not in placeholders(template)]):
        problem = f"needs ${lacking[0]}"
    else:
        return
    raise Error(f"cannot describe the accelerator: the template for {what} {problem}")


def check_box_template(what: str, template: object, operands: Collection[str], optional: Iterable[str] = ()) -> None:
    """Checks the template of a call that works on a box of each operand, or on one `value`."""
    has_bytes = isinstance(template, str) and "bytes" in placeholders(template)
    arrays = [name for name in operands if name != "value"]
    facts = [f"{name}_{word}" for name in arrays for word in (*LEVELS.values(), "memory", "type")]
    known = dict.fromkeys([*LEVELS, "bytes", "size", "type", *facts, *optional])
    required = [*operands, "bytes" if has_bytes else "count"]
    check_template(what, template, required, [name for name in known if name not in required])


def check_vector_template(name: str, template: object) -> None:
    """Checks the template of one of a vector unit's operations."""
    operation = operation_of(name)
    if name == "fill":
        operands, optional = ["value"], ["value_step"]
    elif name == operation and name in _ARITIES:
        operands, optional = [*SOURCES[: _ARITIES[name]]], []
    elif name == f"{operation}_scalar" and _ARITIES.get(operation) == 2 and not name.startswith("multiply_"):
        operands, optional = ["a", "value"], []
    elif name == f"reduce_{operation}" and _ARITIES.get(operation) == 2:
        operands, optional = [*SOURCES[: 2 if operation.startswith("multiply_") else 1]], []
    else:
        known = f"Those are fill, {', '.join(_ARITIES)}, and for one with two operands also as add_scalar or reduce_add"
        raise Error(f"cannot describe the accelerator: a vector unit has no operation {name!r}. {known}")
    check_box_template(f"the vector operation {name}", template, ["to", *operands], ["op", *optional])


def operation_of(name: str) -> str:
    """Returns `add` for the variants `add_scalar` and `reduce_add`."""
    return name.removesuffix("_scalar").removeprefix("reduce_")
