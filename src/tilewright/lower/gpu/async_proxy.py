"""Orders the work of Hopper's Tensor Cores and copy engine, which run beside the threads and need fences and waits."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import groupby

from tilewright.ir.buffer import REGISTER, SHARED, Buffer
from tilewright.ir.expr import constant_value, truth
from tilewright.ir.index import Expr
from tilewright.ir.interning import immutable
from tilewright.ir.node import contains, find, splice
from tilewright.ir.stmt import (
    Block,
    Body,
    If,
    Loop,
    Stmt,
    Store,
    bodies,
    map_bodies,
    statements,
    temporaries_of,
    touched_by,
)
from tilewright.lower.flatten import IntrinsicCall, written_in
from tilewright.lower.gpu.nodes import Barrier, Handshake, Ordering, lane_count
from tilewright.lower.gpu.tensor_maps import BulkCopy
from tilewright.lower.storage import element_count
from tilewright.targets.gpu import THREAD_LEVEL, WARPGROUP

PROXY_FENCE = Ordering("fence.proxy.async.shared::cta")
_COMMIT_STORES = Ordering("cp.async.bulk.commit_group")
_FINISH_STORES = Ordering("cp.async.bulk.wait_group 0")
_STORES_HAVE_READ = Ordering("cp.async.bulk.wait_group.read 0")


@immutable
class _Product(IntrinsicCall):
    """Starts a warpgroup's product, which adds to its results or overwrites them."""

    adds: bool = True

    @property
    def arguments(self) -> tuple[Expr, ...]:
        return (truth(self.adds),)


def with_fences(kernel: Loop, repeats: bool) -> tuple[Loop, Body]:
    """Adds the fences and waits to a flat kernel, or to its consumers' part. Returns it, and what a thread does last.

    A block that `repeats` runs one iteration of the kernel's loop after another, in the same memory.
    """
    readers = [
        *(call for call in find(IntrinsicCall, kernel) if lane_count(call) == WARPGROUP),
        *find(BulkCopy, kernel),
    ]
    plain = {b.name for b in temporaries_of(kernel) if b.memory != REGISTER and not b.stages}
    is_fenced = any(
        buffer.memory == SHARED and buffer.name in plain & touched_by(*readers) for buffer in temporaries_of(kernel)
    )

    def visit(node: Stmt) -> Stmt | Body:
        if isinstance(node, Barrier) and is_fenced:
            return PROXY_FENCE, node
        return _released_late(map_bodies(node, lambda body: _waited_for(body, visit)))

    def inside_block(loop: Loop) -> Loop:
        match loop.body:
            case [Loop(thread=thread) as inner] if thread and thread not in THREAD_LEVEL:
                return replace(loop, body=(inside_block(inner),))
        body = list(_waited_for(loop.body, visit))
        if body[-1] == _FINISH_STORES:  # Nothing waits for these but the next use of their panel.
            body.pop()
        if repeats and (users := [n for n, node in enumerate(body) if plain & touched_by(node)]):
            body[users[0] : users[0]] = (_STORES_HAVE_READ, Barrier()) if contains(BulkCopy, kernel) else (Barrier(),)
        return replace(loop, body=tuple(body))

    return inside_block(kernel), (_STORES_HAVE_READ,) if contains(BulkCopy, kernel) else ()


def _kind(node: Stmt) -> str | None:
    """Says whether all that a statement does is to start products, or to start stores."""
    leaves = [each for each in statements(node) if not any(bodies(each))]
    if all(lane_count(leaf) == WARPGROUP for leaf in leaves):
        return "products"
    return "stores" if all(isinstance(leaf, BulkCopy) and not leaf.is_load for leaf in leaves) else None


def _waited_for(body: Body, visit: Callable[[Stmt], Stmt | Body]) -> Body:
    """Has each run of products or of stores finish before the next statement, which `visit` sees."""
    result: list[Stmt] = []
    for kind, group in groupby(body, _kind):
        run = tuple(group)
        if kind == "products":
            result += _products(run, result)
        elif kind == "stores":
            result += *run, _COMMIT_STORES, _FINISH_STORES
        else:
            result += splice(run, visit)
    return tuple(result)


def _products(run: Body, earlier: Sequence[Stmt]) -> Body:
    """Puts a run of products between its fence and its wait. The first one overwrites results that are all zero."""
    calls = find(IntrinsicCall, *run)
    registers = dict.fromkeys(e.buffer for call in calls for e in call.elements if e.buffer.memory == REGISTER)
    results = tuple(buffer for buffer in registers if buffer.name in written_in(*calls))
    is_straight = all(not isinstance(node, If | Loop) or getattr(node, "thread", None) for node in statements(*run))
    has_one_width = len({call.intrinsic for call in calls}) == 1
    zero = {b for b in results if is_straight and has_one_width and _zeros(earlier, b) == element_count(b).offset}
    started = set()

    def visit(node: Stmt) -> Stmt:
        if not isinstance(node, IntrinsicCall):
            return map_bodies(node, lambda body: splice(body, visit))
        first = node.elements[0]
        adds = first.buffer not in zero or first in started
        started.add(first)
        return _Product(node.intrinsic, node.elements, node.may_fuse, (), adds, origin=node.origin)

    fence = Ordering("wgmma.fence.sync.aligned", tuple(buffer for buffer in registers if buffer not in zero))
    return fence, *splice(run, visit), Ordering("wgmma.commit_group.sync.aligned"), _wait_for_products(0, results)


def _zeros(body: Sequence[Stmt], buffer: Buffer) -> int:
    """Counts the elements of a temporary in registers that some statements certainly leave zero."""
    users = [node for node in body if buffer.name in touched_by(node)]
    if len(users) == 1 and not isinstance(users[0], Store):
        is_run = isinstance(users[0], If | Block) or getattr(users[0], "thread", None)
        return min(_zeros(inner, buffer) for inner in bodies(users[0])) if is_run else 0
    stores = [node for node in users if isinstance(node, Store) and constant_value(node.value) == 0]
    return len({store.indices for store in stores if not store.variables}) if len(stores) == len(users) else 0


def _wait_for_products(pending: int, results: tuple[Buffer, ...]) -> Ordering:
    return Ordering(f"wgmma.wait_group.sync.aligned {pending}", results)


def _released_late(node: Stmt) -> Stmt | Body:
    """Lets a loop of nothing but products start those of one iteration before those of the last one have finished."""
    if not isinstance(node, Loop) or node.thread:
        return node
    work = [each for each in node.body if not isinstance(each, Handshake)]
    if len(work) < 4 or not isinstance(wait := work[-1], Ordering) or wait != _wait_for_products(0, wait.registers):
        return node
    rings = [each.buffer for each in node.body if isinstance(each, Handshake) and each.step == "release"]
    if any(_kind(each) != "products" for each in work[1:-2]) or not rings or any(ring.stages < 2 for ring in rings):
        return node
    releases = [Handshake("release", ring) for ring in rings]
    body = [each for each in node.body if each is not wait and each not in releases]
    body += _wait_for_products(1, ()), *(Handshake("hold", ring) for ring in rings)
    return replace(node, body=tuple(body)), wait, *(Handshake("let go", ring) for ring in rings)
