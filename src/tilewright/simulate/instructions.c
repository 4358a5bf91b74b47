/* The PTX instructions that generated code uses, as NVIDIA's manual defines them. */

#include <math.h>
#include <stdlib.h>
#include <string.h>
#include "simulator.h"

#define SITE __builtin_return_address(0)

static float as_float(uint32_t bits) { return (union { uint32_t bits; float value; }){bits}.value; }
static uint32_t as_bits(float value) { return (union { float value; uint32_t bits; }){value}.bits; }

static double number(uint32_t bits, int type) {
  int exponent = bits >> 10 & 31, fraction = bits & 1023;
  switch (type) {
    case tw_f16:
      return (bits & 0x8000 ? -1 : 1) *
             (exponent == 31 ? fraction ? NAN : INFINITY : ldexp(fraction + !!exponent * 1024, exponent + !exponent - 25));
    case tw_bf16: return as_float(bits << 16);
    case tw_tf32: return as_float(bits & ~8191u);
    case tw_s8: return (int8_t)bits;
    case tw_u8: return (uint8_t)bits;
  }
  return as_float(bits);
}

static uint32_t half(double value) {
  uint32_t sign = signbit(value) ? 0x8000 : 0;
  if (!(fabs(value) < 65520)) return isnan(value) ? 0x7fff : sign | 0x7c00;
  int exponent = fabs(value) < 0x1p-14 ? -14 : ilogb(value);
  return sign | (((exponent + 14) << 10) + (int)rint(ldexp(fabs(value), 10 - exponent)));
}

void tw_ptx_convert(unsigned long long *operands, int to, int from) {
  float value = number(operands[1], from);
  uint32_t bits = as_bits(value);
  operands[0] = to == tw_f16 ? half(value) : to == tw_tf32 && isfinite(value) ? (bits + 4096) & ~8191u : bits;
}

unsigned long long tw_shuffle(unsigned long long bits, int mask) {
  unsigned long long values[2] = {bits};
  struct thread *warp = meet(values, SITE);
  for (int lane = 0; warp && lane < WARP; lane++) warp[lane].operands[1] = warp[lane ^ mask].operands[0];
  return values[1];
}

/* m16n8, with the operands d[4], a[4], b[2] and c[4]. */
void tw_ptx_mma(unsigned long long *operands, int left, int right) {
  struct thread *warp = meet(operands, SITE);
  if (!warp) return;
  int is_integer = left == tw_s8 || left == tw_u8, packed = is_integer ? 4 : left == tw_tf32 ? 1 : 2;
  double a[16][32], b[8][32];
  for (int lane = 0; lane < WARP; lane++)
    for (int n = 0; n < packed; n++) {
      unsigned long long *own = warp[lane].operands;
      int group = lane / 4, k = lane % 4 * packed + n, shift = n * 32 / packed;
      for (int r = 0; r < 4; r++) a[group + r % 2 * 8][k + r / 2 * 4 * packed] = number((uint32_t)own[4 + r] >> shift, left);
      for (int r = 0; r < 2; r++) b[group][k + r * 4 * packed] = number((uint32_t)own[8 + r] >> shift, right);
    }
  for (int lane = 0; lane < WARP; lane++)
    for (int r = 0; r < 4; r++) {
      unsigned long long *own = warp[lane].operands;
      double sum = is_integer ? (int32_t)own[10 + r] : (double)as_float(own[10 + r]);
      for (int k = 0; k < 8 * packed; k++) sum += a[lane / 4 + r / 2 * 8][k] * b[lane % 4 * 2 + r % 2][k];
      own[r] = is_integer ? (uint32_t)(int64_t)sum : as_bits(sum);
    }
}

/* Four matrices, with the operands r[4] and the address of a row. */
void tw_ptx_ldmatrix(unsigned long long *operands, int transposed) {
  struct thread *warp = meet(operands, SITE);
  if (!warp) return;
  uint16_t rows[WARP][8];
  for (int lane = 0; lane < WARP; lane++) {
    const char *row = tw_shared + (uint32_t)warp[lane].operands[4];
    check_access(warp + lane - threads, row, sizeof *rows, READ, SHARED, SITE);
    memcpy(rows[lane], row, sizeof *rows);
  }
  for (int lane = 0; lane < WARP; lane++)
    for (int r = 0; r < 4; r++) {
      uint16_t(*matrix)[8] = rows + 8 * r;
      int i = lane / 4, j = lane % 4 * 2;
      warp[lane].operands[r] = transposed ? matrix[j][i] | (uint32_t)matrix[j + 1][i] << 16
                                          : matrix[i][j] | (uint32_t)matrix[i][j + 1] << 16;
    }
}

/* A copy arrives as late as it may: when its group is waited for. */
void tw_ptx_cp_async(unsigned long long *operands) {
  struct copy copy = {tw_shared + (uint32_t)operands[0], (const char *)operands[1], operands[2], running->group};
  check_access(running - threads, copy.from, copy.bytes, READ, GLOBAL, SITE);
  check_access(running - threads, copy.to, copy.bytes, START_COPY, SHARED, (char *)SITE + 1);
  if (running->copy_count == running->copy_room) {
    struct copy *larger = realloc(running->copies, (running->copy_room * 2 + 16) * sizeof copy);
    if (!larger) fail("there is no memory for the copies under way");
    running->copies = larger, running->copy_room = running->copy_room * 2 + 16;
  }
  running->copies[running->copy_count++] = copy;
}

void tw_ptx_commit(unsigned long long *operands) { running->group++; }

void tw_ptx_wait(unsigned long long *operands) {
  unsigned kept = 0;
  for (struct copy *copy = running->copies; copy < running->copies + running->copy_count; copy++)
    if (copy->group + operands[0] < running->group) {
      check_access(running - threads, copy->to, copy->bytes, FINISH_COPY, SHARED, NULL);
      memcpy(copy->to, copy->from, copy->bytes);
    } else {
      running->copies[kept++] = *copy;
    }
  running->copy_count = kept;
}
