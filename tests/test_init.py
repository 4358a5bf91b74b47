"""The public names, which are imported on first use."""

import pytest

import tilewright as tw


def test_each_public_name_is_found():
    assert all(getattr(tw, name) for name in tw.__all__)
    assert set(tw.__all__) <= set(dir(tw))
    with pytest.raises(AttributeError, match="no attribute 'jjit'"):
        tw.jjit  # noqa: B018
