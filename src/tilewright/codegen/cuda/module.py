"""Prints a program as CUDA kernels, and keeps the control flow around them for the host."""

import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace

from tilewright.analysis.transfers import Transfer, by_value, transfers
from tilewright.codegen.c.names import Identifiers
from tilewright.codegen.c.writer import Writer
from tilewright.codegen.cuda.calls import aligned_operands
from tilewright.codegen.cuda.hoisting import HoistingPrinter
from tilewright.codegen.cuda.kernels import KernelWriter
from tilewright.codegen.cuda.producers import ProducerKernelWriter
from tilewright.codegen.cuda.scalar import HEADER, CudaPrelude, respelled
from tilewright.ir.bounds import ranges_of, size_ranges
from tilewright.ir.buffer import Buffer
from tilewright.ir.conditions import variable_bounds
from tilewright.ir.expr import Constraint, Failure, conjuncts
from tilewright.ir.index import ZERO, Expr, Index, has_data, index
from tilewright.ir.intrinsic import LANE
from tilewright.ir.node import find
from tilewright.ir.operators import OPERATORS, library_name
from tilewright.ir.program import FixedParameter, Program
from tilewright.ir.stmt import Body, If, Loop, Stmt, map_bodies
from tilewright.lower.flatten import IntrinsicCall
from tilewright.lower.gpu.producers import all_read, all_written, staged_buffers
from tilewright.lower.gpu.tensor_maps import BulkCopy
from tilewright.lower.pipeline import lower
from tilewright.lower.storage import element_count
from tilewright.lower.vectorize.moves import Move
from tilewright.lower.weights import split_packing
from tilewright.targets.gpu import THREAD_LEVEL, Gpu

_WORDS = """
and and_eq bitand bitor catch char8_t char16_t char32_t class compl concept consteval constinit const_cast co_await
co_return co_yield decltype delete dynamic_cast explicit export friend mutable namespace new noexcept not not_eq
operator or or_eq private protected public reinterpret_cast requires static_cast template this throw try typeid
typename using virtual xor xor_eq threadIdx blockIdx blockDim gridDim warpSize uint2 uint4
atomicAdd atomicAnd atomicCAS atomicMax atomicMin atomicOr atomicXor
"""
MATH_FUNCTIONS = tuple(
    library_name(name) + suffix
    for name in (*(name for name, operator in OPERATORS.items() if operator.kinds == "f"), "abs", "pow", "fma")
    if name not in ("div", "maximum", "minimum", "sigmoid")
    for suffix in (("",) if name in ("isnan", "isinf", "isfinite", "signbit") else ("", "f"))
)


@dataclass(frozen=True)
class CudaModule:
    """Holds the CUDA of a program, and what the host needs in order to run it."""

    source: str
    failures: tuple[Failure, ...]
    gpu: Gpu
    host: Program
    """Control flow around launches. Its arguments have strides."""
    scratch: Mapping[Buffer, Index]
    """The temporaries in global memory, each with its number of elements."""
    transfers: tuple[Transfer, ...]
    scalars: frozenset[str]
    """The arguments that are passed by value."""
    alignments: Mapping[str, int]
    """The bytes to which the first element of an array must be aligned, where that is more than its own size."""
    packing: Body = ()
    """What runs once on each GPU, since it depends only on frozen arrays."""
    packed: frozenset[str] = frozenset()
    """The temporaries that it fills, which stay there."""


class _CudaIdentifiers(Identifiers):
    """Chooses identifiers that are safe in CUDA."""

    def __getitem__(self, name: str) -> str:
        if name == LANE:
            return "(int)((threadIdx.y * blockDim.x + threadIdx.x) % 32)"
        return f"(int){name}" if name in THREAD_LEVEL else super().__getitem__(name)

    def new(self, stem: str) -> str:
        """Returns an identifier without the prefixes of NVRTC's many macros."""
        return super().new(f"v{stem}" if re.match(r"cuda|CU|NV", stem) else stem)


def _limits(condition: Expr, program: Program) -> dict[str, tuple[Index, Index]]:
    """Returns the ranges of the sizes that a condition bounds by constants, so that indices may fit 32 bits."""
    sides = [side for each in conjuncts(condition) if isinstance(each, Constraint) for side in each.sides]
    stops = ((size, stop) for size in program.hints for stop in variable_bounds(sides, size)[1])
    return {size: (ZERO, stop - 1) for size, stop in stops if not stop.terms and stop.offset > 0}


def emit_cuda(program: Program, gpu: Gpu, original: Program, frozen: Collection[str] = ()) -> CudaModule:
    """Lowers a scheduled program and prints it. The transfers are found in `original`, its unscheduled form."""
    flat = lower(program, gpu)
    names = _CudaIdentifiers(f"{_WORDS} {' '.join(MATH_FUNCTIONS)}")
    printer = HoistingPrinter(CudaPrelude(gpu), names, dict.fromkeys(by_value(original), 1))
    writer = Writer(printer)
    kernels: list[str] = []
    scratch = {buffer: element_count(buffer) for buffer in flat.temporaries}

    def visit(node: Stmt) -> Stmt:
        if isinstance(node, Loop) and node.thread:
            name = "tw_" + writer.names.new(f"{program.name}_{len(kernels)}")
            text, launch = (ProducerKernelWriter if staged_buffers(node) else KernelWriter)(
                printer, node, flat, scratch
            ).write(name)
            kernels.append(text)
            return launch
        scratch.update({buffer: element_count(buffer) for buffer in getattr(node, "temporaries", ())})
        known: dict[str, tuple[Index, Index]] = {}
        if isinstance(node, If) and (limits := _limits(node.condition, program)):
            with writer.knowing(limits):
                then = tuple(map(visit, node.then))
            return replace(node, then=then, otherwise=tuple(map(visit, node.otherwise)))
        if isinstance(node, Loop):
            for axis in node.axes:
                is_known = not has_data(axis.start) and not has_data(axis.stop)
                known |= ranges_of([axis]) if is_known else {axis.name: (index(-(1 << 63)), index(1 << 63))}
        with writer.knowing(known):
            return map_bodies(node, lambda body: tuple(map(visit, body)))

    with writer.knowing(size_ranges(program)):
        # Without the user's own objects, it can be cached and sent to other processes.
        parameters = tuple(replace(p, default=None) for p in flat.parameters if not isinstance(p, FixedParameter))
        once, rest = split_packing(flat, frozen, all_read, all_written)
        packing = tuple(map(visit, once))
        host = replace(flat, parameters=parameters, body=tuple(map(visit, rest.body)))
    wide = [(move.bytes, element) for move in find(Move, flat) for element in (move.source, move.target)]
    wide += [pair for call in find(IntrinsicCall, flat) for pair in aligned_operands(call)]
    alignments = {element.buffer.name: size for size, element in sorted(wide, key=lambda pair: pair[0])}
    alignments |= {copy.tensor_map.array: gpu.vector_bytes for copy in find(BulkCopy, flat)}
    texts = (call.intrinsic.definitions for call in find(IntrinsicCall, flat))
    definitions = dict.fromkeys(part + "\n" for text in texts for part in re.split(r"\n\n(?=static )", text))
    source = respelled("\n".join([HEADER, printer.prelude.text + "\n", *definitions, *kernels]))
    return CudaModule(
        source,
        tuple(printer.failures),
        gpu,
        host,
        scratch,
        tuple(transfers(original)),
        by_value(original),
        alignments,
        packing,
        frozenset(all_written(*once).intersection(buffer.name for buffer in flat.temporaries)),
    )
