"""Reads a model's inputs as they are written on the command line, and saves its outputs."""

from collections.abc import Iterable
from pathlib import Path
from zipfile import ZipFile

import numpy as np

from tilewright.api.models import Model
from tilewright.errors import Error
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import is_float


def read_feeds(model: Model, settings: Iterable[str]) -> dict[str, Array]:
    """Returns feeds from settings such as `x=file.npy`, `x=1x3x224x224` or `batch=8`. Others are made up."""
    given = {name: value for name, _, value in (setting.rpartition("=") for setting in settings)}
    symbols = {n for declared in model.inputs for n in declared.shape or () if isinstance(n, str)}
    if unknown := sorted(given.keys() - symbols - {declared.name for declared in model.inputs}):
        known = ", ".join([*(declared.name for declared in model.inputs), *sorted(symbols)])
        raise Error(f"--input takes NAME=VALUE, where NAME is one of {known}, but got the name {unknown[0]!r}")
    generator = np.random.default_rng(0)
    feeds = {}
    for declared in model.inputs:
        name = declared.name
        dtype = declared.dtype or np.dtype(np.float32)
        if given.get(name, "").endswith(".npy"):
            try:
                feeds[name] = np.load(given[name])
            except (OSError, ValueError, EOFError) as error:
                raise Error(f"cannot read {given[name]}: {error}") from None
            continue
        declared_extents = [None] if declared.shape is None else [given.get(str(n), n) for n in declared.shape]
        extents = given[name].split("x") if name in given else declared_extents
        if not all(str(extent).isdecimal() for extent in extents):
            shape = "x".join(str("?" if n is None else n) for n in extents)
            raise Error(f"the shape of {name} is {shape}. Give it with --input {name}=SHAPE or =FILE.npy, as in 1x128.")
        sizes = [int(str(extent)) for extent in extents]
        feeds[name] = (generator.standard_normal(sizes) if is_float(dtype) else np.ones(sizes)).astype(dtype)
    return feeds


def save_outputs(file: Path, model: Model, arrays: Iterable[Array]) -> None:
    """Writes the outputs of a run as an .npz file."""
    try:
        with ZipFile(file, "w") as archive:
            for declared, array in zip(model.outputs, arrays, strict=True):
                with archive.open(f"{declared.name}.npy", "w", force_zip64=True) as entry:
                    np.save(entry, array)
    except OSError as error:
        raise Error(f"cannot write {file}: {error.strerror}") from None
