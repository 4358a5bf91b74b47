"""Checks that a block's bindings and predicate reach each of its instances exactly once."""

from collections.abc import Mapping
from dataclasses import replace

from tilewright.analysis.dependences import determined_variables, differ, primes_of
from tilewright.analysis.proofs import counterexample
from tilewright.ir.expr import at_least, conjunction, equal, in_range, is_affine
from tilewright.ir.expr_printer import index_text
from tilewright.ir.index import Expr, Index, evaluate, has_data, index
from tilewright.ir.nests import own_iterators
from tilewright.ir.sites import Site
from tilewright.ir.stmt import Block, bounds_of, temporaries_of, written_by
from tilewright.ir.substitute import substitute
from tilewright.polyhedra.sets import solve, uncovered


def instance_problem(site: Site[Block], complete: bool = False) -> str | None:
    """Describes an instance that a block runs out of range, twice or never, at the hinted sizes.

    A block may repeat an instance for each private copy of what it writes. One that writes only temporaries
    may skip instances that no one needs. With `complete` it may not, and the answer holds for all sizes.
    """
    block = site.node
    own = [(it.name, it.start, it.stop, it.binding) for it in block.iterators]
    if not block.predicate and own == [(it.name, it.start, it.stop, it.binding) for it in own_iterators(site.axes)]:
        return None
    sizes = {} if complete else site.program.hinted
    return _stray(site, sizes) or _repeated(site, sizes) or _missing(site, sizes, complete)


def _values(block: Block, point: Mapping[str, int], sizes: Mapping[str, Index]) -> str:
    bindings = {name: substitute(binding, sizes) for name, binding in block.bindings.items()}
    return ", ".join(
        f"{name}={index_text(own) if has_data(own) else evaluate(own, dict.fromkeys(own.variables, 0) | dict(point))}"
        for name, own in bindings.items()
    )


def _running(site: Site[Block], sizes: Mapping[str, Index]) -> list[Expr]:
    return [substitute(condition, sizes) for condition in site.inside.constraints]


def _stray(site: Site[Block], sizes: Mapping[str, Index]) -> str | None:
    block = site.node
    context = site.context.given(*site.node.predicate)
    for iterator in block.iterators:
        start, stop = (substitute(bound, block.bindings) for bound in (iterator.start, iterator.stop))
        claim = conjunction(in_range(iterator.binding, start, stop))
        given = (*context.conditions, *context.requirements)
        if not is_affine(claim):
            claim = substitute(claim, sizes)
            given = tuple(substitute(c, sizes) for c in (*given, *context.constraints))
        if (point := counterexample(claim, context.ranges, given)) is not None:
            values = _values(block, point, {})
            return f"takes {iterator.name} out of its range, at {values}. Add a predicate with where=..."
    return None


def _copy_axes(site: Site[Block]) -> set[str]:
    """Returns the variables that tell apart the private copies of everything that the block writes."""
    context = site.context
    outside = written_by(site.node).difference(buffer.name for buffer in temporaries_of(site.node))
    depth = min((context.private_depth(name) or 0 for name in outside), default=len(context.axes))
    enclosing = [it.name for block in context.blocks for it in block.iterators]
    return {*context.names[:depth], *enclosing, *(name for name in context.names if name.endswith("'"))}


def _repeated(site: Site[Block], sizes: Mapping[str, Index]) -> str | None:
    block = site.node
    context = site.context
    if not block.iterators:
        return None
    bindings = [substitute(binding, sizes) for binding in block.bindings.values()]
    shared = determined_variables(bindings, context.ranges, _copy_axes(site), context.names)
    primes = primes_of(name for name in context.names if name not in shared)
    running = _running(site, sizes)
    same = [equal(binding, substitute(binding, primes)) for binding in bindings]
    different = differ(list(map(index, primes)), list(primes.values()))
    point = solve([different, *same, *running, *(substitute(condition, primes) for condition in running)])
    return None if point is None else f"runs the instance {_values(block, point, sizes)} more than once"


def _missing(site: Site[Block], sizes: Mapping[str, Index], complete: bool) -> str | None:
    block = site.node
    names = primes_of(block.bindings)
    needed = [substitute(substitute(c, names), sizes) for c in (*bounds_of(block.iterators), *block.domain)]
    needed += [at_least(index(size), 0) for size in site.context.sizes if size not in sizes]
    reached = [equal(names[name], substitute(binding, sizes)) for name, binding in block.bindings.items()]
    if not complete and written_by(block).isdisjoint(buffer.name for buffer in site.program.arguments):
        if all(iterator.kind != "reduce" for iterator in block.iterators):
            return None
        # Only a reduction that has begun has to be complete.
        begun = [c for c, it in zip(reached, block.iterators, strict=True) if it.kind != "reduce"]
        needed += [*begun, *_running(site, sizes)]
    shared = [*(f"{name}'" for name in names), *(size for size in site.context.sizes if size not in sizes)]
    if not all(map(is_affine, [*reached, *(substitute(c, sizes) for c in block.predicate)])):
        return "has bindings or a predicate that cannot be analyzed"
    # A branch around the block, or the domain of the block around it, decides whether its loops run at all.
    inside = replace(site.context, conditions=()).inside(block).constraints
    point = uncovered(needed, [[*reached, *(substitute(condition, sizes) for condition in inside)]], shared)
    if point is None:
        return None
    values = ", ".join(f"{name}={value}" for name, value in zip(names, point.values(), strict=False))
    return f"never runs the instance {values}. Widen the loops, or leave it out with tw.domain(...)"
