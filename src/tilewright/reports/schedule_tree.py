"""Prints a scheduled program as a polyhedral schedule tree."""

from collections.abc import Callable, Iterator, Sequence
from itertools import takewhile
from textwrap import indent

from tilewright.analysis.bands import Band, band_at
from tilewright.analysis.kinds import CONCURRENT
from tilewright.analysis.matching import coordinate_name
from tilewright.analysis.transfers import Transfer
from tilewright.ir.buffer import coordinate
from tilewright.ir.expr import TRUE
from tilewright.ir.expr_printer import expr_text, index_text
from tilewright.ir.nests import perfect_nest
from tilewright.ir.node import find
from tilewright.ir.program import Program
from tilewright.ir.sites import Site, sites, top_sites
from tilewright.ir.stmt import Block, If, Loop, Stmt
from tilewright.ir.substitute import substitute

Marks = Callable[[Block], str | None]
"""Where a block runs, if that is worth saying."""


def _no_mark(block: Block) -> None:
    return None


def schedule_tree(program: Program, transfers: Sequence[Transfer] = (), marks: Marks = _no_mark) -> str:
    """Prints the tree. Each copy block is an extension of the domain."""
    leaves = [site.node for site in sites(program, Block) if not site.node.copy and not find(Block, *site.node.body)]
    lines = _sequence(top_sites(program), marks)
    if transfers:
        before, after = (
            [_extension(t) for t in transfers if t.direction == way] for way in ("to_device", "from_device")
        )
        lines = _nested("sequence:", [*before, *_nested("filter: domain", lines), *after])
    return "\n".join(["domain:", *(f"  {_domain(block)}" for block in leaves), *lines])


def _extension(transfer: Transfer) -> str:
    names = {coordinate_name(axis): coordinate(axis) for axis in range(len(transfer.buffer.shape))}
    part = "" if transfer.condition == TRUE else f" : {expr_text(substitute(transfer.condition, names))}"
    return f"extension: {transfer.name}[{', '.join(map(index_text, names.values()))}]{part}"


def _level(loop: Loop) -> str | None:
    return loop.thread and ("thread" if loop.thread.startswith("thread") else "kernel")


def _domain(block: Block) -> str:
    bounds = [f"{index_text(it.start)} <= {it.name} < {index_text(it.stop)}" for it in block.iterators]
    conditions = " and ".join([*bounds, *map(expr_text, block.domain)])
    return f"{block.name}[{', '.join(block.bindings)}]" + (f" : {conditions}" if conditions else "")


def _nested(heading: str, lines: Sequence[str]) -> list[str]:
    return [heading, *(indent(line, "  ") for line in lines)]


def _sequence(children: Sequence[Site[Stmt]], marks: Marks) -> list[str]:
    children = [child for child in children if find(Block, child.node)]
    if len(children) <= 1:
        return [line for child in children for line in _node(child, marks)]

    def branch(child: Site[Stmt]) -> list[str]:
        blocks = find(Block, child.node)
        word = "extension" if all(block.copy for block in blocks) else "filter"
        return _nested(f"{word}: {', '.join(block.name for block in blocks)}", _node(child, marks))

    return _nested("sequence:", [line for child in children for line in branch(child)])


def _node(site: Site[Stmt], marks: Marks) -> list[str]:
    node = site.node
    if len(body := perfect_nest(node)[1]) == 1 and isinstance(body[0], Block) and (mark := marks(body[0])):
        return _nested(f"mark: {mark}", _node(site, _no_mark))
    if isinstance(node, Loop):
        band = band_at(Site(site.program, node, site.parent, site.branch, site.position))
        last = site
        count = len(list(takewhile(lambda loop: _level(loop) == _level(node), band.loops)))
        band = Band(band.loops[:count], band.coincident[:count])
        for _ in band.loops[1:]:
            last = next(last.children())
        heading = f"band: {', '.join(_members(band))}; permutable; options: {_options(band)}"
        lines = _nested(heading, _sequence(list(last.children()), marks))
        outer = [_level(around.node) for around in site.path[:-1] if isinstance(around.node, Loop)]
        return lines if _level(node) in (None, *outer) else _nested(f"mark: {_level(node)}", lines)
    if isinstance(node, Block) and not find(Block, *node.body):
        bindings = ", ".join(map(index_text, node.bindings.values()))
        partial = f" where {' and '.join(map(expr_text, node.predicate))}" if node.predicate else ""
        return [f"leaf: {node.name}[{bindings}]{partial}"]
    inner = _sequence(list(site.children()), marks)
    if isinstance(node, Block):
        return _nested(f"mark: {node.intrinsic.name if node.intrinsic else node.name}", inner)
    return _nested(f"guard: {expr_text(node.condition)}" if isinstance(node, If) else "mark: while", inner)


def _members(band: Band) -> Iterator[str]:
    for loop, coincident in zip(band.loops, band.coincident, strict=True):
        flags = ["coincident"] if coincident else []
        if loop.kind in CONCURRENT:
            flags.append(loop.thread or loop.kind)
        extents = " x ".join(index_text(axis.extent) for axis in loop.axes)
        yield f"{'*'.join(loop.names)} ({', '.join([extents, *flags])})"


def _options(band: Band) -> str:
    shapes = {"unrolled": "unroll", "guarded": "keep bounds"}
    options = [f"{loop.part} of {loop.name}" for loop in band.loops if loop.part]
    options += [f"{shapes[loop.kind]} {loop.name}" for loop in band.loops if loop.kind in shapes]
    return ", ".join(options) or "none"
