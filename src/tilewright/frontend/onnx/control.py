"""ONNX's If, and the subgraphs that it shares with the loops."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import onnx

from tilewright.arrays.lazy import LazyArray
from tilewright.errors import Error
from tilewright.frontend.onnx.registry import Operand, TensorSequence, converts, single
from tilewright.graph.branches import branched
from tilewright.graph.values import Value, as_value, current_graph


@dataclass(frozen=True)
class Subgraph:
    """Holds a subgraph, and builds it when it is called with its inputs. Only `build` may give sequences."""

    build: Callable[..., list[Operand]]
    outputs: Sequence[onnx.ValueInfoProto]

    def __call__(self, *inputs: LazyArray) -> list[LazyArray]:
        return list(map(tensor, self.build(*inputs)))


def tensor(result: Operand) -> LazyArray:
    """Refuses a sequence as the result of a body."""
    if isinstance(result, TensorSequence):
        raise Error("its body gives a sequence where it must give a tensor")
    return result


@converts("If")
def _branch(condition: LazyArray, *, then_branch: Subgraph, else_branch: Subgraph) -> list[Operand]:
    """Converts `If`. The condition is compiled in if it is a setting, or if the branches differ in rank or length."""
    test = as_value(condition)
    results = None if current_graph().is_discrete(test) else _merged_branches(test, then_branch, else_branch)
    return results or (then_branch if single(condition) else else_branch).build()


def _merged_branches(test: Value, then: Subgraph, otherwise: Subgraph) -> list[Operand] | None:
    """Returns the results of the branch that a run takes, or None if their ranks or lengths depend on which that is.

    Sequences leave a branch as their tensors, and are put together again outside it.
    """
    built: list[list[Operand]] = []

    def flattened(branch: Subgraph) -> list[LazyArray]:
        built.append(branch.build())
        return [x for each in built[-1] for x in (each.tensors if isinstance(each, TensorSequence) else [each])]

    undo = current_graph().checkpoint()
    merged = branched(test, partial(flattened, then), partial(flattened, otherwise))
    if merged is None or _grouping(built[0]) != _grouping(built[-1]):
        undo()
        return None
    rest = iter(merged)
    return [
        replace(each, parts=tuple(islice(rest, len(each.tensors)))) if isinstance(each, TensorSequence) else next(rest)
        for each in built[0]
    ]


def _grouping(results: Sequence[Operand]) -> list[tuple[int, str] | None]:
    """Returns the length and the type of each sequence, and None for each tensor."""
    return [(len(each.tensors), str(each.dtype)) if isinstance(each, TensorSequence) else None for each in results]
