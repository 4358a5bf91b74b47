"""Calls NVIDIA's libraries, and checks the status of each call."""

from importlib import import_module
from typing import Any

from tilewright.errors import Error

_SIMULATE = "With simulate=True, the generated code runs on the host instead."
_ADVICE = {
    "driver": f"It needs an NVIDIA GPU and its driver. {_SIMULATE}",
    "nvrtc": 'Install it with the extra "cuda" of tilewright.',
}


class CudaError(Error):
    """Reports that a call has failed. After a fault in a kernel, all later calls of the process fail too."""


class Bindings:
    """Wraps one of the modules of `cuda.bindings`. Its types and constants are in `names`."""

    def __init__(self, module: str) -> None:
        self._module = module

    @property
    def names(self) -> Any:
        """Returns the module itself, which is imported on first use."""
        try:
            return import_module(f"cuda.bindings.{self._module}")
        except ImportError:
            raise Error(f'the target "cuda" needs cuda-bindings. {_ADVICE["nvrtc"]} {_SIMULATE}') from None

    def __call__(self, function: str, *args: Any) -> Any:
        """Returns what the function gives besides its status."""
        try:
            status, *results = getattr(self.names, function)(*args)
        except RuntimeError as error:
            cause = str(error).partition("\n")[0]
            raise Error(f"cannot load CUDA's {self._module} ({cause}). {_ADVICE[self._module]}") from None
        if int(status):
            advice = _ADVICE["driver"] if function == "cuInit" else ""
            raise CudaError(f"{function} has failed with {status.name}. {advice}")
        return results[0] if results else None


driver, nvrtc = Bindings("driver"), Bindings("nvrtc")
