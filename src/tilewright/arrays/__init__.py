"""The array operators that NumPy, ONNX and PyTorch share, each written once for shapes that may be symbolic."""
