"""Compiled kernels: taken from the cache or built, then loaded."""

import hashlib
import json
import os
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Self

from tilewright.codegen.c.module import Module
from tilewright.errors import Error
from tilewright.ir.expr import Failure
from tilewright.runtime import cache
from tilewright.runtime._native import Library
from tilewright.runtime.compiler import find_compiler


def fingerprint(package: Path) -> str:
    """A digest of the source files under a folder."""
    digest = hashlib.sha256()
    for folder, inner, names in os.walk(package):
        inner[:] = sorted(set(inner) - {"__pycache__"})
        for name in sorted(names):
            if name.endswith((".py", ".c", ".h")) and not name.startswith("."):
                digest.update(name.encode() + hashlib.sha256(Path(folder, name).read_bytes()).digest())
    return digest.hexdigest()


FINGERPRINT = fingerprint(Path(__file__).parents[1])
"""Taken at import, so that it describes the code that runs even if the files change later."""


@dataclass(frozen=True)
class Binary:
    source: str
    failures: tuple[Failure, ...]
    image: bytes
    """The shared library."""

    def encode(self) -> bytes:
        failures = [(failure.kind, failure.message) for failure in self.failures]
        return json.dumps({"source": self.source, "failures": failures}).encode() + b"\n" + self.image

    @classmethod
    def decode(cls, content: bytes) -> Self:
        line, _, image = content.partition(b"\n")
        header = json.loads(line)
        return cls(header["source"], tuple(Failure(*failure) for failure in header["failures"]), image)

    def load(self, name: str, threads: int) -> Library:
        """Loads a private copy, which no later change to the cache can harm."""
        problems = []
        # Some systems forbid running code from the temporary folder.
        for find_folder in tempfile.gettempdir, cache.make_folder:
            try:
                return self._load_from(Path(find_folder()), name, threads)
            except OSError as error:
                problems.append(str(error))
        raise Error(f"cannot load the compiled code of {name}:\n  " + "\n  ".join(problems))

    def _load_from(self, folder: Path, name: str, threads: int) -> Library:
        descriptor, path = tempfile.mkstemp(".so", "tilewright-", folder)
        try:
            with open(descriptor, "wb") as file:
                file.write(self.image)
            return Library(os.fsencode(path), name, self.failures, threads)
        finally:
            os.unlink(path)


def cached_binary(inputs: tuple[object, ...], generate: Callable[[], Module]) -> Binary:
    """The binary of the module that `generate` makes. The `repr` of `inputs` shows all that it is made from."""
    compiler = find_compiler()
    key = hashlib.sha256(ascii((inputs, compiler, FINGERPRINT)).encode()).hexdigest()
    if content := cache.read(key):
        return Binary.decode(content)
    binary = build_binary(generate())
    cache.write(key, binary.encode())
    return binary


def build_binary(module: Module) -> Binary:
    return Binary(module.source, module.failures, find_compiler().build(module.source, module.flags, module.link))
