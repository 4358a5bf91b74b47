"""How near a simulated Da Vinci comes to keeping its busiest pipe busy all the time."""

import numpy as np

import tilewright as tw

LIMIT = 1.25
RESNET_LAYERS = (
    (7, 224, 2, 3, 64),
    (3, 56, 1, 64, 64),
    (1, 56, 1, 64, 256),
    (1, 56, 1, 256, 64),
    (3, 56, 2, 128, 128),
    (3, 28, 1, 128, 128),
    (1, 14, 1, 1024, 256),
    (1, 14, 1, 256, 1024),
    (3, 7, 1, 512, 512),
)
"""The taps, the side of the image, the stride, and the input and output channels."""
DENSE_LAYERS = ("BERT", 512, 768, 768), ("BERT", 512, 768, 3072), ("BERT", 128, 3072, 768), ("ViT", 197, 768, 3072)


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


def resnet_layer(X, W, bias, residual, Y):
    stride, border = X.shape[1] // Y.shape[1], len(W) // 2
    for n, y, x, o in np.ndindex(Y.shape):
        total = np.float32(0)
        for r, s, c in np.ndindex(W.shape[:3]):
            v, u = stride * y + r - border, stride * x + s - border
            pixel = X[n, v, u, c] if 0 <= v < X.shape[1] and 0 <= u < X.shape[2] else np.float16(0)
            total += np.float32(pixel) * np.float32(W[r, s, c, o])
        if residual is None:
            Y[n, y, x, o] = max(total + bias[o], 0)
        else:
            Y[n, y, x, o] = max(total + bias[o] + residual[n, y, x, o], 0)


def dense_layer(X, W, bias, Y):
    for i, j in np.ndindex(Y.shape):
        Y[i, j] = sum(np.float32(X[i, k]) * np.float32(W[k, j]) for k in range(len(W))) + bias[j]


def _halves(*shape):
    return np.ones(shape, np.float16)


def cases():
    """Yields the name, the function and the arguments of each case. Those of ResNet-50 have a batch of 8."""
    yield "float16 matmul of 1024", matmul, (_halves(1024, 1024), _halves(1024, 1024), np.empty((1024, 1024), "f"))
    for batch, side, channels in (8, 56, 64), (8, 14, 256), (1, 56, 64):
        image = batch, side, side, channels
        args = _halves(*image), _halves(3, 3, channels, channels), np.empty(image, np.float32)
        yield f"3 x 3 convolution of {' x '.join(map(str, image))}", convolution, args
    for taps, side, stride, inputs, outputs in RESNET_LAYERS:
        result = _halves(8, side // stride, side // stride, outputs)
        residual = result.copy() if taps == 1 and outputs > inputs else None
        image, weights = _halves(8, side, side, inputs), _halves(taps, taps, inputs, outputs)
        name = f"ResNet {taps} x {taps} at {side}, {inputs} to {outputs}"
        yield name, resnet_layer, (image, weights, np.ones(outputs, np.float32), residual, result)
    for network, tokens, inputs, outputs in DENSE_LAYERS:
        args = _halves(tokens, inputs), _halves(inputs, outputs), np.ones(outputs, np.float32), _halves(tokens, outputs)
        yield f"{network} {tokens} tokens, {inputs} to {outputs}", dense_layer, args


def run_suite(only):
    """Prints each case's cycles, and their ratio to those of its busiest pipe. Returns whether all meet the limit."""
    print(f"\n{'simulated Da Vinci':42}{'cycles':>8}  {'busiest pipe':>12}{'ratio':>7}{'limit':>7}{'of peak':>9}")
    met = True
    for name, function, args in cases():
        if not only or any(word in name for word in only):
            kernel = tw.jit(function, target="davinci", simulate=True).compile(*args)
            kernel(*args)
            counts = kernel.counts
            pipe = max((key for key in counts if key.endswith("busy")), key=counts.get)
            ratio = counts["cycles"] / counts[pipe]
            met &= ratio <= LIMIT
            figures = f"{counts['cycles']:8}  {pipe.split()[0]:>6}{counts[pipe]:6}{ratio:7.2f}{LIMIT:7.2f}"
            print(f"{name:42}{figures}{counts['share of peak']:9.0%}{'  missed' * (ratio > LIMIT)}", flush=True)
    return met
