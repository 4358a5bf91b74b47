"""The body of a vector loop as vector C.

Each value is a list of *parts*: the vectors of consecutive iterations that are computed side by side.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

from tilewright.codegen.c.elementary import FUNCTIONS, elementary
from tilewright.codegen.c.names import c_type
from tilewright.codegen.c.scalar import COMPARISONS, INFIX, WRAPPING, bare
from tilewright.codegen.c.vectors import Vectors, mask_type
from tilewright.codegen.c.writer import Writer
from tilewright.ir.bounds import interval, ranges_of, simplify
from tilewright.ir.buffer import Buffer
from tilewright.ir.dtypes import (
    BOOL,
    DTYPES,
    INT32,
    INT64,
    DType,
    is_float,
    is_storage_only,
)
from tilewright.ir.expr import Cast, Constraint, Junction, Load, Op, Select, Within, at_least, can_fail, constant_value
from tilewright.ir.index import Expr, Index, greatest, least
from tilewright.ir.nests import variable_bounds
from tilewright.ir.node import N
from tilewright.ir.operators import OPERATORS
from tilewright.ir.reductions import reduction_of
from tilewright.ir.stmt import Block, Body, If, Loop, Store, read_by
from tilewright.ir.substitute import substitute
from tilewright.lower.multiply_add import FusedProduct
from tilewright.targets.base import LINE_BYTES

Parts = list[str]


@dataclass(frozen=True)
class Lanes:
    writer: Writer
    vectors: Vectors
    name: str
    """The loop's variable."""
    starts: Sequence[Index]
    """Its value in the first lane of each part."""
    mask_dtype: DType
    accumulators: Mapping[Load, Parts]
    mask: Parts | None = None
    private: dict[str, Parts] = field(default_factory=dict)
    """The variables of the scalars that each lane has a copy of."""

    def varies(self, expr: Expr) -> bool:
        return self.name in expr.variables or (bool(self.private) and not read_by(expr).isdisjoint(self.private))

    # Statements

    def body(self, body: Body, temporaries: Sequence[Buffer] = ()) -> None:
        writer = self.writer
        for buffer in temporaries:
            self.private[buffer.name] = [writer.names.new(buffer.name) for _ in self.starts]
            declarators = ", ".join(f"{name} = {{0}}" for name in self.private[buffer.name])
            writer.line(f"{self.vectors.type(self._held(buffer.dtype))} {declarators};")
        for node in body:
            match node:
                case Store(_, _, Select(condition, then, otherwise)) if not self.varies(condition):
                    self.body((If(condition, (replace(node, value=then),), (replace(node, value=otherwise),)),))
                case Store():
                    self._store(node)
                case If(condition, then, otherwise) if self.varies(condition):
                    chosen = self.named(self.value(condition), BOOL, "mask")
                    self.under(chosen).body(then)
                    self.under([f"~{part}" for part in chosen]).body(otherwise)
                case If(condition, then, otherwise):
                    with writer.braces(f"if ({self._uniform(condition)})"):
                        self.body(then)
                    if otherwise:
                        with writer.braces("else"):
                            self.body(otherwise)
                case Loop([axis], inner):
                    name = writer.names[axis.name]
                    heading = (
                        f"for (int64_t {name} = {writer.text(axis.start)}; {name} < {writer.text(axis.stop)}; {name}++)"
                    )
                    with writer.braces(heading), writer.knowing(ranges_of([axis])):
                        self.body(inner, node.temporaries)
                case Block():
                    self.body(node.body, node.temporaries)

    def under(self, mask: Parts) -> "Lanes":
        both = [f"({a} & {b})" for a, b in zip(self.mask, mask, strict=True)] if self.mask else mask
        return replace(self, mask=both)

    def named(self, parts: Parts, dtype: DType, stem: str = "lanes") -> Parts:
        """The same values in variables, so that they can be used more than once."""
        names = [part if part.isidentifier() and stem != "mask" else self.writer.names.new(stem) for part in parts]
        for name, part in zip(names, parts, strict=True):
            if name != part:
                self.writer.line(f"const {self.vectors.type(self._held(dtype))} {name} = {bare(part)};")
        return names

    def _store(self, store: Store) -> None:
        dtype, writer, vectors = store.buffer.dtype, self.writer, self.vectors
        if variables := self.accumulators.get(store.target):
            reduction = reduction_of(store)
            assert reduction
            variables = variables[: len(self.starts)]
            self._assign(variables, dtype, self._updated(variables, reduction.combiner, reduction.term))
            return
        values = self.value(store.value)
        if store.buffer.name in self.private:
            self._assign(self.private[store.buffer.name], dtype, values)
            return
        if dtype == BOOL:
            values = [vectors.convert(f"(-{part})", self.mask_dtype, BOOL) for part in values]
        stored = replace(self, mask_dtype=BOOL) if dtype == BOOL else self
        if len(values) > 1 or not self._is_dense(store.target):
            values = stored.named(values, dtype)
        if not self._is_dense(store.target):
            mask = self.mask and self.named(self.mask, BOOL)
            for n, part in enumerate(values):
                for lane in range(vectors.lanes):
                    guard = f"if ({mask[n]}[{lane}]) " if mask else ""
                    writer.line(f"{guard}{writer.element(self._at(store.target, n, lane))} = {part}[{lane}];")
        elif self.mask and store.buffer.name not in writer.variables:
            for n, (mask_part, part) in enumerate(zip(self._mask_for(self.mask, dtype), values, strict=True)):
                writer.line(
                    f"{vectors.masked_store(dtype, writer.pointer(self._at(store.target, n)), mask_part, part)};"
                )
        else:
            places = [writer.vector(self._at(store.target, n), vectors.lanes) for n in range(len(values))]
            self._assign(places, DTYPES["uint8"] if dtype == BOOL and self.mask else dtype, values)

    def _updated(self, totals: Parts, combiner: str, term: Expr) -> Parts:
        if not isinstance(term, FusedProduct):
            return self.operation(combiner, term.dtype, totals, self.value(term))
        function, parts = self.vectors.multiply_add(combiner, term.dtype), [*map(self.value, term.operands), totals]
        return [f"{function}({', '.join(map(bare, part))})" for part in zip(*parts, strict=True)]

    def _assign(self, places: Parts, dtype: DType, values: Parts) -> None:
        for place, value in zip(
            places, self.choose(self.mask, dtype, values, places) if self.mask else values, strict=True
        ):
            self.writer.line(f"{bare(place)} = {bare(value)};")

    # Values

    def value(self, expr: Expr) -> Parts:
        vectors = self.vectors
        if not self.varies(expr):
            text = self._uniform(expr)
            return [vectors.splat(self._held(expr.dtype), f"-({text})" if expr.dtype == BOOL else text)] * len(
                self.starts
            )
        match expr:
            case Index():
                return self._index(expr, INT64)
            case Load():
                return self._load(expr)
            case Cast(dtype, Index() as inner) if max(map(abs, interval(inner, self.writer.ranges))) < 1 << 30:
                return self._cast(self._index(inner, INT32), INT32, dtype)
            case Cast(dtype, inner):
                return self._cast(self.value(inner), inner.dtype, dtype)
            case Op("add" | "sub" as name, (total, FusedProduct() as term)):
                return self._updated(self.value(total), name, term)
            case Op("lshift" | "rshift" as name, (inner, by)) if constant_value(by) in range(8 * inner.dtype.itemsize):
                return self._shifted(name, inner, f"{constant_value(by)}")
            case Op(name, operands):
                return self.operation(name, operands[0].dtype, *map(self.value, operands))
            case Select(condition, then, otherwise):
                chosen = self.named(self.value(condition), BOOL)
                sides = self._lazily(chosen, then), self._lazily([f"~{part}" for part in chosen], otherwise)
                return self.choose(chosen, expr.dtype, *sides)
            case Junction(word, (first, *others)):
                result = self.value(first)
                for operand in others:
                    result = self.named(result, BOOL) if read_by(operand) else result
                    later = self._lazily(result if word == "and" else [f"~{part}" for part in result], operand)
                    result = self.operation("bitand" if word == "and" else "bitor", BOOL, result, later)
                return result
            case Constraint():
                return self._constraint(expr)
            case Within():
                return self._checked(expr)
        raise TypeError(f"cannot vectorize {expr!r}")

    def _checked(self, check: Within) -> Parts:
        dtype = check.dtype
        values = self.named(self.value(check.value), dtype)
        above, below = (
            self.operation("le", dtype, self.value(check.low), values),
            self.operation("le", dtype, values, self.value(check.high)),
        )
        outside = self.under([f"~({a} & {b})" for a, b in zip(above, below, strict=True)]).mask or ()
        test = self.vectors.any(self.mask_dtype, " | ".join(outside))
        self.writer.line(f"if (__builtin_expect({test}, 0)) {self.writer.scalar.stop(check.failure)}")
        return values

    def _lazily(self, mask: Parts, expr: Expr) -> Parts:
        """A value that is needed only in some lanes. Loads that are safe in all of them need no mask."""
        return (self if self._is_safe(expr) else self.under(mask)).value(expr)

    def _is_safe(self, expr: Expr) -> bool:
        ranges = self.writer.ranges
        if isinstance(expr, Load):
            limits = zip(expr.indices, expr.buffer.shape, strict=True)
            return all(interval(n, ranges)[0] >= 0 and interval(extent - n, ranges)[0] > 0 for n, extent in limits)
        return not can_fail(expr) and all(self._is_safe(child) for child in expr.children() if isinstance(child, Expr))

    def _uniform(self, expr: Expr) -> str:
        """A value that all lanes share. It is not loaded unless some lane needs it."""
        text = bare(self.writer.scalar.value(expr))
        if self.mask is None or self._is_safe(expr):
            return text
        lanes = (f"{part}[{lane}]" for part in self.named(self.mask, BOOL) for lane in range(self.vectors.lanes))
        return f"({' | '.join(lanes)}) ? {text} : 0"

    def _held(self, dtype: DType) -> DType:
        return self.mask_dtype if dtype == BOOL else dtype

    def _at(self, expr: N, part: int, lane: int = 0) -> N:
        return substitute(expr, {self.name: self.starts[part] + lane})

    def _is_dense(self, element: Load) -> bool:
        return self.writer.offset(element).coefficient(self.name) == 1

    def _each_lane(self, dtype: DType, lane: Callable[[int, int], str]) -> Parts:
        return [self.vectors.of(dtype, partial(lane, part)) for part in range(len(self.starts))]

    def _mask_for(self, mask: Parts, dtype: DType) -> Parts:
        return [self.vectors.convert(part, self.mask_dtype, mask_type(dtype.itemsize)) for part in mask]

    def choose(self, mask: Parts, dtype: DType, then: Parts, otherwise: Parts) -> Parts:
        dtype = self._held(dtype)
        return [
            self.vectors.select(dtype, *part) for part in zip(self._mask_for(mask, dtype), then, otherwise, strict=True)
        ]

    def _index(self, value: Index, dtype: DType) -> Parts:
        def lane(part: int, n: int) -> str:
            return self._scalar(self._at(value, part, n))

        if (step := value.coefficient(self.name)) is None:
            return self._each_lane(dtype, lane)
        steps = self.vectors.of(dtype, lambda n: str(n * step))
        return [f"({self.vectors.splat(dtype, lane(part, 0))} + {steps})" for part in range(len(self.starts))]

    def _scalar(self, expr: Expr) -> str:
        return bare(self.writer.scalar.value(simplify(expr, self.writer.ranges)))

    def _constraint(self, constraint: Constraint) -> Parts:
        value, vectors, dtype = constraint.index, self.vectors, self.mask_dtype
        if not value.coefficient(self.name):
            return self._each_lane(dtype, lambda part, n: f"-({self._scalar(self._at(constraint, part, n))})")
        if constraint.equality:
            return self.value(Junction("and", (at_least(value, 0), at_least(0, value))))
        starts, stops = variable_bounds([value], self.name)
        edges = (least(greatest([*starts, *stops][0] - first, 0), vectors.lanes) for first in self.starts)
        numbers, symbol = vectors.of(dtype, str), ">=" if starts else "<"
        return [f"({vectors.type(dtype)})({numbers} {symbol} {vectors.splat(dtype, self._scalar(e))})" for e in edges]

    def _load(self, element: Load) -> Parts:
        writer, vectors, dtype = self.writer, self.vectors, element.dtype
        if element.buffer.name in self.private:
            return self.private[element.buffer.name]
        firsts = [self._at(element, part) for part in range(len(self.starts))]
        if not self.mask:
            self._prefetch(element)
        if not self._is_dense(element):
            mask = self.mask and self.named(self.mask, BOOL)

            def lane(part: int, n: int) -> str:
                text = writer.element(self._at(element, part, n))
                return f"{mask[part]}[{n}] ? {text} : 0" if mask else text

            parts = self._each_lane(dtype, lane)
        elif self.mask and element.buffer.name not in writer.variables:
            masks = self._mask_for(self.mask, dtype)
            parts = [vectors.masked_load(dtype, writer.pointer(at), m) for at, m in zip(firsts, masks, strict=True)]
        else:
            parts = [writer.vector(first, vectors.lanes) for first in firsts]
        if dtype != BOOL:
            return parts
        # A true element may be any byte but zero.
        widened = (vectors.convert(part, BOOL, self.mask_dtype) for part in parts)
        return [f"({vectors.type(self.mask_dtype)})({part} != 0)" for part in widened]

    def _prefetch(self, element: Load) -> None:
        """Once for each cache line, as far as the position in the loop tells."""
        for part, start in enumerate(self.starts):
            if self._is_dense(element) and start.offset * element.dtype.itemsize % LINE_BYTES == 0:
                self.writer.prefetch(self._at(element, part))

    def _cast(self, parts: Parts, source: DType, target: DType) -> Parts:
        if source == target:
            return parts
        if source == BOOL:
            return self._cast([f"(-{part})" for part in parts], self.mask_dtype, target)
        inexact = is_float(source) and target.kind in "iu" and target not in (INT32, INT64)
        if inexact and target.itemsize < 4 and not is_storage_only(source):
            return self._cast(self._cast(parts, source, INT32), INT32, target)
        if inexact or target == BOOL or is_storage_only(source) or is_storage_only(target):
            return self._lanewise(target, [(parts, source)], lambda x: self.writer.scalar.cast(x, source, target))
        return [self.vectors.convert(part, source, target) for part in parts]

    def _shifted(self, name: str, value: Expr, amount: str) -> Parts:
        """By less than the type's width. C defines a left shift for all values only if they are unsigned."""
        if name == "rshift":
            return [f"({part} >> {amount})" for part in self.value(value)]
        own, unsigned = self.vectors.type(value.dtype), self.vectors.type(DTYPES[f"uint{8 * value.dtype.itemsize}"])
        return [f"({own})(({unsigned}){part} << {amount})" for part in self.value(value)]

    def _lanewise(self, dtype: DType, operands: Sequence[tuple[Parts, DType]], scalar: Callable[..., str]) -> Parts:
        """Applies scalar code to each lane."""
        values = [self.named(*operand) for operand in operands]
        results = [self.writer.names.new("lanes") for _ in self.starts]
        for part, result in enumerate(results):
            text = scalar(*(f"{value[part]}[tw_lane]" for value in values))
            self.writer.line(f"{self.vectors.type(self._held(dtype))} {result};")
            heading = f"for (int tw_lane = 0; tw_lane < {self.vectors.lanes}; tw_lane++)"
            self.writer.line(f"{heading} {result}[tw_lane] = {'-' * (dtype == BOOL)}({c_type(dtype)}){text};")
        return results

    def operation(self, name: str, dtype: DType, *operands: Parts) -> Parts:
        vectors, first, last = self.vectors, operands[0], operands[-1]
        both = list(zip(first, last, strict=True))
        if dtype == BOOL and name in ("max", "min"):
            return self.operation("bitor" if name == "max" else "bitand", dtype, *operands)
        if name in WRAPPING and dtype.kind == "i":
            unsigned = DTYPES[f"u{dtype.name}"]
            plain = ([f"({vectors.type(unsigned)}){part}" for part in operand] for operand in operands)
            return [f"({vectors.type(dtype)}){part}" for part in self.operation(name, unsigned, *plain)]
        if name in INFIX:
            return [f"({a} {INFIX[name]} {b})" for a, b in both]
        if name in COMPARISONS:
            held = self._held(dtype)
            own = mask_type(held.itemsize)
            both = [(b, a) for a, b in both] if dtype == BOOL else both  # a true lane is -1
            masks = (f"({vectors.type(own)})({a} {COMPARISONS[name]} {b})" for a, b in both)
            return [vectors.convert(mask, own, self.mask_dtype) for mask in masks]
        if name in ("neg", "invert", "not"):
            return [f"({'-' if name == 'neg' else '~'}{part})" for part in first]
        if name in ("max", "min"):
            return [vectors.extremum(name, dtype, a, b) for a, b in both]
        if name in ("maximum", "minimum"):
            first, last = self.named(first, dtype), self.named(last, dtype)
            return self.choose(
                self.operation("ne", dtype, last, last), dtype, last, self.operation(name[:3], dtype, first, last)
            )
        if name in ("fmax", "fmin"):
            first, last = self.named(first, dtype), self.named(last, dtype)
            return self.choose(
                self.operation("ne", dtype, first, first), dtype, last, self.operation(name[1:], dtype, first, last)
            )
        if name == "abs" and is_float(dtype):
            bits, sign = vectors.type(mask_type(dtype.itemsize)), f"INT{8 * dtype.itemsize}_MAX"
            return [f"({vectors.type(dtype)})(({bits}){part} & {sign})" for part in first]
        if name == "abs" and dtype.kind == "i":
            first = self.named(first, dtype)
            return self.operation("max", dtype, first, self.operation("neg", dtype, first))
        if is_float(dtype) and all(native := [vectors.instruction(name, dtype, part) or "" for part in first]):
            return native
        if is_float(dtype) and name in FUNCTIONS:
            results = [self.writer.names.new(name) for _ in first]
            arguments = (f"&{new}, {', '.join(map(bare, part))}" for new, *part in zip(results, *operands, strict=True))
            self.writer.line(f"{vectors.type(dtype)} {', '.join(results)};")
            self.writer.line(f"{elementary(vectors, name, dtype, len(operands), len(first))}({', '.join(arguments)});")
            return results
        result = BOOL if OPERATORS[name].predicate else dtype
        scalar = self.writer.scalar.operation
        return self._lanewise(result, [(parts, dtype) for parts in operands], lambda *x: scalar(name, dtype, *x))
