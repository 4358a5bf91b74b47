"""Checks what a user says about the hardware that a kernel is for, and turns it into a target."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Literal

from tilewright.errors import Error
from tilewright.ir.intrinsic import Intrinsic
from tilewright.runtime.cuda.device import present_gpu
from tilewright.targets.accelerator import Accelerator
from tilewright.targets.base import Target
from tilewright.targets.chips import CHIPS, chip
from tilewright.targets.gpu import SIMULATED, SIMULATED_HOPPER
from tilewright.targets.host import host_features, host_target

TARGETS = ("cpu", "cuda", *CHIPS)
Simulate = bool | Literal["sm_90"]


@dataclass(frozen=True)
class Machine:
    """Holds the options of `tw.jit` that choose the hardware."""

    target: str | Accelerator = "cpu"
    simulate: Simulate = False
    """Whether a device's code runs on the host, and an instruction that the host lacks through its meaning.
    With "sm_90" the simulated GPU is an H100."""
    intrinsics: tuple[Intrinsic, ...] = ()
    tf32: bool = False

    def __post_init__(self) -> None:
        given = self.intrinsics
        if not isinstance(self.target, Accelerator) and self.target not in TARGETS:
            raise Error(
                f"the target {self.target!r} is not supported; use {', '.join(map(repr, TARGETS))} or a tw.Target"
            )
        for option, value in ("simulate", self.simulate), ("tf32", self.tf32):
            if not isinstance(value, bool) and not (self.is_gpu and (option, value) == ("simulate", "sm_90")):
                raise Error(f"{option} must be True or False, but it is {value!r}")
        if not isinstance(given, list | tuple) or not all(isinstance(each, Intrinsic) for each in given):
            raise Error(f"intrinsics must be a list of what tw.intrinsic returns, but it is {given}")
        object.__setattr__(self, "intrinsics", tuple(dict.fromkeys(given)))
        if len({each.name for each in given}) < len(self.intrinsics):
            raise Error("two of the intrinsics have the same name, which is that of their meaning")
        if wrong := [each for each in given if each.is_cuda != self.is_gpu or self.is_accelerator]:
            if wrong[0].is_cuda:
                problem = "is for a GPU, so this target cannot use it. Pass target='cuda'."
            elif self.is_gpu:
                problem = "is for a CPU, so this target cannot use it. Give tw.intrinsic CUDA code as cuda=..."
            else:
                problem = "is for a CPU, so this target cannot use it. An accelerator's belong to its tw.MatrixUnit."
            raise Error(f"the code of the intrinsic {wrong[0].name} {problem}")
        if self.tf32 and not self.is_gpu:
            raise Error("tf32=True is for the target 'cuda'")

    @property
    def is_cpu(self) -> bool:
        """Says whether the code is for the host's processor."""
        return self.target == "cpu"

    @property
    def is_gpu(self) -> bool:
        """Says whether the code is CUDA."""
        return self.target == "cuda"

    @property
    def is_accelerator(self) -> bool:
        """Says whether the code is for a chip that a `tw.Target` describes."""
        return not self.is_cpu and not self.is_gpu

    def as_arguments(self) -> str:
        """Returns the keywords of `tw.build` that choose this machine, each after a comma."""
        text = ""
        if not self.is_cpu:
            text += f', target="{self.target}"' if isinstance(self.target, str) else ", target=target"
        if self.simulate:
            text += f", simulate={self.simulate!r}"
        return text

    def resolve(self, intrinsics: Iterable[Intrinsic]) -> Target:
        """Returns the target that runs the code, with those features that it has of the ones that intrinsics need."""
        needed = [feature for each in intrinsics for feature in each.features]
        if self.is_accelerator:
            described = self.target if isinstance(self.target, Accelerator) else chip(self.target)
            if not self.simulate:
                from tilewright.runtime.pallas import require_device  # noqa: PLC0415 (it loads the compiler)

                require_device(described)
            return replace(described, simulated=bool(self.simulate))
        if self.is_gpu:
            gpu = SIMULATED_HOPPER if self.simulate == "sm_90" else SIMULATED if self.simulate else present_gpu()
            return replace(gpu, features=(*gpu.features, "tf32")) if self.tf32 or "tf32" in needed else gpu
        target = host_target()
        present = [feature for feature in needed if feature in host_features()]
        return replace(target, features=tuple(dict.fromkeys((*target.features, *present))))


HOST = Machine()
