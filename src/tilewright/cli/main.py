"""Declares the `tilewright` command and its options."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from statistics import median
from timeit import repeat
from typing import Annotated, Any

import typer

from tilewright.api import tuning
from tilewright.api.kernel import Kernel
from tilewright.api.models import CompiledModel, load_onnx
from tilewright.auto.options import FUSIONS, SHAPES, Options, Tiles
from tilewright.cli.calls import check_frozen, compile_call, load, read_call
from tilewright.cli.demo import run_demo
from tilewright.cli.explain import explain_function, explain_model
from tilewright.cli.models import read_feeds, save_outputs
from tilewright.driver.opt import optimize_file
from tilewright.errors import Error
from tilewright.ir.float_mode import FloatMode
from tilewright.records import database
from tilewright.reports.kernel import byte_count
from tilewright.runtime import cache as kernel_cache
from tilewright.targets.cpu import CPUS

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


_Inputs = Annotated[
    list[str] | None,
    typer.Option("-i", "--input", help="NAME=FILE.npy, NAME=1x3x224x224 or SYMBOL=8. Other inputs are made up."),
]
_Target = Annotated[str, typer.Option(help="cpu, cuda, davinci or tpu.")]
_Simulate = Annotated[bool, typer.Option("--simulate", help="Run a device's code on the host.")]


@contextmanager
def _reporting() -> Iterator[None]:
    """Turns a refusal into a message and an exit status, without a traceback."""
    try:
        yield
    except Error as error:
        typer.echo(f"tilewright: {error}", err=True)
        raise typer.Exit(1) from None


def _refuse_precision(precision: str) -> None:
    if precision != "float32":
        raise Error("--precision is for a model. A function's products have the types of its arrays.")


def _print_version(wanted: bool) -> None:
    if wanted:
        typer.echo(f"tilewright {version('tilewright')}")
        raise typer.Exit


Strict = Annotated[bool, typer.Option("--strict", help="Keep the order and the rounding of floating-point operations.")]
FastMath = Annotated[bool, typer.Option("--fastmath", help="Fuse products anywhere, and rewrite more of a model.")]
_Precision = Annotated[str, typer.Option(help="Of the factors in a float32 model's products: float32 or bfloat16.")]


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
    strict: Strict = False,
    fastmath: FastMath = False,
    verbose: Annotated[bool, typer.Option("-v", "--verbose", help="Print the decisions.")] = False,
) -> None:
    """Optimize the marked loop nests of a C file."""
    with _reporting():
        flags = [*(f"-I{folder}" for folder in include or ()), *(f"-D{macro}" for macro in define or ())]
        options = Options(fusion, Tiles(tiles))
        mode = FloatMode(strict, fastmath)
        notes = optimize_file(source, output, flags, _hints(size or ()), options, mode)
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
def tune(
    file: Annotated[Path, typer.Argument(help="A Python file that defines the functions, or an ONNX model.")],
    calls: Annotated[
        list[str] | None, typer.Argument(help="Such as 'scale(float32[9, 4], 2.5)'. Several share the budget.")
    ] = None,
    inputs: _Inputs = None,
    seconds: Annotated[float | None, typer.Option(help="The time to spend; by default a minute.")] = None,
    trials: Annotated[int | None, typer.Option(help="The number of candidates to measure.")] = None,
    seed: Annotated[int | None, typer.Option(help="For the search's random choices.")] = None,
    freeze: Annotated[list[str] | None, typer.Option(help="A parameter that the program will freeze.")] = None,
    cluster: Annotated[str | None, typer.Option(help="The address of a Dask scheduler.")] = None,
    plot: Annotated[Path | None, typer.Option(help="A picture to save, of the speed over the trials.")] = None,
    sketches: Annotated[bool, typer.Option("--sketches", help="List the sketches instead of tuning.")] = False,
    strict: Strict = False,
    fastmath: FastMath = False,
    precision: _Precision = "float32",
) -> None:
    """Search for faster schedules, which later calls of the functions then use."""
    with _reporting():
        options: Any = {"seconds": seconds, "trials": trials, "seed": seed, "cluster": cluster, "plot": plot}
        if file.suffix == ".onnx":
            model = load_onnx(file, strict=strict, fastmath=fastmath, precision=precision)
            tuning.tune(model, read_feeds(model, inputs or ()), progress=True, **options)
            return
        _refuse_precision(precision)
        if strict or fastmath:
            raise Error("--strict and --fastmath are for a model. Give a function these options in its tw.jit.")
        if not calls:
            raise Error("name a call to tune, such as 'scale(float32[9, 4], 2.5)'")
        scope = load(file)
        parts = [read_call(text, scope, freeze or ()) for text in calls]
        check_frozen(freeze or (), [function for function, *_ in parts])
        if sketches:
            typer.echo("\n".join(str(each) for function, args, _ in parts for each in tuning.sketches(function, *args)))
        else:
            tuning.tune_all(parts, progress=True, **options)


@app.command()
def run(
    file: Annotated[Path, typer.Argument(help="An ONNX model.")],
    inputs: _Inputs = None,
    output: Annotated[Path | None, typer.Option("-o", "--output", help="An .npz file for the outputs.")] = None,
    target: _Target = "cpu",
    simulate: _Simulate = False,
    strict: Strict = False,
    fastmath: FastMath = False,
    precision: _Precision = "float32",
) -> None:
    """Compile a model, run it, and time it."""
    with _reporting():
        model = load_onnx(file, target=target, simulate=simulate, strict=strict, fastmath=fastmath, precision=precision)
        compiled = model.compile(feeds := read_feeds(model, inputs or ()))
        results = compiled(feeds)
        for declared, array in zip(model.outputs, results, strict=True):
            typer.echo(f"{declared.name}: {array.dtype}{list(array.shape)}")
        if output:
            save_outputs(output, model, results)
        if not simulate:
            typer.echo(f"{median(repeat(lambda: compiled(feeds), number=1, repeat=9)) * 1e3:.3f} ms a run")


@app.command()
def explain(
    file: Annotated[Path, typer.Argument(help="A Python file that defines the function, or an ONNX model.")],
    call: Annotated[str | None, typer.Argument(help="Such as 'scale(float32[9, 4], 2.5)'.")] = None,
    inputs: _Inputs = None,
    kernel: Annotated[str | None, typer.Option(help="A node of the model, whose kernel to explain.")] = None,
    freeze: Annotated[list[str] | None, typer.Option(help="A parameter that the program will freeze.")] = None,
    html: Annotated[Path | None, typer.Option(help="A page to write, with a roofline and the tiles.")] = None,
    brief: Annotated[bool, typer.Option("--brief", help="Print only the main facts and the decisions.")] = False,
    target: _Target = "cpu",
    simulate: _Simulate = False,
    hopper: Annotated[bool, typer.Option("--hopper", help="Compile for a simulated H100.")] = False,
    strict: Strict = False,
    fastmath: FastMath = False,
    precision: _Precision = "float32",
) -> None:
    """Show how a function is compiled and why, or a model's kernels with their times."""
    with _reporting():
        options = {"target": target, "simulate": simulate, "strict": strict, "fastmath": fastmath}
        if hopper:
            options |= {"target": "cuda", "simulate": "sm_90"}
        if file.suffix == ".onnx":
            typer.echo(explain_model(file, inputs or (), kernel, html, brief, precision=precision, **options))
        else:
            _refuse_precision(precision)
            typer.echo(explain_function(file, call, freeze or (), html, brief, **options))


