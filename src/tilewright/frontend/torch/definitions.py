"""Expands an operator without a converter into calls that have one, by running PyTorch's definition on fake tensors.

That happens while Dynamo compiles, so whatever a definition asks about symbolic sizes becomes one of Dynamo's guards.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.fx import Node
from torch.fx.node import map_arg
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tilewright.errors import Error, require
from tilewright.frontend.torch.decompositions import decompositions
from tilewright.frontend.torch.registry import converter_of

_BAD_ARGUMENTS = (AssertionError, IndexError, RuntimeError, TypeError, ValueError)
"""What PyTorch's rules for shapes and types raise."""


class UnknownOperatorError(Error):
    """Reports an operator that has neither a converter nor a decomposition."""


@dataclass(frozen=True)
class OperatorCall:
    """Records one call in a definition. Each fake tensor in it stands for one value, and settles its shape and type."""

    target: torch._ops.OpOverload | None
    """An operator with a converter, or None if the results are the arguments."""
    args: Sequence[Any]
    kwargs: dict[str, Any]
    results: Sequence[Any]


@dataclass(frozen=True)
class Definition:
    """Holds the calls that compute the results of a node."""

    inputs: Sequence[Any]
    """What stands for each of the node's inputs."""
    calls: Sequence[OperatorCall]
    results: Sequence[Any]


def definition_of(node: Node) -> Definition:
    """Expands a node's operator."""
    shape_env = torch._guards.TracingContext.get().fake_mode.shape_env
    recorder = _Recorder(FakeTensorMode(allow_fallback_kernels=False, shape_env=shape_env))
    inputs = {given: recorder.stand_in(given.meta.get("val")) for given in node.all_input_nodes}
    args, kwargs = map_arg((node.args, node.kwargs), inputs.__getitem__)
    if kwargs.get("device") is not None:
        kwargs = {**kwargs, "device": torch.device("cpu")}
    try:
        with enable_python_dispatcher(), shape_env.ignore_fresh_unbacked_symbols():
            results = recorder.call(node.target, args, kwargs)
    except Error:
        raise
    except _BAD_ARGUMENTS as error:
        raise Error(str(error).partition("\n")[0]) from None
    return Definition(list(inputs.values()), recorder.calls, tree_leaves(results))


class _Recorder(TorchDispatchMode):  # type: ignore[misc]
    """Records the calls that definitions make. The strides and the device of its fake tensors have no meaning."""

    def __init__(self, fake_mode: FakeTensorMode) -> None:
        super().__init__()
        self.calls: list[OperatorCall] = []
        self._fake_mode = fake_mode

    def stand_in(self, example: Any) -> Any:
        """Makes a new fake tensor like another. A number stands for itself."""
        if not isinstance(example, torch.Tensor):
            return example
        with self._fake_mode:
            return torch.empty(example.shape, dtype=example.dtype, device="cpu")

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.ops.prim.device.default:
            return func(*args)
        if func is torch.ops.aten.lift_fresh.default and not isinstance(args[0], FakeTensor):
            self.calls.append(OperatorCall(None, args, {}, [fake := self.stand_in(args[0])]))
            return fake
        return self.call(func, args, kwargs or {})

    def call(self, target: Any, args: Any, kwargs: Any) -> Any:
        """Records a call, or those of its definition, and returns its fake results."""
        if not converter_of(target) and target not in decompositions():
            with self:
                result = target.decompose(*args, **kwargs)
            if result is NotImplemented:
                raise UnknownOperatorError(f"there is no converter for {target}")
            return result
        with self._fake_mode:
            result = target(*args, **kwargs)
        if converter_of(target):
            self.calls.append(OperatorCall(target, args, kwargs, tree_leaves(result)))
            return result
        with self:
            parts = decompositions()[target](*args, **kwargs)
        require(parts is not NotImplemented, "its definition does not take these operands")
        self.calls.append(OperatorCall(None, tree_leaves(parts), {}, tree_leaves(result)))
        return result
