"""Turns ONNX models into graphs. This package needs the extra "onnx"."""
