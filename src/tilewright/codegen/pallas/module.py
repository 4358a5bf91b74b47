"""Prints a whole program as one Pallas kernel. Its arrays stay in HBM, padded to whole tiles."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import partial

from tilewright.codegen.pallas.kernel import KernelWriter, nested
from tilewright.codegen.pallas.layout import TileLayout, stored_type
from tilewright.codegen.pallas.mosaic import SPILLED_VALUES
from tilewright.codegen.pallas.operations import type_text
from tilewright.codegen.pallas.staging import CopyStager, ends_of
from tilewright.codegen.pallas.support import definitions_for
from tilewright.codegen.pallas.values import BoxPrinter, numbers
from tilewright.ir.accesses import accesses
from tilewright.ir.buffer import GLOBAL, Buffer
from tilewright.ir.expr import Load
from tilewright.ir.index import ONE, ZERO, Expr
from tilewright.ir.names import Names
from tilewright.ir.node import Node, find, rewrite, walk
from tilewright.ir.program import Program
from tilewright.ir.stmt import Stmt, Store, touched_by, written_by
from tilewright.lower.accelerator.allocation import overflow
from tilewright.lower.accelerator.instructions import scalars_of
from tilewright.lower.accelerator.nodes import CoreTasks, Instruction
from tilewright.lower.accelerator.packing import Tilings, pack_frozen
from tilewright.lower.accelerator.pipeline import lower_for_accelerator
from tilewright.targets.accelerator import Accelerator, Link

_IMPORTS = """import jax
from jax import lax
from jax import numpy as jnp
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu"""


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
    """Lowers a scheduled program and prints it for a TPU. It refuses one that overflows VMEM."""
    scheduled, tilings = pack_frozen(scheduled, frozen)
    program = lower_for_accelerator(scheduled, target)
    values = BoxPrinter(scalars := scalars_of(program), TileLayout(target.memory(target.vector.memory)))
    declared = {access.buffer.name: [a.name for a in access.private_axes] for access in accesses(scheduled.body)}
    stager = CopyStager(target, values.layout, Names(scheduled), declared)
    tasks = stager.body(rewrite(program, partial(_with_two_axes, scalars)).body, {})
    body = [line for task in tasks for line in _task(task, values)]
    written, used = written_by(program), touched_by(program)
    private = [room.buffer for own in find(CoreTasks, program) for room in own.rooms if room.buffer.memory == GLOBAL]
    inputs = [buffer for buffer in program.inputs if buffer.name in used and buffer not in scalars]
    outputs = [buffer for buffer in (*program.arguments, *program.temporaries, *private) if buffer.name in written]
    sizes = {buffer.name: values.layout.bytes(_widened(buffer)) for buffer in (*inputs, *outputs)}
    if sum(sizes.values()) > target.memories[0].capacity:
        raise overflow(find(CoreTasks, program)[0], target.memories[0], sizes)
    formals = [f"{word} numbers" for word in values.uniforms]
    formals += [*(f"{b.name} old" if b in outputs else b.name for b in inputs), *(b.name for b in outputs)]
    kernel = nested(f"def kernel({', '.join(values.names[name] for name in formals)}):", body)
    code = "\n\n\n".join("\n".join(lines) for lines in (kernel, _call(inputs, outputs, values)))
    source = "\n\n\n".join([_IMPORTS, *definitions_for(code), code]) + "\n"
    uniforms = tuple(value for own in values.uniforms.values() for value in own)
    return PallasModule(program, target, source, uniforms, tuple(inputs), tuple(outputs), tilings)


def _with_two_axes(scalars: frozenset[Buffer], node: Node) -> Node:
    """Gives an accessed array at least two axes, apart from the one that counts its copies in VMEM."""
    if not isinstance(node, Load | Store) or node.buffer in scalars:
        return node
    new = _widened(node.buffer)
    first = int(new.memory != GLOBAL)
    at = (*node.indices[:first], *[ZERO] * (len(new.shape) - len(node.indices)), *node.indices[first:])
    return Load(new, at) if isinstance(node, Load) else Store(new, at, node.value)


def _widened(buffer: Buffer) -> Buffer:
    first, shape = int(buffer.memory != GLOBAL), buffer.shape
    ones = [ONE] * (first + 2 - len(shape))
    return Buffer(buffer.name, buffer.dtype, (*shape[:first], *ones, *shape[first:]), buffer.memory)


def _typed(buffer: Buffer, layout: TileLayout) -> str:
    return f"{numbers(layout.shape(_widened(buffer)))}, {type_text(stored_type(buffer.dtype))}"


def _task(task: Stmt, values: BoxPrinter) -> list[str]:
    """Prints a task with its buffers, and a semaphore for each copy of one that DMAs use."""
    assert isinstance(task, CoreTasks)
    copied = {ends_of(node)[1].buffer for node in find(Instruction, task) if isinstance(node.place, Link)}
    task = rewrite(task, partial(_in_one_copy, copied))
    buffers = [node.buffer for node in walk(task) if isinstance(node, Load | Store) and node.buffer.memory != GLOBAL]
    values.largest = 0
    body = KernelWriter(values).body(task.body)
    layout, kinds, sizes = values.layout, {}, {"spilling": SPILLED_VALUES * values.largest}
    for buffer in buffers:
        kinds[buffer.name] = f"pltpu.VMEM({_typed(buffer, layout)})"
        sizes[buffer.name] = layout.bytes(buffer)
        if buffer in copied:
            kinds[f"{buffer.name} ready"] = f"pltpu.SemaphoreType.DMA(({buffer.shape[0].offset},))"
    if sum(sizes.values()) > layout.memory.capacity:
        raise overflow(task, layout.memory, sizes)
    name = values.names.new("task")
    return [
        *nested(f"def {name}({', '.join(values.names[each] for each in kinds)}):", body),
        *nested("pl.run_scoped(", [f"{each}," for each in (name, *kinds.values())]),
        ")",
    ]


def _in_one_copy(copied: set[Buffer], node: Node) -> Node:
    """Drops the second copy of a buffer whose DMAs have all been staged."""
    if not isinstance(node, Load | Store) or node.buffer.memory == GLOBAL or node.buffer in copied:
        return node
    old, at = node.buffer, (ZERO, *node.indices[1:])
    new = Buffer(old.name, old.dtype, (ONE, *old.shape[1:]), old.memory)
    return Load(new, at) if isinstance(node, Load) else Store(new, at, node.value)


def _call(inputs: Sequence[Buffer], outputs: Sequence[Buffer], values: BoxPrinter) -> list[str]:
    """Prints the function that pads the arrays, calls the kernel, and cuts the padding from its results."""
    names, layout, count = values.names, values.layout, len(values.uniforms)
    groups = {word: [names.new("number") for _ in own] for word, own in values.uniforms.items()}
    operands = [f"jnp.hstack([{', '.join(own)}], dtype={type_text(word)})" for word, own in groups.items()]
    operands += [f"padded({names[buffer.name]}, {_typed(buffer, layout)})" for buffer in inputs]
    in_smem = f"[pl.BlockSpec(memory_space=pltpu.SMEM)] * {count} + " if count else ""
    options = [
        "kernel",
        f"in_specs={in_smem}[pl.BlockSpec(memory_space=pltpu.HBM)] * {len(inputs)}",
        f"out_specs=[pl.BlockSpec(memory_space=pltpu.HBM)] * {len(outputs)}",
        f"out_shape=[{', '.join(f'jax.ShapeDtypeStruct({_typed(buffer, layout)})' for buffer in outputs)}]",
        f"input_output_aliases={ {count + n: outputs.index(b) for n, b in enumerate(inputs) if b in outputs} }",
        f"compiler_params=pltpu.CompilerParams(vmem_limit_bytes={layout.memory.capacity})",
        "interpret=interpret",
    ]
    results = [names[buffer.name] for buffer in outputs]
    cuts = (", ".join([*"00"[len(b.shape) or 1 :], *(f":{n.offset}" for n in b.shape or [ONE])]) for b in outputs)
    formals = [*(name for own in groups.values() for name in own), *(names[b.name] for b in inputs), "interpret=False"]
    return nested(
        f"def call({', '.join(formals)}):",
        [
            *nested(f"[{', '.join(results)}] = pl.pallas_call(", [f"{option}," for option in options]),
            *nested(")(", [f"{operand}," for operand in operands] or [""]),
            ")",
            f"return [{', '.join(f'{name}[{cut}]' for name, cut in zip(results, cuts, strict=True))}]",
        ],
    )
