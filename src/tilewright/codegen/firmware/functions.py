"""Prints the functions of firmware: one for each group of tasks, and the one that starts these in turn."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.codegen.c.functions import Arena
from tilewright.codegen.c.names import Identifiers, c_type
from tilewright.codegen.c.prelude import Prelude
from tilewright.codegen.c.scalar import ScalarPrinter, bare
from tilewright.codegen.c.setups import STATE, Setups
from tilewright.codegen.c.statements import StatementWriter
from tilewright.codegen.c.writer import Writer
from tilewright.ir.buffer import GLOBAL, Buffer
from tilewright.ir.expr import Failure, Load, can_fail
from tilewright.ir.index import ONE, index
from tilewright.ir.interning import immutable
from tilewright.ir.intrinsic import DISTANCE, PLACEHOLDER, with_values
from tilewright.ir.nests import nest
from tilewright.ir.node import contains, find, rewrite, splice
from tilewright.ir.program import Program
from tilewright.ir.stmt import Body, Stmt, temporaries_of, touched_by
from tilewright.lower.accelerator.nodes import CoreTasks, ScalarCode
from tilewright.lower.firmware.nodes import ChipCall
from tilewright.lower.flatten import IntrinsicCall
from tilewright.lower.setups import Setup
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.templates import filled


class FirmwareNames(Identifiers):
    """Ends each name with an underscore, which keeps it apart from the macros of a chip's header."""

    def new(self, stem: str) -> str:
        return super().new(f"{stem}_")


class FirmwarePrinter(ScalarPrinter):
    """Prints expressions for the control core, and notes the templates that the description lacks."""

    def __init__(self, prelude: Prelude, names: Identifiers, target: Accelerator) -> None:
        super().__init__(prelude, names)
        self.target = target
        self.missing: dict[str, None] = {}
        self.exit: str | None = None
        """The label at which a task goes on after a failure, so that it leaves no flag set."""
        self.private: frozenset[str] = frozenset()
        """The buffers of scalar code alone, which lie in the main memory wherever they are declared."""

    def required(self, label: str, template: str) -> str:
        """Returns a template, and notes it if it is missing."""
        if not template:
            self.missing[label] = None
        return template

    def element(self, element: Load) -> str:
        buffer = element.buffer
        if buffer.memory == GLOBAL or buffer.name in self.private:
            return super().element(element)
        memory = self.target.memory(buffer.memory)
        start = self.required(f"c, for the memory {memory.name}", memory.c)
        return f"(({c_type(buffer.dtype)} *)({start}))[{bare(self.index(self.offset(element)))}]"

    def pointer(self, element: Load) -> str:
        """Spells a pointer into the main memory, or the bytes from the start of another one."""
        if element.buffer.memory == GLOBAL:
            return f"({super().pointer(element)})"
        return self.index(self.offset(element) * element.dtype.itemsize)

    def stop(self, failure: Failure) -> str:
        return f"{{ tw_status = {self.status(failure)}; goto {self.exit}; }}" if self.exit else super().stop(failure)


@dataclass
class Functions:
    """Collects what the functions of one module share."""

    program: Program
    printer: FirmwarePrinter
    setups: Setups
    texts: list[str] = field(default_factory=list)
    shared: Arena = field(default_factory=Arena)
    """The temporaries that outlive a task."""
    core_bytes: int = 0
    """The workspace that each core needs after those."""
    most_loops: int = 1


@immutable
class _Turn(Stmt):
    """Runs a task if it is this core's turn."""

    body: Body


