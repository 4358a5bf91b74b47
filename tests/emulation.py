"""Running generated code for another instruction set: as a program of its own, under qemu where needed."""

import shutil
import subprocess

import numpy as np
import pytest

from tilewright.analysis.normalize import normalize
from tilewright.auto.default import default_schedule
from tilewright.codegen.c.module import emit
from tilewright.language.python.translate import translate

DRIVER = """
#include <stdio.h>
#include <stdlib.h>
static int serially(struct tw_pool *pool, int64_t count, int (*task)(void *, int64_t, int64_t, int), void *closure) {
  return task(closure, 0, count, 0);
}
int main(int count, char **sizes) {
  void *arguments[count];
  for (int n = 1; n < count; n++) fread(arguments[n - 1] = malloc(atol(sizes[n])), 1, atol(sizes[n]), stdin);
  struct tw_pool pool = {serially, 1};
  int status = tw_kernel(arguments, 0, aligned_alloc(64, tw_workspace(0, 1) + 64), &pool);
  for (int n = 1; n < count; n++) fwrite(arguments[n - 1], 1, atol(sizes[n]), stdout);
  return status;
}
"""


def require(*tools):
    if missing := [tool for tool in tools if not shutil.which(tool)]:
        pytest.skip(f"{missing[0]} is not installed")


def module_for(target, function, *args):
    return emit(default_schedule(normalize(translate(function, args, {}).program), target).program, target)


def on_arm(module, folder):
    """The module as a function of dense arrays."""
    require("aarch64-linux-gnu-gcc", "qemu-aarch64")
    (folder / "main.c").write_text(module.source + DRIVER)
    subprocess.run(["aarch64-linux-gnu-gcc", *module.flags, "-static", "main.c", "-lm"], cwd=folder, check=True)

    def run(*arrays):
        command = ["qemu-aarch64", "-cpu", "max", folder / "a.out", *(str(array.nbytes) for array in arrays)]
        output = subprocess.check_output(command, input=b"".join(array.tobytes() for array in arrays))
        for array in arrays:
            array[...], output = (
                np.frombuffer(output, array.dtype, array.size).reshape(array.shape),
                output[array.nbytes :],
            )

    return run
