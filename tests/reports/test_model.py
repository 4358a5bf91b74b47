"""A model's table of kernels."""

import numpy as np

import tilewright as tw

from networks import model_of
from oracle import floats

TEXT = "g (float[n, 256] x) => (float[] y, float[] z) { y = MatMul(x, w)  z = Neg(x) }"


def test_a_profile_gives_each_products_share_of_the_peak(monkeypatch):
    monkeypatch.setattr("tilewright.reports.model.peak_rate", lambda dtype: 1e9)
    compiled = tw.load_onnx(model_of(TEXT, w=(256, 64))).compile({"x": floats(5, 256)}, dynamic=True)
    report = compiled.profile({"x": floats(40, 256)}, runs=1)
    product, negation = report.to_dict()["kernels"]
    assert product["type"] == "float32"
    assert np.isclose(product["share_of_peak"] * product["seconds"] * 1e9, 2 * 40 * 256 * 64)
    assert negation["share_of_peak"] is None
    assert "of peak" in str(report)
