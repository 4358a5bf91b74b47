"""Writing the C that takes a region's place, and the C that is added for it at the end of the file.

The region becomes a call of its kernel, followed by the original loops. These run if the kernel declines: when arrays
overlap, a size is out of range, a macro has changed, the processor lacks an instruction, or memory is short.
"""

import json
import re
from collections.abc import Iterator
from itertools import combinations
from string import Template

from tilewright.codegen.c.module import Module
from tilewright.codegen.c.names import Identifiers
from tilewright.codegen.c.prelude import Prelude
from tilewright.codegen.c.scalar import ScalarPrinter
from tilewright.frontend.c.preprocess import PragmaRegion, TranslationUnit
from tilewright.frontend.c.scop import Scop
from tilewright.ir.stmt import written_by
from tilewright.targets.cpu import Cpu

_IGNORED_WARNINGS = """
pragmas unknown-warning-option unknown-pragmas pedantic unused-parameter unused-variable unused-function
unused-but-set-variable uninitialized maybe-uninitialized array-bounds shadow conversion sign-conversion type-limits
cast-qual cast-align vla missing-prototypes parentheses-equality tautological-compare
"""

_SIGNATURE = "int tw_run(void **tw_arguments, const void **tw_watched, long long *tw_given, const char *tw_text)"

_WITH_OPTIONS = Template("""#ifndef __clang__
#pragma GCC push_options
#endif
$pragmas$code
#ifndef __clang__
#pragma GCC pop_options
#endif
""")

_FOR_TARGET = Template("""#ifdef __clang__
#pragma clang attribute push(__attribute__((target("$features"))), apply_to = function)
#else
#pragma GCC push_options
#pragma GCC target("$features")
#endif
$code
#ifdef __clang__
#pragma clang attribute pop
#else
#pragma GCC pop_options
#endif
""")

_RUNNER = Template("""
#ifdef _OPENMP
#include <omp.h>
#endif

static int tw_share(struct tw_pool *tw_pool, int64_t tw_count, int (*tw_task)(void *, int64_t, int64_t, int),
                    void *tw_closure) {
#ifdef _OPENMP
  const int tw_team = tw_pool->threads;
  if (tw_count > 1 && tw_team > 1) {
    /* A thread starts with its own share, which its cache holds from the last time, and then helps the others. */
    struct { int tw_chunks; } __attribute__((aligned(128))) tw_taken[tw_team];
    for (int tw_n = 0; tw_n < tw_team; tw_n++) tw_taken[tw_n].tw_chunks = 0;
#pragma omp parallel num_threads(tw_team)
    for (int tw_turn = 0; tw_turn < tw_team; tw_turn++) {
      const int tw_own = omp_get_thread_num(), tw_owner = (tw_own + tw_turn) % tw_team;
      for (int tw_n; (tw_n = __atomic_fetch_add(&tw_taken[tw_owner].tw_chunks, 1, __ATOMIC_RELAXED)) < 16;) {
        const int64_t tw_chunk = 16 * tw_owner + tw_n, tw_all = 16 * tw_team;
        const int64_t tw_first = tw_chunk * tw_count / tw_all, tw_stop = (tw_chunk + 1) * tw_count / tw_all;
        if (tw_first < tw_stop) tw_task(tw_closure, tw_first, tw_stop, tw_own);
      }
    }
    return 0;
  }
#endif
  return tw_task(tw_closure, 0, tw_count, 0);
}

static int tw_overlap(const void *tw_a, double tw_a_bytes, const void *tw_b, double tw_b_bytes) {
  double tw_gap = (double)(intptr_t)((uintptr_t)tw_b - (uintptr_t)tw_a);
  return tw_a_bytes > 0 && tw_b_bytes > 0 && tw_gap < tw_a_bytes && -tw_gap < tw_b_bytes;
}

$signature {
  static const char *tw_compared;
  if (__atomic_load_n(&tw_compared, __ATOMIC_RELAXED) != tw_text) {
    for (const char *tw_known = $text, *tw_next = tw_text; *tw_known || *tw_next; tw_next++)
      if (*tw_next != ' ' && *tw_next != *tw_known++) return 1;
    __atomic_store_n(&tw_compared, tw_text, __ATOMIC_RELAXED);
  }
$checks
  struct tw_pool tw_pool = {tw_share, 1};
#ifdef _OPENMP
  tw_pool.threads = omp_get_max_threads();
#endif
  int64_t tw_bytes = tw_workspace(tw_sizes, tw_pool.threads);
  if (!tw_bytes) return tw_kernel(tw_arguments, tw_sizes, &tw_pool, &tw_pool);
  char *tw_memory = tw_bytes < 0 ? 0 : __builtin_malloc(tw_bytes + 64);
  int tw_status = !tw_memory || tw_kernel(tw_arguments, tw_sizes, tw_memory + (-(uintptr_t)tw_memory & 63), &tw_pool);
  __builtin_free(tw_memory);
  return tw_status;
}
""")


