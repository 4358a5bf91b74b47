"""The cheap answers about dependences against the solver's, and the solver's against enumeration."""

import itertools

import pytest

import tilewright as tw
from tilewright.analysis.counting import instance_count
from tilewright.analysis.dependences import Pair, carried_dependence, pairs
from tilewright.ir.accesses import accesses, program_context
from tilewright.ir.expr import TRUE, conjunction, equal, negation
from tilewright.ir.index import evaluate, index
from tilewright.ir.stmt import read_by
from tilewright.ir.substitute import substitute

from generators import StepDrawer, random_program


def scheduled_accesses(seed, tries):
    _, function, args = random_program(seed, opaque=False)
    drawer = StepDrawer(tw.Schedule(tw.program(function, *args)), seed)
    for _ in range(tries if drawer.s.blocks() else 0):
        try:
            drawer.take()
        except tw.ScheduleError:
            continue
    return accesses(drawer.s.program.body, program_context(drawer.s.program))


@pytest.mark.parametrize("seed", range(40))
def test_variables_that_agree_by_their_subscripts_agree_for_the_solver(seed, monkeypatch):
    claims = [(pair, pair.shared) for pair in pairs(scheduled_accesses(seed, 12), 0)]
    monkeypatch.setattr("tilewright.analysis.dependences._shared_variables", lambda *given: frozenset(given[-1]))
    for pair, shared in claims:
        exact = Pair(pair.first, pair.second, 0)
        unknown = {axis.name for axis in pair.first.context.axes if read_by(axis)}  # to the solver, but not to bounds
        for name in shared - exact.shared - unknown:
            assert exact.conflict(negation(equal(index(name), exact.primed(index(name))))) is None


def instances(access):
    context = access.context
    for values in itertools.product(*(range(axis.start.offset, axis.stop.offset) for axis in context.axes)):
        point = dict(zip(context.names, values, strict=True))
        if substitute(conjunction(context.conditions), {name: index(value) for name, value in point.items()}) == TRUE:
            yield point


@pytest.mark.parametrize("seed", range(40))
def test_carried_dependences_and_counts_match_enumeration(seed):
    found = scheduled_accesses(seed, 0)
    for name in {access.context.names[0] for access in found}:
        inside, touches = [access for access in found if access.context.names[0] == name], {}
        for access in (access for access in inside if not access.private_axes):
            points = list(instances(access))
            assert instance_count(access.context, {}) == len(points)
            for point in points:
                element = access.buffer.name, *(evaluate(value, point) for value in access.indices)
                touches.setdefault(element, set()).add((point[name], access.write))
        clash = any(
            a != b and (v or w) for uses in touches.values() for (a, v), (b, w) in itertools.combinations(uses, 2)
        )
        assert bool(carried_dependence(inside, 0, [name])) == clash
