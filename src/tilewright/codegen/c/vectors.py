"""Prints vector IR as C. A vector that fills several registers is printed as a list, with a text for each of them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial, reduce

from tilewright.codegen.c.division import DIVISIONS, Divisors
from tilewright.codegen.c.elementary.definitions import FUNCTIONS, elementary
from tilewright.codegen.c.instructions import Instructions, mask_type
from tilewright.codegen.c.names import Identifiers, short_name
from tilewright.codegen.c.pairs import load_part, part_of_pair, store_pairs
from tilewright.codegen.c.prelude import Prelude
from tilewright.codegen.c.saturation import Saturation, saturation_of
from tilewright.codegen.c.scalar import COMPARISONS, INFIX, WRAPPING, ScalarPrinter, bare
from tilewright.ir.dtypes import (
    BOOL,
    DTYPES,
    FLOAT32,
    INT32,
    INT64,
    DType,
    is_float,
    is_integer,
    is_storage_only,
    reinterpreted,
)
from tilewright.ir.expr import Cast, Failure, Load, Op, Select, Within, constant_value
from tilewright.ir.index import ONE, Atom, Expr, Index, index
from tilewright.ir.operators import OPERATORS
from tilewright.lower.branch_free import BranchFree
from tilewright.lower.filters import BitCount
from tilewright.lower.multiply_add import FusedProduct
from tilewright.lower.storage import displaced
from tilewright.lower.vectorize.loops import NARROWEST_VECTOR
from tilewright.lower.vectorize.neighbours import ShiftedLoad
from tilewright.lower.vectorize.nodes import (
    AnyLane,
    Assign,
    Blend,
    Broadcast,
    Define,
    FirstLanes,
    FromLanes,
    Gather,
    HorizontalReduction,
    InterleavedStore,
    Lane,
    Misalignment,
    Ramp,
    Scatter,
    VectorLoad,
    VectorShape,
    VectorStore,
    VectorVariable,
    shape_of,
)


class VectorPrinter(ScalarPrinter):
    """Prints vectors as well as scalars."""

    def __init__(self, prelude: Prelude, names: Identifiers, variables: Mapping[str, int]) -> None:
        super().__init__(prelude, names, variables)
        self._lines: list[str] = []
        """The statements that have to precede the one that is being printed."""
        self.divisors = Divisors(self)
        self.replay: str | None = None
        """The label that a failure jumps to, if it does not end the kernel."""

    def stop(self, failure: Failure) -> str:
        return f"goto {self.replay};" if self.replay else super().stop(failure)

    def statement(self, node: Assign | VectorStore | Scatter) -> list[str]:
        """Returns the lines for a statement that sets a vector."""
        self._lines = lines = []
        if isinstance(node, InterleavedStore):
            lines += self._interleaved_stores(node) if node.buffer.dtype.itemsize < 4 else self._paired_stores(node)
            return lines
        saturation = saturation_of(node.value, self._operations(node.value).instructions)
        if saturation and isinstance(node, VectorStore) and node.stride == ONE and not node.mask:
            lines += self._saturated_stores(node.target, saturation)
            return lines
        values = self._registers(node.value)
        if isinstance(node, Assign):
            kind = self._operations(node.value).type(node.value.dtype) + " " if isinstance(node, Define) else ""
            places = self._registers(node.variable)
            lines += [f"{kind}{place} = {bare(value)};" for place, value in zip(places, values, strict=True)]
        else:
            lines += [f"{text};" for text in self._stores(node, values)]
        return lines

    def vector(self, first: Load, lanes: int) -> str:
        """Returns the vector of consecutive elements from one on, which can be read or assigned."""
        if first.buffer.name in self.variables:
            return self.variable(first.buffer, self.offset(first).offset // lanes)
        return Instructions(self.prelude, lanes).at(first.dtype, self.pointer(first))

    def value(self, expr: Expr) -> str:
        match expr:
            case Lane(vector, number):
                register, lane = divmod(number, _shape(vector).lanes)
                text = f"{self._registers(vector)[register]}[{lane}]"
                return f"({text} != 0)" if expr.dtype == BOOL else text
            case AnyLane(mask):
                operations = self._operations(mask)
                return operations.instructions.any(operations.mask, " | ".join(self._registers(mask)))
            case HorizontalReduction(combiner, vector):
                return self._operations(vector).reduction(combiner, expr.dtype, self._registers(vector))
            case BranchFree(condition, then, otherwise) if "avx2" in self.prelude.target.features:
                return _call(self.prelude.choice(expr.dtype), *map(self.value, (condition, then, otherwise)))
            case BitCount(bits, counts_ones):
                return f"(int64_t)__builtin_{'popcount' if counts_ones else 'ctz'}ll({self.value(bits)})"
            case Misalignment(element, lanes):
                return f"(int64_t)((uintptr_t){self.pointer(element)} / {element.dtype.itemsize} % {lanes})"
            case Op("wrap", (Within(inner, low, high, failure), Index() as n)) if (low, high) == (-n, n - 1):
                # One test finds both kinds of rare indices, and adds nothing to the latency of the usual kind.
                is_outside = f"(uint64_t)tw_x >= (uint64_t){self.index(n)}"
                rare = f"{{ tw_x += (uint64_t){self.index(n)}; if ({is_outside}) {self.stop(failure)} }}"
                start = f"int64_t tw_x = {bare(self.value(inner))};"
                return f"({{ {start} if (__builtin_expect({is_outside}, 0)) {rare} tw_x; }})"
            case Op("mod" | "floordiv" as name, (dividend, Index((), by))) if by > 0 and by.bit_count() == 1:
                return f"({self.operand(dividend)} {f'& {by - 1}' if name == 'mod' else f'>> {by.bit_length() - 1}'})"
            case Op(name, operands) if name in DIVISIONS and (call := self.divisors.of_numbers(name, *operands)):
                return call
        return super().value(expr)

    def _atom(self, atom: Atom) -> str:
        if not isinstance(atom, str) and atom.form in ("//", "%") and (text := self.divisors.of_index(atom)):
            return text
        return super()._atom(atom)

    def _operations(self, vector: Expr) -> "_Operations":
        shape = _shape(vector)
        return _Operations(self, shape.lanes, mask_type(shape.lane_bytes))

    def _registers(self, vector: Expr) -> list[str]:
        shape = _shape(vector)
        operations = self._operations(vector)
        instructions = operations.instructions
        dtype = operations.held(vector.dtype)
        firsts = range(0, shape.width, shape.lanes)
        match vector:
            case VectorVariable(name=name):
                return [self.names[f"{name}'v{n}" if n else name] for n in range(shape.count)]
            case Broadcast(value=value):
                return [instructions.splat(dtype, self._lane_value(value))] * shape.count
            case Ramp(_, _, start, step):
                steps = instructions.of(dtype, lambda lane: str(lane * step))
                return [f"({instructions.splat(dtype, self.index(start + n * step))} + {steps})" for n in firsts]
            case FirstLanes(count=count):
                return [instructions.first_lanes(dtype, bare(self.index(count - n))) for n in firsts]
            case FromLanes(values=values):
                texts = [self._lane_value(value) for value in values]
                return [instructions.of(dtype, texts[n:].__getitem__) for n in firsts]
            case Blend(_, _, mask, then, otherwise):
                return self._each(partial(operations.select, vector.dtype), mask, then, otherwise)
            case Select(condition, then, otherwise):
                return self._each(partial("({} ? {} : {})".format, self.value(condition)), then, otherwise)
            case VectorLoad() | Gather():
                return self._loads(vector)
            case Cast() if saturation := saturation_of(vector, instructions):
                texts = self._registers(saturation.clamped(instructions, is_packed=True))
                return [saturation.packed(instructions, [text]) for text in texts]
            case Cast(target, value) if target.itemsize == 4 and (saturation := saturation_of(value, instructions)):
                texts = self._registers(saturation.clamped(instructions, is_packed=False))
                return [operations.cast(INT32, target, saturation.as_words(instructions, text)) for text in texts]
            case Cast(target, value):
                return self._each(partial(operations.cast, value.dtype, target), value)
            case Op():
                return self._operation(vector)
        raise TypeError(f"cannot print {vector!r}")

    def _lane_value(self, scalar: Expr) -> str:
        return f"-{self.value(scalar)}" if scalar.dtype == BOOL else bare(self.value(scalar))

    def _each(self, operation: Callable[..., str], *operands: Expr) -> list[str]:
        return [operation(*texts) for texts in zip(*map(self._registers, operands), strict=True)]

    def _operation(self, op: Op) -> list[str]:
        operations = self._operations(op)
        dtype = op.operands[0].dtype
        match op:
            case Op("add" | "sub" as name, (total, FusedProduct(_, factors))):
                helper = operations.instructions.multiply_add(name, dtype)
                return self._each(partial(_call, helper), *factors, total)
            case Op("lshift" | "rshift" as name, (value, Broadcast(value=amount))):
                if constant_value(amount) in range(8 * dtype.itemsize):
                    return self._each(partial(operations.shift, name, dtype, str(constant_value(amount))), value)
            case Op(name, (dividend, divisor)) if name in DIVISIONS and is_integer(dtype):
                divide = partial(self.divisors.of_vectors, operations.instructions, name, divisor)
                return self._each(divide, dividend, divisor)
            case Op(name, operands) if name in FUNCTIONS and is_float(dtype):
                # One call takes all the registers, so that it can interleave their steps.
                arguments = self._each(lambda *texts: ", ".join(map(bare, texts)), *operands)
                results = [self.names.new(name) for _ in arguments]
                helper = elementary(operations.instructions, name, dtype, len(results))
                self._lines.append(f"{operations.type(dtype)} {', '.join(results)};")
                self._lines.append(f"{helper}({', '.join(map('&{}, {}'.format, results, arguments))});")
                return results
        return self._each(partial(operations.apply, op.name, dtype), *op.operands)

    def _masks(self, access: VectorLoad | VectorStore | Scatter, count: int) -> Sequence[str | None]:
        if access.mask is None:
            return [None] * count
        return self._each(partial(self._operations(access.mask).mask_for, access.buffer.dtype), access.mask)

    def _loads(self, load: VectorLoad | Gather) -> list[str]:
        operations = self._operations(load)
        dtype = load.dtype
        lanes = load.shape.lanes
        instructions = operations.instructions
        element = Load(load.buffer, load.indices)
        if isinstance(load, Gather):
            gather = partial(instructions.gather, dtype, self.pointer(element))
            return [operations.loaded(dtype, text) for text in self._each(gather, load.offsets)]
        texts = []
        for number, mask in enumerate(self._masks(load, load.shape.count)):
            first = displaced(element, load.stride * (number * lanes))
            if isinstance(load, ShiftedLoad) and number != (load.shape.count - 1 if load.shift > 0 else 0):
                skipped = load.shift % lanes
                pair = (self.vector(displaced(first, index(n - skipped)), lanes) for n in (0, lanes))
                text = instructions.window(dtype, skipped, *pair)
            elif load.stride == ONE:
                text = instructions.masked_load(dtype, self.pointer(first), mask) if mask else self.vector(first, lanes)
            elif load.stride == -ONE and not mask:
                text = instructions.reverse(dtype, self.vector(displaced(first, ONE - lanes), lanes))
            elif load.stride == ONE * 2 and (part := part_of_pair(load)) is not None:
                text = load_part(instructions, dtype, self.pointer(displaced(first, -ONE * part)), part, mask)
            elif load.stride == ONE * 2 and not mask and lanes > 1:
                text = instructions.even_load(dtype, self.pointer(first))
            else:
                text = instructions.strided_load(dtype, self.pointer(first), bare(self.index(load.stride)), mask)
            texts.append(operations.loaded(dtype, text))
        return texts

    def _interleaved_stores(self, store: InterleavedStore) -> list[str]:
        """Widens the bits of each vector, and shifts them to their place in a word."""
        operations = self._operations(store.value)
        instructions = operations.instructions
        bits, word = _unsigned(store.buffer.dtype), _unsigned(INT32)

        def joined(*texts: str) -> str:
            words = (instructions.convert(f"({instructions.type(bits)}){text}", bits, word) for text in texts)
            return " | ".join(f"{text} << {8 * bits.itemsize * place}" for place, text in enumerate(words))

        values = self._each(joined, store.value, *store.others)
        masks = self._each(partial(operations.mask_for, word), store.mask) if store.mask else [None] * len(values)
        texts = []
        for number, (mask, value) in enumerate(zip(masks, values, strict=True)):
            first = self.pointer(displaced(store.target, store.stride * (number * instructions.lanes)))
            if mask:
                texts.append(f"{instructions.masked_store(word, f'(uint32_t *){first}', mask, value)};")
            else:
                texts.append(f"{bare(instructions.at(word, first))} = {value};")
        return texts

    def _paired_stores(self, store: InterleavedStore) -> list[str]:
        instructions, dtype = self._operations(store.value).instructions, store.buffer.dtype
        pairs = self._each("{}, {}".format, store.value, *store.others)
        places = (displaced(store.target, store.stride * (n * instructions.lanes)) for n in range(len(pairs)))
        calls = zip(map(self.pointer, places), self._masks(store, len(pairs)), pairs, strict=True)
        return [f"{store_pairs(instructions, dtype, *call)};" for call in calls]

    def _saturated_stores(self, first: Load, saturation: Saturation) -> list[str]:
        """Stores the bytes of up to four registers at once."""
        instructions = self._operations(saturation.value).instructions
        registers = self._registers(saturation.clamped(instructions, is_packed=True))
        texts = []
        while registers:
            count = next(n for n in (4, 2, 1) if n <= len(registers))
            lanes = count * instructions.lanes
            texts.append(f"{bare(self.vector(first, lanes))} = {saturation.packed(instructions, registers[:count])};")
            first = displaced(first, ONE * lanes)
            del registers[:count]
        return texts

    def _stores(self, store: VectorStore | Scatter, values: Sequence[str]) -> list[str]:
        operations = self._operations(store.value)
        dtype = store.buffer.dtype
        lanes = _shape(store.value).lanes
        instructions = operations.instructions
        masks = self._masks(store, len(values))
        values = [operations.stored(dtype, value) for value in values]
        if isinstance(store, Scatter):
            scatter = partial(instructions.scatter, dtype, self.pointer(store.target))
            return list(map(scatter, self._registers(store.offsets), masks, values))
        texts = []
        for number, (mask, value) in enumerate(zip(masks, values, strict=True)):
            first = displaced(store.target, store.stride * (number * lanes))
            if store.stride == ONE and mask:
                text = instructions.masked_store(dtype, self.pointer(first), mask, value)
            elif store.stride == ONE:
                text = f"{bare(self.vector(first, lanes))} = {value}"
            elif store.stride == -ONE and not mask:
                text = (
                    f"{bare(self.vector(displaced(first, ONE - lanes), lanes))} = {instructions.reverse(dtype, value)}"
                )
            else:
                text = instructions.strided_store(
                    dtype, self.pointer(first), bare(self.index(store.stride)), mask, value
                )
            texts.append(text)
        return texts


class _Operations:
    """Spells the IR's operators on one register. A bool is held as a lane of the type `mask`, in which true is -1."""

    def __init__(self, scalar: ScalarPrinter, lanes: int, mask: DType) -> None:
        self.scalar = scalar
        self.instructions = Instructions(scalar.prelude, lanes)
        self.mask = mask

    def held(self, dtype: DType) -> DType:
        return self.mask if dtype == BOOL else dtype

    def type(self, dtype: DType) -> str:
        return self.instructions.type(self.held(dtype))

    def mask_for(self, dtype: DType, mask: str) -> str:
        return self.instructions.convert(bare(mask), self.mask, mask_type(dtype.itemsize))

    def select(self, dtype: DType, mask: str, then: str, otherwise: str) -> str:
        dtype = self.held(dtype)
        return self.instructions.select(dtype, self.mask_for(dtype, mask), bare(then), bare(otherwise))

    def loaded(self, dtype: DType, text: str) -> str:
        """Converts what memory holds, where a true element may be any byte but zero."""
        if dtype != BOOL:
            return text
        return f"({self.type(BOOL)})({self.instructions.convert(text, BOOL, self.mask)} != 0)"

    def stored(self, dtype: DType, text: str) -> str:
        return self.instructions.convert(f"-{text}", self.mask, BOOL) if dtype == BOOL else bare(text)

    def cast(self, source: DType, target: DType, text: str) -> str:
        if source == target:
            return text
        if source == BOOL:
            return self.cast(self.mask, target, f"(-{text})")
        if not is_storage_only(source) and not is_storage_only(target):
            if target == BOOL:
                return self.apply("ne", source, text, self.instructions.splat(source, "0"))
            if not is_float(source) or is_float(target) or target in (INT32, INT64):
                return self.instructions.convert(text, source, target)
            if target.itemsize < 4:
                return self.cast(INT32, target, self.cast(source, INT32, text))
        elif target == FLOAT32 and (wide := self.instructions.widen_floats(text, source)):
            return f"({wide})"
        elif source == FLOAT32 and (narrow := self.instructions.narrow_floats(text, target)):
            return narrow
        scalar = partial(self.scalar.cast, source=source, target=target)
        return self._lane_by_lane(f"{short_name(target)}_from", source, target, scalar, text)

    def shift(self, name: str, dtype: DType, amount: str, text: str) -> str:
        """Shifts by less than the type's width. C defines a left shift for all values only if they are unsigned."""
        if name == "rshift":
            return f"({text} >> {amount})"
        return f"({self.type(dtype)})(({self.type(_unsigned(dtype))}){text} << {amount})"

    def apply(self, name: str, dtype: DType, *operands: str) -> str:
        first, last = operands[0], operands[-1]
        if dtype == BOOL and name in ("max", "min"):
            name = "bitor" if name == "max" else "bitand"
        if name in WRAPPING and dtype.kind == "i":
            unsigned = (f"({self.type(_unsigned(dtype))}){operand}" for operand in operands)
            return f"({self.type(dtype)}){self.apply(name, _unsigned(dtype), *unsigned)}"
        if name in INFIX:
            return f"({first} {INFIX[name]} {last})"
        if name in COMPARISONS:
            if dtype == BOOL:
                first, last = last, first
            own = mask_type(self.held(dtype).itemsize)
            return self.instructions.convert(f"({self.type(own)})({first} {COMPARISONS[name]} {last})", own, self.mask)
        if name in ("neg", "invert", "not"):
            return f"({'-' if name == 'neg' else '~'}{first})"
        if name == "reinterpret":
            return f"(({self.type(reinterpreted(dtype))}){first})"
        if name in ("max", "min"):
            return self.instructions.extremum(name, dtype, bare(first), bare(last))
        if helper := self.instructions.float_instruction(name, dtype):
            return _call(helper, first)
        result = BOOL if OPERATORS[name].predicate else dtype
        if formula := self._formula(name, dtype):
            signature = f"{self.type(result)} ({', '.join(['V a', 'V b'][: len(operands)])})"
            stem = f"{name}_{short_name(self.mask)}" if result == BOOL else name
            return _call(self.instructions.function(stem, dtype, signature, lambda: f"return {formula()};"), *operands)
        return self._lane_by_lane(name, dtype, result, partial(self.scalar.operation, name, dtype), *operands)

    def _formula(self, name: str, dtype: DType) -> Callable[[], str] | None:
        """Returns a way to compute an operator on `a` and `b` from other vector operations, if there is one."""
        apply = self.apply
        splat = self.instructions.splat
        bits = mask_type(dtype.itemsize)
        largest = f"INT{8 * dtype.itemsize}_MAX"

        def as_bits(text: str) -> str:
            return f"({self.type(bits)}){text}"

        def unless_nan(tested: str) -> str:
            ordinary = apply("max" if "max" in name else "min", dtype, "a", "b")
            return self.instructions.select(dtype, as_bits(f"({tested} != {tested})"), "b", ordinary)

        def against_infinity(comparison: str) -> str:
            return apply(comparison, dtype, apply("abs", dtype, "a"), splat(dtype, "__builtin_inf()"))

        def shifted() -> str:
            """Shifts by any amount. One that is negative, or no less than the width, leaves zero or the sign."""
            last = 8 * dtype.itemsize - 1
            is_short = as_bits(f"(({self.type(_unsigned(dtype))})b <= {last})")
            beyond = f"(a >> {last})" if name == "rshift" and dtype.kind == "i" else splat(dtype, "0")
            amount = f"({self.type(dtype if name == 'rshift' else _unsigned(dtype))})(b & {last})"
            return self.instructions.select(dtype, is_short, self.shift(name, dtype, amount, "a"), beyond)

        formulas: dict[str, Callable[[], str]]
        if is_float(dtype):
            formulas = {
                "abs": lambda: f"({self.type(dtype)})({as_bits('a')} & {largest})",
                "copysign": lambda: (
                    f"({self.type(dtype)})(({as_bits('a')} & {largest}) | ({as_bits('b')} & ~{largest}))"
                ),
                "maximum": lambda: unless_nan("b"),
                "minimum": lambda: unless_nan("b"),
                "fmax": lambda: unless_nan("a"),
                "fmin": lambda: unless_nan("a"),
                "isnan": lambda: apply("ne", dtype, "a", "a"),
                "isinf": lambda: against_infinity("eq"),
                "isfinite": lambda: against_infinity("lt"),
                "signbit": lambda: apply("lt", bits, as_bits("a"), splat(bits, "0")),
            }
        else:
            formulas = {
                "abs": lambda: apply("max", dtype, "a", apply("neg", dtype, "a")) if dtype.kind == "i" else "a",
                "lshift": shifted,
                "rshift": shifted,
                "wrap": lambda: apply("add", dtype, "a", f"(b & {as_bits('(a < 0)')})"),
            }
        return formulas.get(name)

    def _lane_by_lane(self, stem: str, dtype: DType, result: DType, scalar: Callable[..., str], *operands: str) -> str:
        if result == BOOL:
            helper = self.instructions.lane_by_lane(
                f"{stem}_{short_name(self.mask)}", dtype, self.mask, len(operands), lambda *x: f"-{scalar(*x)}"
            )
        else:
            helper = self.instructions.lane_by_lane(stem, dtype, result, len(operands), scalar)
        return _call(helper, *operands)

    def reduction(self, combiner: str, dtype: DType, registers: Sequence[str]) -> str:
        """Combines the registers, and then halves the result until one lane is left."""
        total = reduce(partial(self.apply, combiner, dtype), registers)
        lanes = self.instructions.lanes

        def turned(distance: int) -> str:
            return self.instructions.of(dtype, lambda lane: f"x[{lane ^ distance}]")

        def body() -> str:
            if lanes * dtype.itemsize > NARROWEST_VECTOR:
                half = _Operations(self.scalar, lanes // 2, self.mask)
                union = f"union {{ {self.type(dtype)} whole; {half.type(dtype)} half[2]; }} both = {{x}};"
                return f"{union}\n  return {half.reduction(combiner, dtype, ['both.half[0]', 'both.half[1]'])};"
            if combiner in ("maximum", "minimum"):  # on scalars, their test for NaN is a branch
                steps = (self.apply(combiner, dtype, "x", turned(lanes >> n)) for n in range(1, lanes.bit_length()))
                return "".join(f"x = {step};\n  " for step in steps) + "return x[0];"
            values = [f"x[{lane}]" for lane in range(lanes)]
            while middle := len(values) // 2:
                values = list(map(partial(self.scalar.operation, combiner, dtype), values, values[middle:]))
            return f"return {bare(values[0])};"

        return _call(self.instructions.function(f"reduce_{combiner}", dtype, "T (V x)", body), total)


def _shape(vector: Expr) -> VectorShape:
    shape = shape_of(vector)
    assert shape, f"{vector!r} is not a vector"
    return shape


def _call(function: str, *arguments: str) -> str:
    return f"{function}({', '.join(map(bare, arguments))})"


def _unsigned(dtype: DType) -> DType:
    return DTYPES[f"uint{8 * dtype.itemsize}"]
