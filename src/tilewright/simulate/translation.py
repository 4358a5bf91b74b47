"""Translating CUDA source to C for the simulator."""

import re
from pathlib import Path

from tilewright.codegen.cuda.module import MATH_FUNCTIONS
from tilewright.errors import Error

FOLDER = Path(__file__).parent

_ASM = re.compile(r'\basm(?: volatile)?\(((?:\s*"[^"]*")+)(.*?)\);$', re.DOTALL | re.MULTILINE)
_OPERAND = re.compile(r'"([=+]?)([hrlf])"(\((?:[^()"]|\((?:[^()"]|\([^()"]*\))*\))*\))')
_KERNEL = re.compile(r'extern "C" (__global__ void __launch_bounds__\(\d+\) (\w+)\((.*)\) \{)')
_INSTRUCTIONS = {
    r"mma\.sync\.aligned\.m16n8k16\.row\.col\.f32\.(b?f16)\.\1\.f32": r"mma(@, tw_\1, tw_\1)",
    r"mma\.sync\.aligned\.m16n8k8\.row\.col\.f32\.tf32\.tf32\.f32": r"mma(@, tw_tf32, tw_tf32)",
    r"mma\.sync\.aligned\.m16n8k32\.row\.col\.s32\.([su]8)\.([su]8)\.s32": r"mma(@, tw_\1, tw_\2)",
    r"ldmatrix\.sync\.aligned\.m8n8\.x4\.shared\.b16": "ldmatrix(@, 0)",
    r"ldmatrix\.sync\.aligned\.m8n8\.x4\.trans\.shared\.b16": "ldmatrix(@, 1)",
    r"cp\.async\.c[ag]\.shared\.global": "cp_async(@)",
    r"cp\.async\.(commit|wait)_group": r"\1(@)",
    r"cvt\.f32\.f16": "convert(@, tw_f32, tw_f16)",
    r"cvt\.rn\.f16\.f32": "convert(@, tw_f16, tw_f32)",
    r"cvt\.rna\.tf32\.f32": "convert(@, tw_tf32, tw_f32)",
    r"exit": "exit(@)",
}


def cuda_to_c(source: str) -> str:
    """Replaces each `asm` statement by a call of its emulation, and gives each kernel an entry point."""
    entries = [_entry(found[2], found[3]) for found in _KERNEL.finditer(source)]
    mathematics = (f"#define {name}(...) __builtin_{name}(__VA_ARGS__)" for name in MATH_FUNCTIONS)
    text = _ASM.sub(_emulated, _KERNEL.sub(r"\1", source))
    return "\n".join([(FOLDER / "cuda.h").read_text(), *mathematics, text, *entries])


def _emulated(statement: re.Match[str]) -> str:
    opcode, _, rest = "".join(re.findall(r'"([^"]*)"', statement[1])).rstrip(";").partition(" ")
    operands = _OPERAND.findall(statement[2])
    words = re.findall(r"%?\d+", rest)
    calls = (found.expand(call) for pattern, call in _INSTRUCTIONS.items() if (found := re.fullmatch(pattern, opcode)))
    if (call := next(calls, None)) is None:
        raise Error(f"the simulator does not know the instruction {opcode}")

    def bits(word: str) -> str:
        mode, kind, value = operands[int(word[1:])] if word.startswith("%") else ("", "l", word)
        return "0" if mode == "=" else f"TW_BITS({value})" if kind == "f" else f"(unsigned long long){value}"

    results = (
        f"{value} = {'TW_VALUE(float, ' if kind == 'f' else '('}tw_operands[{words.index(f'%{n}')}]);"
        for n, (mode, kind, value) in enumerate(operands)
        if mode
    )
    values = ", ".join([*map(bits, words), "0"])
    steps = f"unsigned long long tw_operands[] = {{{values}}};", f"tw_ptx_{call.replace('@', 'tw_operands')};", *results
    return f"{{ {' '.join(steps)} }}"


def _entry(name: str, parameters: str) -> str:
    types = [re.sub(r"(__restrict__ )?\w+$", "", parameter) for parameter in parameters.split(", ") if parameter]
    arguments = ", ".join(f"*({kind}*)tw_values[{n}]" for n, kind in enumerate(types))
    heading = f'__attribute__((no_sanitize("thread"))) void {name}_entry(void **tw_values)'
    return f"{heading} {{ {name}({arguments}); }}"
