"""Holds weights by their content: equal ones share their memory, and large ones are mapped from the cache's files."""

import io
import os
import pickle
import shutil
import tempfile
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from tilewright.ir.arguments import Array, address
from tilewright.ir.dtypes import DType
from tilewright.runtime import cache
from tilewright.runtime._native import drop_pages, map_file
from tilewright.runtime.digests import digest_of, map_in_threads

MIN_FILE_BYTES = 1 << 15
"""A smaller array is not worth a file of its own."""
_SPARE_BYTES = 256 << 20
"""What is left free on a disk, where the C compiler and other programs need room too."""


class _Block:
    """Holds bytes that never change. It is the base of all arrays that view them, which keep it alive."""

    def __init__(self, content: Array, digest: str, is_in_cache: bool = False) -> None:
        self.content = content
        self.digest = digest
        self.recipes: set[str] = set()
        """The names of the computations that are known to give it."""
        self.is_in_cache = is_in_cache
        """Whether it has come from its file or gone there, so that saving it again need not read that."""
        self.__array_interface__ = content.__array_interface__ | {"data": (address(content), True)}

    def view(self, dtype: DType, shape: tuple[int, ...]) -> Array:
        return np.asarray(self).view(dtype).reshape(shape)

    def is_intact(self) -> bool:
        found = digest_of(self.content)
        drop_pages(self.content)
        return found == self.digest


def _block_under(array: Array) -> _Block | None:
    owner: object = array
    while isinstance(owner, np.ndarray):
        owner = owner.base
    return owner if isinstance(owner, _Block) else None


def _as_block(array: Array) -> _Block:
    """Returns the block of an array's elements in C order, which is a new one unless the array is all of a block."""
    if (block := _block_under(array)) and array.flags.c_contiguous and array.nbytes == block.content.nbytes:
        return block
    content = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    return _Block(content, digest_of(content))


def _deserves_file(value: object) -> bool:
    return type(value) is np.ndarray and value.nbytes >= MIN_FILE_BYTES and not value.dtype.hasobject


def array_digest(array: Array) -> str:
    """Returns the digest of an array's elements, which takes no time for one that a store has returned."""
    return _as_block(array).digest


def is_stored(array: Array) -> bool:
    """Says whether an array lies in memory that a store has returned, so that it never changes."""
    return _block_under(array) is not None


def page_out(array: Array) -> None:
    """Gives back the memory of an array if it is mapped from a file. It can still be read."""
    if block := _block_under(array):
        drop_pages(block.content)


def fits_cache(size: int) -> bool:
    """Says whether this many bytes of weights are cached. Those of a model's file and their packs get half each."""
    return size <= cache.room() // 2


