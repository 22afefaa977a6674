#include "simd/kernels.h"

#include <ATen/Version.h>
#include <ATen/native/CPUBlas.h>

namespace finetune::simd {

extern const Kernels kGeneric;

#ifdef __x86_64__

extern const Kernels kAvx2;
extern const Kernels kAvx512;

const Kernels& cpu() {
  static const std::string capability = at::get_cpu_capability();
  static const Kernels& chosen = capability == "AVX512" ? kAvx512 : capability == "AVX2" ? kAvx2 : kGeneric;
  return chosen;
}

bool has_bfloat16_matmul() { return &cpu() == &kAvx512 && __builtin_cpu_supports("avx512bf16"); }

#else

const Kernels& cpu() { return kGeneric; }

bool has_bfloat16_matmul() { return false; }

#endif

// LibTorch has oneDNN inside it, and exports this much.
void multiply_tile(const Bfloat16Tile& tile) {
  at::native::cpublas::brgemm(tile.rows, tile.columns, tile.depth, tile.a_stride, tile.stride, tile.stride, tile.adds,
                              static_cast<const at::BFloat16*>(tile.a), static_cast<const at::BFloat16*>(tile.b),
                              tile.c, /*is_vnni=*/true);
}

}  // namespace finetune::simd
