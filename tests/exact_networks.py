"""Random ONNX models whose operators all round correctly, so that ONNX Runtime's results can be expected bit for bit.

They have any opset from 7 on, branches that may fail, and ill-scaled and non-finite data.
Run as a script, it checks many: `python tests/exact_networks.py FIRST_SEED COUNT [TARGET]`.
"""

import numpy as np

import tilewright as tw

from networks import NetworkWriter, check_seeds, expected, model_of
from oracle import assert_same

_SPECIAL = [0, -0.0, 1, -1, 3, -9999, 1e20, -1e20, 1e-20, 1e-42, 3.4e38, -3.4e38, np.inf, -np.inf, np.nan]
_ROWS = 3


class ExactWriter(NetworkWriter):
    """Each step takes a value of four axes, and gives the name of its result."""

    def __init__(self, seed):
        super().__init__(seed)
        self.numbers, self.depth = np.random.default_rng(seed), 0
        self.opset = self.choose([7, 8, 9, 10, 11, 13, 18, 21])
        self.shapes = {"x": tuple(self.choose([1, 2, 5, 16, 19]) for _ in range(4))}

    def data(self, *shape, special=0.1):
        values = self.numbers.standard_normal(shape) * 10.0 ** self.choose([0, 0, 0, 10, -10, 19])
        return np.where(self.numbers.random(shape) < special, self.numbers.choice(_SPECIAL, shape), values).astype("f")

    def feeds(self):
        """The branch that looks `places` up is taken only if the first score is positive."""
        scores = self.numbers.standard_normal(4).astype("f")
        places = self.numbers.integers(0, _ROWS, 16) + (0 if scores[0] > 0 else 99)
        return {"x": self.data(*self.shapes["x"]), "scores": scores, "places": places}

    def model(self):
        last = "x"
        for _ in range(self.random.randint(3, 9)):
            last = self.step(last, "keep_", "keep_", "change_")
        names = dict.fromkeys([last, self.choose([*self.shapes][1:])])
        inputs = f"float{list(self.shapes['x'])} x, float[4] scores, int64[16] places"
        outputs = ", ".join(f"float[?, ?, ?, ?] {name}" for name in names)
        return model_of(f"g ({inputs}) => ({outputs}) {{ {' '.join(self.lines)} }}", self.opset, **self.weights)

    def step(self, x, *kinds):
        kind = self.choose(kinds)
        steps = [getattr(self, name) for name in vars(ExactWriter) if name.startswith(kind)]
        return self.choose(steps)(x, *self.shapes[x])

    def versioned(self, operator, x, since, shape, **settings):
        """A node whose attributes became inputs in some opset."""
        if self.opset < since:
            return self.node(operator, x, shape=shape, **settings)
        inputs = (np.float32(value) if isinstance(value, float) else value for value in settings.values())
        return self.node(operator, x, *inputs, shape=shape)

    def operand(self, shape):
        others = [name for name, own in self.shapes.items() if own == shape]
        broadcast = [self.choose([1, extent]) for extent in shape][self.random.randint(0, 3) :]
        return self.choose([self.choose(others), self.data(*broadcast, special=0.02)])

    def keep_unary(self, x, *shape):
        operator = self.choose(["Neg", "Abs", "Sqrt", "Floor", "Ceil", "Relu", "LeakyRelu", "Dropout"])
        return self.node(operator, x, shape=shape)

    def keep_binary(self, x, *shape):
        return self.node(self.choose(["Add", "Sub", "Mul", "Div"]), x, self.operand(shape), shape=shape)

    def keep_cancelling(self, x, *shape):
        product = self.node("Mul", x, self.operand(shape), shape=shape)
        return self.node(self.choose(["Sub", "Add"]), product, self.operand(shape), shape=shape)

    def keep_clipped(self, x, *shape):
        return self.versioned("Clip", x, 11, shape, min=self.choose([-1e10, -0.5]), max=self.choose([1e20, 6.0]))

    def keep_rounded(self, x, *shape):
        return self.node("Cast", self.node("Cast", x, to=10), shape=shape, to=1)

    def keep_chosen(self, x, *shape):
        test = self.node(self.choose(["Greater", "Less"]), x, self.operand(shape))
        if self.opset < 9:
            return self.node("Cast", test, shape=shape, to=1)
        return self.node("Where", test, self.operand(shape), x, shape=shape)

    def keep_branching(self, x, *shape):
        if self.depth == 2:
            return self.keep_binary(x, *shape)
        which = self.choose([0, 0, 1, 2, 3])
        test = self.node("Greater", self.node("Gather", "scores", [which]), np.float32(0))
        then, otherwise = self.branch(x, shape, looks_up=which == 0), self.branch(x, shape, looks_up=False)
        name = self.node("If", test, shape=shape)
        self.lines[-1] = f"{name} = If ({test}) <then_branch = {then}, else_branch = {otherwise}>"
        return name

    def branch(self, x, shape, looks_up):
        first, outer = len(self.lines), dict(self.shapes)
        self.depth += 1
        for _ in range(self.random.randint(0, 3)):
            x = self.step(x, "keep_")
        if looks_up:
            places = self.node("Gather", "places", np.arange(shape[3]) % 16)
            x = self.node("Add", x, self.node("Gather", self.data(_ROWS), places))
        result = self.node("Identity", x)
        self.depth -= 1
        body = " ".join(self.lines[first:])
        self.lines[first:], self.shapes = [""] * (len(self.lines) - first), outer
        return f"of_{result} () => (float[?, ?, ?, ?] {result}) {{ {body} }}"

    def change_order(self, x, *shape):
        order = self.random.sample(range(4), 4)
        return self.node("Transpose", x, shape=[shape[axis] for axis in order], perm=order)

    def change_padding(self, x, n, c, h, w):
        return self.versioned("Pad", x, 11, (n, c, h + 1, w + 3), pads=[0, 0, 1, 2, 0, 0, 0, 1], value=-2.5)

    def change_part(self, x, *shape):
        axis = self.random.randrange(4)
        own = [extent - extent // 3 * (n == axis) for n, extent in enumerate(shape)]
        return self.versioned("Slice", x, 10, own, starts=[shape[axis] // 3], ends=[999], axes=[axis])

    def change_size(self, x, n, c, h, w):
        scales = np.float32([1, 1, self.choose([1.5, 4 / 3, 2]), self.choose([1, 1.7, 7 / 3])])
        shape = (np.float32([n, c, h, w]) * scales).astype(int).tolist()
        if self.opset < 10:
            return self.versioned("Upsample", x, 9, shape, scales=scales.tolist() if self.opset < 9 else scales)
        return self.node("Resize", x, *[np.float32([])] * (self.opset > 10), scales, shape=shape)

    def change_by_joining(self, x, n, c, h, w):
        return self.node("Concat", x, self.data(n, 2, h, w), shape=(n, c + 2, h, w), axis=1)


def check_exact_network(seed, **options):
    writer = ExactWriter(seed)
    try:
        model = tw.load_onnx(proto := writer.model(), **options)
        for feeds in (writer.feeds() for _ in range(4)):
            assert_same(tuple(model.run(None, feeds)), tuple(expected(proto, feeds)), exact=True)
    except Exception as error:
        error.add_note(
            "\n".join([f"seed {seed}, opset {writer.opset}", *filter(None, writer.lines), str(writer.shapes)])
        )
        raise


if __name__ == "__main__":
    check_seeds(check_exact_network)
