"""Instructions that users declare."""

import math
import subprocess

import numpy as np
import pytest

import tilewright as tw
from benchmarks import kernels
from tilewright.runtime.compiler import find_compiler

from networks import expected, model_of
from oracle import assert_same, check, floats, integers, same


def unit(A, B, C):
    for i, j, k in np.ndindex(2, 4, 3):
        C[i, j] += B[k, j] * A[i, k]


UNIT = "for (int i = 0; i < 2; i++) for (int j = 0; j < 4; j++) for (int k = 0; k < 3; k++) {};"
DENSE = UNIT.format("$C[4 * i + j] += $A[3 * i + k] * $B[4 * k + j]")


def matrix_unit(c=DENSE, **options):
    return tw.intrinsic(unit, floats(2, 3), floats(3, 4), floats(2, 4), c=c, **options)


def product():
    return kernels.matmul, floats(7, 11), floats(11, 9), floats(7, 9)


def uses(intrinsic, function, *args, **options):
    kernel = same(function, *args, intrinsics=[intrinsic], **options)
    assert intrinsic.name in kernel.report.intrinsics, kernel.report.notes
    return kernel


WORKLOADS = {
    "matmul": (kernels.matmul_by_outer_products, (7, 11), (11, 9), (7, 9)),
    "one-row": (kernels.matmul, (1, 11), (11, 9), (1, 9)),
    "transposed-result": (kernels.matmul_transposed_result, (7, 11), (11, 9), (9, 7)),
    "gelu": (kernels.dense_gelu, (7, 5), (5, 9), (9,), (7, 9)),
    "grouped": (kernels.convolution(2, 1), (1, 7, 7, 4), (3, 3, 2, 10), (1, 4, 4, 10)),
    "planar": (kernels.planar_convolution, (1, 2, 4, 5), (3, 2, 3, 3), (1, 3, 4, 5)),
    "scatter": (kernels.transposed_convolution, (1, 3, 3, 5), (4, 4, 5, 6), (1, 6, 6, 6)),
    "attention": (kernels.attention, *[(2, 9, 5)] * 4),
}


@pytest.mark.parametrize("name", WORKLOADS)
def test_a_matrix_unit_serves_each_operator(name):
    function, *shapes = WORKLOADS[name]
    uses(matrix_unit(), function, *(floats(*shape) for shape in shapes))


def test_with_symbolic_sizes():
    kernel = uses(matrix_unit(), *product(), dynamic=True)
    for m, k, n in (1, 1, 1), (4, 0, 3), (9, 14, 2):
        check(kernel, kernels.matmul, floats(m, k), floats(k, n), floats(m, n))


def test_inside_a_triangular_nest():
    uses(matrix_unit(), kernels.rank_k_update, floats(30, 7), floats(30, 30))


def test_the_schedule_prints_parses_and_replays():
    function, *args = product()
    intrinsic = matrix_unit()
    kernel, s = uses(intrinsic, function, *args), tw.Schedule(tw.program(function, *args))
    exec(kernel.report.trace, {"s": s, "unit": intrinsic})
    assert s.program == kernel.program
    check(tw.build(tw.parse(str(kernel.program), intrinsics=[intrinsic])), function, *args)


def test_a_strided_operand_is_read_in_place():
    code = UNIT.format("$C[4 * i + j] += $A[${A.stride[0]} * i + k] * $B[4 * k + j]")
    intrinsic = matrix_unit(code, operands={"A": tw.Operand(contiguous=1)})
    kernel = uses(intrinsic, kernels.matmul, floats(6, 12), floats(12, 9), floats(6, 9))
    assert "A_packed" not in kernel.source
    uses(intrinsic, *product())


