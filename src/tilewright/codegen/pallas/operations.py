"""Spells types and operators in JAX. A TPU computes in 32 bits, so a narrower value is held in a wider type."""

from collections.abc import Sequence

from tilewright.codegen.pallas.layout import WORD, stored_type
from tilewright.ir.dtypes import BOOL, FLOAT32, INT32, DType, is_float
from tilewright.ir.operators import OPERATORS

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "bitand": "&", "bitor": "|", "bitxor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "gt": ">", "ge": ">=", "eq": "==", "ne": "!="}
_FORMS = {name: f"({{0}} {sign} {{1}})" for name, sign in _INFIX.items()} | {
    "neg": "(-{0})",
    "not": "(~{0})",
    "invert": "(~{0})",
    "max": "jnp.where({1} > {0}, {1}, {0})",
    "min": "jnp.where({1} < {0}, {1}, {0})",
    "wrap": "jnp.where({0} < 0, {0} + {1}, {0})",
    "erf": "lax.erf({0})",
    "reinterpret": "lax.bitcast_convert_type({0}, jnp.int32)",
    "erfc": "erfc({0})",
    "sigmoid": "lax.logistic({0})",
    "pow": "jnp.power({0}, {1})",
    "lshift": "jnp.left_shift({0}, {1})",
    "rshift": "jnp.right_shift({0}, {1})",
    "floordiv": "jnp.where({1} == 0, {0} / {1}, jnp.floor_divide({0}, {1}))",
}
_ON_INTEGERS = _FORMS | {
    "floordiv": "jnp.where({1} == 0, 0, jnp.floor_divide({0}, {1}))",
    "reinterpret": "lax.bitcast_convert_type({0}, jnp.float32)",
    "mod": "jnp.where({1} == 0, 0, {0} % {1})",
}
_ON_BOOLS = _FORMS | {"max": _FORMS["bitor"], "min": _FORMS["bitand"]}
_NARROWING = {
    "float16": "as_float16({0})",
    "bfloat16": "{0}.astype(jnp.bfloat16).astype(jnp.float32)",
    "int8": "({0} << 24 >> 24)",
    "int16": "({0} << 16 >> 16)",
    "uint8": "({0} & 0xFF)",
    "uint16": "({0} & 0xFFFF)",
}


def word_type(dtype: DType) -> DType:
    """Returns the 32-bit type that holds the values of a type."""
    if dtype.itemsize == WORD:
        return dtype
    return FLOAT32 if is_float(dtype) else INT32


def type_text(dtype: DType) -> str:
    """Spells a type."""
    return "jnp.bool_" if dtype == BOOL else f"jnp.{dtype.name}"


def converted(text: str, old: DType, new: DType) -> str:
    """Spells a conversion between two of JAX's types."""
    if old == new:
        return text
    return f"({text} != 0)" if new == BOOL else f"{text}.astype({type_text(new)})"


def held_type(dtype: DType) -> DType:
    """Returns the type in which a value is computed."""
    return BOOL if dtype == BOOL else word_type(stored_type(dtype))


def cast(text: str, old: DType, new: DType) -> str:
    """Spells a cast between two of the IR's types."""
    return _NARROWING.get(new.name, "{0}").format(converted(text, held_type(old), held_type(new)))


def selection(condition: str, then: str, otherwise: str, dtype: DType) -> str:
    """Spells a choice between two values. A TPU cannot choose between masks."""
    sides = (converted(text, held_type(dtype), word_type(dtype)) for text in (then, otherwise))
    return converted(f"jnp.where({condition}, {', '.join(sides)})", word_type(dtype), held_type(dtype))


def operation(name: str, dtype: DType, operands: Sequence[str]) -> str:
    """Spells an operator on operands of some type."""
    form = (_FORMS if is_float(dtype) else _ON_BOOLS if dtype == BOOL else _ON_INTEGERS).get(name)
    if not form:
        text = f"jnp.{name}({', '.join(operands)})"
    elif any(len(operand) > 80 and form.count(f"{{{n}}}") > 1 for n, operand in enumerate(operands)):
        text = f"(lambda a, b: {form.format('a', 'b')})({', '.join(operands)})"
    else:
        text = form.format(*operands)
    return text if OPERATORS[name].predicate else cast(text, dtype, dtype)
