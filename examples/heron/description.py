"""Describes Heron to the compiler: its memories, links and units, each with the call of heron.h that drives it."""

import numpy as np

import tilewright as tw


def multiply_16x16(inputs, weights, sums):
    """The meaning of the systolic array's instruction."""
    for i, j, k in np.ndindex(16, 16, 16):
        sums[i, j] += np.int32(inputs[i, k]) * np.int32(weights[k, j])


multiply = tw.intrinsic(
    multiply_16x16,
    tw.Tensor((16, 16), np.int8),
    tw.Tensor((16, 16), np.int8),
    tw.Tensor((16, 16), np.int32),
    operands={
        "inputs": tw.Operand(memory="Scratchpad"),
        "weights": tw.Operand(memory="Scratchpad"),
        "sums": tw.Operand(memory="Accumulators"),
    },
    c="heron_multiply($sums, $inputs, $weights);",
    cycles=16,
)


def rows(name):
    """Spells the structure by which a call takes one operand."""
    return f"(heron_rows){{${name}, ${name}_step, ${name}_stride, TYPE_${name}_type}}"


def vector(*operands):
    """Spells the call for the operations on so many operands."""
    arguments = [*map(rows, ("to", *operands)), *["(heron_rows){0}"] * (3 - len(operands))]
    return f"heron_vector(OP_$op, {', '.join(arguments)}, $rows, $count);"


load = tw.Copy(
    "load",
    strides=True,
    pads=True,
    c="heron_load(IN_$to_memory, $to, $to_stride, $from, $from_step, $from_stride, $rows, $count, $size);",
    fill=f"heron_pad(IN_$to_memory, {rows('to')}, $value, $rows, $count);",
)
drain = tw.Copy("drain", c="heron_drain($to, $to_stride, $from, $from_stride, $rows, $bytes);")
store = tw.Copy("store", c="heron_store($to, $to_stride, $from, $from_stride, $rows, $bytes);")

heron = tw.Target(
    "Heron",
    memories=[
        tw.Memory("DRAM"),
        tw.Memory("Scratchpad", 64 << 10, alignment=256, rows=16, row_bytes=16),
        tw.Memory("Accumulators", 32 << 10, alignment=1024, rows=16, row_bytes=64),
        tw.Memory("Local", 48 << 10, alignment=4),
    ],
    links=[
        tw.Link("DRAM", "Scratchpad", pipe="load", bytes_per_cycle=16, latency=40, copies=[load]),
        tw.Link("DRAM", "Local", pipe="load", bytes_per_cycle=16, latency=40, copies=[load]),
        tw.Link("Accumulators", "Local", pipe="vector", bytes_per_cycle=64, copies=[drain]),
        tw.Link("Local", "DRAM", pipe="store", bytes_per_cycle=16, latency=40, copies=[store]),
    ],
    units=[
        tw.MatrixUnit("array", pipe="array", intrinsics=[multiply], clear="heron_clear($to, $value, $count);"),
        tw.VectorUnit(
            "vector",
            pipe="vector",
            memory="Local",
            bytes_per_cycle=64,
            dtypes=["bool", "int8", "uint8", "int32", "float32"],
            lacks=["exp"],
            c={
                "fill": f"heron_fill({rows('to')}, $value, $rows, $count);",
                "copy cast neg rint": vector("a"),
                "add sub mul div min max minimum maximum fmin fmax rshift bitxor lt le gt ge eq ne": vector("a", "b"),
                "select": vector("a", "b", "c"),
            },
        ),
    ],
    flag_ids=4,
    firmware=tw.Firmware(
        include=["heron.h"],
        set_flag="heron_set_flag(PIPE_$source, PIPE_$target, $id);",
        wait_flag="heron_wait_flag(PIPE_$source, PIPE_$target, $id);",
        barrier="heron_fence();",
    ),
)
