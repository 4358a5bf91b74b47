"""Stands in for the C extension of this name, which Python prefers once it is built. `_native.pyi` describes that."""

raise ImportError("Tilewright's C extension is not built. Install the package with pip, which builds it.")
