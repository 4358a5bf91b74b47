"""Defines `tw.torch_operator`, which registers a kernel as a custom operator of PyTorch."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np

from tilewright.api.function import Function, jit
from tilewright.errors import Error
from tilewright.ir.dtypes import dtype_named
from tilewright.ir.program import ArrayParameter
from tilewright.ir.stmt import written_by
from tilewright.ir.tensor import Tensor
from tilewright.runtime.tensors import tensor_of

REGISTERED: set[str] = set()


def torch_operator(name: str, function: Callable[..., Any], /, *examples: Any) -> Any:
    """Registers a function as `torch.ops.namespace.name`, given as "namespace::name", and returns its definition.

    The examples show which arguments are tensors and which numbers. Calls may have other shapes and types.
    """
    torch = import_module("torch")
    own = function if isinstance(function, Function) else jit(function)
    arguments = own._name_arguments(examples, {})
    program = own._definition.translate(arguments).whole_program()
    written = written_by(program)
    arrays = {p.name for p in program.parameters if isinstance(p, ArrayParameter)}
    if any(result.buffer in program.inputs for result in program.results):
        raise Error(
            f"{program.name} returns one of its arguments, which an operator of PyTorch may not. Return a copy."
        )
    if any(result.alternatives for result in program.results):
        advice = "Convert it to one, as in np.float32(...)."
        raise Error(f"{program.name} returns a value whose type depends on the path taken. {advice}")
    if others := [
        key for key, value in arguments.items() if key not in arrays and type(value) not in (bool, int, float, str)
    ]:
        raise Error(f"argument {others[0]} of an operator must be a tensor, a Python number or a string")
    kinds = []
    for number, (key, value) in enumerate(arguments.items()):
        tensor = f"Tensor(a{number}!)" if key in written else "Tensor"
        kinds.append(f"{tensor if key in arrays else type(value).__name__} {key}")
    returned = "Tensor" if len(program.results) == 1 else f"({', '.join(['Tensor'] * len(program.results))})"

    def packed(results: list[Any]) -> Any:
        return tuple(results) if len(results) > 1 else results[0] if results else None

    def device_of(args: tuple[Any, ...]) -> Any:
        return next((each.device for each in args if isinstance(each, torch.Tensor) and not each.is_cpu), "cpu")

    def run(*args: Any) -> Any:
        with torch.no_grad():
            found = own(*args)
        items = found if isinstance(found, tuple) else [] if found is None else [found]
        tensors = (each if isinstance(each, torch.Tensor) else tensor_of(np.asarray(each)) for each in items)
        return packed([tensor.to(device_of(args)) for tensor in tensors])

    def shapes(*args: Any) -> Any:
        given = [
            Tensor(tuple(map(int, a.shape)), dtype_named(str(a.dtype)[6:])) if isinstance(a, torch.Tensor) else a
            for a in args
        ]
        device = device_of(args)
        results = own._definition.translate(own._name_arguments(tuple(given), {})).program.results
        return packed(
            [
                torch.empty(
                    [n.offset for n in r.buffer.shape], dtype=getattr(torch, r.buffer.dtype.name), device=device
                )
                for r in results
            ]
        )

    changed = [key for key in arguments if key in written]
    definition = torch.library.custom_op(name, run, mutates_args=changed, schema=f"({', '.join(kinds)}) -> {returned}")
    if program.results:
        definition.register_fake(shapes)
    REGISTERED.add(name)
    return definition
