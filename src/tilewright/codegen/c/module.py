"""Prints a program as a C file with the kernel's calling convention.

    int64_t tw_workspace(const int64_t *sizes, int threads);
    int tw_kernel(void **arguments, const int64_t *sizes, void *workspace, struct tw_pool *pool);

A kernel returns 0, or the number of its failure. What it computes from frozen arrays
alone is split off into `tw_pack`, which has the same signature and fills `tw_packed(sizes)` bytes. Both
then take a pointer to those bytes after the program's own arguments.

A kernel allocates nothing, unless its sizes depend on data. It then takes `tw_block_count(threads)` blocks of the heap
as one more argument.
"""

import math
import re
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from hashlib import sha256
from itertools import chain

from tilewright.codegen.c.elementary.definitions import scalar_forms
from tilewright.codegen.c.functions import Arena, Definitions, FunctionWriter, pointer_parameter
from tilewright.codegen.c.heap import BLOCK_TYPE, BLOCKS_PARAMETER, Heap
from tilewright.codegen.c.names import Identifiers
from tilewright.codegen.c.prelude import Prelude
from tilewright.codegen.c.setups import Setups
from tilewright.codegen.c.vectors import VectorPrinter
from tilewright.codegen.c.writer import Writer
from tilewright.ir.bounds import size_ranges
from tilewright.ir.buffer import Buffer
from tilewright.ir.calls import Callee
from tilewright.ir.expr import Failure, negation
from tilewright.ir.index import ZERO, Index, greatest, least
from tilewright.ir.intrinsic import PLACEHOLDER, VALUE, Intrinsic
from tilewright.ir.node import Node, find, node_count
from tilewright.ir.program import Program
from tilewright.ir.stmt import Axis, Body, Fail, If, Loop, While, bodies, touched_by
from tilewright.lower.flatten import IntrinsicCall, written_in
from tilewright.lower.heap import heap_blocks
from tilewright.lower.outlining import outline
from tilewright.lower.pipeline import lower
from tilewright.lower.setups import Setup
from tilewright.lower.variables import held_in_variables
from tilewright.lower.weights import split_packing
from tilewright.targets.cpu import Cpu

_HEADER = """#include <stdint.h>

struct tw_pool {
  int (*parallel_for)(struct tw_pool *, int64_t count, int (*task)(void *, int64_t, int64_t, int), void *closure);
  int threads;
  void (*while_waiting)(void);
  int (*call)(struct tw_pool *, int callee, const int64_t *operands);
  const struct { void *function, *generator; } *draws;
};
"""
_MAX_THREAD_GAP = 128 << 10
"""The most bytes that are left free between the memories of two threads."""
_MAX_NODES_AT_O3 = 4000
_FLAGS = ("-std=gnu11", "-w", "-fwrapv", "-fno-math-errno", "-fno-strict-aliasing")


@dataclass(frozen=True)
class Packing:
    """Identifies what `tw_pack` computes. Kernels with one digest pack equal sources into equal bytes."""

    digest: str
    sources: tuple[str, ...]
    """The frozen arrays that it reads, in the order of their first use."""


@dataclass(frozen=True)
class Module:
    """Holds the C of a kernel, and what it takes to compile and run it."""

    source: str
    flags: tuple[str, ...]
    failures: tuple[Failure, ...]
    link: tuple[str, ...] = ()
    """The flags that have to follow the source."""
    reads: frozenset[str] = frozenset()
    """The arrays that a call still needs once the packing is done."""
    packing: Packing | None = None
    can_regroup: bool = False
    """Whether its functions may move to other translation units, which an intrinsic's own definitions rule out."""
    callees: tuple[Callee, ...] = ()
    generators: tuple[str, ...] = ()
    """The parameters that are generators of random numbers."""
    fixed_bytes: tuple[int, int] | None = None
    """The workspace of one thread and the packed bytes, if sizes do not change them."""

    def pragmas(self, *gcc_options: str) -> str:
        """Fixes which products fuse, where the user's own command line compiles the source."""
        contraction = "off" if "-ffp-contract=off" in self.flags else "fast"
        options = ", ".join(f'"{option}"' for option in (*gcc_options, f"fp-contract={contraction}"))
        return f"""#ifdef __clang__
#pragma clang fp contract({contraction})
#else
#pragma GCC optimize({options})
#endif
"""


