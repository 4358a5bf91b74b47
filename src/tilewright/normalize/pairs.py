"""Keeps the stores to the two parts of a complex number in one block, since apart they would take two passes."""

from tilewright.ir.index import ONE, ZERO
from tilewright.ir.names import Names
from tilewright.ir.stmt import Block, Body, Stmt, Store


def with_paired_stores(body: Body, names: Names) -> Body:
    """Groups each store to a real part with the store to the imaginary part that follows it."""
    result: list[Stmt] = []
    for node in body:
        match result[-1:], node:
            case [Store(buffer, (*at, real)) as first], Store(other, (*same, imag)) if buffer.is_complex:
                if (other, same, real, imag) == (buffer, at, ZERO, ONE):
                    node = Block(names.block(buffer.name), (), (result.pop(), node), origin=first.origin)
        result.append(node)
    return tuple(result)
