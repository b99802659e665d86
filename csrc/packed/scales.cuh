// Reading the scales of packed weights, whose type is known only at run time.
#pragma once

#include "common/numeric.cuh"
#include "operands.h"

namespace megablocks {

// In two steps, so that other work can lie between a load and the first use of its bits.
__device__ __forceinline__ uint32_t load_scale(ScaleType type, const void* scales, uint32_t index) {
  if (type == ScaleType::kExponent) return __ldg(static_cast<const uint8_t*>(scales) + index);
  if (type == ScaleType::kFloat32) return __ldg(static_cast<const uint32_t*>(scales) + index);
  return __ldg(static_cast<const uint16_t*>(scales) + index);
}

// Several under one branch.
template <int N>
__device__ __forceinline__ void load_scales(ScaleType type, const void* scales, const uint32_t (&indices)[N],
                                            uint32_t (&bits)[N]) {
  const auto all = [&](ScaleType known) {
#pragma unroll
    for (int i = 0; i < N; ++i) bits[i] = load_scale(known, scales, indices[i]);
  };
  if (type == ScaleType::kExponent) all(ScaleType::kExponent);
  else if (type == ScaleType::kFloat32) all(ScaleType::kFloat32);
  else all(ScaleType::kBFloat16);
}

// E8M0's NaN becomes an infinity.
__device__ __forceinline__ float scale_value(ScaleType type, uint32_t bits) {
  if (type == ScaleType::kExponent) return __uint_as_float(max(bits << 23, 1u << 22));
  if (type == ScaleType::kFloat16) return __half2float(__ushort_as_half(bits));
  return __uint_as_float(bits << (type == ScaleType::kBFloat16 ? 16 : 0));
}

}  // namespace megablocks
