"""Writes a kernel or a model as C that runs without Python."""

import ctypes
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import reduce
from itertools import compress
from os import PathLike
from pathlib import Path

import numpy as np

from tilewright.auto.rules import default_schedule
from tilewright.codegen.c.bundle import MARK, Bundle, ModuleCall
from tilewright.codegen.c.module import Module, emit
from tilewright.codegen.c.names import Identifiers, c_type
from tilewright.codegen.firmware.bundle import FirmwareBundle
from tilewright.codegen.firmware.module import FirmwareModule, emit_firmware
from tilewright.driver.constants import laid_out
from tilewright.driver.export_chain import ChainTranslator
from tilewright.driver.generated_calls import without_calls
from tilewright.driver.jobs import CompileJob
from tilewright.driver.networks import Network
from tilewright.driver.pipeline import LoadedKernel, schedule
from tilewright.errors import Error
from tilewright.graph.plan import PlannedCall
from tilewright.ir.arguments import Array, address, argument_strides, dense_strides
from tilewright.ir.buffer import Buffer
from tilewright.ir.expr_printer import expr_text, index_text
from tilewright.ir.index import Expr, product
from tilewright.ir.program import (
    MAX_SIZE,
    ArrayParameter,
    FixedParameter,
    Program,
    Result,
    ScalarParameter,
    SizeParameter,
)
from tilewright.ir.stmt import Store
from tilewright.ir.substitute import transposed
from tilewright.lower.accelerator.packing import Tiling
from tilewright.runtime.interface import check_plain_calls
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.cpu import Cpu, cpu_named
from tilewright.targets.host import processor_name
from tilewright.targets.intrinsics.catalog import lacking

_NOT_IN_HEADERS = "class new delete this template namespace operator private public virtual I errno complex and or not"


def export_kernel(kernel: LoadedKernel, folder: str | PathLike[str], cpu: str | None, name: str | None) -> list[Path]:
    """Writes a kernel as a C function with the same parameters, followed by its results. Returns the files."""
    job = kernel.job
    if not job.is_scheduled:
        job = replace(job, program=reduce(_with_row_major_result, job.program.results, job.program))
    program = job.program
    check_plain_calls(program.name, (), kernel.interface.result_form)
    bundle, target = _new_bundle(program.name if name is None else name, cpu, job.target)
    if program.measured or any(result.geometry for result in program.results):
        advice = "Allocate the largest shape that is needed, and return the whole array with its length."
        raise Error(f"cannot export {program.name}, which returns a view or has sizes that depend on data. {advice}")
    module = _module_for(kernel, job, target)
    names = _formal_names()
    captured = kernel.interface.places
    pointers: dict[str, str] = {}
    constants: dict[str, str] = {}
    sizes: dict[str, str] = {}
    for parameter in program.parameters:
        match parameter:
            case ArrayParameter(own, buffer) if own in captured:
                if buffer.name in kernel.written or own != buffer.name:
                    raise Error(f"cannot export {program.name}, which writes to or is passed the captured array {own}")
                array = _packed(captured[own].get(), _tilings(module, own))
                pointers[own] = constants[own] = _add_strided_weights(bundle, array)
            case ArrayParameter(own, buffer):
                formal = _add_array(bundle, names, own, buffer, buffer.name in kernel.written)
                if own != buffer.name:
                    bundle.checks.append(f"{formal} == {pointers[buffer.name]}")
                pointers.setdefault(buffer.name, formal)
            case ScalarParameter(own, buffer) if buffer.is_complex:
                pointers[own] = _add_array(bundle, names, own, buffer, is_written=False)
            case ScalarParameter(own, buffer):
                pointers[own] = "&" + bundle.add_formal(f"{c_type(buffer.dtype)} ", names[own], str(buffer.dtype))
            case SizeParameter(own):
                sizes[own] = bundle.add_formal("int64_t ", names[own], "a size")
            case FixedParameter(own, int() | np.integer() as value):
                formal = bundle.add_formal("int64_t ", names[own], f"must be {int(value)}, which is compiled in")
                bundle.checks.append(f"{formal} == {int(value)}")
    for buffer in program.arguments[len(program.inputs) :]:
        pointers[buffer.name] = _add_array(bundle, names, buffer.name, buffer, is_written=True)
    for own in program.hints:
        sizes[own] = sizes.get(own) or bundle.add_formal("int64_t ", names[own], "a size")
        bundle.checks.append(f"0 <= {sizes[own]} && {sizes[own]} <= {MAX_SIZE}")
    arguments = [pointers[buffer.name] for buffer in program.arguments]
    known = [constants.get(buffer.name, "0") for buffer in program.arguments]
    call = ModuleCall(module, known, list(program.hints.values()))
    bundle.body.append(bundle.add_call(call, [sizes[own] for own in program.hints], arguments))
    return _save(bundle, folder)


