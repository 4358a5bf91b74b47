"""A jitted function runs the code that its plain function has now, and no other."""

import functools
import importlib.util
import inspect
import os
import subprocess
import sys

import numpy as np
import pytest

import tilewright as tw

from oracle import check, define

X = np.arange(3.0)


@pytest.fixture
def load(tmp_path):
    """Imports a text as a module, always from the same file."""

    def imported(text):
        (path := tmp_path / "steps.py").write_text(text)
        os.utime(path, (1, 1))
        module = importlib.util.module_from_spec(importlib.util.spec_from_file_location("steps", path))
        exec(compile(text, str(path), "exec"), vars(module))
        return module

    return imported


LAMBDAS = """
a = lambda x: x + 1; b = lambda x: x + 1.5; unused = 0; c = lambda x: x + True
table = {"half": lambda x: x / 2, "twice": lambda x: x * 2, "zero": lambda x: x * 0.0, "minus": lambda x: x * -0.0}
adder = lambda n: lambda x: x + n
def applied(x, f=lambda x: x - 7, g=lambda x: x - 8): return g(f(x)) * f(x)
long = (lambda x:
        x * 3, lambda x:
            x * 4, lambda x: (lambda y: y * 5)(x) + (lambda y: y * 6)(x))
if True:
    def twin(x): return x + 10
    first = twin
    def twin(x): return x + 20
functions = a, b, c, *table.values(), adder(9), applied, *long, first, twin
"""


@pytest.mark.parametrize("in_notebook", [False, True])
def test_each_function_of_a_line_is_found(in_notebook, load):
    functions = define(LAMBDAS) if in_notebook else load(LAMBDAS).functions

    def all_of(x):
        return np.stack([f(x) for f in functions])

    assert tw.jit(all_of)(X).tobytes() == all_of(X).tobytes()
    check(tw.jit(functions[1]), functions[1], X)


def test_code_and_defaults_that_are_replaced_are_followed():
    def inner(x, by=2, *, plus=0):
        return x * by + plus

    def passed(x):
        return x + 1

    def outer(x, f, scale=1.0):
        return f(jitted(x)) * scale

    def renamed(y, f, scale, shift=5):
        return f(jitted(y)) * scale + shift

    jitted, compiled = tw.jit(inner), tw.jit(outer)
    edits = [
        (passed, "__doc__", ""),
        (inner, "__defaults__", (3,)),
        (inner, "__kwdefaults__", {"plus": 4}),
        (jitted, "__code__", (lambda x, by, *, plus: x - by - plus).__code__),
        (passed, "__code__", (lambda x: x * x).__code__),
        (outer, "__defaults__", (2.0,)),
        (outer, "__defaults__", (3.0, 4)),
    ]
    for target, attribute, value in edits:
        if value == (3.0, 4):
            outer.__code__ = renamed.__code__
        setattr(target, attribute, value)
        check(compiled, outer, X, passed)
    inner.__kwdefaults__["plus"] = 9
    assert (compiled(y=X, f=passed, shift=0) == ((X - 12) ** 2) * 3).all()


def test_a_wrapper_is_not_taken_for_the_jitted_function_inside():
    @tw.jit
    def inner(x):
        return x + 1

    @functools.wraps(inner)
    def wrapper(x, by=10):
        return inner(x) * by

    check(tw.jit(lambda x: wrapper(x)), wrapper, X)
    assert (tw.jit(wrapper)(X, 3) == (X + 1) * 3).all()


def test_a_class_of_the_same_name_is_another_argument():
    scaled = tw.jit(lambda x, settings: x * settings.gain)
    for gain in 2, 3:
        assert (scaled(X, type("Settings", (), {"gain": gain})) == X * gain).all()


def test_an_edited_file_never_stands_for_the_running_code(load):
    text = "def f(x):\n    return x * {}\n"
    early = tw.jit(load(text.format("1.0")).f)
    unseen = load(text.format("1  ")).f
    late = load(text.format("2.0")).f  # with the same size and date
    assert (tw.jit(late)(X) == X * 2).all()
    assert (early(X) == X).all()
    with pytest.raises(tw.Error, match="has changed since it was imported"):
        tw.jit(unseen)(X)


def test_a_function_that_has_only_moved_is_found(load):
    text = "import numpy as np\ndef f(x):\n    return np.sqrt(x)\n"
    function = load(text).f
    load(f"# a comment\n\n{text}")
    check(tw.jit(function), function, X)


def test_a_cell_that_is_replaced_is_not_compiled():
    function, other = (define(f"def f(x):\n    return x + {n}") for n in (1, 2))
    function.__code__ = function.__code__.replace(co_filename=other.__code__.co_filename)
    with pytest.raises(tw.Error, match="has changed"):
        tw.jit(function)(X)


NOTEBOOK = '''
import os, pathlib
from IPython.core.interactiveshell import InteractiveShell

def save(time, helper, plain, jitted):
    pathlib.Path("steps.py").write_text(f"""import numpy as np, tilewright as tw
def helper(x, by={helper}):
    return (np.abs(x)
            * by)
def plain(x):
    return np.abs(helper(x)) + {plain}
@tw.jit
def jitted(x):
    return helper(x) - {jitted}
""")
    os.utime("steps.py", (time, time))

shell = InteractiveShell.instance()
save(2e9, 2, 1, 1)
for cell in "%load_ext autoreload", "%autoreload 2", "import numpy as np, tilewright as tw; from steps import *":
    shell.run_cell(cell).raise_error()
shell.run_cell("""import math
ours = tw.jit(plain); both = tw.jit(lambda x: ours(x) * jitted(x) * math.cos(0))""").raise_error()
for time, (a, b, c) in enumerate([(2, 1, 1), (3, 1, 1), (3, 5, 1), (3, 5, 7)]):
    save(2e9 + 10 * time, a, b, c)
    shell.run_cell(f"assert both(np.ones(1))[0] == {(a + b) * (a - c)}").raise_error()
shell.run_cell("assert jitted(np.ones(1))[0] == -4").raise_error()
'''


def test_ipython_reloads_plain_and_jitted_functions(tmp_path):
    settings = os.environ | {"IPYTHONDIR": str(tmp_path), "PYTHONDONTWRITEBYTECODE": "1"}
    subprocess.run([sys.executable, "-c", NOTEBOOK], cwd=tmp_path, env=settings, check=True, timeout=300)


def test_a_flag_that_other_compilers_change_is_no_edit():
    def twice(x):
        return 2 * x

    twice.__code__ = twice.__code__.replace(co_flags=twice.__code__.co_flags & ~inspect.CO_OPTIMIZED)
    assert np.array_equal(tw.jit(twice)(X), 2 * X)
