"""Prints the setups of intrinsics, with the state by which a function knows which one is in place."""

from collections.abc import Sequence

from tilewright.codegen.c.writer import Writer
from tilewright.ir.dtypes import is_float
from tilewright.ir.intrinsic import VALUE
from tilewright.lower.setups import Setup

RELEASE = "tw_release(&tw_setup);"
"""Undoes the setup that is in place, if there is one. That also happens wherever the function returns."""
STATE = "struct tw_setup tw_setup __attribute__((cleanup(tw_release))) = {0};"
"""Declares the state, at the start of a function."""


class Setups:
    """Numbers the setups of a module. Intrinsics with the same setup and release share one."""

    def __init__(self, setups: Sequence[Setup] = ()) -> None:
        kinds = dict.fromkeys((setup.code, setup.release) for setup in setups)
        self._numbers = {kind: number for number, kind in enumerate(kinds, 1)}
        self._most_values = max([1, *(len(setup.values) for setup in setups)])

    @property
    def definitions(self) -> list[str]:
        """Returns what the module needs outside its functions."""
        cases = "".join(
            f"  if (tw_state->number == {number}) {{\n    {release.strip()}\n  }}\n"
            for (_, release), number in self._numbers.items()
            if release
        )
        text = f"""struct tw_setup {{ int number; int64_t values[{self._most_values}]; }};

static inline void tw_release(struct tw_setup *tw_state) {{
{cases}  tw_state->number = 0;
}}
"""
        return [text] if self._numbers else []

    def write(self, setup: Setup, writer: Writer) -> None:
        """Adds the lines that run a setup, unless it is in place."""
        texts = [f"({writer.printer.value(value)})" for value in setup.values]
        state = {"number": str(self._numbers[setup.code, setup.release])}
        for n, (value, text) in enumerate(zip(setup.values, texts, strict=True)):
            bits = f"(union {{ double number; int64_t bits; }}){{{text}}}.bits"
            state[f"values[{n}]"] = bits if is_float(value.dtype) else f"(int64_t){text}"
        remaining = iter(texts)
        with writer.braces(f"if ({' || '.join(f'tw_setup.{name} != {text}' for name, text in state.items())})"):
            writer.line("\n".join([RELEASE, *(f"tw_setup.{name} = {text};" for name, text in state.items())]))
            writer.line(VALUE.sub(lambda _: next(remaining), setup.code).strip())
