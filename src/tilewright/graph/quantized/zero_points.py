"""Takes the zero points out of a sum of bytes, or of their products.

    sum((a - y) * (b - z)) = sum(a * b) - z * sum(a) - y * sum(b - z)

The parts may wrap around in int32, since the whole does not.
"""

from collections.abc import Sequence

from tilewright.arrays.reduce import reduce_elements
from tilewright.arrays.terms import Term, number, where
from tilewright.graph.quantized.forms import Dequantized, Forms
from tilewright.ir.bounds import simplify
from tilewright.ir.dtypes import INT32, DType
from tilewright.ir.expr import Load, Select
from tilewright.ir.index import ONE, ZERO, Expr, Index, product
from tilewright.ir.node import find
from tilewright.ir.substitute import replace_expr, substitute


def expanded(forms: Forms, factors: Sequence[Dequantized]) -> tuple[Term, Term]:
    """Returns the sum without its scales, as the sum of the raw bytes with its corrections, and a fixed offset."""
    raws = [Term(factor.raw).astype(INT32) for factor in factors]
    zeros = [Term(factor.zero).astype(INT32) for factor in factors]
    count = number(product(forms.owner.depths), INT32)
    if len(factors) == 1:
        return _less(forms, _summed(forms, raws[0]), [zeros[0] * count])
    parts = [zeros[1] * _row_sums(forms, factors[0].raw)] if factors[1].has_zero else []
    if factors[0].has_zero:
        sums = _summed(forms, raws[1])
        parts.append(zeros[0] * forms.folded(sums - zeros[1] * count if factors[1].has_zero else sums))
    return _less(forms, _summed(forms, raws[0] * raws[1]), parts)


def half_expanded(forms: Forms, factors: Sequence[Dequantized], dtype: DType) -> tuple[Term, Term]:
    """Does the same with products in a given type, and leaves the second factor its zero point."""
    first, second = factors
    total = _summed(forms, Term(first.raw).astype(dtype) * second.centered.astype(dtype))
    parts = [Term(first.zero).astype(INT32) * _summed(forms, second.centered)] if first.has_zero else []
    return _less(forms, total, parts)


def _summed(forms: Forms, term: Term, done: str = "") -> Term:
    """Adds up a term over the owner's steps, but for one that is `done`. Results with equal sums share them."""
    owner, formula = forms.owner, term.expr
    shape, at = list(forms.shape_of(term)), list(owner.own)
    quotients = (atom.indices for value in find(Index, formula) for atom in value.compounds if atom.form == "//")
    for variable, size in dict.fromkeys(quotients):
        if variable in at and (name := variable.name) and not size.terms and shape[at.index(variable)] % size == ZERO:
            axis = at.index(variable)
            if simplify(substitute(formula, {name: variable // size * size}), owner.ranges) == formula:
                formula = substitute(formula, {name: variable * size})
                shape[axis], at[axis] = shape[axis] // size, variable // size
    depths = tuple(ONE if f"k{n}" == done else extent for n, extent in enumerate(owner.depths))
    return forms.graph.reduce(tuple(shape), formula, "add", depths, ()).broadcast(at)


def _row_sums(forms: Forms, raw: Expr) -> Term:
    """Adds up one factor. A window is added up along its channels first, since its taps share those sums."""
    graph, steps = forms.graph, forms.owner.steps
    load = raw.then if isinstance(raw, Select) and not raw.otherwise.variables else raw
    if isinstance(load, Load) and len(steps) > 1 and not (source := graph.values[load.buffer.name]).is_constant:
        for axis, step in enumerate(load.indices):
            others = (*load.indices[:axis], ZERO, *load.indices[axis + 1 :])
            rest = replace_expr(raw, load, Load(load.buffer, others))
            if steps.get(step.name or "") == source.shape[axis] and step.name not in rest.variables:
                sums = reduce_elements(source.shape, "add", [axis], lambda at: source[at].astype(INT32))[others]
                if isinstance(raw, Select):
                    filling = Term(raw.otherwise).astype(INT32) * source.shape[axis]
                    sums = where(Term(raw.condition), sums, forms.folded(filling))
                return _summed(forms, sums, str(step.name))
    return _summed(forms, Term(raw).astype(INT32))


def _less(forms: Forms, total: Term, parts: Sequence[Term]) -> tuple[Term, Term]:
    """Subtracts from a sum the parts that a run computes. Returns that, and what the fixed parts add to it."""
    offset = number(0, INT32)
    for part in parts:
        if forms.is_fixed(part.expr):
            offset -= part
        else:
            total = total.astype(INT32) - part
    return total, offset
