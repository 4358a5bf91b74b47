import numpy as np
import pytest

import oracle


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Gives each test an empty cache, away from the user's."""
    folder = tmp_path / "home"
    monkeypatch.setenv("TILEWRIGHT_HOME", str(folder))
    return folder


@pytest.fixture(autouse=True)
def same_numbers():
    """A test gets the same random arrays whichever tests ran before it."""
    oracle.generator.bit_generator.state = np.random.default_rng(0).bit_generator.state
