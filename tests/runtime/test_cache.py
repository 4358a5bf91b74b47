"""The disk cache and the compiler behind it."""

import os
import shutil

import pytest

import tilewright as tw
from tilewright.runtime import cache
from tilewright.runtime.compiler import Compiler

from oracle import define, floats, same


def double(X):
    for i in range(len(X)):
        X[i] *= 2


@pytest.fixture
def builds(monkeypatch):
    """The sources that the C compiler is given."""
    sources, build = [], Compiler.build
    monkeypatch.setattr(
        Compiler, "build", lambda self, source, *rest: sources.append(source) or build(self, source, *rest)
    )
    return sources


def test_a_cached_kernel_is_not_built_again(builds):
    first, second = same(double, floats(9)), same(double, floats(9))
    assert len(builds) == 1
    assert (first.source, str(first.program)) == (second.source, str(second.program))


def test_all_that_affects_the_code_is_in_the_key(builds, monkeypatch):
    same(double, floats(9))
    same(double, floats(9), strict=True)
    same(define("def double(X):\n    for i in range(len(X)):\n        X[i] *= 3"), floats(9))
    for count, (name, value) in enumerate(
        [("TILEWRIGHT_THREADS", "7"), ("TILEWRIGHT_ISA", "portable"), ("CC", "cc -g")], 4
    ):
        monkeypatch.setenv(name, value)
        same(double, floats(9))
        assert len(builds) == count


@pytest.mark.parametrize(
    "damage", [lambda data: b"", lambda data: data[:-9], lambda data: data[:-99] + b"?" + data[-98:]]
)
def test_a_damaged_entry_is_rebuilt(builds, damage):
    same(double, floats(9))
    (entry,) = cache.folder().iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    same(double, floats(9))
    same(double, floats(9))
    assert len(builds) == 2


def test_an_entry_that_others_can_write_is_not_loaded(builds):
    same(double, floats(9))
    (entry,) = cache.folder().iterdir()
    entry.chmod(0o666)
    same(double, floats(9))
    assert len(builds) == 2


def test_kernels_run_without_a_usable_cache(home):
    home.write_text("a file where the folder should be")
    same(double, floats(9))


def test_the_entries_that_went_unused_the_longest_make_room(monkeypatch):
    monkeypatch.setenv("TILEWRIGHT_CACHE_MIB", "1")
    (abandoned := cache.make_folder() / "killed.partial").touch()
    os.utime(abandoned, (0, 0))
    for number in range(30):
        cache.write(f"key{number}", bytes(100_000))
        os.utime(cache.folder() / f"key{number}.kernel", (number + 1, number + 1))
        assert cache.read("key0")
        assert sum(cache.entry_sizes()) <= 1 << 20
    assert [number for number in range(30) if cache.read(f"key{number}")] == [0, *range(21, 30)]
    assert not abandoned.exists()


def test_a_missing_compiler_is_named(monkeypatch):
    monkeypatch.setenv("CC", "no-such-compiler")
    with pytest.raises(tw.Error, match=r"no-such-compiler.*Install"):
        tw.jit(double)(floats(3))
    monkeypatch.setenv("CC", shutil.which("false"))
    with pytest.raises(tw.Error, match="failed with status 1"):
        tw.jit(double)(floats(3))


@pytest.mark.parametrize(
    "name, value", [("TILEWRIGHT_THREADS", "many"), ("TILEWRIGHT_THREADS", "0"), ("TILEWRIGHT_ISA", "mmx")]
)
def test_a_bad_setting_is_named(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    with pytest.raises(tw.Error, match=name):
        tw.jit(double)(floats(3))
