"""Optimizes the marked regions of a C file, for `tilewright opt`."""

import hashlib
import os
import shutil
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from tilewright.auto.options import Options
from tilewright.auto.rules import default_schedule
from tilewright.codegen.c.module import emit
from tilewright.driver.lock import compiler_lock
from tilewright.errors import Error
from tilewright.frontend.c.preprocess import ENCODING, as_written, preprocess
from tilewright.frontend.c.rewrite import appendix, replacement
from tilewright.frontend.c.scop import read_scop
from tilewright.ir.float_mode import FloatMode
from tilewright.ir.reductions import with_ordered_products
from tilewright.normalize.blocks import normalize
from tilewright.targets.cpu import INSTRUCTION_SETS
from tilewright.targets.host import host_target

_OPENMP_FORKS = 2
"""A parallel region of OpenMP costs about as much as so many forks of Tilewright's own pool."""


@compiler_lock()
def optimize_file(
    source: Path, output: Path, flags: Sequence[str], hints: Mapping[str, int], options: Options, mode: FloatMode
) -> list[str]:
    """Writes the optimized file, if every region can be modelled, and returns the scheduler's decisions."""
    unit = preprocess(source, flags)
    host = host_target()
    if not unit.regions:
        raise Error(f"{source} has no region between #pragma scop and #pragma endscop")
    if output.exists() and output.samefile(source):
        raise Error(f"the output would overwrite {source}. Name another file with -o.")
    target = replace(host, threads=max(host.threads, 2), features=INSTRUCTION_SETS[host.name].features)
    target = replace(target, core=replace(host.core, fork_cycles=_OPENMP_FORKS * host.core.fork_cycles))
    try:
        scops = [read_scop(unit, region, hints, mode.strict) for region in unit.regions]
    except Error as error:
        raise type(error)(as_written(str(error))) from None
    if unknown := set(hints).difference(*(scop.measured for scop in scops)):
        raise Error(f"--size names {min(unknown)}, which no region uses in a bound or a subscript")
    lines = list(unit.lines)
    added = []
    notes = []
    for region, scop in zip(unit.regions, scops, strict=True):
        program = with_ordered_products(normalize(mode.applied_to(scop.program)))
        plan = default_schedule(program, target, options=options)
        module = emit(plan.program, target)
        # Files that are linked together must not share a name.
        identity = f"{source.absolute()} {region.first_line} {module.source}"
        prefix = f"tw{hashlib.sha256(ascii(identity).encode()).hexdigest()[:8]}_"
        lines[region.first_line - 1 : region.last_line] = [
            as_written(replacement(unit, region, scop, prefix)),
            *[""] * (region.last_line - region.first_line),
        ]
        added.append(as_written(appendix(unit, region, scop, module, target, prefix)))
        notes += [f"{source}:{region.first_line}: {note}" for note in plan.notes]
    _write(output, "".join([*lines, *added]).encode(*ENCODING))
    return list(map(as_written, notes))


def _write(path: Path, content: bytes) -> None:
    """Writes a file completely or not at all, unless the path is a device or a pipe."""
    try:
        if path.exists() and not path.is_file():
            path.write_bytes(content)
            return
        path = path.resolve()
        with tempfile.TemporaryDirectory(dir=path.parent) as folder:
            (draft := Path(folder, path.name)).write_bytes(content)
            if path.exists():
                shutil.copymode(path, draft)
            os.replace(draft, path)
    except OSError as error:
        raise Error(f"cannot write {path}: {error.strerror}") from None
