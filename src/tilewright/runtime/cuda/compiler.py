"""From CUDA text to machine code, with NVRTC. That needs no GPU and no driver."""

from typing import NamedTuple

from tilewright.runtime.cuda.bindings import CudaError, nvrtc


class Cubin(NamedTuple):
    image: bytes
    log: str
    """It gives each kernel's registers and spills."""


def nvrtc_version() -> tuple[int, int]:
    nvrtc("nvrtcVersion")
    return tuple(nvrtc.names.nvrtcVersion()[1:])


def compile_cubin(source: str, architecture: str, fastmath: bool) -> Cubin:
    """By default NVRTC keeps subnormal numbers, and rounds quotients and roots correctly."""
    options = [f"--gpu-architecture={architecture}", f"--fmad={str(fastmath).lower()}", "--ptxas-options=-v", "-w"]
    program = nvrtc("nvrtcCreateProgram", source.encode(), b"kernels.cu", 0, [], [])

    def fetched(what: str) -> bytes:
        content = bytearray(nvrtc(f"nvrtcGet{what}Size", program))
        nvrtc(f"nvrtcGet{what}", program, content)
        return bytes(content)

    def log() -> str:
        return fetched("ProgramLog").rstrip(b"\0").decode(errors="replace")

    try:
        nvrtc("nvrtcCompileProgram", program, len(options), [option.encode() for option in options])
        return Cubin(fetched("CUBIN"), log())
    except CudaError as error:
        raise CudaError(f"{error}\n{log()}") from None
    finally:
        nvrtc("nvrtcDestroyProgram", program)
