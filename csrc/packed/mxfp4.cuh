// MXFP4 to bfloat16 in registers, straight from the checkpoint's layout.
//
// A code `s e e m`, placed as the bfloat16 `s 000000ee m000000`, is its value times 2^-126, zero and the subnormal 0.5
// included. One multiplication then applies the block's scale. To undo the 2^-126 as well, that factor would overflow
// for scales above 2, so it falls short by 2^64, and the float32 sums make that up.
#pragma once

#include <cstdint>

namespace megablocks {

inline constexpr float kMxfp4Shortfall = 0x1p64f;

// 2^(scale - 127) * 2^126 / 2^64, twice. A scale above 2^65, such as the format's NaN, gives no finite number.
__device__ __forceinline__ uint32_t scale_factors(uint32_t scale) {
  constexpr uint32_t kExponents = 0x00800080, kNans = 0x7fff7fff;
  return min((scale + 62) * kExponents, kNans);
}

// `codes` has one code in each half, `kShift` bits up, and zeros elsewhere. The product lays two copies of a code side
// by side: one has `eem` in its place, and the other `s`.
template <int kShift = 0>
__device__ __forceinline__ uint32_t unpack_pair(uint32_t codes, uint32_t factors) {
  const uint32_t tiny = (codes * (0x1040 >> kShift)) & 0x81c081c0;
  uint32_t pair;
  asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(pair) : "r"(tiny), "r"(factors), "r"(0x80008000));
  return pair;
}

// The eight values of a word in 17 instructions. Pair i holds values i and i + 4.
__device__ __forceinline__ uint4 unpack_strided(uint32_t word, uint32_t factors) {
  return {unpack_pair(word & 0x000f000f, factors), unpack_pair<4>(word & 0x00f000f0, factors),
          unpack_pair(word >> 8 & 0x000f000f, factors), unpack_pair<4>(word >> 8 & 0x00f000f0, factors)};
}

__device__ __forceinline__ uint32_t word_of(const uint4& v, int i) {
  return i == 0 ? v.x : i == 1 ? v.y : i == 2 ? v.z : v.w;
}

// Eight 16-bit values, in the order of `unpack_strided`.
__device__ __forceinline__ uint4 to_strided(uint4 v) {
  return {__byte_perm(v.x, v.z, 0x5410), __byte_perm(v.x, v.z, 0x7632), __byte_perm(v.y, v.w, 0x5410),
          __byte_perm(v.y, v.w, 0x7632)};
}

}  // namespace megablocks
