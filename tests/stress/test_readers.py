"""Mangled inputs give a result or a `tw.Error`. `python tests/stress/test_readers.py FIRST COUNT` tries more."""

import json
import random
import re
import sys
import tempfile
import traceback
from contextlib import suppress
from functools import cache
from pathlib import Path

import pytest

import tilewright as tw
from benchmarks import kernels
from tilewright.auto.options import Options
from tilewright.driver.opt import optimize_file
from tilewright.ir.float_mode import FloatMode

from generators import StepDrawer, random_program

ODDITIES = [
    *[
        "(",
        ")",
        "[",
        "]",
        ",",
        ":",
        ";",
        "{",
        "}",
        "=",
        "+",
        "-",
        "*",
        "/",
        "//",
        "%",
        ".",
        "'",
        '"',
        "#",
        "\\",
        "?",
        "&",
        "!",
        "<",
        "0",
        "-1",
        "1.5",
        "1e999",
        "None",
        "True",
        "tw",
        "A",
        "i",
    ],
    *["99999999999999999999999", "9223372036854775807", "\n", "\t", "\0", "é", '""', "()", "lambda: 0"],
]
VALUES = [None, True, 0, -1, 2, 1 << 70, 1.5, "", "i", "A", "(", "lambda: 0", [], [[]], [0, "i"], {}, {"a": 1}]
VALUES += [{"$draw": [0, 5]}, {"$draw": ["a", None]}, {"$draw": 1}, {"$intrinsic": []}, {"$intrinsic": "x"}]

C_FILE = """\
typedef float real;
enum { N = 24 };
struct pair { int a; };
static double g[N][N];
void kernel(int n, unsigned m, real A[n][n], const real *x, real y[N], char *bytes) {
  int i, j;
  real sum = 0;
#pragma scop
  for (i = 1; i < n - 1; i++) {
    real t = (real)x[i * 2 + 1];
    for (j = n - 1; j >= i; j -= 2)
      if (j % 3 == 0 && i < m) A[i][j] += t > 0 ? A[i - 1][j] / 2.0f : -sqrtf(g[1][2]);
      else sum = sum + (bytes[j] << 1);
    y[0]++;
  }
#pragma endscop
}
"""


def mangled(text, generator, start=0):
    tokens = re.findall(r"\w+|[ ]+|.|\n", text[start:])
    for _ in range(generator.choice([1, 1, 1, 2, 3])):
        at = generator.choice([n for n, token in enumerate(tokens) if token.strip()])
        alike = [token for token in tokens if token[:1].isalnum() == tokens[at][:1].isalnum() and token.strip()]
        other = generator.choice(generator.choice([alike, alike, ODDITIES]))
        tokens[at : at + generator.choice([1, 1, 1, 1, 0, 3])] = [other] * (generator.random() < 0.9)
    return text[:start] + "".join(tokens)


@cache
def scheduled(seed):
    if seed % 10 == 0:
        function, args = kernels.matmul, [tw.Tensor((20, 20))] * 3
        schedule = tw.Schedule(original := tw.program(function, *args))
        exec(tw.jit(function).compile(*args).report.trace, {"s": schedule})
        return original, schedule
    _, function, args = random_program(seed)
    drawer = StepDrawer(tw.Schedule(original := tw.program(function, *args, dynamic=seed % 3 == 0), seed), seed)
    for _ in range(12):
        with suppress(tw.ScheduleError, IndexError):
            drawer.take()
    return original, drawer.s


def read_dialect(seed, folder):
    program = tw.parse(mangled(str(scheduled(seed // 25)[1].program), random.Random(seed)))
    assert str(tw.parse(str(program))) == str(program)
    if seed % 4 == 0:
        tw.build(program)


def read_trace(seed, folder):
    generator, (original, schedule) = random.Random(seed), scheduled(seed // 25)
    saved = json.loads(text := schedule.trace.to_json())
    if seed % 5 and saved["steps"]:
        step = generator.choice(saved["steps"])
        owner = step["kwargs"] if step["kwargs"] and seed % 2 else step["args"] or step
        key = generator.choice(list(owner) if isinstance(owner, dict) else range(len(owner)))
        owner[key] = [generator.choice(VALUES)] * 2 if seed % 7 == 0 else generator.choice(VALUES)
    trace = tw.Trace.from_json(json.dumps(saved) if seed % 5 else mangled(text, generator))
    str(trace)
    (again := tw.Schedule(original)).replay(trace)
    str(again.program)


def read_c(seed, folder):
    (source := folder / "in.c").write_text(mangled(C_FILE, random.Random(seed), C_FILE.index("  for") * (seed % 4 > 0)))
    optimize_file(source, folder / "out.c", [], {}, Options(), FloatMode())


READERS = {read_dialect: 300, read_trace: 400, read_c: 120}


def outcomes(reader, seeds, folder):
    for seed in seeds:
        try:
            reader(seed, folder)
            yield "result"
        except tw.Error:
            yield "refusal"
        except Exception as error:
            error.add_note(f"{reader.__name__}, seed {seed}")
            yield error


@pytest.mark.parametrize("reader", READERS)
@pytest.mark.long
def test_each_input_gives_a_result_or_a_refusal(reader, tmp_path):
    assert set(outcomes(reader, range(READERS[reader]), tmp_path)) == {"result", "refusal"}


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    with tempfile.TemporaryDirectory() as scratch:
        for each in READERS:
            found = list(outcomes(each, range(first, first + count), Path(scratch)))
            print(each.__name__, found.count("result"), "results,", found.count("refusal"), "refusals")
            faults = {traceback.format_tb(e.__traceback__)[-1]: e for e in found if isinstance(e, Exception)}
            for fault in faults.values():
                traceback.print_exception(fault, limit=-3)
