"""Runs a module as a program of its own, where a crash does no harm and an emulator can take part."""

import signal
import subprocess
from collections.abc import Sequence

import numpy as np

from tilewright.codegen.c.module import Module
from tilewright.errors import Error
from tilewright.ir.arguments import Array
from tilewright.runtime.compiler import Compiler, ResourceError

_CPU_SECONDS = 60
_WALL_SECONDS = 600
"""For code that blocks, and so uses no CPU time."""
_CANNOT_WRITE = 74

_MAIN = """
static int tw_serially(struct tw_pool *pool, int64_t count, int (*task)(void *, int64_t, int64_t, int), void *closure) {
  return task(closure, 0, count, 0);
}

long tw_read(int, void *, unsigned long) __asm__(TW_SYMBOL("read"));
long tw_write(int, void *, unsigned long) __asm__(TW_SYMBOL("write"));

static int tw_move(long (*move)(int, void *, unsigned long), int file, char *bytes, long count) {
  for (long done; count > 0; bytes += done, count -= done)
    if ((done = move(file, bytes, count)) <= 0) return 0;
  return 1;
}

int main(void) {
  static _Alignas(64) char tw_bytes[TW_BYTES];
  void *tw_arguments[] = {TW_ARGUMENTS};
  char *tw_memory = __builtin_malloc(tw_workspace(0, 1) + 64);
  struct tw_pool tw_pool = {tw_serially, 1};
  while (tw_move(tw_read, 0, tw_bytes, TW_BYTES)) {
    if (tw_kernel(tw_arguments, 0, tw_memory + -(uintptr_t)tw_memory % 64, &tw_pool)) return 1;
    if (!tw_move(tw_write, 3, tw_bytes, TW_BYTES)) return TW_CANNOT_WRITE;
  }
  return 0;
}
"""


def run_standalone(
    compiler: Compiler, module: Module, calls: Sequence[Sequence[Array]], margin: int = 0, emulator: Sequence[str] = ()
) -> list[list[Array]]:
    """Returns the arrays of each call after it. All have the same sizes, and a pointer skips `margin` elements."""
    cell = np.dtype([(f"a{n}", array.dtype, array.shape) for n, array in enumerate(calls[0])], align=True)
    offsets = [field[1] + margin * field[0].base.itemsize for field in (cell.fields or {}).values()]
    settings = (
        f"#define TW_BYTES {cell.itemsize}\n#define TW_ARGUMENTS {', '.join(f'tw_bytes + {n}' for n in offsets)}\n"
        f"#define TW_CANNOT_WRITE {_CANNOT_WRITE}\n"
        "#define TW_TEXT(x) #x\n#define TW_PREFIX(x) TW_TEXT(x)\n"
        "#define TW_SYMBOL(name) TW_PREFIX(__USER_LABEL_PREFIX__) name\n"
    )
    with compiler.built(module.source + settings + _MAIN, module.flags, module.link) as program:
        given, taken, log = (program.with_name(name) for name in ("given", "taken", "output"))
        np.array([tuple(call) for call in calls], cell).tofile(given)
        script = f'ulimit -S -t {_CPU_SECONDS} 2>/dev/null; exec "$@" <given 3>taken >output 2>&1'
        command = ["/bin/sh", "-c", script, "run", *emulator, str(program)]
        try:
            status = subprocess.call(command, cwd=program.parent, timeout=_WALL_SECONDS)
        except subprocess.TimeoutExpired:
            raise ResourceError(f"a test of compiled code has waited for {_WALL_SECONDS} seconds") from None
        if status == -signal.SIGXCPU:
            raise Error(f"it did not finish within {_CPU_SECONDS} seconds of CPU time")
        if -status in (signal.SIGKILL, signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGXFSZ):
            raise ResourceError(f"a test of compiled code was ended by {signal.Signals(-status).name}")
        if status == _CANNOT_WRITE:
            raise ResourceError(f"a test of compiled code cannot write to {program.parent}")
        if status or taken.stat().st_size != given.stat().st_size:
            outcome = f"it ended with {signal.Signals(-status).name if status < 0 else f'status {status}'}"
            raise Error(f"{outcome}\n{log.read_text(errors='replace')[:2000]}".strip())
        return [[call[name] for name in cell.names or ()] for call in np.fromfile(taken, cell)]
