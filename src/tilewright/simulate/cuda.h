/* What CUDA gives a kernel, for a C compiler. threads.c defines the functions. */

typedef struct { unsigned x, y, z; } tw_triple;
typedef unsigned uint2 __attribute__((vector_size(8)));
typedef unsigned uint4 __attribute__((vector_size(16)));

tw_triple tw_position(int which);
void tw_barrier(int is_warp);
void tw_step(void);
unsigned long long tw_shuffle(unsigned long long bits, int mask);
int atomicCAS(int *place, int expected, int value);
extern char tw_shared[];

/* The instructions take the bits of their operands in the order of their text, and put results in place. */
void tw_ptx_mma(unsigned long long *operands, int left, int right);
void tw_ptx_ldmatrix(unsigned long long *operands, int transposed);
void tw_ptx_cp_async(unsigned long long *operands);
void tw_ptx_commit(unsigned long long *operands);
void tw_ptx_wait(unsigned long long *operands);
void tw_ptx_convert(unsigned long long *operands, int to, int from);
void tw_ptx_exit(unsigned long long *operands);
enum { tw_f16, tw_bf16, tw_tf32, tw_f32, tw_s8, tw_u8 };

#ifndef TW_SIMULATOR
/* Each iteration is a chance for Ctrl-C. */
#define for(...) for (__VA_ARGS__) if (tw_step(), 0); else
#define while(...) while (tw_step(), (__VA_ARGS__))
#define threadIdx tw_position(0)
#define blockIdx tw_position(1)
#define blockDim tw_position(2)
#define gridDim tw_position(3)
#define __global__ static
#define __device__
#define __shared__
#define __forceinline__ inline __attribute__((always_inline))
#define __launch_bounds__(threads)
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __syncthreads() tw_barrier(0)
#define __syncwarp() tw_barrier(1)
#define __cvta_generic_to_shared(pointer) ((const char *)(pointer) - tw_shared)
#define __cvta_generic_to_global(pointer) ((unsigned long long)(pointer))
#define __mul64hi(a, b) ((long long)((__int128)(a) * (b) >> 64))
#define TW_BITS(value) ((union { __typeof__((value) + 0) own; unsigned long long bits; }){.own = (value)}.bits)
#define TW_VALUE(type, pattern) ((union { unsigned long long bits; type own; }){(pattern)}.own)
#define __int_as_float(bits) TW_VALUE(float, bits)
#define __longlong_as_double(bits) TW_VALUE(double, bits)
#define __shfl_xor_sync(lanes, value, mask) TW_VALUE(__typeof__((value) + 0), tw_shuffle(TW_BITS(value), mask))
#endif
