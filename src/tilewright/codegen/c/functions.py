"""Prints a CPU's statements as C functions. Each parallel loop becomes a task, which is a function of its own."""

import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial

from tilewright.codegen.c.calls import write_call
from tilewright.codegen.c.heap import BLOCKS_PARAMETER, Heap
from tilewright.codegen.c.instructions import Instructions
from tilewright.codegen.c.names import Identifiers, c_type
from tilewright.codegen.c.prelude import OUT_OF_LINE
from tilewright.codegen.c.scalar import INFIX, bare
from tilewright.codegen.c.setups import RELEASE, STATE, Setups
from tilewright.codegen.c.statements import StatementWriter
from tilewright.codegen.c.vectors import VectorPrinter
from tilewright.codegen.c.writer import Writer
from tilewright.ir.bounds import interval, ranges_of, simplify
from tilewright.ir.buffer import LOCAL, REGISTER, Buffer
from tilewright.ir.calls import Callee, HostCall
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Load, Op, can_fail
from tilewright.ir.index import ONE, ZERO, Index, ceil_div, greatest, has_data, index, product
from tilewright.ir.intrinsic import MULTIPLY_ADD, PLACEHOLDER, with_values
from tilewright.ir.node import find
from tilewright.ir.stmt import Body, Fail, If, Loop, Measure, Stmt, Store, While, temporaries_of
from tilewright.lower.branch_free import RareIf
from tilewright.lower.filters import STRIP, Compress
from tilewright.lower.flatten import IntrinsicCall, is_task, written_in
from tilewright.lower.heap import Reserve
from tilewright.lower.multiply_add import FusedProduct
from tilewright.lower.outlining import Outlined
from tilewright.lower.setups import Setup
from tilewright.lower.storage import element_count
from tilewright.lower.vectorize.nodes import (
    Assign,
    Let,
    LikelyIf,
    Prefetch,
    Replayed,
    Scatter,
    SteppedLoop,
    VectorStore,
)

ALIGNMENT = 64
_STACK_BYTES = {LOCAL: 32 << 10, REGISTER: 32 << 10}
_SMALL_BYTES = 1 << 10


@dataclass
class Arena:
    """Lays out buffers that share one allocation."""

    offsets: dict[Buffer, Index] = field(default_factory=dict)
    size: Index = ZERO

    def add(self, buffer: Buffer) -> None:
        """Makes room for a buffer at the end, unless it is there already."""
        if buffer not in self.offsets:
            self.offsets[buffer] = self.size
            self.size += ceil_div(element_count(buffer) * buffer.dtype.itemsize, ALIGNMENT) * ALIGNMENT


class Definitions:
    """Collects the definitions of a module, each after those that it uses."""

    def __init__(self, names: Identifiers) -> None:
        self.all: list[str] = []
        self.task_arenas: list[Arena] = []
        """The memory that each task needs for one thread."""
        self.callees: dict[Callee, int] = {}
        """The number by which the host knows each function that is called."""
        self.heap = Heap()
        self.setups = Setups()
        self._names = names
        self._by_text: dict[str, str] = {}

    def define(self, stem: str, definition: Callable[[str], str]) -> str:
        """Adds what `definition` gives for a new name, and returns that name. Code is not repeated for other names."""
        text = self._names.numbered(definition("tw_"))
        if text not in self._by_text:
            self._by_text[text] = f"tw_{self._names.new(stem)}"
            self.all.append(definition(self._by_text[text]))
        return self._by_text[text]

    def function(self, stem: str, parameters: Iterable[str], body: str) -> str:
        """Defines a function that returns a status and is never inlined. Returns its name."""
        formals = ", ".join(parameters) or "void"
        return self.define(stem, lambda name: f"{OUT_OF_LINE} int {name}({formals}) {{\n{body}\n}}\n")


def pointer_parameter(buffer: Buffer, name: str, written: bool) -> str:
    """Declares the parameter through which a function reaches an array."""
    return f"{'' if written else 'const '}{c_type(buffer.dtype)} *restrict {name}"


def _is_compound_assignment(store: Store) -> bool:
    match store.value:
        case Op(name, (first, term)) if name in INFIX and first == store.target:
            return store.buffer.dtype != BOOL and not isinstance(term, FusedProduct) and not can_fail(store)
    return False


