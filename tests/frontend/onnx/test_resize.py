"""Nearest `Resize` picks the pixels that ONNX Runtime picks. As a script, it takes the number of sizes to try."""

import itertools
import random
import sys

import numpy as np
import pytest

from networks import agrees, model_of

RULES = "half_pixel half_pixel_symmetric pytorch_half_pixel align_corners asymmetric tf_half_pixel_for_nn"
MODES = list(
    itertools.product(
        [*RULES.split(), "tf_crop_and_resize"], ["floor", "ceil", "round_prefer_floor", "round_prefer_ceil"]
    )
)


def check_resizing(rule, rounding, count):
    """The images are constants, so that no kernel is compiled."""
    draw, nodes, weights = random.Random(rule + rounding), [], {}
    modes = f'coordinate_transformation_mode = "{rule}", nearest_mode = "{rounding}"'
    for n in range(count):
        extent = draw.choice([draw.randint(1, 40), 6 * draw.randint(1, 50)])
        weights[f"x{n}"] = np.arange(1, extent + 1, dtype=np.float32)
        weights[f"roi{n}"] = np.float32([draw.choice([0, 0.1, 0.4, -0.2]), draw.choice([1, 0.6, 0.9, 1.3])])
        if n % 2:
            scale = draw.choice([draw.randint(1, 12) / draw.randint(1, 12), draw.randint(1, 30) / 10])
            weights[f"by{n}"] = np.float32([max(scale, 1.01 / extent)])
        else:
            weights[f"by{n}"] = [draw.randint(1, 3 * extent)]
        length = int(weights[f"by{n}"][0] * (np.float32(extent) if n % 2 else 1))
        if length == extent:
            weights[f"roi{n}"] = np.float32([0, 1])  # ONNX Runtime would forget to crop
        skipped = "" if n % 2 else '"", '
        nodes.append(f"y{n} = Resize <{modes}> (x{n}, roi{n}, {skipped}by{n})")
    outputs = ", ".join(f"float[?] y{n}" for n in range(count))
    agrees(model_of(f"g () => ({outputs}) {{ {' '.join(nodes)} }}", 19, **weights), exact=True)


@pytest.mark.parametrize("rule, rounding", MODES)
def test_the_nearest_pixels(rule, rounding):
    check_resizing(rule, rounding, 24)


if __name__ == "__main__":
    for modes in MODES:
        check_resizing(*modes, int(sys.argv[1]))
