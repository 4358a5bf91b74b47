"""`python -m tilewright`."""

from tilewright.cli.main import app

app(prog_name="tilewright")
