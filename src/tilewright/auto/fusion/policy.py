"""Decides what to fuse, for functions and models and for every kind of target.

A producer's value is inlined into its consumers, or the nests share some outer loops, or the value is stored whole.
Which of these is possible follows from how the nests index each other, and whether it pays from the target's costs.
The rules beside this file carry the answers out, and a model's graph keeps in one kernel whatever could be fused.
"""

import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence, Set
from dataclasses import dataclass
from enum import Enum, auto

from tilewright.auto import cost
from tilewright.auto.fusion.nests import Computation, NestGroup, SharedLoop, consecutive_subscript
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import FLOAT32, is_storage_only
from tilewright.ir.expr import Cast, Const, Load, Select, is_affine
from tilewright.ir.index import Expr, Index, has_data
from tilewright.ir.node import find
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.cpu import Cpu
from tilewright.targets.gpu import Gpu

MAX_RECOMPUTATION = 1.5
"""How often overlapping tiles may compute the average element."""
STRIP_HEIGHTS = (12, 24, 48, 96, 192, 384)
"""The heights that the tuner may try."""
KEY_TILES = (32, 64, 128, 256, 512, 1024, 2048)
"""The lengths of the tiles into which a row may be cut."""
MAX_NESTS = 32
"""A larger group saves little more, and takes longer than its parts to schedule."""
SHORT_ROW = 1 << 14
"""The passes over a single row of at most this many elements share a kernel, and on a GPU one block."""

_MAX_ROW_PASSES = 12
"""The limit on a group of passes over a row that stays in a cache anyway."""
_MAX_LOADS = 24
"""How many loads inlining may put into the readers of a value."""
_CHEAP_OPERATIONS = 4
_FEW_EVALUATIONS = 1 << 13
_MIN_ROW = 16
"""A shorter row is better reduced with vectors across the rows."""
_MIN_REUSE = 8
"""A strip may read operands again that are this many times larger than itself, since its products hide that time."""
_WEIGHT_ROOMS = 2.5
"""The weights of layers that run in strips may be this many times what stays in the second-level cache."""
_CPU_HEIGHTS = (96, 72, 48)
_CPU_STEP = 12
"""Register tiles of many heights divide this number of rows."""
_GPU_HEIGHTS = (32, 64)
_ACCELERATOR_HEIGHTS = (16, 256)
"""The lowest and the tallest strip that suit the matrix instructions."""
_MAX_TILES_IN_A_ROW = 64
"""With more tiles than this, their sums are added in levels, which keeps the total accurate."""


class Fusion(Enum):
    """How a producer and its consumers share their outer loops, if the value is not inlined."""

    ELEMENTWISE = auto()
    """They share all loops, so that one element passes between them at a time."""
    ROWS = auto()
    """They share some loops, and each makes its own pass over what is left."""
    NONE = auto()
    """No loops line up. The value is stored whole, unless tiles that overlap or strips can be used."""


@dataclass(frozen=True)
class Chain:
    """Reductions that could run a strip of rows at a time, and all nests between them."""

    members: tuple[int, ...]
    """The positions of the nests. Those that are left out do not depend on the chain."""
    group: NestGroup
    rows: SharedLoop
    """The loop to cut into strips. The other shared loops stay around it."""
    inner: Sequence[Buffer]
    """The buffers that only the chain uses, the widest first."""
    keys: Mapping[Computation, str]
    """For each computation that runs along the rows, such as over the keys of attention, its loop there."""


@dataclass(frozen=True)
class Strips:
    """The part of a chain's values that exists at a time."""

    height: int
    key_tile: int = 0
    """How much of each row it has, by online softmax if need be. Zero stands for whole rows."""
    is_narrow: bool = False
    skips: bool = False
    """The options of `merge_reductions`."""


def is_view(value: Expr) -> bool:
    """Returns whether a value only picks elements, by their indices."""
    match value:
        case Select(condition, then, otherwise):
            return is_affine(condition) and is_view(then) and is_view(otherwise)
        case Load(_, indices):
            return not any(map(has_data, indices))
    return isinstance(value, Const | Index) and not find(Load, value)


