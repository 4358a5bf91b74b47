"""Loads compiled C into this process."""

import os
import re
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, Self, TypeVar
from weakref import WeakValueDictionary

import numpy as np

from tilewright.errors import Error
from tilewright.ir.arguments import Array, address
from tilewright.ir.calls import Callee
from tilewright.ir.expr import Failure
from tilewright.runtime import cache
from tilewright.runtime._native import Library, open_shared_object
from tilewright.runtime.callees import describe
from tilewright.targets.base import LINE_BYTES

if TYPE_CHECKING:
    from tilewright.codegen.c.module import Module

T = TypeVar("T")

_LIBRARY_HEADER = re.compile(r"#\s*include(?!\s*<(\w*intrin|arm_\w+|std(int|def|bool)|limits|float|math|string)\.h>)")
"""Matches any header but those that offer only types, instructions and functions without state."""


@dataclass(frozen=True)
class _SharedObject:
    image: bytes
    handle: object


_opened: WeakValueDictionary[bytes, _SharedObject] = WeakValueDictionary()
"""The layers of a model have only a few images between them."""


class _Settings(NamedTuple):
    prefix: str
    name: str
    failures: tuple[Failure, ...]
    threads: int
    can_unwind: bool
    callees: tuple[Callee, ...]
    generators: tuple[str, ...]


class NativeKernel(Library):
    """Runs one kernel of a shared library. It pickles with its code and its packed arrays."""

    _code: _SharedObject
    _settings: _Settings

    def __new__(cls, image: bytes, settings: _Settings, packed: Array | None = None) -> Self:
        if not (code := _opened.get(image)):
            handle = load_image(image, settings.name, lambda path: open_shared_object(os.fsencode(path)))
            code = _opened[image] = _SharedObject(image, handle)
        kernel = super().__new__(cls, code.handle, *settings[:5], describe(settings.callees, settings.generators))
        kernel._code = code
        kernel._settings = settings
        if packed is not None:
            kernel.use_packed(packed)
        return kernel

    def use_packed(self, packed: Array) -> None:
        """Takes the bytes that `pack` would compute. They are copied if they are not aligned as kernels expect."""
        self.packed = packed
        if address(packed) % LINE_BYTES:
            room = np.empty(len(packed) + LINE_BYTES, np.uint8)
            self.packed = room[-address(room) % LINE_BYTES :][: len(packed)]
            self.packed[:] = packed

    def __reduce__(self) -> tuple[Any, ...]:
        return NativeKernel, (self._code.image, self._settings, getattr(self, "packed", None))


def load_library(module: "Module", image: bytes, prefix: str, name: str, threads: int) -> NativeKernel:
    """Loads a kernel from a shared library in which its entry points start with `prefix`.

    Ctrl-C may abandon the kernel at any instruction, unless it calls another library, whose locks it could be holding.
    """
    can_unwind = not module.link and not _LIBRARY_HEADER.search(module.source)
    settings = _Settings(prefix, name, module.failures, threads, can_unwind, module.callees, module.generators)
    return NativeKernel(image, settings)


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