@app.command()
def export(
    file: Annotated[Path, typer.Argument(help="A Python file that defines the function, or an ONNX model.")],
    output: Annotated[Path, typer.Option("-o", "--output", help="The folder to write to.")],
    call: Annotated[str | None, typer.Argument(help="Such as 'scale(float32[9, 4], 2.5)'.")] = None,
    inputs: _Inputs = None,
    freeze: Annotated[list[str] | None, typer.Option(help="A parameter to build in, given as a .npy file.")] = None,
    cpu: Annotated[str | None, typer.Option(help=f"By default this one, or else: {', '.join(CPUS)}.")] = None,
    name: Annotated[str | None, typer.Option(help="Of the C function, if not the kernel's or the model's.")] = None,
    dynamic: Annotated[bool, typer.Option("--dynamic", help="Leave a model's dynamic dimensions open.")] = False,
    strict: Strict = False,
    fastmath: FastMath = False,
    precision: _Precision = "float32",
) -> None:
    """Write a kernel or a model as C that runs without Python."""
    with _reporting():
        options: dict[str, Any] = {"strict": strict, "fastmath": fastmath}
        if file.suffix == ".onnx":
            model = load_onnx(file, precision=precision, **options)
            compiled: CompiledModel | Kernel = model.compile(read_feeds(model, inputs or ()), dynamic=dynamic)
        else:
            _refuse_precision(precision)
            compiled = compile_call(file, call, freeze or (), needs_weights=True, **options)[0]
        typer.echo("\n".join(map(str, compiled.export(output, cpu=cpu, name=name))))


@app.command()
def records(
    export: Annotated[Path | None, typer.Option(help="A JSON Lines file to write them all to.")] = None,
    source: Annotated[Path | None, typer.Option("--import", help="An exported file to add.")] = None,
) -> None:
    """Show, export or import the tuning records."""
    with _reporting():
        if source:
            typer.echo(f"imported {database.import_records(source)} new records")
        if export:
            typer.echo(f"exported {database.export_records(export)} records")
        programs: dict[tuple[str, ...], list[float]] = {}
        for record in database.everything():
            programs.setdefault((record.name, record.program[:8], record.hardware), []).append(record.confirmed or 1)
        typer.echo(f"{database.path()}: {len(programs)} programs")
        for (name, key, hardware), speedups in programs.items():
            typer.echo(
                f"{name} ({key}): {len(speedups)} trials, {max(1, *speedups):.2f} times the default on {hardware}"
            )


@app.command()
def cache(clear: Annotated[bool, typer.Option("--clear", help="Remove them. Tuning records stay.")] = False) -> None:
    """Show where compiled kernels and weights are kept, and how much room they take."""
    with _reporting():
        if clear:
            kernel_cache.clear()
        sizes = kernel_cache.entry_sizes()
        weights = sum(kernel_cache.entry_sizes(kernel_cache.WEIGHTS_SUFFIX))
        used = f"{byte_count(sum(sizes) + weights)} of at most {byte_count(kernel_cache.limit())}"
        typer.echo(f"{kernel_cache.folder()}: {len(sizes)} kernels, {used}, with {byte_count(weights)} of weights")
