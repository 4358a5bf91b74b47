"""Reads calls as they are written on the command line, such as `dot(float32[64], "b.npy")`."""

import ast
import runpy
import sys
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.api.function import Function, jit
from tilewright.api.kernel import Kernel
from tilewright.errors import Error
from tilewright.ir.dtypes import TYPE_NAMES, dtype_named
from tilewright.ir.tensor import Tensor


def load(file: Path) -> dict[str, Any]:
    """Returns what a Python file defines. Its `if __name__ == "__main__"` part does not run."""
    if not file.is_file():
        raise Error(f"there is no file {file}")
    sys.path.insert(0, str(file.resolve().parent))
    try:
        return runpy.run_path(str(file.resolve()), run_name=file.stem)
    except SyntaxError as error:
        raise Error(f"cannot read {error.filename or file}:{error.lineno or 1} as Python: {error.msg}") from None


def read_call(
    text: str, scope: Mapping[str, Any], frozen: Collection[str], needs_weights: bool = False
) -> tuple[Function, list[Any], int]:
    """Returns a call's function, its arguments, and its count as in `12 * f(...)`. Nothing is evaluated."""
    try:
        node = ast.parse(text.strip(), mode="eval").body
    except (SyntaxError, ValueError) as error:
        raise Error(f"cannot read the call {text!r}: {error}") from None
    count = 1
    match node:
        case ast.BinOp(ast.Constant(int(count)), ast.Mult(), node):
            pass
    if not isinstance(node, ast.Call) or not isinstance(node.func, ast.Name) or node.keywords:
        raise Error(f"{text!r} is not a call such as 'scale(float32[100, 30], 2.5)'")
    found: Callable[..., Any] | None = scope.get(node.func.id)
    if not callable(found):
        raise Error(f"the file defines no function {node.func.id}")
    function = found if isinstance(found, Function) else jit(found)
    named = function._name_arguments(tuple(map(_argument, node.args)), {})
    if needs_weights and (blank := [name for name in frozen if isinstance(named.get(name), Tensor)]):
        raise Error(f'the frozen argument {blank[0]} needs its elements. Give it as a file, such as "w.npy".')
    weights = {name: _filled(named.pop(name)) for name in frozen if name in named}
    return function.freeze(**weights) if weights else function, list(named.values()), count


def check_frozen(names: Collection[str], functions: Sequence[Function]) -> None:
    """Refuses a name after --freeze that none of the functions has."""
    if unknown := set(names).difference(*(function._definition.frozen for function in functions)):
        raise Error(f"--freeze names {min(unknown)}, which is no parameter of these functions")


def compile_call(
    file: Path, text: str | None, frozen: Collection[str], needs_weights: bool = False, **options: Any
) -> tuple[Kernel, list[Any]]:
    """Compiles a call of one of a file's functions, and returns the kernel and the arguments."""
    if text is None:
        raise Error("name a call of one of the file's functions, such as 'scale(float32[9, 4], 2.5)'")
    function, args, _ = read_call(text, load(file), frozen, needs_weights)
    check_frozen(frozen, [function])
    return jit(function, **options).compile(*args), args


def _argument(node: ast.expr) -> Any:
    try:
        match node:
            case ast.Subscript(ast.Name(name), shape) if name in TYPE_NAMES:
                return Tensor(ast.literal_eval(shape), dtype_named(name))
            case ast.Constant(str(file)) if file.endswith(".npy"):
                return np.load(file)
        return ast.literal_eval(node)
    except (OSError, ValueError, EOFError) as error:
        advice = 'Write a number, an array such as float32[100, 30], or a file such as "x.npy".'
        cause = "" if "malformed" in str(error) else f": {error}"
        raise Error(f"cannot read the argument {ast.unparse(node)}{cause}. {advice}") from None


def _filled(value: Any) -> Any:
    return np.ones(value.shape, value.dtype) if isinstance(value, Tensor) else value
