"""The simulator finds each kind of fault that is planted in a right program."""

from dataclasses import replace

import numpy as np
import pytest

import tilewright as tw
from benchmarks import accelerators
from tilewright.codegen.pipes import PipesModule, emit_pipes
from tilewright.ir.index import ZERO, index
from tilewright.ir.node import find, rewrite
from tilewright.ir.substitute import substitute
from tilewright.lower.accelerator.nodes import CoreTasks, Flag, Instruction
from tilewright.simulate.pipes.machine import SimulatedAccelerator

from oracle import floats

BASE = tw.chip("davinci")
SMALL = replace(BASE, memories=[replace(m, capacity=2048) if "L0" in m.name else m for m in BASE.memories], cores=2)


@pytest.fixture
def program():
    """Double-buffered, with several tiles for each core."""
    tensors = tw.Tensor((64, 128), np.float16), tw.Tensor((128, 32), np.float16), tw.Tensor((64, 32))
    scheduled = tw.jit(accelerators.matmul, target=SMALL, simulate=True).compile(*tensors).program
    return emit_pipes(scheduled, SMALL, scheduled).program


def run(program, target=SMALL):
    a, b, c = floats(64, 128, dtype=np.float16), floats(128, 32, dtype=np.float16), floats(64, 32)
    SimulatedAccelerator(PipesModule(program, target)).compute({"A": a, "B": b, "C": c})
    np.testing.assert_allclose(c, a.astype("f") @ b, atol=1e-3)


def changed(program, old, new=()):
    return rewrite(program, lambda node: new if node is old else node)


def test_every_flag_is_missed(program):
    run(program)
    assert sum(room.copies > 1 for room in find(CoreTasks, program)[0].rooms) >= 5
    flags = find(Flag, program)
    assert len(flags) > 30
    for flag in flags:
        with pytest.raises(tw.Error, match=r"hazard|deadlock|left set|nothing has written"):
            run(changed(program, flag))


def test_every_pair_of_pipes_needs_its_flags(program):
    for pipes in {(flag.source, flag.target) for flag in find(Flag, program)}:
        broken = rewrite(
            program, lambda n, pipes=pipes: () if isinstance(n, Flag) and {n.source, n.target} == {*pipes} else n
        )
        with pytest.raises(tw.Error, match=r"no flag orders them|nothing has written"):
            run(broken)


def test_a_missing_copy(program):
    clear = next(node for node in find(Instruction, program) if node.name == "clear")
    with pytest.raises(tw.Error, match="nothing has written"):
        run(changed(program, clear))


def test_two_cores_that_write_one_element(program):
    tasks = find(CoreTasks, program)[0]
    body = tuple(substitute(node, {axis.name: ZERO for axis in tasks.axes}) for node in tasks.body)
    with pytest.raises(tw.Error, match="another core writes"):
        run(changed(program, tasks, replace(tasks, body=body)))


def test_overflows(program):
    with pytest.raises(tw.Error, match="overflows L0"):
        run(
            program,
            replace(
                SMALL,
                memories=[replace(m, capacity=min(m.capacity, 1024)) if "L0" in m.name else m for m in SMALL.memories],
            ),
        )
    clear = next(node for node in find(Instruction, program) if node.name == "clear")
    longer = replace(clear, axes=(replace(clear.axes[0], stop=index(17)), *clear.axes[1:]))
    with pytest.raises(tw.Error, match="clear overflows C_tile"):
        run(changed(program, clear, longer))


def test_a_link_that_the_machine_lacks(program):
    with pytest.raises(tw.Error, match="needs a link that Ascend 910B does not have"):
        run(program, tw.chip("davinci-910b"))


def test_a_flag_that_the_machine_lacks(program):
    with pytest.raises(tw.Error, match="has no flag"):
        run(program, replace(SMALL, flag_ids=1))