class WeightStore:
    """Keeps one copy of equal arrays for as long as any is in use. What it is given must never change."""

    def __init__(self) -> None:
        self._blocks: WeakValueDictionary[str, _Block] = WeakValueDictionary()
        """Those that are known to be intact, by their digests and by their recipes."""

    def __reduce__(self) -> tuple[Any, ...]:
        return WeightStore, ()

    def computed(self, recipe: str, make: Callable[[], Array]) -> Array:
        """Returns the bytes of the array that `make` gives, and calls it only if the `recipe` is new."""
        if not (block := self._blocks.get(recipe)):
            block = _as_block(make())
            block.recipes.add(recipe)
            block = self._held(block)
        return np.asarray(block)

    def spilled(self, array: Array, is_cached: bool) -> Array:
        """Returns a copy of an array. A large one is mapped from the cache or a nameless file, if a disk has room."""
        if not _deserves_file(array):
            return array.copy()
        block = _as_block(array)
        with suppress(OSError):
            block = (is_cached and _cached(block)) or _in_temporary_file(block)
        return self._held(block).view(array.dtype, array.shape)

    def save(self, key: tuple[object, ...], value: object) -> bool:
        """Pickles a value into the cache, each large array in a file that all entries share. Says whether it could."""
        content = io.BytesIO()
        pickler = _Pickler(content)
        pickler.dump(value)
        blocks = pickler.blocks
        size = content.tell() + sum(block.content.nbytes for block in blocks.values())
        if not fits_cache(size) or not all(map(_cached, blocks.values())):
            return False
        cache.write(cache.entry_key(key), content.getvalue())
        return True

    def load(self, key: tuple[object, ...], checks: bool = True) -> Any:
        """Returns a saved value with its large arrays mapped, or None if any part is missing or damaged.

        Unless it `checks`, it reads none of those arrays, and the caller must ask `are_intact` before it does.
        """
        if not (content := cache.read(cache.entry_key(key))):
            return None
        unpickler = _Unpickler(content, self._blocks)
        try:
            value = unpickler.load()
        except OSError:
            return None
        return value if not checks or self._check(unpickler.mapped.values()) else None

    def are_intact(self, arrays: Iterable[Array]) -> bool:
        """Checks those of some arrays that it has returned."""
        return self._check(set(filter(None, map(_block_under, arrays))))

    def _check(self, blocks: Collection[_Block]) -> bool:
        """Holds the intact ones of some blocks, and forgets the others. Says whether all are intact."""
        verdicts = map_in_threads(_Block.is_intact, list(blocks), sum(block.content.nbytes for block in blocks))
        for block, is_intact in zip(blocks, verdicts, strict=True):
            if is_intact:
                self._held(block)
            else:
                for name in block.digest, *block.recipes:
                    self._blocks.pop(name, None)
        return all(verdicts)

    def _held(self, block: _Block) -> _Block:
        """Returns the one block with this content."""
        held = self._blocks.setdefault(block.digest, block)
        held.recipes |= block.recipes
        self._blocks.update(dict.fromkeys(held.recipes, held))
        return held


class _Pickler(pickle.Pickler):
    """Refers to each large array by its digest, and collects their blocks."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.blocks: dict[str, _Block] = {}

    def persistent_id(self, value: Any) -> object:
        if not _deserves_file(value):
            return None
        block = _as_block(value)
        self.blocks[block.digest] = block
        return block.digest, sorted(block.recipes), value.nbytes, value.dtype, value.shape


class _Unpickler(pickle.Unpickler):
    """Maps the arrays that a `_Pickler` has referred to, unless their blocks are `held` already."""

    def __init__(self, content: bytes, held: Mapping[str, _Block]) -> None:
        super().__init__(io.BytesIO(content))
        self.mapped: dict[str, _Block] = {}
        self._held = held

    def persistent_load(self, reference: Any) -> Array:
        digest, recipes, size, dtype, shape = reference
        if not (block := self._held.get(digest) or self.mapped.get(digest)):
            block = self.mapped[digest] = _mapped(digest, size)
        block.recipes.update(recipes)
        return block.view(dtype, shape)


def _mapped(digest: str, size: int) -> _Block:
    """Maps a file of the cache, without reading it."""
    with cache.opened(digest + cache.WEIGHTS_SUFFIX) as file:
        if os.fstat(file.fileno()).st_size != size:
            raise OSError(f"{file.name} has another size")
        return _Block(map_file(file.fileno(), size), digest, is_in_cache=True)


def _cached(block: _Block) -> _Block | None:
    """Returns a block as it is mapped from the cache, to which it is first written unless it is there."""
    size = block.content.nbytes
    with suppress(OSError):
        found = _mapped(block.digest, size)
        if block.is_in_cache or found.is_intact():
            block.is_in_cache = True
            return found
    with suppress(OSError):
        _require_room(cache.make_folder(), size)
        cache.publish(block.digest + cache.WEIGHTS_SUFFIX, block.content.data)
        drop_pages(block.content)
        block.is_in_cache = True
        return _mapped(block.digest, size)
    return None


def _in_temporary_file(block: _Block) -> _Block:
    _require_room(tempfile.gettempdir(), block.content.nbytes)
    with tempfile.TemporaryFile() as file:
        file.write(block.content.data)
        file.flush()
        return _Block(map_file(file.fileno(), block.content.nbytes), block.digest)


def _require_room(folder: str | os.PathLike[str], size: int) -> None:
    if shutil.disk_usage(folder).free < size + _SPARE_BYTES:
        raise OSError(f"{folder} is nearly full")
