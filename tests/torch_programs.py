"""Random PyTorch programs, compared with eager mode in their values, errors, strides and shared storage.

`python tests/torch_programs.py FIRST_SEED COUNT` runs as many as wanted.
"""

import logging
import math
import random
import sys
import warnings

import torch
import torch.nn.functional as F

from oracle import define

TYPES = ["float32", "float32", "float32", "float64", "float16", "bfloat16", "int64", "int32", "uint8", "bool"]
VIEWS = """
{a}[1:] | {a}[..., ::2] | {a}[-1] | {a}[..., 0] | {a}[None] | {a}.mT | {a}.movedim(0, -1) | {a}.reshape(-1)
{a}.flatten(1) | {a}.squeeze() | {a}.expand(2, *{a}.shape) | {a}.unbind(-1)[1] | {a}.chunk(2)[-1] | {a}.detach()
{a}.contiguous() | {a} | {a}.diagonal() | {a}.unfold(-1, 2, 1) | {a}.to({a}.dtype) | {a}.as_strided((2, 2), (1, 2))
{a}.as_strided((2,), (2,), 1) | {a}.view(-1) | {a}.narrow(0, 1, 1) | {a}.view(torch.int32)
F.dropout({a}, training=False) | torch._neg_view({a}.float())
"""
EXACT = """
{a}.clone() | {a} * 1 | {a} + 0 | -{a} | {a}.abs() | {a}.flip(0) | {a}.roll(1, -1) | {a}.repeat(2, 1, 1) | {a}.tril()
torch.cat([{a}, {b}]) | torch.cat([{a}]) | torch.stack([{a}, {a}], -1) | F.pad({a}, (1, 0), value=2) | {a}.sign()
torch.zeros(4, 6) | torch.ones_like({a}) | torch.arange(6) | torch.tensor([1.0, 2, 3, 4, 5, 6]) | {a}.new_full((6,), 3)
torch.linspace(-1.5, 7.5, 6, dtype={a}.dtype) | torch.arange(0, 0.55, 0.1) | {a}.float() | {a}.double() | {a}.bool()
{a}.half().float() | {a}.bfloat16() | {a} > {b} | {a} == 1 | {a} <= 0.1 | {a}.isnan() | {a}.logical_xor({b})
torch.maximum({a}, {b}) | {a}.clamp(-1, 2) | {a}.relu() | torch.where({a} > 0, {a}, {b}) | {a}.masked_fill({b} > 0, 7)
{a}.amax(0) | {a}.min(-1).values | {a}.argmax(-1) | {a}.any(0) | {a}.nan_to_num() | {a}.sort(stable=True).values
{a}[..., places] | {a}.index_select(-1, places) | {a}.gather(-1, places.expand(*{a}.shape[:-1], -1))
F.embedding(places, {a}) | {a}.select_scatter({a}[0], 0, -1) | {a}.slice_scatter({a}[:1], 0, 1, 2)
{a}.as_strided_scatter({a}.flatten()[:2], (2,), (2,))
"""
ROUNDED = """
{a} + {b} | {a} - {b} | {a} * {b} | {a} * 0.3 | {a} / {b} | {a} / 7e4 | {a} + 3 | {a} // {b} | {a} % {b} | {a}.fmod({b})
{a} // 2 | {a} * {b}.flatten()[1] | {a} / ({b} != 0).sum() | {a} ** 2 | {a}.abs().sqrt()
{a}.float() * {a} - {b}.float() * {b}
"""
APPROXIMATE = """
{a}.abs().sum(-1) | {a}.abs().mean(0) | {a}.norm() | {a}.std(-1) | {a}.var(0) | {a}.abs().cumsum(-1) | {a}.softmax(-1)
{a}.abs() @ {b}.abs().mT | {a}.tanh() | {a}.sigmoid() | F.silu({a}) | F.normalize({a}, dim=-1) | {a}.logsumexp(0)
"""
WRITES = """
{a}.copy_({b}) | {a}.zero_() | {a}[0] = 5 | {a}[..., 1:] = {b}[..., :1] | {a}.fill_(2) | {a}.neg_() | {a}.clamp_(max=1)
{a}.masked_fill_({b} > 0, 3) | {a}[..., places] = 1 | {a}.mul_(2) | {a}.t_() | {a}.unsqueeze_(0)
{a}.diagonal().fill_(4) | {a}.index_copy_(-1, places, {b}[..., :3].clone()) | {a}[1:, 2] = 3 | {a}[{b} > 0] = 4
"""
ROUNDED_WRITES = "{a} += {b} | {a} *= {b}"
BREAK = "torch._dynamo.graph_break()"
PARAMETERS = ["x", "y", "z"]
SHAPE = 4, 6
OTHER_SHAPES = (3, 5), (2, 7), (5, 4)


