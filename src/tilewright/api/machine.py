"""What a user says about the hardware that a kernel is for."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from tilewright.errors import Error
from tilewright.ir.intrinsic import Intrinsic
from tilewright.targets.host import host_features, host_target
from tilewright.targets.target import Target


@dataclass(frozen=True)
class Machine:
    target: str = "cpu"
    simulate: bool = False
    """Whether an instruction that the host lacks runs through its meaning."""
    intrinsics: tuple[Intrinsic, ...] = ()

    def __post_init__(self) -> None:
        given = self.intrinsics
        if self.target != "cpu":
            raise Error(f"the target {self.target!r} is not supported; the only one is 'cpu'")
        if not isinstance(self.simulate, bool):
            raise Error(f"simulate must be True or False, but it is {self.simulate!r}")
        if not isinstance(given, list | tuple) or not all(isinstance(each, Intrinsic) for each in given):
            raise Error(f"intrinsics must be a list of what tw.intrinsic returns, but it is {given}")
        object.__setattr__(self, "intrinsics", tuple(dict.fromkeys(given)))
        if len({each.name for each in given}) < len(self.intrinsics):
            raise Error("two of the intrinsics have the same name, which is that of their meaning")

    def host(self, intrinsics: Iterable[Intrinsic]) -> Target:
        """With those features that it has of the ones that some intrinsics need."""
        target = host_target()
        needed = (feature for each in intrinsics for feature in each.features if feature in host_features())
        return replace(target, features=tuple(dict.fromkeys((*target.features, *needed))))


HOST = Machine()
