"""Compiled kernels: taken from the cache or built, then loaded."""

import hashlib
import os
import pickle
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar, cast

from tilewright.codegen.c.module import Module
from tilewright.errors import Error
from tilewright.ir.expr import Failure
from tilewright.polyhedra.remote import lost_answers
from tilewright.runtime import cache
from tilewright.runtime._native import Library
from tilewright.runtime.compiler import find_compiler

T = TypeVar("T")

_LIBRARY_HEADER = re.compile(r"#\s*include(?!\s*<(\w*intrin|arm_\w+|std(int|def|bool)|limits|float|math|string)\.h>)")
"""Any but those that offer only types, instructions and functions without state."""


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
    reads: frozenset[str]
    can_unwind: bool
    """Whether it may be abandoned at any instruction. Code that calls a library may hold that library's locks."""

    def load(self, name: str, threads: int) -> Library:
        return load_image(
            self.image, name, lambda path: Library(os.fsencode(path), name, self.failures, threads, self.can_unwind)
        )


def load_image(image: bytes, name: str, opener: Callable[[str], T]) -> T:
    """Loads a private copy of a shared library, which no later change to the cache can harm."""
    problems = []
    # Some systems forbid running code from the temporary folder.
    for find_folder in tempfile.gettempdir, cache.make_folder:
        try:
            descriptor, path = tempfile.mkstemp(".so", "tilewright-", find_folder())
            try:
                with open(descriptor, "wb") as file:
                    file.write(image)
                return opener(path)
            finally:
                os.unlink(path)
        except OSError as error:
            problems.append(str(error))
    raise Error(f"cannot load the compiled code of {name}:\n  " + "\n  ".join(problems))


def _digest(inputs: tuple[object, ...]) -> str:
    return hashlib.sha256(ascii((inputs, FINGERPRINT)).encode()).hexdigest()


def stored(inputs: tuple[object, ...]) -> Any:
    """What `cached` has kept, or None. An entry is this user's own, and trusted with native code anyway."""
    return pickle.loads(content) if (content := cache.read(_digest(inputs))) else None


def cached(inputs: tuple[object, ...], make: Callable[[], T]) -> T:
    """What `make` returns, or has returned before. The `repr` of `inputs` shows all that it is made from.

    A result that lacks one of isl's answers by accident is not kept, since another run would do better.
    """
    if (result := stored(inputs)) is None:
        lost = lost_answers()
        result = make()
        if lost_answers() == lost:
            cache.write(_digest(inputs), pickle.dumps(result))
    return cast(T, result)


def build_binary(module: Module) -> Binary:
    image = find_compiler().build(module.source, module.flags, module.link)
    can_unwind = not module.link and not _LIBRARY_HEADER.search(module.source)
    return Binary(module.source, module.failures, image, module.reads, can_unwind)