def templates(text):
    return [each.strip() for line in text.strip().splitlines() for each in line.split(" | ")]


def is_16_bit(tensor):
    return tensor.dtype in (torch.float16, torch.bfloat16)


def draw_storage(rng, dtype):
    """Some are ill-scaled, and some hold zeros, infinities and NaN."""
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    if not dtype.is_floating_point:
        return torch.randint(rng.choice([-3, 0, 1]), rng.choice([2, 9, 250]), (96,), generator=generator).to(dtype)
    elements = torch.randn(96, generator=generator) * rng.choice([1, 1, 1e-3, 300]) + rng.choice([0, 0, 0, 1e4])
    for _ in range(rng.choice([0, 0, 12])):
        elements[rng.randrange(96)] = rng.choice([0.0, -0.0, math.inf, -math.inf, math.nan])
    return elements.to(dtype)


def draw_arguments(seed, call, shape=SHAPE):
    """Each call has the same types and layouts, but other elements, offsets and sharing. Also returns the storages."""
    fixed, rng = random.Random(seed), random.Random(f"{seed} {call}")
    dtypes = fixed.choices([getattr(torch, name) for name in fixed.choices(TYPES, k=2)], k=len(PARAMETERS))
    rows, columns = shape
    storages, tensors = [], []
    for dtype in dtypes:
        alike = [storage for storage in storages if storage.dtype == dtype]
        storages.append(rng.choice(alike) if alike and rng.random() < 0.3 else draw_storage(rng, dtype))
        strides = fixed.choice([(columns, 1)] * 3 + [(1, rows), (2 * columns, 2), (8, 1), (0, 1), (1, 1)])
        tensors.append(storages[-1].as_strided(shape, strides, rng.choice([0, 0, 3, 48])))
    places = [0, 2, 1]
    if call and rng.random() < 0.3:
        places[2] = rng.choice([-1, -9, 9])
    return [*tensors, torch.tensor(places)], storages


def draw_source(seed):
    """A program that eager mode runs on the first arguments. No approximate result is used again."""
    rng = random.Random(f"{seed} source")
    names, approximate, lines = list(PARAMETERS), [], []

    def run(more):
        scope = dict(zip([*PARAMETERS, "places"], draw_arguments(seed, 0)[0], strict=True), torch=torch, F=F)
        exec("\n".join([*lines, *more]), scope)
        return scope

    count = rng.randint(4, 12)
    while len(lines) < count:
        kinds = [VIEWS, EXACT, ROUNDED, APPROXIMATE, WRITES, ROUNDED_WRITES, BREAK]
        (kind,) = rng.choices(kinds, [8, 5, 3, 2, 4, 1, 2])
        first, second = rng.choices(names, range(1, len(names) + 1), k=2)
        text, name = rng.choice(templates(kind)).format(a=first, b=second), f"v{len(lines)}"
        is_statement = kind in (WRITES, ROUNDED_WRITES, BREAK)
        line = text if is_statement else f"{name} = {text}"
        try:
            scope = run([line])
        except (RuntimeError, IndexError, TypeError, ValueError):
            continue
        if is_statement:
            written, read = scope[first], scope[second]
            is_racy = "{b}" in kind and second in text[len(first) :] and storage_of(written) == storage_of(read)
            if is_racy or overlaps_itself(written) or (kind == ROUNDED_WRITES and is_16_bit(written)):
                continue
        elif kind == APPROXIMATE or (kind == ROUNDED and is_16_bit(scope[name])):
            approximate.append(name)  # a kernel need not round a 16-bit result that it reads again
        else:
            names.append(name)
        lines.append(line)
        if any(mark in text for mark in ("places", "//", "%", "fmod")):
            approximate.append(f"w{len(lines)}")  # tracing drops an unused operator, and its errors with it
            lines.append(f"{approximate[-1]} = {first if is_statement else name}.clone()")
    returned = [name for name in names if rng.random() < 0.7] or names[-1:]
    lines.append(f"return [{', '.join(returned)}], [{', '.join(approximate)}]")
    return f"def kernel({', '.join(PARAMETERS)}, places):\n" + "".join(f"    {line}\n" for line in lines)


