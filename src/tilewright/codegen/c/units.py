"""Splits a large C module into translation units, which a compiler can work on at the same time."""

import re

from tilewright.codegen.c.module import Module

_MIN_CHARACTERS = 12_000
"""A smaller unit saves less time than another run of the compiler costs."""

_FUNCTION = re.compile(
    r"^static __attribute__\(\(noinline\)\) (?P<heading>[^\n]*\)) \{\n.*?^\}\n", re.MULTILINE | re.DOTALL
)
_SHARED = '__attribute__((noinline, visibility("hidden")))'


def translation_units(module: Module, most: int) -> list[str]:
    """Returns at most `most` sources that link to the same library as the module's. The first has the entry points.

    Each function that is never inlined is defined in one unit and declared in the others. All else is static.
    """
    source = module.source
    functions = sorted(_FUNCTION.finditer(source), key=lambda function: -len(function[0]))
    sizes = [len(function[0]) for function in functions]
    count = min(most, len(functions), 1 + sum(sizes[1:]) // _MIN_CHARACTERS, sum(sizes) // _MIN_CHARACTERS)
    if count < 2 or module.has_foreign_definitions:
        return [source]
    totals = [0] * count
    owners = {}
    for function, size in zip(functions, sizes, strict=True):
        owners[function.start()] = unit = totals.index(min(totals))
        totals[unit] += size

    def text(unit: int) -> str:
        def shared(function: re.Match[str]) -> str:
            if owners[function.start()] == unit:
                return _SHARED + function[0].removeprefix("static __attribute__((noinline))")
            return f"{_SHARED} {function['heading']};\n"

        end = max(function.end() for function in functions if owners[function.start()] == unit)
        return _FUNCTION.sub(shared, source[:end] if unit else source)

    return list(map(text, range(count)))
