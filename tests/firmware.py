"""Gives any accelerator C templates, drawn from all that a description may have, and runs what it exports."""

import ctypes
import re
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np

import tilewright as tw
from tilewright.frontend.intrinsics import with_code

HEADER = Path(__file__).with_name("any_chip.h")
ARITIES = {name: names.count(",") + 1 for name, names in re.findall(r"#define OP_(\w+)\((.*?)\)", HEADER.read_text())}


class Style:
    """Says which of the optional placeholders some templates have."""

    def __init__(self, draw, is_on_chip=False):
        self.levels, self.has_steps = draw.choice([1, 2, 2, 3]), draw.random() < 0.5
        self.has_strides = not is_on_chip or draw.random() < 0.8

    def element(self, name, is_total=False):
        step = "0" if is_total else f"${name}_step" if self.has_steps else f"sizeof(${{{name}_type}}_t)"
        strides = f"${name}_stride" if self.has_strides else f"ROW_${name}_memory", f"${name}_plane_stride"
        offset = " + ".join(f"{n} * {text}" for n, text in zip("NRP"[: self.levels], (step, *strides), strict=False))
        return f"(*(${{{name}_type}}_t *)IN_${name}_memory(${name}, {offset}, sizeof(${{{name}_type}}_t)))"

    def call(self, value, sign="=", is_total=False):
        extents = [*["1"] * (3 - self.levels), *["$planes", "$rows", "$count"][-self.levels :]]
        value = re.sub(r"@(\w+)", lambda found: self.element(found[1], is_total and found[1] == "to"), value)
        return f"EACH({', '.join(extents)}) {self.element('to', is_total)} {sign} {value};"


def vector_templates(draw):
    style, number = Style(draw, True), "NUMBER(${type}_t, $value)"
    templates = {name: style.call(f"OP_$op({', '.join(('@a', '@b', '@c')[:n])})") for name, n in ARITIES.items()}
    templates["fill"] = style.call(number + draw.choice(["", " + N * $value_step"]))
    if draw.random() < 0.5:
        templates["add_scalar sub_scalar mul_scalar max_scalar lt_scalar"] = style.call(f"OP_$op(@a, {number})")
    if draw.random() < 0.5:
        templates["reduce_add reduce_max reduce_maximum"] = style.call("OP_$op(@to, @a)", is_total=True)
    if draw.random() < 0.5:
        templates["multiply_add"] = style.call("@a * @b", "+=")
        templates["reduce_multiply_add"] = style.call("@a * @b", "+=", is_total=True)
    return templates


def product_code(intrinsic):
    """Spells out an intrinsic of the form C[i, j] += A[i, k] * B[k, j], or with B[j, k] for a built-in one."""
    buffers = [intrinsic.meaning.buffers[own.name] for own in intrinsic.operands]
    (m, k), (_, n) = ([extent.offset for extent in buffer.shape] for buffer in buffers[::2])
    places = "RN", "PN" if intrinsic.name.startswith("mmad") else "NP", "RP"

    def element(operand, buffer, place):
        offset = " + ".join(f"{at} * ${{{buffer.name}.stride[{axis}]}}" for axis, at in enumerate(place))
        size = buffer.dtype.itemsize
        return f"(*({buffer.dtype}_t *)IN_{operand.memory}(${buffer.name}, ({offset}) * {size}, {size}))"

    a, b, c = map(element, intrinsic.operands, buffers, places)
    return with_code(intrinsic, f"EACH({n}, {m}, {k}) {c} += ({buffers[2].dtype.name}_t){a} * {b};", "", "", "")


def with_templates(chip, draw):
    def copy(own):
        style = Style(draw)
        return replace(own, c=style.call("@from"), fill=style.call("NUMBER(${type}_t, $value)"))

    def unit(own):
        if isinstance(own, tw.MatrixUnit):
            clear = Style(draw, True).call("NUMBER(${type}_t, $value)")
            return replace(
                own, intrinsics=[each if each.code else product_code(each) for each in own.intrinsics], clear=clear
            )
        return replace(own, c=vector_templates(draw)) if isinstance(own, tw.VectorUnit) else own

    return replace(
        chip,
        memories=[replace(own, c=f"memory_{own.name}[core_now]") for own in chip.memories],
        links=[replace(link, copies=list(map(copy, link.copies))) for link in chip.links],
        units=list(map(unit, chip.units)),
        firmware=tw.Firmware(
            include=[HEADER.name, "memories.h"],
            set_flag="SET(PIPE_$source, PIPE_$target, $id);",
            wait_flag="WAIT(PIPE_$source, PIPE_$target, $id);",
            barrier="BARRIER();",
            launch="LAUNCH($task, $argument, $cores);",
        ),
    )


def memories_header(chip):
    main, *others = chip.memories
    lines = [f"enum {{ {', '.join(f'PIPE_{pipe}' for pipe in chip.pipes)} }};"]
    lines += [f"#define IN_{main.name}(start, offset, size) ((char *)(start) + offset)"]
    for own in others:
        lines += [
            f"static _Alignas(8) char memory_{own.name}[{chip.cores}][{own.capacity}];",
            f"#define IN_{own.name}(start, offset, size) INSIDE(memory_{own.name}, start + offset, size)",
            f"#define ROW_{own.name} {own.row_bytes}",
        ]
    return "\n".join(lines) + "\n"


def built(compiled, chip, folder, *options):
    """Exports a kernel or a model, and returns a function that calls its C on arrays and NumPy's scalars."""
    sources = [path for path in compiled.export(folder, name="exported") if path.suffix == ".c"]
    (folder / "memories.h").write_text(memories_header(chip))
    command = ["cc", "-fwrapv", "-fno-strict-aliasing", "-shared", "-fPIC", "-I", HEADER.parent, *options, *sources]
    subprocess.run([*command, "-lm", "-o", folder / "firmware.so"], check=True)
    function = ctypes.CDLL(folder / "firmware.so").exported

    def argument(value):
        if isinstance(value, np.ndarray):
            return ctypes.c_void_p(value.ctypes.data)
        return np.ctypeslib.as_ctypes_type(np.asarray(value).dtype)(value)

    return lambda *args: function(*map(argument, args))
