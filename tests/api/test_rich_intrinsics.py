"""Intrinsics with several nests, scalars, extents that calls give and a setup, and the algebra that matching uses."""

import numpy as np
import pytest

import tilewright as tw

from oracle import check, floats, integers, same

ONE = np.float32(1)
EXTENTS = {"m": ("A", 0), "n": ("B", 1), "k": ("A", 1)}
EACH = "for (int i = 0; i < ${m}; i++) for (int j = 0; j < ${n}; j++)"
STEPS = "for (int p = 0; p < ${k}; p++) t += $A[${A.stride[0]} * i + p] * $B[${B.stride[0]} * p + j];"
PLAIN = "for (int n = 0; n < 24; n++) $C[n / 3] += $A[n / 12 * 3 + n % 3] * $B[n % 3 * 4 + n / 3 % 4];"


def gemm(alpha, A, B, beta, C):
    C[:] = alpha * (A @ B) + beta * C


def requantize(A, B, scale, Y):
    sums = np.zeros(Y.shape, np.int32)
    for i, j, k in np.ndindex(*Y.shape, len(B)):
        sums[i, j] += np.int32(A[i, k]) * np.int32(B[k, j])
    for i, j in np.ndindex(Y.shape):
        Y[i, j] = np.int8(min(max(np.rint(np.float32(sums[i, j]) * scale), -128), 127))


def requantize_each(A, B, scale, Y):
    for i, j in np.ndindex(Y.shape):
        total = np.int32(0)
        for k in range(len(B)):
            total += np.int32(B[k, j]) * np.int32(A[i, k])
        Y[i, j] = np.int8(np.clip(np.rint(scale * np.float32(total)), -128, 127))


def accumulate(A, B, C):
    for i, j, k in np.ndindex(*C.shape, len(B)):
        C[i, j] += A[i, k] * B[k, j]


def subtract(A, B, C):
    for i, j, k in np.ndindex(*C.shape, len(B)):
        C[i, j] -= A[i, k] * B[k, j]


def scale_first(A, B, C, alpha):
    for i, j, k in np.ndindex(*C.shape, len(B)):
        C[i, j] += alpha * A[i, k] * B[k, j]


def scale_last(A, B, C, alpha):
    for i, j, k in np.ndindex(*C.shape, len(B)):
        C[i, j] -= A[i, k] * B[k, j] * alpha


def weighted(A, B, C, W):
    for i, j, k in np.ndindex(*C.shape, len(B)):
        C[i, j] += A[i, k] * B[k, j] * W[k]


def micro_kernel(steps=STEPS, **options):
    code = (
        f"{EACH} {{ float t = 0, *c = $C + ${{C.stride[0]}} * i + j; {steps} *c = ${{alpha}} * t + ${{beta}} * *c; }}"
    )
    shapes = 1.0, tw.Tensor((4, 64)), tw.Tensor((64, 8)), ONE, tw.Tensor((4, 8))
    return tw.intrinsic(gemm, *shapes, c=code, **{"extents": EXTENTS, **options})


def requantizer(is_fixed=False):
    result = "$Y[${Y.stride[0]} * i + j] = fminf(fmaxf(rintf(t * ${scale}), -128), 127);"
    code = f"{EACH} {{ int t = 0; {STEPS} {result} }}"
    if is_fixed:
        code = code.replace("${m}", "4").replace("${n}", "8").replace("${k}", "32")
    shapes = tw.Tensor((4, 32), np.int8), tw.Tensor((32, 8), np.int8), ONE, tw.Tensor((4, 8), np.int8)
    return tw.intrinsic(requantize, *shapes, c=code, include=["<math.h>"], extents={} if is_fixed else EXTENTS)


def plain_unit(meaning=accumulate, **options):
    code = PLAIN.replace("+=", "-=") if meaning is subtract else PLAIN
    return tw.intrinsic(meaning, floats(2, 3), floats(3, 4), floats(2, 4), **{"c": code, **options})


def matrices(m=7, k=70, n=11):
    return floats(m, k), floats(k, n), floats(m, n)


def quantized(m=9, k=21, n=19):
    return integers(np.int8, m, k), integers(np.int8, k, n), np.float32(0.003), integers(np.int8, m, n)


def uses(intrinsic, function, *args, **options):
    kernel = same(function, *args, intrinsics=[intrinsic], **options)
    assert intrinsic.name in kernel.report.intrinsics, kernel.report.notes
    return kernel


def reasons(intrinsic, function, *args, **options):
    kernel = same(function, *args, intrinsics=[intrinsic], **options)
    assert intrinsic.name not in kernel.report.intrinsics
    return " ".join(kernel.report.notes)


