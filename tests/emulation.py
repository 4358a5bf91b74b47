"""Running generated code for another instruction set, under qemu."""

import shutil

import pytest

from tilewright.auto.rules import default_schedule
from tilewright.frontend.translate import translate
from tilewright.normalize.blocks import normalize
from tilewright.runtime.compiler import Compiler
from tilewright.runtime.standalone import run_standalone


def require(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"{missing[0]} is not installed")


def scheduled_for(target, function, *args):
    return default_schedule(normalize(translate(function, args, {}).program), target).program


def run_on_arm(module, calls, margin=0):
    require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    compiler = Compiler(("aarch64-linux-gnu-gcc", "-static"), ())
    return run_standalone(compiler, module, calls, margin, ["qemu-aarch64", "-cpu", "max"])


def on_arm(module):
    """The module as a function of dense arrays."""

    def run(*arrays):
        for array, after in zip(arrays, run_on_arm(module, [arrays])[0], strict=True):
            array[...] = after

    return run
