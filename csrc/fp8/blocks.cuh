// From bfloat16 vectors to E4M3 codes and their block's scale.
#pragma once

#include <cfloat>

#include "common/numeric.cuh"
#include "grouped_gemm/problem.h"
#include "grouped_gemm/vectors.cuh"

namespace megablocks::fp8 {

// The largest magnitude, as a float's bits. As integers these order like the floats, with NaN above all.
__device__ __forceinline__ uint32_t largest_of(uint4 v) {
  const auto larger = [](uint32_t a, uint32_t b) {  // but for their signs
    asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(a) : "r"(b));
    return a;
  };
  const uint32_t both = larger(larger(v.x, v.y), larger(v.z, v.w));
  return larger(both, both << 16) & 0x7fff0000;
}

// A block that is not finite has a code that is NaN, whatever its scale.
struct Scale {
  float value, inverse;

  __device__ explicit Scale(uint32_t largest) {
    value = fmaxf(__uint_as_float(largest) * (1.f / 448), FLT_MIN);
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
  }

  __device__ __forceinline__ uint2 codes(uint4 vector) const {
    const auto four = [&](uint32_t first, uint32_t second) {
      const float2 low = gemm::widen_pair<bfloat16>(first), high = gemm::widen_pair<bfloat16>(second);
      uint32_t word;
      asm("{\n.reg .b16 low, high;\ncvt.rn.satfinite.e4m3x2.f32 low, %2, %1;\n"
          "cvt.rn.satfinite.e4m3x2.f32 high, %4, %3;\nmov.b32 %0, {low, high};\n}"
          : "=r"(word)
          : "f"(low.x * inverse), "f"(low.y * inverse), "f"(high.x * inverse), "f"(high.y * inverse));
      return word;
    };
    return {four(vector.x, vector.y), four(vector.z, vector.w)};
  }
};

// FP8 rows that a kernel writes.
struct RowWriter {
  gemm::Matrix codes;
  float* scales;
  uint32_t blocks;  // in a row

  explicit RowWriter(const Rows& rows)
      : codes(gemm::matrix_of(rows)), scales(rows.scales), blocks((rows.columns + 127) / 128) {}

  // Called by a whole warp. Each 16 lanes have the vectors of one block, in order.
  __device__ __forceinline__ void store(bool real, uint32_t row, uint32_t chunk, uint4 vector) const {
    // Two reductions of the whole warp run side by side, where four shuffles would each wait for the last.
    const bool upper = threadIdx.x & 16;
    const uint32_t largest = largest_of(vector);
    const uint32_t of_lower = __reduce_max_sync(kFullWarp, largest * (real && !upper)),
                   of_upper = __reduce_max_sync(kFullWarp, largest * (real && upper));
    const Scale scale(upper ? of_upper : of_lower);
    // `half_at`, as one 32-bit index. That is enough, since no matrix with 2^32 vectors of 8 values is admitted.
    gemm::store_if(real, reinterpret_cast<uint2*>(codes.data) + (row * (2 * codes.pitch) + chunk), scale.codes(vector));
    gemm::store_if(real & (threadIdx.x % 16 == 0), scales + (row * blocks + chunk / 16), scale.value);
  }
};

}  // namespace megablocks::fp8
