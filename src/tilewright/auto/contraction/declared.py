"""Offers the user's own intrinsics to the driver of contractions, on a CPU or a GPU."""

from collections.abc import Sequence

from tilewright.analysis.matching import FlatNest
from tilewright.auto.contraction.hooks import Tensorizer
from tilewright.auto.contraction.mappings import LoopMapping, family_of
from tilewright.targets.intrinsics.families import Family


class DeclaredTensorizer(Tensorizer):
    """Takes every mapping onto the user's intrinsics. A target adds the plans."""

    where = "on a declared intrinsic"
    takes_any_blocks = True
    factors_sums = True

    def families(self, nest: FlatNest) -> Sequence[Family]:
        return [family_of(intrinsic) for intrinsic in self.planner.target.intrinsics]

    def accepts(self, mapping: LoopMapping) -> bool:
        return True
