"""Seeded random programs and random schedule steps.

Run as a script, it checks schedules for as long as asked: `python tests/generators.py FIRST_SEED SCHEDULES`.
"""

import copy
import random
import sys
import traceback
from collections import Counter

import numpy as np

import tilewright as tw
from tilewright.ir.interpreter import interpret
from tilewright.ir.sites import sites
from tilewright.ir.stmt import Block, Loop, read_by, written_by

from oracle import assert_same, define, reference

SIDE = 24


class ProgramWriter:
    """Writes a kernel over matrices A, B and C and a vector V, whose indices are in range by construction."""

    def __init__(self, seed, opaque=True):
        self.random = random.Random(seed)
        self.opaque = opaque
        self.dtype = self.random.choice([np.int32, np.int32, np.int64, np.float64])
        self.lines = []
        self.names = (f"{letter}{n or ''}" for n in range(99) for letter in "ijkmnpq")
        self.temporaries = {}

    def source(self):
        for _ in range(self.random.choice([1, 1, 2, 2, 3])):
            self.random.choice([self.nest, self.nest, self.nest, self.pipeline, self.contraction])({}, 1)
        return "def kernel(A, B, C, V):\n" + "\n".join(self.lines) + "\n"

    def arguments(self):
        numbers = np.random.default_rng(self.random.getrandbits(32))
        shapes = [(SIDE, SIDE)] * 3 + [(SIDE,)]
        if self.dtype == np.float64:
            return [numbers.uniform(-1, 1, shape) for shape in shapes]
        return [numbers.integers(-9, 10, shape).astype(self.dtype) for shape in shapes]

    def line(self, depth, text):
        self.lines.append("    " * depth + text)

    def loop(self, scope, depth, plain=False):
        name, low, high = next(self.names), self.random.choice([0, 0, 0, 1, 2]), self.random.randint(3, 10)
        forms = [f"{low}, {high}"] * 8
        if not plain:
            forms += [f"{high - 1}, {low - 1}, -1", f"{low}, {high}, 2"]
            for outer in scope:
                forms += [f"{low}, min({outer} + 1, {high})", f"max({outer}, {low}), {high}"]
        self.line(depth, f"for {name} in range({self.random.choice(forms)}):")
        return {**scope, name: (low, high - 1)}

    def index(self, scope, size=SIDE, prefer=None):
        choose = self.random.choice
        terms = {choose(list(scope)): choose([1, 1, 1, 1, -1, 2]) for _ in range(choose([1, 1, 1, 1, 0, 2])) if scope}
        if prefer and self.random.random() < 0.75:
            terms = {prefer: 1}
        low, high = (sum(pick(f * end for end in scope[n]) for n, f in terms.items()) for pick in (min, max))
        if high - low >= size:
            return "0"
        offset = max(-low, min(choose([0, 0, 0, 1, -1, 2]), size - 1 - high))
        return (
            " + ".join([*(n if f == 1 else f"{f} * {n}" for n, f in terms.items()), *[str(offset)] * bool(offset)])
            or "0"
        )

    def element(self, scope, name=None):
        name = name or self.random.choice("AABBCV")
        row, column = [None, None, *scope][-2:]
        if name == "V":
            return f"V[{self.index(scope)}]"
        return f"{name}[{self.index(scope, prefer=row)}, {self.index(scope, prefer=column)}]"

    def condition(self, scope):
        if self.opaque and self.random.random() < 0.25:
            return f"{self.element(scope)} > 0"
        comparison = self.random.choice(["<", "<=", "!=", "==", ">", "% 2 == 0 or 1 >"])
        return f"{self.index(scope)} {comparison} {self.random.choice([self.index(scope), '3', '5'])}"

    def value(self, scope, scalars=(), depth=2):
        roll = self.random.random()
        if depth == 0 or roll < 0.3:
            return self.random.choice([self.element(scope)] * 3 + list(scalars))
        first, second = (self.value(scope, scalars, depth - 1) for _ in range(2))
        if roll < 0.4:
            return f"({first} if {self.condition(scope)} else {second})"
        if roll < 0.5:
            return f"{self.random.choice(['min', 'max'])}({first}, {second})"
        if self.dtype == np.float64:
            return f"(0.3 * {first} {self.random.choice('+-')} 0.45 * {second})"
        return f"({first} {self.random.choice('++-*')} {second})"

    def statement(self, scope, depth, scalars):
        roll, target = self.random.random(), self.element(scope)
        if roll < 0.12:
            self.line(depth, f"if {self.condition(scope)}:")
            self.statement(scope, depth + 1, list(scalars))
        elif roll < 0.24:
            self.line(depth, f"t_{(name := next(self.names))} = {self.value(scope, scalars)}")
            scalars.append(f"t_{name}")
            self.line(depth, f"{target} = {self.value(scope, scalars)} - t_{name}")
        elif roll < 0.36 and len(scope) < 3:
            target = self.random.choice([target, f"s_{next(self.names)}"])
            self.line(depth, f"{target} = {self.element(scope)}")
            inner = self.loop(scope, depth)
            self.update(target, inner, depth + 1, scalars)
            if "[" not in target:
                self.line(depth, f"{self.element(scope)} = {target}")
                scalars.append(target)
        elif roll < 0.6:
            self.update(target, scope, depth, scalars)
        else:
            self.line(depth, f"{target} = {self.value(scope, scalars)}")

    def update(self, target, scope, depth, scalars):
        term = self.value(scope, scalars, 1)
        forms = [f"{target} += {term}", f"{target} -= {term}", f"{target} = max({target}, {term})"]
        self.line(depth, self.random.choice(forms))

    def nest(self, scope, depth, scalars=()):
        scope, scalars = self.loop(scope, depth), list(scalars)
        for _ in range(self.random.choice([1, 1, 1, 2])):
            if len(scope) < 3 and self.random.random() < (0.85 if len(scope) == 1 else 0.3):
                self.nest(scope, depth + 1, scalars)
            else:
                self.statement(scope, depth + 1, scalars)

    def pipeline(self, scope, depth):
        """A temporary, a nest that fills it, and one that reads it."""
        name, (i, j, k, m, n) = f"T{len(self.lines)}", (next(self.names) for _ in range(5))
        side, shifts = self.random.randint(5, 9), self.random.choice([0, 0, 1, 2])
        self.line(depth, f"{name} = np.empty(({side + shifts}, {side + shifts}), A.dtype)")
        self.line(depth, f"for {i} in range({side + shifts}):")
        self.line(depth + 1, f"for {j} in range({side + shifts}):")
        own = dict.fromkeys((i, j), (0, side + shifts - 1))
        self.line(depth + 2, f"{name}[{i}, {j}] = {self.value(own, depth=1)}")
        if self.random.random() < 0.3:
            self.line(depth + 2, f"for {k} in range(4):")
            self.update(f"{name}[{i}, {j}]", {**own, k: (0, 3)}, depth + 3, ())
        self.line(depth, f"for {m} in range({side}):")
        self.line(depth + 1, f"for {n} in range({side}):")
        row, column = self.random.sample([m, n], 2)
        reads = [
            f"{name}[{row} + {self.random.randint(0, shifts)}, {column} + {self.random.randint(0, shifts)}]"
            for _ in "ab"
        ]
        self.line(depth + 2, f"{self.random.choice('CCCA')}[{m}, {n}] = {reads[0]} - 2 * {reads[1]}")

    def contraction(self, scope, depth):
        scope = self.loop(self.loop(scope, depth, plain=True), depth + 1)
        i, j = scope
        target = f"{self.random.choice('CCCCA')}[{i}, {j}]"
        if self.random.random() < 0.6:
            self.line(depth + 2, f"{target} = {self.random.choice(['0', f'V[{j}]'])}")
        *_, k = self.loop(scope, depth + 2, plain=self.random.random() < 0.8)
        padded = f"(A[{i}, {i} + {k} - 2] if 0 <= {i} + {k} - 2 < 9 else 0)"
        first, second = (
            self.random.choice([f"A[{i}, {k}]", f"A[{k}, {i}]", padded]),
            self.random.choice([f"B[{k}, {j}]", f"B[{j}, {k}]"]),
        )
        self.line(depth + 3, f"{target} {self.random.choice('++-')}= {first} * {second}")


