"""Statements as C functions. Each parallel loop becomes a task of its own."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tilewright.codegen.c.control import ControlFlow
from tilewright.codegen.c.names import c_type
from tilewright.codegen.c.scalar import INFIX, bare
from tilewright.codegen.c.vectorize import VectorLoop, can_vectorize
from tilewright.codegen.c.vectors import Vectors
from tilewright.codegen.c.writer import Spill, Variables, Writer
from tilewright.ir.bounds import ranges_of, simplify
from tilewright.ir.buffer import LOCAL, REGISTER, Buffer
from tilewright.ir.dtypes import BOOL
from tilewright.ir.expr import Load, Op, can_fail
from tilewright.ir.index import ONE, ZERO, Index, ceil_div, greatest, has_data, index, product
from tilewright.ir.intrinsic import MULTIPLY_ADD, PLACEHOLDER
from tilewright.ir.node import find
from tilewright.ir.stmt import Body, Loop, Stmt, Store, temporaries_of, written_by
from tilewright.lower.flatten import Call
from tilewright.lower.multiply_add import FusedProduct
from tilewright.lower.storage import element_count
from tilewright.targets.gpu import THREAD_LEVEL

ALIGNMENT = 64
_STACK_BYTES = {LOCAL: 32 << 10, REGISTER: 32 << 10}
_SMALL_BYTES = 1 << 10
_MAX_VARIABLES = 64


@dataclass
class Arena:
    """Buffers that share one allocation."""

    offsets: dict[Buffer, Index] = field(default_factory=dict)
    size: Index = ZERO

    def add(self, buffer: Buffer) -> None:
        if buffer not in self.offsets:
            self.offsets[buffer] = self.size
            self.size += ceil_div(element_count(buffer) * buffer.dtype.itemsize, ALIGNMENT) * ALIGNMENT


def pointer_parameter(buffer: Buffer, name: str, written: bool) -> str:
    return f"{'' if written else 'const '}{c_type(buffer.dtype)} *restrict {name}"


def written_in(*roots: Stmt) -> set[str]:
    """With all that intrinsics are given, unless they only read it."""
    written = set(written_by(*roots))
    for call in find(Call, *roots):
        outputs = written_by(call.intrinsic.meaning)
        uses = zip(call.intrinsic.placeholders, call.elements, strict=True)
        written.update(element.buffer.name for (name, _), element in uses if name in outputs)
    return written


def _is_compound_assignment(store: Store) -> bool:
    match store.value:
        case Op(name, (first, term)) if name in INFIX and first == store.target:
            return store.buffer.dtype != BOOL and not isinstance(term, FusedProduct) and not can_fail(store)
    return False


class Function(ControlFlow):
    """Writes the statements of one function. The temporaries that are not on its stack are in `arena`."""

    def __init__(self, writer: Writer, stem: str, tasks: list[str] | None, task_arenas: list[Arena]) -> None:
        super().__init__(writer)
        self.stem = stem
        self.tasks = tasks
        """The definitions of the tasks so far. None inside a task, where parallel loops run serially."""
        self.task_arenas = task_arenas
        self.arena = Arena()

    def lines(self, body: Body, temporaries: Sequence[Buffer] = ()) -> list[str]:
        with self.writer.function() as lines:
            self._body(body, temporaries)
        return lines

    def _declare(self, buffer: Buffer) -> None:
        writer, count = self.writer, element_count(buffer).constant
        lanes = writer.target.lanes(buffer.dtype)
        lanes = lanes if buffer.shape and count and count % lanes == 0 else 1
        held = not buffer.shape or (buffer.memory == REGISTER and count and count <= _MAX_VARIABLES * lanes)
        if held and count and buffer.name not in writer.spilled:
            name = buffer.name
            names = (
                tuple(writer.names[f"{name}'{n}"] for n in range(count // lanes))
                if buffer.shape
                else (writer.names[name],)
            )
            writer.variables[name] = Variables(names, lanes)
            kind = Vectors(writer.prelude, lanes).type(buffer.dtype) if lanes > 1 else c_type(buffer.dtype)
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

    def _statement(self, node: Stmt) -> None:
        writer, value = self.writer, self.writer.scalar.value
        match node:
            case Store(_, _, Op(name, (_, term))) if _is_compound_assignment(node):
                writer.line(f"{writer.element(node.target)} {INFIX[name]}= {bare(value(term))};")
            case Loop(kind="parallel" | "thread") if self.tasks is not None and node.thread not in THREAD_LEVEL:
                self._parallel(node, self.tasks)
            case Loop(kind="vector") if can_vectorize(node):
                VectorLoop(writer, node, self._body).write()
            case Call():
                self._call(node)
            case _:
                self._plain(node)

    def _iteration(self, loop: Loop) -> None:
        outer, last = self.writer.ahead, loop.axes[-1].name
        self.writer.ahead = outer | {name: {last: index(last) + distance} for name, distance in loop.prefetches}
        self._body(loop.body, loop.temporaries)
        self.writer.ahead = outer

    def _call(self, call: Call) -> None:
        writer, intrinsic = self.writer, call.intrinsic
        texts = []
        for (name, position), element in zip(intrinsic.placeholders, call.elements, strict=True):
            lanes = intrinsic.operand(name).lanes
            if position is None:
                texts.append(f"({writer.pointer(element)})")
            else:
                texts.append(writer.vector(element, lanes) if lanes > 1 else writer.element(element))
        remaining, code, total = iter(texts), intrinsic.code, intrinsic.operands[-1]
        for combiner, word in MULTIPLY_ADD.items():
            if word in code:
                vectors, dtype = Vectors(writer.prelude, total.lanes), intrinsic.meaning.buffers[total.name].dtype
                code = code.replace(word, vectors.multiply_add(combiner, dtype, call.may_fuse))
        with writer.braces():
            writer.line(PLACEHOLDER.sub(lambda _: next(remaining), code).strip())

    def _parallel(self, loop: Loop, tasks: list[str]) -> None:
        """The task is a function of what the loop uses, called through a closure."""
        writer, names = self.writer, self.writer.names
        own, written = {buffer.name for buffer in temporaries_of(loop)}, written_in(loop)
        elements = [*find(Load, loop), *(store.target for store in find(Store, loop))]
        buffers = {element.buffer.name: element.buffer for element in elements if element.buffer.name not in own}
        fields = {
            names[name]: f"int64_t {names[name]}" for name in dict.fromkeys((*writer.ranges, *sorted(loop.variables)))
        }
        for name, buffer in buffers.items():
            if name in writer.variables and (buffer.shape or name in written):
                raise Spill(name)
            scalar = f"{c_type(buffer.dtype)} {names[name]}"
            fields[names[name]] = (
                scalar if name in writer.variables else pointer_parameter(buffer, names[name], name in written)
            )
        task = Function(writer, self.stem, None, self.task_arenas)
        extents = [simplify(greatest(axis.extent, 0), writer.ranges) for axis in loop.axes]
        lines = task._task_lines(loop, extents)
        self.task_arenas.append(task.arena)
        stem = "tw_" + names.new(f"{self.stem}_{loop.name}") + "_loop"
        tasks.append(_task_text(writer, stem, fields, task.arena, lines))
        with writer.braces():
            writer.line(
                f"struct {stem}_closure tw_closure = {{{', '.join([*fields, 'tw_threads', 'tw_thread_bytes'])}}};"
            )
            run = f"tw_pool->parallel_for(tw_pool, {writer.text(product(extents))}, {stem}_task, &tw_closure)"
            writer.line(f"int tw_status = {run};\nif (tw_status) return tw_status;" if can_fail(loop) else f"{run};")

    def _task_lines(self, loop: Loop, extents: Sequence[Index]) -> list[str]:
        writer = self.writer
        with writer.function() as lines, writer.braces("for (int64_t tw_n = tw_first; tw_n < tw_stop; tw_n++)"):
            for position, axis in enumerate(loop.axes):
                inner = product(extents[position + 1 :])
                number = "tw_n" if inner == ONE else f"tw_n / {writer.scalar.index(inner)}"
                number += f" % {writer.scalar.index(extents[position])}" if position else ""
                start = "" if axis.start == ZERO else f"{writer.scalar.index(axis.start)} + "
                writer.line(f"const int64_t {writer.names[axis.name]} = {start}{number};")
            with writer.knowing(ranges_of(axis for axis in loop.axes if not has_data(axis.extent))):
                self._body(loop.body, loop.temporaries)
        return lines


def _task_text(writer: Writer, stem: str, fields: Mapping[str, str], arena: Arena, lines: Sequence[str]) -> str:
    private = [pointer_parameter(buffer, writer.names[buffer.name], True) for buffer in arena.offsets]
    parameters = ", ".join([*fields.values(), *private, "int64_t tw_first", "int64_t tw_stop"])
    members = "".join(f"  {field.replace('restrict ', '')};\n" for field in fields.values())
    sizes = sorted(arena.size.variables)
    locals_ = "".join(f"  const int64_t {writer.names[name]} = tw_c->{writer.names[name]};\n" for name in sizes)
    own = [f"(void *)(tw_own + {writer.text(offset)})" for offset in arena.offsets.values()]
    arguments = ", ".join([*(f"tw_c->{name}" for name in fields), *own, "tw_first", "tw_stop"])
    memory = "  char *tw_own = tw_c->tw_threads + tw_thread * tw_c->tw_thread_bytes;\n" if own else ""
    body = "\n".join(lines)
    return f"""static __attribute__((noinline)) int {stem}({parameters}) {{
{body}
}}

struct {stem}_closure {{
{members}  char *tw_threads;
  int64_t tw_thread_bytes;
}};

static int {stem}_task(void *tw_closure, int64_t tw_first, int64_t tw_stop, int tw_thread) {{
  const struct {stem}_closure *tw_c = tw_closure;
{locals_}{memory}  return {stem}({arguments});
}}
"""