def emit(program: Program, target: Cpu, frozen: Collection[str] = ()) -> Module:
    """Lowers a scheduled program and prints it as C."""
    flat = lower(program, target)
    intrinsics = list(dict.fromkeys(call.intrinsic for call in find(IntrinsicCall, flat)))
    foreign = "\n".join(text for each in intrinsics for text in (each.code, each.setup, each.definitions))
    foreign = VALUE.sub("", PLACEHOLDER.sub("", foreign))
    packing, rest = split_packing(flat, frozen)
    packed = written_in(*packing).intersection(buffer.name for buffer in flat.temporaries)
    variables = {name: lanes for name, lanes in held_in_variables(flat, target).items() if name not in packed}
    printer = VectorPrinter(Prelude(target, program.flushes), Identifiers(foreign), variables)
    printer.own_functions = scalar_forms(printer.prelude, flat)
    printer.ranges = size_ranges(program)
    checks = tuple(If(negation(required.condition), (Fail(required.failure),)) for required in program.requirements)
    flat = replace(flat, body=checks + rest.body)
    writer = _ModuleWriter(printer, outline(flat, variables), packing)
    source = writer.text(intrinsics)
    contraction = f"-ffp-contract={'fast' if program.fastmath else 'off'}"
    level = "-O3" if not intrinsics and _is_left_to_compiler(program) else "-O2"
    flags = (*_FLAGS, level, contraction, *target.flags, *chain(*sorted({each.flags for each in intrinsics})))
    link = chain(*dict.fromkeys(intrinsic.link for intrinsic in intrinsics))
    reads = touched_by(*flat.body)
    can_regroup = not any(intrinsic.headers or intrinsic.definitions for intrinsic in intrinsics)
    identity = _identify(packing, writer.packed, frozen, flags) if packing else None
    host = tuple(writer.definitions.callees), program.generators
    return Module(
        source, flags, tuple(printer.failures), tuple(link), reads, identity, can_regroup, *host, writer.fixed_bytes
    )


def _is_left_to_compiler(program: Program) -> bool:
    """Tells whether a short program has a scalar innermost loop, which the C compiler may unswitch or vectorize."""

    def has_scalar_loop(node: Node) -> bool:
        if isinstance(node, Loop) and node.kind == "vector":
            return False
        inside = [child for body in bodies(node) for child in body]
        if isinstance(node, Loop | While) and not find(Loop, *inside):
            return True
        return any(map(has_scalar_loop, inside))

    return node_count(program) <= _MAX_NODES_AT_O3 and has_scalar_loop(program)


def _identify(packing: Body, packed: Arena, frozen: Collection[str], flags: Sequence[str]) -> Packing:
    """Digests the statements that pack, with their loops and buffers numbered, since kernels name those differently."""
    names = touched_by(*packing).union(axis.name for node in packing for axis in find(Axis, node))
    numbers: dict[str, int] = {}

    def numbered(word: re.Match[str]) -> str:
        return f"#{numbers.setdefault(word[1], len(numbers))}" if word[1] in names else word[0]

    text = re.sub(r"'(\w+)'", numbered, repr((packing, packed, flags)))
    return Packing(sha256(text.encode()).hexdigest(), tuple(name for name in numbers if name in frozen))


