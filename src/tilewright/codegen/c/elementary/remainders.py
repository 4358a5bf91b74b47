"""Computes the remainders and whole quotients of floats, with exactly the bits that NumPy gives."""

from tilewright.codegen.c.elementary.steps import Steps, Vector


def division(name: str, s: Steps, x: Vector, y: Vector) -> Vector:
    """Computes `fmod`, `mod` or `floordiv` from the nearest whole quotient, whose remainder is exactly a float."""
    ratio = x / y
    count = s.nearest(ratio)[0]
    rest = s.exact_fma(count, -y, x)
    sign = x if name == "fmod" else y
    overshoots = s.flipped(rest, sign) < 0
    if name == "floordiv":
        result = s.flipped(abs(s.where(overshoots, count - 1, count)), ratio)
    else:
        result = s.flipped(abs(s.where(overshoots, rest + s.flipped(abs(y), sign), rest)), sign)
    is_huge = (abs(ratio) > 2.0 ** (s.info.nmant - 2)) | (s.max(abs(y), abs(x)) > float(s.info.max) / 4)
    return s.ask_library(is_huge, result, name, x, y)
