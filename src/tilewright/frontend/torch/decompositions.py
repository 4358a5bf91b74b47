"""The operators that are compiled through PyTorch's own definitions of them by simpler ones.

Only those are listed whose definitions agree with eager mode in accuracy and in the data that they reject. That rules
out, for example, `linspace` (it keeps the fractions of integer ends) and `binary_cross_entropy` (it takes any number).
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch._decomp.decompositions import upsample_compute_output_size

_VIEWS = "split t transpose unbind unsafe_split unsafe_split_with_sizes"
_COPIES = """
    alias_copy block_diag channel_shuffle diag_embed expand_copy im2col pixel_shuffle pixel_unshuffle reflection_pad1d
    reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d roll rot90
    split_with_sizes_copy squeeze_copy stack t_copy transpose_copy tril triu unsqueeze_copy _chunk_cat
"""
_FILLED = "eye new_empty new_full new_ones new_zeros ones ones_like zero zeros zeros_like"
_ELEMENTWISE = """
    addcdiv addcmul celu clamp_max clamp_min deg2rad frac glu hardshrink hardsigmoid hardswish heaviside isin
    isneginf isposinf lerp log_sigmoid_forward logaddexp logaddexp2 logit masked_fill mish nan_to_num rad2deg rsub sgn
    silu sinc softplus softshrink special_entr special_xlog1py threshold xlogy _prelu_kernel
"""
_REDUCTIONS = """
    addr affine_grid_generator all aminmax baddbmm count_nonzero dot linalg_cross logsumexp mv nansum norm renorm
    vdot _euclidean_dist _fused_rms_norm _safe_softmax _weight_norm_interface
"""
_LOSSES = """
    binary_cross_entropy_with_logits huber_loss mse_loss nll_loss2d_forward nll_loss_forward smooth_l1_loss
    soft_margin_loss
"""
_TRACED_WHOLE = """
    dropout upsample_bicubic2d upsample_bilinear2d upsample_linear1d upsample_nearest1d upsample_nearest2d
    upsample_nearest3d upsample_trilinear3d _upsample_nearest_exact1d _upsample_nearest_exact2d
    _upsample_nearest_exact3d
"""
"""Tracing would replace these unasked, by definitions that pick other pixels or draw other random numbers."""


@cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """Returns PyTorch's own definition of each operator that is compiled through one."""
    names = set(" ".join([_VIEWS, _COPIES, _FILLED, _ELEMENTWISE, _REDUCTIONS, _LOSSES]).split())
    table = torch._decomp.core_aten_decompositions()
    chosen = {op: rule for op, rule in table.items() if op.__name__.partition(".")[0] in names}
    bicubic = torch.ops.aten.upsample_bicubic2d.default
    return chosen | {bicubic: partial(_of_floats, torch._decomp.decomposition_table[bicubic])}


def _of_floats(rule: Callable[..., Any], x: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
    return rule(x, *args, **kwargs) if x.is_floating_point() else NotImplemented


def _with_output_size(operator: Any, x: torch.Tensor, size: Any, *options: Any) -> Any:
    """Defines the overload `vec` of an interpolation. The one that eager mode runs takes no symbolic sizes."""
    *settings, factors = options
    return operator(x, upsample_compute_output_size(x.shape, size, factors), *settings, *factors or ())


@contextmanager
def eager_definitions() -> Iterator[None]:
    """Makes tracing record some operators as eager mode runs them, by hiding their definitions in Python."""
    packets = (getattr(torch.ops.aten, name) for name in _TRACED_WHOLE.split())
    operators = [getattr(packet, overload) for packet in packets for overload in packet.overloads()]
    keys = torch.DispatchKey.Autograd, torch.DispatchKey.CompositeImplicitAutograd
    hidden = {op: {key: op.py_kernels.pop(key) for key in keys if key in op.py_kernels} for op in operators}
    try:
        for op in operators:
            if op._overloadname == "vec":
                op.py_kernels.update(dict.fromkeys(hidden[op], partial(_with_output_size, op.overloadpacket.default)))
            op._dispatch_cache.clear()
        yield
    finally:
        for op, kernels in hidden.items():
            op.py_kernels.update(kernels)
            op._dispatch_cache.clear()
