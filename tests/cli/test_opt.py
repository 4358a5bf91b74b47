"""C in, C out: the optimized program prints what the original prints."""

import subprocess

import pytest
from typer.testing import CliRunner

from benchmarks import polybench
from tilewright.cli.main import app

from emulation import require

PROGRAM = """\
#include <assert.h>
#include <limits.h>
#include <math.h>
#include <stdint.h>
#include <stdio.h>
#define a0 broken /* generated code must not see the user's macros */
#define mask +
#define LEAST(a, b) ((a) < (b) ? (a) : (b))
typedef float real;
typedef real row[N];
enum { SHIFT = 2 };
static row grid[N];
static int counts[N], last;
static double flat[N * N];

static void kernel(int n, size_t m, real V[n][n], row *R, double *p, const double *q, uint8_t bytes[]) {
  int i = -5, j = -6;
  real sum = 1;
  assert(n < INT_MAX); /* größe */
#pragma scop
%s
#pragma endscop
  printf("%%d %%d %%d %%g\\n", i, j, last, sum);
}

int main(void) {
  static real square[N * N];
  static uint8_t bytes[N];
  int sizes[] = {0, 1, 5, N, -1, 9};
  for (int s = 0; s < 6; s++) {
    for (int k = 0; k < N * N; k++)
      square[k] = flat[k] = k %% 11 - 4, grid[k / N][k %% N] = k %% 7, bytes[k %% N] = 9 * k;
    int n = sizes[s], side = n > 0 ? n : 1;
    kernel(n, side, (real(*)[side])square, grid, flat, s == 5 ? flat + 1 : flat + N * N - N, bytes);
    for (int k = 0; k < N * N; k++)
      printf("%%g %%g %%g %%d\\n", square[k], grid[k / N][k %% N], flat[k], counts[k %% N] + bytes[k %% N]);
  }
}
"""

REGIONS = {
    "iterators": """
        for (i = n - 1; i >= 0; i -= 2)
          for (j = i; j < LEAST(n, i + 4); j += 3) { V[i][j] = R[j][i] + i; last = j; }""",
    "overlap": "for (i = 0; i < n; i++) for (int k = 0; k < 3; ++k) p[i] += q[i] * k;",
    "flat": """
        for (i = 1; i < n - 1; i++)
          for (j = 1; n > j; j = j + 1) { int at = i * n + j; p[at] = p[at - n] + p[at - 1]; }""",
    "arithmetic": """
        for (i = 0; i < n; i++) {
          counts[i] = (i - 7) / 2 + (i - 7) % 3 + (int)R[0][i] / -2 + ((int)V[0][i] % 3) + (~i >> SHIFT) + !i + 'a';
          bytes[i] += bytes[i] * 3u - 0x10;
          R[1][i] = V[0][i] = sqrtf(fabsf(R[2][i])) + (i > 3 && bytes[i] < 99 ? 0.5 : 1 / 2) + fmax(M_PI, i);
        }""",
    "scalars": """
        for (size_t k = 0; k < m; k++) {
          real pair[2];
          sum = 0;
          for (j = 0; j <= (int)k; j++) if (R[k][j] > 2) sum += R[k][j]; else sum--;
          pair[0] = sum, pair[1] = -sum;
          counts[(int)R[0][k]]++;
          *p += pair[k % 2];
        }""",
}


def opt(folder, *args):
    return CliRunner().invoke(app, ["opt", str(folder / "in.c"), "-o", str(folder / "out.c"), *args])


def printed(folder, source, *command):
    subprocess.run([*command, source, "-lm"], cwd=folder, check=True)
    return [float(word) for word in subprocess.check_output([folder / "a.out"]).split()]


@pytest.mark.parametrize("name", REGIONS)
def test_a_region_keeps_its_meaning(name, tmp_path):
    require("gcc", "clang")
    source = PROGRAM % REGIONS[name]
    (tmp_path / "in.c").write_text(source)
    assert (result := opt(tmp_path, "-DN=21")).exit_code == 0, result.output
    before, _, rest = source.partition("#pragma scop\n")
    output = (tmp_path / "out.c").read_text()
    assert output.startswith(before)
    assert rest.partition("#pragma endscop\n")[2] in output
    expected = printed(tmp_path, "in.c", "gcc", "-DN=21")
    for command in (
        ["gcc", "-O2", "-fopenmp", "-Wall", "-Werror"],
        ["gcc", "-std=gnu99"],
        ["clang", "-O2", "-Wall", "-Werror"],
    ):
        assert printed(tmp_path, "out.c", *command, "-DN=21") == pytest.approx(expected, rel=1e-5)
    # Without the original loops, only the calls that decline may differ.
    (tmp_path / "out.c").write_text(output.replace("  ))) {\n", "  ))) if (0) {\n"))
    assert printed(tmp_path, "out.c", "gcc", "-DN=21")[: 4 * (4 + 4 * 441)] == pytest.approx(
        expected[: 4 * (4 + 4 * 441)], rel=1e-5
    )


def test_other_macro_values_are_right_or_stop_the_build(tmp_path):
    (tmp_path / "in.c").write_text(PROGRAM % "for (i = 0; i < n; i++) R[i][0] += STEP;")
    assert opt(tmp_path, "-DN=12", "-D", "STEP=1").exit_code == 0
    assert printed(tmp_path, "out.c", "cc", "-DN=12", "-DSTEP=2") == printed(
        tmp_path, "in.c", "cc", "-DN=12", "-DSTEP=2"
    )
    done = subprocess.run(["cc", "-DN=13", "-DSTEP=1", "out.c"], cwd=tmp_path, capture_output=True, text=True)
    assert "the type of R has changed" in done.stderr


@pytest.mark.parametrize(
    "region, problem",
    [
        ("while (n--) p[0]++;", "cannot be modelled"),
        ('printf("x");', "constant"),
        ("p[0] = rand();", "a call of rand"),
        ("for (i = 0; i < n; i++) i += 2;", "cannot be assigned inside"),
        ("for (i = 0; i < n; i++) n--;", "changes what its bounds"),
        ("for (i = 0; i != n; i++) p[i] = 0;", "must compare i"),
        ("p[counts[0]] = 1;", "how far the pointer p"),
        ("p[0] = ;", "cannot parse"),
        ("p[0] = nothing;", "declaration of nothing"),
        ("counts[N] = 0;", "out of range"),
    ],
)
def test_a_region_that_cannot_be_modelled_touches_nothing(region, problem, tmp_path):
    (tmp_path / "in.c").write_text(PROGRAM % region)
    (tmp_path / "out.c").write_text("precious")
    result = opt(tmp_path, "-DN=12")
    assert result.exit_code == 1
    assert problem in result.output
    assert f"in.c:{20 if problem == 'cannot parse' else 21}" in result.output
    assert (tmp_path / "out.c").read_text() == "precious"


@pytest.mark.parametrize("name", polybench.KERNELS[::2])
def test_polybench(name, tmp_path):
    """A sample. The benchmark checks the results of all."""
    require("gcc")
    shrink = "-DSHRINK=5"
    source, command = polybench.optimized(name, tmp_path, shrink), ["gcc", "-O2", shrink]
    _, expected = polybench.run(command, polybench.FOLDER / f"{name}.c", tmp_path)
    source.write_text(source.read_text().replace("  ))) {\n", "  ))) { abort();\n"))
    polybench.assert_close(polybench.run([*command, "-fopenmp"], source, tmp_path)[1], expected)
