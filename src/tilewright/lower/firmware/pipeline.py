"""Lowers a scheduled program to what a chip's control core runs: loops around the calls of its templates."""

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tilewright.ir.bounds import Ranges, interval, ranges_of
from tilewright.ir.node import splice
from tilewright.ir.program import Program
from tilewright.ir.stmt import Body, If, Loop, Stmt, bodies
from tilewright.lower.accelerator.nodes import CoreTasks, Flag, Instruction, PipeBarrier, ScalarCode
from tilewright.lower.accelerator.packing import Tiling, pack_frozen
from tilewright.lower.accelerator.pipeline import lower_for_accelerator
from tilewright.lower.firmware.addresses import Addresses, memories_of_frozen, tiling_in
from tilewright.lower.firmware.instructions import instruction_calls
from tilewright.lower.firmware.nodes import ChipCall
from tilewright.lower.firmware.products import TileInstruction, TileSelector, tile_calls
from tilewright.lower.flatten import IntrinsicCall
from tilewright.lower.setups import hoist_setups
from tilewright.targets.accelerator import Accelerator


@dataclass(frozen=True)
class ControlProgram:
    """Holds a program of tasks, calls and scalar code, in which each access has one index."""

    program: Program
    tilings: Mapping[str, tuple[Tiling, ...]]
    """For each frozen array, the packings that are applied to it in turn."""


def lower_to_calls(program: Program, target: Accelerator, frozen: Collection[str]) -> ControlProgram:
    """Lowers a program as for the simulator, and then replaces each instruction by the calls that make it."""
    packed, by_copies = pack_frozen(program, frozen)
    lowered = lower_for_accelerator(packed, target, TileSelector)
    memories = memories_of_frozen(lowered, frozen, target)
    by_memories = {name: tiling_in(memory, lowered.buffers[name]) for name, memory in memories.items()}
    body = _CallBuilder(lowered, Addresses(target, memories)).body(lowered.body, {})
    tilings = {name: tuple(own[name] for own in (by_copies, by_memories) if name in own) for name in frozen}
    return ControlProgram(replace(lowered, body=body), tilings)


@dataclass(frozen=True)
class _CallBuilder:
    """Lowers the statements of a program, or with the addresses of a task's buffers those of that task."""

    program: Program
    addresses: Addresses

    def body(self, body: Body, ranges: Ranges) -> Body:
        return splice(body, lambda node: self._statement(node, ranges))

    def _statement(self, node: Stmt, ranges: Ranges) -> Stmt | Body:
        target, flat = self.addresses.target, self.addresses.flat
        match node:
            case CoreTasks(axes, body, rooms):
                inside = replace(self, addresses=replace(self.addresses, rooms=rooms))
                calls = inside.body((*body, PipeBarrier()), {**ranges, **ranges_of(axes)})
                return replace(node, body=hoist_setups(replace(self.program, body=calls)).body)
            case TileInstruction():
                return tile_calls(flat(node), ranges)
            case Instruction():
                return instruction_calls(flat(node), ranges, target)
            case ScalarCode():
                return flat(node)
            case Flag(word, source, other, number):
                template = target.firmware.set_flag if word == "set" else target.firmware.wait_flag
                words = ("source", source), ("target", other)
                return ChipCall(f"{word}_flag, for the firmware", template, words, ("id",), (), (number,))
            case PipeBarrier():
                return ChipCall("barrier, for the firmware", target.firmware.barrier)
            case Loop(axes, body):
                return replace(node, body=self.body(body, {**ranges, **ranges_of(axes)}))
            case If(condition, then, otherwise):
                return If(flat(condition), self.body(then, ranges), self.body(otherwise, ranges))
        raise TypeError(f"cannot lower {node!r}")


def most_calls(node: Program | Stmt, ranges: Ranges) -> int:
    """Bounds the calls on the chip that a run makes, by taking each branch and each loop's longest extent."""
    if isinstance(node, ChipCall | IntrinsicCall):
        return 1
    if isinstance(node, ScalarCode):
        return 0
    axes = node.axes if isinstance(node, Loop | CoreTasks) else ()
    ranges = {**ranges, **ranges_of(axes)}
    repeats = math.prod(max(int(interval(axis.extent, ranges)[1]), 0) for axis in axes)
    return repeats * sum(most_calls(child, ranges) for body in bodies(node) for child in body)
