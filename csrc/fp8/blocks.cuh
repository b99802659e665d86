// From bfloat16 vectors to E4M3 codes and their block's scale.
#pragma once

#include <cfloat>

#include "common/numeric.cuh"
#include "grouped_gemm/problem.h"
#include "grouped_gemm/vectors.cuh"

namespace megablocks::fp8 {

// The largest magnitude, as a float's bits. As integers these order like the floats, with NaN above all.
__device__ __forceinline__ uint32_t largest_of(uint4 v) {
  constexpr uint32_t kMagnitudes = 0x7fff7fff;
  const uint32_t both = __vmaxu2(__vmaxu2(v.x & kMagnitudes, v.y & kMagnitudes),
                                 __vmaxu2(v.z & kMagnitudes, v.w & kMagnitudes));
  return max(both << 16, both & 0xffff0000);
}

// A block that is not finite has a code that is NaN, whatever its scale.
struct Scale {
  float value, inverse;

  __device__ explicit Scale(uint32_t largest) {
    value = fmaxf(__uint_as_float(largest) * (1.f / 448), FLT_MIN);
    asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(value));
  }

  __device__ __forceinline__ uint2 codes(uint4 vector) const {
    const auto two = [&](uint32_t pair) {
      const float2 v = gemm::widen_pair<bfloat16>(pair);
      uint16_t both;
      asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(both) : "f"(v.y * inverse), "f"(v.x * inverse));
      return uint32_t{both};
    };
    return {__byte_perm(two(vector.x), two(vector.y), 0x5410), __byte_perm(two(vector.z), two(vector.w), 0x5410)};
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
    uint32_t largest = real ? largest_of(vector) : 0;
#pragma unroll
    for (int distance = 1; distance < 16; distance *= 2)
      largest = max(largest, __shfl_xor_sync(~0u, largest, distance));
    const Scale scale(largest);
    gemm::store_if(real, codes.half_at(row, chunk), scale.codes(vector));
    gemm::store_if(real && chunk % 16 == 0, scales + (row * blocks + chunk / 16), scale.value);
  }
};

}  // namespace megablocks::fp8
