"""Whole models: tensors that are defined by formulas, fused into kernels, with layouts and a plan for memory."""
