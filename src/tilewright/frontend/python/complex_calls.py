"""Lists the functions of NumPy that may be given complex numbers.

Most handlers only move, add and multiply elements, and so work for any type. But one that was written for real numbers
could lack a conjugate, and give a wrong result. So a function takes complex numbers only once it is listed here.
"""

from collections.abc import Sequence

import numpy as np

from tilewright.frontend.python.source import Refusal
from tilewright.frontend.python.values import Method, Value, has_complex

_NAMES = {
    "elementwise": """add subtract multiply divide power negative positive square reciprocal absolute sign rint round
        around sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh
        arctanh equal not_equal less less_equal greater greater_equal isnan isinf isfinite logical_and logical_or
        logical_xor logical_not where""",
    "types": """real imag conj conjugate angle iscomplex isreal iscomplexobj isrealobj complex64 complex128 bool astype
        view item shape ndim size result_type isscalar ndenumerate nditer""",
    "views": """transpose swapaxes moveaxis reshape ravel squeeze expand_dims atleast_1d atleast_2d split flip flipud
        fliplr rot90 diagonal broadcast_to sliding_window_view""",
    "copies": """copy flatten concatenate append stack hstack vstack column_stack pad roll tile repeat triu tril diag
        take take_along_axis array asarray ascontiguousarray meshgrid linspace full empty_like zeros_like ones_like
        full_like fill fill_diagonal copyto""",
    "selections": "nonzero flatnonzero argwhere compress extract delete trim_zeros",
    "reductions": "sum prod mean var std norm any all count_nonzero cumsum cumprod diff reduce accumulate",
    "products": "matmul dot vdot inner outer tensordot trace einsum cross convolve",
    "calls": """solve inv cholesky det slogdet eigvalsh eigh eigvals eig svdvals svd qr lstsq pinv matrix_rank cond
        matrix_power multi_dot fft ifft irfft hfft fft2 ifft2 irfft2 fftn ifftn irfftn fftshift ifftshift sort argsort
        partition argpartition lexsort""",
}
_TAKE_COMPLEX = frozenset(name for names in _NAMES.values() for name in names.split())


def check_complex_call(function: Value, arguments: Sequence[Value]) -> None:
    """Refuses to pass complex numbers to a method or a function of NumPy that is not known to be right for them."""
    if isinstance(function, type) and issubclass(function, tuple):
        return
    if isinstance(function, Method):
        name, arguments = function.name, (function.owner, *arguments)
    elif isinstance(function, np.ufunc) or (getattr(function, "__module__", None) or "").partition(".")[0] == "numpy":
        name = function.__name__
    else:
        return
    if name not in _TAKE_COMPLEX and has_complex(tuple(arguments)):
        raise Refusal(f"{name} is not supported for complex numbers", "Apply it to .real and .imag, or to abs(...).")