class FunctionWriter(StatementWriter):
    """Writes the statements of one function. The temporaries that are not on its stack are in `arena`."""

    def __init__(self, printer: VectorPrinter, stem: str, definitions: Definitions, is_in_task: bool = False) -> None:
        """Starts a function. Inside a task, parallel loops run serially."""
        super().__init__(Writer(printer))
        self.printer = printer
        self.stem = stem
        self.definitions = definitions
        self.is_in_task = is_in_task
        self.arena = Arena()
        self._has_setups = False

    def text(self, body: Body, temporaries: Sequence[Buffer] = ()) -> str:
        """Returns the body of a function that runs some statements and returns a status."""
        self._body(body, temporaries)
        self.writer.line("return 0;")
        return f"  {STATE}\n{self.writer.lines}" if self._has_setups else self.writer.lines

    def _release(self) -> None:
        """Undoes any setup before code runs that knows nothing of it."""
        if self.definitions.setups.definitions:
            self._has_setups = True
            self.writer.line(RELEASE)

    def _declare(self, buffer: Buffer) -> None:
        writer, printer, count = self.writer, self.printer, element_count(buffer).constant
        if buffer.name in self.definitions.heap.numbers:
            self.definitions.heap.declare(writer, buffer)
        elif buffer.name in printer.ranges:  # a measured size
            writer.line(f"int64_t {writer.names[buffer.name]} = 0;")
        elif lanes := printer.variables.get(buffer.name):
            kind = Instructions(printer.prelude, lanes).type(buffer.dtype) if lanes > 1 else c_type(buffer.dtype)
            names = (printer.variable(buffer, number) for number in range((count or 0) // lanes))
            writer.line(f"{kind} {', '.join(names)};")
        elif count is not None and count * buffer.dtype.itemsize <= _STACK_BYTES.get(buffer.memory, _SMALL_BYTES):
            writer.line(f"_Alignas({ALIGNMENT}) {c_type(buffer.dtype)} {writer.names[buffer.name]}[{max(count, 1)}];")
        else:
            self.arena.add(buffer)

    def _body(self, body: Body, temporaries: Sequence[Buffer] = ()) -> None:
        for buffer in temporaries:
            self._declare(buffer)
        for node in body:
            self._statement(node)

    def _condition(self, branch: If) -> str:
        text = super()._condition(branch)
        return f"__builtin_expect({text}, 1)" if isinstance(branch, LikelyIf) else text

    def _statement(self, node: Stmt) -> None:
        writer, printer = self.writer, self.printer
        match node:
            case Assign() | VectorStore() | Scatter():
                writer.line("\n".join(printer.statement(node)))
            case Compress(buffer, _, Load() as source, bits=bits):
                whole = Instructions(printer.prelude, printer.prelude.target.vector_bytes // buffer.dtype.itemsize)
                operands = printer.pointer(node.target), printer.pointer(source), printer.value(bits)
                writer.line(f"{whole.compress(buffer.dtype, STRIP)}({', '.join(operands)});")
            case Store(_, _, Op(name, (_, term))) if _is_compound_assignment(node):
                writer.line(f"{printer.element(node.target)} {INFIX[name]}= {bare(printer.value(term))};")
            case If(condition, [Fail(failure)], []):
                writer.line(f"if (__builtin_expect({bare(printer.value(condition))}, 0)) {printer.stop(failure)}")
            case Replayed():
                self._replayed(node)
            case RareIf(condition, then):
                with writer.braces(f"if (__builtin_expect({bare(printer.value(condition))}, 0))"):
                    writer.line('__asm__ volatile("");')  # which keeps the branch from becoming a select
                    self._body(then)
            case Loop() if is_task(node) and not self.is_in_task:
                self._release()
                self._parallel(node)
            case Setup():
                self._has_setups = True
                self.definitions.setups.write(node, writer)
            case HostCall():
                self._release()
                write_call(writer, node, self.definitions.callees)
            case Measure(size, value):
                writer.line(f"{writer.names[size]} = {writer.text(value)};")
            case Reserve():
                self.definitions.heap.reserve(writer, node)
            case Outlined():
                self._outlined(node)
            case SteppedLoop(runs_once=True) | IntrinsicCall():
                with writer.braces():
                    self._scope((node,))
            case SteppedLoop():
                with printer.divisors.prepared_for(node, writer):
                    self._stepped(node)
            case Loop() | While():
                with printer.divisors.prepared_for(node, writer):
                    super()._statement(node)
            case Let():
                self._let(node)
            case Prefetch(buffer, offset):
                writer.line(f"__builtin_prefetch(&{writer.names[buffer.name]}[{writer.text(offset)}]);")
            case _:
                super()._statement(node)

    def _scope(self, body: Body, temporaries: Sequence[Buffer] = ()) -> None:
        match body:
            case [SteppedLoop() as loop] if loop.runs_once and not temporaries:
                self.writer.line(f"const int64_t {self.writer.names[loop.axis.name]} = {self.writer.text(loop.start)};")
                with self.writer.knowing(ranges_of([loop.axis])):
                    self._body(loop.body)
            case [IntrinsicCall() as call] if not temporaries:
                self._call(call)
            case _:
                super()._scope(body, temporaries)

    def _replayed(self, node: Replayed) -> None:
        writer, printer = self.writer, self.printer
        printer.replay = label = writer.names.new("replay")
        with writer.braces(f"if ({self._condition(node)})"):
            self._scope(node.then)
        printer.replay = None
        with writer.braces("else"):
            writer.line(f"{label}:;")
            self._scope(node.otherwise)

    def _stepped(self, loop: SteppedLoop) -> None:
        heading = self._heading(loop.axis.name, loop.start, loop.stop, loop.step)
        with self.writer.braces(heading), self.writer.knowing(ranges_of([loop.axis])):
            self._body(loop.body)

    def _let(self, let: Let) -> None:
        self.writer.line(f"const int64_t {self.writer.names[let.name]} = {self.writer.text(let.value)};")
        low, high = interval(let.value, self.writer.ranges)
        with self.writer.knowing({let.name: (index(int(max(low, -(1 << 63)))), index(int(min(high, 1 << 63))))}):
            self._body(let.body)

    def _call(self, call: IntrinsicCall) -> None:
        printer, intrinsic = self.printer, call.intrinsic
        texts = []
        for (name, position), element in zip(intrinsic.placeholders, call.elements, strict=True):
            lanes = intrinsic.operand(name).lanes
            if position is None:
                texts.append(f"({printer.pointer(element)})")
            else:
                texts.append(printer.vector(element, lanes) if lanes > 1 else printer.element(element))
        code = intrinsic.code
        total = intrinsic.operands[-1]
        for combiner, word in MULTIPLY_ADD.items():
            if word in code:
                dtype = intrinsic.meaning.buffers[total.name].dtype
                helper = Instructions(printer.prelude, total.lanes).multiply_add(combiner, dtype, call.may_fuse)
                code = code.replace(word, helper)
        remaining = iter(texts)
        values = dict(zip(intrinsic.values, map(printer.value, call.values), strict=True))
        self.writer.line(with_values(PLACEHOLDER.sub(lambda _: next(remaining), code), values).strip())

    def _outlined(self, part: Outlined) -> None:
        function = FunctionWriter(self.printer, self.stem, self.definitions, is_in_task=True)
        function.arena = self.arena
        body = function.text(part.body)
        parameters = self._captured(part, body, [buffer.name for buffer in self.arena.offsets])
        name = self.definitions.function(f"{self.stem}_part", parameters.values(), body)
        self._checked_call(f"{name}({', '.join(parameters)})", part)

    def _parallel(self, loop: Loop) -> None:
        """Defines a task as a function of what the loop uses, and calls it through a closure."""
        writer = self.writer
        extents = [simplify(greatest(axis.extent, 0), writer.ranges) for axis in loop.axes]
        task = FunctionWriter(self.printer, self.stem, self.definitions, is_in_task=True)
        body = task._task_body(loop, extents)
        offsets = [writer.text(offset) for offset in task.arena.offsets.values()]
        fields = self._captured(loop, " ".join([body, *offsets]))
        private = [pointer_parameter(buffer, writer.names[buffer.name], True) for buffer in task.arena.offsets]
        parameters = [*fields.values(), *private, "int64_t tw_first", "int64_t tw_stop"]
        function = self.definitions.function(f"{self.stem}_{loop.name}_loop", parameters, body)
        heap = self.definitions.heap
        heap.is_used_by_tasks |= "tw_blocks" in fields
        closure = partial(_closure_text, function, fields, offsets, heap.row)
        stem = self.definitions.define(f"{self.stem}_{loop.name}_task", closure)
        self.definitions.task_arenas.append(task.arena)
        with writer.braces():
            values = ", ".join([*fields, "tw_threads", "tw_thread_bytes"])
            writer.line(f"struct {stem}_closure tw_closure = {{{values}}};")
            count = writer.text(product(extents))
            self._checked_call(f"tw_pool->parallel_for(tw_pool, {count}, {stem}, &tw_closure)", loop)

    def _checked_call(self, call: str, callee: Stmt) -> None:
        if not can_fail(callee):
            self.writer.line(f"{call};")
            return
        status = self.writer.names.new("status")
        self.writer.line(f"const int {status} = {call};\nif ({status}) return {status};")

    def _captured(self, node: Stmt, text: str, allocated: Collection[str] = ()) -> dict[str, str]:
        """Declares, by identifier, what a statement's text uses from outside. The `allocated` buffers count too."""
        names = self.writer.names
        words = set(re.findall(r"\w+", text))
        own = {buffer.name for buffer in temporaries_of(node)}.difference(allocated)
        variables = (names[name] for name in (*self.writer.ranges, *sorted(node.variables)) if name not in own)
        fields = {name: f"int64_t {name}" for name in variables if name in words}
        if "tw_pool" in words:
            fields["tw_pool"] = "struct tw_pool *tw_pool"
        if "tw_blocks" in words:
            fields["tw_blocks"] = BLOCKS_PARAMETER
        written = written_in(node)
        accesses: list[Load | Store | Prefetch] = [*find(Load, node), *find(Store, node), *find(Prefetch, node)]
        for buffer in dict.fromkeys(access.buffer for access in accesses if access.buffer.name not in own):
            name = names[buffer.name]
            if buffer.name in self.printer.variables:
                fields[name] = f"{c_type(buffer.dtype)} {name}"
            else:
                fields[name] = pointer_parameter(buffer, name, buffer.name in written)
        return fields

    def _task_body(self, loop: Loop, extents: Sequence[Index]) -> str:
        writer, printer = self.writer, self.printer
        heading = "for (int64_t tw_n = tw_first; tw_n < tw_stop; tw_n++)"
        with printer.divisors.prepared_for(loop, writer), writer.braces(heading):
            for position, axis in enumerate(loop.axes):
                inner = product(extents[position + 1 :])
                number = "tw_n" if inner == ONE else f"tw_n / {printer.index(inner)}"
                number += f" % {printer.index(extents[position])}" if position else ""
                start = "" if axis.start == ZERO else f"{printer.index(axis.start)} + "
                writer.line(f"const int64_t {writer.names[axis.name]} = {start}{number};")
            with writer.knowing(ranges_of(axis for axis in loop.axes if not has_data(axis.extent))):
                self._body(loop.body, loop.temporaries)
        return self.text(())


def _closure_text(function: str, fields: Mapping[str, str], offsets: Sequence[str], row: int, stem: str) -> str:
    """Returns the closure of a task, and the function that the pool calls. `offsets` are in a thread's own memory."""
    members = "".join(f"  {field.replace('restrict ', '')};\n" for field in fields.values())
    locals_ = "".join(f"  {field.replace('restrict ', '')} = tw_c->{name};\n" for name, field in fields.items())
    if "tw_blocks" in fields:
        locals_ += f"  tw_blocks += tw_thread * {row};\n"
    own = [f"(void *)(tw_c->tw_threads + tw_thread * tw_c->tw_thread_bytes + {offset})" for offset in offsets]
    return f"""struct {stem}_closure {{
{members}  char *tw_threads;
  int64_t tw_thread_bytes;
}};

static int {stem}(void *tw_closure, int64_t tw_first, int64_t tw_stop, int tw_thread) {{
  const struct {stem}_closure *tw_c = tw_closure;
{locals_}  return {function}({", ".join([*fields, *own, "tw_first", "tw_stop"])});
}}
"""
