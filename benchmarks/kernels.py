"""Kernels in plain Python, as users write them. The tests run them at small sizes."""

import math

import numpy as np

# One product, spelled in many ways


def matmul(A, B, C):
    rows, depth = A.shape
    for i in range(rows):
        for j in range(C.shape[1]):
            C[i, j] = 0.0
            for k in range(depth):
                C[i, j] += A[i, k] * B[k, j]


def matmul_by_rows(A, B, C):
    for i in range(len(C)):
        for j in range(C.shape[1]):
            C[i, j] = 0.0
        for k in range(len(B)):
            a = A[i, k]
            for j in range(C.shape[1]):
                C[i, j] += a * B[k, j]


def matmul_by_outer_products(A, B, C):
    C[:] = 0
    for k in range(len(B)):
        for j in range(C.shape[1]):
            for i in range(len(C)):
                C[i, j] = B[k, j] * A[i, k] + C[i, j]


def matmul_with_accumulator(A, B, C):
    for j in range(C.shape[1]):
        for i in range(len(C)):
            total = 0
            for k in range(len(B)):
                product = B[k, j] * A[i, k]
                total = total + product
            C[i, j] = total


def dot(x, y):
    return sum(a * b for a, b in zip(x, y, strict=False))


def matmul_with_helper(A, B, C):
    for i, row in enumerate(A):
        for j, column in enumerate(B.T):
            C[i, j] = dot(row, column)


def matmul_flat(rows, columns, depth, A, B, C):
    for i in range(rows):
        for j in range(columns):
            total = 0.0
            for k in range(depth):
                total += A[i * depth + k] * B[k * columns + j]
            C[i * columns + j] = total


def matmul_transposed_left(A, B, C):
    for i, j in np.ndindex(C.shape):
        C[i, j] = sum(A[k, i] * B[k, j] for k in range(len(A)))


def matmul_transposed_right(A, B, C):
    for i, j in np.ndindex(C.shape):
        C[i, j] = sum(A[i, k] * B[j, k] for k in range(A.shape[1]))


def matmul_transposed_result(A, B, C):
    for j, i in np.ndindex(C.shape):
        C[j, i] = sum(A[i, k] * B[k, j] for k in range(len(B)))


def gemm(alpha, beta, A, B, C):
    for i in range(len(C)):
        for j in range(C.shape[1]):
            C[i, j] *= beta
        for k in range(len(B)):
            for j in range(C.shape[1]):
                C[i, j] += alpha * A[i, k] * B[k, j]


# Operators


def batched_matmul(A, B, C):
    for n, i, j in np.ndindex(C.shape):
        C[n, i, j] = sum(A[n, i, k] * B[n, k, j] for k in range(A.shape[2]))


