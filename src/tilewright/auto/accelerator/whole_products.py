"""Gives a product and its epilogue to an instruction that does both, such as one that requantizes its sums."""

from functools import partial

from tilewright.auto.accelerator.contractions import MatrixUnits
from tilewright.auto.accelerator.fitting import place_to_fit
from tilewright.auto.accelerator.measures import Allowance, accelerator_of
from tilewright.auto.context import Declined, Planner
from tilewright.auto.contraction.driver import find_mappings, open_blocks, tensorize
from tilewright.auto.contraction.meanings import mapped_part


def place_whole_products(planner: Planner) -> None:
    """Tries each outermost product on the instructions with an epilogue, before other rules take its consumers."""
    if not any(mapped_part(intrinsic).has_epilogue for intrinsic in accelerator_of(planner).intrinsics):
        return

    def place(block: str, loops: list[str], allowance: Allowance) -> None:
        if not tensorize(planner, block, loops, [MatrixUnits(planner, allowance, with_epilogue=True)]):
            raise Declined(planner.progress.notes[-1])

    for block, loops in open_blocks(planner):
        if any(find_mappings(planner, block, loops, MatrixUnits(planner, Allowance(1, 1), with_epilogue=True))):
            others = set(planner.schedule.blocks()) - {block}
            if refusal := place_to_fit(planner, partial(place, block, loops), others):
                planner.note(f"{block} and its epilogue are not one instruction. {str(refusal).splitlines()[0]}")