def tiled(function, *args, sizes):
    """Returns a schedule whose first product is in tiles, the last loop over these, and the first inside one."""
    s = tw.Schedule(tw.program(function, *args))
    outer, inner = s.tile(s.loops(s.blocks()[0])[: len(sizes)], sizes)
    return s, outer[-1], inner[0]


def test_a_micro_kernel_takes_any_sizes_without_padding():
    kernel = uses(micro_kernel(), accumulate, *matrices(), dynamic=True)
    assert " else 0" not in str(kernel.program)
    for shape in (1, 1, 1), (4, 0, 3), (0, 2, 2), (9, 129, 17):
        check(kernel, accumulate, *matrices(*shape))


def test_a_micro_kernel_serves_a_single_row():
    a, b, c = matrices(1, 70, 11)
    uses(micro_kernel(), gemm, 0.5, a, b, np.float32(-2), c)


def test_by_hand_a_micro_kernel_gets_the_scalars():
    a, b, c = matrices(7, 20, 11)
    args = 0.5, a, b, np.float32(-2), c
    s, outer, inner = tiled(gemm, *args, sizes=[4, 8])
    s.reverse_compute_at("C", outer)
    s.tensorize(inner, micro_kernel())
    kernel = tw.build(s.program)
    assert "(alpha[0]) * t" in kernel.source
    check(kernel, gemm, *args)


@pytest.mark.parametrize("function, is_fixed", [(requantize, True), (requantize_each, False)])
def test_a_product_and_its_requantization_are_one_call(function, is_fixed):
    intrinsic, args = requantizer(is_fixed), quantized()
    kernel = uses(intrinsic, function, *args)
    s = tw.Schedule(tw.program(function, *args))
    exec(kernel.report.trace, {"s": s, "requantize": intrinsic})
    assert s.program == kernel.program == tw.parse(str(kernel.program), intrinsics=[intrinsic])


def test_by_hand_a_total_may_be_a_variable():
    s, _, inner = tiled(requantize_each, *quantized(), sizes=[4, 8])
    s.tensorize(s.blockize(inner), requantizer())
    check(tw.build(s.program), requantize_each, *quantized())


def test_the_report_says_why_an_epilogue_does_not_match():
    def unclamped(A, B, scale, Y):
        Y[:] = A.astype(np.int32) @ B.astype(np.int32) >> 9

    assert "cannot take whole" in reasons(requantizer(), requantize, *quantized(k=33))
    assert "The instruction computes Y" in reasons(requantizer(), unclamped, *quantized())


def test_an_epilogue_in_place():
    def rectified(A, B, C):
        accumulate(A, B, C)
        C[:] = np.maximum(C, 0)

    intrinsic = plain_unit(rectified, c=PLAIN + "for (int n = 0; n < 8; n++) if ($C[n] < 0) $C[n] = 0;")
    uses(intrinsic, rectified, *matrices(5, 3, 9))


def test_a_meaning_that_starts_with_a_variable():
    def norm(X, Y):
        total = np.float32(0)
        for k in range(len(X)):
            total += X[k] * X[k]
        Y[0] = np.sqrt(total)

    def norms(X, Y):
        Y[:] = np.sqrt((X * X).sum(1))

    code = "float t = 0; for (int k = 0; k < 8; k++) t += $X[k] * $X[k]; *$Y = __builtin_sqrtf(t);"
    uses(tw.intrinsic(norm, floats(8), floats(1), c=code), norms, floats(5, 8), floats(5))


def test_a_scalar_of_an_elementwise_instruction():
    def axpy(a, X, Y):
        for i in range(len(X)):
            Y[i] += a * X[i]

    def rows(S, X, Y):
        for i, j in np.ndindex(X.shape):
            Y[i, j] += X[i, j] * S[0]

    code = "for (int i = 0; i < ${n}; i++) $Y[i] += *$a * $X[i];"
    intrinsic = tw.intrinsic(axpy, ONE, floats(16), floats(16), c=code, extents={"n": ("X", 0)})
    uses(intrinsic, rows, floats(1), floats(3, 21), floats(3, 21))


@pytest.mark.parametrize("meaning, function", [(accumulate, subtract), (subtract, accumulate)])
def test_a_sum_with_the_other_sign(meaning, function):
    uses(plain_unit(meaning), function, *matrices())


def test_a_scale_that_is_multiplied_last_goes_outside_the_sum_if_it_is_finite():
    kernel = uses(plain_unit(), scale_last, *matrices(), np.float32(3))
    with np.errstate(invalid="ignore"):
        check(kernel, scale_last, *matrices(), np.float32(np.inf))
    assert "strict=True forbids" in reasons(plain_unit(), scale_last, *matrices(), np.float32(3), strict=True)