def test_an_operand_with_a_layout_in_another_memory():
    code = UNIT.format("$C[4 * i + j] += $A[3 * i + k] * $B[6 * (j / 2) + 2 * k + j % 2]")
    operands = {"B": tw.Operand(layout=lambda k, j: (j // 2, k, j % 2), memory="local")}
    kernel = uses(matrix_unit(code, operands=operands), *product())
    assert "global->local" in kernel.report.traffic


def test_accumulators_in_registers():
    code = "".join(f"${{C[{i}, 0]}} += ${{A[{i}, {k}]}} * ${{B[{k}, 0]}};" for i in range(2) for k in range(3))
    operands = {"A": tw.Operand(contiguous=0), "B": tw.Operand(lanes=4), "C": tw.Operand(memory="register", lanes=4)}
    uses(matrix_unit(code, operands=operands), *product())


def test_mixed_precision_and_a_widened_operand():
    def pairs(A, B, C):
        for j, k in np.ndindex(4, 2):
            C[j] += np.int32(A[k]) * np.int32(B[j, k])

    code = "for (int j = 0; j < 4; j++) $C[j] += $A[0] * $B[2 * j] + $A[1] * $B[2 * j + 1];"
    shapes = tw.Tensor((2,), np.int16), tw.Tensor((4, 2), np.int16), tw.Tensor((4,), np.int32)
    intrinsic = tw.intrinsic(pairs, *shapes, c=code)
    uses(
        intrinsic, kernels.widening_matmul, integers(np.uint8, 3, 7), integers(np.int8, 7, 9), integers(np.int32, 3, 9)
    )
    args = integers(np.uint16, 3, 7), integers(np.int8, 7, 9), integers(np.int32, 3, 9)
    assert "pairs" not in same(kernels.widening_matmul, *args, intrinsics=[intrinsic]).report.intrinsics


def test_a_maximum_is_padded_with_its_own_identity():
    def largest(X, Y):
        for j, k in np.ndindex(4, 4):
            Y[j] = max(Y[j], X[k, j])

    def column_maxima(X, Y):
        for k, j in np.ndindex(X.shape):
            Y[j] = max(Y[j], X[k, j])

    code = "for (int n = 0; n < 16; n++) if ($X[n] > $Y[n % 4]) $Y[n % 4] = $X[n];"
    intrinsic = tw.intrinsic(largest, floats(4, 4), floats(4), c=code)
    for shape in (3, 7), (9, 10):
        uses(intrinsic, column_maxima, floats(*shape) - 9, np.full(shape[1], -99, np.float32))


def test_a_window_with_two_reducing_axes():
    def window(X, W, Y):
        for i, r, c in np.ndindex(4, 3, 2):
            Y[i] += W[r, c] * X[i + r, c]

    code = "for (int i = 0; i < 4; i++) for (int n = 0; n < 6; n++) $Y[i] += $W[n] * $X[2 * i + n];"
    intrinsic = tw.intrinsic(window, floats(6, 2), floats(3, 2), floats(4), c=code)
    uses(intrinsic, kernels.convolution_1d, floats(1, 12, 5), floats(3, 5, 2), floats(1, 10, 2))
    uses(intrinsic, kernels.convolution(1, 1), floats(1, 3, 9, 4), floats(3, 3, 4, 3), floats(1, 3, 9, 3))
    args = floats(1, 9, 21, 4), floats(3, 3, 4, 3), floats(1, 5, 11, 3)
    assert "slide" in same(kernels.convolution(2, 1), *args, intrinsics=[intrinsic]).report.notes[-1]


@pytest.mark.parametrize("order", ["C", "F"])
def test_two_statements_share_an_operand(order):
    def moments(X, S, Q):
        for k in range(4):
            S[0] += X[k]
            Q[0] += X[k] * X[k]

    def rows(X, squares, totals):
        for i, j in np.ndindex(X.shape):
            squares[i] += X[i, j] ** 2
            totals[i] = X[i, j] + totals[i]

    code = "for (int k = 0; k < 4; k++) { *$S += $X[k]; *$Q += $X[k] * $X[k]; }"
    intrinsic = tw.intrinsic(moments, floats(4), floats(1), floats(1), c=code)
    uses(intrinsic, rows, np.array(floats(3, 11), order=order), floats(3), floats(3))


def test_an_instruction_that_starts_its_own_sum():
    def whole(A, B, C):
        for j in range(4):
            C[j] = 0
            for k in range(3):
                C[j] += A[k] * B[k, j]

    code = "for (int j = 0; j < 4; j++) $C[j] = $A[0] * $B[j] + $A[1] * $B[4 + j] + $A[2] * $B[8 + j];"
    intrinsic = tw.intrinsic(whole, floats(3), floats(3, 4), floats(4), c=code)
    uses(intrinsic, kernels.matmul, floats(5, 3), floats(3, 9), floats(5, 9))
    assert "whole" not in same(*product(), intrinsics=[intrinsic]).report.intrinsics


def test_an_elementwise_instruction_from_a_system_header():
    def hypotenuse(X, Y, Z):
        for i in range(4):
            Z[i] = np.hypot(X[i], Y[i])

    def lengths(I, NAN):  # noqa: E741 (a macro of complex.h)
        for i, j in np.ndindex(NAN.shape):
            NAN[i, j] = np.hypot(2 * I[j, i], I[i, j])

    code = "for (int i = 0; i < 4; i++) $Z[i] = hypotf($X[i], $Y[i]);"
    uses(
        tw.intrinsic(hypotenuse, *floats(3, 4), c=code, include=["<math.h>", "<complex.h>"]),
        lengths,
        floats(9, 9),
        floats(9, 9),
    )


def test_the_movement_scheduler_uses_a_declared_copy():
    def turn(X, Y):
        for i, j in np.ndindex(2, 4):
            Y[i, j] = X[j, i]

    code = "for (int n = 0; n < 8; n++) $Y[n / 4 * ${Y.stride[0]} + n % 4] = $X[n % 4 * ${X.stride[0]} + n / 4];"
    operands = dict.fromkeys("XY", tw.Operand(contiguous=1))
    intrinsic = tw.intrinsic(turn, floats(4, 2), floats(2, 4), c=code, operands=operands)
    kernel = uses(intrinsic, kernels.matmul_transposed_right, floats(40, 11), floats(37, 11), floats(40, 37))
    assert len(kernel.report.intrinsics) == 2


def test_a_library_is_called_and_may_change(tmp_path):
    (header := tmp_path / "my unit.h").write_text("void micro(const float *, const float *, float *);")

    def build(sign):
        body = DENSE.replace("$", "").replace("+= A", f"{sign}= A")
        (tmp_path / "unit.c").write_text(f"void micro(const float *A, const float *B, float *C) {{ {body} }}")
        subprocess.run([*find_compiler().command, "-c", "-fPIC", "unit.c"], cwd=tmp_path, check=True)
        return matrix_unit("micro($A, $B, $C);", include=[header], link=[tmp_path / "unit.o"])

    uses(build("+"), *product())
    with pytest.raises(tw.Error, match="does not do what its meaning does"):
        uses(build("-"), *product())


@pytest.mark.parametrize(
    "code, options, complaint",
    [
        (DENSE.replace("k < 3", "k < 2"), {}, "of C, it gives"),
        (DENSE + "$C[8] = 0;", {}, "writes outside C"),
        (DENSE + "*(float *)$A = 0;", {}, "of A, it gives 0"),
        (DENSE, {"operands": {"A": tw.Operand(contiguous=1)}}, "of C, it gives"),
        (DENSE + "for (int n = 0; n < 8; n++) if ($C[n] != $C[n]) $C[n] = 0;", {}, "for nan"),
        ("__builtin_trap();", {}, "ended with SIG"),
        ("nonsense", {}, "nonsense"),
    ],
    ids=["short", "stray", "input", "stride", "nan", "crash", "syntax"],
)
def test_code_that_contradicts_its_meaning_is_refused(code, options, complaint):
    function, *args = product()
    before = args[-1].copy()
    with pytest.raises(tw.Error, match=rf"(?s)intrinsic unit \(.*test_intrinsics.py:\d+\).*{complaint}"):
        tw.jit(function, intrinsics=[matrix_unit(code, **options)])(*args)
    assert (args[-1] == before).all()


def test_an_instruction_that_this_processor_lacks():
    future = matrix_unit('__asm__("no such instruction");', features=["matrix_engine"])
    assert "this processor lacks matrix_engine" in same(*product(), intrinsics=[future]).report.notes[-1]
    kernel = uses(future, *product(), simulate=True)
    with pytest.raises(tw.Error, match="lacks matrix_engine"):
        tw.build(kernel.program)
    check(tw.build(kernel.program, simulate=True), *product())


def test_the_report_says_why_nothing_matches():
    def reason(function, *args, **options):
        return " ".join(same(function, *args, intrinsics=[matrix_unit()], **options).report.notes)

    assert "in float64" in reason(kernels.matmul, *floats(3, 5, 5, dtype=np.float64))
    assert "no loop that indexes just" in reason(kernels.matrix_vector, floats(5, 7), floats(7), floats(5))
    assert "strict=True" in reason(*product(), strict=True)


def ragged(X):
    for i in range(4):
        for j in range(i):
            X[i, j] = 1


@pytest.mark.parametrize(
    "declare, complaint",
    [
        (lambda: matrix_unit("$D[0] = 0;"), r"mentions \$D"),
        (lambda: matrix_unit("${A[2, 0]};"), r"the shape is \(2, 3\)"),
        (lambda: matrix_unit("${A[i, 0]};"), "plain numbers"),
        (lambda: matrix_unit(None), "must be C code"),
        (lambda: matrix_unit(cycles=math.nan), "positive number"),
        (lambda: matrix_unit(operands={"D": tw.Operand()}), "no array D"),
        (lambda: matrix_unit(operands={"A": tw.Operand(memory="cloud")}), "no memory"),
        (lambda: matrix_unit(operands={"A": tw.Operand(contiguous=3)}), "has 2 axes"),
        (lambda: matrix_unit(operands={"B": tw.Operand(layout=lambda k, j: (k + j,))}), "one element to a place"),
        (lambda: matrix_unit(include=['<a>\n#error "b"']), "neither a header"),
        (lambda: tw.intrinsic(ragged, floats(4, 4), c=""), "one rectangular nest"),
        (lambda: tw.jit(unit, intrinsics=matrix_unit()), "must be a list"),
        (lambda: tw.jit(unit, intrinsics=[matrix_unit(), matrix_unit("")]), "the same name"),
    ],
)
def test_a_bad_declaration_names_its_fault(declare, complaint):
    with pytest.raises(tw.Error, match=complaint):
        declare()


LAYERS = """g (float[b, 3, 12, 12] x) => (float[] y) {
    c = Conv(x, filters)  r = Relu(c)  f = Flatten(r)  y = MatMul(f, w) }"""


@pytest.mark.parametrize("dynamic", [False, True])
def test_in_a_whole_model(dynamic):
    proto, feeds = model_of(LAYERS, filters=(8, 3, 3, 3), w=(800, 10)), {"x": floats(4, 3, 12, 12)}
    compiled = tw.load_onnx(proto, intrinsics=[matrix_unit()]).compile(feeds, dynamic=dynamic)
    assert_same(tuple(compiled(feeds)), tuple(expected(proto, feeds)))
    assert sum("unit" in kernel.report.intrinsics for kernel in compiled.kernels) == 2
    assert "unit" not in tw.load_onnx(proto).compile(feeds, dynamic=dynamic).report.intrinsics
