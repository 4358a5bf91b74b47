"""Writing a kernel or a model as C that runs without Python."""

import ctypes
import re
from collections.abc import Callable
from os import PathLike
from pathlib import Path

import numpy as np

from tilewright.codegen.c.bundle import MARK, Bundle, Step
from tilewright.codegen.c.module import Module
from tilewright.codegen.c.names import Identifiers, c_type
from tilewright.errors import Error
from tilewright.ir.buffer import Buffer
from tilewright.ir.calls import Array, address, argument_strides
from tilewright.ir.dtypes import DType
from tilewright.ir.notation import index_text
from tilewright.ir.program import MAX_SIZE, ArrayParameter, FixedParameter, Program, ScalarParameter, SizeParameter
from tilewright.ir.stmt import written_by
from tilewright.runtime.interface import Interface
from tilewright.targets.cpu import Cpu, cpu_named
from tilewright.targets.host import processor_name

Emitter = Callable[[Cpu | None], Module]
"""A kernel's C for a processor, or for this one."""

_NOT_IN_HEADERS = "class new delete this template namespace operator private public virtual I errno complex and or not"


def start(name: str, cpu: str | None) -> tuple[Bundle, Cpu | None]:
    target = None if cpu is None else cpu_named(cpu)
    is_word = isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII))
    if not is_word or formal_names().new(name) != name or hasattr(ctypes.CDLL(None), name):
        raise Error(f"a C function cannot be called {name!r}, or that name is taken in C. Pass another as name.")
    return Bundle(name, cpu or processor_name()), target


def save(bundle: Bundle, folder: str | PathLike[str]) -> list[Path]:
    """Kernels that an earlier export of this name has left would be compiled too, so they go."""
    files, place = bundle.files(), Path(folder)
    try:
        place.mkdir(parents=True, exist_ok=True)
        for path in (place / name for name in files if name.endswith((".c", ".h"))):
            if path.exists() and not _is_ours(path):
                raise Error(f"{path} exists, and is not from an earlier export. Choose another folder or name.")
        for name, content in files.items():
            (place / name).write_bytes(content)
        for path in place.glob(f"{bundle.name}.[0-9]*.c"):
            if path.name not in files and _is_ours(path):
                path.unlink()
    except OSError as error:
        raise Error(f"cannot export to {place}: {error}") from None
    return [place / name for name in files]


def _is_ours(path: Path) -> bool:
    return path.read_bytes().startswith(MARK.encode())


def array_formal(bundle: Bundle, names: Identifiers, name: str, dtype: DType, shape: str, is_written: bool) -> str:
    own = names.new(name)
    comment = f"{dtype}[{shape}]{', written' * is_written}" + f", for {name}" * (own != name)
    return bundle.add_formal(f"{'const ' * (not is_written)}{c_type(dtype)} *", own, comment)


def formal_names() -> Identifiers:
    return Identifiers(_NOT_IN_HEADERS)


def _shape(buffer: Buffer) -> str:
    text = ", ".join(map(index_text, buffer.shape))
    return text if buffer.strides is None else f"{text}; strides {', '.join(map(index_text, argument_strides(buffer)))}"


def _as_stored(bundle: Bundle, array: Array) -> str:
    """A captured view keeps its strides."""
    low, high = np.lib.array_utils.byte_bounds(array)
    return f"{bundle.add_weights(ctypes.string_at(low, high - low) if array.size else b'')} + {address(array) - low}"


def export_kernel(
    program: Program,
    interface: Interface,
    emit: Emitter,
    folder: str | PathLike[str],
    cpu: str | None,
    name: str | None,
) -> list[Path]:
    bundle, target = start(program.name if name is None else name, cpu)
    names, written, module = formal_names(), written_by(program), emit(target)
    places, constants, sizes = dict[str, str](), dict[str, str](), dict[str, str]()
    for parameter in program.parameters:
        match parameter:
            case ArrayParameter(own, buffer) if own in interface.places:
                if buffer.name in written or own != buffer.name:
                    raise Error(f"cannot export {program.name}, which writes to or is passed the captured array {own}")
                places[own] = constants[own] = _as_stored(bundle, interface.places[own].get())
            case ArrayParameter(own, buffer):
                formal = array_formal(bundle, names, own, buffer.dtype, _shape(buffer), buffer.name in written)
                bundle.checks += [f"{formal} == {places[buffer.name]}"] if own != buffer.name else []
                places.setdefault(buffer.name, formal)
            case ScalarParameter(own, buffer):
                places[own] = "&" + bundle.add_formal(f"{c_type(buffer.dtype)} ", names[own], str(buffer.dtype))
            case SizeParameter(own):
                sizes[own] = bundle.add_formal("int64_t ", names[own], "a size")
            case FixedParameter(own, int() | np.integer() as value):
                formal = bundle.add_formal("int64_t ", names[own], f"must be {int(value)}, which is compiled in")
                bundle.checks.append(f"{formal} == {int(value)}")
    for buffer in program.arguments[len(program.inputs) :]:
        places[buffer.name] = array_formal(bundle, names, buffer.name, buffer.dtype, _shape(buffer), True)
    for own in program.hints:
        sizes[own] = sizes.get(own) or bundle.add_formal("int64_t ", names[own], "a size")
        bundle.checks.append(f"0 <= {sizes[own]} && {sizes[own]} <= {MAX_SIZE}")
    order = [buffer.name for buffer in program.arguments]
    arguments, known = [places[own] for own in order], [constants.get(own, "0") for own in order]
    bundle.steps.append(Step(module, arguments, known, [sizes[n] for n in program.hints], list(program.hints.values())))
    return save(bundle, folder)
