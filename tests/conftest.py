import pytest


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    """Gives each test an empty cache, away from the user's."""
    folder = tmp_path / "home"
    monkeypatch.setenv("TILEWRIGHT_HOME", str(folder))
    return folder
