"""`tw.Schedule`: a program, and the checked steps that change how it runs."""

import copy
import functools
import inspect
import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from tilewright.errors import ScheduleError
from tilewright.ir.intrinsic import Intrinsic
from tilewright.ir.outline import outline_text
from tilewright.ir.program import Program
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block, read_by, written_by
from tilewright.schedule import (
    affine,
    caching,
    consumers,
    marks,
    order,
    padding,
    pipelining,
    producers,
    ranges,
    reductions,
    reindexing,
    sampling,
    shaping,
    storage,
    tensorizing,
    versions,
)
from tilewright.schedule.handles import MalformedStep, find_block, find_buffer
from tilewright.schedule.invariants import take_step
from tilewright.schedule.online import merging
from tilewright.schedule.trace import Draw, Named, Step, Trace, drawn, plain

P = ParamSpec("P")
R = TypeVar("R")

STEPS: dict[str, Callable[..., Any]] = {}
"""The primitives and sampling steps, by name."""


def _method(function: Callable[..., Any], hidden: int, take: Callable[..., Any]) -> Any:
    """A method that passes a step's arguments, as plain data, to `take`. Users do not pass the first `hidden`."""
    signature = inspect.signature(function)
    own = list(signature.parameters.values())[hidden:]
    public = signature.replace(parameters=own)

    @functools.wraps(function)
    def method(self: "Schedule", /, *args: Any, **kwargs: Any) -> Any:
        try:
            given = public.bind(*args, **kwargs).arguments
        except TypeError as error:
            raise MalformedStep(f"cannot call {function.__name__}({', '.join(p.name for p in own)}): {error}") from None
        for formal in (formal for formal in own if formal.name in given and formal.annotation in (str, str | None)):
            for value in given[formal.name] if formal.kind == formal.VAR_POSITIONAL else [given[formal.name]]:
                if not isinstance(value, formal.annotation):
                    raise MalformedStep(f"the {formal.name} of {function.__name__} must be a name, but got {value!r}")
        step = Step(function.__name__, tuple(plain(args, self._draws)), plain(kwargs, self._draws))
        return take(self, step, plain(args), plain(kwargs))

    self_parameter = inspect.Parameter("self", inspect.Parameter.POSITIONAL_ONLY)
    method.__signature__ = inspect.Signature([self_parameter, *own])  # type: ignore[attr-defined]
    STEPS[function.__name__] = method
    return method


def _primitive(
    function: Callable[Concatenate[Program, P], tuple[Program, R]],
) -> Callable[Concatenate["Schedule", P], R]:
    def take(self: "Schedule", step: Step, args: Any, kwargs: Any) -> R:
        self._program, result = take_step(self._program, lambda program: function(program, *args, **kwargs))
        self._trace = Trace((*self._trace.steps, step))
        return result

    return _method(function, 1, take)  # type: ignore[no-any-return]


def _sampler(
    function: Callable[Concatenate[Program, random.Random, P], tuple[Any, R]],
) -> Callable[Concatenate["Schedule", P], R]:
    def take(self: "Schedule", step: Step, args: Any, kwargs: Any) -> Any:
        count, names = len(self._trace), list(inspect.signature(function).parameters)[2:]
        if len(args) <= names.index("decision") and kwargs.get("decision") is None:
            kwargs["decision"] = self._decisions.get(len(self._draws))
        decision, value = function(self._program, self._generator, *args, **kwargs)
        given = step.args[: names.index("decision")]
        self._draws = {**self._draws, count: drawn(value, count)}
        self._trace = Trace((*self._trace.steps, Step(step.name, given, {**step.kwargs, "decision": decision})))
        return self._draws[count]

    return _method(function, 2, take)  # type: ignore[no-any-return]