def export_network(
    network: Network,
    output_names: Sequence[str],
    shape_inputs: Mapping[str, bytes],
    folder: str | PathLike[str],
    cpu: str | None,
    name: str | None,
) -> list[Path]:
    """Writes a model as a C function of its inputs, its outputs and its open sizes. Returns the files."""
    names = _formal_names()
    program = network.program
    bundle, target = _new_bundle(
        names.new(Path(network.name).stem) if name is None else name, cpu, network.graph.target
    )
    size_names = [names[size] for size in program.sizes]
    inputs = [_add_array(bundle, names, value.label, value.buffer, False) for value in network.inputs]
    outputs = []
    shapes = {}
    for label, value in zip(output_names, network.outputs, strict=True):
        if all(extent.variables.issubset(program.sizes) for extent in value.shape):
            outputs.append(_add_array(bundle, names, label, value.buffer, is_written=True))
        else:
            pointer, shapes[pointer] = _add_allocated_array(bundle, names, label, value.buffer, program.sizes)
            outputs.append(pointer)
    sizes = [bundle.add_formal("int64_t ", own, "a size") for own in size_names]
    bundle.checks += (f"0 <= {size} && {size} <= {MAX_SIZE}" for size in sizes)
    claims = (claim for claim in network.graph.sizes.requirements if claim.variables.issubset(program.sizes))
    bundle.remarks += (f"It requires {expr_text(claim)}." for claim in claims)
    for value, formal in zip(network.inputs, inputs, strict=True):
        if (content := shape_inputs.get(value.label)) is not None:
            bundle.checks.append(f"!memcmp({formal}, {bundle.add_weights(content)}, {len(content)})")
    arrays = [*compress(outputs, network.is_written_in_place), *inputs]
    variables = *program.sizes, *program.results, *(each.name for each in program.inputs)
    formals = dict(zip(variables, (*sizes, *arrays), strict=True))
    translator = ChainTranslator(bundle, _module_calls(bundle, network, target), formals)
    bundle.body += translator.statements(program.body)
    for formal, value, source in zip(outputs, network.outputs, network.sources, strict=True):
        start = arrays[source] if isinstance(source, int) else bundle.add_weights(source.tobytes())
        length = translator.text(product(value.shape) * value.dtype.itemsize)
        if formal in shapes:
            bundle.body += (f"{shapes[formal]}[{n}] = {translator.text(x)};" for n, x in enumerate(value.shape))
            if start != formal:
                bundle.body.append(f"TW_ALLOCATE({formal}, {length});")
        if start != formal:
            bundle.body.append(f"tw_copy((intptr_t){formal}, (intptr_t)({start}), {length});")
    return _save(bundle, folder)


def _module_calls(bundle: Bundle, network: Network, target: Cpu | None) -> list[ModuleCall]:
    calls = []
    modules: dict[object, Module] = {}

    def weights(step: PlannedCall, name: str, module: Module) -> str:
        return bundle.add_weights(_packed(laid_out(network.graph, step, name), _tilings(module, name)).tobytes())

    for call in network.calls:
        program = call.kernel.program
        if (key := (program, call.kernel.job.frozen)) not in modules:
            modules[key] = _module_for(call.kernel, call.kernel.job, target)
        named = call.step.call.named.items()
        known = [weights(call.step, name, modules[key]) if value.is_constant else "0" for name, value in named]
        calls.append(ModuleCall(modules[key], known, list(program.hints.values())))
    return calls


def _tilings(module: Module, name: str) -> tuple[Tiling, ...]:
    return module.tilings.get(name, ()) if isinstance(module, FirmwareModule) else ()


def _packed(array: Array, tilings: Sequence[Tiling]) -> Array:
    return reduce(lambda own, tiling: tiling.pack(own), tilings, array)


