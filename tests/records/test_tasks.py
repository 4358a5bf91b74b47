"""Stored records are found by keys that no change to the compiler may alter."""

from dataclasses import replace

import pytest

import tilewright as tw
from tilewright.records.tasks import hardware


@pytest.mark.parametrize(
    "name, stored",
    [
        ("davinci", "Ascend 910; 0d29e40a"),
        ("davinci-910b", "Ascend 910B; ad53674d"),
        ("tpu-v2", "TPU v2; 7865b0b0"),
        ("tpu-v3", "TPU v3; 39b6d872"),
    ],
)
def test_a_built_in_accelerator_has_its_key_of_version_1(name, stored):
    assert hardware(tw.chip(name)) == stored
    assert hardware(replace(tw.chip(name), flag_ids=5)) != stored
