"""The `tilewright` command."""

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.metadata import version
from typing import Annotated

import typer

from tilewright.api.report import byte_count
from tilewright.cli.demo import run_demo
from tilewright.errors import Error
from tilewright.runtime import cache as kernel_cache

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@contextmanager
def _reporting() -> Iterator[None]:
    """A refusal is a message and a status, not a traceback."""
    try:
        yield
    except Error as error:
        typer.echo(f"tilewright: {error}", err=True)
        raise typer.Exit(1) from None


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tilewright {version('tilewright')}")
        raise typer.Exit


@app.callback()
def main(
    _: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Tilewright compiles plain loops to native code that runs at library speed."""


@app.command()
def demo() -> None:
    """Compile a few plain-loop kernels, check them, and time them beside NumPy."""
    with _reporting():
        run_demo()


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Remove the compiled kernels.")] = False) -> None:
    """Show where compiled kernels are kept, and how much room they take."""
    with _reporting():
        if clear:
            kernel_cache.clear()
        sizes = kernel_cache.entry_sizes()
        typer.echo(f"{kernel_cache.folder()}: {len(sizes)} kernels, {byte_count(sum(sizes))}")