class _ModuleWriter:
    """Prints a program's C functions and their entry points."""

    def __init__(self, printer: VectorPrinter, program: Program, packing: Body) -> None:
        self.printer = printer
        self.writer = Writer(printer)
        self.program = program
        self.packing = packing
        self.packed = Arena()
        written = written_in(*packing)
        for buffer in program.temporaries:
            if buffer.name in written:
                self.packed.add(buffer)
        self.definitions = Definitions(printer.names)
        self.heap = self.definitions.heap = Heap({buffer.name: n for buffer, n in heap_blocks(program).items()})
        self.definitions.setups = Setups(find(Setup, program, *packing))
        self.shared: list[Arena] = []

    def text(self, intrinsics: Sequence[Intrinsic]) -> str:
        program = self.program
        temporaries = [buffer for buffer in program.temporaries if buffer not in self.packed.offsets]
        temporaries += [buffer for buffer in program.arguments if buffer.name in self.heap.numbers]
        functions = [self._function("tw_kernel", program.name, program.body, temporaries)]
        if self.packing:
            functions.append(self._function("tw_pack", f"{program.name}_pack", self.packing, ()))
        entries = [self._entry(*function) for function in functions]
        if self.packing:
            entries.append(
                f"int64_t tw_packed(const int64_t *tw_sizes) {{ return {self.writer.text(self.packed.size)}; }}\n"
            )
        entries.append(self._workspace())
        header = _HEADER
        if self.heap.numbers:
            header += f"\n{BLOCK_TYPE}"
            entries.append(self.heap.count_function())
        headers = [f"#include {name}" for name in dict.fromkeys(h for each in intrinsics for h in each.headers)]
        foreign = [*headers, *dict.fromkeys(f"{each.definitions}\n" for each in intrinsics if each.definitions)]
        foreign += self.definitions.setups.definitions
        if headers or any("#" in text for text in foreign):
            foreign += [f"#undef {name}" for name in self.writer.names.given]
        return "\n".join([header, *foreign, self.printer.prelude.text + "\n", *self.definitions.all, *entries])

    def _function(self, entry: str, stem: str, body: Body, temporaries: Sequence[Buffer]) -> tuple[str, str, list[str]]:
        """Defines the function behind an entry point. Returns its name and what the entry point passes to it."""
        writer, program = self.writer, self.program
        function = FunctionWriter(self.printer, stem, self.definitions)
        body_text = function.text(body, temporaries)
        self.shared.append(function.arena)
        packed = f"(char *)tw_arguments[{len(program.arguments)}]"
        places = {buffer: f"tw_arguments[{n}]" for n, buffer in enumerate(program.arguments)}
        for base, arena in (packed, self.packed), ("(char *)tw_memory", function.arena):
            places |= {buffer: f"(void *)({base} + {writer.text(offset)})" for buffer, offset in arena.offsets.items()}
        used = touched_by(*body).difference(self.heap.numbers)
        written = written_in(*body)
        places = {buffer: place for buffer, place in places.items() if buffer.name in used}
        parameters = [pointer_parameter(buffer, writer.names[buffer.name], buffer.name in written) for buffer in places]
        parameters += [f"int64_t {writer.names[name]}" for name in program.given]
        arguments = [*places.values(), *(writer.names[size] for size in program.given)]
        if self.heap.numbers:
            parameters.append(BLOCKS_PARAMETER)
            arguments.append(f"tw_arguments[{len(program.arguments) + 1}]")
        parameters += ["struct tw_pool *tw_pool", "char *tw_threads", "int64_t tw_thread_bytes"]
        name = self.definitions.function(f"{stem}_body", parameters, body_text)
        return entry, name, arguments

    def _sizes(self) -> str:
        return "".join(
            f"  const int64_t {self.writer.names[s]} = tw_sizes[{n}];\n" for n, s in enumerate(self.program.given)
        )

    @property
    def fixed_bytes(self) -> tuple[int, int] | None:
        """Returns the bytes that `Module` has under this name."""
        workspace, packed = sum(self._parts(), ZERO), self.packed.size
        return None if workspace.terms or packed.terms or self.heap.numbers else (workspace.offset, packed.offset)

    def _parts(self) -> list[Index]:
        return [greatest(ZERO, *(a.size for a in arenas)) for arenas in (self.shared, self.definitions.task_arenas)]

    def _bytes(self) -> list[str]:
        """Returns the shared part of the workspace, each thread's, and the distance from one thread's to the next.

        A processor prefetches beyond the end of a copy that it writes, and must not take another thread's lines.
        """
        shared, private = self._parts()
        return [self.writer.text(size) for size in (shared, private, private + least(2 * private, _MAX_THREAD_GAP))]

    def _entry(self, entry: str, function: str, arguments: Sequence[str]) -> str:
        shared, _, stride = self._bytes()
        call = f"{function}({', '.join([*arguments, 'tw_pool', f'(char *)tw_memory + ({shared})', stride])})"
        parameters = "void **tw_arguments, const int64_t *tw_sizes, void *tw_memory, struct tw_pool *tw_pool"
        return f"int {entry}({parameters}) {{\n{self._sizes()}  return {call};\n}}\n"

    def _workspace(self) -> str:
        """Defines `tw_workspace`, whose result is negative if the bytes cannot be counted in 64 bits."""
        shared, private, stride = self._bytes()
        buffers = dict.fromkeys(
            buffer for arena in (*self.shared, *self.definitions.task_arenas) for buffer in arena.offsets
        )
        checks = ""
        for buffer in buffers:
            extents = [self.printer.index(n) if n.terms else f"{n.offset}.0" for n in buffer.shape]
            if any(n.terms for n in buffer.shape) or math.prod(n.offset for n in buffer.shape) > 1 << 40:
                checks += f"  if ({' * '.join(['(double)tw_threads', *extents])} > 0x1p52) return -1;\n"
        total = f"{shared} + (int64_t)({private}) + (tw_threads - 1) * (int64_t)({stride})"
        heading = "int64_t tw_workspace(const int64_t *tw_sizes, int tw_threads)"
        return f"{heading} {{\n{self._sizes()}{checks}  return {total};\n}}\n"
