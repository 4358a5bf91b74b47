// Prints where CuTe says that each value of each lane lies: a name, then the position for each (lane, value).

#include <cstdio>
#include <cute/tensor.hpp>
#include <cute/atom/copy_traits_sm75.hpp>
#include <cute/atom/mma_traits_sm80.hpp>

using namespace cute;

template <class Layout> void show(const char *name, const char *part, Layout layout) {
  std::printf("%s.%s", name, part);
  for (int lane = 0; lane < size<0>(layout); lane++)
    for (int value = 0; value < size<1>(layout); value++) std::printf(" %d", int(layout(lane, value)));
  std::printf("\n");
}

template <class Operation> void show_product(const char *name) {
  show(name, "A", typename MMA_Traits<Operation>::ALayout{});
  show(name, "B", typename MMA_Traits<Operation>::BLayout{});
  show(name, "C", typename MMA_Traits<Operation>::CLayout{});
}

template <class Operation> void show_load(const char *name) {
  show(name, "source", typename Copy_Traits<Operation>::SrcLayout{});
  show(name, "target", typename Copy_Traits<Operation>::DstLayout{});
}

int main() {
  show_product<SM80_16x8x16_F32F16F16F32_TN>("float16");
  show_product<SM80_16x8x16_F32BF16BF16F32_TN>("bfloat16");
  show_product<SM80_16x8x8_F32TF32TF32F32_TN>("float32");
  show_product<SM80_16x8x32_S32S8S8S32_TN>("int8");
  show_load<SM75_U32x4_LDSM_N>("straight");
  show_load<SM75_U16x8_LDSM_T>("transposed");
}