def convolution(stride=1, padding=0, dilation=1):
    """Images are (batch, y, x, channel), and weights (y, x, input of the group, output)."""

    def convolve(X, W, Y):
        inputs, outputs = W.shape[2], W.shape[3] * W.shape[2] // X.shape[3]
        for n, y, x, group, out in np.ndindex(*Y.shape[:3], Y.shape[3] // outputs, outputs):
            total = 0.0
            for dy, dx, channel in np.ndindex(W.shape[:3]):
                row, column = stride * y + dilation * dy - padding, stride * x + dilation * dx - padding
                outside = row < 0 or column < 0 or row >= X.shape[1] or column >= X.shape[2]
                pixel = 0.0 if outside else X[n, row, column, inputs * group + channel]
                total += pixel * W[dy, dx, channel, outputs * group + out]
            Y[n, y, x, outputs * group + out] = total

    return convolve


def planar_convolution(X, W, Y):
    """Images are (batch, channel, y, x), and weights (output, input of the group, y, x). Taps outside are skipped."""
    inputs, outputs, reach = W.shape[1], len(W) * W.shape[1] // X.shape[1], W.shape[2] // 2
    for n, group, out, y, x in np.ndindex(len(Y), len(W) // outputs, outputs, *Y.shape[2:]):
        total = 0.0
        for channel, dy, dx in np.ndindex(W.shape[1:]):
            row, column = y + dy - reach, x + dx - reach
            if 0 <= row < X.shape[2] and 0 <= column < X.shape[3]:
                total += X[n, inputs * group + channel, row, column] * W[outputs * group + out, channel, dy, dx]
        Y[n, outputs * group + out, y, x] = total


def convolution_1d(X, W, Y):
    for n, x, out in np.ndindex(Y.shape):
        Y[n, x, out] = sum(X[n, x + dx, channel] * W[dx, channel, out] for dx, channel in np.ndindex(W.shape[:2]))


def convolution_3d(X, W, Y):
    for n, z, y, x, out in np.ndindex(Y.shape):
        total = 0.0
        for dz, dy, dx, channel in np.ndindex(W.shape[:4]):
            total += X[n, z + dz, y + dy, x + dx, channel] * W[dz, dy, dx, channel, out]
        Y[n, z, y, x, out] = total


def transposed_convolution(X, W, Y):
    """Each pixel is scattered, with a stride of 2 and a padding of 1."""
    Y[...] = 0
    for n, y, x, dy, dx, channel, out in np.ndindex(*X.shape[:3], *W.shape):
        row, column = 2 * y + dy - 1, 2 * x + dx - 1
        if 0 <= row < Y.shape[1] and 0 <= column < Y.shape[2]:
            Y[n, row, column, out] += X[n, y, x, channel] * W[dy, dx, channel, out]


def matrix_vector(A, x, y):
    for i in range(len(y)):
        y[i] = sum(A[i, k] * x[k] for k in range(len(x)))


def widening_matmul(A, B, C):
    """The factors are of a narrower type than the result."""
    for i, j in np.ndindex(C.shape):
        C[i, j] = 0
        for k in range(len(B)):
            C[i, j] += C.dtype.type(A[i, k]) * C.dtype.type(B[k, j])


def half_matmul(A, B, C):
    """All three are of 16 bits, and the sum is of 32."""
    for i, j in np.ndindex(C.shape):
        C[i, j] = sum(np.float32(A[i, k]) * np.float32(B[k, j]) for k in range(len(B)))


def half_convolution(X, W, Y):
    """The same for images with their channels last, which keep their size."""
    for n, y, x, out in np.ndindex(Y.shape):
        total = np.float32(0)
        for dy, dx, channel in np.ndindex(W.shape[:3]):
            row, column = y + dy - len(W) // 2, x + dx - len(W) // 2
            pixel = X[n, row, column, channel] if 0 <= row < X.shape[1] and 0 <= column < X.shape[2] else 0
            total += np.float32(pixel) * np.float32(W[dy, dx, channel, out])
        Y[n, y, x, out] = total


def dense_gelu(A, B, bias, C):
    for i, j in np.ndindex(C.shape):
        x = bias[j] + sum(A[i, k] * B[k, j] for k in range(len(B)))
        C[i, j] = x / 2 * (1 + math.erf(x / math.sqrt(2)))


def min_plus(A, B, C):
    for i, j in np.ndindex(C.shape):
        C[i, j] = math.inf
        for k in range(len(B)):
            C[i, j] = min(C[i, j], A[i, k] + B[k, j])


def inner_product(x, y, result):
    result[0] = sum(a * b for a, b in zip(x, y, strict=False))


def layer_norm(X, gain, bias, Y):
    for i, row in enumerate(X):
        mean = sum(x for x in row) / len(row)
        deviation = math.sqrt(sum((x - mean) ** 2 for x in row) / len(row) + 1e-5)
        for j, x in enumerate(row):
            Y[i, j] = (x - mean) * (1 / deviation) * gain[j] + bias[j]


def attention(Q, K, V, Y):
    """One row of scores at a time."""
    scores = np.empty(K.shape[1], Q.dtype)
    for head, query in np.ndindex(Q.shape[:2]):
        for key in range(len(scores)):
            scores[key] = sum(Q[head, query, d] * K[head, key, d] for d in range(Q.shape[2])) / math.sqrt(Q.shape[2])
        largest, total = -math.inf, 0.0
        for score in scores:
            largest = max(largest, score)
        for key in range(len(scores)):
            scores[key] = math.exp(scores[key] - largest)
            total += scores[key]
        for d in range(V.shape[2]):
            Y[head, query, d] = sum(scores[key] * V[head, key, d] for key in range(len(scores))) / total


def softmax(X, Y):
    for row, result in zip(X, Y, strict=False):
        largest = -math.inf
        for x in row:
            largest = max(largest, x)
        total = 0.0
        for j, x in enumerate(row):
            result[j] = math.exp(x - largest)
            total += result[j]
        for j in range(len(row)):
            result[j] /= total


# Loop nests that no library has, or that work in place


def jacobi(steps, scratch, grid):
    for _ in range(steps):
        for old, new in (grid, scratch), (scratch, grid):
            for y in range(1, len(grid) - 1):
                for x in range(1, grid.shape[1] - 1):
                    new[y, x] = (old[y, x] + old[y, x - 1] + old[y, x + 1] + old[y - 1, x] + old[y + 1, x]) * 0.2


def gauss_seidel(steps, grid):
    for _ in range(steps):
        for y in range(1, len(grid) - 1):
            for x in range(1, grid.shape[1] - 1):
                grid[y, x] = (
                    grid[y - 1, x + 1] + grid[y - 1, x] + grid[y, x - 1] + grid[y + 1, x - 1] + grid[y, x + 1]
                ) / 5


def unsharp_mask(image, result):
    height, width = result.shape
    rows, smooth = np.empty((height + 2, width), image.dtype), np.empty((height, width), image.dtype)
    for y in range(height + 2):
        for x in range(width):
            rows[y, x] = 0.25 * (image[y, x] + image[y, x + 2]) + 0.5 * image[y, x + 1]
    for y in range(height):
        for x in range(width):
            smooth[y, x] = 0.25 * (rows[y, x] + rows[y + 2, x]) + 0.5 * rows[y + 1, x]
    for y in range(height):
        for x in range(width):
            result[y, x] = 2 * image[y + 1, x + 1] - smooth[y, x]


def shortest_paths(D):
    for k in range(len(D)):
        for i in range(len(D)):
            for j in range(len(D)):
                if D[i, k] + D[k, j] < D[i, j]:
                    D[i, j] = D[i, k] + D[k, j]


def rank_k_update(A, C):
    for i in range(len(C)):
        for k in range(A.shape[1]):
            for j in range(i + 1):
                C[i, j] += A[i, k] * A[j, k]


def solve_lower(L, X):
    for k in range(len(L)):
        for j in range(X.shape[1]):
            X[k, j] /= L[k, k]
        for i in range(k + 1, len(L)):
            for j in range(X.shape[1]):
                X[i, j] -= L[i, k] * X[k, j]


def lu(A):
    for k in range(len(A)):
        for i in range(k + 1, len(A)):
            A[i, k] /= A[k, k]
        for i in range(k + 1, len(A)):
            for j in range(k + 1, len(A)):
                A[i, j] -= A[i, k] * A[k, j]


def cholesky(A):
    for k in range(len(A)):
        A[k, k] = math.sqrt(A[k, k])
        for i in range(k + 1, len(A)):
            A[i, k] /= A[k, k]
        for i in range(k + 1, len(A)):
            for j in range(k + 1, i + 1):
                A[i, j] -= A[i, k] * A[j, k]
