"""Describes a model that has been read, in a form that the cache keeps. Importing this module does not load `onnx`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from tilewright.errors import Error, require
from tilewright.ir.arguments import Array
from tilewright.ir.dtypes import DType, is_supported
from tilewright.runtime.digests import file_digest


@dataclass(frozen=True)
class DeclaredTensor:
    """Describes an input or an output. An extent is a number, a symbol's name, or None if it may be anything."""

    name: str
    dtype: DType | None
    shape: tuple[int | str | None, ...] | None

    @property
    def is_small(self) -> bool:
        """Says whether its type is an 8-bit float or has fewer bits. Kernels then get each element's code as uint8."""
        return self.dtype is not None and not is_supported(self.dtype)


@dataclass(frozen=True)
class ExternalData:
    """Says where beside a model's file a tensor was read, and what was there."""

    location: str
    offset: int
    length: int | None
    """It is None if the tensor runs to the end of the file."""
    digest: str

    def is_unchanged(self, file: Path) -> bool:
        """Says whether the same bytes lie beside a model's file now."""
        try:
            return file_digest(external_file(file, self.location, ""), self.offset, self.length) == self.digest
        except (Error, OSError, RuntimeError):
            return False


@dataclass(frozen=True)
class OnnxModel:
    """Holds a model that has been read and checked, with its weights as arrays."""

    name: str
    structure: bytes
    """The serialized model without its weights."""
    weights: Mapping[str, Array]
    inputs: tuple[DeclaredTensor, ...]
    """The inputs, of which one that is also among the weights need not be given."""
    outputs: tuple[DeclaredTensor, ...]
    digest: str
    """Identifies the structure and the weights, however they were stored."""
    external: Sequence[ExternalData]


def external_file(file: Path, location: str, subject: str) -> Path:
    """Returns the file at a location beside the model's `file`. An error starts with the `subject`.

    A model must not get at other files of the user's. So a symbolic link may lead only to the model's folder, to where
    the model itself really is, or into the `blobs` of a model hub's cache.
    """
    relative = Path(os.path.normpath(location))
    require(not relative.anchor and ".." not in relative.parts, f"{subject}, which is outside the model's folder")
    real = (file.parent / relative).resolve(strict=True)
    is_near = real.is_relative_to(file.parent.resolve()) or real.is_relative_to(file.resolve().parent)
    is_cached = "blobs" in real.parent.parts[-2:]
    require(is_near or is_cached, f"{subject}, which is a link to {real}, outside the model's folder")
    require(real.is_file(), f"{subject}, which is not a file")
    return real