def test_factors_of_floats_are_regrouped_only_with_fastmath():
    assert "needs fastmath=True" in reasons(plain_unit(), weighted, *matrices(), floats(70))
    uses(plain_unit(), weighted, *matrices(), floats(70), fastmath=True)


@pytest.mark.parametrize("function", [scale_first, scale_last])
def test_by_hand_a_scale_on_either_side(function):
    args = *matrices(4, 7, 8), np.float32(3)
    s, _, inner = tiled(function, *args, sizes=[2, 4, 3])
    s.tensorize(inner, plain_unit())
    check(tw.build(s.program), function, *args)


LOG = """
#include <stdio.h>
static void note(char what, int value) {
  FILE *file = fopen("PATH", "a");
  fprintf(file, "%c%d ", what, value);
  fclose(file);
}
static _Thread_local int rows, step;
"""


def configured(path, meaning, sign, mark):
    each = "for (int i = 0; i < rows; i++) for (int j = 0; j < 4; j++) for (int k = 0; k < 3; k++)"
    return plain_unit(
        meaning,
        c=f"{each} $C[4 * i + j] {sign}= $A[step * i + k] * $B[4 * k + j];",
        extents={"m": ("A", 0)},
        operands={"A": tw.Operand(contiguous=1)},
        setup=f"rows = ${{m}}; step = ${{A.stride[0]}}; note('{mark}', rows);",
        release=f"rows = 0; note('{mark}', 0);",
        definitions=LOG.replace("PATH", str(path)),
    )


def test_a_setup_runs_again_only_after_a_change_or_another_setup(tmp_path):
    def both(A, B, C, D):
        accumulate(A, B, C)
        subtract(A, B, D)
        accumulate(A, B, C)

    log = tmp_path / "log"
    adds, subtracts = configured(log, accumulate, "+", "a"), configured(log, subtract, "-", "s")
    args = *matrices(5, 6, 8), floats(5, 8)
    s = tw.Schedule(tw.program(both, *args))
    for block, intrinsic in zip(s.blocks(), (adds, subtracts, adds), strict=True):
        s.tensorize(s.tile(s.loops(block), [2, 4, 3])[1][0], intrinsic)
    kernel = tw.build(s.program)
    log.write_text("")
    check(kernel, both, *args)
    assert log.read_text() == "a2 a0 a1 a0 s2 s0 s1 s0 a2 a0 a1 a0 "


def test_each_thread_has_its_own_setup(tmp_path):
    s, _, inner = tiled(accumulate, *matrices(9, 6, 8), sizes=[2, 4, 3])
    s.parallel(s.loops("C")[0])
    s.tensorize(inner, configured(tmp_path / "log", accumulate, "+", "a"))
    check(tw.build(s.program), accumulate, *matrices(9, 6, 8))


def test_the_check_tries_other_extents():
    with pytest.raises(tw.Error, match="with m=1, n=1, k=1, at offset 0 of C"):
        tw.jit(accumulate, intrinsics=[micro_kernel(STEPS.replace("${k}", "64"))]).compile(*matrices())


def test_the_meaning_runs_where_the_processor_lacks_the_instruction():
    uses(micro_kernel(features=["engine"], setup="nonsense"), accumulate, *matrices(), simulate=True)


def running(X):
    for i in range(1, 4):
        X[i] += X[i - 1]
    X[:] *= 2


@pytest.mark.parametrize(
    "declare, complaint",
    [
        (lambda: micro_kernel(extents={"m": ("A", 2)}), "must be an array and an axis"),
        (lambda: micro_kernel(extents={"m": ("A", 0), "n": ("C", 0)}), "the same loop"),
        (lambda: micro_kernel(extents={"A": ("A", 0)}), "a name that no array has"),
        (lambda: micro_kernel(extents={}), "neither an extent nor a scalar"),
        (lambda: micro_kernel(operands={"A": tw.Operand(contiguous=2)}), "at most 1 contiguous"),
        (lambda: micro_kernel(setup="f($A);"), "only extents, scalars and strides"),
        (lambda: micro_kernel(release="f();"), "needs a setup"),
        (lambda: plain_unit(c="", cuda=";", setup=";"), "on a GPU"),
        (lambda: tw.intrinsic(running, floats(4)), "several such nests"),
    ],
)
def test_a_bad_declaration_names_its_fault(declare, complaint):
    with pytest.raises(tw.Error, match=complaint):
        declare()