@dataclass(frozen=True)
class FusionPolicy:
    """Answers every question about fusion for one target."""

    target: Target
    number: Callable[[Index], int]
    """Evaluates an extent at the expected sizes."""

    # Inlining

    def inlines(self, value: Expr, uses: float, places: int, between_kernels: bool = False) -> bool:
        """Decides whether to compute a value again at each of some `places`, which read each element `uses` times.

        `between_kernels` says that the other choice is to let the producer's kernel store it. That costs nothing for
        arithmetic, and a whole kernel for a view.
        """
        if between_kernels:
            return self.is_free(value) or (places == 1 and uses <= 1)
        loads = len(set(find(Load, value)))
        cycles = cost.arithmetic_cycles(self.target, value) + (loads - 1) / self.target.core.load_ports
        if not isinstance(self.target, Cpu):  # matrix instructions fetch their operands as they are stored
            cycles += sum(is_storage_only(cast.dtype) for cast in find(Cast, value))
        is_cheap = (uses - 1) * cycles <= cost.staging_cycles(self.target) * min(uses, 3) and (uses < 4 or not cycles)
        return is_cheap and places * loads <= _MAX_LOADS

    def is_free(self, value: Expr) -> bool:
        """Decides whether a value is never worth storing. On a GPU, that includes floats that are only widened."""
        if isinstance(self.target, Gpu) and isinstance(value, Cast) and value.type == FLOAT32:
            return is_storage_only(value.value.dtype) and is_view(value.value)
        return is_view(value)

    def saves_a_launch(self, value: Expr, evaluations: int) -> bool:
        """Decides whether computing a value so many times takes less than launching a kernel that stores it."""
        return isinstance(self.target, Gpu) and self.is_cheap(value) and evaluations <= _FEW_EVALUATIONS

    def is_cheap(self, value: Expr) -> bool:
        """Decides whether a value may be computed where it is not needed, as in the unused lanes of a vector."""
        return cost.instruction_count(self.target, value) <= _CHEAP_OPERATIONS

    # Sharing loops

    def fusion(self, producer: NestGroup, consumer: NestGroup) -> tuple[Fusion, NestGroup]:
        """Decides how a nest can join the nests after it, and returns them joined.

        A contraction needs its loops for tiles of its own, so it shares them only with an epilogue.
        """
        joined = producer.joined(consumer)
        is_whole = len(joined.loops) == len(producer.loops) == len(consumer.loops)
        for product, total in zip(producer.computations[-1:], consumer.computations[:1], strict=False):
            is_pair = producer.contractions == [product] and consumer.contractions == [total]
            has_all_loops = len(joined.loops) == len(consumer.loops)
            if is_pair and has_all_loops and self._sums_in_tiles(total, product.target.buffer):
                return Fusion.ROWS, joined
        if joined.count > MAX_NESTS or consumer.contractions or (consumer.loops and not joined.loops):
            return Fusion.NONE, joined
        if producer.contractions:
            is_epilogue = is_whole and self.is_epilogue(consumer, producer.written)
            return Fusion.ELEMENTWISE if is_epilogue else Fusion.NONE, joined
        reduces = any(each.combiner for each in joined.computations)
        loses_loops = len(joined.loops) < min(len(producer.loops), len(consumer.loops))
        if reduces and loses_loops and not any(each.combiner for each in producer.computations):
            return Fusion.NONE, joined  # a mask for all heads would take their loop from the others
        return Fusion.ELEMENTWISE if is_whole and not reduces else Fusion.ROWS, joined

    def _sums_in_tiles(self, total: Computation, results: Buffer) -> bool:
        """Decides whether a CPU's tiles can scale a product's integer results, and add each to a sum of floats."""
        reads = [load for load in total.reduced_loads if load.buffer == results]
        kinds = results.dtype.kind, total.value.dtype.kind
        return isinstance(self.target, Cpu) and kinds == ("i", "f") and len(total.reducing) == len(reads) == 1

    def gives_up_loops(self, terms: int, results: int) -> bool:
        """Decides whether a nest with some `results` may share fewer loops, to take in a value that reduces `terms`.

        A GPU's threads need those loops. It gives them up for the sum of a row, but not for a factor of each channel.
        """
        return not isinstance(self.target, Gpu) or 2 * terms >= results

    def is_epilogue(self, consumer: NestGroup, results: Collection[Buffer]) -> bool:
        """Decides whether a nest can take each result of a contraction as soon as its tile is finished."""
        if len(consumer.computations) != 1:
            return False
        (only,) = consumer.computations
        reads = [load for load in only.loads if load.buffer in results]
        moving = {axis.name for axis in only.axes if axis.extent.constant != 1}
        return not only.combiner and len(reads) == 1 and moving <= reads[0].variables & only.target.variables

    def joins(self, wanted: Fusion, producer: NestGroup, consumer: NestGroup, temporaries: Set[Buffer]) -> bool:
        """Decides whether a group that shares loops in one way gains by taking in the nest before it."""
        if wanted is Fusion.ELEMENTWISE:
            computations = producer.computations + consumer.computations
            cycles = sum(max(cost.arithmetic_cycles(self.target, each.value), 1) for each in computations)
            is_related = producer.passed(consumer) or (producer.updates_in_place and consumer.updates_in_place)
            # The processor could not overlap the iterations of a longer body, such as one of two math functions.
            return bool(is_related) and cycles <= 1.8 * self.target.core.function_cycles
        if not isinstance(self.target, Cpu):
            return not producer.written.isdisjoint(consumer.read | consumer.written)
        return bool(producer.written & consumer.read & temporaries) and len(consumer.computations) < _MAX_ROW_PASSES

    def rows_pay(self, group: NestGroup) -> bool:
        """Decides whether some nests should run a row at a time. Without caches, that always saves transfers."""
        if isinstance(self.target, Accelerator):
            return True
        reductions = [each for each in group.computations if each.reducing]
        if isinstance(self.target, Gpu):
            return bool(reductions)
        long = [each for each in reductions if self.number(each.axes[-1].extent) >= _MIN_ROW]
        rows = [name for loop in group.loops if self._length(loop) >= _MIN_ROW for name in loop.names]
        along = any(each.axes[-1] in each.reducing and _is_dense(each.loads, each.axes[-1].name) for each in long)
        across = any(_is_dense(each.streams, name) for each in long for name in rows)
        return along and not across

    def overlap_pays(self, produced: Collection[Buffer]) -> bool:
        """Decides whether each tile of a consumer should compute what it needs of some buffers, overlap included."""
        return sum(map(self._bytes, produced)) > cost.room(self.target, 1)

    def pass_height(self, row_bytes: int, rows: int, cycles: float) -> int:
        """Returns how many rows of an array some nests should take at a time, or zero if each should take all.

        The threads then share the rows, so a reduction across these needs partial results.
        """
        target = self.target
        least = cost.jam_factor(target)
        height = max(1 << (cost.room(target, 0) // row_bytes).bit_length() >> 1, least)
        is_shared = target.workers == 1 or cost.partial_results_pay(target, cycles / target.lanes("float64"), row_bytes)
        fits = height * row_bytes <= target.caches[1] and height * cost.wanted_tasks(target) <= rows
        return height if is_shared and fits else 0

    # Layers

    def spills(self, buffer: Buffer) -> bool:
        """Says whether a value leaves the cores' own caches between the nest that writes it and the next."""
        return self._bytes(buffer) > cost.room(self.target, 1) * self.target.workers

    def overlapped_height(self, passed: Collection[Buffer], rows: int, weight_bytes: int) -> int:
        """Returns how many of some rows of results a strip of layers should have, or zero if it should have all.

        Its parts of the `passed` values should stay in the second-level cache, and each strip reads all weights again.
        """
        target = self.target
        room = cost.room(target, 1)
        if not all(map(self.spills, passed)) or weight_bytes > _WEIGHT_ROOMS * room or rows < 2 * target.workers:
            return 0
        if any(buffer.dtype.itemsize == 1 for buffer in passed):  # sending bytes costs less than the strips' edges
            return 0
        fitting = max(rows * max(room, weight_bytes) / sum(map(self._bytes, passed)), 1)

        def rank(height: int) -> tuple[int, float]:
            """Prefers strips that the cores share evenly."""
            return math.ceil(math.ceil(rows / height) / target.workers) * height, abs(math.log(height / fitting))

        return min(range(math.ceil(fitting / 2), math.ceil(fitting * 1.4) + 1), key=rank)

    def recomputing_pays(self, buffer: Buffer, terms: int, repeats: float) -> bool:
        """Decides whether computing a value of some terms `repeats` times beats sending it to a far cache."""
        target = self.target
        again = (repeats - 1) * terms / target.lanes(buffer.dtype) / target.core.arithmetic_ports
        size = self._bytes(buffer)
        return repeats <= MAX_RECOMPUTATION and again < cost.transfer_cycles(target, 2 * size, size)

    # Strips

    def chains(
        self,
        nests: Sequence[NestGroup | None],
        users: Mapping[Buffer, Set[int]],
        constants: Set[Buffer] | None = None,
    ) -> list[Chain]:
        """Finds the chains among some nests, in which None stands for a statement that no chain may cross.

        `users` has the nests that use each buffer, unless it is needed elsewhere. A graph also gives its `constants`.
        It then gets chains with one result, and also those that would pay at other sizes or on another target.
        """
        found: list[Chain] = []
        sums = {each.target.buffer for nest in nests if nest for each in nest.contractions}
        for start, nest in reversed(list(enumerate(nests))):
            if nest is None or (not nest.contractions and nest.written.isdisjoint(sums)):
                continue
            options = list(self._chains_from(nests, start, users, constants))
            if constants is not None:
                options.sort(key=lambda chain: (len(chain.group.contractions), -len(chain.members)))
            for chain in reversed(options):
                overlapped = [other for other in found if not set(other.members).isdisjoint(chain.members)]
                cut = [other for other in overlapped if not _contains(chain, other)]
                if all(_outranks(chain, other) for other in cut):
                    end = max((other.members[-1] + 1 for other in cut), default=0)
                    taken = {n for other in found if other not in cut for n in other.members}
                    rest = [None if n <= chain.members[-1] or n in taken else nests[n] for n in range(end)]
                    others = (other for other in found if other not in overlapped)
                    found = [chain, *self.chains(rest, users, constants), *others]
                    break
        return found

    def _chains_from(
        self,
        nests: Sequence[NestGroup | None],
        start: int,
        users: Mapping[Buffer, Set[int]],
        constants: Set[Buffer] | None,
    ) -> Iterator[Chain]:
        """Follows a nest's results for as long as they share rows, and yields each chain on the way that is wanted."""
        group = nests[start]
        assert group
        members: tuple[int, ...] = ()
        least_loops = 1
        for position in range(start, len(nests)):
            if (nest := nests[position]) is None or len(members) == MAX_NESTS:
                return
            if members and not group.passed(nest):
                if all(max(users.get(buffer, [0])) < position for buffer in group.written):
                    return
                continue
            group = group.joined(nest, in_own_order=True) if members else nest
            members += (position,)
            if len(group.loops) < least_loops or any(each.has_window for each in nest.computations):
                return
            hidden = {buffer for buffer in group.written if buffer in users and users[buffer] <= set(members)}
            if constants is not None and not group.written - hidden <= nest.written:
                continue
            chain = self._chain(members, group, hidden)
            if self.strips(chain) is not None if constants is None else self._could_pay(chain, constants):
                least_loops = len(group.loops)
                yield chain

    def _could_pay(self, chain: Chain, constants: Set[Buffer]) -> bool:
        """Decides whether a graph keeps a chain in one kernel.

        On a GPU a product is fastest on its own, unless its result is only reduced and passed to a second one.
        """
        group = chain.group
        count = len(group.contractions)
        if not isinstance(self.target, Gpu):
            return (count > 1 and group.operands.isdisjoint(constants)) or self.strips(chain) is not None
        if count != 2:
            return False
        first, second = map(group.computations.index, group.contractions)
        has_passes = any(each.combiner for each in group.computations[first + 1 : second])
        return (has_passes or _has_batch(group)) and self.strips(chain) is not None

    def _chain(self, members: tuple[int, ...], group: NestGroup, hidden: Set[Buffer]) -> Chain:
        targets = dict.fromkeys(each.target.buffer for each in group.computations)
        inner = [buffer for buffer in targets if buffer in hidden or buffer not in group.written]
        inner.sort(key=lambda buffer: -self._row_bytes(group, buffer))
        rows = max(reversed(group.loops), key=lambda loop: (bool(group.reused(loop)), self._length(loop)))
        return Chain(members, group, rows, inner, group.key_loops())

    def strips_to_try(self, chain: Chain, may_cut_rows: bool) -> list[Strips]:
        """Lists the ways to run a chain in the order in which to try them, since a step may be refused or not fit."""
        ways = [self.strips(chain, may_cut_rows), self.strips(chain, may_cut_rows, 0.2), self.strips(chain, False)]
        return list(dict.fromkeys(filter(None, ways)))

    def strips(self, chain: Chain, may_cut_rows: bool = True, share: float = 0.5) -> Strips | None:
        """Decides how much of a chain's values should exist at a time. Returns None if they should be whole.

        They may take a `share` of a memory on the chip, since operands have to pass through it too.
        """
        group = chain.group
        keys = self.key_length(chain) if may_cut_rows else 0
        reused = group.reused(chain.rows)
        reduced = {load.buffer for each in group.computations for load in each.reduced_loads}
        widest = next((buffer for buffer in chain.inner if buffer in reduced), None)
        if not reused or widest is None or any(self._sums_in_tiles(each, widest) for each in group.computations):
            return None
        width = self._row_bytes(group, widest)
        is_cpu = isinstance(self.target, Cpu)
        strips = self._strips_on_cpu(width, keys) if is_cpu else self._strips_on_chip(chain, keys, share)
        if strips is None or not chain.rows.moves(widest):  # then the user has written it a row at a time
            return strips
        whole = self._bytes(widest)
        others = (group.operands | group.written).difference(chain.inner)
        is_largest = all(self._used_bytes(group, other) < whole for other in others)
        again = sum(self._used_bytes(group, buffer) // self._parts(group, buffer) for buffer in reused)
        if is_cpu:
            is_hidden = again <= max(cost.room(self.target, 1), _MIN_REUSE * strips.height * width)
        else:
            is_hidden = again <= _MIN_REUSE * _GPU_HEIGHTS[-1] * width
        is_large = whole > self.target.caches[0] or not is_cpu or self.has_open_rows(chain)
        return strips if is_large and (is_largest or _has_batch(group)) and is_hidden else None

    def has_open_rows(self, chain: Chain) -> bool:
        """Says whether a CPU's chain runs along rows of a symbolic length, which may outgrow any cache."""
        axes = (axis for each, key in chain.keys.items() for axis in each.axes if axis.name == key)
        return isinstance(self.target, Cpu) and any(axis.extent.terms for axis in axes)

    def _strips_on_cpu(self, width: int, keys: int) -> Strips:
        """Sizes a strip so that it leaves most of the second level cache to the products' operands, if it can.

        Once even the lowest strip exceeds that cache, tiles are faster. They are long, since each has to rescale.
        """
        capacity = self.target.caches[1]
        if keys and _CPU_HEIGHTS[-1] * width > capacity:
            return Strips(_CPU_HEIGHTS[0], _longest_tile(capacity * keys // (_CPU_HEIGHTS[0] * width)))
        room = cost.room(self.target, 1) // 2
        return Strips(next((height for height in _CPU_HEIGHTS if height * width <= room), _CPU_HEIGHTS[-1]))

    def _strips_on_chip(self, chain: Chain, keys: int, share: float) -> Strips | None:
        """Finds the tallest strip that leaves work for all cores, and whose values fit as whole rows or as tiles."""
        target = self.target
        room = int(share * (target.shared_bytes if isinstance(target, Gpu) else target.levels[0].capacity))
        results = {each.target.buffer for each in chain.keys}
        along_keys = {each.target.buffer for each in chain.keys if chain.keys[each] in each.target.variables}
        widths = {buffer: self._row_bytes(chain.group, buffer) for buffer in chain.inner}
        rows = math.prod(map(self._length, chain.group.loops))
        lowest, tallest = _GPU_HEIGHTS if isinstance(target, Gpu) else _ACCELERATOR_HEIGHTS
        heights = [height for height in (256, 128, 64, 32, 16) if lowest <= height <= tallest]
        heights = [height for height in heights if height <= max(rows // target.workers, lowest)]
        for height in heights:
            if height * sum(widths.values()) <= room:
                return Strips(height)
            if keys:
                sums = sum(self._row_bytes(chain.group, buffer) for buffer in results - along_keys)
                others = sum(size for buffer, size in widths.items() if buffer not in results)
                # Beside each total there is the sum of a tile, which a GPU keeps in registers.
                fixed = others + sums * (1 if isinstance(target, Gpu) else 2)
                each_key = max(sum(size for buffer, size in widths.items() if buffer in along_keys) // keys, 1)
                if (tile := (room // height - fixed) // each_key) >= min(2 * height, tallest):
                    return Strips(height, _longest_tile(min(tile, keys // 2)))
        return None

    def balanced_height(self, chain: Chain, height: int) -> int:
        """Adjusts the height of a chain's strips so that the last one is about as full as the others."""
        count = max(self._length(chain.rows), 1)
        if not isinstance(self.target, Cpu):
            return height
        step = min(_CPU_STEP, height)
        return min(math.ceil(count / math.ceil(count / height) / step) * step, count)

    def key_length(self, chain: Chain) -> int:
        """Returns the length of the rows that a chain could cut into tiles, or else zero."""
        axes = (axis for each, name in chain.keys.items() for axis in each.axes if axis.name == name)
        return max((self.number(axis.extent) for axis in axes), default=0)

    def tile_levels(self, chain: Chain, tile: int) -> list[int]:
        """Returns the sizes for `merge_reductions`. An axis whose length is open may turn out to be very long."""
        count = math.ceil(self.key_length(chain) / tile)
        is_open = any(axis.extent.terms for each, key in chain.keys.items() for axis in each.axes if axis.name == key)
        if is_open:
            return [_MAX_TILES_IN_A_ROW, tile]
        levels = max(math.ceil(math.log(max(count, 1), _MAX_TILES_IN_A_ROW) - 1e-9), 1)
        return [*[math.ceil(count ** (1 / levels) - 1e-9)] * (levels - 1), tile]

    def _length(self, loop: SharedLoop) -> int:
        return self.number(loop.stop - loop.start)

    def _bytes(self, buffer: Buffer) -> int:
        return math.prod(map(self.number, buffer.shape)) * buffer.dtype.itemsize

    def _row_bytes(self, group: NestGroup, buffer: Buffer) -> int:
        """Returns how much of a buffer one iteration of all shared loops uses."""
        return max(self._bytes(buffer) // self._parts(group, buffer), 1)

    def _parts(self, group: NestGroup, buffer: Buffer) -> int:
        return max(math.prod(self._length(loop) for loop in group.loops if loop.moves(buffer)), 1)

    def _used_bytes(self, group: NestGroup, buffer: Buffer) -> int:
        """Returns how much of a buffer a group uses in one iteration of the loops around it, such as for one head."""
        shared = {name: self._length(loop) for loop in group.loops for name in loop.names}
        count = 0
        for each in group.computations:  # those of a graph use the same names for different loops
            lengths = shared | {axis.name: self.number(axis.extent) for axis in each.axes}
            elements = (element for element in (each.target, *each.loads) if element.buffer == buffer)
            count += sum(math.prod(lengths.get(name, 1) for name in element.variables) for element in elements)
        return min(count * buffer.dtype.itemsize, self._bytes(buffer))


def _is_dense(loads: Sequence[Load], loop: str) -> bool:
    return any(consecutive_subscript(load).coefficient(loop) in (1, -1) for load in loads if load.indices)


def _has_batch(group: NestGroup) -> bool:
    return any(all(map(loop.moves, group.operands)) for loop in group.loops)


def _contains(chain: Chain, other: Chain) -> bool:
    return set(other.members) <= set(chain.members) and len(chain.group.loops) == len(other.group.loops)


def _outranks(chain: Chain, other: Chain) -> bool:
    """Says whether a chain should take the first nest of a later one, as attention does from the layers after it."""
    return chain.members[-1] == other.members[0] and len(chain.group.loops) > len(other.group.loops)


def _longest_tile(limit: int) -> int:
    return max((tile for tile in KEY_TILES if tile <= limit), default=KEY_TILES[0])