def _with_row_major_result(program: Program, result: Result) -> Program:
    """Returns a program in which a result that is a transposed view of a whole array is row-major instead."""
    buffer = result.buffer
    is_alone = buffer not in program.inputs and sum(buffer in other.buffers for other in program.results) == 1
    if not result.geometry or not is_alone or result.alternatives:
        return program
    stores = [node for node in program.body if isinstance(node, Store) and node.buffer == result.geometry]
    numbers = [store.value for store in stores[2:]]
    wanted = list(zip(numbers, numbers[len(numbers) // 2 :], strict=False))
    steps = (step * buffer.dtype.itemsize for step in dense_strides(buffer.shape))
    axes: list[tuple[Expr, Expr]] = list(zip(buffer.shape, steps, strict=True))
    if len(set(wanted)) != len(axes) - buffer.is_complex or not set(wanted) <= set(axes):
        return program
    order = list(dict.fromkeys([*map(axes.index, wanted), *range(len(axes))]))
    dense = Result(replace(buffer, shape=tuple(buffer.shape[axis] for axis in order)), "array")
    results = tuple(dense if other is result else other for other in program.results)
    body = tuple(node for node in transposed(program, buffer.name, order).body if node not in stores)
    return replace(program, body=body, results=results)


def _module_for(kernel: LoadedKernel, job: CompileJob, other: Cpu | None) -> Module:
    """Generates a kernel's C for a processor. AMX is left out, since it needs the operating system's permission."""
    if isinstance(job.target, Accelerator):
        plan = kernel.plan if job.program is kernel.job.program else schedule(job, job.normalize())
        return emit_firmware(plan.program, job.target, job.frozen)
    assert isinstance(job.target, Cpu)
    target = other or job.target
    target = replace(target, features=tuple(word for word in target.features if not word.startswith("amx")))
    if job.is_scheduled or (target == job.target and job.program is kernel.job.program):
        return emit(without_calls(kernel.plan.program, "exported C"), target, job.frozen)
    usable = tuple(each for each in job.machine.intrinsics if each.features and not lacking(target, each))
    plan = default_schedule(job.normalize().program, replace(target, intrinsics=usable), job.frozen, job.options)
    return emit(without_calls(plan.program, "exported C"), target, job.frozen)


def _formal_names() -> Identifiers:
    return Identifiers(_NOT_IN_HEADERS)


def _new_bundle(name: str, cpu: str | None, target: Target | None) -> tuple[Bundle, Cpu | None]:
    """Returns an empty bundle, and the processor that its C is for, unless that is this machine's."""
    is_word = isinstance(name, str) and bool(re.fullmatch(r"[A-Za-z]\w*", name, re.ASCII))
    if not is_word or _formal_names().new(name) != name or hasattr(ctypes.CDLL(None), name):
        raise Error(f"a C function cannot be called {name!r}, or that name is taken in C. Pass another as name.")
    if isinstance(target, Accelerator) and target.language == "pipes":
        control_core = replace(cpu_named(cpu or "portable"), threads=1)
        return FirmwareBundle(name, f"the control core of {target.name}{f', a {cpu}' if cpu else ''}"), control_core
    if target and not isinstance(target, Cpu):
        raise Error(f"cannot export {name} for {target.name}, since only a CPU or a tw.Target runs C")
    return Bundle(name, cpu or processor_name()), None if cpu is None else cpu_named(cpu)


def _add_array(bundle: Bundle, names: Identifiers, name: str, buffer: Buffer, is_written: bool) -> str:
    """Adds a pointer to the function's parameters, and returns its name in the definition."""
    shape = ", ".join(map(index_text, buffer.shape))
    if buffer.strides is not None:
        shape += f"; strides {', '.join(map(index_text, argument_strides(buffer)))}"
    remarks = [f"{buffer.dtype}[{shape}]"]
    if is_written:
        remarks.append("written")
    if (own := names.new(name)) != name:
        remarks.append(f"for {name}")
    qualifier = "" if is_written else "const "
    return bundle.add_formal(f"{qualifier}{c_type(buffer.dtype)} *", own, ", ".join(remarks))


def _add_allocated_array(
    bundle: Bundle, names: Identifiers, name: str, buffer: Buffer, sizes: Collection[str]
) -> tuple[str, str]:
    """Adds parameters that receive a new array and its shape. Returns the C for the array's pointer, and the second."""
    shape = ", ".join(index_text(extent) if extent.variables.issubset(sizes) else "any" for extent in buffer.shape)
    own = names.new(name)
    remark = f"receives a new {buffer.dtype}[{shape}] for {name}, which the caller frees, or NULL if the call fails"
    pointer = "*" + bundle.add_formal(f"{c_type(buffer.dtype)} **", own, remark)
    bundle.allocated.append(pointer)
    remark = f"int64[{len(buffer.shape)}], receives the shape of {own}"
    return pointer, bundle.add_formal("int64_t *", names.new(f"{own}_shape"), remark)


def _add_strided_weights(bundle: Bundle, array: Array) -> str:
    """Adds the memory under a captured array to the weights, and returns the address of its first element."""
    low, high = np.lib.array_utils.byte_bounds(array)
    return f"{bundle.add_weights(ctypes.string_at(low, high - low) if array.size else b'')} + {address(array) - low}"


def _save(bundle: Bundle, folder: str | PathLike[str]) -> list[Path]:
    """Writes the files, and removes the kernels of an earlier export of this name, which would be compiled too."""
    files = bundle.files()
    folder = Path(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for path in (folder / name for name in files if name.endswith((".c", ".h"))):
            if path.exists() and not _is_exported(path):
                raise Error(f"{path} exists, and is not from an earlier export. Choose another folder or name.")
        for name, content in files.items():
            (folder / name).write_bytes(content)
        for path in folder.glob(f"{bundle.name}.[0-9]*.c"):
            if path.name not in files and _is_exported(path):
                path.unlink()
    except OSError as error:
        raise Error(f"cannot export to {folder}: {error}") from None
    return [folder / name for name in files]


def _is_exported(path: Path) -> bool:
    return path.read_bytes().startswith(MARK.encode())
