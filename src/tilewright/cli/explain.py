"""Implements `tilewright explain`, for a function and for a model."""

import copy
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tilewright.api.kernel import Kernel
from tilewright.api.models import load_onnx
from tilewright.cli.calls import compile_call
from tilewright.cli.models import read_feeds
from tilewright.errors import Error
from tilewright.ir.dtypes import is_float
from tilewright.ir.index import Index, has_data
from tilewright.ir.node import walk
from tilewright.ir.stmt import While
from tilewright.ir.tensor import Tensor
from tilewright.reports.gpu_roofs import gpu_seconds
from tilewright.reports.peaks import best_time
from tilewright.reports.rooflines import kernel_page, model_page


def explain_function(
    file: Path, call: str | None, frozen: Collection[str], html: Path | None, brief: bool, **options: Any
) -> str:
    """Returns the report of a call, or writes it as a page and returns the page's name."""
    kernel, args = compile_call(file, call, frozen, **options)
    if html:
        on_gpu = options.get("target") == "cuda"
        is_timed = kernel.report.cache_traffic and not (on_gpu and options.get("simulate"))
        return _save(html, kernel_page(kernel.report, _time(kernel, args, on_gpu) if is_timed else None))
    return kernel.report.summary if brief else str(kernel.report)


def _time(kernel: Kernel, args: Sequence[Any], on_gpu: bool) -> float | None:
    """Times a kernel, on random elements where none are given, unless its loops or indices depend on them."""
    depends_on_data = any(isinstance(n, While) or (isinstance(n, Index) and has_data(n)) for n in walk(kernel.program))
    if depends_on_data and any(isinstance(each, Tensor) for each in args):
        return None
    generator = np.random.default_rng(0)

    def filled(tensor: Tensor) -> Any:
        return np.asarray(generator.uniform(0.5, 1.5 if is_float(tensor.dtype) else 9, tensor.shape), tensor.dtype)

    values = [filled(each) if isinstance(each, Tensor) else each for each in args]
    copies = copy.deepcopy(values)

    def restore() -> None:
        for own, value in zip(copies, values, strict=True):
            if isinstance(own, np.ndarray):
                own[...] = value

    try:
        if on_gpu:
            return gpu_seconds(kernel._executable, kernel.__signature__.bind(*copies).arguments)
        return best_time(lambda: kernel(*copies), restore)
    except Error:
        return None


def explain_model(
    file: Path, inputs: Sequence[str], node: str | None, html: Path | None, brief: bool, **options: Any
) -> str:
    """Returns the report of a model or of one node's kernels, or writes it as a page and returns the page's name."""
    model = load_onnx(file, **options)
    compiled = model.compile(feeds := read_feeds(model, inputs))
    report = compiled.report if options.get("simulate") or (node and not html) else compiled.profile(feeds)
    if node is None:
        return _save(html, model_page(report)) if html else str(report)
    if not (found := [number for number, call in enumerate(report.calls) if call.label == node]):
        raise Error(f"no kernel is listed under the node {node!r}. Without --kernel, the table shows those that are.")
    reports = [compiled.kernels[number].report for number in found]
    if html:
        return _save(html, kernel_page(reports[-1], report.seconds[found[-1]] if report.seconds else None))
    return "\n\n".join(each.summary if brief else str(each) for each in reports)


def _save(file: Path, page: str) -> str:
    try:
        file.write_text(page, encoding="utf-8", errors="replace")
    except OSError as error:
        raise Error(f"cannot write {file}: {error.strerror}") from None
    return str(file)