def replacement(unit: TranslationUnit, region: PragmaRegion, scop: Scop, prefix: str) -> str:
    """Returns the C that takes a region's place: a call of its kernel, with the original loops as the fallback."""
    original = "".join(unit.lines[region.first_line : region.last_line - 1])
    quoted = re.sub(r"(?m)^\s*#.*\n", "", original)
    arguments = (_pointer(buffer.name, scop) for buffer in scop.program.inputs)
    lists = {
        "void *tw_arguments": arguments,
        "const void *tw_watched": (f"&{name}" for name in _watched(scop)),
        "long long tw_given": (f"(long long)({size})" for size in scop.measured.values()),
    }
    lines = [*_assertions(scop), f"extern {_SIGNATURE};".replace("tw_", prefix)]
    lines += [f"{name.replace('tw_', prefix)}[] = {{{', '.join([*items, '0'])}}};" for name, items in lists.items()]
    lines.append("if (tw_run(tw_arguments, tw_watched, tw_given, tw_expanded(".replace("tw_", prefix))
    return (
        f"#define {prefix}quote(...) #__VA_ARGS__\n#define {prefix}expanded(...) {prefix}quote(__VA_ARGS__)\n"
        + "{ /* Optimized by Tilewright. The original loops run only if the optimized ones decline. */\n"
        + "".join(f"  {line}\n" for line in lines)
        + f"{quoted}  ))) {{\n{original}  }}\n}}\n"
    )


def _pointer(name: str, scop: Scop) -> str:
    variable = scop.variables[name]
    if variable.type.extents:
        return f"(void *){name}"
    return f"(void *)&{name}" if variable.has_address else f"&({variable.type.spelling}){{{name}}}"


def _watched(scop: Scop) -> list[str]:
    """Returns the size variables to check for overlap.

    They are read once, but a store through a pointer could change them.
    """
    return [name for name, variable in scop.variables.items() if name in scop.measured and variable.has_address]


def _assertions(scop: Scop) -> Iterator[str]:
    for name, variable in scop.variables.items():
        extents = scop.extents[name]
        element = name + "[0]" * len(extents)
        claims = [f"__builtin_types_compatible_p(__typeof__({element}), {variable.type.spelling})"]
        claims += [f"sizeof {element} == {variable.type.dtype.itemsize}"]
        claims += [
            f"sizeof {name}{'[0]' * n} == {count} * sizeof {name}{'[0]' * (n + 1)}"
            for n, count in enumerate(extents)
            if count and None not in extents[n:]
        ]
        yield f'_Static_assert({" && ".join(claims)}, "the type of {name} has changed: run tilewright opt again");'


def appendix(unit: TranslationUnit, region: PragmaRegion, scop: Scop, module: Module, target: Cpu, prefix: str) -> str:
    """Returns the C for the end of the file: a region's kernel, and the function that checks and calls it."""
    text = "".join(token.text for token in unit.tokens[region.start : region.stop]).replace(" ", "")
    prelude = Prelude(target)
    checks = "\n".join(f"  {line}" for line in _checks(scop, target, prelude))
    helpers = prelude.text.replace("tw_", "tw_plain_")
    runner = _RUNNER.substitute(
        signature=_SIGNATURE, text="@TEXT@", checks=re.sub(r"tw_(?=min|max|floor)", "tw_plain_", checks)
    )
    features = ",".join(_features(target))
    include = "#include <stdint.h>\n"
    kernel = module.source.removeprefix(include)
    kernel = _WITH_OPTIONS.substitute(pragmas=module.pragmas(), code=kernel)
    if features:
        kernel = _FOR_TARGET.substitute(features=features, code=kernel)
    code = f"{include}{kernel}{helpers}{runner}"
    if architecture := "__x86_64__" if features else "__aarch64__" if "neon" in target.features else "":
        code = f"#ifdef {architecture}\n{code}#else\n{_SIGNATURE} {{ return 1; }}\n#endif\n"
    words = set(re.findall(r"\b[A-Za-z]\w*", code))
    code = re.sub(r"\btw_", prefix, code).replace("@TEXT@", json.dumps(text).replace("?", r"\?"))
    hidden = sorted(word for word in words & unit.macros if not re.match(r"U?INT\d+_", word))
    return "".join(
        [
            f"\n/* Generated by Tilewright for the region at line {region.first_line}. */\n",
            "#pragma GCC diagnostic push\n",
            *(f'#pragma GCC diagnostic ignored "-W{name}"\n' for name in _IGNORED_WARNINGS.split()),
            *(f'#pragma push_macro("{word}")\n#undef {word}\n' for word in hidden),
            code,
            *(f'#pragma pop_macro("{word}")\n' for word in hidden),
            "#pragma GCC diagnostic pop\n",
        ]
    )


def _features(target: Cpu) -> list[str]:
    return [flag.removeprefix("-m") for flag in target.flags if "=" not in flag]


def _checks(scop: Scop, target: Cpu, prelude: Prelude) -> Iterator[str]:
    program = scop.program
    names = Identifiers()
    printer = ScalarPrinter(prelude, names)
    for feature in _features(target):
        if feature != "f16c":
            yield f'if (!__builtin_cpu_supports("{feature}")) return 1;'
    for position, name in enumerate(scop.measured):
        yield f"const int64_t {names[name]} = tw_given[{position}];"
        yield f"if ({names[name]} < 0 || {names[name]} > INT32_MAX) return 1;"
    for name, value in scop.derived.items():
        yield f"const int64_t {names[name]} = {printer.index(value)};"
    yield f"const int64_t tw_sizes[] = {{{', '.join([*(names[name] for name in program.hints), '0'])}}};"
    spans = {}
    for position, buffer in enumerate(program.inputs):
        count = " * ".join(printer.index(extent) for extent in buffer.shape) or "1"
        spans[buffer.name] = f"tw_arguments[{position}], {buffer.dtype.itemsize}.0 * {count}"
    for position, name in enumerate(_watched(scop)):
        spans[name] = f"tw_watched[{position}], {scop.variables[name].type.dtype.itemsize}"
    for first, second in combinations(spans, 2):
        through_pointer = any(scop.variables[name].type.is_pointer for name in (first, second))
        if through_pointer and written_by(program).intersection((first, second)):
            yield f"if (tw_overlap({spans[first]}, {spans[second]})) return 1;"
