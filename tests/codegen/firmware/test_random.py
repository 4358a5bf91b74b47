"""Firmware for random programs, machines and templates. As a script, it takes a first seed and a count."""

import copy
import random
import sys
import tempfile
from dataclasses import replace
from pathlib import Path

import pytest

import tilewright as tw

from firmware import built, with_templates
from generators import ProgramWriter
from machines import small_machine
from oracle import assert_same, define, reference


def check_firmware(seed, folder):
    writer, draw = ProgramWriter(seed, opaque=seed % 4 == 0), random.Random(seed)
    source, args = writer.source(), writer.arguments()
    chip = small_machine(draw, writer.dtype)
    main, *others = chip.memories
    tiled = (replace(own, rows=draw.choice([1, 2, 4]), row_bytes=draw.choice([1, 32, 64])) for own in others)
    chip = with_templates(replace(chip, memories=[main, *(tiled if others[0].capacity > 1024 else others)]), draw)
    function, got = define(source), copy.deepcopy(args)
    try:
        kernel = tw.jit(function, target=chip, simulate=True).compile(*args)
        assert built(kernel, chip, folder)(*got) == 0
        assert_same(tuple(got), reference(function, *args)[0])
    except Exception as error:
        error.add_note(f"seed {seed}\n{source}")
        raise


@pytest.mark.parametrize("seed", range(10))
def test_results_on_random_machines(seed, tmp_path):
    check_firmware(seed, tmp_path)


if __name__ == "__main__":
    first, count = map(int, sys.argv[1:])
    for seed in range(first, first + count):
        with tempfile.TemporaryDirectory() as folder:
            check_firmware(seed, Path(folder))
