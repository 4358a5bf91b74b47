"""A small accelerator of your own, and a convolution on it. The compiler needs nothing but this description."""

import numpy as np

import tilewright as tw


def multiply_8x8(inputs, weights, sums):
    """The meaning of the matrix instruction: what the systolic array computes in eight cycles."""
    for i, j, k in np.ndindex(8, 8, 8):
        sums[i, j] += np.int32(inputs[i, k]) * np.int32(weights[k, j])


array = tw.intrinsic(
    multiply_8x8,
    tw.Tensor((8, 8), np.int8),
    tw.Tensor((8, 8), np.int8),
    tw.Tensor((8, 8), np.int32),
    operands={
        "inputs": tw.Operand(memory="Inputs"),
        "weights": tw.Operand(memory="Weights"),
        "sums": tw.Operand(memory="Sums"),
    },
    cycles=8,
)
fetch = tw.Copy("fetch", strides=True, pads=True)

pebble = tw.Target(
    "Pebble",
    memories=[
        tw.Memory("DRAM"),
        tw.Memory("Inputs", 4096),
        tw.Memory("Weights", 4096),
        tw.Memory("Sums", 8192),
        tw.Memory("Work", 16384, row_bytes=16),
    ],
    links=[
        tw.Link("DRAM", "Inputs", pipe="load", bytes_per_cycle=16, latency=20, copies=[fetch]),
        tw.Link("DRAM", "Weights", pipe="load", bytes_per_cycle=16, latency=20, copies=[fetch]),
        tw.Link("DRAM", "Work", pipe="load", bytes_per_cycle=16, latency=20),
        tw.Link("Sums", "Work", pipe="simd", bytes_per_cycle=32),
        tw.Link("Work", "DRAM", pipe="store", bytes_per_cycle=16, latency=20),
    ],
    units=[
        tw.MatrixUnit("array", pipe="array", intrinsics=[array]),
        tw.VectorUnit("simd", pipe="simd", memory="Work", bytes_per_cycle=32, dtypes=["int8", "int32"]),
    ],
    cores=2,
    flag_ids=4,
)


def convolve(image, filters, result):
    height, width, _ = image.shape
    for y, x, o in np.ndindex(result.shape):
        total = np.int32(0)
        for r, s, c in np.ndindex(filters.shape[:3]):
            is_inside = 0 <= y + r - 1 < height and 0 <= x + s - 1 < width
            pixel = image[y + r - 1, x + s - 1, c] if is_inside else np.int8(0)
            total += np.int32(pixel) * np.int32(filters[r, s, c, o])
        result[y, x, o] = min(max(total >> 9, 0), 127)


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    image, filters = (generator.integers(-128, 128, shape, np.int8) for shape in ((6, 14, 12), (3, 3, 12, 10)))
    result, expected = np.empty((2, 6, 14, 10), np.int8)
    kernel = tw.jit(convolve, target=pebble, simulate=True).compile(image, filters, result)
    kernel(image, filters, result)
    convolve(image, filters, expected)
    np.testing.assert_array_equal(result, expected)
    print(kernel.source, kernel.report.intrinsics, kernel.counts, sep="\n")
