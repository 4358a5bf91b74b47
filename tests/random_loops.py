"""Draws models with loops and branches at random, and compares them with ONNX Runtime at several lengths.

Run as a script: `python tests/random_loops.py FIRST_SEED COUNT [TARGET]`.
"""

import random
import sys
import traceback

import numpy as np

import tilewright as tw

from networks import expected, model_of
from oracle import floats

WEIGHTS = {"w": (4, 4), "fixed": (1, 4), "first": [0], "one": 1, "two": 2, "six": 6, "zero": np.float32(0), "yes": True}


class LoopWriter:
    """Every value is a matrix of four columns. The `rows` in scope have one row, and the `tables` any number."""

    def __init__(self, seed):
        self.random = random.Random(seed)
        self.choose = self.random.choice
        self.count = 0

    def model(self):
        lines = ["length = Shape <end = 1> (x)  n = Squeeze (length)"]
        rows, tables = ["fixed", "v"], ["x"]
        self.loop(lines, rows, tables, [], 0)
        self.block(lines, rows, tables, [], 1)
        outputs = ", ".join(f"float[?, 4] {name}" for name in [*rows[2:], *tables[1:]])
        return model_of(f"g (float[n, 4] x, float[1, 4] v) => ({outputs}) {{ {' '.join(lines)} }}", **WEIGHTS)

    def add(self, lines, node):
        lines.append(f"{(name := self.name())} = {node}\n")
        return name

    def name(self):
        self.count += 1
        return f"v{self.count}"

    def block(self, lines, rows, tables, counters, depth):
        for _ in range(self.random.randint(1, 4)):
            row, other, table = self.choose(rows[-3:]), self.choose(rows), self.choose(tables)
            match self.choose(["add", "product", "mean", "pick", "grow", "table"] * 2 + ["loop", "if"] * (depth < 2)):
                case "add":
                    rows.append(self.add(lines, f"Sin ({self.add(lines, f'Add ({row}, {other})')})"))
                case "product":
                    rows.append(self.add(lines, f"MatMul ({row}, w)"))
                case "mean":
                    rows.append(self.add(lines, f"ReduceMean ({table}, first)"))
                case "pick" if counters:
                    place = self.add(lines, f"Mod ({self.choose(counters)}, n)")
                    rows.append(self.add(lines, f"Gather (x, {self.add(lines, f'Unsqueeze ({place}, first)')})"))
                case "grow":
                    tables.append(self.add(lines, f"Concat <axis = 0> ({table}, {row})"))
                case "table":
                    tables.append(self.add(lines, f"Sub ({table}, {row})"))
                case "loop":
                    self.loop(lines, rows, tables, counters, depth)
                case "if":
                    self.branch(lines, rows, tables, counters, depth)

    def test(self, lines, rows):
        return self.add(lines, f"Greater ({self.add(lines, f'ReduceMax <keepdims = 0> ({self.choose(rows)})')}, zero)")

    def branch(self, lines, rows, tables, counters, depth):
        bodies = []
        for word in "then", "else":
            own, own_rows, own_tables = [], list(rows), list(tables)
            self.block(own, own_rows, own_tables, counters, depth + 1)
            results = ", ".join(self.add(own, f"Identity ({each[-1]})") for each in (own_rows, own_tables))
            bodies.append(f"{word}_branch = {self.name()} () => ({results}) {{ {' '.join(own)} }}")
        test = self.test(lines, rows)
        rows.append(self.name())
        tables.append(self.name())
        lines.append(f"{rows[-1]}, {tables[-1]} = If ({test}) <{', '.join(bodies)}>")

    def loop(self, lines, rows, tables, counters, depth):
        counter, goes, first, second, table = (self.name() for _ in range(5))
        own, own_rows, own_tables = [], [*rows, first, second], [*tables, table]
        self.block(own, own_rows, own_tables, [*counters, counter], depth + 1)
        again = self.choose([goes, goes, self.test(own, own_rows)])
        ends = [again, *(self.choose(own_rows[-4:]) for _ in range(2)), self.choose(own_tables[-2:])]
        results = [self.add(own, f"Identity ({name})") for name in ends]
        results.append(self.add(own, f"Squeeze ({self.choose(own_rows)}, first)"))
        inputs = f"int64 {counter}, bool {goes}, float[1, 4] {first}, float[1, 4] {second}, float[?, 4] {table}"
        body = f"{self.name()} ({inputs}) => ({', '.join(results)}) {{ {' '.join(own)} }}"
        given = f"{self.choose(['n', 'n', 'six', 'two'])}, yes, {self.choose(rows)}, {rows[-1]}, {self.choose(tables)}"
        names = [self.name() for _ in range(4)]
        lines.append(f"{', '.join(names)} = Loop ({given}) <body = {body}>")
        rows += names[:2]
        tables += names[2:]


def check_loops(seed, **options):
    proto = LoopWriter(seed).model()
    model = tw.load_onnx(proto, **options)
    for n in 5, 7, 1, 9:
        feeds = {"x": floats(n, 4), "v": floats(1, 4)}
        for mine, theirs in zip(model.run(None, feeds), expected(proto, feeds), strict=True):
            assert mine.shape == theirs.shape
            np.testing.assert_allclose(mine, theirs, rtol=1e-3, atol=1e-3 * max(1, np.abs(theirs).max()))
    return model


if __name__ == "__main__":
    first_seed, count, *target = sys.argv[1:]
    for seed in range(int(first_seed), int(first_seed) + int(count)):
        try:
            found = check_loops(seed, **({"target": target[0], "simulate": True} if target else {}))
            print(seed, "agrees with", len(found._model.variants), "variants", flush=True)
        except Exception:
            print(seed, traceback.format_exc(limit=-3), flush=True)
