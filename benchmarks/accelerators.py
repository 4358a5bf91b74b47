"""How near a simulated Da Vinci comes to keeping its busiest pipe busy all the time."""

import numpy as np

import tilewright as tw


def matmul(A, B, C):
    for i, j in np.ndindex(C.shape):
        C[i, j] = sum(np.float32(A[i, k]) * np.float32(B[k, j]) for k in range(len(B)))


def convolution(X, W, Y):
    for n, y, x, o in np.ndindex(Y.shape):
        Y[n, y, x, o] = 0
        for r, s, c in np.ndindex(W.shape[:3]):
            is_inside = 0 <= y + r - 1 < X.shape[1] and 0 <= x + s - 1 < X.shape[2]
            pixel = X[n, y + r - 1, x + s - 1, c] if is_inside else np.float16(0)
            Y[n, y, x, o] += np.float32(pixel) * np.float32(W[r, s, c, o])


def _slowdown(function, first, second, result):
    args = np.ones(first, np.float16), np.ones(second, np.float16), np.empty(result, np.float32)
    kernel = tw.jit(function, target="davinci", simulate=True).compile(*args)
    kernel(*args)
    return kernel.counts["cycles"] / max(count for name, count in kernel.counts.items() if name.endswith("busy"))


def measure():
    """(what, ratio, the most that it should be)."""
    yield "float16 matmul of 1024", _slowdown(matmul, *[(1024, 1024)] * 3), 1.25
    for batch, side, channels in (8, 56, 64), (8, 14, 256), (1, 56, 64):
        image = batch, side, side, channels
        ratio = _slowdown(convolution, image, (3, 3, channels, channels), image)
        yield f"3 x 3 convolution of {' x '.join(map(str, image))}", ratio, 1.25