class FunctionWriter(StatementWriter):
    """Writes the body of one function."""

    def __init__(self, functions: Functions) -> None:
        super().__init__(Writer(functions.printer))
        self._functions, self._printer = functions, functions.printer

    def text(self, body: Body, own: Sequence[Buffer] = ()) -> str:
        """Returns the lines of some statements, after the pointers to their arrays. `own` are those of one core."""
        functions, writer = self._functions, self.writer
        outside = splice(body, lambda node: rewrite(node, lambda inner: () if isinstance(inner, CoreTasks) else inner))
        used = touched_by(*outside)
        places = {buffer: f"tw_call->arguments[{n}]" for n, buffer in enumerate(functions.program.arguments)}
        places |= {buffer: f"tw_call->memory + {offset.offset}" for buffer, offset in functions.shared.offsets.items()}
        arena = Arena()
        for buffer in own:
            arena.add(flat_buffer(buffer))
        places |= {
            b: f"tw_call->memory + TW_SHARED_BYTES + tw_core * TW_CORE_BYTES + {offset.offset}"
            for b, offset in arena.offsets.items()
        }
        functions.core_bytes = max(functions.core_bytes, arena.size.offset)
        for buffer, place in places.items():
            if buffer.name in used:
                kind = c_type(buffer.dtype)
                writer.line(f"{kind} *const {writer.names[buffer.name]} = ({kind} *)({place});")
        self._body(body)
        return writer.lines

    def _body(self, body: Body, temporaries: Sequence[Buffer] = ()) -> None:
        for node in body:
            self._statement(node)

    def _statement(self, node: Stmt) -> None:
        writer, printer = self.writer, self._printer
        match node:
            case ChipCall(label, template, words, names, addresses, values):
                texts = [*map(printer.pointer, addresses), *map(printer.value, values)]
                writer.line(filled(printer.required(label, template), dict([*words, *zip(names, texts, strict=True)])))
            case IntrinsicCall():
                writer.line(self._intrinsic_code(node))
            case Setup():
                self._functions.setups.write(node, writer)
            case ScalarCode():
                self._scalar_code(node)
            case CoreTasks():
                self._launch(node)
            case _Turn(body):
                with writer.braces(f"if (tw_turn++ % {printer.target.cores} == tw_core)"):
                    self._body(body)
            case _:
                super()._statement(node)

    def _intrinsic_code(self, call: IntrinsicCall) -> str:
        printer, elements = self._printer, iter(call.elements)

        def text(found: re.Match[str]) -> str:
            if not DISTANCE.fullmatch(found[0]):
                return printer.pointer(next(elements))
            return printer.index(printer.offset(next(elements)) - printer.offset(next(elements)))

        code = re.sub(f"{DISTANCE.pattern}|{PLACEHOLDER.pattern}", text, call.intrinsic.code)
        return with_values(code, dict(zip(call.intrinsic.values, map(printer.value, call.values), strict=True))).strip()

    def _scalar_code(self, node: ScalarCode) -> None:
        printer = self._printer
        printer.exit = label = printer.names.new("after")
        with self.writer.braces("if (!tw_status)"):
            self._body(node.body)
        if can_fail(node):
            self.writer.line(f"{label}:;")
        printer.exit = None

    def _launch(self, tasks: CoreTasks) -> None:
        functions, printer, writer = self._functions, self._printer, self.writer
        cores = printer.target.cores
        loops = [writer.names[name] for name in writer.ranges if name in tasks.variables]
        functions.most_loops = max(functions.most_loops, len(loops))
        hidden = temporaries_of(*find(ScalarCode, tasks))
        printer.private = frozenset(buffer.name for buffer in hidden)
        own = [*(room.buffer for room in tasks.rooms if room.buffer.memory == GLOBAL), *hidden]
        name = f"tw_tasks_{len(functions.texts)}"
        lines = [
            f"static void {name}(void *tw_argument, int tw_core) {{",
            "  struct tw_call *tw_call = tw_argument;",
            "  int tw_status = 0;",
            *(["  int64_t tw_turn = 0;"] if cores > 1 else []),
            *([f"  {STATE}"] if contains(Setup, tasks) else []),
            *(f"  const int64_t {variable} = tw_call->loops[{n}];" for n, variable in enumerate(loops)),
            FunctionWriter(functions).text(nest(tasks.axes, *((_Turn(tasks.body),) if cores > 1 else tasks.body)), own),
            "  tw_call->statuses[tw_core] = tw_status;",
            "}\n",
        ]
        functions.texts.append("\n".join(lines))
        writer.line("\n".join(f"tw_call->loops[{n}] = {variable};" for n, variable in enumerate(loops)))
        if cores == 1:
            writer.line(f"{name}(tw_call, 0);")
        else:
            template = printer.required("launch, for the firmware", printer.target.firmware.launch)
            writer.line(filled(template, {"task": name, "argument": "tw_call", "cores": str(cores)}))
        if can_fail(tasks):
            writer.line(f"for (int n = 0; n < {cores}; n++) if (tw_call->statuses[n]) return tw_call->statuses[n];")


def flat_buffer(buffer: Buffer) -> Buffer:
    """Returns a buffer of one axis with as many elements as another."""
    return Buffer(buffer.name, buffer.dtype, (index(math.prod(n.offset for n in buffer.shape)),), strides=(ONE,))