def random_program(seed, opaque=True):
    writer = ProgramWriter(seed, opaque)
    source = writer.source()
    return source, define(source), writer.arguments()


def has_sums(source):
    """Without any, a kernel gives CPython's bits."""
    return "+=" in source or "-=" in source


class StepDrawer:
    """Proposes steps that name real loops and blocks, and are legal often enough."""

    def __init__(self, schedule, seed):
        self.s = schedule
        self.random = random.Random(seed)

    def take(self):
        """Tries one step, or a few that belong together, and returns their name."""
        choose, program = self.random.choice, self.s.program
        self.block = choose(sites(program, Block))
        self.name = self.block.node.name
        self.around = [loop.name for loop in self.block.loops]
        self.loops = [site.node.name for site in sites(program, Loop)]
        self.loop = choose(self.around or self.loops)
        self.at = choose([None, *self.around])
        self.read = choose(sorted(read_by(self.block.node)) or ["A"])
        self.temporary = choose([name for name, b in program.buffers.items() if b not in program.arguments] or ["A"])
        name = choose(STEPS)
        getattr(self, f"step_{name}")(self.s, choose)
        return name

    def some(self, count):
        return self.random.sample(self.around, min(count, len(self.around)))

    def step_split(self, s, choose):
        s.split(self.loop, *(choose([1, 2, 3, 4, 8]) for _ in range(choose([1, 1, 1, 2]))))

    def step_fuse(self, s, choose):
        start = choose(range(max(len(self.around) - 1, 1)))
        s.fuse(*[*self.around, "none", "none"][start : start + 2])

    def step_reorder(self, s, choose):
        s.reorder(*self.some(choose([2, 2, 3, 4])))

    def step_tile(self, s, choose):
        s.tile(self.some(2), [choose([2, 3, 4]) for _ in self.some(2)])

    def step_skew(self, s, choose):
        s.skew(self.loop, by=choose(self.around or self.loops), factor=choose([1, 1, 2, -1]))

    def step_shift(self, s, choose):
        s.shift(self.loop, choose([-2, 1, 3]))

    def step_reverse(self, s, choose):
        s.reverse(self.loop)

    def step_fission(self, s, choose):
        s.fission(self.loop, choose([None, self.name]))

    def step_merge(self, s, choose):
        pairs = [
            (a.node.name, b.name)
            for a in sites(s.program, Loop)
            for b in a.siblings[a.position + 1 :][:1]
            if isinstance(b, Loop)
        ]
        s.merge(*choose(pairs or [(self.loop, self.loop)]))

    def step_add_unit_loop(self, s, choose):
        s.add_unit_loop(self.name, choose(s.blocks()))

    def step_move_before(self, s, choose):
        site = choose(sites(s.program, Loop))
        s.move_before(site.node.name, choose([node.name for node in site.siblings if isinstance(node, Loop)]))

    def step_merge_reductions(self, s, choose):
        """These programs have no exponentials, so it must refuse. tests/schedule/online has programs that do."""
        s.merge_reductions([self.loop, choose(self.loops)], [choose([2, 5])])

    def step_peel(self, s, choose):
        s.peel(self.loop, choose([1, 2, -1, -3]))

    def step_partition(self, s, choose):
        s.partition(self.loop, choose([3, *(f"{name} + 1" for name in self.around)]))

    def step_apply_affine(self, s, choose):
        root = next(site for site in sites(s.program, Loop) if site.node.name == self.loop)
        times, level = {}, len(root.path) - len(root.scope)
        for site in root.below(Block):
            if len(site.path) - len(site.scope) == level:
                names = [axis.name for axis in site.axes]
                forms = [*names, *names, "0", "1", f"{choose(names)} + {choose(names)}", f"2 * {choose(names)} - 1"]
                times[site.node.name] = [choose([*forms, f"{choose(names)} // 3"]) for _ in range(choose([1, 2, 3]))]
        s.apply_affine(self.loop, times)

    def step_unroll(self, s, choose):
        s.unroll((self.around or self.loops)[-1])

    def step_vectorize(self, s, choose):
        s.vectorize(choose([self.loop, *self.around[-1:] * 2]))

    def step_parallel(self, s, choose):
        s.parallel(self.loop, grain=1 + len(s.trace) % 3)

    def step_prefetch(self, s, choose):
        s.prefetch(self.loop, self.read, 2)

    def step_separate(self, s, choose):
        s.separate(self.loop)

    def step_keep_bounds(self, s, choose):
        s.keep_bounds(self.loop)

    def step_bind(self, s, choose):
        s.bind(self.loop, choose(["blockIdx.x", "threadIdx.x"]))

    def step_compute_at(self, s, choose):
        s.compute_at(self.name, s.sample_compute_location(self.name) if choose([0, 1, 1]) else choose(self.loops))

    def step_reverse_compute_at(self, s, choose):
        s.reverse_compute_at(self.name, choose(self.loops))

    def step_compute_inline(self, s, choose):
        s.compute_inline(self.name)

    def step_reverse_compute_inline(self, s, choose):
        s.reverse_compute_inline(self.name)

    def step_cache_read(self, s, choose):
        s.cache_read(self.name, self.read, choose(["local", "global", "register"]), self.at)

    def step_cache_write(self, s, choose):
        s.cache_write(self.name, choose(["local", "register"]), self.at)

    def step_cache_padded(self, s, choose):
        s.cache_padded(self.name, self.read, at=self.at, last=choose([-1, 0]))

    def step_fill_skipped(self, s, choose):
        s.fill_skipped(self.name, self.read, self.at, choose([[], self.some(1)]))

    def step_if_convert(self, s, choose):
        s.if_convert(self.name, choose([None, 2]), self.at)

    def step_speculate(self, s, choose):
        s.speculate(self.name, self.at)

    def step_drop_checks(self, s, choose):
        s.drop_checks()

    def step_recompute_previous(self, s, choose):
        s.recompute_previous(self.name)

    def step_version(self, s, choose):
        s.version(self.name, [self.read], choose(["finite", "normal"]), self.at)

    def step_align(self, s, choose):
        s.align(self.loop, choose([1, 3, f"3 * {self.some(1)[0]} % 4"]) if self.some(1) else 2)

    def step_specialize(self, s, choose):
        multiples, limits = (
            {size: choose(numbers) for size in s.program.hints} for numbers in ([1, 1, 2], [6, 40, 40])
        )
        s.specialize(self.loop, multiples, limits)

    def step_reindex(self, s, choose):
        axes = choose([None, None, None, self.some(2), [" + ".join(self.some(2) or ["0"])]])
        s.reindex(
            self.name,
            self.read,
            self.at,
            axes,
            occurrence=choose([0, 0, 1]),
            factor=choose([None, None, [1], [0], [1, 0]]),
        )

    def step_pad(self, s, choose):
        outer, inner = s.split(self.loop, choose([3, 4]))
        for buffer in sorted(read_by(self.block.node) | written_by(self.block.node)):
            if choose([0, 1, 1, 1]):
                s.reindex(self.name, buffer, at=outer)
        s.pad(self.name, inner, *self.some(choose([0, 0, 1]))[: self.loop not in self.around])

    def step_set_scope(self, s, choose):
        s.set_scope(self.temporary, choose(["local", "register", "shared"]))

    def step_defer_cast(self, s, choose):
        s.defer_cast(self.temporary)

    def step_narrow_indices(self, s, choose):
        s.narrow_indices(self.temporary)

    def step_storage_align(self, s, choose):
        s.storage_align(self.temporary, choose([0, -1]), choose([4, 8]), choose([0, 1]))

    def step_produce_ahead(self, s, choose):
        name = self.temporary
        s.set_scope(name, "shared")
        s.produce_ahead(name, choose([1, 3]))

    def step_transform_layout(self, s, choose):
        layouts = [
            "a: (a % 2, a // 2)",
            "a, b: (b, a)",
            "a, b: (b // 4, a, b % 4)",
            "a, b: (a + b, b)",
            "a, b: a + 5 * b",
        ]
        s.transform_layout(self.temporary, f"lambda {choose(layouts)}")

    def step_transpose(self, s, choose):
        s.transpose(self.temporary, choose([[1, 0], [1, 0], [2, 0, 1]]))

    def step_privatize(self, s, choose):
        s.privatize(self.temporary, choose(self.loops))

    def step_hoist(self, s, choose):
        if choose([0, 1]):
            s.privatize(self.temporary, choose(self.loops))
        s.hoist(self.temporary)

    def step_cache(self, s, choose):
        s.cache(self.read, "local", self.name, choose([None, *s.blocks()]), self.at)

    def step_roll(self, s, choose):
        s.roll(self.temporary, choose([0, -1]), choose([1, 2, 3, 5]))

    def step_decompose_reduction(self, s, choose):
        s.decompose_reduction(self.name, self.at)

    def step_compose_reduction(self, s, choose):
        if self.block.node.init and choose([0, 1]):
            s.decompose_reduction(self.name, self.at)
        s.compose_reduction(self.name)

    def step_pipeline(self, s, choose):
        s.reindex(self.name, self.read, at=self.at)
        s.pipeline(self.at or self.loop, choose([1, 2, 3]))

    def step_cooperate(self, s, choose):
        copy = s.reindex(self.name, self.read, at=self.at, memory="shared")
        s.cooperate(choose([self.name, copy]), choose([2, 3]), asynchronous=False)

    def step_rfactor(self, s, choose):
        s.rfactor(self.loop, self.name)

    def step_factor_out(self, s, choose):
        s.factor_out(self.name, self.at, choose([False, True]), offsets=choose([False, True]))

    def step_diagonalize(self, s, choose):
        s.diagonalize(self.name, self.loop, self.read)

    def step_hold_in_scalar(self, s, choose):
        s.hold_in_scalar(self.loop, min(written_by(self.block.node)))

    def step_open_branch(self, s, choose):
        s.open_branch(choose([name for name in s.blocks() if name.startswith("if_block")] or [self.name]))

    def step_interleave(self, s, choose):
        s.interleave(choose(self.loops), choose([2, 3]), choose([None, choose(self.loops)]))

    def step_carry_in_scalar(self, s, choose):
        s.carry_in_scalar(self.loop)

    def step_factor_scan(self, s, choose):
        s.factor_scan(self.loop)

    def step_expose_reductions(self, s, choose):
        s.expose_reductions(self.loop)

    def step_narrow_search(self, s, choose):
        s.narrow_search(self.loop)

    def step_stop_early(self, s, choose):
        s.stop_early(self.loop)

    def step_look_ahead(self, s, choose):
        s.look_ahead(choose(self.loops), choose([2, 3]), choose([0, 1]))

    def step_cache_updates(self, s, choose):
        s.cache_updates(self.loop, min(written_by(self.block.node)), "local", choose([None, None, [5], [4, 9]]))

    def step_gather_last_writes(self, s, choose):
        s.gather_last_writes(self.loop, min(written_by(self.block.node)))

    def step_sum_in_fixed_point(self, s, choose):
        s.sum_in_fixed_point(self.loop, min(written_by(self.block.node)))

    def step_blockize(self, s, choose):
        s.blockize(self.loop, choose([None, self.name]))

    def step_tensorize(self, s, choose):
        *_, i, j, k = ["none"] * 3 + self.around
        dtype = s.program.buffers["A"].dtype.name
        (i_outer, j_outer), (i_inner, j_inner) = s.tile([i, j], [2, 4])
        s.reorder(i_outer, j_outer, k, i_inner, j_inner)
        if choose([0, 1]):
            s.reindex(self.name, min(written_by(self.block.node)), at=j_outer, memory="register")
            s.pad(self.name, i_inner, j_inner)
        s.tensorize(s.blockize(i_inner), f"outer_{choose(['add', 'add', 'sub'])}_{dtype}_2x2x2")


