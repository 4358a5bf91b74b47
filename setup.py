"""Builds the launcher extension; everything else is declared in pyproject.toml."""

from pathlib import Path

import numpy
from setuptools import Extension, setup

NATIVE = Path("src/tilewright/runtime/native")

setup(
    ext_modules=[
        Extension(
            "tilewright.runtime._native",
            sources=sorted(map(str, NATIVE.glob("*.c"))),
            depends=sorted(map(str, NATIVE.glob("*.h"))),
            include_dirs=[numpy.get_include()],
            define_macros=[("Py_LIMITED_API", "0x030B0000")],
            extra_compile_args=["-std=gnu11", "-O2", "-pthread", "-fvisibility=hidden"],
            extra_link_args=["-pthread"],
            libraries=["dl", "m"],
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