def storage_of(tensor):
    return tensor.untyped_storage()._cdata


def overlaps_itself(tensor):
    places = torch.arange(tensor.untyped_storage().nbytes()).as_strided(tensor.shape, tensor.stride(), 0)
    return places.unique().numel() < tensor.numel()


def layouts(tensors):
    """The type, shape, strides and offset of each tensor, and the first that has its storage."""
    storages = [storage_of(tensor) for tensor in tensors]
    return [
        (
            tensor.dtype,
            tuple(tensor.shape),
            tuple(stride for stride, extent in zip(tensor.stride(), tensor.shape, strict=True) if extent > 1),
            tensor.storage_offset(),
            storages.index(storage_of(tensor)),
        )
        for tensor in tensors
        if tensor.numel()
    ]


def outcome(function, seed, call, shape):
    arguments, storages = draw_arguments(seed, call, shape)
    try:
        exact, approximate = function(*arguments)
    except (RuntimeError, IndexError) as error:
        return error
    return [*exact, *arguments, *storages], approximate


def compare(found, expected):
    if isinstance(expected, Exception):
        assert type(found) is type(expected), f"eager mode raises {expected!r}, but this gives a {type(found)}"
        return
    if isinstance(found, Exception):
        raise found
    for mine, theirs in zip(*(layouts([*each[0], *each[1]]) for each in (found, expected)), strict=True):
        assert mine == theirs, f"a result has the layout {mine}, but {theirs} in eager mode"
    torch.testing.assert_close(found[0], expected[0], rtol=1e-6, atol=0, equal_nan=True)
    for mine, theirs in zip(found[1], expected[1], strict=True):
        tolerance = 2e-2 if is_16_bit(theirs) else 1e-4
        torch.testing.assert_close(mine, theirs, rtol=tolerance, atol=tolerance / 100, equal_nan=True)


def check(seed, calls=3):
    """Every second program is compiled with symbolic sizes, and also runs on those other shapes that suit it."""
    source = draw_source(seed)
    function = define(source, torch=torch, F=F)
    torch.compiler.reset()
    is_dynamic = seed % 2 == 0
    compiled = torch.compile(function, backend="tilewright", dynamic=is_dynamic)
    for call, shape in enumerate([SHAPE] * calls + [*OTHER_SHAPES] * is_dynamic):
        expected = outcome(function, seed, call, shape)
        if shape != SHAPE and isinstance(expected, Exception):
            continue
        try:
            compare(outcome(compiled, seed, call, shape), expected)
        except Exception as error:
            inputs = layouts(draw_arguments(seed, call, shape)[0])
            raise AssertionError(f"seed {seed}, call {call}, on {inputs}\n{source}{error}") from error


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    logging.disable(logging.ERROR)
    first, count = map(int, sys.argv[1:])
    for number in range(first, first + count):
        try:
            check(number)
        except AssertionError as problem:
            print(problem, end="\n\n", flush=True)
