"""A program as a C file with the kernel's calling convention.

    int64_t tw_workspace(const int64_t *sizes, int threads);
    int tw_kernel(void **arguments, const int64_t *sizes, void *workspace, struct tw_pool *pool);

A kernel allocates nothing. It returns 0, or the number of its failure. What it computes from frozen arrays
alone is split off into `tw_pack`, which has the same signature and fills `tw_packed(sizes)` bytes. Both
then take a pointer to those bytes after the program's own arguments.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain

from tilewright.codegen.c.elementary import scalar_forms
from tilewright.codegen.c.functions import Arena, Function, pointer_parameter, written_in
from tilewright.codegen.c.names import Identifiers
from tilewright.codegen.c.vectorize import vector_run
from tilewright.codegen.c.writer import Spill, Writer
from tilewright.ir.bounds import size_ranges
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr import Failure, can_fail, negation
from tilewright.ir.index import ZERO, greatest
from tilewright.ir.intrinsic import PLACEHOLDER, Intrinsic
from tilewright.ir.node import N, find
from tilewright.ir.program import Program
from tilewright.ir.stmt import Block, Body, Fail, If, Stmt, map_bodies, read_by, temporaries_of, touched_by
from tilewright.lower.flatten import Call
from tilewright.lower.pipeline import lower
from tilewright.targets.base import Target
from tilewright.targets.cpu import Cpu
from tilewright.targets.intrinsics.catalog import lacking

_HEADER = """#include <stdint.h>

struct tw_pool {
  int (*parallel_for)(struct tw_pool *, int64_t count, int (*task)(void *, int64_t, int64_t, int), void *closure);
  int threads;
};
"""
_FLAGS = ("-std=gnu11", "-O2", "-w", "-fwrapv", "-fno-math-errno", "-fno-strict-aliasing")


@dataclass(frozen=True)
class Module:
    source: str
    flags: tuple[str, ...]
    failures: tuple[Failure, ...]
    link: tuple[str, ...] = ()
    """The flags that have to follow the source."""
    reads: frozenset[str] = frozenset()
    """The arrays that a call still needs once the packing is done."""
    packs: bool = False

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
    checks = tuple(If(negation(required.condition), (Fail(required.failure),)) for required in program.requirements)
    flat = lower(runnable(program, target), partial(vector_run, target))
    intrinsics = list(dict.fromkeys(call.intrinsic for call in find(Call, flat)))
    foreign = "\n".join(PLACEHOLDER.sub("", intrinsic.code) + intrinsic.definitions for intrinsic in intrinsics)
    packing = _packing(flat, frozen)
    flat = replace(flat, body=checks + _without(flat.body, packing))
    spilled: frozenset[str] = frozenset()
    while True:
        writer = Writer(target, spilled, Identifiers(foreign))
        writer.scalar.own_functions = scalar_forms(writer.prelude, flat)
        try:
            with writer.knowing(size_ranges(program)):
                source = _Source(writer, flat, packing).text(intrinsics)
        except Spill as spill:
            spilled |= {spill.args[0]}
            continue
        contraction = f"-ffp-contract={'fast' if program.fastmath else 'off'}"
        flags = chain(_FLAGS, [contraction], target.flags, *sorted({intrinsic.flags for intrinsic in intrinsics}))
        link = chain(*dict.fromkeys(intrinsic.link for intrinsic in intrinsics))
        return Module(
            source, tuple(flags), tuple(writer.scalar.failures), tuple(link), touched_by(*flat.body), bool(packing)
        )


def runnable(node: N, target: Target) -> N:
    """An instruction that the target lacks runs through its meaning, which is the block's own body."""
    node = map_bodies(node, lambda body: tuple(runnable(child, target) for child in body))
    if isinstance(node, Block) and node.intrinsic and lacking(target, node.intrinsic):
        return replace(node, intrinsic=None)
    return node


def _without(body: Body, gone: Body) -> Body:
    kept = (node for node in body if not any(node is other for other in gone))
    return tuple(replace(node, then=_without(node.then, gone)) if isinstance(node, If) else node for node in kept)


def _in_order(body: Body) -> list[Stmt]:
    """The statements of a body. Those of a branch count too, if nothing outside it sees what they write."""
    order: list[Stmt] = []
    for node in body:
        if isinstance(node, If) and not node.condition.variables:
            outside = touched_by(node.condition, *node.otherwise, *(other for other in body if other is not node))
            order.append(replace(node, then=()))
            order += (s if written_in(s).isdisjoint(outside) else If(node.condition, (s,)) for s in node.then)
        else:
            order.append(node)
    return order


def _packing(program: Program, frozen: Collection[str]) -> Body:
    """The statements that fill temporaries from frozen arrays alone."""
    order = _in_order(program.body)
    chosen = [
        node for node in order if frozen and not node.variables and not can_fail(node) and not isinstance(node, If)
    ]
    temporaries = {buffer.name for buffer in program.temporaries if not any(n.variables for n in buffer.shape)}
    while True:
        rest = [node for node in order if not any(node is other for other in chosen)]
        constant = temporaries - written_in(*rest)
        kept = [
            node
            for node in chosen
            if written_in(node) <= (own := {buffer.name for buffer in temporaries_of(node)}) | constant
            and read_by(node) <= own.union(frozen, constant)
            and written_in(node).isdisjoint(read_by(*(s for s in order[: order.index(node)] if s in rest)))
        ]
        if len(kept) == len(chosen):
            return tuple(kept)
        chosen = kept


