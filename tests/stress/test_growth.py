"""Compile time is about linear in the program. Work is counted in calls of Python's functions."""

import cProfile
import pstats

import numpy as np
import pytest
from typer.testing import CliRunner

import tilewright as tw
from tilewright.auto import sections
from tilewright.auto.rules import default_schedule
from tilewright.cli.main import app
from tilewright.ir import interning
from tilewright.ir.node import node_count
from tilewright.ir.stmt import Loop, statements
from tilewright.normalize import scalars
from tilewright.targets.host import host_target

from networks import expected, model_of
from oracle import define, integers, same

SQUARE = np.linspace(0.2, 0.7, 2304, dtype=np.float32).reshape(48, 48)


@pytest.fixture
def short_sections(monkeypatch):
    """So that programs which compile quickly have several."""
    monkeypatch.setattr(sections, "MAX_BLOCKS", 8)
    monkeypatch.setattr(scalars, "_MAX_STATEMENTS", 12)


def assert_linear(compile_one, count):
    def work(length):
        interning._TABLE.sweep()  # so that one program's work does not spare that of the next
        with cProfile.Profile() as profile:
            compile_one(length)
        return pstats.Stats(profile).total_calls

    assert work(3 * count) < 4.2 * work(count)


def lines(text, count, indent):
    return "".join(f"{' ' * indent}{line}\n" for n in range(count) for line in text.replace("#", str(n)).splitlines())


def on_arrays(text, count):
    return define(f"def f(a):\n    x = a.copy()\n    y = a * 0.5\n{lines(text, count, 4)}    return x, y")


def in_loop(text, count):
    head = "def f(a):\n    out = np.zeros_like(a)\n    for i in range(48):\n        x, k = a[i, 0], i\n"
    return define(f"{head}{lines(text, count, 8)}        out[i, 0] = x + a[k, 1]\n    return out")


def checked(function, **options):
    kernel = tw.jit(function, **options).compile(SQUARE)
    np.testing.assert_allclose(kernel(SQUARE), function(SQUARE), rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    "text",
    [
        "x = 2.5 * x * (1 - x)",
        "x, y = x * x - y * y, x * y + 0.1",
        "x = x.reshape(36, 64).T.reshape(48, 48).T",
        "x += y",
        "x[1:] = x[:-1] * 0.5",
    ],
)
@pytest.mark.long
def test_array_statements(text, short_sections):
    assert_linear(lambda count: checked(on_arrays(text, count)), 7)


@pytest.mark.parametrize(
    "text",
    ["x = x * x - 0.3", "k = (k + k // 2) % 48", "out[i, 1] += a[i, 2] * #", "if x > 0.4:\n    x = x * 0.9"],
)
@pytest.mark.long
def test_statements_in_a_loop(text, short_sections):
    assert_linear(lambda count: checked(in_loop(text, count)), 20)


def test_one_nested_expression():
    def compile_one(count):
        text = "a"
        for _ in range(count):
            text = f"np.roll({text}, 5)[::-1]"
        checked(define(f"def f(a):\n    return {text}"))

    assert_linear(compile_one, 7)


@pytest.mark.parametrize("target", ["cuda", "davinci"])
def test_other_targets(target, short_sections):
    text = "y += x"
    assert_linear(lambda count: tw.jit(on_arrays(text, count), target=target, simulate=True).compile(SQUARE), 6)


def test_c(tmp_path, short_sections):
    def compile_one(count):
        body = lines("t = 2.5 * t * (1 - t);\ny[i] += t;", count, 0)
        region = f"#pragma scop\nfor (int i = 0; i < 64; i++) {{ float t = x[i];\n{body}}}\n#pragma endscop"
        (tmp_path / "in.c").write_text(f"void f(float x[64], float y[64]) {{\n{region}\n}}\n")
        CliRunner().invoke(app, ["opt", str(tmp_path / "in.c"), "-o", str(tmp_path / "out.c")])
        assert (tmp_path / "out.c").exists()

    assert_linear(compile_one, 15)


@pytest.mark.parametrize(
    "step, last",
    [
        ("a# = Sigmoid(x#)\nx#n = Mul(x#, a#)", "Identity(x#)"),
        ("a# = Reshape(x#, wide)\nb# = Transpose(a#)\nc# = Reshape(b#, square)\nx#n = Neg(c#)", "Identity(x#)"),
        ("c# = Constant<value_float = #.5>()\nx#n = Mul(x0, c#)", "Concat<axis = 1>(@)"),
    ],
    ids=["reuse", "reshapes", "concatenation"],
)
@pytest.mark.long
def test_models(step, last):
    def compile_one(count):
        body = "\n".join(step.replace("#n", str(n + 1)).replace("#", str(n)) for n in range(count))
        result = last.replace("#", str(count)).replace("@", ", ".join(f"x{n + 1}" for n in range(count)))
        model = model_of(
            f"g (float[48, 48] x0) => (float[] y) {{ {body}\ny = {result} }}", wide=[36, 64], square=[48, 48]
        )
        compiled = tw.load_onnx(model).compile(feeds := {"x0": SQUARE})
        np.testing.assert_allclose(compiled(feeds)[0], expected(model, feeds)[0], rtol=1e-4)

    assert_linear(compile_one, 48 if "@" in last else 12)


def test_a_chain_that_reuses_its_results_is_one_vector_loop():
    function = define("def f(x):\n" + lines("x = np.where(x > 0.5, x * x, 2.5 * x * (1 - x))", 16, 4) + "    return x")
    program = same(function, SQUARE).program
    assert all(not buffer.shape for buffer in program.buffers.values() if buffer not in program.arguments)
    assert [loop.kind for loop in statements(program) if isinstance(loop, Loop)].count("vector") == 1


def test_the_steps_for_sections_replay_on_the_whole(short_sections):
    original = tw.program(on_arrays("x = 2.5 * x * (1 - x)\ny = np.tanh(y @ x) - y.mean()", 4), SQUARE)
    plan, schedule = default_schedule(original, host_target()), tw.Schedule(original)
    schedule.replay(plan.trace)
    assert schedule.program.body == plan.program.body
    assert schedule.program.buffers == plan.program.buffers


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint64])
def test_a_hash_shifts_whole_vectors(dtype):
    function = define("def f(x):\n" + lines("x = x ^ (x >> 3)\nx = x + (x << 5)", 2, 4) + "    return x")
    assert "tw_lane++" not in same(function, integers(dtype, 256), exact=True).source


def test_nested_squares_of_a_number():
    function = in_loop("x = " + "(1 - " * 16 + "x" + ") ** 2" * 16, 1)
    assert node_count(tw.program(function, SQUARE)) < 5000


def test_many_jumps_in_a_row():
    checked(in_loop("if x > 0.6 + #:\n    continue\nx = x * 1.001", 200))