STEPS = [name.removeprefix("step_") for name in vars(StepDrawer) if name.startswith("step_")]


def check_schedules(seed, steps=6, tries=30, counts=None, thorough=True):
    """Checks a random program after each step that is accepted, and returns how many there were."""
    source, function, args = random_program(seed)
    expected, _ = reference(function, *args)
    schedule, accepted = tw.Schedule(tw.program(function, *args, dynamic=seed % 7 == 0), seed), 0
    drawer = StepDrawer(schedule, seed)
    for _ in range(tries if sites(schedule.program, Loop) else 0):
        before = drawer.s.program
        try:
            try:
                name = drawer.take()
            except tw.ScheduleError:
                name = "part of a sequence"
            if drawer.s.program == before:
                continue
            got = copy.deepcopy(args)
            tw.build(drawer.s.program)(*got)
            assert_same(tuple(got), expected, exact=not has_sums(source))
            if thorough:
                _check_forms(drawer.s, function, args, expected)
        except Exception as error:
            error.add_note(f"seed {seed}\n{source}\n{drawer.s.trace}\n\n{drawer.s}")
            raise
        accepted += 1
        if counts is not None:
            counts[name] += 1
        if accepted == steps:
            break
    return accepted


def _check_forms(schedule, function, args, expected):
    """The interpreter, the printed text and the saved trace all agree with the compiled code."""
    got = copy.deepcopy(args)
    interpret(schedule.program, *got)
    assert_same(tuple(got), expected)
    assert str(tw.parse(str(schedule.program))) == str(schedule.program)
    again = tw.Schedule(tw.program(function, *args, dynamic=bool(schedule.program.sizes)))
    again.replay(tw.Trace.from_json(schedule.trace.to_json()))
    assert again.program == schedule.program


def main(first, wanted, thorough=False):
    counts, failures, seed = Counter(), 0, first
    while counts.total() < wanted:
        try:
            check_schedules(seed, counts=counts, thorough=thorough)
        except Exception:
            failures += 1
            traceback.print_exc(limit=-4)
        seed += 1
        if seed % 50 == 0:
            print(f"seed {seed}: {counts.total()} schedules, {failures} failures", flush=True)
    print(f"seeds {first} to {seed - 1}: {counts.total()} schedules, {failures} failures\n{dict(counts)}")
    return bool(failures)


if __name__ == "__main__":
    sys.exit(main(*map(int, sys.argv[1:])))