class _Source:
    def __init__(self, writer: Writer, program: Program, packing: Body) -> None:
        self.writer, self.program, self.packing = writer, program, packing
        self.packed = Arena()
        for buffer in program.temporaries:
            if buffer.name in written_in(*packing):
                self.packed.add(buffer)
        self.definitions: list[str] = []
        self.shared: list[Arena] = []
        self.private: list[Arena] = []

    def text(self, intrinsics: Sequence[Intrinsic]) -> str:
        program = self.program
        temporaries = [buffer for buffer in program.temporaries if buffer not in self.packed.offsets]
        functions = [self._function("tw_kernel", program.name, program.body, temporaries)]
        if self.packing:
            functions.append(self._function("tw_pack", f"{program.name}_pack", self.packing, ()))
        entries = [self._entry(*function) for function in functions]
        if self.packing:
            entries.append(
                f"int64_t tw_packed(const int64_t *tw_sizes) {{ return {self.writer.text(self.packed.size)}; }}\n"
            )
        entries.append(self._workspace())
        headers = [f"#include {name}" for name in dict.fromkeys(h for each in intrinsics for h in each.headers)]
        foreign = [*headers, *dict.fromkeys(f"{each.definitions}\n" for each in intrinsics if each.definitions)]
        if headers or any("#" in text for text in foreign):
            foreign += [f"#undef {name}" for name in self.writer.names.given]
        return "\n".join([_HEADER, *foreign, self.writer.prelude.text + "\n", *self.definitions, *entries])

    def _function(self, entry: str, stem: str, body: Body, temporaries: Sequence[Buffer]) -> tuple[str, str, list[str]]:
        """Defines the function behind an entry point. Returns its name and what the entry point passes to it."""
        writer, program = self.writer, self.program
        function = Function(writer, stem, self.definitions, self.private)
        lines = function.lines(body, temporaries)
        self.shared.append(function.arena)
        packed = f"(char *)tw_arguments[{len(program.arguments)}]"
        places = {buffer: f"tw_arguments[{n}]" for n, buffer in enumerate(program.arguments)}
        for base, arena in (packed, self.packed), ("(char *)tw_memory", function.arena):
            places |= {buffer: f"(void *)({base} + {writer.text(offset)})" for buffer, offset in arena.offsets.items()}
        used, written = touched_by(*body), written_in(*body)
        places = {buffer: place for buffer, place in places.items() if buffer.name in used}
        parameters = [pointer_parameter(buffer, writer.names[buffer.name], buffer.name in written) for buffer in places]
        parameters += [f"int64_t {writer.names[name]}" for name in program.hints]
        parameters += ["struct tw_pool *tw_pool", "char *tw_threads", "int64_t tw_thread_bytes"]
        name = f"tw_{writer.names.new(stem)}_body"
        body_text = "\n".join(lines)
        self.definitions.append(
            f"static __attribute__((noinline)) int {name}({', '.join(parameters)}) {{\n{body_text}\n}}\n"
        )
        return entry, name, [*places.values(), *(writer.names[size] for size in program.hints)]

    def _sizes(self) -> str:
        return "".join(
            f"  const int64_t {self.writer.names[s]} = tw_sizes[{n}];\n" for n, s in enumerate(self.program.hints)
        )

    def _bytes(self) -> list[str]:
        """The shared part of the workspace, and each thread's."""
        return [
            self.writer.text(greatest(ZERO, *(arena.size for arena in arenas)))
            for arenas in (self.shared, self.private)
        ]

    def _entry(self, entry: str, function: str, arguments: Sequence[str]) -> str:
        shared, private = self._bytes()
        call = f"{function}({', '.join([*arguments, 'tw_pool', f'(char *)tw_memory + ({shared})', private])})"
        parameters = "void **tw_arguments, const int64_t *tw_sizes, void *tw_memory, struct tw_pool *tw_pool"
        return f"int {entry}({parameters}) {{\n{self._sizes()}  return {call};\n}}\n"

    def _workspace(self) -> str:
        """Negative if the bytes cannot be counted in 64 bits."""
        shared, private = self._bytes()
        buffers = dict.fromkeys(buffer for arena in (*self.shared, *self.private) for buffer in arena.offsets)
        checks = ""
        for buffer in buffers:
            extents = [self.writer.scalar.index(n) if n.terms else f"{n.offset}.0" for n in buffer.shape]
            if any(n.terms for n in buffer.shape) or math.prod(n.offset for n in buffer.shape) > 1 << 40:
                checks += f"  if ({' * '.join(['(double)tw_threads', *extents])} > 0x1p52) return -1;\n"
        total = f"{shared} + tw_threads * (int64_t)({private})"
        heading = "int64_t tw_workspace(const int64_t *tw_sizes, int tw_threads)"
        return f"{heading} {{\n{self._sizes()}{checks}  return {total};\n}}\n"
