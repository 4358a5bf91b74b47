"""Equal expressions are one object, unequal ones never are, and unused ones are freed."""

import copy
import gc
import math
import os
import pickle
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import FrozenInstanceError, replace

import numpy as np
import pytest

from tilewright.ir import interning
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import BOOL, FLOAT32, FLOAT64, INT32
from tilewright.ir.expr import Const, Constraint, Load, Op, const
from tilewright.ir.index import Index, index, least
from tilewright.ir.memoization import remembered
from tilewright.ir.stmt import Origin, Store


def element(name="i"):
    return Load(Buffer("A", FLOAT32, (index(8),)), (least(index(name) // 3, 7),))


def test_every_way_to_build_a_value_gives_the_same_object():
    load = element()
    assert load is element()
    assert load is Load(indices=load.indices, buffer=load.buffer)
    assert load is replace(element("j"), indices=load.indices)
    assert load is copy.copy(load) is copy.deepcopy(load) is pickle.loads(pickle.dumps(load))
    assert Constraint(index("i")) is Constraint(index("i"), False)
    with pytest.raises(FrozenInstanceError):
        load.indices = ()


def test_numbers_that_python_finds_equal_stay_apart():
    constants = [const(number, FLOAT64) for number in (0.0, -0.0, 1.0, math.nan, -math.nan)]
    constants += [const(1, FLOAT32), const(1, INT32), const(True, BOOL), Const(1, FLOAT64)]
    assert len(set(constants)) == len(constants)
    assert const(float("nan"), FLOAT64) is const(math.nan, FLOAT64)
    assert Op("neg", (constants[0],)) != Op("neg", (constants[1],))


def test_the_first_spelling_of_an_integer_does_not_stand_for_later_ones():
    terms = (("spelled", 1),)
    assert type(Index(terms, True).offset) is type(Index(terms, np.int64(2)).offset) is int


def test_statements_keep_their_own_origins():
    load = element()
    first, second = (Store(load.buffer, load.indices, load, origin=Origin("a.py", n, "")) for n in (1, 2))
    assert first == second
    assert hash(first) == hash(second)
    assert (first.origin.line, second.origin.line) == (1, 2)
    assert second.map(lambda _: index(0)).origin.line == 2


def test_a_value_from_another_process_is_interned_here():
    code = "import pickle, sys, test_interning; sys.stdout.buffer.write(pickle.dumps(test_interning.element()))"
    other = subprocess.run([sys.executable, "-c", code], cwd=os.path.dirname(__file__), capture_output=True, check=True)
    assert pickle.loads(other.stdout) is element()


def test_threads_agree_on_each_value_while_the_table_is_swept():
    def build(sweeps):
        values = [interning.intern(Index, (("threads", 1),), n) for n in range(3000)]
        if sweeps:
            with interning._TABLE.lock:
                interning._TABLE.sweep()
        return values

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(4) as pool:
            first, *others = pool.map(build, [True, False, False, False])
    finally:
        sys.setswitchinterval(interval)
    assert all(values == first for values in others)


def test_a_value_is_freed_even_if_a_cached_answer_holds_its_parent():
    negated = remembered(lambda value: interning.intern(Op, "neg", (value,)))
    value = const(0.123456789, FLOAT64)
    parent, child = weakref.ref(negated(value)), weakref.ref(value)
    del value
    interning._TABLE.sweep()
    gc.collect()
    assert (parent(), child()) == (None, None)


def test_the_table_stays_bounded():
    interning._TABLE.sweep()
    limit = interning._TABLE.limit
    for number in range(2 * limit):
        Index((("unused", 1),), number)
    assert len(interning._TABLE.entries) <= interning._TABLE.limit <= limit + interning._RECENT_VALUES
