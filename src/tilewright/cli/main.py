"""The `tilewright` command."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import Annotated

import typer

from tilewright.api.opt import optimize_file
from tilewright.api.report import byte_count
from tilewright.auto.options import FUSIONS, SHAPES, Options, Tiles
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
def opt(
    source: Annotated[Path, typer.Argument(help="A C file with regions between #pragma scop and #pragma endscop.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The C file to write.")],
    include: Annotated[list[str] | None, typer.Option("-I", help="A folder to search for headers.")] = None,
    define: Annotated[list[str] | None, typer.Option("-D", help="A macro, as NAME or NAME=VALUE.")] = None,
    size: Annotated[list[str] | None, typer.Option(help="A variable's typical value, as NAME=VALUE.")] = None,
    fusion: Annotated[str, typer.Option(help=f"One of {', '.join(FUSIONS)}.")] = "auto",
    tiles: Annotated[str, typer.Option(help=f"One of {', '.join(SHAPES)}.")] = "auto",
    strict: Annotated[bool, typer.Option("--strict", help="Keep the order of floating-point operations.")] = False,
    verbose: Annotated[bool, typer.Option("-v", "--verbose", help="Print the decisions.")] = False,
) -> None:
    """Optimize the marked loop nests of a C file."""
    with _reporting():
        flags = [*(f"-I{folder}" for folder in include or ()), *(f"-D{macro}" for macro in define or ())]
        notes = optimize_file(source, output, flags, _hints(size or ()), Options(fusion, Tiles(tiles)), strict)
        if verbose:
            typer.echo("\n".join(notes))


def _hints(settings: Iterable[str]) -> dict[str, int]:
    hints = {}
    for setting in settings:
        name, _, value = setting.partition("=")
        if not value.isdecimal():
            raise Error(f"--size takes NAME=VALUE with a whole number, but got {setting!r}")
        hints[name] = int(value)
    return hints


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Remove the compiled kernels.")] = False) -> None:
    """Show where compiled kernels are kept, and how much room they take."""
    with _reporting():
        if clear:
            kernel_cache.clear()
        sizes = kernel_cache.entry_sizes()
        typer.echo(f"{kernel_cache.folder()}: {len(sizes)} kernels, {byte_count(sum(sizes))}")
