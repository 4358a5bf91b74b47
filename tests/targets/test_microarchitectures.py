"""Processors are identified by their model numbers, and described by data alone."""

import pytest

from tilewright.targets.cpu import AVX2, AVX512, CPUS
from tilewright.targets.microarchitectures import MICROARCHITECTURES, identify


def x86(vendor, family, model, flags):
    return {"vendor_id": vendor, "cpu family": str(family), "model": str(model), "flags": flags}


PROCESSORS = [
    (x86("AuthenticAMD", 23, 1, "avx2"), "zen1"),
    (x86("AuthenticAMD", 23, 49, "avx2"), "zen2"),
    (x86("AuthenticAMD", 25, 1, "avx2"), "zen3"),
    (x86("AuthenticAMD", 25, 17, "avx2 avx512f"), "zen4"),
    (x86("AuthenticAMD", 26, 2, "avx2 avx512f"), "zen5"),
    (x86("GenuineIntel", 6, 79, "avx2"), "haswell"),
    (x86("GenuineIntel", 6, 85, "avx2 avx512f"), "skylake-server"),
    (x86("GenuineIntel", 6, 158, "avx2"), "skylake"),
    (x86("GenuineIntel", 6, 140, "avx2 avx512f"), "icelake"),
    (x86("GenuineIntel", 6, 106, "avx2 avx512f"), "icelake-server"),
    (x86("GenuineIntel", 6, 143, "avx2 avx512f"), "sapphirerapids"),
    (x86("GenuineIntel", 6, 183, "avx2"), "alderlake"),
    (x86("GenuineIntel", 6, 26, "sse4_2"), "generic"),
    ({"CPU implementer": "0x41", "CPU part": "0xd03"}, "cortex-a53"),
    ({"CPU implementer": "0x41", "CPU part": "0xd08"}, "cortex-a72"),
    ({"CPU implementer": "0x41", "CPU part": "0xd40"}, "neoverse-v1"),
    ({"CPU implementer": "0x41", "CPU part": "0xd0c"}, "neoverse-n1"),
    ({"CPU implementer": "0x61", "CPU part": "0x022"}, "apple-m1"),
    ({"CPU implementer": "0x41", "CPU part": "unknown"}, "generic"),
    ({}, "generic"),
]


@pytest.mark.parametrize("facts, expected", PROCESSORS)
def test_a_processor_is_identified(facts, expected):
    assert identify(facts) == expected


def test_each_design_has_a_processor():
    assert {design for _, design in PROCESSORS} == set(MICROARCHITECTURES)


def test_vectors_that_are_wider_than_the_ports_take_turns():
    assert AVX512.built_as("zen4").core.arithmetic_ports == AVX2.built_as("zen4").core.arithmetic_ports / 2
    assert AVX512.built_as("zen5").core == AVX2.built_as("zen5").core


@pytest.mark.parametrize("name", dict.fromkeys([*CPUS, *MICROARCHITECTURES]))
def test_further_levels_are_larger_and_slower(name):
    levels = (CPUS.get(name) or MICROARCHITECTURES[name]).levels
    assert sorted(levels, key=lambda level: level.capacity) == list(levels)
    assert sorted(levels, key=lambda level: -level.bytes_per_cycle) == list(levels)
