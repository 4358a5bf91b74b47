"""Regroups C into translation units: a large module into several for several cores, and small modules into one."""

import re
from collections.abc import Sequence

from tilewright.codegen.c.module import Module

_MIN_CHARACTERS = 20_000
"""A smaller unit saves less time than another run of the compiler costs."""

_FUNCTION = re.compile(
    r"^static __attribute__\(\(noinline\)\) (?P<heading>[^\n]*\)) \{\n.*?^\}\n", re.MULTILINE | re.DOTALL
)
_SHARED = '__attribute__((noinline, visibility("hidden")))'


def symbol_prefix(position: int) -> str:
    """Returns what the names of one module start with, once it is merged with others."""
    return f"tw{position}_" if position else "tw_"


def merged(modules: Sequence[Module]) -> Module | None:
    """Joins several modules for one run of the compiler, whose fixed cost is a quarter of a layer's, if they agree."""
    first = min(modules, key=lambda module: "-O3" in module.flags)
    commands = {(frozenset(module.flags) - {"-O2", "-O3"}, module.link) for module in modules}
    if len(modules) < 2 or len(commands) > 1 or not all(module.can_regroup for module in modules):
        return None
    sources = (re.sub(r"\btw_", symbol_prefix(position), module.source) for position, module in enumerate(modules))
    return Module("\n".join(sources), first.flags, (), first.link)


def translation_units(module: Module, most: int) -> list[str]:
    """Returns at most `most` sources that link to the same library as the module's. The first has the entry points.

    Each function that is never inlined is defined in one unit and declared in the others. All else is static.
    """
    source = module.source
    functions = sorted(_FUNCTION.finditer(source), key=lambda function: -len(function[0]))
    sizes = [len(function[0]) for function in functions]
    count = min(most, len(functions), 1 + sum(sizes[1:]) // _MIN_CHARACTERS, sum(sizes) // _MIN_CHARACTERS)
    if count < 2 or not module.can_regroup:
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
