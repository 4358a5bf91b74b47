"""Front ends: Python loops, NumPy's array code, C, ONNX and PyTorch into programs and graphs."""
