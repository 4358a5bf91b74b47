"""Gets an ONNX model from the cache, or else reads it. Afterwards its weights no longer depend on the user's files."""

import os
from contextlib import suppress
from dataclasses import replace
from importlib import import_module
from pathlib import Path
from types import ModuleType
from typing import Any

from tilewright.driver.lock import collecting_seldom
from tilewright.driver.parallel import start_workers
from tilewright.errors import Error, require
from tilewright.frontend.onnx.declarations import OnnxModel
from tilewright.runtime.digests import digest_of, file_digest
from tilewright.runtime.weights import WeightStore

_BYTES_PER_OPERATOR = 100_000
"""Guesses the number of a model's operators from the size of its file, before that is read."""


def import_with_onnx(module: str) -> ModuleType:
    """Imports one of our modules that need `onnx`, which a model from the cache does without."""
    try:
        with collecting_seldom():
            return import_module(f"tilewright.{module}")
    except ModuleNotFoundError as error:
        raise Error(f'models need the package {error.name}. Install it with the extra "onnx" of tilewright.') from None


class ModelSource:
    """Holds a model from a path, bytes or a `ModelProto`, and the store of all its weights.

    The cache knows a file only by its content, since a file can change without its size or its dates showing it.
    """

    def __init__(self, given: Any) -> None:
        self.store = WeightStore()
        self._label = os.fspath(given) if isinstance(given, str | os.PathLike) else "the model"
        self._file = Path(given).absolute() if isinstance(given, str | os.PathLike) else None
        model = self._cached(given) or self._read(given)
        self.model = replace(model, name=self._file.stem) if self._file else model
        """Only `checked` vouches for its weights."""

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"model": self.checked()}

    def checked(self) -> OnnxModel:
        """Returns the model with weights that are known to be intact. Damaged ones are read again from its file."""
        if not self.store.are_intact(self.model.weights.values()):
            problem = f"the cache's copy of {self._label} is damaged, and the original is gone. Load the model again."
            require(self._file and os.path.isfile(self._file), problem)
            again = self._read(self._file)
            require(again.digest == self.model.digest, problem)
            self.model = replace(again, name=self.model.name)
        return self.model

    def _cached(self, given: Any) -> OnnxModel | None:
        """Looks the model up. Weights that a file could replace are only checked once a compile needs them."""
        file = self._file
        model: OnnxModel | None = None
        if isinstance(given, bytes):
            model = self.store.load(("source", digest_of(given)))
        elif file and os.path.isfile(file):
            with suppress(OSError):
                model = self.store.load(("source", file_digest(file)), checks=False)
        return model if model and all(file and each.is_unchanged(file) for each in model.external) else None

    def _read(self, given: Any) -> OnnxModel:
        if self._file:
            try:
                size = self._file.stat().st_size
                start_workers((self._file.name, size), size // _BYTES_PER_OPERATOR)
                given = self._file.read_bytes()
            except OSError as error:
                raise Error(f"cannot load {self._label}: {error.strerror}") from None
        reading = import_with_onnx("frontend.onnx.reading")
        try:
            with collecting_seldom():
                model: OnnxModel = reading.read_model(given, self._file, self.store)
        except Error as error:
            raise Error(f"cannot load {self._label}: {error}") from None
        if isinstance(given, bytes):
            self.store.save(("source", digest_of(given)), model)
        return model
