"""`np.linalg` and `np.fft` in kernels, against NumPy."""

import numpy as np
import pytest
from numpy import fft
from numpy import linalg as la

import tilewright as tw

from oracle import complexes, floats, integers, interpreted, same

square = floats(3, 3, dtype=np.float64) + 4 * np.eye(3)
tall = floats(4, 2, dtype=np.float64)


def factorizations(a, b):
    s = a @ a.T
    return (
        *(la.solve(a, b[:3]), la.solve(a.T, b[:3, 0]), la.inv(a), la.det(a), *la.slogdet(a), la.cholesky(s)),
        *(*la.eigh(s), la.eigvalsh(a, "U"), *la.svd(b), *la.svd(b.T, False), *la.qr(b), *la.qr(b, "complete")),
    )


def test_factorizations_have_the_bits_of_numpy():
    report = same(factorizations, square, tall).report
    assert any("linalg.solve1, in C" in note for note in report.notes)


@pytest.mark.parametrize(
    ("function", "args"),
    [
        (
            lambda a, b: (la.solve(a, b), la.det(a), la.cholesky(a @ a.mT, upper=True)),
            (floats(2, 1, 2, 2), floats(2, 2, 1)),
        ),
        (lambda a: (la.solve(a, a[0].real), *la.eig(a), *la.slogdet(a), la.pinv(a)), (complexes(2, 2),)),
        (
            lambda a: (la.eigvals(a + a.T), la.qr(a, "r"), la.svd(a, compute_uv=False)),
            (integers(np.int8, 2, 2, low=0, high=9),),
        ),
        (lambda a: (la.pinv(a), la.matrix_rank(a), la.cond(a), la.lstsq(a, a[:, 0] + 1)[0]), (tall,)),
        (lambda a, n: (la.matrix_power(a, n), la.matrix_power(a, -2), la.multi_dot([a, a, a[0]])), (square, 5)),
        (lambda a: (la.inv(a), la.det(a), la.solve(a, a)), (np.zeros((0, 0)),)),
        (lambda a: (*[la.norm(a, order) for order in (2, -2, 1, -1, np.inf, "nuc")],), (tall,)),
        (lambda a: (*[la.norm(a, order, 0, True) for order in (0, 3, -np.inf)],), (tall,)),
        (lambda x: (fft.fft(x), fft.rfft(x, 5, 0, "ortho"), fft.irfft(x), fft.ihfft(x), fft.hfft(x)), (floats(2, 3),)),
        (
            lambda x: (fft.ifft2(x), fft.irfftn(x, (3, 2), (0, 1)), fft.rfftn(x.real), fft.fftshift(x)),
            (complexes(2, 3),),
        ),
        (lambda x: (fft.fftfreq(len(x), 0.1), fft.rfftfreq(4), fft.ifftshift(x, 0)), (floats(5),)),
    ],
)
def test_meaning(function, args):
    interpreted(function, *args)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_transforms_of_many_rows_have_the_bits_of_numpy(dtype):
    def transforms(x):
        return fft.rfft(x), fft.rfft(x, 7, 0, "ortho"), fft.ifft(fft.fft(x)), fft.irfft(x, 5, norm="forward")

    same(transforms, floats(70, 12, dtype=dtype), exact=True)


def test_code_around_calls_with_open_sizes():
    def filtered(x, gain):
        return fft.irfft(fft.rfft(x * 2) * gain, x.shape[1]) + 1

    kernel = same(filtered, floats(3, 8), 0.5, dynamic=True)
    x = floats(2, 11)
    np.testing.assert_allclose(kernel(x, 0.5), filtered(x, 0.5), rtol=1e-5)


def test_many_small_systems_run_on_threads_and_raise():
    def each(a, b):
        for i in range(len(a)):
            b[i] = la.solve(a[i], b[i] * 2)

    a, b = floats(500, 8, 8, dtype=np.float64), floats(500, 8, dtype=np.float64)
    kernel = same(each, a, b, exact=True)
    assert kernel.report.threads == 1 or "tw.parallel" in str(kernel.program)
    a[400] = 0
    with pytest.raises(la.LinAlgError, match="Singular matrix"):
        kernel(a, b)


@pytest.mark.parametrize(
    ("function", "problem"),
    [
        (lambda a: la.inv(a), "square"),
        (lambda a: la.det(a[:2].astype(np.float16)), "16 bits"),
        (lambda a: fft.rfft(a * 1j), "complex"),
    ],
)
def test_refusals(function, problem):
    with pytest.raises(tw.Error, match=problem):
        tw.program(function, tall)
