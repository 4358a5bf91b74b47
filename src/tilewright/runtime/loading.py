"""Loads compiled C into this process."""

import os
import re
import tempfile
from collections.abc import Callable
from typing import TypeVar

from tilewright.codegen.c.module import Module
from tilewright.errors import Error
from tilewright.runtime import cache
from tilewright.runtime._native import Library

T = TypeVar("T")

_LIBRARY_HEADER = re.compile(r"#\s*include(?!\s*<(\w*intrin|arm_\w+|std(int|def|bool)|limits|float|math|string)\.h>)")
"""Matches any header but those that offer only types, instructions and functions without state."""


def load_library(module: Module, image: bytes, prefix: str, name: str, threads: int) -> Library:
    """Loads a kernel from a shared library in which its entry points start with `prefix`.

    Ctrl-C may abandon the kernel at any instruction, unless it calls another library, whose locks it could be holding.
    """
    can_unwind = not module.link and not _LIBRARY_HEADER.search(module.source)
    return load_image(
        image, name, lambda path: Library(os.fsencode(path), prefix, name, module.failures, threads, can_unwind)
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