class Schedule:
    """Loops, blocks and buffers are known by their names. A step that is refused changes nothing.

    `print(schedule)` shows the loops and what runs in them. `print(schedule.program)` shows everything.
    `decisions` settles some sampling steps in advance, by how many come before them.
    """

    def __init__(self, program: Program, seed: int | None = None, decisions: Mapping[int, Any] | None = None) -> None:
        if not isinstance(program, Program):
            raise ScheduleError(f"tw.Schedule takes what tw.program or tw.parse returns, not {type(program).__name__}")
        self._program = program
        self._trace = Trace()
        self._draws: Mapping[int, Any] = {}
        self._generator = random.Random(seed)
        self._decisions = dict(decisions or {})

    @property
    def program(self) -> Program:
        return self._program

    @property
    def trace(self) -> Trace:
        return self._trace

    def __str__(self) -> str:
        return outline_text(self._program)

    def __repr__(self) -> str:
        return f"<schedule of {self._program.name} after {len(self._trace)} steps>"

    def copy(self) -> Self:
        """A schedule that goes on from here by itself."""
        other = copy.copy(self)
        other._generator = copy.copy(self._generator)
        return other

    def _adopt(self, program: Program, steps: Iterable[Step]) -> None:
        """Goes on from a program that other schedules have made of this one's parts, by these steps."""
        self._program, self._trace = program, Trace((*self._trace.steps, *steps))

    def blocks(self, writes: str | None = None, reads: str | None = None) -> list[str]:
        """The blocks, in program order: all of them, or those that write or read a buffer."""
        for name in filter(None, (writes, reads)):
            find_buffer(self._program, name)
        found = (site.node for site in sites(self._program, Block))
        return [b.name for b in found if (not writes or writes in written_by(b)) and (not reads or reads in read_by(b))]

    def loops(self, block: str) -> list[str]:
        """The loops around a block, outermost first, up to the block that encloses it."""
        return [loop.name for loop in find_block(self._program, block).loops]

    def replay(self, trace: Trace, intrinsics: Iterable[Intrinsic] = ()) -> None:
        """Takes all the steps of a trace, or none. One that was saved needs the user's `intrinsics` that it names."""
        if not isinstance(trace, Trace):
            raise ScheduleError(f"replay takes a trace, but got {type(trace).__name__}. Try tw.Trace.from_json.")
        other, known = self.copy(), {intrinsic.name: intrinsic for intrinsic in intrinsics}
        results: list[Any] = []
        for number, step in enumerate(trace):
            try:
                if step.name not in STEPS:
                    raise ScheduleError(f"there is no primitive {step.name!r}")
                args, kwargs = (_resolved(part, results, known) for part in (list(step.args), dict(step.kwargs)))
                results.append(STEPS[step.name](other, *args, **kwargs))
            except ScheduleError as error:
                raise ScheduleError(f"step {number} of the trace, {Trace((step,))}, fails: {error}") from None
        vars(self).update(vars(other))

    split = _primitive(ranges.split)
    fuse = _primitive(ranges.fuse)
    shift = _primitive(ranges.shift)
    skew = _primitive(ranges.skew)
    partition = _primitive(ranges.partition)
    peel = _primitive(ranges.peel)
    separate = _primitive(shaping.separate)
    keep_bounds = _primitive(shaping.keep_bounds)
    reorder = _primitive(order.reorder)
    tile = _primitive(order.tile)
    reverse = _primitive(order.reverse)
    fission = _primitive(order.fission)
    merge = _primitive(order.merge)
    move_before = _primitive(order.move_before)
    apply_affine = _primitive(affine.apply_affine)
    parallel = _primitive(marks.parallel)
    vectorize = _primitive(marks.vectorize)
    unroll = _primitive(marks.unroll)
    bind = _primitive(marks.bind)
    prefetch = _primitive(marks.prefetch)
    compute_at = _primitive(producers.compute_at)
    compute_inline = _primitive(producers.compute_inline)
    reverse_compute_at = _primitive(consumers.reverse_compute_at)
    reverse_compute_inline = _primitive(consumers.reverse_compute_inline)
    cache_read = _primitive(caching.cache_read)
    cache_write = _primitive(caching.cache_write)
    cache = _primitive(caching.cache)
    cache_padded = _primitive(caching.cache_padded)
    reindex = _primitive(reindexing.reindex)
    pad = _primitive(padding.pad)
    fill_skipped = _primitive(versions.fill_skipped)
    version = _primitive(versions.version)
    pipeline = _primitive(pipelining.pipeline)
    set_scope = _primitive(storage.set_scope)
    storage_align = _primitive(storage.storage_align)
    transform_layout = _primitive(storage.transform_layout)
    transpose = _primitive(storage.transpose)
    privatize = _primitive(storage.privatize)
    hoist = _primitive(storage.hoist)
    roll = _primitive(storage.roll)
    decompose_reduction = _primitive(reductions.decompose_reduction)
    compose_reduction = _primitive(reductions.compose_reduction)
    rfactor = _primitive(reductions.rfactor)
    merge_reductions = _primitive(merging.merge_reductions)
    blockize = _primitive(tensorizing.blockize)
    tensorize = _primitive(tensorizing.tensorize)
    sample_tile_sizes = _sampler(sampling.sample_tile_sizes)
    sample_choice = _sampler(sampling.sample_choice)
    sample_compute_location = _sampler(sampling.sample_compute_location)


def _resolved(value: Any, results: list[Any], intrinsics: Mapping[str, Intrinsic]) -> Any:
    match value:
        case Draw(step, position):
            try:
                return results[step] if position is None else results[step][position]
            except (IndexError, TypeError):
                raise ScheduleError(f"{value.name} is not a value that an earlier step has drawn") from None
        case Named(name):
            if name not in intrinsics:
                raise ScheduleError(f"it needs the intrinsic {name}. Pass it in intrinsics.")
            return intrinsics[name]
        case list():
            return [_resolved(item, results, intrinsics) for item in value]
        case dict():
            return {key: _resolved(item, results, intrinsics) for key, item in value.items()}
    return value
