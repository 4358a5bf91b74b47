"""Defines `tw.Trace`, the record of a schedule's steps and decisions, and how it is printed and saved."""

import inspect
import json
import operator
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

from tilewright.errors import ScheduleError
from tilewright.ir.expr_printer import index_text, tuple_text
from tilewright.ir.index import Index, index
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.spelling import identifier, quoted
from tilewright.limits import check_length, too_deep
from tilewright.schedule.handles import IndexMap, MalformedStep
from tilewright.targets.intrinsics.catalog import builtin_intrinsic

FORMAT = "tilewright-trace"
VERSION = 1


@dataclass(frozen=True)
class Draw:
    """A reference to a value that an earlier step sampled."""

    step: int
    position: int | None

    @property
    def name(self) -> str:
        """The Python expression for it in a printed trace."""
        return f"v{self.step}" if self.position is None else f"v{self.step}[{self.position}]"


@dataclass(frozen=True)
class IntrinsicName:
    """A reference to a user's intrinsic in a trace that was loaded."""

    name: str


class _DrawnInt(int):
    draw: Draw


class _DrawnStr(str):
    draw: Draw


def drawn(value: Any, step: int, position: int | None = None) -> Any:
    """Marks a sampled value with its step, so that a trace can refer to it."""
    if isinstance(value, tuple):
        return tuple(drawn(item, step, n) for n, item in enumerate(value))
    marked = _DrawnStr(value) if isinstance(value, str) else _DrawnInt(value)
    marked.draw = Draw(step, position)
    return marked


def plain(value: Any, draws: Mapping[int, Any] | None = None) -> Any:
    """Converts an argument to the form that primitives take, or with `draws` to the form that traces hold."""
    match value:
        case _DrawnInt() | _DrawnStr():
            own = draws is not None and any(value is item for item in _items(draws.get(value.draw.step)))
            return value.draw if own else int(value) if isinstance(value, int) else "".join(value)
        case Index():
            return value if draws is None else index_text(value)
        case IndexMap(parameters, indices):
            text = f"lambda {', '.join(parameters)}: {tuple_text([index_text(each) for each in indices])}"
            return value if draws is None else text
        case Intrinsic():
            return value.name if builtin_intrinsic(value.name) == value else value
        case None | bool() | str() | float():
            return value
        case list() | tuple() | range():
            return [plain(item, draws) for item in value]
        case Mapping():
            return {str(key): plain(item, draws) for key, item in value.items()}
        case _ if hasattr(value, "__index__"):
            return operator.index(value)
        case _ if inspect.isfunction(value):
            return plain(_index_map(value), draws)
    raise MalformedStep(f"a schedule step cannot take {value!r}")


def _items(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)


def _index_map(function: Any) -> IndexMap:
    names = list(inspect.signature(function).parameters)
    try:
        values = [value + 0 for value in _items(function(*map(index, names)))]
    except (TypeError, ValueError) as error:
        raise ScheduleError(
            f"an index map may use only +, -, *, // and % ({error}). Pass its text for min and max."
        ) from None
    if not all(isinstance(value, Index | int) for value in values):
        raise ScheduleError("an index map must return integers made from its parameters")
    return IndexMap(tuple(names), tuple(map(index, values)))


@dataclass(frozen=True)
class Step:
    """One call of a primitive or of a sampling step, with its arguments as plain data."""

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]

    @property
    def samples(self) -> bool:
        """Whether it is a sampling step."""
        return self.name.startswith("sample_")


@dataclass(frozen=True)
class Trace:
    """The steps of a schedule, in order. It prints as the Python that takes the same steps on a schedule `s`."""

    steps: tuple[Step, ...] = ()

    def __len__(self) -> int:
        return len(self.steps)

    def __iter__(self) -> Iterator[Step]:
        return iter(self.steps)

    def __str__(self) -> str:
        lines = []
        for number, step in enumerate(self.steps):
            arguments = [*map(_python, step.args), *(f"{key}={_python(value)}" for key, value in step.kwargs.items())]
            call = f"s.{step.name}({', '.join(arguments)})"
            lines.append(f"v{number} = {call}" if step.samples else call)
        return "\n".join(lines)

    @property
    def decisions(self) -> dict[int, Any]:
        """What each sampling step decided, by its position."""
        return {number: step.kwargs["decision"] for number, step in enumerate(self.steps) if step.samples}

    def with_decision(self, position: int, decision: Any) -> Self:
        """Returns the trace with another decision at a sampling step. None has it drawn again."""
        if position not in self.decisions:
            raise ScheduleError(f"step {position} samples nothing. The sampling steps are: {list(self.decisions)}.")
        step = replace(self.steps[position], kwargs={**self.steps[position].kwargs, "decision": plain(decision)})
        return replace(self, steps=(*self.steps[:position], step, *self.steps[position + 1 :]))

    def to_json(self) -> str:
        """Saves the trace as text, which `from_json` reads back."""
        steps = [{"step": step.name, "args": step.args, "kwargs": step.kwargs} for step in self.steps]
        return json.dumps({"format": FORMAT, "version": VERSION, "steps": steps}, default=_encode, indent=1)

    @classmethod
    def from_json(cls, text: str | bytes) -> Self:
        """Loads a trace that `to_json` has saved."""
        try:
            check_length("this trace", len(text))
            saved = json.loads(text, object_hook=_decode)
            if too_deep([saved], _parts):
                raise ValueError("it is nested too deeply")
            if saved["format"] != FORMAT or saved["version"] != VERSION:
                raise ScheduleError(
                    f"this is version {saved['version']} of {saved['format']}, not version {VERSION} of {FORMAT}"
                )
            return cls(
                tuple(Step(str(step["step"]), tuple(step["args"]), dict(step["kwargs"])) for step in saved["steps"])
            )
        except (KeyError, TypeError, ValueError, RecursionError) as error:
            raise ScheduleError(f"this is not a saved trace: {error!r}") from None


def _python(value: Any) -> str:
    match value:
        case Draw():
            return value.name
        case Intrinsic() | IntrinsicName():
            return identifier(value.name)
        case str():
            return quoted(value)
        case list():
            return f"[{', '.join(map(_python, value))}]"
        case dict():
            return f"{{{', '.join(f'{quoted(key)}: {_python(item)}' for key, item in value.items())}}}"
    return repr(value)


def _encode(value: Draw | Intrinsic | IntrinsicName) -> dict[str, Any]:
    return {"$draw": [value.step, value.position]} if isinstance(value, Draw) else {"$intrinsic": value.name}


def _decode(value: dict[str, Any]) -> Any:
    match value:
        case {"$draw": [int(step), int() | None as position]}:
            return Draw(step, position)
        case {"$intrinsic": str(name)}:
            return IntrinsicName(name)
    return value


def _parts(value: Any) -> list[Any]:
    items = value.values() if isinstance(value, dict) else value if isinstance(value, list) else ()
    return [item for item in items if isinstance(item, list | dict)]
