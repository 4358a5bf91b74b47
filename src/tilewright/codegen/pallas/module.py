"""Prints a whole program as one Pallas kernel. Its arrays stay in HBM, and its copies are DMAs."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from textwrap import indent
from typing import cast

from tilewright.codegen.c.elementary.coefficients import ERFC_SERIES
from tilewright.codegen.pallas.values import BoxPrinter, numbers, operation, reshaped, stored_type, type_text
from tilewright.ir.buffer import GLOBAL, Buffer
from tilewright.ir.dtypes import FLOAT32, is_float
from tilewright.ir.expr import Cast, Load, Op, conjunction, less
from tilewright.ir.index import ONE, ZERO, Expr, index
from tilewright.ir.node import find, rewrite, walk
from tilewright.ir.program import Program
from tilewright.ir.reductions import Reduction, reduction_of
from tilewright.ir.stmt import Body, If, Loop, Stmt, Store, read_by, touched_by, written_by
from tilewright.ir.substitute import substitute
from tilewright.lower.accelerator.boxes import box_bounds
from tilewright.lower.accelerator.instructions import scalars_of
from tilewright.lower.accelerator.nodes import CoreTasks, Instruction
from tilewright.lower.accelerator.packing import Tilings, pack_frozen
from tilewright.lower.accelerator.pipeline import lower_for_accelerator
from tilewright.targets.accelerator import Accelerator, Link, MatrixUnit

_IMPORTS = """import jax
from jax import lax
from jax import numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu
"""
_ERFC = f"""def erfc(x):
    size = jnp.minimum(jnp.abs(x), 10.5)
    ratio, factor = (size - 2) / (size + 2), 0.0
    for coefficient in {ERFC_SERIES[FLOAT32][::-1]}:
        factor = factor * ratio + coefficient
    small = jnp.exp(-size * size) * factor / (size + 2)
    return jnp.where(x < 0, 2 - small, small)"""
"""Pallas lowers none for a TPU."""

_IN_HBM = "[pl.BlockSpec(memory_space=pl.ANY)]"
_FOLDS = {"add": "jnp.sum", "mul": "jnp.prod", "bitand": "jnp.bitwise_and.reduce", "bitor": "jnp.bitwise_or.reduce"}
_FOLDS |= {"bitxor": "jnp.bitwise_xor.reduce", "maximum": "jnp.max", "minimum": "jnp.min"}


@dataclass(frozen=True)
class PallasModule:
    """Holds a Pallas source, whose `call` takes the `uniforms` and then the `inputs`, and returns the `outputs`."""

    program: Program
    target: Accelerator
    source: str
    uniforms: tuple[Expr, ...]
    inputs: tuple[Buffer, ...]
    outputs: tuple[Buffer, ...]
    tilings: Tilings


def emit_pallas(scheduled: Program, target: Accelerator, frozen: Collection[str] = ()) -> PallasModule:
    """Lowers a scheduled program and prints it for a TPU."""
    program, tilings = pack_frozen(lower_for_accelerator(scheduled, target), frozen)
    values = BoxPrinter(scalars := scalars_of(program))
    written = written_by(program)
    used = touched_by(program)
    body = _PallasWriter(values).body(rewrite(program, _with_axis).body)
    private = [
        room.buffer for tasks in find(CoreTasks, program) for room in tasks.rooms if room.buffer.memory == GLOBAL
    ]
    inputs = [buffer for buffer in program.inputs if buffer.name in used and buffer not in scalars]
    outputs = [buffer for buffer in (*program.arguments, *program.temporaries, *private) if buffer.name in written]
    count = len(values.uniforms)
    given = [values.names[f"{b.name}_old" if b in outputs else b.name] for b in inputs]
    formals = [*values.uniforms.values(), *given, *(values.names[buffer.name] for buffer in outputs)]
    shapes = (f"jax.ShapeDtypeStruct({_typed(b)})" for b in outputs)
    in_smem = f"[pl.BlockSpec(memory_space=pltpu.SMEM)] * {count} + " if count else ""
    options = [
        "kernel",
        f"in_specs={in_smem}{_IN_HBM} * {len(inputs)}",
        f"out_specs={_IN_HBM} * {len(outputs)}",
        f"out_shape=[{', '.join(shapes)}]",
        f"input_output_aliases={ {count + n: outputs.index(b) for n, b in enumerate(inputs) if b in outputs} }",
        "interpret=interpret",
    ]
    call = ["return pl.pallas_call(", *(f"    {option}," for option in options), ")(*arrays)"]
    parts = _nested(f"def kernel({', '.join(formals)}):", body), _nested("def call(*arrays, interpret=False):", call)
    helpers = [_ERFC] if any(op.name == "erfc" for op in find(Op, program)) else []
    source = "\n\n\n".join([_IMPORTS.strip(), *helpers, *("\n".join(lines) for lines in parts)]) + "\n"
    return PallasModule(program, target, source, tuple(values.uniforms), tuple(inputs), tuple(outputs), tilings)


def _typed(buffer: Buffer) -> str:
    return f"{numbers([extent.offset for extent in buffer.shape] or [1])}, {type_text(stored_type(buffer.dtype))}"


def _with_axis(node: Load | Store) -> Load | Store:
    """Gives an array at least one axis in HBM, and two in VMEM after the one that counts its copies."""
    if not isinstance(node, Load | Store):
        return node
    old, at = node.buffer, node.indices
    first, missing = (0, 1 - len(at)) if old.memory == GLOBAL else (1, 3 - len(at))
    if missing <= 0 or (old.memory == GLOBAL and isinstance(node, Load) and not at):
        return node
    new = Buffer(old.name, old.dtype, (*old.shape[:first], *[ONE] * missing, *old.shape[first:]), old.memory)
    at = (*at[:first], *[ZERO] * missing, *at[first:])
    return Load(new, at) if isinstance(node, Load) else Store(new, at, node.value)


def _nested(heading: str, lines: Sequence[str]) -> list[str]:
    return [*heading.splitlines(), *(indent(line, "    ") for line in lines or ["pass"])]


class _PallasWriter:
    """Prints the statements of a Pallas kernel, as lists of lines."""

    def __init__(self, values: BoxPrinter) -> None:
        self.values, self.names = values, values.names

    def body(self, body: Body) -> list[str]:
        return [line for node in body for line in self.statement(node)]

    def when(self, conditions: Sequence[Expr], lines: list[str]) -> list[str]:
        self.values.axes = ()
        return (
            _nested(f"@pl.when({self.values.value(conjunction(conditions))})\ndef _():", lines) if conditions else lines
        )

    def statement(self, node: Stmt) -> list[str]:
        match node:
            case CoreTasks():
                return self.tasks(node)
            case Loop():
                return self.loop(node)
            case If(condition, then):
                return self.when([condition], self.body(then))
            case Instruction(_, Link()):
                return self.transfer(node, "start", "wait")
        assert isinstance(node, Instruction)
        return self.compute(node)

    def tasks(self, node: CoreTasks) -> list[str]:
        """Allocates the buffers of some tasks, with a semaphore for each copy of one."""
        buffers = {each.buffer.name: each.buffer for each in walk(node) if isinstance(each, Load | Store)}
        own = [buffers[room.buffer.name] for room in node.rooms if room.buffer.memory != GLOBAL]
        formals = [self.names[name] for b in own for name in (b.name, f"{b.name}_ready")]
        kinds = [f"    pltpu.VMEM({_typed(b)}), pltpu.SemaphoreType.DMA(({b.shape[0].offset},))," for b in own]
        name = self.names.new("task")
        return [
            *_nested(f"def {name}({', '.join(formals)}):", self.body(node.body)),
            "pl.run_scoped(",
            f"    {name},",
            *kinds,
            ")",
        ]

    def loop(self, node: Loop) -> list[str]:
        """Writes a loop. Copies into a double buffer are started an iteration early."""
        axis, *others = node.axes
        body = (Loop(tuple(others), node.body),) if others else node.body
        early = [each for each in body if isinstance(each, Instruction) and _can_start_early(each, node)]
        following = index(axis.name) + 1
        before: list[str] = []
        inside: list[str] = []
        for copy in early:
            first, later = (substitute(copy, {axis.name: value}) for value in (axis.start, following))
            before += self.when([less(axis.start, axis.stop)] if axis.variables else [], self.transfer(first, "start"))
            inside += self.when([less(following, axis.stop)], self.transfer(later, "start"))
        for child in body:
            inside += self.transfer(cast(Instruction, child), "wait") if child in early else self.statement(child)
        self.values.axes = ()
        bounds = ", ".join(map(self.values.index, (axis.start, axis.stop)))
        return [*before, *_nested(f"@pl.loop({bounds})\ndef _({self.names[axis.name]}):", inside)]

    def transfer(self, node: Instruction, *verbs: str) -> list[str]:
        values = self.values
        bounds = box_bounds(node.axes, node.conditions)
        source = node.store.value
        assert isinstance(source, Load)
        values.axes, ranges = node.axes, {axis.name: axis for axis in bounds.axes}

        def reference(end: Load) -> str:
            parts = []
            sides = values.sides(end if end.indices else Load(end.buffer, (ZERO,)))
            for side in sides:
                own = ranges[side.axis] if side.axis else None
                start = side.start + (own.start if own else 0)
                size = own.extent if own else ONE
                is_kept = own or (not ranges and side is sides[-1])
                parts.append(f"pl.ds({values.index(start)}, {values.index(size)})" if is_kept else values.index(start))
            return f"{self.names[end.buffer.name]}.at[{', '.join(parts)}]"

        near = next(end for end in (source, node.store.target) if end.buffer.memory != GLOBAL)
        semaphore = f"{self.names[f'{near.buffer.name}_ready']}.at[{values.index(near.indices[0])}]"
        lines = [f"dma = pltpu.make_async_copy({reference(source)}, {reference(node.store.target)}, {semaphore})"]
        filled = (less(axis.start, axis.stop) for axis in bounds.axes if axis.variables or axis.extent.offset <= 0)
        return self.when([*bounds.guards, *filled], [*lines, *(f"dma.{verb}()" for verb in verbs)])

    def compute(self, node: Instruction) -> list[str]:
        values, store = self.values, node.store
        values.axes, target = node.axes, store.target
        mask = [condition for condition in node.conditions if not condition.variables.isdisjoint(node.names)]
        if (reduction := reduction_of(store)) and not target.variables.issuperset(node.names):
            inner = [condition for condition in mask if not target.variables >= condition.variables & {*node.names}]
            is_product = isinstance(node.place, MatrixUnit) and not inner and len(node.axes) == 3
            total = self.product(reduction.term, target) if is_product else self.folded(reduction, target, inner)
            text = operation(reduction.combiner, target.dtype, [values.load(target), total])
            outer = [condition for condition in mask if condition not in inner]
        else:
            text = values.value(store.value)
            outer = mask
        if outer:
            text = f"jnp.where({values.value(conjunction(outer))}, {text}, {values.load(target)})"
        elif (
            not store.value.variables.issuperset(target.variables.intersection(node.names))
            or not find(Load, store.value)
            or not node.axes
        ):
            text = f"jnp.broadcast_to({text}, {numbers(values.shape(target.variables))})"
        return self.when([c for c in node.conditions if c not in mask], [values.store(target, text)])

    def folded(self, reduction: Reduction, target: Load, mask: Sequence[Expr]) -> str:
        values, family = self.values, reduction.family
        terms = f"jnp.broadcast_to({values.value(reduction.term)}, {numbers(values.shape())})"
        if family not in _FOLDS and is_float(target.dtype):  # these pass over a NaN
            neutral = values.value(Reduction(family[-3:], reduction.term).identity)
            terms = f"(lambda a: jnp.where(a == a, a, {neutral}))({terms})"
        if mask:
            identity = (
                Reduction(family[-3:], reduction.term).identity if family in ("fmax", "fmin") else reduction.identity
            )
            terms = f"jnp.where({values.value(conjunction(mask))}, {terms}, {values.value(identity)})"
        idle = [values.position(axis.name) for axis in values.axes if axis.name not in target.variables]
        total = f"{_FOLDS.get(family) or f'jnp.{family[-3:]}'}({terms}, axis={numbers(idle)}, keepdims=True)"
        return total if is_float(target.dtype) else f"{total}.astype({type_text(target.dtype)})"

    def product(self, term: Expr, target: Load) -> str:
        """Writes a matrix product. Afterwards the box has just the target's axes."""
        values = self.values
        assert isinstance(term, Op)
        loads = [factor.value if isinstance(factor, Cast) else factor for factor in term.operands]
        kept = [axis.name for axis in values.axes if axis.name in target.variables]
        loads.sort(key=lambda load: kept[0] not in load.variables)
        factors, sums = [], []
        for load in loads:
            assert isinstance(load, Load)
            text, own, _ = values.box(load)
            names = [side.axis for side in values.sides(load) if side.axis]
            factors.append(reshaped(text, own, [n for n in own if n > 1]))
            sums.append(numbers([names.index(a.name) for a in values.axes if a.name not in kept]))
        options = f"precision=lax.Precision.HIGHEST, preferred_element_type={type_text(target.dtype)}"
        text = f"lax.dot_general({', '.join(factors)}, (({', '.join(sums)}), ((), ())), {options})"
        values.axes = [axis for axis in values.axes if axis.name in kept]
        return text


def _can_start_early(node: Instruction, loop: Loop) -> bool:
    if not isinstance(node.place, Link) or node.store.buffer.memory == GLOBAL:
        return False
    is_first = node is next(each for each in loop.body if node.store.buffer.name in touched_by(each))
    return (
        is_first and loop.axes[0].name in node.store.indices[0].variables and read_by(node).isdisjoint(written_by(loop))
    )
