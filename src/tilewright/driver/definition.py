"""Holds a jitted function as the user has defined it, and chooses its translation for a call."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any

from tilewright.auto.options import DEFAULTS, Options
from tilewright.driver.machine import HOST, Machine
from tilewright.driver.sizes import Dimension, agree, dimensions, index_checks, is_allocatable, is_reliable, same_sides
from tilewright.errors import Error
from tilewright.frontend.python.signatures import Signature
from tilewright.frontend.translate import Translation, translate
from tilewright.ir.arguments import Array
from tilewright.ir.conditions import holds_at
from tilewright.ir.expr import FALSE, conjunction
from tilewright.ir.float_mode import DEFAULT_MODE, FloatMode
from tilewright.runtime.tuples import numbers_in


@dataclass(frozen=True)
class Definition:
    """Holds a function with all the options that the user has given it."""

    function: Callable[..., Any]
    dynamic: bool = False
    mode: FloatMode = DEFAULT_MODE
    options: Options = DEFAULTS
    machine: Machine = HOST
    frozen: dict[str, Array] = field(default_factory=dict)
    signatures: tuple[Signature, ...] = ()
    """The types that the decorator declares, in Numba's notation."""

    @property
    def name(self) -> str:
        """Returns the name of the function."""
        return self.function.__name__

    @property
    def signature(self) -> inspect.Signature:
        """Returns the parameters that callers pass, which leave out the frozen ones."""
        whole = inspect.signature(self.function, follow_wrapped=False)
        return whole.replace(parameters=[p for p in whole.parameters.values() if p.name not in self.frozen])

    def translate(self, arguments: Mapping[str, Any]) -> Translation:
        """Translates for these sizes, or with `dynamic` for all. The sizes of frozen arrays are always known."""
        return self._translate(arguments, frozenset(dimensions(arguments) if self.dynamic else ()))

    def translate_call(self, arguments: Mapping[str, Any], wanted: frozenset[Dimension], runs: bool) -> Translation:
        """Returns the most general translation that does with these arguments what one for known sizes does.

        It leaves the `wanted` dimensions open if it can. Unless the call `runs`, dynamic sizes are only hints. If it
        does, it speculates on them rather than check indices that known sizes would prove.
        """
        try:
            known = self._translate(arguments, frozenset())
        except Error:
            if self.dynamic:  # known sizes can be refused for code that the call never reaches
                with suppress(Error):
                    general = self.translate(arguments)
                    can_run = holds_at(general.requirement, general.program.hints) and is_allocatable(general.program)
                    if can_run or not runs:
                        return replace(general, assumption=FALSE)
            raise
        chosen = known
        for symbolic, speculates in self._attempts(arguments, wanted):
            with suppress(Error):  # some code works only for known sizes
                opened = self._translate(arguments, symbolic, speculates)
                is_alike = opened.result_form == known.result_form and agree(opened.program, known.program)
                if is_alike and holds_at(opened.condition, opened.program.hints):
                    if is_reliable(opened.program, known.program):
                        assumption = conjunction([opened.assumption, same_sides(opened.program)])
                        chosen = replace(opened, assumption=assumption)
                        if speculates or not runs or index_checks(opened.program) <= index_checks(known.program):
                            break
                    elif not runs and not speculates:  # the kernel for all sizes is handed out, but takes no calls
                        return replace(opened, assumption=FALSE)
        return chosen

    def _attempts(
        self, arguments: Mapping[str, Any], wanted: frozenset[Dimension]
    ) -> Iterator[tuple[frozenset[Dimension], bool]]:
        """Yields the dimensions to leave open, and whether to speculate on them, the most general way first."""
        sizes = dimensions(arguments)
        own = frozenset(sizes) if self.dynamic else wanted.intersection(sizes)
        long = frozenset(dimension for dimension in own if abs(sizes[dimension]) > 1)
        numbers = wanted.difference(sizes)
        integers = {(name, at) for name, value in arguments.items() for at, n in numbers_in(value) if type(n) is int}
        for items in dict.fromkeys((numbers, numbers - integers, frozenset())):
            if self.dynamic and items.isdisjoint(integers):
                yield own | items, False
            for symbolic in dict.fromkeys((own | items, long | items)):
                if symbolic:
                    yield symbolic, True

    def _translate(
        self, arguments: Mapping[str, Any], symbolic: frozenset[Dimension], speculates: bool = False
    ) -> Translation:
        whole = inspect.signature(self.function, follow_wrapped=False)
        given = {**arguments, **self.frozen}
        call = inspect.BoundArguments(whole, {name: given[name] for name in whole.parameters})
        device = None if self.machine.is_cpu else self.machine.resolve(())
        translation = translate(
            self.function,
            call.args,
            call.kwargs,
            dynamic=symbolic,
            strict=self.mode.strict,
            speculates=speculates,
            target=device,
            signatures=self.signatures,
        )
        return replace(translation, program=self.mode.applied_to(translation.program))
